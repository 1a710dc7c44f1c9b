#include "emb_layernorm.h"

#include <ext_tensor/isa.h>
#include <inttypes.h>
#include <math.h>

#include "../typed_call.h"

embedding_kernel EXT_ISA_VARIANTS(emb_layernorm_cpu);

ext_status describe_bad_id(ext_fault fault) {
  const int64_t *v = fault.values;
  char where[48];
  if (v[3] == 1) {
    snprintf(where, sizeof where, "%" PRId64, v[5]);
  } else {
    snprintf(where, sizeof where, "(%" PRId64 ", %" PRId64 ")", v[4], v[5]);
  }
  return ext_fail(EXT_OUT_OF_RANGE,
                  "ids[%d] holds %" PRId64 " at %s, but tables[%d] has %" PRId64 " rows", (int)v[0],
                  v[1], where, (int)v[0], v[2]);
}

/* Paddle's [B, S, 1] reads as [B, S]. */
static int rank_of_ids(const ext_tensor *ids) { return (int)ext_min(ext_tensor_ndim(ids), 2); }

ext_status embedding_result_shape(ext_call *call, int *result_ndim, ext_extent result[3]) {
  double eps = ext_attr_is_known(call, "eps") ? ext_attr_float(call, "eps") : 0;
  if (!(eps >= 0) || isinf(eps))
    return ext_fail(EXT_INVALID_ARGUMENT, "eps is %g, but must be finite and not negative", eps);

  const ext_tensor *const *ids = ext_inputs(call, "ids");
  ext_extent one = ext_extent_of(1),
             shape[] = {one, one, ext_extent_at(call, ext_input(call, "scale"), 0)};
  int token_rank = 1, givers[2] = {0, 0};
  for (int k = 0, count = (int)ext_dim(call, "K"); k < count; k++) {
    int ndim = ext_tensor_ndim(ids[k]), rank = rank_of_ids(ids[k]);
    if (ndim < 1 || ndim > 3 ||
        (ndim == 3 && !ext_extent_match(call, ext_extent_at(call, ids[k], 2), one))) {
      return ext_fail(EXT_INVALID_ARGUMENT,
                      "ids[%d] has shape %s, but must be [T], [B, S] or [B, S, 1]", k,
                      ext_shape_text(ids[k]).chars);
    }
    token_rank = (int)ext_max(token_rank, rank);
    for (int d = 2 - rank; d < 2; d++) {
      if (ext_extent_same(shape[d], one)) givers[d] = k;
      if (ext_extent_broadcast(call, shape[d], ext_extent_at(call, ids[k], d - 2 + rank),
                               &shape[d]))
        continue;
      return ext_fail(EXT_INVALID_ARGUMENT,
                      "ids[%d] has shape %s and ids[%d] has shape %s, which don't broadcast",
                      givers[d], ext_shape_text(ids[givers[d]]).chars, k,
                      ext_shape_text(ids[k]).chars);
    }
  }
  *result_ndim = token_rank + 1;
  for (int d = 0; d <= token_rank; d++) result[d] = shape[2 - token_rank + d];
  return EXT_OK;
}

static ext_status emb_layernorm_shape(ext_call *call) {
  int ndim = 0;
  ext_extent shape[3];
  EXT_TRY(embedding_result_shape(call, &ndim, shape));
  return ext_set_output_shape(call, "y", ndim, shape);
}

static lookup lookup_of(const ext_tensor *ids, const ext_tensor *table) {
  const int64_t *shape = ext_tensor_shape(ids), *strides = ext_tensor_strides(ids);
  int last = rank_of_ids(ids) - 1;
  return (lookup){
      .table = ext_tensor_strided_data(table, ext_tensor_dtype(table)),
      .ids = ext_tensor_strided_data(ids, ext_tensor_dtype(ids)),
      .rows = ext_tensor_shape(table)[0],
      .batch_stride = last == 1 && shape[0] != 1 ? strides[0] : 0,
      .position_stride = shape[last] != 1 ? strides[last] : 0,
      .row_stride = ext_tensor_shape(table)[0] > 1 ? ext_tensor_strides(table)[0] : 0,
      .ids_dtype = ext_tensor_dtype(ids),
      .ids_ndim = last + 1,
  };
}

/* Rows may be any distance apart, but each must be dense. Other tables are copied. */
static ext_status make_rows_dense(ext_call *call, const ext_tensor *table, lookup *from) {
  const int64_t *shape = ext_tensor_shape(table);
  if (shape[0] == 0 || shape[1] == 1 || ext_tensor_strides(table)[1] == 1) return EXT_OK;
  ext_dtype dtype = ext_tensor_dtype(table);
  void *data = ext_scratch(call, (size_t)ext_tensor_size(table) * ext_dtype_size(dtype));
  ext_tensor *copy =
      data ? ext_tensor_wrap(ext_tensor_place(table), dtype, 2, shape, (ext_memory){.data = data})
           : NULL;
  if (!copy) return ext_last_status();
  ext_status status = ext_tensor_copy_from(copy, table);
  ext_tensor_release(copy);
  from->table = data;
  from->row_stride = shape[1];
  return status;
}

ext_status embedding_job_init(ext_call *call, const ext_tensor *y, embedding_job *job,
                              lookup *lookups) {
  const ext_tensor *const *ids = ext_inputs(call, "ids");
  const ext_tensor *const *tables = ext_inputs(call, "tables");
  const ext_tensor *scale = ext_input(call, "scale");
  *job = (embedding_job){
      .stream = ext_tensor_stream(y),
      .scale = ext_tensor_data(scale, ext_tensor_dtype(scale)),
      .dtype = ext_tensor_dtype(y),
      .scale_dtype = ext_tensor_dtype(scale),
      .bias_dtype = ext_tensor_dtype(ext_input(call, "bias")),
      .table_count = (int)ext_dim(call, "K"),
      .tokens = ext_tensor_size(y) / ext_tensor_size(scale),
      .positions = ext_tensor_shape(y)[ext_tensor_ndim(y) - 2],
      .hidden = ext_tensor_size(scale),
      .eps = ext_attr_float(call, "eps"),
  };
  for (int k = 0; k < job->table_count; k++) {
    lookups[k] = lookup_of(ids[k], tables[k]);
    EXT_TRY(make_rows_dense(call, tables[k], &lookups[k]));
  }
  return EXT_OK;
}

static ext_status run(ext_call *call, embedding_kernel *kernel) {
  ext_tensor *y = ext_output(call, "y");
  if (ext_tensor_size(y) == 0) return EXT_OK;
  lookup lookups[MAX_TABLES];
  embedding_job job;
  EXT_TRY(embedding_job_init(call, y, &job, lookups));
  job.out = ext_tensor_mutable_data(y, job.dtype);
  job.bias = ext_tensor_data(ext_input(call, "bias"), job.bias_dtype);
  return kernel(call, &job, lookups);
}

static ext_status on_cpu(ext_call *call) { return run(call, EXT_ISA_PICK(emb_layernorm_cpu)); }
static inline ext_status on_gpu(ext_call *call) { return run(call, emb_layernorm_gpu); }

EXT_OP(emb_layernorm) = {
    .doc =
        "Adds the rows that each of ids picks from its table, and normalises each sum over its "
        "last dim.",
    .inputs =
        "ids: list(K <= 64) strided int32 | int64[*], tables: list(K <= 64) strided T[_, H], "
        "scale: T | "
        "float32[H], bias: T | float32[H]",
    .attrs = "eps: float = 1e-5",
    .outputs = "y: T[*, H]",
    .types = "T: float16 | bfloat16 | float32 | float64",
    .cpu = on_cpu,
    .gpu = EXT_GPU(on_gpu),
    .shape = emb_layernorm_shape,
};

#define EMB_ARGS                                                                       \
  ARGS(ext_arg_list(NULL, EXT_ARG_TENSOR, count, ids),                                 \
       ext_arg_list(NULL, EXT_ARG_TENSOR, count, tables), ext_arg_tensor(NULL, scale), \
       ext_arg_tensor(NULL, bias), ext_arg_float(NULL, eps))

ext_tensor *ext_emb_layernorm(int count, ext_tensor *const *ids, ext_tensor *const *tables,
                              const ext_tensor *scale, const ext_tensor *bias, double eps) {
  return call_new(emb_layernorm_op, EMB_ARGS);
}

ext_status ext_emb_layernorm_into(ext_tensor *out, int count, ext_tensor *const *ids,
                                  ext_tensor *const *tables, const ext_tensor *scale,
                                  const ext_tensor *bias, double eps) {
  return call_into(__func__, out, emb_layernorm_op, EMB_ARGS);
}
