// Which columns of a strip a thread has. A group of threads lies across the strip.
#pragma once

#include "arithmetic.cuh"
#include "blocks.cuh"

// Where rows are whole aligned chunks, a thread has a chunk. Elsewhere its N columns lie a group's
// width apart, so that neighbouring threads still touch neighbouring elements.
template <class T, lane_kind Kind>
struct lane {
  static constexpr bool is_packed = Kind == lane_kind::packed;
  static constexpr int N = lane_columns(Kind, sizeof(T));
  using part = std::conditional_t<is_packed, ext::pack<T, N>, elements<T, N>>;

  uint32_t group;
  int column, gap;  // its first, and from there to its next
  int room;         // the columns from its first to the strip's end; at most 0 if it is idle

  __device__ lane(const slot &s, int columns) {
    group = threadIdx.x / s.lanes;
    column = (threadIdx.x - group * s.lanes) * (is_packed ? N : 1);
    gap = is_packed ? 1 : s.lanes;
    room = group < s.groups ? columns - column : 0;
  }

  // Row `i ^ twist` of a piece is taken `i`th, where the order is free. Otherwise, with narrow rows
  // and equal lengths of 32 or so, a warp's groups would all meet in one bank.
  __device__ int twist(const slot &s, int rows) const {
    return group * s.lanes % 32 * (rows & -rows) / 32;
  }

  __device__ bool is_busy() const { return room > 0; }
  __device__ bool has(int k) const { return is_packed || k == 0 || k * gap < room; }

  // These take the address of the thread's first column. A packed one must be aligned.
  __device__ part load(const T *from) const {
    if constexpr (is_packed) {
      return part::load(from);
    } else {
      part result;
#pragma unroll
      for (int k = 0; k < N; k++) result.at[k] = from[has(k) ? k * gap : 0];
      return result;
    }
  }

  __device__ void store(T *to, const part &values) const {
    if constexpr (is_packed) {
      values.store(to);
    } else {
      store_each(to, values);
    }
  }

  __device__ void store_each(T *to, const part &values) const {
#pragma unroll
    for (int k = 0; k < N; k++) {
      if (has(k)) to[k * gap] = values.raw(k);
    }
  }

  // For the rows of y, which a concat may leave at any address.
  __device__ part load_anywhere(const T *from) const {
    if constexpr (is_packed) {
      if (!part::is_aligned(from)) {
        T each[N];
#pragma unroll
        for (int k = 0; k < N; k++) each[k] = from[k];
        return part::from_raw(each);
      }
    }
    return load(from);
  }

  __device__ void store_anywhere(T *to, const part &values) const {
    is_packed &&ext::pack<T>::is_aligned(to) ? store(to, values) : store_each(to, values);
  }
};

// Calls `f` with the slot's lane_kind, as a constant.
template <class F>
__device__ __forceinline__ void with_lane_kind(const slot &s, F f) {
  if (s.kind == lane_kind::packed) return f(std::integral_constant<lane_kind, lane_kind::packed>{});
  if (s.kind == lane_kind::loose) return f(std::integral_constant<lane_kind, lane_kind::loose>{});
  f(std::integral_constant<lane_kind, lane_kind::single>{});
}
