/* prelu's gradients on the CPU. A body gives one "term" for each element of x, and the loop sums
 * alpha's terms over the elements that share an alpha. */
#include <ext_tensor/pointwise_cpu.h>

#define X_TERM(x, alpha, y_grad) ((x) > 0 ? (y_grad) : (alpha) * (y_grad))
#define ALPHA_TERM(x, y_grad) ((x) > 0 ? 0 : (x) * (y_grad))

/* Defines the bodies `name_x` and `name_alpha`. BODY3 takes the types of the term and the three
 * inputs, which it calls x, y and z. So y is alpha, and z is y_grad. */
#define BODIES(name, T, Alpha)                                   \
  EXT_POINTWISE_BODY3(name##_x, T, T, Alpha, T, X_TERM(x, y, z)) \
  EXT_POINTWISE_BODY3(name##_alpha, T, T, Alpha, T, ALPHA_TERM(x, z))

BODIES(floats, float, float) /* also for 16-bit floats */
BODIES(doubles, double, double)
BODIES(mixed, double, float)

static ext_status run(ext_call *call, ext_pointwise_body *x_body, ext_pointwise_body *alpha_body) {
  return ext_pointwise_grad_cpu(call, (ext_pointwise_term[]){{x_body, NULL}, {alpha_body, NULL}});
}

ext_status EXT_ISA_NAME(prelu_grad_cpu)(ext_call *call) {
  if (ext_type(call, "T") != EXT_FLOAT64) return run(call, floats_x, floats_alpha);
  if (ext_tensor_dtype(ext_input(call, "alpha")) == EXT_FLOAT32)
    return run(call, mixed_x, mixed_alpha);
  return run(call, doubles_x, doubles_alpha);
}
