// Which columns a thread has, in the kernels that add up rows. Such a kernel cuts wide rows into
// *strips*. A *group* of threads, its *lanes*, lies across the strip, and a block has several
// groups.
#pragma once

#include <ext_tensor/cuda.cuh>

#include "alignment.h"

constexpr int loose_columns = 4;  // of a thread, so that they share the cost of finding a row

// How threads lie across a strip.
enum class lane_kind : uint8_t { packed, loose, single };

__host__ __device__ constexpr int lane_columns(lane_kind kind, int element_bytes) {
  return kind == lane_kind::packed  ? CHUNK_BYTES / element_bytes
         : kind == lane_kind::loose ? loose_columns
                                    : 1;
}

// One element in each register, with the interface of ext::pack.
template <class T, int N>
struct elements {
  T at[N];

  __device__ T raw(int k) const { return at[k]; }
  __device__ ext::computing<T> get(int k) const { return ext::widen(at[k]); }
  __device__ static elements from(const ext::computing<T> (&values)[N]) {
    elements result;
#pragma unroll
    for (int k = 0; k < N; k++) result.at[k] = ext::narrow<T>(values[k]);
    return result;
  }
};

template <class Real, int N>
struct alignas(N * sizeof(Real) < 16 ? N * sizeof(Real) : 16) values {
  Real at[N];

  __device__ static values all(Real value) {
    values result;
#pragma unroll
    for (int k = 0; k < N; k++) result.at[k] = value;
    return result;
  }
};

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

  __device__ lane(uint32_t lanes, int groups, int columns) {
    group = threadIdx.x / lanes;
    column = (threadIdx.x - group * lanes) * (is_packed ? N : 1);
    gap = is_packed ? 1 : lanes;
    room = group < groups ? columns - column : 0;
  }

  __device__ bool is_busy() const { return room > 0; }
  __device__ bool has(int k) const { return is_packed || k == 0 || k * gap < room; }

  __device__ static part all(ext::computing<T> value) {
    return part::from(values<ext::computing<T>, N>::all(value).at);
  }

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

  // For rows at any address, as a concat may leave those of its result.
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
    if (is_packed && ext::pack<T>::is_aligned(to)) return store(to, values);
    store_each(to, values);
  }
};

// Calls `f` with the kind, as a constant.
template <class F>
__device__ __forceinline__ void with_lane_kind(lane_kind kind, F f) {
  if (kind == lane_kind::packed) return f(std::integral_constant<lane_kind, lane_kind::packed>{});
  if (kind == lane_kind::loose) return f(std::integral_constant<lane_kind, lane_kind::loose>{});
  f(std::integral_constant<lane_kind, lane_kind::single>{});
}
