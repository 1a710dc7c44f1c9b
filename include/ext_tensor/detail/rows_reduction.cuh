// Internal: the arithmetic of each kind of reduction along a row: sum, max, min, argmax and
// logsumexp. rows_combine.cuh moves the partial results between threads.
#ifndef EXT_TENSOR_DETAIL_ROWS_REDUCTION_CUH
#define EXT_TENSOR_DETAIL_ROWS_REDUCTION_CUH

#include <cfloat>
#include <ext_tensor/detail/rows_params.cuh>

namespace ext::rows {

// What a reduction has made of some of a row's terms.
//
//   role                 value                  extra
//   SUM, MAX, MIN        the result so far      unused
//   ARGMAX               the largest term       its first column
//   LOGSUMEXP            the largest term, m    the sum of exp(term - m)
//
// The last is the "online softmax": whenever m grows, the sum is scaled to match, so one pass is
// enough. Merging is commutative, bit for bit, so all lanes end with the same result.
template <ext_row_role Role, class T>
struct partial_result {
  static constexpr bool is_real = std::is_floating_point_v<T>;
  static constexpr bool has_extra = Role == EXT_ROW_ARGMAX || Role == EXT_ROW_LOGSUMEXP;
  static constexpr T largest_finite = !is_real         ? T(INT64_MAX)
                                      : sizeof(T) == 4 ? T(FLT_MAX)
                                                       : T(DBL_MAX);

  T value;
  std::conditional_t<Role == EXT_ROW_ARGMAX, int64_t, T> extra;

  // The term that changes no result.
  __device__ static T identity() {
    if constexpr (Role == EXT_ROW_SUM)
      return 0;
    else if constexpr (is_real)
      return Role == EXT_ROW_MIN ? T(INFINITY) : T(-INFINITY);
    else
      return Role == EXT_ROW_MIN ? INT64_MAX : INT64_MIN;
  }

  // The result of no terms. A logsumexp's m is kept finite, so that `term - m` is never infinity
  // minus infinity.
  __device__ static partial_result empty() {
    if constexpr (Role == EXT_ROW_ARGMAX)
      return {identity(), INT64_MAX};
    else
      return {Role == EXT_ROW_LOGSUMEXP ? -largest_finite : identity(), 0};
  }

  // The hardware's quick exp. It is least exact far below 0, where a term is too small to count.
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

  // The order of argmax, in which a NaN is greater than any number.
  __device__ static bool is_greater(T a, T b) { return a > b || (a != a && b == b); }

  __device__ void merge(const partial_result &other) {
    if constexpr (Role == EXT_ROW_ARGMAX) {
      if (is_greater(other.value, value) ||
          (!is_greater(value, other.value) && other.extra < extra))
        *this = other;
    } else if constexpr (Role == EXT_ROW_LOGSUMEXP) {
      const T scale = exp_of(-fabs(value - other.value));
      extra = value < other.value ? extra * scale + other.extra : other.extra * scale + extra;
      value = fmax(value, other.value);
    } else {
      value = combine(value, other.value);
    }
  }

  // For a sum of reals: adds those of a pack's terms that have a bit in `mask`, each times its
  // factor. A factor that is the constant 1 costs nothing.
  template <int N>
  __device__ void add_products(const T (&terms)[N], const T (&factors)[N], uint32_t mask) {
    T all = mask & 1 ? terms[0] * factors[0] : 0;
#pragma unroll
    for (int i = 1; i < N; i++) all = mask >> i & 1 ? fma(terms[i], factors[i], all) : all;
    value += all;
  }

  // For any other reduction: merges in a pack's terms, of which the first is at `column`. Those
  // that lie outside the row must be `identity()`.
  template <class Program, int N>
  __device__ void merge_terms(const T (&terms)[N], int64_t column) {
    T all = terms[0];
#pragma unroll
    for (int i = 1; i < N; i++) all = combine(all, terms[i]);

    if constexpr (Role == EXT_ROW_ARGMAX) {
      int first = 0;
#pragma unroll
      for (int i = N - 1; i >= 0; i--)
        first = column + i >= 0 && !is_greater(all, terms[i]) ? i : first;
      merge({all, column + offset_in_pack<Program>(first)});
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

  // Merges with the lane whose number differs in the bit `distance`: one step of a butterfly
  // reduction. The whole warp must call it.
  __device__ void merge_with_lane(int distance) {
    partial_result other = {__shfl_xor_sync(~0U, value, distance), 0};
    if constexpr (has_extra) other.extra = __shfl_xor_sync(~0U, extra, distance);
    merge(other);
  }

  // Gives every lane the result of the whole warp. A logsumexp finds the largest m first, and so
  // needs one exp and not five.
  __device__ void merge_warp() {
    if constexpr (Role == EXT_ROW_LOGSUMEXP) {
      const T largest = lane_max(value);
      *this = {largest, lane_sum(extra * exp_of(value - largest))};
    } else {
#pragma unroll
      for (int distance = 16; distance > 0; distance /= 2) merge_with_lane(distance);
    }
  }

  __device__ cell as_cell() const {
    cell made{};
    memcpy(&made, this, has_extra ? sizeof *this : sizeof value);
    return made;
  }

  __device__ void store(cell *to) const {
    if constexpr (has_extra) {
      *reinterpret_cast<partial_result *>(to) = *this;
    } else {
      *reinterpret_cast<T *>(to) = value;
    }
  }

  __device__ static partial_result load(const cell *source) {
    if constexpr (has_extra)
      return *reinterpret_cast<const partial_result *>(source);
    else
      return {*reinterpret_cast<const T *>(source), 0};
  }
};

}  // namespace ext::rows

#endif
