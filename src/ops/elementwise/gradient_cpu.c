#include <ext_tensor/pointwise_cpu.h>

#include "gradient.h"

#define BODIES(fn, T, function)                                               \
  EXT_POINTWISE_BODY3(fn##_##T##_x, T, T, T, T, function(fn, false, x, y, z)) \
  EXT_POINTWISE_BODY3(fn##_##T##_y, T, T, T, T, function(fn, true, x, y, z))
#define BODY_NAMES(fn, T) [fn] = {fn##_##T##_x, fn##_##T##_y},

/* clang-format off */
ALL_FNS(BODIES, float, gradient_float)
ALL_FNS(BODIES, double, gradient_double)
BASIC_FNS(BODIES, ext_complex64, gradient_complex_float)
BASIC_FNS(BODIES, ext_complex128, gradient_complex_double)
/* clang-format on */

static ext_pointwise_body *const bodies[EXT_COMPLEX128 + 1][FN_COUNT][2] = {
    [EXT_FLOAT32] = {ALL_FNS(BODY_NAMES, float)},
    [EXT_FLOAT64] = {ALL_FNS(BODY_NAMES, double)},
    [EXT_COMPLEX64] = {BASIC_FNS(BODY_NAMES, ext_complex64)},
    [EXT_COMPLEX128] = {BASIC_FNS(BODY_NAMES, ext_complex128)},
};

ext_status EXT_ISA_NAME(gradient_cpu)(ext_call *call, binary_fn fn) {
  ext_pointwise_body *const *pair = bodies[ext_computing_dtype(ext_type(call, "T"))][fn];
  EXT_TRY(ext_pointwise_grad_cpu(call, 0, pair[0], NULL));
  return ext_pointwise_grad_cpu(call, 1, pair[1], NULL);
}
