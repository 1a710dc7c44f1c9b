// Internal: which spans each thread of pointwise.cuh or pointwise_grad.cuh takes.
#ifndef EXT_TENSOR_POINTWISE_WALK_CUH
#define EXT_TENSOR_POINTWISE_WALK_CUH

#include <algorithm>
#include <ext_tensor/detail/pointwise_access.cuh>

namespace ext {
namespace loop {

// A thread's spans: `first`, and then one every `gap` indices, for as long as they start before
// `end`. The first and the last may reach outside of `begin` to `end`.
struct column {
  span first;
  uint32_t gap, begin, end;
  uint32_t limit;      // cuts the last span short; it is `end` or later
  bool evenly_spaced;  // the spans inside are so in every input, and can be loaded together
  bool is_long;        // else it also ends once as many are taken as can be loaded together
};

// Calls `take(span, is_inside, inputs...)` for each span in turn. An input that is the same in
// all of them is loaded once.
template <int N, int K, class Take, class... In>
__device__ void walk_down(const column &mine, Take take, input<In, N, K>... inputs) {
  span at = mine.first;
  if (at.room <= 0) return;
  bool was_alike = false;
#pragma unroll 1
  while (at.index < mine.end) {
    const uint32_t reach = min((N - 1) * at.step + 1, at.room);
    const uint32_t left = mine.end - at.index;
    const bool is_inside = at.index >= mine.begin && left >= reach;
    const bool is_alike = is_inside && mine.evenly_spaced;
    if (mine.limit - at.index < reach) at.room = mine.limit - at.index;
    uint32_t count = 1;
#pragma unroll
    for (uint32_t k = 1; k < K; k++) count += is_alike && left >= reach + k * mine.gap;

    const bool may_keep = mine.is_long && is_alike && was_alike;
    ((may_keep && inputs.from.delta == 0 ? void() : inputs.start_loading(at, count)), ...);
    ((may_keep && inputs.from.delta == 0 ? void() : inputs.finish_loading(at, count)), ...);
    was_alike = is_alike;
    const bool is_last = !mine.is_long && count == K;
#pragma unroll 1
    for (; count > 0; count--) {
      take(at, is_inside, inputs...);
      at.index += mine.gap;
      (inputs.next(), ...);
    }
    if (is_last) break;
  }
}

// Deals a loop out to threads. It is cut into slabs that every operand lays out alike, and a thread
// takes the same span from each of a group of them. If the loop has rows, threads go through tiles:
// a few spans along a row, then down the tile's rows, then on to the next tile.
struct slabs {
  uint32_t size, group_length, gap;  // of the loop, of a group, and of a slab
  uint32_t step;                     // of each span
  bool in_packs;
  uint32_t block_length;  // the elements that a block takes from a slab, if there are no rows
  uint32_t row_length, rows, tiles_per_row;  // the rows are those of each group's first slab
  uint32_t lane_bits, row_bits;              // a tile is 2^lane_bits spans by 2^row_bits rows
  uint32_t per_slab;                         // rows, or else blocks
  ext_loop_divisor by_tiles_per_row, by_per_slab;
  uint32_t blocks, threads;

  // Small blocks hold on to fewer registers while their last warps finish, but tiles need room.
  static constexpr uint32_t flat_threads = 128, max_threads = 256;

  slabs() = default;

  // `count` slabs make a group. Without rows, a block may be given the number of its elements.
  slabs(const ext_loop_extent &loop, uint32_t pack, uint32_t count, bool can_store_packs,
        uint32_t own_block_length = 0)
      : size(loop.size), in_packs(can_store_packs), row_length(loop.row_length) {
    if (row_length == 0 || !cut_across_rows(loop, pack, count))
      cut_outermost_dim(loop, pack, count);
    group_length = ext_min(size, int64_t{gap} * count);
    const uint32_t groups = ext_ceil_div(size, group_length);
    if (row_length != 0) {
      plan_tiles(groups, pack);
    } else {
      block_length = own_block_length ? own_block_length : flat_threads * pack;
      threads = ext_ceil_div(block_length, 32 * pack) * 32;
      step = in_packs ? 1 : threads;
      per_slab = ext_ceil_div(gap, block_length);
      blocks = groups * per_slab;
    }
    by_per_slab = ext_loop_divisor_of(per_slab);
  }

  // The fewest stretches of this length that keep packs aligned.
  uint32_t fewest(uint32_t length, uint32_t pack) const {
    return in_packs ? pack / std::min(pack, length & -length) : 1;
  }

  // Slabs of few rows share the cache lines of a transposed input. A group must stay in their dim.
  bool cut_across_rows(const ext_loop_extent &loop, uint32_t pack, uint32_t count) {
    const uint32_t own = fewest(row_length, pack);
    if (row_length == loop.layer ? own >= loop.height : own > 1 || loop.height % count != 0)
      return false;
    gap = own * row_length;
    return true;
  }

  void cut_outermost_dim(const ext_loop_extent &loop, uint32_t pack, uint32_t count) {
    // Elements. Few blocks then end with idle threads, and longer slabs slow memory by 1 to 2%.
    constexpr uint32_t enough = 1 << 15;
    const uint32_t layers = size / loop.layer;
    if (fewest(loop.layer, pack) >= layers && loop.layer > 1) in_packs = false;
    uint32_t own = fewest(loop.layer, pack);
    while (own * loop.layer < enough && own * 2 * count <= layers) own *= 2;
    gap = own * loop.layer;
  }

  // A tile is about 128 bytes wide and 256 high in a transposed input, which were the fastest on an
  // H100. It is half as wide where a warp would otherwise read from too many cache lines at once,
  // and twice as wide where its edges cut through sectors, unless the elements are narrow.
  void plan_tiles(uint32_t groups, uint32_t pack) {
    const uint32_t row_spans = ext_ceil_div(row_length, pack);
    per_slab = gap / row_length;
    rows = groups * per_slab;
    const bool is_narrow = per_slab == 1 ? pack <= 4 : pack == 16;
    const bool is_wide = pack <= 4 && row_length % pack != 0;
    const uint32_t most_rows = std::min(rows, per_slab == 1 ? std::max(16U, 4 * pack) : 64);
    lane_bits = !in_packs ? 4 : is_narrow ? 2 : is_wide ? 4 : 3;
    while (1U << lane_bits > row_spans) lane_bits--;
    for (row_bits = 0; 1U << row_bits < most_rows;) row_bits++;

    threads = max_threads;
    step = in_packs ? 1 : 1 << lane_bits;
    tiles_per_row = ext_ceil_div(row_spans, 1 << lane_bits);
    by_tiles_per_row = ext_loop_divisor_of(tiles_per_row);
    const int64_t tiles = ext_ceil_div(rows, 1 << row_bits) * tiles_per_row;
    blocks = ext_ceil_div(tiles << (lane_bits + row_bits), threads);
  }

  template <int N>
  __device__ column mine() const {
    uint32_t group, index, lag = 0;  // the index is within the slab
    int32_t room;
    if (row_length == 0) {
      group = divide(blockIdx.x, by_per_slab);
      const uint32_t start = (blockIdx.x - group * per_slab) * block_length;
      index = start + threadIdx.x * (in_packs ? N : 1);
      room = min(gap, start + block_length) - index;
    } else {
      const uint32_t thread = blockIdx.x * max_threads + threadIdx.x;
      const uint32_t tile = thread >> (lane_bits + row_bits), band = divide(tile, by_tiles_per_row);
      const uint32_t row = (band << row_bits) + (thread >> lane_bits & ((1 << row_bits) - 1));
      const uint32_t lane = thread & ((1 << lane_bits) - 1);
      group = divide(row, by_per_slab);

      // A pack belongs to the row in which it starts, and may go on in the next.
      const uint32_t start = (row - group * per_slab) * row_length;
      lag = in_packs ? -start % N : 0;
      const uint32_t tile_start = ((tile - band * tiles_per_row) << lane_bits) * N;
      const uint32_t x = tile_start + (in_packs ? lane * N + lag : lane);
      index = start + x;
      room = row >= rows || x >= row_length ? 0 : in_packs ? N : row_length - x;
    }
    return {
        {group * group_length + index, step, room, in_packs, lag}, gap, 0, size, size, true, false};
  }
};

}  // namespace loop
}  // namespace ext

#endif
