// The GPU functor of pow, for float32 and 16-bit floats.
//
// A 16-bit result needs few bits, so it first tries the hardware's approximate log2 and exp2, with
// a bound on their error. If both ends of that interval round to the same 16-bit float, that is the
// result. Otherwise it falls back to powers_float. This is Ziv's rounding test.
#pragma once

#include <ext_tensor/pointwise.cuh>

#include "power.h"

struct interval {
  float low, high;
};

// An interval that holds both x^y and the result of powers_float, or that has a NaN. The hardware's
// exp2 is within 2 ULP. So is its log2, except that near 1 it is within 2^-22.
static __device__ __forceinline__ interval rough_power(float x, float y) {
  float log, power;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(log) : "f"(x));
  asm("ex2.approx.f32 %0, %1;" : "=f"(power) : "f"(y * log));
  const float error = fmaf(fabsf(y) + fabsf(y * log), 0x1p-22F, 0x1.2p-21F);
  return {fmaf(power, -error, power), fmaf(power, error, power)};
}

// Whether the ends of `a` round to the same T, and so do those of `b`. One instruction compares
// both.
template <class T>
__device__ bool round_alike(interval a, interval b) {
  using pair = ext::half_pair<T>;
  const auto lows = ext::pack<T, 2>::from({a.low, b.low});
  const auto highs = ext::pack<T, 2>::from({a.high, b.high});
  return __hbeq2(reinterpret_cast<const pair &>(lows), reinterpret_cast<const pair &>(highs));
}

// The rough power is enough for all but about one float16 in 500.
template <class T, int N>
__device__ void powers_of_16_bit_floats(float (&results)[N], const float *x, const float *y) {
  bool are_squares = true;
  FOR_EACH(i, N) are_squares &= y[i] == 2;
  if (are_squares) {
    FOR_EACH(i, N) results[i] = x[i] * x[i];
    return;
  }
  uint32_t signs = 0;
#pragma unroll
  for (int i = 0; i < N; i += 2) {
    const float bases[] = {fabsf(x[i]), fabsf(x[i + 1])};
    const interval first = rough_power(bases[0], y[i]), second = rough_power(bases[1], y[i + 1]);
    results[i] = first.high, results[i + 1] = second.high;
    if (!round_alike<T>(first, second)) powers_float(2, results + i, nullptr, bases, y + i);
    signs |= ext_float_to_bits(x[i]) | ext_float_to_bits(x[i + 1]);
  }
  if (signs >> 31) FOR_EACH(i, N) results[i] = with_special_cases(results[i], x[i], y[i]);
}

template <class T>
struct power : ext::on_arrays {
  template <int N>
  __device__ void operator()(float (&results)[N], const float *x, const float *y) const {
    if constexpr (ext::is_half<T>) {
      powers_of_16_bit_floats<T>(results, x, y);
    } else {
      powers_float(N, results, nullptr, x, y);
    }
  }
};
