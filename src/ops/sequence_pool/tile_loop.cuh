// The loop in which a block goes through its partition in tiles. pool_gpu.cu and pool_grad_gpu.cu
// each give it a Visitor, which does the arithmetic.
//
// Shared memory holds a tile of rows, and a *window* of consecutive offsets. Each iteration takes
// the rows that both cover, and then replaces whichever ran out. There are two buffers for x, so
// the next tile loads while this one is reduced.
//
// Within an iteration, each group of threads takes one sequence at a time. A long sequence would
// leave the other groups idle. So if the window has one, the rows are also *split* into an equal
// *share* for each group. A *piece* is the rows that one sequence has in one share:
//
//   sequence   a a b b b b b b b b b c d d
//   share      0 0 0 0 0 1 1 1 1 1 2 2 2 2
//   piece      x x y y y x x x x x x y y y
//
// Each group first takes the piece at the start of its share, marked x. The others, marked y, are
// each the start of a sequence, and go to the group that takes that sequence.
#pragma once

#include "partition.cuh"
#include "tile_copy.cuh"
#include "tile_gather.cuh"

// Splitting has a cost: about the time in which a group reduces this many rows.
constexpr int split_cost_rows = 32;

// Rows or groups, from `begin` up to `end`.
struct index_range {
  int begin, end;
  __device__ int count() const { return end - begin; }
};

// Offset `i` of the window: the row at which its sequence `i` starts. Rows count from the block's
// first. An offset before the block's rows is held as -1, and one after them as `rows` + 1.
__device__ inline int &window_offset(int i) { return shared_at<int>(0)[i]; }

// Where the order of a piece's rows is free, a group takes row `i ^ swizzle` in place of row `i`.
// This avoids bank conflicts: with narrow rows and equal lengths such as 32, all groups of a warp
// would otherwise read the same bank of shared memory. The swizzle is less than the lowest set bit
// of `rows`, so the row stays within the piece.
__device__ inline int swizzle_for(const planned_slot &slot, uint32_t group, int rows) {
  return group * slot.lanes % 32 * (rows & -rows) / 32;
}

// Where the loop has got to: the rows and sequences of one iteration. Sequences count from the
// window's first, and rows from the block's first.
struct tile_cursor {
  int64_t base;            // the slot's sequence with which the window starts
  int first, done;         // sequences from `first` up to `done` end in this iteration
  int end;                 // done + 1 if another sequence goes on past it, and otherwise done
  index_range rows, tile;  // the rows of this iteration, and of the whole tile
  int x;                   // where the tile of x is in shared memory
  bool is_split;           // whether the rows are split into shares
  int parity;              // alternates between 0 and 1

  // The piece at the start of a group's share, which may be empty. Sets `i` to its sequence.
  __device__ index_range piece_at_share(const planned_slot &slot, int group, int &i) const {
    int begin = min(rows.begin + group * slot.share_rows, rows.end);
    i = first;
    for (int jump = 1 << (31 - __clz(end - first)); jump > 0; jump /= 2) {
      if (i + jump < end && window_offset(i + jump) <= begin) i += jump;
    }
    return {begin, min(min(begin + slot.share_rows, rows.end), window_offset(i + 1))};
  }

  // The rows that sequence `i` has in this iteration.
  __device__ index_range rows_of(int i) const {
    return {max(window_offset(i), rows.begin), min(window_offset(i + 1), rows.end)};
  }

  // The groups whose shares start within these rows.
  __device__ index_range groups_in(const planned_slot &slot, index_range piece) const {
    auto shares_before = [&](int row) -> int {
      return __umulhi(row - rows.begin + slot.share_rows - 1, slot.inverse_share_rows);
    };
    return {shares_before(piece.begin), shares_before(piece.end)};
  }

  // The rows of sequence `i` that come before any share starts in it, which are all of them if
  // nothing is split. Sets `others` to the groups that have the rest.
  __device__ index_range first_piece(const planned_slot &slot, int i, index_range &others) const {
    index_range piece = rows_of(i);
    others = {};
    if (!is_split) return piece;
    others = groups_in(slot, piece);
    return {piece.begin, min(piece.end, rows.begin + others.begin * slot.share_rows)};
  }

  // Whether an earlier iteration had rows of the sequence that starts at row `begin`.
  __device__ bool is_carried(int begin) const { return begin < rows.begin && rows.begin > 0; }
};

// A block's partition, and the loop over it. `LooksUp` says whether the slot has ids.
template <class T, bool LooksUp>
struct tile_loop : block_partition {
  int first_x;  // where the first tile of x is in shared memory

  // Finds the block's rows, and starts to load them.
  __device__ tile_loop(const common_params &params, const block_work &work)
      : block_partition(params, work, 0) {
    if (!LooksUp) first_x = load_x<lane_layout::packed>(tile_from(0), 0);  // the layout is unused
  }

  __device__ int y_buffer() const { return tiles_at + slot.tile_bytes * (slot.x ? 2 : 1); }

  __device__ index_range tile_from(int row) const {
    return {row, min(row + slot.x_layout.rows, rows)};
  }

  // Starts to load a tile of x into one of the two buffers, and gives where it will be.
  template <lane_layout Layout>
  __device__ int load_x(index_range tile, int buffer) const {
    if (!slot.x || tile.count() <= 0) return tiles_at;
    int64_t row = first_row + tile.begin;
    if constexpr (LooksUp) {
      const int to = tiles_at + buffer * slot.tile_bytes;
      gather_tile<T, Layout>(params.sink, slot, to, row, tile.count(), first_column, columns);
      return to;
    }
    global_tile from(static_cast<const T *>(slot.x) + row * slot.stride + first_column, slot.stride,
                     tile.count(), columns);
    // A row has at least one byte, so rows further from x's ends than this are a pack away.
    bool is_at_edge = row < PACK_BYTES || row + tile.count() > slot.rows - PACK_BYTES;
    return load_tile<T>(tiles_at + buffer * slot.tile_bytes, slot.x_layout, from, is_at_edge);
  }

  // Loads the offsets of `size` sequences, from `base` on, into the window.
  template <class Index>
  __device__ void load_window(int64_t base, int size) const {
    constexpr int in_flight = 4;
    const Index *from = static_cast<const Index *>(slot.offsets) + base;
    int last = ext_min(size, params.sequences - base);
    auto relative = [&](int64_t offset) -> int {
      return offset < first_row ? -1 : ext_min(offset - first_row, rows + 1);
    };
    Index first = *from;
#pragma unroll 1
    for (int i = threadIdx.x + 1; i <= size; i += in_flight * block_threads) {
      Index offsets[in_flight];
#pragma unroll
      for (int k = 0; k < in_flight; k++) offsets[k] = from[min(i + k * block_threads, last)];
#pragma unroll
      for (int k = 0; k < in_flight; k++) {
        if (i + k * block_threads <= size)
          window_offset(i + k * block_threads) = relative(offsets[k]);
      }
    }
    if (threadIdx.x == 0) window_offset(0) = relative(first);
  }

  // Returns whether the window's offsets are valid, and sets `has_long` if a sequence is long
  // enough to be worth splitting. `start` counts the block's sequences before the window. Offsets
  // beyond this block's rows are for other blocks to check.
  __device__ bool check_window(int start, int size, bool &has_long) const {
    int longest = 0, shortest = 0;
#pragma unroll 4
    for (int i = threadIdx.x; i < size; i += block_threads) {
      int length = window_offset(i + 1) - window_offset(i);
      longest = max(longest, length);
      shortest = min(shortest, length);
    }
    bool is_last = start + size > ending_sequences;
    bool are_offsets_valid =
        shortest == 0 && window_offset(1) >= 0 && window_offset(size - is_last) <= rows &&
        (!is_last || window_offset(size) >= rows) &&
        (start > 0 || (first_row > 0 ? window_offset(0) <= 0 : window_offset(0) == 0));
    // After a split a group may still take two pieces as long as a share, one after the other.
    has_long = longest > 2 * slot.share_rows + split_cost_rows;
    // One barrier answers both questions in the common case.
    if (!__syncthreads_or(has_long || !are_offsets_valid)) return true;
    has_long = true;
    return !__syncthreads_or(!are_offsets_valid);
  }

  // How many of the window's first `count` sequences end by `row`. Each warp searches for itself,
  // in two rounds of 32 probes.
  __device__ static int ending_by(int row, int count) {
    static_assert(window_sequences <= 32 * 32);
    int probe = threadIdx.x % 32 + 1;
    auto passed = [&](int i) {
      return __popc(__ballot_sync(~0U, i <= count && window_offset(i) <= row));
    };
    int low = 32 * passed(32 * probe);
    return low + passed(low + probe);
  }

  // Runs the loop, and returns false if it met bad offsets. The whole block calls the Visitor's:
  //
  //   start_window(sequence, count)   before a window of `count` sequences, from `sequence` on
  //   visit(cursor)                   for each iteration
  template <lane_layout Layout, class Visitor>
  __device__ bool run(Visitor &visitor) const {
    if (rows < 0) return false;
    int count = ending_sequences, buffer = 0;
    int next_x = LooksUp ? load_x<Layout>(tile_from(0), 0) : first_x;
    int window =
        slot.y_layout.rows > 0 ? min(slot.y_layout.rows, window_sequences) : window_sequences;
    tile_cursor cursor{};
    for (int start = 0, size = 0;; cursor.parity ^= 1) {
      cursor.rows.begin = cursor.rows.end;
      cursor.first = cursor.done;
      bool is_new_tile = cursor.rows.begin == cursor.tile.end, is_new_window = cursor.first == size;
      if (is_new_window) {
        start += size;
        size = min(window, count + 1 - start);
        cursor.first = 0;
        cursor.base = first_sequence + start;
        __syncthreads();
        visitor.start_window(cursor.base, ext_min(size, params.sequences - cursor.base));
        slot.offsets_dtype == EXT_INT64 ? load_window<int64_t>(cursor.base, size)
                                        : load_window<int32_t>(cursor.base, size);
      }
      if (is_new_tile || slot.x_grad) finish_loads();
      __syncthreads();
      if (is_new_tile) {
        cursor.tile = tile_from(cursor.tile.end);
        cursor.x = next_x;
        next_x = load_x<Layout>(tile_from(cursor.tile.end), buffer ^= 1);
      }
      if (is_new_window && !check_window(start, size, cursor.is_split)) return false;
      cursor.done = ending_by(cursor.tile.end, min(size, count - start));
      cursor.end = min(cursor.done + 1, size);
      cursor.rows.end = cursor.done < size ? cursor.tile.end : window_offset(size);
      visitor.visit(cursor);
      if (cursor.rows.end == rows && cursor.done < size) return true;
    }
  }
};
