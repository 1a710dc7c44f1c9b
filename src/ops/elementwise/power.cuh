// The pow of power.h, which takes fewer instructions than CUDA's powf.
#pragma once

#include "power.h"

// `magnitude` is |x| to the power of y, if that was in range.
static __device__ __noinline__ float unusual_power(float x, float y, float magnitude,
                                                   bool in_range) {
  if (x == 0 && y > 0) magnitude = 0, in_range = true;
  return in_range ? with_special_cases(magnitude, x, y) : powf(x, y);
}

static __device__ __forceinline__ float power(float x, float y) {
  if (y == 2) return x * x;
  float_sum exponent = times(y, precise_log2(fabsf(x), 0));
  float magnitude = exp2_to_normal(exponent.high, exponent.low);
  bool in_range = fabsf(x) >= 0x1p-126F && fabsf(x) < INFINITY && fabsf(exponent.high) < 125;
  return in_range && x > 0 ? magnitude : unusual_power(x, y, magnitude, in_range);
}
