/* x to the power of y on the CPU, for one group of a body. power.cuh takes the same steps.
 *
 * glibc's vector powf computes in doubles, and falls back to scalar code for a negative or zero x.
 * Where a multiply and an add can be fused, this keeps y * log2(x) as the sum of two floats
 * instead. It is within 2 ULP, with C's special cases. The polynomials are minimax fits. */
#pragma once

#include <ext_tensor/pointwise_loop.h>
#include <ext_tensor/pointwise_math.h>

#if defined(__FMA__) || defined(__ARM_FEATURE_FMA) || defined(__CUDACC__)

typedef struct float_sum {
  float high, low;
} float_sum;

EXT_INLINE void split(float_sum sum, float *high, float *low) {
  *high = sum.high;
  *low = sum.low;
}

/* To within a last place. */
EXT_INLINE float reciprocal(float x) {
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return 1 / x;
#endif
}

/* That of x / 2^scaled, to about 31 bits. x must be positive and normal. */
EXT_INLINE float_sum precise_log2(float x, int32_t scaled) {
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
  return (float_sum){high, low + fmaf(s, series, linear - high)};
}

EXT_INLINE float_sum log2_of_any(float x) {
  bool subnormal = x < 0x1p-126F;
  float_sum log = precise_log2(x * (subnormal ? 0x1p23F : 1), subnormal ? 23 : 0);
  log.high = x == 0 ? -INFINITY : x < INFINITY ? log.high : x;
  return log;
}

EXT_INLINE float_sum times(float y, float_sum log) {
  float high = y * log.high;
  return (float_sum){high, fmaf(y, log.low, fmaf(y, log.high, -high))};
}

/* Added to a float, this rounds it to an integer, which is left in the low bits. */
#define ROUNDING_SHIFT 0x1.8p23F

/* 2 to the power of what rounding `high` leaves. */
EXT_INLINE float exp2_of_fraction(float high, float low) {
  float f = high - (high + ROUNDING_SHIFT - ROUNDING_SHIFT) + low;
  float series =
      fmaf(fmaf(fmaf(0x1.416d14p-13F, f, 0x1.5f09a6p-10F), f, 0x1.3b2dep-7F), f, 0x1.c6af7ap-5F);
  return fmaf(fmaf(fmaf(series, f, 0x1.ebfbdcp-3F), f, 0x1.62e43p-1F), f, 1);
}

EXT_INLINE float exp2_to_normal(float high, float low) {
  return ext_float_from_bits(ext_float_to_bits(exp2_of_fraction(high, low)) +
                             (ext_float_to_bits(high + ROUNDING_SHIFT) << 23));
}

/* The power of two may be past a float's range, so it comes in two factors. */
EXT_INLINE float exp2_of_any(float high, float low) {
  const float bound = 160; /* past which the result is 0 or infinite */
  bool is_past = fabsf(high) > bound;
  high = is_past ? copysignf(bound, high) : high;
  uint32_t twice_biased = ext_float_to_bits(high + ROUNDING_SHIFT) + 2 * 127,
           half = twice_biased / 2;
  return exp2_of_fraction(high, is_past ? 0 : low) * ext_float_from_bits(half << 23) *
         ext_float_from_bits((twice_biased - half) << 23);
}

/* `magnitude` is |x| to the power of y. */
EXT_INLINE float with_special_cases(float magnitude, float x, float y) {
  int32_t whole = (int32_t)(fabsf(y) < 0x1p24F ? y : 0); /* any larger one is even */
  uint32_t is_fraction = -(uint32_t)(truncf(y) != y);
  uint32_t sign = ext_float_to_bits(x) & (uint32_t)whole << 31 & ~is_fraction;
  uint32_t undefined = is_fraction & -(uint32_t)((x < 0) & (x > -INFINITY));
  magnitude = ((y == 0) | (fabsf(x) == 1)) ? 1 : magnitude;
  magnitude = y == 2 ? x * x : magnitude;
  return ext_float_from_bits(ext_float_to_bits(magnitude) | sign | undefined);
}

/* A single loop would wait on its own long chain of results, so each stage
 * has one. The usual case skips some steps, and gives the same bits. */
EXT_INLINE void power_of_floats(float *out, const float *x, const float *y) {
  enum { LANES = EXT_POINTWISE_LANES };
  const uint32_t smallest = 0x00800000, infinity = 0x7f800000;
  float high[LANES], low[LANES];
  uint32_t farthest = 0, largest = 0, signs = 0, squares = 0;
  for (int i = 0; i < LANES; i++) {
    uint32_t above = ext_float_to_bits(fabsf(x[i])) - smallest;
    farthest = above > farthest ? above : farthest;
    signs |= ext_float_to_bits(x[i]);
    squares += y[i] == 2;
  }
  if (squares == LANES) {
#pragma omp simd
    for (int i = 0; i < LANES; i++) out[i] = x[i] * x[i];
    return;
  }
  bool x_is_normal = farthest < infinity - smallest;
  if (x_is_normal) {
    for (int i = 0; i < LANES; i++) split(precise_log2(fabsf(x[i]), 0), &high[i], &low[i]);
  } else {
    for (int i = 0; i < LANES; i++) split(log2_of_any(fabsf(x[i])), &high[i], &low[i]);
  }
  for (int i = 0; i < LANES; i++) {
    split(times(y[i], (float_sum){high[i], low[i]}), &high[i], &low[i]);
    uint32_t size = ext_float_to_bits(fabsf(high[i]));
    largest = size > largest ? size : largest;
  }
  if (largest < ext_float_to_bits(125)) {
    for (int i = 0; i < LANES; i++) high[i] = exp2_to_normal(high[i], low[i]);
    if (x_is_normal && signs >> 31 == 0 && squares == 0) {
      memcpy(out, high, sizeof high);
      return;
    }
  } else {
    for (int i = 0; i < LANES; i++) high[i] = exp2_of_any(high[i], low[i]);
  }
#pragma omp simd
  for (int i = 0; i < LANES; i++) out[i] = with_special_cases(high[i], x[i], y[i]);
}

#else

EXT_INLINE void power_of_floats(float *out, const float *x, const float *y) {
#pragma omp simd
  for (int i = 0; i < EXT_POINTWISE_LANES; i++) out[i] = powf(x[i], y[i]);
}

#endif

/* glibc's, kept off its scalar code by taking the sign out, and the square. */
EXT_INLINE void power_of_doubles(double *out, const double *x, const double *y) {
  double magnitudes[EXT_POINTWISE_LANES];
  int64_t others = 0;
  for (int i = 0; i < EXT_POINTWISE_LANES; i++) others += y[i] != 2;
  if (others == 0) {
#pragma omp simd
    for (int i = 0; i < EXT_POINTWISE_LANES; i++) out[i] = x[i] * x[i];
    return;
  }
#pragma omp simd
  for (int i = 0; i < EXT_POINTWISE_LANES; i++) magnitudes[i] = pow(fabs(x[i]), y[i]);
#pragma omp simd
  for (int i = 0; i < EXT_POINTWISE_LANES; i++) {
    bool is_whole = trunc(y[i]) == y[i], is_odd = is_whole & (trunc(y[i] / 2) != y[i] / 2);
    double power = is_odd ? copysign(magnitudes[i], x[i]) : magnitudes[i];
    power = ((x[i] < 0) & (x[i] > -INFINITY) & !is_whole) ? NAN : power;
    out[i] = y[i] == 2 ? x[i] * x[i] : power;
  }
}
