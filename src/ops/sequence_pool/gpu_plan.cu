// Plans a launch on the CPU: cuts each slot into partitions and column tiles, and sizes the tiles
// in shared memory. See gpu_plan.cuh. Start at plan_launch, at the end.
//
// A *wave* is as many blocks as the GPU runs at once.
#include <algorithm>

#include "gpu_plan.cuh"

namespace {

// Costs estimate time, in units of the time that moving one byte takes.
constexpr int sequence_cost = 32;     // reading a sequence's offset, and its bookkeeping
constexpr int lookup_cost = 16;       // reading and checking an id
constexpr int min_block_cost = 8192;  // a block with less work would not end sooner

constexpr int concat_waves = 3;           // slots differ in speed, which several waves even out
constexpr int max_partition_tiles = 128;  // bounds the length, and so the error, of a float32 sum

constexpr int checked_ids = 8192;  // the ids that a block checks, for first and last

// The width of a column tile, in bytes. Wide ones stream best. But a slot that leaves partial
// results also needs long partitions, so its column tiles are narrower, to give enough blocks.
constexpr int min_column_tile = 128, max_reduced_column_tile = 512, max_column_tile = 1024;

// Tiles are sized in pairs of cache lines, so that each of two equal buffers starts on a line.
constexpr int tile_unit = 2 * line_bytes;

// The shared memory for a block's tiles: four fifths of the block's share, which leaves the rest
// for its accumulators. The lower limit holds a few rows of the widest column tile, even if fewer
// blocks then fit. The upper limit keeps a block within the 48 KB that every GPU grants.
int all_tile_bytes(const gpu_traits &gpu) {
  constexpr int fewest_units = 48, most_units = 127;
  const int share =
      gpu.shared_per_multiprocessor / blocks_per_multiprocessor - gpu.reserved_shared - tiles_at;
  return std::clamp(share * 4 / 5 / tile_unit, fewest_units, most_units) * tile_unit;
}

// With many slots, the blocks are ordered in *rounds*. A round has a share of every slot's
// partitions. So all slots write a row of y at about the same time, and its cache lines are
// complete before they are evicted to memory.
int64_t count_rounds(int slot_count, int64_t y_bytes) {
  constexpr int round_bytes = 8 << 20;  // this much of y stays in the L2 cache for a round
  constexpr int max_rounds = 1024;      // a slot with fewer partitions than rounds gets idle blocks
  return slot_count > 1 ? ext_min(y_bytes / round_bytes + 1, max_rounds) : 1;
}

// Lays rows out in a buffer. A row must have the same offset within a pack as it has in global
// memory, so the pitch equals the stride modulo 16. A misaligned row also needs room for the whole
// packs that cover it.
tile_layout lay_out_tile(int64_t row_bytes, int64_t stride_bytes, bool is_aligned,
                         int buffer_bytes) {
  int64_t room = is_aligned ? row_bytes : row_bytes + PACK_BYTES - 1;
  tile_layout tile{};
  tile.pitch = ext_max(ext_min(stride_bytes, room + ((stride_bytes - room) & (PACK_BYTES - 1))), 1);
  tile.rows = (buffer_bytes - line_bytes - PACK_BYTES) / tile.pitch;
  while (PACK_BYTES << tile.pack_bits < room) tile.pack_bits++;
  return tile;
}

// Cuts a slot's columns into even tiles of up to about `widest` bytes, and lays lanes across them.
// `size` is the bytes of an element, here and below.
void plan_column_tiles(planned_slot &slot, int size, int64_t widest,
                       int widest_single = strided_lane_columns / 2) {
  bool is_packed = slot.width > 0 &&
                   is_whole_packs(slot.x, slot.width * size | slot.stride * size) &&
                   is_whole_packs(slot.x_grad, 0);
  slot.layout = is_packed                    ? lane_layout::packed
                : slot.width > widest_single ? lane_layout::strided
                                             : lane_layout::single;
  // Column tiles are whole pairs of sectors.
  int per_lane = columns_per_lane(slot.layout, size), unit = 2 * sector_bytes / size;
  int64_t most = ext_min(widest / size, block_threads * per_lane);
  slot.column_tiles = slot.width > most ? ext_ceil_div(slot.width, most) : 1;
  slot.tile_columns = slot.column_tiles > 1
                          ? ext_ceil_div(slot.width, int64_t{slot.column_tiles} * unit) * unit
                          : slot.width;
  slot.lanes = ext_max(ext_ceil_div(slot.tile_columns, per_lane), 1);
  slot.groups = block_threads / slot.lanes;
}

int64_t cost_of(const pool_slot &slot, int64_t sequences, int size) {
  int64_t rows = slot.rows * (slot.x && slot.x_grad ? 2 : 1) + sequences;
  return rows * slot.width * size + sequences * sequence_cost +
         (slot.ids ? slot.rows * lookup_cost : 0);
}

// Shares the room for tiles between x and y_grad, and sets their layouts.
void plan_tiles(planned_slot &slot, const common_params &params, int size) {
  int64_t row_bytes = slot.tile_columns * size;
  bool is_packed = slot.layout == lane_layout::packed;
  bool is_y_aligned =
      is_packed && is_whole_packs(params.y, slot.column * size | params.y_width * size);
  // The tile of y_grad gets 6/16 of the room, or 3/16 in a gradient that also reads x.
  const int room = params.accumulators_at - tiles_at;
  const int y_sixteenths = !slot.x ? 6 : slot.x_grad ? 3 : 0;
  const int y_bytes = ext_ceil_div(room * y_sixteenths, 16 * tile_unit) * tile_unit;
  slot.tile_bytes = (room - y_bytes) / (slot.x ? 2 : 1);
  slot.x_layout = lay_out_tile(row_bytes, ext_max(slot.ids ? slot.width : slot.stride, 1) * size,
                               is_packed, slot.tile_bytes);
  if (slot.x_grad)
    slot.y_layout =
        lay_out_tile(row_bytes, ext_max(params.y_width, 1) * size, is_y_aligned, y_bytes);
  // Odd, so that the groups start in different banks of shared memory.
  slot.share_rows = ext_max(ext_ceil_div(slot.x_layout.rows, slot.groups), 2) | 1;
  slot.inverse_share_rows = UINT32_MAX / slot.share_rows + 1;
}

// Cuts a slot into about `blocks` blocks, for a kernel that works in tiles.
void plan_tiled_slot(planned_slot &slot, const common_params &params, int size,
                     int accumulator_bytes, int64_t blocks) {
  int64_t items = slot.rows + params.sequences,
          min_items = min_partition_items(&slot, accumulator_bytes, size);
  int64_t widest = leaves_partials(&slot) ? max_reduced_column_tile : max_column_tile;
  if (items < blocks * min_items) {  // too few partitions, so narrow the column tiles
    int64_t column_tiles = blocks / ext_max(items / min_items, 1);
    widest = std::clamp<int64_t>(
        ext_ceil_div(slot.width * size, column_tiles * min_column_tile) * min_column_tile,
        min_column_tile, widest);
  }
  plan_column_tiles(slot, size, widest);
  plan_tiles(slot, params, size);

  int64_t most = max_partition_tiles * slot.x_layout.rows;
  int64_t partitions = ext_max(blocks / slot.column_tiles, 1);
  // If the partitions would be too long, their number is multiplied, which keeps whole waves.
  if (items > partitions * most) partitions *= ext_ceil_div(items, partitions * most);
  slot.partition_items = ext_max(ext_ceil_div(items, partitions), min_items);
  slot.partitions = ext_max(ext_ceil_div(items, slot.partition_items), 1);
}

// First and last read one row of each sequence, so their partitions are equal numbers of sequences,
// and they need no merge path.
void plan_first_last(planned_slot &slot, int64_t sequences, int size) {
  plan_column_tiles(slot, size, block_threads * PACK_BYTES);
  slot.partition_items = slot.groups * first_last_rows;
  slot.partitions = ext_ceil_div(ext_max(sequences, 1), slot.partition_items);
  if (slot.ids) slot.partitions = ext_max(slot.partitions, slot.rows / checked_ids);
}

// Plans the slots for direct_gpu.cu. Each group gets as many items as make the launch one wave,
// within limits.
void plan_direct(const gpu_traits &gpu, const common_params &params, planned_slot *slots,
                 int size) {
  constexpr int min_group_items = 16, max_group_items = 64;
  // Up to this width each lane takes one column. Strided lanes would each read a cache line of
  // their own.
  constexpr int widest_single = 32;
  int64_t thread_items = 0;
  for (planned_slot *slot = slots; slot < slots + params.slot_count; slot++) {
    plan_column_tiles(*slot, size, max_reduced_column_tile, widest_single);
    thread_items += (slot->rows + params.sequences) * slot->column_tiles * slot->lanes;
  }
  const int64_t threads =
      gpu.multiprocessors *
      ext_min(direct_blocks_per_multiprocessor * block_threads, gpu.threads_per_multiprocessor);
  const int64_t group_items =
      std::clamp<int64_t>(thread_items / threads, min_group_items, max_group_items);
  for (planned_slot *slot = slots; slot < slots + params.slot_count; slot++) {
    slot->partition_items =
        std::clamp<int64_t>(group_items * slot->groups, max_group_items, max_direct_items);
    slot->partitions =
        ext_max(ext_ceil_div(slot->rows + params.sequences, slot->partition_items), 1);
  }
}

// How many blocks the GPU runs at once.
int64_t wave_blocks(const gpu_traits &gpu, int shared_bytes) {
  const int fitting = gpu.shared_per_multiprocessor / (shared_bytes + gpu.reserved_shared);
  return gpu.multiprocessors * std::clamp(fitting, 1, blocks_per_multiprocessor);
}

// Plans shared memory and all slots, for a kernel that works in tiles. Slots get blocks in
// proportion to their cost.
void plan_tiled_slots(const gpu_traits &gpu, common_params &params, planned_slot *slots, int size,
                      int accumulator_bytes, int64_t rounds) {
  int64_t cost = 0;
  bool has_accumulators = false;
  for (int i = 0; i < params.slot_count; i++) {
    cost += cost_of(slots[i], params.sequences, size);
    has_accumulators |= leaves_partials(&slots[i]);
  }
  // The accumulators: those of every thread, and two rows of carries; see tile_reduce.cuh.
  int columns = block_threads * ext_max(PACK_BYTES / size, strided_lane_columns) +
                2 * max_reduced_column_tile / size;
  params.accumulators_at = tiles_at + all_tile_bytes(gpu);
  params.shared_bytes = params.accumulators_at + has_accumulators * columns * accumulator_bytes;

  // A single slot aims at one wave, since a few blocks more would take as long as a second wave.
  int64_t wave = wave_blocks(gpu, params.shared_bytes);
  if (params.slot_count == 1)
    return plan_tiled_slot(slots[0], params, size, accumulator_bytes,
                           std::clamp<int64_t>(cost / min_block_cost, 1, wave));
  int64_t round_cost = rounds * ext_max(cost / (concat_waves * wave), min_block_cost);
  for (int i = 0; i < params.slot_count; i++)
    plan_tiled_slot(slots[i], params, size, accumulator_bytes,
                    (cost_of(slots[i], params.sequences, size) / round_cost + 1) * rounds);
}

// One allocation holds what the first pass leaves for the second.
ext_status allocate_scratch(ext_call *call, common_params &params, size_t partial_bytes) {
  size_t crossing_bytes = params.blocks * sizeof(crossing_sequence);
  auto *scratch =
      static_cast<char *>(ext_scratch(call, crossing_bytes + partial_bytes + params.blocks));
  if (!scratch) return ext_last_status();
  params.crossings = reinterpret_cast<crossing_sequence *>(scratch);
  params.partials = scratch + crossing_bytes;
  params.met_bad_offsets = reinterpret_cast<bool *>(scratch + crossing_bytes + partial_bytes);
  return EXT_OK;
}

}  // namespace

ext_status plan_launch(ext_call *call, const pool_job &job, pool_method method, int64_t *next,
                       int capacity, common_params &params, planned_slot *slots) {
  params = {job.y, job.sequences, job.y_width, job.pad_value};
  const bool is_gradient = method == pool_method::gradient;
  const int64_t left = job.slot_count - *next;  // shared evenly among the launches
  capacity = ext_ceil_div(left, ext_ceil_div(left, capacity));
  for (; *next < job.slot_count && params.slot_count < capacity; ++*next) {
    const pool_slot &given = job.slots[*next];
    // The kernel for first and last also takes the slots that have no columns.
    if (is_gradient ||
        (leaves_partials(&given) && given.width > 0) == (method != pool_method::first_last))
      slots[params.slot_count++] = {given};
  }
  if (params.slot_count == 0) return EXT_OK;

  // An accumulator is one column in the computing type. In a gradient it also holds the row of the
  // max.
  const int size = ext_dtype_size(job.dtype);
  const int accumulator_bytes = ext_max(size, 4) * (is_gradient ? 2 : 1);
  int64_t rounds = count_rounds(params.slot_count, job.sequences * job.y_width * size);
  gpu_traits gpu;
  EXT_TRY(find_gpu_traits(gpu));
  if (method == pool_method::direct) plan_direct(gpu, params, slots, size);
  if (method == pool_method::tiles || is_gradient)
    plan_tiled_slots(gpu, params, slots, size, accumulator_bytes, rounds);
  int64_t blocks = 0, partitions = 0, partials = 0;
  for (int i = 0; i < params.slot_count; i++) {
    planned_slot &slot = slots[i];
    if (method == pool_method::first_last) plan_first_last(slot, job.sequences, size);
    int64_t own_blocks =
        (rounds > 1 ? ext_ceil_div(slot.partitions, rounds) : slot.partitions) * slot.column_tiles;
    slot.first_block = blocks;
    slot.blocks = own_blocks;
    slot.first_partition = partitions;
    slot.first_partial = partials;
    blocks += own_blocks;
    partitions += slot.partitions;
    if (leaves_partials(&slot) && slot.partitions > 1) partials += 2 * slot.width * slot.partitions;
  }
  if (blocks * rounds > INT32_MAX)
    return ext_fail(EXT_INVALID_ARGUMENT, "the result is too large for one launch");
  params.blocks_per_round = blocks;
  params.blocks = blocks * rounds;
  if (partials > 0 || is_gradient)
    EXT_TRY(allocate_scratch(call, params, partials * accumulator_bytes));
  return ext_fault_sink_open(call, describe_pool_fault, &params.sink);
}
