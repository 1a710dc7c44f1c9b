/* The CPU kernel of the seven gradients: a table with two bodies, for x_grad and y_grad, for each
 * computing type and function. */
#include <ext_tensor/pointwise_cpu.h>

#include "gradient.h"

#define BODIES(fn, T, function)                                               \
  EXT_POINTWISE_BODY3(fn##_##T##_x, T, T, T, T, function(fn, false, x, y, z)) \
  EXT_POINTWISE_BODY3(fn##_##T##_y, T, T, T, T, function(fn, true, x, y, z))
#define POWER_BODY(name, T, for_y)                                                                \
  static ext_status name(int64_t groups, void *out, const void *const *in, const void *context) { \
    const T *x = in[0], *y = in[1], *z = in[2];                                                   \
    (void)context;                                                                                \
    for (int64_t i = 0; i < groups * GROUP_LENGTH; i += GROUP_LENGTH)                             \
      power_gradients_##T(for_y, GROUP_LENGTH, (T *)out + i, x + i, y + i, z + i);                \
    return EXT_OK;                                                                                \
  }
#define BODY_NAMES(fn, T) [fn] = {fn##_##T##_x, fn##_##T##_y},

enum { GROUP_LENGTH = EXT_POINTWISE_LANES };

/* clang-format off */
FNS_BUT_POW(BODIES, float, gradient_float)
FNS_BUT_POW(BODIES, double, gradient_double)
POWER_BODY(FN_POW_float_x, float, false)
POWER_BODY(FN_POW_float_y, float, true)
POWER_BODY(FN_POW_double_x, double, false)
POWER_BODY(FN_POW_double_y, double, true)
BASIC_FNS(BODIES, ext_complex64, gradient_complex_float)
BASIC_FNS(BODIES, ext_complex128, gradient_complex_double)
/* clang-format on */

static ext_pointwise_body *const bodies[EXT_DTYPE_END_][FN_COUNT][2] = {
    [EXT_FLOAT32] = {ALL_FNS(BODY_NAMES, float)},
    [EXT_FLOAT64] = {ALL_FNS(BODY_NAMES, double)},
    [EXT_COMPLEX64] = {BASIC_FNS(BODY_NAMES, ext_complex64)},
    [EXT_COMPLEX128] = {BASIC_FNS(BODY_NAMES, ext_complex128)},
};

ext_status EXT_ISA_NAME(elementwise_grad_cpu)(ext_call *call, binary_fn fn) {
  ext_pointwise_body *const *pair = bodies[ext_computing_dtype(ext_type(call, "T"))][fn];
  ext_pointwise_term terms[] = {{pair[0], NULL}, {pair[1], NULL}};
  if (fn == FN_ADD || fn == FN_SUB) terms[0].body = NULL; /* z_grad as it is */
  if (fn == FN_ADD) terms[1].body = NULL;
  return ext_pointwise_grad_cpu(call, terms);
}
