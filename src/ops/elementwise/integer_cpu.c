/* The CPU kernel of the seven ops on integers. Division and pow have loops of their own, written so
 * that they vectorise. */
#include <ext_tensor/pointwise_cpu.h>

#include "arithmetic.h"

enum { GROUP_LENGTH = EXT_POINTWISE_LANES };

/* Below, `size` and `is_signed` describe the dtype, and are constants. */
EXT_INLINE uint64_t element(size_t size, bool is_signed, const void *array, int64_t i) {
  if (size == 1)
    return is_signed ? (uint64_t)((const int8_t *)array)[i] : ((const uint8_t *)array)[i];
  if (size == 2)
    return is_signed ? (uint64_t)((const int16_t *)array)[i] : ((const uint16_t *)array)[i];
  return size == 4 ? ((const uint32_t *)array)[i] : ((const uint64_t *)array)[i];
}

EXT_INLINE void set_element(size_t size, void *array, int64_t i, uint64_t value) {
  if (size == 1) ((uint8_t *)array)[i] = (uint8_t)value;
  if (size == 2) ((uint16_t *)array)[i] = (uint16_t)value;
  if (size == 4) ((uint32_t *)array)[i] = (uint32_t)value;
  if (size == 8) ((uint64_t *)array)[i] = value;
}

/* x / y, where y is not 0. These instruction sets can't divide vectors of integers. But the
 * quotient in a float that has more bits than the integers do truncates to the same value. */
EXT_INLINE uint64_t quotient(size_t size, bool is_signed, uint64_t x, uint64_t y) {
  if (size == 8) return apply_uint64_t(FN_DIV, is_signed, x, y);
  if (size == 4 && !is_signed) return (uint32_t)x / (uint32_t)y;
  int32_t dividend = (int32_t)x, divisor = (int32_t)y;
  if (size < 4) return (uint32_t)(int32_t)((float)dividend / (float)divisor);
  bool wraps = (dividend == INT32_MIN) & (divisor == -1);
  return (uint32_t)(int32_t)((double)dividend / (wraps ? 1 : divisor));
}

EXT_INLINE ext_status divide(size_t size, bool is_signed, int64_t count, void *out, const void *x,
                             const void *y) {
  uint8_t any_zero = 0;
  for (int64_t i = 0; i < count; i++) any_zero |= element(size, false, y, i) == 0;
  if (any_zero) return describe_zero_divisor((ext_fault){0});
#pragma omp simd
  for (int64_t i = 0; i < count; i++) {
    set_element(
        size, out, i,
        quotient(size, is_signed, element(size, is_signed, x, i), element(size, is_signed, y, i)));
  }
  return EXT_OK;
}

/* Exponentiation by squaring, on a whole group in step, for as many bits as its largest exponent
 * has. A negative exponent gives 0, unless the base is 1 or -1. */
EXT_INLINE void exponentiate_group(size_t size, bool is_signed, int64_t start, void *out,
                                   const void *x, const void *y) {
  uint32_t bases[GROUP_LENGTH], exponents[GROUP_LENGTH], results[GROUP_LENGTH], any_bits = 0;
  for (int i = 0; i < GROUP_LENGTH; i++) {
    uint32_t base = (uint32_t)element(size, is_signed, x, start + i);
    uint32_t exponent = (uint32_t)element(size, is_signed, y, start + i);
    bool is_negative = is_signed & ((int32_t)exponent < 0);
    bases[i] = base;
    results[i] = (is_negative & (base != 1) & (base != UINT32_MAX)) ? 0 : 1;
    any_bits |= exponents[i] = is_negative ? exponent & 1 : exponent;
  }
  for (uint32_t bit = 1; any_bits != 0; any_bits >>= 1, bit <<= 1) {
    for (int i = 0; i < GROUP_LENGTH; i++) {
      results[i] *= exponents[i] & bit ? bases[i] : 1;
      bases[i] *= bases[i];
    }
  }
  for (int i = 0; i < GROUP_LENGTH; i++) set_element(size, out, start + i, results[i]);
}

EXT_INLINE ext_status exponentiate(size_t size, bool is_signed, int64_t count, void *out,
                                   const void *x, const void *y) {
  if (size < 8) {
    for (int64_t i = 0; i < count; i += GROUP_LENGTH)
      exponentiate_group(size, is_signed, i, out, x, y);
    return EXT_OK;
  }
  for (int64_t i = 0; i < count; i++) {
    set_element(
        size, out, i,
        power_uint64_t(is_signed, element(size, is_signed, x, i), element(size, is_signed, y, i)));
  }
  return EXT_OK;
}

/* The functions that need no loop of their own. */
#define SIMPLE_FNS(X, ...) \
  X(FN_ADD, __VA_ARGS__)   \
  X(FN_SUB, __VA_ARGS__) X(FN_MUL, __VA_ARGS__) X(FN_MIN, __VA_ARGS__) X(FN_MAX, __VA_ARGS__)
#define SIMPLE_BODY(fn, T, bits, is_signed) \
  EXT_POINTWISE_BODY2(fn##_##T, T, T, T, (T)apply_##bits(fn, is_signed, (bits)x, (bits)y))
#define BODY_OF(function, fn, T, is_signed)                                          \
  static ext_status fn##_##T(int64_t groups, void *out, const void *const *in,       \
                             const void *context) {                                  \
    (void)context;                                                                   \
    return function(sizeof(T), is_signed, groups * GROUP_LENGTH, out, in[0], in[1]); \
  }
#define BODIES(T, bits, is_signed)            \
  SIMPLE_FNS(SIMPLE_BODY, T, bits, is_signed) \
  BODY_OF(divide, FN_DIV, T, is_signed)       \
  BODY_OF(exponentiate, FN_POW, T, is_signed)
#define BODY_NAME(fn, T) [fn] = fn##_##T,

/* clang-format off */
BODIES(int8_t, uint32_t, true)
BODIES(int16_t, uint32_t, true)
BODIES(int32_t, uint32_t, true)
BODIES(int64_t, uint64_t, true)
BODIES(uint8_t, uint32_t, false)
BODIES(uint16_t, uint32_t, false)
BODIES(uint32_t, uint32_t, false)
BODIES(uint64_t, uint64_t, false)
/* clang-format on */

static ext_pointwise_body *const bodies[EXT_UINT64 + 1][FN_COUNT] = {
    [EXT_INT8] = {ALL_FNS(BODY_NAME, int8_t)},     [EXT_INT16] = {ALL_FNS(BODY_NAME, int16_t)},
    [EXT_INT32] = {ALL_FNS(BODY_NAME, int32_t)},   [EXT_INT64] = {ALL_FNS(BODY_NAME, int64_t)},
    [EXT_UINT8] = {ALL_FNS(BODY_NAME, uint8_t)},   [EXT_UINT16] = {ALL_FNS(BODY_NAME, uint16_t)},
    [EXT_UINT32] = {ALL_FNS(BODY_NAME, uint32_t)}, [EXT_UINT64] = {ALL_FNS(BODY_NAME, uint64_t)},
};

ext_status EXT_ISA_NAME(elementwise_integer_cpu)(ext_call *call, binary_fn fn) {
  ext_dtype dtype = ext_tensor_dtype(ext_output(call, "z"));
  return ext_pointwise_cpu(call, (ext_pointwise_bodies){.computing = bodies[dtype][fn]}, NULL);
}
