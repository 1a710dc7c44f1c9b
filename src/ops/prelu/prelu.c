#include <ext_tensor/isa.h>
#include <ext_tensor/shape.h>

#include "../typed_call.h"

EXT_ISA_KERNEL(prelu_cpu)
EXT_ISA_KERNEL(prelu_grad_cpu)
ext_kernel prelu_gpu, prelu_grad_gpu;

enum { MODE_ALL, MODE_CHANNEL, MODE_ELEMENT };
enum { FORMAT_NCHW, FORMAT_NHWC };

/* Lines alpha up with the dims of x that it spans. Broadcasting does the rest. */
static ext_status prelu_shape(ext_call *call) {
  const ext_tensor *x = ext_input(call, "x"), *alpha = ext_input(call, "alpha");
  int64_t mode = ext_attr_int(call, "mode");
  int rank = ext_tensor_ndim(x), least_rank = mode == MODE_CHANNEL ? 2 : mode == MODE_ELEMENT;
  if (rank < least_rank) {
    return ext_fail(EXT_INVALID_ARGUMENT,
                    "x has shape %s, but mode '%s' needs a rank of %d or more",
                    ext_shape_text(x).chars, ext_attr_string(call, "mode"), least_rank);
  }

  ext_extent dims[EXT_MAX_NDIM], count = ext_extent_of(1);
  int ndim = 0;
  if (mode == MODE_CHANNEL) {
    int channel = ext_attr_int(call, "data_format") == FORMAT_NCHW ? 1 : rank - 1;
    dims[ndim++] = count = ext_extent_at(call, x, channel);
    while (ndim < rank - channel) dims[ndim++] = ext_extent_of(1);
  } else if (mode == MODE_ELEMENT) {
    count = ext_extent_product(call, x, 1);
    for (int d = 1; d < rank; d++) dims[ndim++] = ext_extent_at(call, x, d);
  }
  if (!ext_extent_match(call, ext_extent_product(call, alpha, 0), count)) {
    return ext_fail(
        EXT_INVALID_ARGUMENT,
        "alpha has shape %s, but its size must be %s for x of shape %s in mode '%s' and format %s",
        ext_shape_text(alpha).chars, ext_extent_text(count).chars, ext_shape_text(x).chars,
        ext_attr_string(call, "mode"), ext_attr_string(call, "data_format"));
  }
  return ext_reshape_input(call, "alpha", ndim, dims);
}

#define PRELU_ATTRS "mode: all | channel | element = all, data_format: NCHW | NHWC = NCHW"
#define PRELU_TYPES "T: float16 | bfloat16 | float32 | float64"

EXT_OP(prelu) = {
    .doc =
        "x where it is above zero, and alpha * x elsewhere. There is one alpha for all, one per "
        "channel, or one per element of a sample.",
    .inputs = "x: strided T[*], alpha: strided T | float32[*]",
    .attrs = PRELU_ATTRS,
    .outputs = "y: T[*]",
    .types = PRELU_TYPES,
    .cpu = prelu_cpu,
    .gpu = EXT_GPU(prelu_gpu),
    .shape = prelu_shape,
    .flags = EXT_OP_POINTWISE,
};

EXT_OP(prelu_grad) = {
    .doc = "The gradients of prelu. Where x is 0 they are those of alpha * x.",
    .inputs =
        "x: strided T[...], alpha: strided T | float32[*] read for x_grad, y_grad: strided T[...]",
    .attrs = PRELU_ATTRS,
    .outputs = "x_grad: optional T[...], alpha_grad: optional T | float32[*]",
    .types = PRELU_TYPES,
    .cpu = prelu_grad_cpu,
    .gpu = EXT_GPU(prelu_grad_gpu),
    .shape = prelu_shape,
    .flags = EXT_OP_POINTWISE,
};

#define PRELU_ARGS                                                                       \
  ARGS(ext_arg_tensor(NULL, x), ext_arg_tensor(NULL, alpha), ext_arg_string(NULL, mode), \
       ext_arg_string(NULL, data_format))

ext_tensor *ext_prelu(const ext_tensor *x, const ext_tensor *alpha, const char *mode,
                      const char *data_format) {
  return call_new(prelu_op, PRELU_ARGS);
}

ext_status ext_prelu_into(ext_tensor *out, const ext_tensor *x, const ext_tensor *alpha,
                          const char *mode, const char *data_format) {
  return call_into(__func__, out, prelu_op, PRELU_ARGS);
}
