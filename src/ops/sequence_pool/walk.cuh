// How a block walks its partition of the path (see pool.h), for dense rows and for any gradient.
//
// It holds a *tile* of rows and a *window* of offsets in shared memory. A *step* takes the rows
// that both cover, and then whichever ran out is replaced. The next tile loads meanwhile.
//
// In a step, each group of threads takes one sequence at a time. If some sequences are long, the
// rows are also cut evenly among the groups, and each first takes the piece that starts at its cut:
//
//   rows    a a b b b b b b b b b c d d          a letter for each sequence
//   cuts    0         1         2                so groups 1 and 2 take most of b
#pragma once

#include "lookup.cuh"
#include "partition.cuh"
#include "tile.cuh"

constexpr int cutting_rows = 32;  // a group takes so many in the time that a step's cuts add

struct span {
  int begin, end;
  __device__ int count() const { return end - begin; }
};

// Entry `i` of the window. Rows count from the block's first, and stop one beyond either end.
__device__ inline int &bound(int i) { return shared_at<int>(0)[i]; }

// Row `i ^ twist` of a piece is taken `i`th, where the order is free. Otherwise, with narrow rows
// and equal lengths of 32 or so, a warp's groups would all meet in one bank of shared memory.
__device__ inline int twist_of(const planned_slot &s, uint32_t group, int rows) {
  return group * s.lanes % 32 * (rows & -rows) / 32;
}

struct step {
  int64_t base;     // the sequence that starts at bound(0)
  int first, done;  // sequences from `first` to `done` of the window end in this step
  int end;          // done + 1 if another goes on past it, and else done
  span rows, tile;
  int x;  // where shared memory has the tile of x
  bool is_cut;
  int turn;  // 0 and 1 by turns

  // The piece that starts at a group's cut, which may be empty, and its sequence `i`.
  __device__ span piece_at_cut(const planned_slot &s, int group, int &i) const {
    int begin = min(rows.begin + group * s.cut, rows.end);
    i = first;
    for (int jump = 1 << (31 - __clz(end - first)); jump > 0; jump /= 2) {
      if (i + jump < end && bound(i + jump) <= begin) i += jump;
    }
    return {begin, min(min(begin + s.cut, rows.end), bound(i + 1))};
  }

  __device__ span rows_of(int i) const {
    return {max(bound(i), rows.begin), min(bound(i + 1), rows.end)};
  }

  // The groups whose cuts fall in these rows.
  __device__ span groups_in(const planned_slot &s, span piece) const {
    auto cuts_before = [&](int row) -> int {
      return __umulhi(row - rows.begin + s.cut - 1, s.inverse_cut);
    };
    return {cuts_before(piece.begin), cuts_before(piece.end)};
  }

  // The piece of sequence `i` before its first cut. `others` are the groups with the rest.
  __device__ span first_piece(const planned_slot &s, int i, span &others) const {
    span piece = rows_of(i);
    others = {};
    if (!is_cut) return piece;
    others = groups_in(s, piece);
    return {piece.begin, min(piece.end, rows.begin + others.begin * s.cut)};
  }

  // Whether an earlier step of this block had rows of a sequence that begins there.
  __device__ bool is_carried(int begin) const { return begin < rows.begin && rows.begin > 0; }
};

template <class T, bool LooksUp>
struct walk : partition_of_path {
  int first_x;  // where shared memory has the first tile

  // Finds the block's rows, and starts to load them.
  __device__ walk(const launch_header &l, const assignment &own) : partition_of_path(l, own, 0) {
    if (!LooksUp) first_x = load_x<lane_layout::packed>(tile_from(0), 0);  // by any lanes
  }

  __device__ int y_buffer() const { return tiles_at + s.tile_bytes * (s.x ? 2 : 1); }

  __device__ span tile_from(int row) const { return {row, min(row + s.x_tiles.rows, rows)}; }

  // Starts to load a tile of x into one of the two buffers, and gives where it will be.
  template <lane_layout Layout>
  __device__ int load_x(span tile, int buffer) const {
    if (!s.x || tile.count() <= 0) return tiles_at;
    int64_t row = first_row + tile.begin;
    if constexpr (LooksUp) {
      const int to = tiles_at + buffer * s.tile_bytes;
      look_up_tile<T, Layout>(l.sink, s, to, row, tile.count(), first_column, columns);
      return to;
    }
    patch from(static_cast<const T *>(s.x) + row * s.stride + first_column, s.stride, tile.count(),
               columns);
    bool is_at_edge = row < PACK_BYTES || row + tile.count() > s.rows - PACK_BYTES;
    return load_tile<T>(tiles_at + buffer * s.tile_bytes, s.x_tiles, from, is_at_edge);
  }

  template <class Index>
  __device__ void load_window(int64_t base, int size) const {
    constexpr int in_flight = 4;
    const Index *from = static_cast<const Index *>(s.offsets) + base;
    int last = ext_min(size, l.sequences - base);
    auto relative = [&](int64_t entry) -> int {
      return entry < first_row ? -1 : ext_min(entry - first_row, rows + 1);
    };
    Index first = *from;
#pragma unroll 1
    for (int i = threadIdx.x + 1; i <= size; i += in_flight * block_threads) {
      Index entries[in_flight];
#pragma unroll
      for (int k = 0; k < in_flight; k++) entries[k] = from[min(i + k * block_threads, last)];
#pragma unroll
      for (int k = 0; k < in_flight; k++) {
        if (i + k * block_threads <= size) bound(i + k * block_threads) = relative(entries[k]);
      }
    }
    if (threadIdx.x == 0) bound(0) = relative(first);
  }

  // Gives whether the window's entries are sound, and notes if they bound a long sequence. What
  // lies beyond this block's rows is for other blocks to check.
  __device__ bool check_window(int start, int size, bool &has_long) const {
    int most = 0, least = 0;
#pragma unroll 4
    for (int i = threadIdx.x; i < size; i += block_threads) {
      int length = bound(i + 1) - bound(i);
      most = max(most, length);
      least = min(least, length);
    }
    bool is_last = start + size > finished;
    bool is_sound = least == 0 && bound(1) >= 0 && bound(size - is_last) <= rows &&
                    (!is_last || bound(size) >= rows) &&
                    (start > 0 || (first_row > 0 ? bound(0) <= 0 : bound(0) == 0));
    // With cuts, a group may take two pieces of a cut's length, one after the other.
    has_long = most > 2 * s.cut + cutting_rows;
    if (!__syncthreads_or(has_long || !is_sound)) return true;
    has_long = true;
    return !__syncthreads_or(!is_sound);
  }

  // How many of the window's first `count` sequences end by `row`. Each warp searches for itself.
  __device__ static int ending_by(int row, int count) {
    static_assert(window_sequences <= 32 * 32);
    int way = threadIdx.x % 32 + 1;
    auto passed = [&](int i) { return __popc(__ballot_sync(~0U, i <= count && bound(i) <= row)); };
    int low = 32 * passed(32 * way);
    return low + passed(low + way);
  }

  // Calls the visitor's start_window and take. Gives up on bad offsets.
  template <lane_layout Layout, class Visitor>
  __device__ bool run(Visitor &visitor) const {
    if (rows < 0) return false;
    int count = finished, buffer = 0;
    int next_x = LooksUp ? load_x<Layout>(tile_from(0), 0) : first_x;
    int window = s.y_tiles.rows > 0 ? min(s.y_tiles.rows, window_sequences) : window_sequences;
    step now{};
    for (int start = 0, size = 0;; now.turn ^= 1) {
      now.rows.begin = now.rows.end;
      now.first = now.done;
      bool is_new_tile = now.rows.begin == now.tile.end, is_new_window = now.first == size;
      if (is_new_window) {
        start += size;
        size = min(window, count + 1 - start);
        now.first = 0;
        now.base = first_sequence + start;
        __syncthreads();
        visitor.start_window(now.base, ext_min(size, l.sequences - now.base));
        s.offsets_dtype == EXT_INT64 ? load_window<int64_t>(now.base, size)
                                     : load_window<int32_t>(now.base, size);
      }
      if (is_new_tile || s.x_grad) finish_loads();
      __syncthreads();
      if (is_new_tile) {
        now.tile = tile_from(now.tile.end);
        now.x = next_x;
        next_x = load_x<Layout>(tile_from(now.tile.end), buffer ^= 1);
      }
      if (is_new_window && !check_window(start, size, now.is_cut)) return false;
      now.done = ending_by(now.tile.end, min(size, count - start));
      now.end = min(now.done + 1, size);
      now.rows.end = now.done < size ? now.tile.end : bound(size);
      visitor.take(now);
      if (now.rows.end == rows && now.done < size) return true;
    }
  }
};
