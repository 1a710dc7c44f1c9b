/* The seven functions on one pair of values: apply_float, apply_double, apply_complex_float,
 * apply_complex_double, apply_uint32_t, apply_uint64_t and apply_quantized. Both devices compile
 * this same code. Pass `fn` as a constant, so that inlining leaves only its case. */
#pragma once

#include <ext_tensor/pointwise_math.h>

#include "elementwise.h"

#define real float
#define complex_number ext_complex64
#define MATH(name) name##f
#include "arithmetic_real.inc"

#define real double
#define complex_number ext_complex128
#define MATH(name) name
#include "arithmetic_real.inc"

#define bits uint32_t
#define signed_bits int32_t
#include "arithmetic_integer.inc"

#define bits uint64_t
#define signed_bits int64_t
#include "arithmetic_integer.inc"

/* 1.5 * 2^23, near which a float's last bit is worth 1. So adding it to a small float rounds that
 * to an integer, which is left in the low bits of the sum. */
#define ROUNDING_SHIFT 0x1.8p23F

/* 1 / x, to within 1 ULP. */
EXT_INLINE float reciprocal(float x) {
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return 1 / x;
#endif
}

/* Converts an integer of 16 bits or fewer, by ROUNDING_SHIFT in reverse. A GPU's own conversion
 * runs at a quarter of this rate. */
EXT_INLINE float int16_to_float(int32_t value) {
  return ext_float_from_bits(ext_float_to_bits(ROUNDING_SHIFT) + (uint32_t)value) - ROUNDING_SHIFT;
}

/* Scales x and y, applies `fn`, and rounds and clamps the scaled result to an int8. NaN gives 0. */
EXT_INLINE int8_t apply_quantized(binary_fn fn, quantized_scales scales, float x, float y) {
  float z = apply_float(fn, x * scales.x, y * scales.y) * scales.inverse_out;
#ifdef __CUDA_ARCH__
  int rounded; /* this one instruction also clamps, and makes NaN 0 */
  asm("cvt.rni.sat.s8.f32 %0, %1;" : "=r"(rounded) : "f"(z));
  return (int8_t)rounded;
#else
  int32_t zero = (int32_t)ext_float_to_bits(ROUNDING_SHIFT);
  int32_t bits = (int32_t)ext_float_to_bits(z + ROUNDING_SHIFT);
  bits = bits > zero - 128 ? bits : zero - 128;
  bits = bits < zero + 127 ? bits : zero + 127;
  return (int8_t)(bits & -(int32_t)(z == z));
#endif
}
