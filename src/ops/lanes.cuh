// Lays a block's threads out over rows, for the GPU kernels that add rows up: the pools and the
// table gradient.
//
// Such a kernel cuts wide rows into column tiles. A *group* of threads covers one column tile, and
// works on one row at a time. The threads of a group are its *lanes*. A block has as many groups as
// fit, each on different rows. Here the digits say which of four lanes has each column:
//
//   packed    0 0 0 0 1 1 1 1 2 2 2 2 3 3 3 3    a pack for each lane, if rows are aligned packs
//   strided   0 1 2 3 0 1 2 3 0 1 2 3 0 1 2 3    for any width and alignment
//   single    0 1 2 3                            for narrow rows
//
// In all three, neighbouring lanes touch neighbouring memory, so their accesses coalesce. What one
// lane holds of one row is a *fragment*.
//
// In these kernels a constant named `in_flight` is the number of loads that a thread issues before
// it uses the first, so that their latencies overlap.
#pragma once

#include <ext_tensor/cuda.cuh>

#include "alignment.h"

// A strided lane has several columns, so that they share the cost of finding a row.
constexpr int strided_lane_columns = 4;

enum class lane_layout : uint8_t { packed, strided, single };

__host__ __device__ constexpr int columns_per_lane(lane_layout layout, int element_bytes) {
  return layout == lane_layout::packed    ? PACK_BYTES / element_bytes
         : layout == lane_layout::strided ? strided_lane_columns
                                          : 1;
}

// A fragment that is not a pack. It has one element in each register, and the interface of
// ext::pack.
template <class T, int N>
struct unpacked_fragment {
  T at[N];

  __device__ T raw(int k) const { return at[k]; }
  __device__ ext::computing<T> get(int k) const { return ext::widen(at[k]); }
  __device__ static unpacked_fragment from(const ext::computing<T> (&values)[N]) {
    unpacked_fragment result;
#pragma unroll
    for (int k = 0; k < N; k++) result.at[k] = ext::narrow<T>(values[k]);
    return result;
  }
};

// A lane's N columns in the computing type, as when they are being summed.
template <class Real, int N>
struct alignas(N * sizeof(Real) < 16 ? N * sizeof(Real) : 16) real_array {
  Real at[N];

  __device__ static real_array filled_with(Real value) {
    real_array result;
#pragma unroll
    for (int k = 0; k < N; k++) result.at[k] = value;
    return result;
  }
};

// The calling thread as a lane: its group, its columns, and how it loads and stores them.
template <class T, lane_layout Layout>
struct group_lane {
  static constexpr bool is_packed = Layout == lane_layout::packed;
  static constexpr int N = columns_per_lane(Layout, sizeof(T));
  using fragment = std::conditional_t<is_packed, ext::pack<T, N>, unpacked_fragment<T, N>>;

  uint32_t group;
  int column, column_step;  // its first column in the tile, and the distance to its next
  int columns_left;  // from its first column to the tile's end; at most 0 if the lane is idle

  // For a block of `groups` groups of `lanes` threads each, on a tile of `columns` columns.
  __device__ group_lane(uint32_t lanes, int groups, int columns) {
    group = threadIdx.x / lanes;
    column = (threadIdx.x - group * lanes) * (is_packed ? N : 1);
    column_step = is_packed ? 1 : lanes;
    columns_left = group < groups ? columns - column : 0;
  }

  __device__ bool is_active() const { return columns_left > 0; }
  // Whether an active lane's column number `k` lies within the tile.
  __device__ bool has_column(int k) const {
    return is_packed || k == 0 || k * column_step < columns_left;
  }

  __device__ static fragment filled_with(ext::computing<T> value) {
    return fragment::from(real_array<ext::computing<T>, N>::filled_with(value).at);
  }

  // The loads and stores take the address of the lane's first column. In `load` and `store`, that
  // of a packed lane must be aligned.
  __device__ fragment load(const T *from) const {
    if constexpr (is_packed) {
      return fragment::load(from);
    } else {
      fragment result;
#pragma unroll
      for (int k = 0; k < N; k++) result.at[k] = from[has_column(k) ? k * column_step : 0];
      return result;
    }
  }

  __device__ void store(T *to, const fragment &values) const {
    if constexpr (is_packed) {
      values.store(to);
    } else {
      store_each(to, values);
    }
  }

  __device__ void store_each(T *to, const fragment &values) const {
#pragma unroll
    for (int k = 0; k < N; k++) {
      if (has_column(k)) to[k * column_step] = values.raw(k);
    }
  }

  // These two take any address. A slot of a concat may start at any column of the result, so its
  // rows there can be misaligned even if those of its input are not.
  __device__ fragment load_unaligned(const T *from) const {
    if constexpr (is_packed) {
      if (!fragment::is_aligned(from)) {
        T each[N];
#pragma unroll
        for (int k = 0; k < N; k++) each[k] = from[k];
        return fragment::from_raw(each);
      }
    }
    return load(from);
  }

  __device__ void store_unaligned(T *to, const fragment &values) const {
    if (is_packed && ext::pack<T>::is_aligned(to)) return store(to, values);
    store_each(to, values);
  }
};

// Turns a layout that is known at run time into a template argument: calls `f` with it as a
// std::integral_constant.
template <class F>
__device__ __forceinline__ void with_lane_layout(lane_layout layout, F f) {
  if (layout == lane_layout::packed)
    return f(std::integral_constant<lane_layout, lane_layout::packed>{});
  if (layout == lane_layout::strided)
    return f(std::integral_constant<lane_layout, lane_layout::strided>{});
  f(std::integral_constant<lane_layout, lane_layout::single>{});
}
