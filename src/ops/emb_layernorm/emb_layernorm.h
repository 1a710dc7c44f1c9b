/* emb_layernorm and its gradient: the embedding layer of a model such as BERT, in one op.
 *
 * WHAT IT COMPUTES. Each token has an id for each of several tables, such as those of words,
 * positions and token types. Over the columns of one token:
 *
 *   v = tables[0][id 0] + tables[1][id 1] + ...
 *   x = (v - mean(v)) / sqrt(variance(v) + eps)
 *   y = x * scale + bias
 *
 * THE FORWARD is a gather fused with a layer norm. The row layer (ext_tensor/rows.h) does the
 * gather, never stores v, and runs the arithmetic as a row program.
 *
 * THE GRADIENT of v, with g = y_grad * scale, is
 *
 *   (g - mean(g) - x * mean(g * x)) / sqrt(variance(v) + eps)
 *
 * That is the token's *term*, which table_grad.h adds to each row that the token looked up. The
 * terms are recomputed rather than stored, since in float32 they would be twice the size of a
 * 16-bit y_grad. A second row program first saves each token's means as a small *record*. With
 * that, any column of a term can be computed by itself, from y_grad and the tables.
 *
 * THE FILES:
 *
 *   emb_layernorm.c        the op's declaration and shape rule
 *   programs.h             the two row programs: `normalise` and `make_records`
 *   programs.c             runs them; normalise_gpu.cu and records_gpu.cu hold their GPU kernels
 *   emb_layernorm_grad.c   the gradient's declaration, and its steps in order
 *   terms_cpu.c            computes and sums the terms; terms_gpu.cu does so on a GPU */
#pragma once

#include <ext_tensor/gather.h>
#include <ext_tensor/shape.h>

#include "../table_grad/table_grad.h"

EXT_BEGIN_C

/* Checks eps and the shapes of the ids, and gives the shape of the result. */
ext_status embedding_result_shape(ext_call *call, int *ndim, ext_extent shape[3]);

/* Writes the op's result. */
ext_status normalise_tokens(ext_call *call, const ext_gather *gather);

/* The fields of a token's record, which are in the computing type. With d = v - CENTRE:
 *
 *   x    = d * FACTOR + SHIFT
 *   term = (g + OFFSET + d * SLOPE) * FACTOR
 *
 * FACTOR is applied last because it may be large, and would otherwise magnify the rounding errors
 * of parts that cancel. */
enum { RECORD_CENTRE, RECORD_FACTOR, RECORD_SHIFT, RECORD_SLOPE, RECORD_OFFSET, RECORD_SIZE };

/* Writes every token's record to `records`, which is `[..., RECORD_SIZE]`. Both tensors are of the
 * computing type. On a GPU it may run beside the call's previous kernel. */
ext_status write_token_records(ext_call *call, const ext_gather *gather, ext_tensor *scale,
                               ext_tensor *records);

/* The extra sums of table_grad.h: the gradients of scale, of bias, and of one *small table*. That
 * is a table of at most two rows, such as that of token types. With a sum for each of its rows, it
 * needs no sort. */
enum {
  SCALE_SUM,
  BIAS_SUM,
  SMALL_TABLE_SUMS,
  SMALL_TABLE_ROWS = 2,
  EXTRA_SUMS = SMALL_TABLE_SUMS + SMALL_TABLE_ROWS
};

/* The addresses of a token's rows are found once and stored, because the sums visit each token once
 * for each table. Those in further tables than this are found again each time. */
enum { LISTED_TABLES = 4 };

typedef struct token_rows {
  const void *rows[LISTED_TABLES];
  int64_t small_row; /* its id in the small table */
} token_rows;

/* All that is needed to compute any token's term. */
typedef struct token_terms {
  const void *y_grad;
  const void *scale, *records; /* in the computing type */
  token_rows *rows_of_tokens;  /* one for each token */
  int small_table;             /* its index in the gather, or -1 if there is none */
  ext_gather gather;
} token_terms;

/* For each table of a table_grad, the index of the gather's table whose ids it takes. -1 stands for
 * a table with a row for each token, whose ids are the tokens' own numbers. */
typedef struct id_sources {
  int8_t of[EXT_GATHER_MAX_TABLES];
} id_sources;

ext_status write_token_keys_gpu(const table_grad *grad, const token_terms *terms,
                                id_sources sources);
ext_status sum_tokens_gpu(const table_grad *grad, const token_terms *terms);

EXT_END_C

/* Writes the sort key of token (`outer`, `inner`) for one table. */
EXT_INLINE void write_token_key(const table_grad *grad, const summed_table *table,
                                const ext_gather *gather, int source, int64_t outer,
                                int64_t inner) {
  const int64_t token = outer * gather->inner_size + inner;
  const int64_t id = source < 0 ? token : ext_gather_id(&gather->tables[source], outer, inner);
  grad->keys[table->first_key + token] = make_key(grad, table, id, token);
}

/* The address of a token's row in table `k`. A token with a bad id has a record of NaN, which makes
 * its term NaN whatever it reads. So any readable row will do for it. */
EXT_INLINE const void *find_row(const token_terms *terms, int k, int64_t outer, int64_t inner) {
  const ext_gather_table *table = &terms->gather.tables[k];
  const int64_t id = ext_gather_id(table, outer, inner);
  if (!ext_gather_has_row(table, id)) return terms->y_grad;
  return (const char *)table->data + id * table->row_stride * float_bytes(terms->gather.dtype);
}

/* The table whose rows are prefetched. The largest one's are the least likely to be in a cache. */
EXT_INLINE int prefetched_table(const token_terms *terms) {
  return (int)ext_min(terms->gather.largest, LISTED_TABLES - 1);
}

/* The same as find_row, from a token's number. It is for the tables that token_rows leaves out. */
EXT_INLINE const void *find_unlisted_row(const token_terms *terms, int k, uint64_t token) {
  const uint64_t inner_size = (uint64_t)terms->gather.inner_size;
  return find_row(terms, k, (int64_t)(token / inner_size), (int64_t)(token % inner_size));
}

EXT_INLINE void write_token_rows(const token_terms *terms, int64_t outer, int64_t inner) {
  const ext_gather *gather = &terms->gather;
  token_rows found = {{NULL}, 0}; /* with no small table, row 0 takes terms that nothing reads */
  for (int k = 0; k < LISTED_TABLES; k++) {
    if (k < gather->count) found.rows[k] = find_row(terms, k, outer, inner);
  }
  if (terms->small_table >= 0)
    found.small_row = ext_gather_id(&gather->tables[terms->small_table], outer, inner);
  terms->rows_of_tokens[outer * gather->inner_size + inner] = found;
}
