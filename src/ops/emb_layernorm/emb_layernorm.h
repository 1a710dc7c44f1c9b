/* What emb_layernorm's files share. */
#pragma once

#include <ext_tensor/fault.h>
#include <ext_tensor/numeric.h>
#include <ext_tensor/shape.h>

EXT_BEGIN_C

enum { MAX_TABLES = 64 };

/* One table and its ids, seen as [B, S]. */
typedef struct lookup {
  const void *table, *ids;
  int64_t rows;
  int64_t batch_stride, position_stride; /* 0 where the ids broadcast */
  /* These share a word, so that MAX_TABLES fit the arguments of a launch. */
  int64_t row_stride : 48, ids_dtype : 8, ids_ndim : 8;
} lookup;

typedef struct embedding_job {
  void *out, *stream;
  const void *scale, *bias;
  ext_dtype dtype, scale_dtype, bias_dtype;
  int table_count;
  int64_t tokens, positions, hidden; /* B * S, S and H */
  double eps;
} embedding_job;

typedef ext_status embedding_kernel(ext_call *call, const embedding_job *job,
                                    const lookup *lookups);
embedding_kernel emb_layernorm_gpu;

ext_fault_describer describe_bad_id;

/* Checks eps and the shapes of the ids, and gives the shape of the result. */
ext_status embedding_result_shape(ext_call *call, int *ndim, ext_extent shape[3]);

/* Fills `lookups`, and all of the job but `out` and `bias`. `y` is the result or its gradient. */
ext_status embedding_job_init(ext_call *call, const ext_tensor *y, embedding_job *job,
                              lookup *lookups);

EXT_END_C

/* From the means of a row's values and of their squares. While the first is less than the standard
 * deviation, they give the variance to within a bit. Otherwise it must come off the row first. */
#define IS_CENTRED(mean, square) (2 * (mean) * (mean) < (square) && (square) < INFINITY)

EXT_INLINE int64_t id_at(const lookup *from, int64_t batch, int64_t position) {
  return ext_index_at(from->ids, (ext_dtype)from->ids_dtype,
                      batch * from->batch_stride + position * from->position_stride);
}

EXT_INLINE bool is_row(const lookup *from, int64_t id) {
  return (uint64_t)id < (uint64_t)from->rows;
}

EXT_INLINE ext_fault bad_id(const lookup *from, int table, int64_t batch, int64_t position) {
  ext_fault fault = {{table, id_at(from, batch, position), from->rows, from->ids_ndim,
                      from->batch_stride ? batch : 0, from->position_stride ? position : 0}};
  return fault;
}
