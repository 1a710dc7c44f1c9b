/* Memory that an adapter takes piece by piece and frees all at once, as for a call's arguments.
 * The adapter keeps a list of blocks, which starts as NULL. */
#pragma once

#include <stdalign.h>
#include <stddef.h>
#include <stdlib.h>

#include "base/error.h"

typedef struct host_block {
  struct host_block *next;
  alignas(max_align_t) char bytes[];
} host_block;

/* Zeroed memory that lasts until host_free_memory is given the same list. */
static inline void *host_take_memory(host_block **blocks, size_t count, size_t size) {
  host_block *block = calloc(1, sizeof *block + count * size);
  if (!block) return FAIL_NULL(EXT_OUT_OF_MEMORY, "can't allocate %zu bytes", count * size);
  block->next = *blocks;
  *blocks = block;
  return block->bytes;
}

static inline void host_free_memory(host_block *blocks) {
  for (host_block *next; blocks; blocks = next) {
    next = blocks->next;
    free(blocks);
  }
}
