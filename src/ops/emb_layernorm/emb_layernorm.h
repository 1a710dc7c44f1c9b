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
 * computing type. On a GPU it may overlap the call's last kernel. */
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

/* What a token's ids pick. It is found once, as the sums come to each token several times. */
enum { PICKED_TABLES = 4 }; /* the rows of more are found when needed */

typedef struct token_picks {
  const void *rows[PICKED_TABLES];
  int64_t small_row;
} token_picks;

typedef struct token_terms {
  const void *y_grad;
  const void *scale, *records; /* in the computing type */
  token_picks *picks;
  int small_table; /* the one whose gradient is among the extra sums, or -1 */
  ext_gather gather;
} token_terms;

/* For each summed table, the gathered one whose ids it takes. -1 gives each token a row. */
typedef struct id_sources {
  int8_t of[EXT_GATHER_MAX_TABLES];
} id_sources;

ext_status write_token_keys_gpu(const table_grad *g, const token_terms *terms, id_sources sources);
ext_status sum_tokens_gpu(const table_grad *g, const token_terms *terms);

EXT_END_C

EXT_INLINE void write_token_key(const table_grad *g, const summed_table *t,
                                const ext_gather *gather, int source, int64_t outer,
                                int64_t inner) {
  const int64_t token = outer * gather->inner_size + inner;
  const int64_t id = source < 0 ? token : ext_gather_id(&gather->tables[source], outer, inner);
  g->keys[t->first_key + token] = key_of(g, t, id, token);
}

/* A token with a bad id has a record of NaN, so it may read any row in that one's place. */
EXT_INLINE const void *picked_row(const token_terms *terms, int k, int64_t outer, int64_t inner) {
  const ext_gather_table *table = &terms->gather.tables[k];
  const int64_t id = ext_gather_id(table, outer, inner);
  if (!ext_gather_has_row(table, id)) return terms->y_grad;
  return (const char *)table->data + id * table->row_stride * float_bytes(terms->gather.dtype);
}

/* The largest table's rows are the least likely to be in a cache. */
EXT_INLINE int prefetched_table(const token_terms *terms) {
  return (int)ext_min(terms->gather.largest, PICKED_TABLES - 1);
}

/* For the tables that the picks leave out. */
EXT_INLINE const void *unlisted_row(const token_terms *terms, int k, uint64_t token) {
  const uint64_t places = (uint64_t)terms->gather.inner_size;
  return picked_row(terms, k, (int64_t)(token / places), (int64_t)(token % places));
}

EXT_INLINE void write_token_picks(const token_terms *terms, int64_t outer, int64_t inner) {
  const ext_gather *gather = &terms->gather;
  token_picks picks = {{NULL}, 0}; /* with no small table, row 0 takes terms that nothing reads */
  for (int k = 0; k < PICKED_TABLES; k++) {
    if (k < gather->count) picks.rows[k] = picked_row(terms, k, outer, inner);
  }
  if (terms->small_table >= 0)
    picks.small_row = ext_gather_id(&gather->tables[terms->small_table], outer, inner);
  terms->picks[outer * gather->inner_size + inner] = picks;
}
