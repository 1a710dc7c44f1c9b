/* What both devices do for one pair of a head's values. */
#pragma once

#include <ext_tensor/numeric.h>

typedef struct rotation {
  ext_dtype dtype;
  void *heads; /* [N, H, 2 * D], with any strides */
  int64_t token_stride, head_stride, stride;
  int64_t head_count, half, pairs; /* H, D and N * H * D */
  const float *cos, *sin;          /* [N, D] */
} rotation;

EXT_INLINE void rotate_pair(const rotation *r, int64_t pair) {
  int64_t d = pair % r->half, head = pair / r->half % r->head_count;
  int64_t token = pair / r->half / r->head_count;
  int64_t first = token * r->token_stride + head * r->head_stride + d * r->stride;
  int64_t second = first + r->half * r->stride;
  float a = ext_float_at(r->heads, r->dtype, first), b = ext_float_at(r->heads, r->dtype, second);
  float cos = r->cos[token * r->half + d], sin = r->sin[token * r->half + d];
  ext_set_float_at(r->heads, r->dtype, first, a * cos - b * sin);
  ext_set_float_at(r->heads, r->dtype, second, b * cos + a * sin);
}

static inline rotation rotation_of(ext_call *call, const char *name) {
  ext_tensor *heads = ext_output(call, name); /* which is how a `mut` input is written */
  const int64_t *strides = ext_tensor_strides(heads);
  rotation r = {
      .dtype = ext_tensor_dtype(heads),
      .heads = ext_tensor_mutable_strided_data(heads, ext_tensor_dtype(heads)),
      .token_stride = strides[0],
      .head_stride = strides[1],
      .stride = strides[2],
      .head_count = ext_tensor_shape(heads)[1],
      .half = ext_dim(call, "D"),
      .pairs = ext_tensor_size(heads) / 2,
      .cos = (const float *)ext_tensor_data(ext_input(call, "cos"), EXT_FLOAT32),
      .sin = (const float *)ext_tensor_data(ext_input(call, "sin"), EXT_FLOAT32),
  };
  return r;
}
