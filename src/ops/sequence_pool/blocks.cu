// Plans a launch: it cuts each slot into partitions and strips, and sizes its tiles.
#include <algorithm>

#include "blocks.cuh"

namespace {

constexpr int sequence_cost = 32;     // its offset and bookkeeping take as long as so many bytes
constexpr int lookup_cost = 16;       // and so do reading and checking an id
constexpr int min_block_cost = 8192;  // less would not end sooner
constexpr int concat_waves = 3;       // slots differ in speed, so blocks must even it out
constexpr int max_tiles = 128;        // of a partition: bounds the length of a float32 sum

constexpr int checked_ids = 8192;  // by a block that only picks rows

// Strips, in bytes. Wide ones stream best, but those that leave partials need long partitions too.
constexpr int min_strip = 128, max_reduced_strip = 512, max_strip = 1024;

// Tiles are sized in pairs of cache lines, so that each of two equal ones starts on a line.
constexpr int tile_unit = 2 * line_bytes;

// A block's tiles take most of its share of a multiprocessor's shared memory, and leave the rest
// for its totals. At the least they hold a few rows of the widest strip, though fewer blocks then
// fit. At the most they keep a block within the 48 KB that every GPU grants.
int all_tile_bytes(const gpu_traits &gpu) {
  constexpr int fewest_units = 48, most_units = 127;
  const int share =
      gpu.shared_per_multiprocessor / blocks_per_processor - gpu.reserved_shared - tiles_at;
  return std::clamp(share * 4 / 5 / tile_unit, fewest_units, most_units) * tile_unit;
}

// A concat's blocks come in rounds, each with a part of every slot. So the slots pass a row of y at
// about the same time, and its cache lines are whole before they leave for memory.
int64_t rounds_for(int slot_count, int64_t y_bytes) {
  constexpr int round_bytes = 8 << 20;  // of y: stay in the L2 cache until every slot has come by
  constexpr int max_rounds = 1024;  // bounds the idle blocks of slots that are too small for them
  return slot_count > 1 ? ext_min(y_bytes / round_bytes + 1, max_rounds) : 1;
}

// A row keeps its place within a chunk, and has room for the whole chunks that cover it.
tiling tiling_of(int64_t row_bytes, int64_t stride_bytes, bool is_aligned, int buffer_bytes) {
  int64_t room = is_aligned ? row_bytes : row_bytes + PACK_BYTES - 1;
  tiling t{};
  t.pitch = ext_max(ext_min(stride_bytes, room + ((stride_bytes - room) & (PACK_BYTES - 1))), 1);
  t.rows = (buffer_bytes - line_bytes - PACK_BYTES) / t.pitch;
  while (PACK_BYTES << t.chunk_bits < room) t.chunk_bits++;
  return t;
}

// Cuts the columns into even strips of up to `widest` bytes, and lays threads across them.
void plan_strips(planned_slot &s, int size, int64_t widest,
                 int widest_single = strided_lane_columns / 2) {
  bool is_packed = s.width > 0 && is_whole_packs(s.x, s.width * size | s.stride * size) &&
                   is_whole_packs(s.x_grad, 0);
  s.layout = is_packed                 ? lane_layout::packed
             : s.width > widest_single ? lane_layout::strided
                                       : lane_layout::single;
  int each = columns_per_lane(s.layout, size), unit = 64 / size;  // whole pairs of sectors
  int64_t most = ext_min(widest / size, block_threads * each);
  s.strips = s.width > most ? ext_ceil_div(s.width, most) : 1;
  s.strip_columns = s.strips > 1 ? ext_ceil_div(s.width, int64_t{s.strips} * unit) * unit : s.width;
  s.lanes = ext_max(ext_ceil_div(s.strip_columns, each), 1);
  s.groups = block_threads / s.lanes;
}

int64_t cost_of(const pool_slot &s, int64_t sequences, int size) {
  int64_t rows = s.rows * (s.x && s.x_grad ? 2 : 1) + sequences;
  return rows * s.width * size + sequences * sequence_cost + (s.ids ? s.rows * lookup_cost : 0);
}

void plan_tiles(planned_slot &s, const launch_header &l, int size) {
  int64_t strip_bytes = s.strip_columns * size;
  bool is_packed = s.layout == lane_layout::packed;
  bool is_y_aligned = is_packed && is_whole_packs(l.y, s.column * size | l.y_width * size);
  // The tile of y_grad gets 3/8 of the room, or half of that in a slot that also reads x.
  const int room = l.totals_at - tiles_at, y_sixteenths = !s.x ? 6 : s.x_grad ? 3 : 0;
  const int y_bytes = ext_ceil_div(room * y_sixteenths, 16 * tile_unit) * tile_unit;
  s.tile_bytes = (room - y_bytes) / (s.x ? 2 : 1);
  s.x_tiles = tiling_of(strip_bytes, ext_max(s.ids ? s.width : s.stride, 1) * size, is_packed,
                        s.tile_bytes);
  if (s.x_grad)
    s.y_tiles = tiling_of(strip_bytes, ext_max(l.y_width, 1) * size, is_y_aligned, y_bytes);
  s.cut = ext_max(ext_ceil_div(s.x_tiles.rows, s.groups), 2) | 1;  // odd, to meet different banks
  s.inverse_cut = UINT32_MAX / s.cut + 1;
}

// Cuts a slot into about so many blocks.
void plan_walk(planned_slot &s, const launch_header &l, int size, int total_bytes, int64_t blocks) {
  int64_t steps = s.rows + l.sequences, least = min_partition(&s, total_bytes, size);
  int64_t widest = leaves_partials(&s) ? max_reduced_strip : max_strip;
  if (steps < blocks * least) {  // strips are narrowed only for want of blocks
    int64_t strips = blocks / ext_max(steps / least, 1);
    widest = std::clamp<int64_t>(ext_ceil_div(s.width * size, strips * min_strip) * min_strip,
                                 min_strip, widest);
  }
  plan_strips(s, size, widest);
  plan_tiles(s, l, size);

  int64_t most = max_tiles * s.x_tiles.rows;
  int64_t partitions = ext_max(blocks / s.strips, 1);
  if (steps > partitions * most)
    partitions *= ext_ceil_div(steps, partitions * most);  // whole waves
  s.partition = ext_max(ext_ceil_div(steps, partitions), least);
  s.partitions = ext_max(ext_ceil_div(steps, s.partition), 1);
}

// Here a partition is so many sequences.
void plan_picks(planned_slot &s, int64_t sequences, int size) {
  plan_strips(s, size, block_threads * PACK_BYTES);
  s.partition = s.groups * picks_in_flight;
  s.partitions = ext_ceil_div(ext_max(sequences, 1), s.partition);
  if (s.ids) s.partitions = ext_max(s.partitions, s.rows / checked_ids);
}

// A group of direct_gpu.cu takes as many steps as fill the GPU once, within these bounds.
void plan_direct(const gpu_traits &gpu, const launch_header &l, planned_slot *slots, int size) {
  constexpr int fewest_steps = 16, most_steps = 64;
  // On a narrower row, loose lanes would each read a line of their own.
  constexpr int widest_single = 32;
  int64_t thread_steps = 0;
  for (planned_slot *s = slots; s < slots + l.slot_count; s++) {
    plan_strips(*s, size, max_reduced_strip, widest_single);
    thread_steps += (s->rows + l.sequences) * s->strips * s->lanes;
  }
  const int64_t threads = gpu.multiprocessors * ext_min(direct_processor_blocks * block_threads,
                                                        gpu.threads_per_multiprocessor);
  const int64_t each = std::clamp<int64_t>(thread_steps / threads, fewest_steps, most_steps);
  for (planned_slot *s = slots; s < slots + l.slot_count; s++) {
    s->partition = std::clamp<int64_t>(each * s->groups, most_steps, max_direct_steps);
    s->partitions = ext_max(ext_ceil_div(s->rows + l.sequences, s->partition), 1);
  }
}

// How many blocks the GPU runs at once.
int64_t wave_of(const gpu_traits &gpu, int shared_bytes) {
  const int fitting = gpu.shared_per_multiprocessor / (shared_bytes + gpu.reserved_shared);
  return gpu.multiprocessors * std::clamp(fitting, 1, blocks_per_processor);
}

void plan_walks(const gpu_traits &gpu, launch_header &l, planned_slot *slots, int size,
                int total_bytes, int64_t rounds) {
  int64_t cost = 0;
  bool has_totals = false;
  for (int i = 0; i < l.slot_count; i++) {
    cost += cost_of(slots[i], l.sequences, size);
    has_totals |= leaves_partials(&slots[i]);
  }
  int columns = block_threads * ext_max(PACK_BYTES / size, strided_lane_columns) +
                2 * max_reduced_strip / size;
  l.totals_at = tiles_at + all_tile_bytes(gpu);
  l.shared_bytes = l.totals_at + has_totals * columns * total_bytes;

  // One slot fills one wave, and no more: a few blocks over would take as long again.
  int64_t wave = wave_of(gpu, l.shared_bytes);
  if (l.slot_count == 1)
    return plan_walk(slots[0], l, size, total_bytes,
                     std::clamp<int64_t>(cost / min_block_cost, 1, wave));
  int64_t round_cost = rounds * ext_max(cost / (concat_waves * wave), min_block_cost);
  for (int i = 0; i < l.slot_count; i++)
    plan_walk(slots[i], l, size, total_bytes,
              (cost_of(slots[i], l.sequences, size) / round_cost + 1) * rounds);
}

ext_status find_scratch(ext_call *call, launch_header &l, size_t partial_bytes) {
  size_t crossing_bytes = l.blocks * sizeof(crossing);
  auto *scratch = static_cast<char *>(ext_scratch(call, crossing_bytes + partial_bytes + l.blocks));
  if (!scratch) return ext_last_status();
  l.crossings = reinterpret_cast<crossing *>(scratch);
  l.partials = scratch + crossing_bytes;
  l.gave_up = reinterpret_cast<bool *>(scratch + crossing_bytes + partial_bytes);
  return EXT_OK;
}

}  // namespace

ext_status plan_launch(ext_call *call, const pool_job &job, method way, int64_t *next, int capacity,
                       launch_header &l, planned_slot *slots) {
  l = {job.y, job.sequences, job.y_width, job.pad_value};
  const bool is_gradient = way == method::gradient;
  const int64_t left = job.slot_count - *next;  // launches take equally many
  capacity = ext_ceil_div(left, ext_ceil_div(left, capacity));
  for (; *next < job.slot_count && l.slot_count < capacity; ++*next) {
    const pool_slot &given = job.slots[*next];
    if (is_gradient || (leaves_partials(&given) && given.width > 0) == (way != method::picks))
      slots[l.slot_count++] = {given};
  }
  if (l.slot_count == 0) return EXT_OK;

  // Of a result so far for one column. A winner has its row too.
  const int size = ext_dtype_size(job.dtype);
  const int total_bytes = ext_max(size, 4) * (is_gradient ? 2 : 1);
  int64_t rounds = rounds_for(l.slot_count, job.sequences * job.y_width * size);
  gpu_traits gpu;
  EXT_TRY(find_gpu_traits(gpu));
  if (way == method::direct) plan_direct(gpu, l, slots, size);
  if (way == method::tiles || is_gradient) plan_walks(gpu, l, slots, size, total_bytes, rounds);
  int64_t blocks = 0, partitions = 0, partials = 0;
  for (int i = 0; i < l.slot_count; i++) {
    planned_slot &s = slots[i];
    if (way == method::picks) plan_picks(s, job.sequences, size);
    int64_t own_blocks =
        (rounds > 1 ? ext_ceil_div(s.partitions, rounds) : s.partitions) * s.strips;
    s.first_block = blocks;
    s.blocks = own_blocks;
    s.first_partition = partitions;
    s.first_partial = partials;
    blocks += own_blocks;
    partitions += s.partitions;
    if (leaves_partials(&s) && s.partitions > 1) partials += 2 * s.width * s.partitions;
  }
  if (blocks * rounds > INT32_MAX)
    return ext_fail(EXT_INVALID_ARGUMENT, "the result is too large for one launch");
  l.round_blocks = blocks;
  l.blocks = blocks * rounds;
  if (partials > 0 || is_gradient) EXT_TRY(find_scratch(call, l, partials * total_bytes));
  return ext_fault_sink_open(call, describe_bad_slot, &l.sink);
}
