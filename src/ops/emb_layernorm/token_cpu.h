/* Finds a token's rows and their statistics, for the op and for its gradient. */
#pragma once

#include <ext_tensor/simd.h>
#include <math.h>
#include <stdlib.h>

#include "emb_layernorm.h"

enum {
  GRAIN = 16384,    /* elements; less takes no longer than waking a thread */
  STEP_VECTORS = 4, /* independent sums, which hide the latency of an add */
  BLOCK_STEPS = 32, /* sums move on to a double this often, so that wide rows stay accurate */
  LINE_BYTES = 64,  /* what one prefetch brings */
};

typedef struct token {
  const char *rows[MAX_TABLES];
} token;

static inline ext_status find_rows(const embedding_job *job, const lookup *lookups, int64_t number,
                                   token *t) {
  int64_t batch = number / job->positions, position = number % job->positions;
  int64_t row_bytes = job->hidden * (int64_t)ext_dtype_size(job->dtype);
  for (int k = 0; k < job->table_count; k++) {
    const lookup *from = &lookups[k];
    int64_t id = id_at(from, batch, position);
    if (id < 0 || id >= from->rows) return describe_bad_id(bad_id(from, k, batch, position));
    t->rows[k] = (const char *)from->table + id * row_bytes;
  }
  return EXT_OK;
}

/* For the files that are included once per computing type. */
#define NAME(name) EXT_JOIN(name, real)
#define LANES ((int64_t)(sizeof(vector) / sizeof(real)))
#define STEP (STEP_VECTORS * LANES)
#define load EXT_JOIN(vector, load)
#define store EXT_JOIN(vector, store)
