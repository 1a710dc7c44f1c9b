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

  // Adds those of a pack's terms that have a bit in `mask`, each times its factor. A factor of 1
  // costs nothing.
  template <int N>
  __device__ void add(const T (&terms)[N], const T (&factors)[N], uint32_t mask) {
    T all = mask & 1 ? terms[0] * factors[0] : 0;
#pragma unroll
    for (int i = 1; i < N; i++) all = mask >> i & 1 ? fma(terms[i], factors[i], all) : all;
    value += all;
  }

  // Takes a pack's terms, of which the first is at `column`. Any that lie outside the row are
  // `nothing()`.
  template <class C, int N>
  __device__ void take(const T (&terms)[N], int64_t column) {
    T all = terms[0];
#pragma unroll
    for (int i = 1; i < N; i++) all = combine(all, terms[i]);

    if constexpr (Role == EXT_ROW_ARGMAX) {
      int first = 0;
#pragma unroll
      for (int i = N - 1; i >= 0; i--) first = column + i >= 0 && !beats(all, terms[i]) ? i : first;
      merge({all, column + offset_in_pack<C>(first)});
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

  // The same over the whole warp. A logsumexp then needs but one exp.
  __device__ void merge_warp() {
    if constexpr (Role == EXT_ROW_LOGSUMEXP) {
      const T largest = lane_max(value);
      *this = {largest, lane_sum(extra * exp_of(value - largest))};
    } else {
#pragma unroll
      for (int distance = 16; distance > 0; distance /= 2) exchange(distance);
    }
  }

  __device__ cell as_cell() const {
    cell made{};
    memcpy(&made, this, has_extra ? sizeof *this : sizeof value);
    return made;
  }

  __device__ void put(cell *to) const {
    if constexpr (has_extra) {
      *reinterpret_cast<total *>(to) = *this;
    } else {
      *reinterpret_cast<T *>(to) = value;
    }
  }

  __device__ static total from(const cell *source) {
    if constexpr (has_extra)
      return *reinterpret_cast<const total *>(source);
    else
      return {*reinterpret_cast<const T *>(source), 0};
  }
};

// How the blocks of a cluster send one another cells. A block counts the bytes that arrive on a
// barrier in its shared memory (an mbarrier), which spares the fence of a cluster-wide barrier. Two
// take turns, as the cells do. Only Hopper and later have clusters, and no launch asks for one of a
// kernel that was compiled for less.
struct cluster_link {
#if __CUDA_ARCH__ >= 900
  __device__ static uint32_t address_of(const void *shared) {
    return __cvta_generic_to_shared(shared);
  }

  __device__ static uint32_t barrier(int exchange) {
    __shared__ uint64_t barriers[2];
    return address_of(&barriers[exchange % 2]);
  }

  __device__ static uint32_t in_block(uint32_t own, int block) {
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(own) : "r"(block));
    return own;
  }

  __device__ static void open() {
    if (threadIdx.x < 2) {
      asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(barrier(threadIdx.x)) : "memory");
      asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    __cluster_barrier_arrive_relaxed();
  }

  __device__ static void expect(int exchange, int cells) {
    if (exchange == 0) __cluster_barrier_wait();  // until every block has opened its barriers
    if (threadIdx.x != 0) return;
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier(exchange)),
                 "r"(cells * int{sizeof(cell)})
                 : "memory");
  }

  // `to` is where the cell would be in this block.
  __device__ static void send(int exchange, int block, cell *to, cell sent) {
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.b64 [%0], {%1, %2}, [%3];" ::
            "r"(in_block(address_of(to), block)),
        "l"(sent.words[0]), "l"(sent.words[1]), "r"(in_block(barrier(exchange), block))
        : "memory");
  }

  __device__ static void wait(int exchange) {
    for (uint32_t has_arrived = 0; !has_arrived;) {
      asm volatile(
          "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, "
          "0, p; }"
          : "=r"(has_arrived)
          : "r"(barrier(exchange)), "r"(exchange / 2 % 2)
          : "memory");
    }
  }
#else
  __device__ static void open() {}
  __device__ static void expect(int, int) {}
  __device__ static void send(int, int, cell *, cell) {}
  __device__ static void wait(int) {}
#endif
};

}  // namespace ext::rows

#endif
