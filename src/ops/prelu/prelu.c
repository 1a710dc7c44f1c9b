/* prelu, the parametric ReLU: y = x > 0 ? x : alpha * x.
 *
 * This folder is a model for a pointwise op with a gradient. This file has the declarations, from
 * which the runtime checks a call and makes its outputs. The kernels give only the arithmetic of
 * one element, and the shared loops (ext_tensor/pointwise_loop.h) do the rest:
 *
 *               CPU                GPU
 *   prelu       prelu_cpu.c        prelu_gpu.cu
 *   prelu_grad  prelu_grad_cpu.c   prelu_grad_gpu.cu */
#include <ext_tensor/isa.h>
#include <ext_tensor/shape.h>

#include "../typed_call.h"

/* A *_cpu.c file is compiled for each instruction set. These define the kernels that pick one. */
EXT_ISA_KERNEL(prelu_cpu)
EXT_ISA_KERNEL(prelu_grad_cpu)
ext_kernel prelu_gpu, prelu_grad_gpu;

/* ext_attr_int gives a choice as its position in the declaration, so these follow PRELU_ATTRS. */
enum { MODE_ALL, MODE_CHANNEL, MODE_ELEMENT };
enum { FORMAT_NCHW, FORMAT_NHWC };

/* The shape rule, which runs before either op's kernel. Only alpha's size matters, and not its
 * shape. So the rule checks that size, and reshapes alpha so that ordinary broadcasting lines it up
 * with x:
 *
 *   mode      x              alpha becomes
 *   all       any            []
 *   channel   [N, C, H, W]   [C, 1, 1]
 *   channel   [N, H, W, C]   [C]
 *   element   [N, C, H, W]   [C, H, W]
 *
 * Sizes are ext_extents and not integers, because a host that traces the op may give them as
 * symbols. */
static ext_status prelu_shape(ext_call *call) {
  const ext_tensor *x = ext_input(call, "x"), *alpha = ext_input(call, "alpha");
  int64_t mode = ext_attr_int(call, "mode");
  int rank = ext_tensor_ndim(x);
  int least_rank = mode == MODE_CHANNEL ? 2 : mode == MODE_ELEMENT ? 1 : 0;
  if (rank < least_rank) {
    return ext_fail(EXT_INVALID_ARGUMENT,
                    "x has shape %s, but mode '%s' needs a rank of %d or more",
                    ext_shape_text(x).chars, ext_attr_string(call, "mode"), least_rank);
  }

  ext_extent alpha_shape[EXT_MAX_NDIM], alpha_size = ext_extent_of(1);
  int alpha_ndim = 0;
  if (mode == MODE_CHANNEL) {
    int channel_dim = ext_attr_int(call, "data_format") == FORMAT_NCHW ? 1 : rank - 1;
    alpha_shape[alpha_ndim++] = alpha_size = ext_extent_at(call, x, channel_dim);
    while (alpha_ndim < rank - channel_dim) alpha_shape[alpha_ndim++] = ext_extent_of(1);
  } else if (mode == MODE_ELEMENT) {
    alpha_size = ext_extent_product(call, x, 1);
    for (int d = 1; d < rank; d++) alpha_shape[alpha_ndim++] = ext_extent_at(call, x, d);
  }
  if (!ext_extent_match(call, ext_extent_product(call, alpha, 0), alpha_size)) {
    return ext_fail(
        EXT_INVALID_ARGUMENT,
        "alpha has shape %s, but its size must be %s for x of shape %s in mode '%s' and format %s",
        ext_shape_text(alpha).chars, ext_extent_text(alpha_size).chars, ext_shape_text(x).chars,
        ext_attr_string(call, "mode"), ext_attr_string(call, "data_format"));
  }
  return ext_reshape_input(call, "alpha", alpha_ndim, alpha_shape);
}

#define PRELU_ATTRS "mode: all | channel | element = all, data_format: NCHW | NHWC = NCHW"
#define PRELU_TYPES "T: float16 | bfloat16 | float32 | float64"

/* `strided` lets an input reach the kernel in any layout, with no copy, and `[*]` takes any shape.
 * The flag makes the inputs broadcast, and gives y their shape. The manual's page on declarations
 * has the whole notation. */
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

/* Hosts find an op's gradient by this name. `[...]` is one shape that x, y_grad and x_grad share.
 * `read for x_grad` says that alpha's values are not needed for alpha_grad, and a caller may leave
 * out an `optional` output. */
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

/* The typed C functions of ext_tensor/ops.h. They are a convenience: any op can be called through
 * ext_op_call. */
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
