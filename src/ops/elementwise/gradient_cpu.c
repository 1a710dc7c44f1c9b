#include <ext_tensor/pointwise_cpu.h>

#include "gradient.h"
#include "power.h"

#define BODIES(fn, T, function)                                               \
  EXT_POINTWISE_BODY3(fn##_##T##_x, T, T, T, T, function(fn, false, x, y, z)) \
  EXT_POINTWISE_BODY3(fn##_##T##_y, T, T, T, T, function(fn, true, x, y, z))
#define BODY_NAMES(fn, T) [fn] = {fn##_##T##_x, fn##_##T##_y},

/* clang-format off */
BASIC_FNS(BODIES, float, gradient_float)
BODIES(FN_MIN, float, gradient_float)
BODIES(FN_MAX, float, gradient_float)
ALL_FNS(BODIES, double, gradient_double)
BASIC_FNS(BODIES, ext_complex64, gradient_complex_float)
BASIC_FNS(BODIES, ext_complex128, gradient_complex_double)
/* clang-format on */

EXT_INLINE ext_status power_terms(bool of_y, int64_t groups, float *out, const void *const *in) {
  enum { LANES = EXT_POINTWISE_LANES };
  const float *x = in[0], *y = in[1], *z_grad = in[2];
  for (; groups > 0; groups--, out += LANES, x += LANES, y += LANES, z_grad += LANES) {
    float powers[LANES];
    for (int i = 0; i < LANES; i++) powers[i] = of_y ? y[i] : y[i] - 1;
    power_of_group(powers, x, powers);
#pragma omp simd
    for (int i = 0; i < LANES; i++)
      out[i] = power_gradient_float(of_y, x[i], y[i], z_grad[i], powers[i]);
  }
  return EXT_OK;
}

static ext_status FN_POW_float_x(int64_t groups, void *out, const void *const *in,
                                 const void *context) {
  (void)context;
  return power_terms(false, groups, out, in);
}

static ext_status FN_POW_float_y(int64_t groups, void *out, const void *const *in,
                                 const void *context) {
  (void)context;
  return power_terms(true, groups, out, in);
}

static ext_pointwise_body *const bodies[EXT_COMPLEX128 + 1][FN_COUNT][2] = {
    [EXT_FLOAT32] = {ALL_FNS(BODY_NAMES, float)},
    [EXT_FLOAT64] = {ALL_FNS(BODY_NAMES, double)},
    [EXT_COMPLEX64] = {BASIC_FNS(BODY_NAMES, ext_complex64)},
    [EXT_COMPLEX128] = {BASIC_FNS(BODY_NAMES, ext_complex128)},
};

ext_status EXT_ISA_NAME(gradient_cpu)(ext_call *call, binary_fn fn) {
  ext_pointwise_body *const *pair = bodies[ext_computing_dtype(ext_type(call, "T"))][fn];
  ext_pointwise_term terms[] = {{pair[0], NULL}, {pair[1], NULL}};
  if (fn == FN_ADD || fn == FN_SUB) terms[0].body = NULL; /* z_grad as it is */
  if (fn == FN_ADD) terms[1].body = NULL;
  return ext_pointwise_grads_cpu(call, terms);
}
