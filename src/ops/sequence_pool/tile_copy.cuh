// Copies tiles between global and shared memory in aligned packs, whatever the rows' width and
// address.
//
// A row keeps its offset within a pack, so both sides of a copy are aligned at once. A load takes
// all the packs that cover a row, with whatever lies beside it in them. A store must not touch
// those neighbours, so it writes the two ends element by element:
//
//   packs    |. . x x|x x x x|x x x x|x . . .|     x is an element of the row
//   load     |-------|-------|-------|-------|
//   store         - -|-------|-------|-
//
// A tile is *flat* if it can be copied as one long row.
#pragma once

#include <cuda_pipeline.h>

#include "gpu_plan.cuh"

__device__ inline int offset_in_pack(const void *address) {
  return reinterpret_cast<uintptr_t>(address) % PACK_BYTES;
}

// Where a tile starts in its buffer, given the address of its first element in global memory. That
// element keeps its offset within a cache line, since a copy is slower if lines begin at different
// elements on its two sides.
__device__ inline int tile_start(int buffer, const void *first) {
  return buffer + reinterpret_cast<uintptr_t>(first) % line_bytes;
}

template <class Byte>
__device__ Byte *round_down_to_pack(Byte *address) {
  return address - offset_in_pack(address);
}

// A tile in global memory. Its stride and width are held in bytes.
struct global_tile {
  char *first;
  int64_t stride;
  int rows, width;

  template <class T>
  __device__ global_tile(const T *first, int64_t stride, int rows, int columns)
      : first(reinterpret_cast<char *>(const_cast<T *>(first))),
        stride(stride * sizeof(T)),
        rows(columns > 0 ? rows : 0),
        width(columns * sizeof(T)) {}
};

// Goes through the packs of a tile that the calling thread copies. `global` and `shared` point
// somewhere within the current pack, and are not yet aligned.
struct pack_cursor {
  char *global;
  int shared;
  int64_t global_step;
  int shared_step;
  int column;  // in bytes

  // Each row gets 2^pack_bits threads. In a flat tile the threads are instead rotated so that each
  // warp has whole cache lines.
  __device__ pack_cursor(const global_tile &from, int tile, const tile_layout &layout,
                         bool is_flat) {
    int bits = layout.pack_bits, row = is_flat ? 0 : threadIdx.x >> bits;
    column = (threadIdx.x - (row << bits)) * PACK_BYTES;
    if (is_flat) {
      int ahead = reinterpret_cast<uintptr_t>(from.first) % line_bytes / PACK_BYTES;
      column = (threadIdx.x - ahead) % block_threads * PACK_BYTES;
    }
    global = from.first + row * from.stride + column;
    shared = tile + row * layout.pitch + column;
    global_step = is_flat ? block_threads * PACK_BYTES : (block_threads >> bits) * from.stride;
    shared_step = is_flat ? block_threads * PACK_BYTES : (block_threads >> bits) * layout.pitch;
  }

  __device__ void advance() {
    global += global_step;
    shared += shared_step;
  }
};

// Starts an asynchronous copy to `buffer`, which finish_loads waits for, and returns where the
// tile's first element will be. `is_at_edge` says that the memory just before or after the tile may
// not belong to the tensor. The tile's first and last packs are then read element by element.
template <class T>
__device__ int load_tile(int buffer, const tile_layout &layout, const global_tile &from,
                         bool is_at_edge) {
  constexpr int in_flight = 4;
  int tile = tile_start(buffer, from.first);
  if (from.rows <= 0) return tile;
  bool is_flat = from.stride == layout.pitch;
  int end = tile + (from.rows - 1) * layout.pitch + from.width;
  pack_cursor cursor(from, tile, layout, is_flat);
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
    if (cursor.shared < start) cursor.advance();
  }
  auto copy = [](int shared, const char *global) {
    __pipeline_memcpy_async(shared_at<char>(shared), global, PACK_BYTES);
  };
  // If each step is whole packs, the addresses need rounding only once.
  if (is_flat || cursor.global_step % PACK_BYTES == 0) {
    if (!is_flat && cursor.column - (cursor.shared & (PACK_BYTES - 1)) >= from.width) return tile;
    cursor.shared &= -PACK_BYTES;
    cursor.global = round_down_to_pack(cursor.global);
#pragma unroll 1
    while (cursor.shared < stop) {
#pragma unroll
      for (int i = 0; i < in_flight; i++, cursor.advance()) {
        if (cursor.shared < stop) copy(cursor.shared, cursor.global);
      }
    }
    return tile;
  }
#pragma unroll 2
  for (; cursor.shared < stop; cursor.advance()) {
    if (cursor.column - (cursor.shared & (PACK_BYTES - 1)) < from.width)
      copy(cursor.shared & -PACK_BYTES, round_down_to_pack(cursor.global));
  }
  return tile;
}

// Waits for this thread's part of the loads.
__device__ inline void finish_loads() {
  __pipeline_commit();
  __pipeline_wait_prior(0);
}

// Copies the tile at `tile` in shared memory to `to`. It writes nothing outside the rows.
template <class T>
__device__ void store_tile(int tile, const tile_layout &layout, global_tile to) {
  using pack = ext::pack<T>;
  constexpr int N = PACK_BYTES / sizeof(T), in_flight = 4;
  if (to.rows <= 0) return;
  int width = to.width, gap = layout.pitch - width;
  bool is_flat = to.stride == width;
  if (is_flat) to.width *= to.rows, to.rows = 1, to.stride = 0;
  int end = tile + (to.rows - 1) * layout.pitch + to.width;
  // A tile may be flat in global memory and yet have gaps between its rows in shared memory. This
  // turns an address that ignores those gaps into the real one.
  auto source = [&](int at) { return is_flat && gap > 0 ? at + (at - tile) / width * gap : at; };
  pack_cursor cursor(to, tile, layout, is_flat);
  // The bytes from the cursor to the next aligned address, where the pack to store begins.
  auto skip = [&] { return -offset_in_pack(cursor.global) & (PACK_BYTES - 1); };
  int room = is_flat ? PACK_BYTES : to.width - cursor.column - PACK_BYTES;
  auto is_whole = [&] { return cursor.shared + skip() + PACK_BYTES <= end && skip() <= room; };
  if ((tile - offset_in_pack(to.first)) % PACK_BYTES == 0 &&
      (is_flat ? gap : (layout.pitch - to.stride) % PACK_BYTES) == 0) {
    while (cursor.shared < end) {
      pack packs[in_flight];
      T *targets[in_flight];
      bool is_wanted[in_flight];
#pragma unroll
      for (int i = 0; i < in_flight; i++, cursor.advance()) {
        is_wanted[i] = is_whole();
        targets[i] = reinterpret_cast<T *>(cursor.global + skip());
        packs[i] = pack::load(shared_at<T>(is_wanted[i] ? cursor.shared + skip() : 0));
      }
#pragma unroll
      for (int i = 0; i < in_flight; i++) {
        if (is_wanted[i]) packs[i].store(targets[i]);
      }
    }
  } else {  // the tile has the layout of x, which differs from x_grad's, so gather each pack
#pragma unroll 1
    for (; cursor.shared < end; cursor.advance()) {
      if (!is_whole()) continue;
      T elements[N];
      int at = source(cursor.shared + skip());
      int left =
          is_flat ? width - (cursor.shared + skip() - tile) % width : PACK_BYTES;  // of its row
#pragma unroll
      for (int i = 0; i < N; i++) {
        elements[i] = *shared_at<T>(at);
        at += sizeof(T);
        if ((left -= sizeof(T)) == 0) at += gap, left = width;
      }
      pack::from_raw(elements).store(reinterpret_cast<T *>(cursor.global + skip()));
    }
  }
  if ((offset_in_pack(to.first) | to.stride | to.width) % PACK_BYTES == 0) return;

  // The elements of each row before its first whole pack, and after its last.
  int byte = threadIdx.x % N * sizeof(T);
#pragma unroll 2
  for (int row = threadIdx.x / N; row < to.rows; row += block_threads / N) {
    char *start = to.first + row * to.stride;
    int head = min(-offset_in_pack(start) & (PACK_BYTES - 1), to.width);
    int tail = head + ((to.width - head) & -PACK_BYTES) + byte;
    if (byte < head)
      *reinterpret_cast<T *>(start + byte) =
          *shared_at<T>(source(tile + row * layout.pitch + byte));
    if (tail < to.width)
      *reinterpret_cast<T *>(start + tail) =
          *shared_at<T>(source(tile + row * layout.pitch + tail));
  }
}
