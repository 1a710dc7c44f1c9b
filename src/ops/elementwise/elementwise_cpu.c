/* The CPU kernel of the seven ops: a table with a body for each computing type and function.
 * Integers are in integer_cpu.c. */
#include <ext_tensor/pointwise_cpu.h>

#include "arithmetic.h"
#include "power.h"

/* Each of these defines the bodies named `<fn>_<T>`. pow has its own, which takes a group at a
 * time. */
#define FLOAT_BODY(fn, T) EXT_POINTWISE_FLOATS2(fn##_##T, apply_float(fn, x, y))
#define REAL_BODY(fn, T) EXT_POINTWISE_BODY2(fn##_##T, T, T, T, apply_##T(fn, x, y))
#define COMPLEX_BODY(fn, T, real) \
  EXT_POINTWISE_BODY2(fn##_##T, T, T, T, apply_complex_##real(fn, x, y))
#define POWER_BODY(T)                                                               \
  static ext_status FN_POW_##T(int64_t groups, void *out, const void *const *in,    \
                               const void *context) {                               \
    (void)context;                                                                  \
    for (int64_t i = 0; i < groups * EXT_POINTWISE_LANES; i += EXT_POINTWISE_LANES) \
      powers_##T(EXT_POINTWISE_LANES, (T *)out + i, NULL, (const T *)in[0] + i,     \
                 (const T *)in[1] + i);                                             \
    return EXT_OK;                                                                  \
  }

/* Entries of the table. */
#define BODY_NAME(fn, name) [fn] = {.computing = fn##_##name},
#define FLOAT_NAMES(fn, name) [fn] = EXT_POINTWISE_FLOAT_BODIES(fn##_##name),

/* clang-format off */
FNS_BUT_POW(FLOAT_BODY, float)
POWER_BODY(float)
FNS_BUT_POW(REAL_BODY, double)
POWER_BODY(double)
BASIC_FNS(COMPLEX_BODY, ext_complex64, float)
BASIC_FNS(COMPLEX_BODY, ext_complex128, double)
/* clang-format on */

static const ext_pointwise_bodies bodies[EXT_DTYPE_END_][FN_COUNT] = {
    [EXT_FLOAT32] = {FNS_BUT_POW(FLOAT_NAMES, float) BODY_NAME(FN_POW, float)},
    [EXT_FLOAT64] = {ALL_FNS(BODY_NAME, double)},
    [EXT_COMPLEX64] = {BASIC_FNS(BODY_NAME, ext_complex64)},
    [EXT_COMPLEX128] = {BASIC_FNS(BODY_NAME, ext_complex128)},
};

elementwise_kernel EXT_ISA_NAME(elementwise_integer_cpu);

ext_status EXT_ISA_NAME(elementwise_cpu)(ext_call *call, binary_fn fn) {
  ext_dtype dtype = ext_computing_dtype(ext_tensor_dtype(ext_output(call, "z")));
  if (dtype <= EXT_UINT64) return EXT_ISA_NAME(elementwise_integer_cpu)(call, fn);
  return ext_pointwise_cpu(call, bodies[dtype][fn], NULL);
}
