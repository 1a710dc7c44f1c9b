// The arithmetic of the pools on a GPU: the reduction's operator, the division of average and sqrt,
// and the reading of weights and rows.
#pragma once

#include "../lanes.cuh"
#include "pool.h"

// The reduction's operator. `Type` is POOL_SUM, POOL_MAX or POOL_MIN.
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

// The operator's identity. For a sum it is -0, since adding +0 would turn a -0 into +0.
template <class Real>
__device__ Real neutral(pool_kind type) {
  return type == POOL_MAX ? -INFINITY : type == POOL_MIN ? INFINITY : -0.0F;
}

// Reduces column `k` of some fragments. For packs of 16-bit floats, max and min use instructions
// that take two columns at once.
template <pool_kind Type, class T, int Rows, class Fragment>
__device__ ext::computing<T> combine_rows(const Fragment *rows, int k) {
  if constexpr (Type != POOL_SUM && ext::is_half<T> && std::is_same_v<Fragment, ext::pack<T>>) {
    using pair = ext::half_pair<T>;
    Fragment best = rows[0];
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

// 1 / divisor, as a fast approximation and one step of Newton's method. A divisor is never tiny or
// huge, so this needs none of a full division's checks.
__device__ inline float inverse_of(float divisor) {
  float guess = __fdividef(1, divisor);
  return fma(fma(-guess, divisor, 1.0F), guess, guess);
}

__device__ inline double inverse_of(double divisor) { return 1 / divisor; }

// Divides by a sequence's length for average, and by its square root for sqrt.
template <class Real, int N>
__device__ void divide(Real (&values)[N], pool_kind type, Real length) {
  if (type != POOL_AVERAGE && type != POOL_SQRT) return;
  Real divisor = type == POOL_SQRT ? sqrt(length) : length;
  // One reciprocal serves all columns. The product with it, corrected by its exact remainder,
  // rounds as a division would. The correction is skipped if the remainder is 0, or is NaN as for
  // an infinity.
  Real inverse = inverse_of(divisor);
#pragma unroll
  for (int k = 0; k < N; k++) {
    Real guess = values[k] * inverse, remainder = fma(-guess, divisor, values[k]);
    values[k] = fabs(remainder) > 0 ? fma(remainder, inverse, guess) : guess;
  }
}

template <class T>
__device__ ext::computing<T> weight_of(const pool_slot &slot, int64_t row) {
  return slot.weights ? ext::widen(static_cast<const T *>(slot.weights)[row]) : 1;
}

// One of a slot's rows, or null for a bad id.
template <class T>
__device__ const T *row_of(const pool_slot &slot, int64_t row) {
  if (slot.ids && !is_valid_id(&slot, row = id_at(&slot, row))) return nullptr;
  return static_cast<const T *>(slot.x) + row * slot.stride;
}
