/* emb_layernorm: its declaration, shape rule and C functions. emb_layernorm.h has the overview. */
#include "emb_layernorm.h"

#include <math.h>

#include "../typed_call.h"

/* Ids of shape [B, S, 1], as Paddle has them, count as [B, S]. */
static int rank_of_ids(const ext_tensor *ids) { return (int)ext_min(ext_tensor_ndim(ids), 2); }

ext_status embedding_result_shape(ext_call *call, int *result_ndim, ext_extent result[3]) {
  double eps = ext_attr_is_known(call, "eps") ? ext_attr_float(call, "eps") : 0;
  if (!(eps >= 0) || isinf(eps))
    return ext_fail(EXT_INVALID_ARGUMENT, "eps is %g, but must be finite and not negative", eps);

  const ext_tensor *const *ids = ext_inputs(call, "ids");
  /* The ids broadcast to [B, S] or to [T], which is held here as [1, T]. */
  ext_extent one = ext_extent_of(1),
             shape[] = {one, one, ext_extent_at(call, ext_input(call, "scale"), 0)};
  int token_rank = 1, set_by[2] = {0, 0}; /* which ids set each dim, for the message */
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
      if (ext_extent_same(shape[d], one)) set_by[d] = k;
      if (ext_extent_broadcast(call, shape[d], ext_extent_at(call, ids[k], d - 2 + rank),
                               &shape[d]))
        continue;
      return ext_fail(EXT_INVALID_ARGUMENT,
                      "ids[%d] has shape %s and ids[%d] has shape %s, which don't broadcast",
                      set_by[d], ext_shape_text(ids[set_by[d]]).chars, k,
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

static ext_status run(ext_call *call) {
  const ext_tensor *y = ext_output(call, "y");
  if (ext_tensor_size(y) == 0) return EXT_OK;
  ext_gather gather;
  EXT_TRY(ext_gather_open(call, "ids", "tables", y, &gather));
  return normalise_tokens(call, &gather);
}

EXT_OP(emb_layernorm) = {
    .doc =
        "Adds the rows that each of ids picks from its table, and normalises each sum over its "
        "last dim.",
    .inputs =
        "ids: list(K <= 64) strided int32 | int64[*], tables: list(K <= 64) strided T[_, H], "
        "scale: T | float32[H], bias: T | float32[H]",
    .attrs = "eps: float = 1e-5",
    .outputs = "y: T[*, H]",
    .types = "T: float16 | bfloat16 | float32 | float64",
    .cpu = run,
    .gpu = EXT_GPU(run),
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
