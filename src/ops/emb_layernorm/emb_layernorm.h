/* What emb_layernorm's files have in common.
 *
 * A token's v is the sum of the rows that it picks, which the row layer gathers. With x the
 * normalised v, and g = y_grad * scale, the gradient of v is
 *
 *   (g - mean(g) - x * mean(g * x)) / sqrt(var + eps)
 *
 * That is each token's term for table_grad.h. It is not stored, as it would be twice the size of a
 * half y_grad. Instead a row program records those means for each token, after which any column of
 * a term can be worked out alone. */
#pragma once

#include <ext_tensor/gather.h>
#include <ext_tensor/shape.h>

#include "../table_grad/table_grad.h"

EXT_BEGIN_C

/* Checks eps and the shapes of the ids, and gives the shape of the result. */
ext_status embedding_result_shape(ext_call *call, int *ndim, ext_extent shape[3]);

/* Writes the op's result. */
ext_status normalise_tokens(ext_call *call, const ext_gather *gather);

/* A token's record, in the computing type. With d = v - CENTRE, x is d * FACTOR + SHIFT, and the
 * term is (g + OFFSET + d * SLOPE) * FACTOR. FACTOR comes last, as it may be large, and would else
 * magnify the rounding of parts that cancel. */
enum { RECORD_CENTRE, RECORD_FACTOR, RECORD_SHIFT, RECORD_SLOPE, RECORD_OFFSET, RECORD_SIZE };

/* Writes every token's record to `records`, which is `[..., RECORD_SIZE]`. Both tensors are of the
 * computing type. */
ext_status measure_tokens(ext_call *call, const ext_gather *gather, ext_tensor *scale,
                          ext_tensor *records);

/* The extra sums of the terms. A table of token types has two rows, and so needs no sort. */
enum {
  OF_SCALE,
  OF_BIAS,
  OF_SMALL_TABLE,
  SMALL_ROWS = 2,
  EXTRA_SUMS = OF_SMALL_TABLE + SMALL_ROWS
};

typedef struct token_terms {
  const void *y_grad;
  const void *scale, *records; /* in the computing type */
  int small_table;             /* the one whose gradient is among the extra sums, or -1 */
  ext_gather gather;
} token_terms;

/* For each summed table, the one of the gather whose ids it takes, or -1 to give each token a row.
 */
typedef struct id_sources {
  int8_t of[EXT_GATHER_MAX_TABLES];
} id_sources;

ext_status write_token_keys_gpu(const table_grad *g, const ext_gather *gather, id_sources sources);
ext_status sum_tokens_gpu(const table_grad *g, const token_terms *terms);

EXT_END_C

EXT_INLINE void write_token_key(const table_grad *g, const summed_table *t,
                                const ext_gather *gather, int source, int64_t outer,
                                int64_t inner) {
  const int64_t token = outer * gather->inner_size + inner;
  const int64_t id = source < 0 ? token : ext_gather_id(&gather->tables[source], outer, inner);
  g->keys[t->first_key + token] = key_of(g, t, id, token);
}
