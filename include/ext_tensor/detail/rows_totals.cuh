// Internal: the running result of a reduction along a row, and how threads bring theirs together.
#ifndef EXT_TENSOR_DETAIL_ROWS_TOTALS_CUH
#define EXT_TENSOR_DETAIL_ROWS_TOTALS_CUH

#include <cfloat>
#include <ext_tensor/detail/rows_program.cuh>

namespace ext::rows {

// Merging is commutative, bit for bit, so all lanes end with the same result.
template <ext_row_role Role, class T>
struct total {
  static constexpr bool is_real = std::is_floating_point_v<T>;
  static constexpr bool has_extra = Role == EXT_ROW_ARGMAX || Role == EXT_ROW_LOGSUMEXP;
  static constexpr T largest_finite = !is_real         ? T(INT64_MAX)
                                      : sizeof(T) == 4 ? T(FLT_MAX)
                                                       : T(DBL_MAX);

  T value;
  std::conditional_t<Role == EXT_ROW_ARGMAX, int64_t, T> extra;  // see ext_row_role

  __device__ static T nothing() {
    if constexpr (Role == EXT_ROW_SUM)
      return 0;
    else if constexpr (is_real)
      return Role == EXT_ROW_MIN ? T(INFINITY) : T(-INFINITY);
    else
      return Role == EXT_ROW_MIN ? INT64_MAX : INT64_MIN;
  }

  // A logsumexp's largest term is kept finite, so that no term less it is infinity less infinity.
  __device__ static total empty() {
    if constexpr (Role == EXT_ROW_ARGMAX)
      return {nothing(), INT64_MAX};
    else
      return {Role == EXT_ROW_LOGSUMEXP ? -largest_finite : nothing(), 0};
  }

  // The terms that it is off by are too small to count in the sum.
  __device__ static T exp_of(T difference) {
    if constexpr (sizeof(T) == 4)
      return power_of_two(difference * log2_e);
    else
      return exp(difference);
  }

  __device__ static T combine(T a, T b) {
    if constexpr (Role == EXT_ROW_SUM && is_real)
      return a + b;
    else if constexpr (Role == EXT_ROW_SUM)
      return ext_add(a, b);
    else if constexpr (Role == EXT_ROW_LOGSUMEXP)
      return fmax(a, b);  // a NaN goes into the sum
    else
      return Role == EXT_ROW_MIN ? minimum(a, b) : maximum(a, b);
  }

  __device__ static bool beats(T a, T b) { return a > b || (a != a && b == b); }

  __device__ void merge(const total &other) {
    if constexpr (Role == EXT_ROW_ARGMAX) {
      if (beats(other.value, value) || (!beats(value, other.value) && other.extra < extra))
        *this = other;
    } else if constexpr (Role == EXT_ROW_LOGSUMEXP) {
      const T scale = exp_of(-fabs(value - other.value));
      extra = value < other.value ? extra * scale + other.extra : other.extra * scale + extra;
      value = fmax(value, other.value);
    } else {
      value = combine(value, other.value);
    }
  }

  // Takes the terms that have a bit in `mask`, of which term 0 is at `column`.
  template <int N>
  __device__ void take(const T (&given)[N], uint32_t mask, int64_t column) {
    T terms[N];
#pragma unroll
    for (int i = 0; i < N; i++) terms[i] = mask >> i & 1 ? given[i] : nothing();
    T all = terms[0];
#pragma unroll
    for (int i = 1; i < N; i++) all = combine(all, terms[i]);

    if constexpr (Role == EXT_ROW_ARGMAX) {
      int first = 0;
#pragma unroll
      for (int i = N - 1; i >= 0; i--) first = mask >> i & 1 && !beats(all, terms[i]) ? i : first;
      merge({all, column + first});
    } else if constexpr (Role == EXT_ROW_LOGSUMEXP) {
      const T largest = fmin(fmax(value, all), largest_finite);
      T sum = exp_of(terms[0] - largest);
#pragma unroll
      for (int i = 1; i < N; i++) sum += exp_of(terms[i] - largest);
      *this = {largest, fma(extra, exp_of(value - largest), sum)};
    } else {
      value = combine(value, all);
    }
  }

  // Merges with the lane that is `distance` away. The whole warp must call it.
  __device__ void exchange(int distance) {
    total other = {__shfl_xor_sync(~0U, value, distance), 0};
    if constexpr (has_extra) other.extra = __shfl_xor_sync(~0U, extra, distance);
    merge(other);
  }

  __device__ void put(cell *to) const {
    if constexpr (has_extra)
      *reinterpret_cast<total *>(to) = *this;
    else
      *reinterpret_cast<T *>(to) = value;
  }

  __device__ static total from(const cell *source) {
    if constexpr (has_extra)
      return *reinterpret_cast<const total *>(source);
    else
      return {*reinterpret_cast<const T *>(source), 0};
  }
};

// Blocks of a cluster reach one another's shared memory. Only Hopper and later have clusters, and
// no launch asks for one of a kernel that was compiled for less.
__device__ inline void cluster_arrive() {
#if __CUDA_ARCH__ >= 900
  __cluster_barrier_arrive();
#endif
}

__device__ inline void cluster_announce_start() {
#if __CUDA_ARCH__ >= 900
  __cluster_barrier_arrive_relaxed();
#endif
}

__device__ inline void cluster_wait() {
#if __CUDA_ARCH__ >= 900
  __cluster_barrier_wait();
#endif
}

__device__ inline cell *in_block_of_cluster(cell *own, [[maybe_unused]] unsigned block) {
#if __CUDA_ARCH__ >= 900
  return static_cast<cell *>(__cluster_map_shared_rank(own, block));
#else
  return own;
#endif
}

}  // namespace ext::rows

#endif
