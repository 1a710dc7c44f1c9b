#include <ext_tensor/pointwise_cpu.h>

/* Here y is alpha, and z is y_grad. */
#define BODIES(name, T, Alpha)                                     \
  EXT_POINTWISE_BODY3(name##_x, T, T, Alpha, T, x > 0 ? z : y * z) \
  EXT_POINTWISE_BODY3(name##_alpha, T, T, Alpha, T, x > 0 ? 0 : x * z)

BODIES(floats, float, float)
BODIES(doubles, double, double)
BODIES(doubles_by_floats, double, float)

static ext_status run(ext_call *call, ext_pointwise_body *of_x, ext_pointwise_body *of_alpha) {
  return ext_pointwise_grad_cpu(call, (ext_pointwise_term[]){{of_x, NULL}, {of_alpha, NULL}});
}

ext_status EXT_ISA_NAME(prelu_grad_cpu)(ext_call *call) {
  if (ext_type(call, "T") != EXT_FLOAT64) return run(call, floats_x, floats_alpha);
  if (ext_tensor_dtype(ext_input(call, "alpha")) == EXT_FLOAT32)
    return run(call, doubles_by_floats_x, doubles_by_floats_alpha);
  return run(call, doubles_x, doubles_alpha);
}
