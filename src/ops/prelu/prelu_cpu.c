/* prelu on the CPU. */
#include <ext_tensor/pointwise_cpu.h>

#define PRELU(x, alpha) ((x) > 0 ? (x) : (alpha) * (x))

/* Each line defines a "body", a vector loop over dense arrays. The macros call the inputs x and y,
 * so y is alpha. BODY2 takes the types of the output, x and alpha. */
EXT_POINTWISE_FLOATS2(on_floats, PRELU(x, y))
EXT_POINTWISE_BODY2(on_doubles, double, double, double, PRELU(x, y))
EXT_POINTWISE_BODY2(on_doubles_with_float_alpha, double, double, float, PRELU(x, y))

ext_status EXT_ISA_NAME(prelu_cpu)(ext_call *call) {
  /* These serve float32 and both 16-bit floats, which are computed in float32. */
  ext_pointwise_bodies bodies = EXT_POINTWISE_FLOAT_BODIES(on_floats);
  if (ext_tensor_dtype(ext_output(call, "y")) == EXT_FLOAT64) {
    bool alpha_is_float = ext_tensor_dtype(ext_input(call, "alpha")) == EXT_FLOAT32;
    bodies.computing = alpha_is_float ? on_doubles_with_float_alpha : on_doubles;
  }
  return ext_pointwise_cpu(call, bodies, NULL);
}
