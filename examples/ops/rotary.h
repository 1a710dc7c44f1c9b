/* The arguments of a call, as both kernels take them. */
#pragma once

#include <ext_tensor/numeric.h>

/* Where the heads of q, or of k, lie in memory. */
typedef struct heads {
  void *data;                              /* [N, count, 2 * D] */
  int64_t count;                           /* heads in one token */
  int64_t token_stride, head_stride, step; /* the three dims' strides, in elements */
} heads;

typedef struct rotation {
  ext_dtype dtype;
  heads q, k;
  const float *cos, *sin; /* [N, D] */
  int64_t tokens, pairs;  /* N and D */
} rotation;

static inline heads heads_of(ext_call *call, const char *name) {
  ext_tensor *tensor = ext_output(call, name); /* a `mut` input is reached as an output */
  const int64_t *strides = ext_tensor_strides(tensor);
  heads h = {ext_tensor_mutable_strided_data(tensor, ext_tensor_dtype(tensor)),
             ext_tensor_shape(tensor)[1], strides[0], strides[1], strides[2]};
  return h;
}

static inline rotation rotation_of(ext_call *call) {
  rotation r = {
      .dtype = ext_type(call, "T"),
      .q = heads_of(call, "q"),
      .k = heads_of(call, "k"),
      .cos = (const float *)ext_tensor_data(ext_input(call, "cos"), EXT_FLOAT32),
      .sin = (const float *)ext_tensor_data(ext_input(call, "sin"), EXT_FLOAT32),
      .tokens = ext_dim(call, "N"),
      .pairs = ext_dim(call, "D"),
  };
  return r;
}
