#include <ext_tensor/pointwise_cpu.h>

#include "arithmetic.h"
#include "power.h"

/* No CPU divides vectors of integers, but the quotient in a float with more bits than they have
 * truncates to the same. y is not 0. */
EXT_INLINE uint32_t quotient(size_t size, bool is_signed, uint32_t x, uint32_t y) {
  if (size < 4) return (uint32_t)(int32_t)((float)(int32_t)x / (float)(int32_t)y);
  if (!is_signed) return x / y;
  bool wraps = (x == 1U << 31) & (y == UINT32_MAX);
  return (uint32_t)(int32_t)((double)(int32_t)x / (double)(int32_t)(wraps ? 1 : y));
}

#define FLOAT_BODY(fn, T) EXT_POINTWISE_FLOATS2(fn##_##T, apply_float(fn, x, y))
#define REAL_BODY(fn, T) EXT_POINTWISE_BODY2(fn##_##T, T, T, T, apply_##T(fn, x, y))
#define COMPLEX_BODY(fn, T, real) \
  EXT_POINTWISE_BODY2(fn##_##T, T, T, T, apply_complex_##real(fn, x, y))
#define INTEGER_BODY(fn, T, bits, is_signed)                                                       \
  EXT_POINTWISE_BODY2(                                                                             \
      fn##_##T##_unchecked, T, T, T,                                                               \
      (T)(fn == FN_DIV && sizeof(T) < 8 ? quotient(sizeof(T), is_signed, (uint32_t)x, (uint32_t)y) \
                                        : apply_##bits(fn, is_signed, (bits)x, (bits)y)))          \
  static ext_status fn##_##T(int64_t groups, void *out, const void *const *in,                     \
                             const void *context) {                                                \
    T zeros = 0;                                                                                   \
    for (int64_t i = 0; fn == FN_DIV && i < groups * EXT_POINTWISE_LANES; i++)                     \
      zeros |= ((const T *)in[1])[i] == 0;                                                         \
    return zeros ? describe_zero_divisor((ext_fault){0})                                           \
                 : fn##_##T##_unchecked(groups, out, in, context);                                 \
  }
#define BODY_NAME(fn, name) [fn] = {.computing = fn##_##name},
#define FLOAT_NAMES(fn, name) [fn] = EXT_POINTWISE_FLOAT_BODIES(fn##_##name),

/* clang-format off */
ALL_FNS(INTEGER_BODY, int8_t, uint32_t, true)
ALL_FNS(INTEGER_BODY, int16_t, uint32_t, true)
ALL_FNS(INTEGER_BODY, int32_t, uint32_t, true)
ALL_FNS(INTEGER_BODY, int64_t, uint64_t, true)
ALL_FNS(INTEGER_BODY, uint8_t, uint32_t, false)
ALL_FNS(INTEGER_BODY, uint16_t, uint32_t, false)
ALL_FNS(INTEGER_BODY, uint32_t, uint32_t, false)
ALL_FNS(INTEGER_BODY, uint64_t, uint64_t, false)
BASIC_FNS(FLOAT_BODY, float)
FLOAT_BODY(FN_MIN, float)
FLOAT_BODY(FN_MAX, float)
ALL_FNS(REAL_BODY, double)
BASIC_FNS(COMPLEX_BODY, ext_complex64, float)
BASIC_FNS(COMPLEX_BODY, ext_complex128, double)
/* clang-format on */

static ext_status FN_POW_float(int64_t groups, void *out, const void *const *in,
                               const void *context) {
  (void)context;
  for (int64_t i = 0; i < groups * EXT_POINTWISE_LANES; i += EXT_POINTWISE_LANES)
    power_of_group((float *)out + i, (const float *)in[0] + i, (const float *)in[1] + i);
  return EXT_OK;
}

static const ext_pointwise_bodies bodies[EXT_COMPLEX128 + 1][FN_COUNT] = {
    [EXT_INT8] = {ALL_FNS(BODY_NAME, int8_t)},
    [EXT_INT16] = {ALL_FNS(BODY_NAME, int16_t)},
    [EXT_INT32] = {ALL_FNS(BODY_NAME, int32_t)},
    [EXT_INT64] = {ALL_FNS(BODY_NAME, int64_t)},
    [EXT_UINT8] = {ALL_FNS(BODY_NAME, uint8_t)},
    [EXT_UINT16] = {ALL_FNS(BODY_NAME, uint16_t)},
    [EXT_UINT32] = {ALL_FNS(BODY_NAME, uint32_t)},
    [EXT_UINT64] = {ALL_FNS(BODY_NAME, uint64_t)},
    [EXT_FLOAT32] = {BASIC_FNS(FLOAT_NAMES, float) FLOAT_NAMES(FN_MIN, float)
                         FLOAT_NAMES(FN_MAX, float) BODY_NAME(FN_POW, float)},
    [EXT_FLOAT64] = {ALL_FNS(BODY_NAME, double)},
    [EXT_COMPLEX64] = {BASIC_FNS(BODY_NAME, ext_complex64)},
    [EXT_COMPLEX128] = {BASIC_FNS(BODY_NAME, ext_complex128)},
};

ext_status EXT_ISA_NAME(elementwise_cpu)(ext_call *call, binary_fn fn) {
  ext_dtype dtype = ext_computing_dtype(ext_tensor_dtype(ext_output(call, "z")));
  return ext_pointwise_cpu(call, bodies[dtype][fn], NULL);
}
