// Internal: which packs each thread of pointwise.cuh or pointwise_grad.cuh takes, and the loop over
// them.
#ifndef EXT_TENSOR_POINTWISE_GRID_CUH
#define EXT_TENSOR_POINTWISE_GRID_CUH

#include <algorithm>
#include <ext_tensor/detail/pointwise_access.cuh>

namespace ext {
namespace loop {

// One thread's packs: `first`, and then one every `spacing` flat indices, for as long as they start
// before `end`. The first and the last may reach outside [begin, end).
struct thread_packs {
  pack_indices first;
  uint32_t spacing, begin, end;
  uint32_t limit;      // elements from here on don't exist; it is `end` or later
  bool evenly_spaced;  // in every input's memory too, so that K packs can be loaded together
  bool goes_to_end;    // if false, the thread also stops after one load of K packs
};

// Calls `visit(indices, is_inside, inputs...)` for each of a thread's packs, which it loads up to K
// at a time. `is_inside` says that the whole pack is within [begin, end). An input that is the same
// in all the packs, because it is broadcast, is loaded once.
template <int N, int K, class Visit, class... In>
__device__ void for_each_pack(const thread_packs &packs, Visit visit,
                              input_packs<In, N, K>... inputs) {
  pack_indices at = packs.first;
  if (at.remaining <= 0) return;
  bool was_regular = false;
#pragma unroll 1
  while (at.index < packs.end) {
    // `extent` is how many flat indices the pack covers, and `count` how many packs to load
    // together.
    const uint32_t extent = min((N - 1) * at.step + 1, at.remaining);
    const uint32_t left = packs.end - at.index;
    const bool is_inside = at.index >= packs.begin && left >= extent;
    const bool is_regular = is_inside && packs.evenly_spaced;
    if (packs.limit - at.index < extent) at.remaining = packs.limit - at.index;
    uint32_t count = 1;
#pragma unroll
    for (uint32_t k = 1; k < K; k++) count += is_regular && left >= extent + k * packs.spacing;

    const bool may_keep = packs.goes_to_end && is_regular && was_regular;
    ((may_keep && inputs.from.pack_stride == 0 ? void() : inputs.start_loading(at, count)), ...);
    ((may_keep && inputs.from.pack_stride == 0 ? void() : inputs.finish_loading(at, count)), ...);
    was_regular = is_regular;
    const bool is_last = !packs.goes_to_end && count == K;
#pragma unroll 1
    for (; count > 0; count--) {
      visit(at, is_inside, inputs...);
      at.index += packs.spacing;
      (inputs.next(), ...);
    }
    if (is_last) break;
  }
}

// The grid for a loop with no long sums.
//
// The loop is divided into "slices": equal ranges of flat indices, each a few steps of one dim, so
// that every operand lays them out alike. K slices make a group, and a thread takes the pack at the
// same position in each slice of one group. With K = 2, for threads a to d:
//
//   |<-------- group 0 -------->|<-------- group 1 -------->|
//   |   slice 0   |   slice 1   |   slice 2   |   slice 3   |
//   | aaaa  bbbb  | aaaa  bbbb  | cccc  dddd  | cccc  dddd  |
//     |<-spacing->|
//
// Usually neighbouring threads take neighbouring packs. If an input is transposed, `row_length` is
// set, and threads go in tiles instead: a few packs along a row, then down the tile's rows, and
// then on to the next tile. The input's cache lines are then used up while they are still cached.
struct slice_grid {
  uint32_t size, group_length, spacing;  // the elements of the loop, of a group, and of a slice
  uint32_t step;                         // as in pack_indices
  bool vectorized;
  uint32_t block_length;  // without tiles: the elements that a block takes from a slice
  uint32_t row_length, rows, tiles_per_row;  // `rows` counts only each group's first slice
  uint32_t lane_bits, row_bits;              // a tile is 2^lane_bits packs by 2^row_bits rows
  uint32_t per_slice;                        // the rows of a slice, or without tiles, its blocks
  ext_loop_divisor by_tiles_per_row, by_per_slice;
  uint32_t blocks, threads;

  // The threads of a block, without tiles and with them. A small block holds on to fewer registers
  // while its last warps finish, but a tile needs more threads.
  static constexpr uint32_t flat_threads = 128, tiled_threads = 256;

  slice_grid() = default;

  // `pack` is N, and `count` is K. Without tiles, `own_block_length` may set `block_length`.
  slice_grid(const ext_loop_extent &loop, uint32_t pack, uint32_t count, bool can_store_packs,
             uint32_t own_block_length = 0)
      : size(loop.size), vectorized(can_store_packs), row_length(loop.row_length) {
    if (row_length == 0 || !slice_by_rows(loop, pack, count))
      slice_outermost_dim(loop, pack, count);
    group_length = ext_min(size, int64_t{spacing} * count);
    const uint32_t groups = ext_ceil_div(size, group_length);
    if (row_length != 0) {
      plan_tiles(groups, pack);
    } else {
      block_length = own_block_length ? own_block_length : flat_threads * pack;
      threads = ext_ceil_div(block_length, 32 * pack) * 32;
      step = vectorized ? 1 : threads;
      per_slice = ext_ceil_div(spacing, block_length);
      blocks = groups * per_slice;
    }
    by_per_slice = ext_loop_divisor_of(per_slice);
  }

  // The fewest ranges of this length that add up to whole packs, which keeps every slice aligned.
  uint32_t fewest_for_whole_packs(uint32_t length, uint32_t pack) const {
    return vectorized ? pack / std::min(pack, length & -length) : 1;
  }

  // Tries to make a slice one row, or a few. A thread's packs then share the cache lines of a
  // transposed input. False if a group would not stay within the dim that follows a row.
  bool slice_by_rows(const ext_loop_extent &loop, uint32_t pack, uint32_t count) {
    const uint32_t slice_rows = fewest_for_whole_packs(row_length, pack);
    if (row_length == loop.layer ? slice_rows >= loop.height
                                 : slice_rows > 1 || loop.height % count != 0)
      return false;
    spacing = slice_rows * row_length;
    return true;
  }

  // Makes a slice a power of two of "layers", which are steps of the outermost dim.
  void slice_outermost_dim(const ext_loop_extent &loop, uint32_t pack, uint32_t count) {
    // Elements for a slice. With this many, few blocks end with idle threads, and longer slices
    // slow memory by 1 to 2%.
    constexpr uint32_t enough_elements = 1 << 15;
    const uint32_t layers = size / loop.layer;
    if (fewest_for_whole_packs(loop.layer, pack) >= layers && loop.layer > 1) vectorized = false;
    uint32_t slice_layers = fewest_for_whole_packs(loop.layer, pack);
    while (slice_layers * loop.layer < enough_elements && slice_layers * 2 * count <= layers)
      slice_layers *= 2;
    spacing = slice_layers * loop.layer;
  }

  // In a transposed input, a tile is about 128 bytes wide and 256 high, which was fastest on an
  // H100. It is narrower where a warp would otherwise read from too many cache lines at once. It is
  // wider where its edges would split memory sectors, unless the elements are narrow.
  void plan_tiles(uint32_t groups, uint32_t pack) {
    const uint32_t row_packs = ext_ceil_div(row_length, pack);
    per_slice = spacing / row_length;
    rows = groups * per_slice;
    const bool is_narrow = per_slice == 1 ? pack <= 4 : pack == 16;
    const bool is_wide = pack <= 4 && row_length % pack != 0;
    const uint32_t most_rows = std::min(rows, per_slice == 1 ? std::max(16U, 4 * pack) : 64);
    lane_bits = !vectorized ? 4 : is_narrow ? 2 : is_wide ? 4 : 3;
    while (1U << lane_bits > row_packs) lane_bits--;
    for (row_bits = 0; 1U << row_bits < most_rows;) row_bits++;

    threads = tiled_threads;
    step = vectorized ? 1 : 1 << lane_bits;
    tiles_per_row = ext_ceil_div(row_packs, 1 << lane_bits);
    by_tiles_per_row = ext_loop_divisor_of(tiles_per_row);
    const int64_t tiles = ext_ceil_div(rows, 1 << row_bits) * tiles_per_row;
    blocks = ext_ceil_div(tiles << (lane_bits + row_bits), threads);
  }

  // The calling thread's packs.
  template <int N>
  __device__ thread_packs own_packs() const {
    uint32_t group, index, rotation = 0;  // the index is within the slice
    int32_t remaining;
    if (row_length == 0) {
      group = divide(blockIdx.x, by_per_slice);
      const uint32_t start = (blockIdx.x - group * per_slice) * block_length;
      index = start + threadIdx.x * (vectorized ? N : 1);
      remaining = min(spacing, start + block_length) - index;
    } else {
      const uint32_t thread = blockIdx.x * tiled_threads + threadIdx.x;
      const uint32_t tile = thread >> (lane_bits + row_bits),
                     tile_row = divide(tile, by_tiles_per_row);
      const uint32_t row = (tile_row << row_bits) + (thread >> lane_bits & ((1 << row_bits) - 1));
      const uint32_t lane = thread & ((1 << lane_bits) - 1);
      group = divide(row, by_per_slice);

      // A pack belongs to the row in which it starts, and may go on in the next.
      const uint32_t start = (row - group * per_slice) * row_length;
      rotation = vectorized ? -start % N : 0;
      const uint32_t tile_start = ((tile - tile_row * tiles_per_row) << lane_bits) * N;
      const uint32_t x = tile_start + (vectorized ? lane * N + rotation : lane);
      index = start + x;
      remaining = row >= rows || x >= row_length ? 0 : vectorized ? N : row_length - x;
    }
    return {{group * group_length + index, step, remaining, vectorized, rotation},
            spacing,
            0,
            size,
            size,
            true,
            false};
  }
};

}  // namespace loop
}  // namespace ext

#endif
