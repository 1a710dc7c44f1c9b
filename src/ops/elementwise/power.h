/* x^y for a few elements at once: a group on the CPU, or a pack on the GPU. It defines powers_float
 * and powers_double.
 *
 * The libraries' float versions are slow. glibc's vector powf computes in doubles, and falls back
 * to scalar code for a negative or zero x. CUDA's powf takes twice the instructions of this one.
 *
 * x^y is 2^(y * log2(x)). An error in that exponent grows with its size, so one float is too coarse
 * for it. Where there is a fused multiply-add, it is kept as the sum of two floats ("double-float"
 * arithmetic). The result is within 2 ULP, with C's special cases. The polynomials are minimax
 * fits. */
#pragma once

#include <ext_tensor/pointwise_loop.h>
#include <float.h>

#include "arithmetic.h"

#ifdef __CUDACC__
#define FOR_EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)
#else
#define FOR_EACH(i, count) for (int i = 0; i < (count); i++)
#endif

#if defined(__FMA__) || defined(__ARM_FEATURE_FMA) || defined(__CUDACC__)

/* The value high + low, where `low` is what rounding left out of `high`. */
typedef struct double_float {
  float high, low;
} double_float;

EXT_INLINE void store_parts(double_float sum, float *high, float *low) {
  *high = sum.high;
  *low = sum.low;
}

/* log2(x) - `scaled`, to about 31 bits. x must be positive and normal. */
EXT_INLINE double_float precise_log2(float x, int32_t scaled) {
  const uint32_t root_half = 0x3f3504f3;
  const float c = 0x1.715476p+1F, c_low = 3.851926e-8F; /* 2 / ln 2 */

  /* x is (1 + n) * 2^exponent, with 1 + n within a factor of root 2 of 1. */
  uint32_t bits = ext_float_to_bits(x) - root_half;
  float exponent = (float)(((int32_t)bits >> 23) - scaled);
  float n = ext_float_from_bits((bits & 0x7fffff) + root_half) - 1;

  /* log2(1 + n) is c * atanh(s), where s is n / (2 + n). */
  float inverse = reciprocal(2 + n), s = n * inverse, z = s * s;
  float s_low = fmaf(-s, n, fmaf(-2, s, n)) * inverse;
  float series =
      z * fmaf(fmaf(fmaf(0x1.5890b6p-2F, z, 0x1.a5d044p-2F), z, 0x1.2776ep-1F), z, 0x1.ec709ep-1F);
  float linear = fmaf(c, s, exponent), high = fmaf(s, series, linear);
  float low = fmaf(s_low, fmaf(z, c, c), fmaf(s, c_low, fmaf(c, s, exponent - linear)));
  return (double_float){high, low + fmaf(s, series, linear - high)};
}

/* The same for an x that may also be zero, subnormal, infinite or NaN. */
EXT_INLINE double_float log2_of_any(float x) {
  bool subnormal = x < 0x1p-126F;
  double_float log = precise_log2(x * (subnormal ? 0x1p23F : 1), subnormal ? 23 : 0);
  log.high = x == 0 ? -INFINITY : x < INFINITY ? log.high : x;
  return log;
}

EXT_INLINE double_float times(float y, double_float log) {
  float high = y * log.high;
  return (double_float){high, fmaf(y, log.low, fmaf(y, log.high, -high))};
}

/* 2^(high + low - round(high)). */
EXT_INLINE float exp2_of_fraction(float high, float low) {
  float f = high - (high + ROUNDING_SHIFT - ROUNDING_SHIFT) + low;
  float series =
      fmaf(fmaf(fmaf(0x1.416d14p-13F, f, 0x1.5f09a6p-10F), f, 0x1.3b2dep-7F), f, 0x1.c6af7ap-5F);
  return fmaf(fmaf(fmaf(series, f, 0x1.ebfbdcp-3F), f, 0x1.62e43p-1F), f, 1);
}

/* 2^(high + low), where the result is a normal float, so that round(high) can be added to its
 * exponent's bits. */
EXT_INLINE float exp2_to_normal(float high, float low) {
  return ext_float_from_bits(ext_float_to_bits(exp2_of_fraction(high, low)) +
                             (ext_float_to_bits(high + ROUNDING_SHIFT) << 23));
}

/* 2^(high + low) in any range. 2^round(high) may not fit a float, so it comes as two factors. */
EXT_INLINE float exp2_of_any(float high, float low) {
  const float bound = 160; /* past which the result is 0 or infinite */
  bool is_past = fabsf(high) > bound;
  high = is_past ? copysignf(bound, high) : high;
  uint32_t twice_biased = ext_float_to_bits(high + ROUNDING_SHIFT) + 2 * 127,
           first_biased = twice_biased / 2;
  return exp2_of_fraction(high, is_past ? 0 : low) * ext_float_from_bits(first_biased << 23) *
         ext_float_from_bits((twice_biased - first_biased) << 23);
}

/* Makes x^y from `magnitude`, which is |x|^y, by C's rules: the sign for an odd y, NaN for a
 * negative x and a fractional y, and so on. */
EXT_INLINE float with_special_cases(float magnitude, float x, float y) {
  int32_t whole = (int32_t)(fabsf(y) < 0x1p24F ? y : 0); /* any larger one is even */
  uint32_t is_fraction = -(uint32_t)(truncf(y) != y);
  uint32_t sign = ext_float_to_bits(x) & (uint32_t)whole << 31 & ~is_fraction;
  uint32_t undefined = is_fraction & -(uint32_t)((x < 0) & (x > -INFINITY));
  magnitude = ((y == 0) | (fabsf(x) == 1)) ? 1 : magnitude;
  magnitude = y == 2 ? x * x : magnitude;
  return ext_float_from_bits(ext_float_to_bits(magnitude) | sign | undefined);
}

/* How many floats `value` is above `origin`, which is positive. One below it wraps round. */
EXT_INLINE uint32_t distance(float value, float origin) {
  return ext_float_to_bits(value) - ext_float_to_bits(origin);
}

typedef struct bounds {
  uint32_t least, most;
} bounds;

/* The least and the greatest distance of some values, which tests them all against a range at
 * once. */
EXT_INLINE bounds distances(int count, const float *values, float origin) {
  uint32_t least = UINT32_MAX, most = 0;
  FOR_EACH(i, count) {
    uint32_t own = distance(values[i], origin);
    least = own < least ? own : least;
    most = own > most ? own : most;
  }
  return (bounds){least, most};
}

/* out = x^y, for at most a group of elements. If `logs` is not NULL, it gets ln x.
 *
 * Each stage has a loop of its own, since one long loop would stall on its own chain of dependent
 * results. When every element is in the usual range, the stages skip their special cases, and give
 * the same bits. */
EXT_INLINE void powers_float(int count, float *out, float *logs, const float *x, const float *y) {
  const float ln2 = 0x1.62e43p-1F;
  float high[EXT_POINTWISE_LANES], low[EXT_POINTWISE_LANES];
  bool has_squares = distances(count, y, 2).least == 0;
  if (has_squares && !logs && distances(count, y, 2).most == 0) {
    FOR_EACH(i, count) high[i] = x[i] * x[i];
    memcpy(out, high, count * sizeof *out);
    return;
  }
  bool x_is_usual = distances(count, x, FLT_MIN).most <= distance(FLT_MAX, FLT_MIN);
  if (x_is_usual) {
    FOR_EACH(i, count) store_parts(precise_log2(x[i], 0), &high[i], &low[i]);
    if (logs) FOR_EACH(i, count) logs[i] = high[i] * ln2;
  } else {
    FOR_EACH(i, count) store_parts(log2_of_any(fabsf(x[i])), &high[i], &low[i]);
    if (logs) FOR_EACH(i, count) logs[i] = x[i] < 0 ? NAN : high[i] * ln2;
  }
  uint32_t largest = 0;
  FOR_EACH(i, count) {
    store_parts(times(y[i], (double_float){high[i], low[i]}), &high[i], &low[i]);
    uint32_t size = ext_float_to_bits(high[i]) << 1;
    largest = size > largest ? size : largest;
  }
  bool is_in_range = largest < ext_float_to_bits(125) << 1;
  if (is_in_range) {
    FOR_EACH(i, count) high[i] = exp2_to_normal(high[i], low[i]);
  } else {
    FOR_EACH(i, count) high[i] = exp2_of_any(high[i], low[i]);
  }
  if (!x_is_usual || !is_in_range || has_squares)
    FOR_EACH(i, count) high[i] = with_special_cases(high[i], x[i], y[i]);
  memcpy(out, high, count * sizeof *out);
}

#else /* there is no fused multiply-add */

EXT_INLINE void powers_float(int count, float *out, float *logs, const float *x, const float *y) {
  if (logs) FOR_EACH(i, count) logs[i] = logf(x[i]);
#pragma omp simd
  FOR_EACH(i, count) out[i] = powf(x[i], y[i]);
}

#endif

/* The same for doubles, with libm's pow. glibc's vector version falls back to scalar code for a
 * negative x, so this passes |x| and puts the sign back. Squares are just multiplied. */
EXT_INLINE void powers_double(int count, double *out, double *logs, const double *x,
                              const double *y) {
  double magnitudes[EXT_POINTWISE_LANES];
  int64_t non_squares = 0;
  for (int i = 0; i < count; i++) non_squares += y[i] != 2;
  if (logs) {
#pragma omp simd
    for (int i = 0; i < count; i++) logs[i] = log(x[i]);
  }
  if (non_squares == 0) {
#pragma omp simd
    for (int i = 0; i < count; i++) out[i] = x[i] * x[i];
    return;
  }
#pragma omp simd
  for (int i = 0; i < count; i++) magnitudes[i] = pow(fabs(x[i]), y[i]);
#pragma omp simd
  for (int i = 0; i < count; i++) {
    bool is_whole = trunc(y[i]) == y[i], is_odd = is_whole & (trunc(y[i] / 2) != y[i] / 2);
    double power = is_odd ? copysign(magnitudes[i], x[i]) : magnitudes[i];
    power = ((x[i] < 0) & (x[i] > -INFINITY) & !is_whole) ? NAN : power;
    out[i] = y[i] == 2 ? x[i] * x[i] : power;
  }
}
