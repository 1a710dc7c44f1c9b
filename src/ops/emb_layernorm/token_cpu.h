/* Finds a token's rows and their statistics, for the op and for its gradient. */
#pragma once

#include <ext_tensor/simd.h>
#include <math.h>
#include <stdlib.h>

#include "emb_layernorm.h"
#include "put_cpu.h"

enum {
  GRAIN = 8192,       /* elements; less takes no longer than waking a thread */
  STEP_VECTORS = 4,   /* independent sums, which hide the latency of an add */
  BLOCK_STEPS = 32,   /* sums move on to a double this often, so that wide rows stay accurate */
  BATCH_BYTES = 2048, /* of rows, which take as long to work on as one does to come from memory */
  MAX_BATCH = 16,     /* tokens; enough for BATCH_BYTES of all but the narrowest rows */
};

/* Tokens go through each pass in batches, so that the latencies of narrow rows' sums overlap. A
 * batch is found a turn early, and its rows are fetched while the one before is worked on. */
typedef struct token_batch {
  int64_t numbers[MAX_BATCH], sequences[MAX_BATCH], positions[MAX_BATCH];
  const char *rows[MAX_BATCH][MAX_TABLES];
} token_batch;

static inline int batch_length(const embedding_job *job) {
  int64_t length = ext_ceil_div(BATCH_BYTES, job->hidden * (int64_t)ext_dtype_size(job->dtype));
  return length < 1 ? 1 : length > MAX_BATCH ? MAX_BATCH : (int)length;
}

/* Fills `rows` from the first `length` of `numbers`. Of several bad ids, the first token's is
 * named. */
EXT_INLINE ext_status find_rows(ext_dtype dtype, const embedding_job *job, const lookup *lookups,
                                int length, token_batch *b) {
  const int64_t element_bytes = dtype == EXT_FLOAT64 ? 8 : dtype == EXT_FLOAT32 ? 4 : 2;
  int64_t *sequences = b->sequences, *positions = b->positions;
  for (int t = 0; t < length; t++) {
    bool follows =
        t > 0 && b->numbers[t] == b->numbers[t - 1] + 1 && positions[t - 1] + 1 < job->positions;
    sequences[t] = follows ? sequences[t - 1] : b->numbers[t] / job->positions;
    positions[t] = b->numbers[t] - sequences[t] * job->positions;
  }
  int bad_table = -1;
  for (int k = 0; k < job->table_count; k++) {
    const lookup from = lookups[k];
    for (int t = 0; t < length; t++) {
      int64_t id = id_at(&from, sequences[t], positions[t]);
      if (is_row(&from, id)) {
        b->rows[t][k] = (const char *)from.table + id * from.row_stride * element_bytes;
        __builtin_prefetch(b->rows[t][k] + job->hidden * element_bytes - 1);
      } else {
        bad_table = k, length = t;
      }
    }
  }
  if (bad_table < 0) return EXT_OK;
  return describe_bad_id(
      bad_id(&lookups[bad_table], bad_table, sequences[length], positions[length]));
}

/* The batch from token `first` on. Those from `end` on repeat the last. */
EXT_INLINE ext_status find_in_order(ext_dtype dtype, const embedding_job *job,
                                    const lookup *lookups, int64_t first, int64_t end, int length,
                                    token_batch *b) {
  for (int t = 0; t < length; t++) b->numbers[t] = ext_min(first + t, end - 1);
  return find_rows(dtype, job, lookups, length, b);
}

/* a * b + c, in one instruction where there is one. */
EXT_INLINE ext_f32v multiply_add_float(ext_f32v a, ext_f32v b, ext_f32v c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#else
  return a * b + c;
#endif
}

EXT_INLINE ext_f64v multiply_add_double(ext_f64v a, ext_f64v b, ext_f64v c) { return a * b + c; }

/* For the files that are included once per computing type. */
#define NAME(name) EXT_JOIN(name, real)
#define LANES ((int64_t)(sizeof(vector) / sizeof(real)))
#define STEP (STEP_VECTORS * LANES)
#define load EXT_JOIN(vector, load)
#define store EXT_JOIN(vector, store)
#define multiply_add NAME(multiply_add)
#define splat(value) ((value) - (vector){0})
