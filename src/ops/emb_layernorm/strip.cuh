// How the gradient's sums read and write rows.
#pragma once

#include <ext_tensor/cuda.cuh>

namespace embedding {

// A thread's N columns of a tile that `lanes` threads share: one aligned pack, or else elements
// that are `lanes` apart. Those past the row's end read its last, and are not written.
template <class T, bool Packed>
struct strip {
  using element = T;
  using real = ext::computing<T>;
  static constexpr int N = Packed || sizeof(T) > 2 ? 16 / sizeof(T) : 4;
  static constexpr int width = Packed ? N : 1, packs = N / width;
  int64_t tile_start;
  uint32_t offsets[packs];
  bool present[packs];

  __device__ strip(int64_t tile, int lanes, int lane, int64_t hidden)
      : tile_start(tile * lanes * N) {
#pragma unroll
    for (int p = 0; p < packs; p++) {
      int offset = (p * lanes + lane) * width;
      present[p] = tile_start + offset < hidden;
      offsets[p] = present[p] ? offset : hidden - tile_start - width;
    }
  }

  template <class U>
  struct loaded {
    ext::pack<U, width> parts[packs];
    __device__ real operator[](int i) const { return parts[i / width].get(i % width); }
  };

  // Rows are given from the tile's start.
  template <class U>
  __device__ loaded<U> load(const void *row) const {
    __builtin_assume(__isGlobal(row));
    loaded<U> result;
#pragma unroll
    for (int p = 0; p < packs; p++)
      result.parts[p] = ext::pack<U, width>::load(static_cast<const U *>(row) + offsets[p]);
    return result;
  }

  template <class U>
  __device__ void store(U *row, const real (&values)[N]) const {
    __builtin_assume(__isGlobal(row));
#pragma unroll
    for (int p = 0; p < packs; p++) {
      real part[width];
#pragma unroll
      for (int i = 0; i < width; i++) part[i] = values[p * width + i];
      if (present[p]) ext::pack<U, width>::from(part).store_streaming(row + offsets[p]);
    }
  }
};

}  // namespace embedding
