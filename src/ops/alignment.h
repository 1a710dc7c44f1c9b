/* A *chunk* is the 16 bytes that a GPU's thread can move at once, from an aligned address. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum { CHUNK_BYTES = 16 };

/* `bytes` may be several sizes and strides, joined by `|`. */
static inline bool is_whole_chunks(const void *address, int64_t bytes) {
  return ((uintptr_t)address | (uint64_t)bytes) % CHUNK_BYTES == 0;
}
