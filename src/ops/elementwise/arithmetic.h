/* The seven functions on one pair of values. Both devices compile this, so they give the same
 * bits. Pass `fn` as a constant. */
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

EXT_INLINE int8_t apply_quantized(binary_fn fn, scales steps, float x, float y) {
  float z = apply_float(fn, x * steps.x, y * steps.y) * steps.inverse_out;
#ifdef __CUDA_ARCH__
  int rounded; /* this one instruction also clamps, and makes NaN 0 */
  asm("cvt.rni.sat.s8.f32 %0, %1;" : "=r"(rounded) : "f"(z));
  return (int8_t)rounded;
#else
  /* At this size a float's last place is 1, so the sum rounds z to even, into the low bits. */
  const float shift = 0x1.8p23F;
  int32_t zero = (int32_t)ext_float_to_bits(shift), bits = (int32_t)ext_float_to_bits(z + shift);
  bits = bits > zero - 128 ? bits : zero - 128;
  bits = bits < zero + 127 ? bits : zero + 127;
  return (int8_t)(bits & -(int32_t)(z == z));
#endif
}
