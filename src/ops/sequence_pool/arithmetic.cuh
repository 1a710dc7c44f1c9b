// The arithmetic of the pools on a GPU, on the few columns that a thread has.
#pragma once

#include "../lanes.cuh"
#include "pool.h"

template <pool_kind Type, class Real>
__device__ Real combine(Real kept, Real next) {
  if constexpr (Type == POOL_SUM) {
    return kept + next;
  } else {
    return Type == POOL_MAX ? ext::maximum(kept, next) : ext::minimum(kept, next);
  }
}

template <class Real>
__device__ Real combine(pool_kind type, Real kept, Real next) {
  return type == POOL_MAX   ? combine<POOL_MAX>(kept, next)
         : type == POOL_MIN ? combine<POOL_MIN>(kept, next)
                            : kept + next;
}

// Adding -0 changes nothing, not even another -0.
template <class Real>
__device__ Real neutral(pool_kind type) {
  return type == POOL_MAX ? -INFINITY : type == POOL_MIN ? INFINITY : -0.0F;
}

// Column `k` of some rows, reduced. The greatest of halves is found for two columns at once.
template <pool_kind Type, class T, int Rows, class Part>
__device__ ext::computing<T> combine_rows(const Part *rows, int k) {
  if constexpr (Type != POOL_SUM && ext::is_half<T> && std::is_same_v<Part, ext::pack<T>>) {
    using pair = ext::half_pair<T>;
    Part best = rows[0];
    auto &kept = reinterpret_cast<pair &>(best.words[k / 2]);
#pragma unroll
    for (int r = 1; r < Rows; r++) {
      auto next = reinterpret_cast<const pair &>(rows[r].words[k / 2]);
      kept = Type == POOL_MAX ? __hmax2_nan(kept, next) : __hmin2_nan(kept, next);
    }
    return best.get(k);
  } else {
    auto result = rows[0].get(k);
#pragma unroll
    for (int r = 1; r < Rows; r++) result = combine<Type>(result, rows[r].get(k));
    return result;
  }
}

// A divisor is never tiny or huge, so this needs none of a division's checks.
__device__ inline float inverse_of(float divisor) {
  float guess = __fdividef(1, divisor);
  return fma(fma(-guess, divisor, 1.0F), guess, guess);
}

__device__ inline double inverse_of(double divisor) { return 1 / divisor; }

// Divides by a sequence's length or its root, if the pool does.
template <class Real, int N>
__device__ void divide(Real (&values)[N], pool_kind type, Real length) {
  if (type != POOL_AVERAGE && type != POOL_SQRT) return;
  Real divisor = type == POOL_SQRT ? sqrt(length) : length;
  // One reciprocal serves all. A product, corrected by its exact remainder, rounds as a division
  // does; a zero or an infinity needs no correction.
  Real inverse = inverse_of(divisor);
#pragma unroll
  for (int k = 0; k < N; k++) {
    Real guess = values[k] * inverse, rest = fma(-guess, divisor, values[k]);
    values[k] = fabs(rest) > 0 ? fma(rest, inverse, guess) : guess;
  }
}

template <class T>
__device__ ext::computing<T> weight_of(const pool_slot &s, int64_t row) {
  return s.weights ? ext::widen(static_cast<const T *>(s.weights)[row]) : 1;
}

// One of a slot's rows, or null for a bad id.
template <class T>
__device__ const T *row_of(const pool_slot &s, int64_t row) {
  if (s.ids && !is_valid_id(&s, row = id_at(&s, row))) return nullptr;
  return static_cast<const T *>(s.x) + row * s.stride;
}
