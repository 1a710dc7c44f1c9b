// Moves rows between global and shared memory in aligned chunks, whatever their width and address.
#pragma once

#include <cuda_pipeline.h>

#include "blocks.cuh"

__device__ inline int phase_of(const void *address) {
  return reinterpret_cast<uintptr_t>(address) % PACK_BYTES;
}

// Where a tile starts in its buffer. A copy that splits cache lines otherwise on its two sides is
// slower, so the first element keeps its place within a line.
__device__ inline int tile_in(int buffer, const void *first) {
  return buffer + reinterpret_cast<uintptr_t>(first) % line_bytes;
}

template <class Byte>
__device__ Byte *chunk_of(Byte *address) {
  return address - phase_of(address);
}

// Some rows and columns of a matrix in global memory. Sizes are in bytes.
struct patch {
  char *first;
  int64_t stride;
  int rows, width;

  template <class T>
  __device__ patch(const T *first, int64_t stride, int rows, int columns)
      : first(reinterpret_cast<char *>(const_cast<T *>(first))),
        stride(stride * sizeof(T)),
        rows(columns > 0 ? rows : 0),
        width(columns * sizeof(T)) {}
};

// A thread's chunks of a patch: the first is at `global` and `shared`, each rounded down.
struct chunk_walk {
  char *global;
  int shared;
  int64_t global_step;
  int shared_step;
  int column;  // in bytes

  // A flat patch is taken as one long row, of which each warp has whole cache lines.
  __device__ chunk_walk(const patch &p, int tile, const tiling &t, bool is_flat) {
    int bits = t.chunk_bits, row = is_flat ? 0 : threadIdx.x >> bits;
    column = (threadIdx.x - (row << bits)) * PACK_BYTES;
    if (is_flat) {
      int ahead = reinterpret_cast<uintptr_t>(p.first) % line_bytes / PACK_BYTES;
      column = (threadIdx.x - ahead) % block_threads * PACK_BYTES;
    }
    global = p.first + row * p.stride + column;
    shared = tile + row * t.pitch + column;
    global_step = is_flat ? block_threads * PACK_BYTES : (block_threads >> bits) * p.stride;
    shared_step = is_flat ? block_threads * PACK_BYTES : (block_threads >> bits) * t.pitch;
  }

  __device__ void advance() {
    global += global_step;
    shared += shared_step;
  }
};

// Starts a copy to `buffer`, for finish_loads to await, and gives where its first element will be.
// Chunks take in the elements beside the rows; `is_at_edge` says there may be none beside the
// patch.
template <class T>
__device__ int load_tile(int buffer, const tiling &t, const patch &from, bool is_at_edge) {
  constexpr int in_flight = 4;
  int tile = tile_in(buffer, from.first);
  if (from.rows <= 0) return tile;
  bool is_flat = from.stride == t.pitch;
  int end = tile + (from.rows - 1) * t.pitch + from.width;
  chunk_walk w(from, tile, t, is_flat);
  int stop = (end + PACK_BYTES - 1) & -PACK_BYTES;
  if (is_at_edge) {
    int head = tile + threadIdx.x * sizeof(T), tail = end - (threadIdx.x + 1) * sizeof(T);
    int start = (tile + PACK_BYTES - 1) & -PACK_BYTES;
    stop = end & -PACK_BYTES;
    if (head < min(start, end))
      *shared_at<T>(head) = reinterpret_cast<T *>(from.first)[threadIdx.x];
    if (tail >= max(stop, start))
      *shared_at<T>(tail) = *reinterpret_cast<T *>(from.first + (from.rows - 1) * from.stride +
                                                   from.width + (tail - end));
    if (w.shared < start) w.advance();
  }
  auto copy = [](int shared, const char *global) {
    __pipeline_memcpy_async(shared_at<char>(shared), global, PACK_BYTES);
  };
  if (is_flat || w.global_step % PACK_BYTES == 0) {  // the thread's chunks all have one phase
    if (!is_flat && w.column - (w.shared & (PACK_BYTES - 1)) >= from.width) return tile;
    w.shared &= -PACK_BYTES;
    w.global = chunk_of(w.global);
#pragma unroll 1
    while (w.shared < stop) {
#pragma unroll
      for (int i = 0; i < in_flight; i++, w.advance()) {
        if (w.shared < stop) copy(w.shared, w.global);
      }
    }
    return tile;
  }
#pragma unroll 2
  for (; w.shared < stop; w.advance()) {
    if (w.column - (w.shared & (PACK_BYTES - 1)) < from.width)
      copy(w.shared & -PACK_BYTES, chunk_of(w.global));
  }
  return tile;
}

// Waits for this thread's part of the loads.
__device__ inline void finish_loads() {
  __pipeline_commit();
  __pipeline_wait_prior(0);
}

template <class T>
__device__ void store_tile(int tile, const tiling &t, patch to) {
  using pack = ext::pack<T>;
  constexpr int N = PACK_BYTES / sizeof(T), in_flight = 4;
  if (to.rows <= 0) return;
  int width = to.width, gap = t.pitch - width;
  bool is_flat = to.stride == width;
  if (is_flat) to.width *= to.rows, to.rows = 1, to.stride = 0;
  int end = tile + (to.rows - 1) * t.pitch + to.width;
  // Where the tile has a byte that the walk, which knows of no gaps in a flat patch, finds there.
  auto source = [&](int at) { return is_flat && gap > 0 ? at + (at - tile) / width * gap : at; };
  chunk_walk w(to, tile, t, is_flat);
  // Each chunk is the first whole one at or after the walk's place.
  auto skip = [&] { return -phase_of(w.global) & (PACK_BYTES - 1); };
  int room = is_flat ? PACK_BYTES : to.width - w.column - PACK_BYTES;
  auto is_whole = [&] { return w.shared + skip() + PACK_BYTES <= end && skip() <= room; };
  if ((tile - phase_of(to.first)) % PACK_BYTES == 0 &&
      (is_flat ? gap : (t.pitch - to.stride) % PACK_BYTES) == 0) {
    while (w.shared < end) {
      pack chunks[in_flight];
      T *targets[in_flight];
      bool is_wanted[in_flight];
#pragma unroll
      for (int i = 0; i < in_flight; i++, w.advance()) {
        is_wanted[i] = is_whole();
        targets[i] = reinterpret_cast<T *>(w.global + skip());
        chunks[i] = pack::load(shared_at<T>(is_wanted[i] ? w.shared + skip() : 0));
      }
#pragma unroll
      for (int i = 0; i < in_flight; i++) {
        if (is_wanted[i]) chunks[i].store(targets[i]);
      }
    }
  } else {  // x lies otherwise than x_grad
#pragma unroll 1
    for (; w.shared < end; w.advance()) {
      if (!is_whole()) continue;
      T elements[N];
      int at = source(w.shared + skip());
      int left = is_flat ? width - (w.shared + skip() - tile) % width : PACK_BYTES;  // of its row
#pragma unroll
      for (int i = 0; i < N; i++) {
        elements[i] = *shared_at<T>(at);
        at += sizeof(T);
        if ((left -= sizeof(T)) == 0) at += gap, left = width;
      }
      pack::from_raw(elements).store(reinterpret_cast<T *>(w.global + skip()));
    }
  }
  if ((phase_of(to.first) | to.stride | to.width) % PACK_BYTES == 0) return;

  // What each row has before its first whole chunk, and after its last.
  int byte = threadIdx.x % N * sizeof(T);
#pragma unroll 2
  for (int row = threadIdx.x / N; row < to.rows; row += block_threads / N) {
    char *start = to.first + row * to.stride;
    int head = min(-phase_of(start) & (PACK_BYTES - 1), to.width);
    int tail = head + ((to.width - head) & -PACK_BYTES) + byte;
    if (byte < head)
      *reinterpret_cast<T *>(start + byte) = *shared_at<T>(source(tile + row * t.pitch + byte));
    if (tail < to.width)
      *reinterpret_cast<T *>(start + tail) = *shared_at<T>(source(tile + row * t.pitch + tail));
  }
}
