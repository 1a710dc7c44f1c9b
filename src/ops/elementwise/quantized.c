/* Declares quantized_elementwise: any of the seven functions on int8 tensors that stand for real
 * values, each by a scale. y may instead be float32. */
#include <ext_tensor/isa.h>
#include <ext_tensor/shape.h>
#include <float.h>

#include "../typed_call.h"
#include "elementwise.h"

quantized_kernel EXT_ISA_VARIANTS(quantized_cpu);

/* The shape rule. A host that traces the op may not know a scale yet, and then it is not
 * checked. */
static ext_status check_scales_and_align(ext_call *call) {
  static const char *const names[] = {"x_scale", "y_scale", "out_scale"};
  for (int i = 0; i < 3; i++) {
    if (!ext_attr_is_known(call, names[i])) continue;
    double scale = ext_attr_float(call, names[i]);
    if (!(scale >= FLT_MIN && scale <= FLT_MAX)) {
      return ext_fail(EXT_INVALID_ARGUMENT,
                      "%s is %g, but must be a positive step within float32's range", names[i],
                      scale);
    }
  }
  return align_at_axis(call);
}

static ext_status run(ext_call *call, quantized_kernel *kernel) {
  quantized_scales scales = {(float)ext_attr_float(call, "x_scale"),
                             (float)ext_attr_float(call, "y_scale"),
                             (float)(1 / ext_attr_float(call, "out_scale"))};
  return kernel(call, (binary_fn)ext_attr_int(call, "fn"), scales);
}

static ext_status on_cpu(ext_call *call) { return run(call, EXT_ISA_PICK(quantized_cpu)); }
static inline ext_status on_gpu(ext_call *call) { return run(call, quantized_gpu); }

EXT_OP(quantized_elementwise) = {
    .doc =
        "fn(x * x_scale, y * y_scale) / out_scale, rounded to even and clamped to int8. A scale is "
        "a step, not a range.",
    .inputs = "x: strided int8[*], y: strided int8 | float32[*]",
    .attrs =
        "fn: add | sub | mul | div | min | max | pow, x_scale: float, y_scale: float, out_scale: "
        "float, axis: int = -1",
    .outputs = "z: int8[*]",
    .cpu = on_cpu,
    .gpu = EXT_GPU(on_gpu),
    .shape = check_scales_and_align,
    .flags = EXT_OP_POINTWISE,
};

#define QUANTIZED_ARGS                                                                             \
  ARGS(ext_arg_tensor(NULL, x), ext_arg_tensor(NULL, y), ext_arg_string(NULL, fn),                 \
       ext_arg_float(NULL, x_scale), ext_arg_float(NULL, y_scale), ext_arg_float(NULL, out_scale), \
       ext_arg_int(NULL, axis))

ext_tensor *ext_quantized_elementwise(const ext_tensor *x, const ext_tensor *y, const char *fn,
                                      double x_scale, double y_scale, double out_scale, int axis) {
  return call_new(quantized_elementwise_op, QUANTIZED_ARGS);
}

ext_status ext_quantized_elementwise_into(ext_tensor *out, const ext_tensor *x, const ext_tensor *y,
                                          const char *fn, double x_scale, double y_scale,
                                          double out_scale, int axis) {
  return call_into(__func__, out, quantized_elementwise_op, QUANTIZED_ARGS);
}
