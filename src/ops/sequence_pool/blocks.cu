// Cuts slots into blocks.
#include <algorithm>

#include "blocks.cuh"

namespace {

constexpr int sequence_cost = 32;     // its offset and bookkeeping take as long as so many bytes
constexpr int min_block_cost = 8192;  // less would not end sooner
constexpr int concat_waves = 3;       // slots differ in speed, so blocks must even it out
constexpr int max_tiles = 128;        // of a stretch: bounds the length of a float32 sum

// Strips, in bytes. Wide ones stream best, but those that leave shares need long stretches too.
constexpr int min_strip = 128, max_shared_strip = 512, max_strip = 1024;

constexpr int short_rows = 5;  // of a mean sequence: with more, stores no longer set the pace

// The tile of y or y_grad. A slot that reads x has less room for it.
constexpr int wide_y_bytes = 96 * line_bytes, narrow_y_bytes = 48 * line_bytes;

bool is_whole_chunks(const void *address, int64_t bytes) {
  return (reinterpret_cast<uintptr_t>(address) | bytes) % chunk_bytes == 0;
}

// A row keeps its place within a chunk, and has room for the whole chunks that cover it.
tiling tiling_of(int64_t row_bytes, int64_t stride_bytes, bool is_aligned, int buffer_bytes) {
  int64_t room = is_aligned ? row_bytes : row_bytes + chunk_bytes - 1;
  tiling t{};
  t.pitch = ext_max(ext_min(stride_bytes, room + ((stride_bytes - room) & (chunk_bytes - 1))), 1);
  t.rows = (buffer_bytes - line_bytes - chunk_bytes) / t.pitch;
  while (chunk_bytes << t.chunk_bits < room) t.chunk_bits++;
  return t;
}

// Cuts the columns into even strips of up to `widest` bytes, and lays threads across them.
void plan_strips(slot &s, int size, int64_t widest) {
  bool is_packed = s.width > 0 && is_whole_chunks(s.x, s.width * size | s.stride * size) &&
                   is_whole_chunks(s.x_grad, 0);
  s.kind = is_packed                     ? lane_kind::packed
           : 2 * s.width > loose_columns ? lane_kind::loose
                                         : lane_kind::single;
  int each = lane_columns(s.kind, size), unit = 64 / size;  // whole pairs of sectors
  int64_t most = ext_min(widest / size, block_threads * each);
  s.strips = s.width > most ? ext_ceil_div(s.width, most) : 1;
  s.strip_columns = s.strips > 1 ? ext_ceil_div(s.width, int64_t{s.strips} * unit) * unit : s.width;
  s.lanes = ext_max(ext_ceil_div(s.strip_columns, each), 1);
  s.groups = block_threads / s.lanes;
}

int64_t cost_of(const pool_slot &s, int64_t sequences, int size) {
  int64_t rows = s.rows * (s.x && s.x_grad ? 2 : 1) + sequences;
  return rows * s.width * size + sequences * sequence_cost;
}

void plan_tiles(slot &s, const launch_header &l, int size) {
  int64_t strip_bytes = s.strip_columns * size;
  bool is_packed = s.kind == lane_kind::packed;
  bool is_y_aligned = is_packed && is_whole_chunks(l.y, s.column * size | l.y_width * size);
  // In a concat, narrow results would go to memory a few bytes at a time. A tile of y gathers them,
  // which pays if they are a large part of the work.
  bool is_scattered = l.y_width > s.width && !is_y_aligned && s.kind != lane_kind::single &&
                      size <= 4 && s.rows < short_rows * l.sequences;
  int y_bytes = !s.x ? wide_y_bytes : s.x_grad || is_scattered ? narrow_y_bytes : 0;
  s.tile_bytes = (all_tile_bytes - y_bytes) / (s.x ? 2 : 1);
  s.x_tiles = tiling_of(strip_bytes, ext_max(s.stride, 1) * size, is_packed, s.tile_bytes);
  if (s.x_grad)
    s.y_tiles = tiling_of(strip_bytes, ext_max(l.y_width, 1) * size, is_y_aligned, y_bytes);
  if (!s.x_grad && is_scattered) s.y_tiles = tiling_of(strip_bytes, strip_bytes, true, y_bytes);
  s.cut = ext_max(ext_ceil_div(s.x_tiles.rows, s.groups), 2) | 1;  // odd, to meet different banks
  s.inverse_cut = UINT32_MAX / s.cut + 1;
}

// Cuts a slot into about so many blocks.
void plan_walk(slot &s, const launch_header &l, int size, const walker &kernel, int64_t blocks) {
  bool shares = leaves_shares(&s);
  int64_t steps = s.rows + l.sequences, least = min_stretch(shares ? kernel.share_bytes : 0, size);
  int64_t widest = shares ? max_shared_strip : max_strip;
  if (steps < blocks * least) {  // strips are narrowed only for want of blocks
    int64_t strips = blocks / ext_max(steps / least, 1);
    widest = std::clamp<int64_t>(ext_ceil_div(s.width * size, strips * min_strip) * min_strip,
                                 min_strip, widest);
  }
  plan_strips(s, size, widest);
  plan_tiles(s, l, size);

  int64_t most = ext_min(max_tiles * s.x_tiles.rows, shares ? kernel.max_stretch : INT32_MAX);
  int64_t stretches = ext_max(blocks / s.strips, 1);
  if (steps > stretches * most) stretches *= ext_ceil_div(steps, stretches * most);  // whole waves
  s.stretch = ext_max(ext_ceil_div(steps, stretches), least);
  s.stretches = ext_max(ext_ceil_div(steps, s.stretch), 1);
}

// Here a stretch is so many sequences.
void plan_picks(slot &s, int64_t sequences, int size) {
  plan_strips(s, size, block_threads * chunk_bytes);
  s.stretch = s.groups * picks_in_flight;
  s.stretches = ext_ceil_div(ext_max(sequences, 1), s.stretch);
}

// How many blocks the GPU runs at once.
int64_t wave_of(const gpu_traits &gpu, int shared_bytes) {
  constexpr int reserved_bytes = 1024;  // by the driver, for each block
  const int fitting = gpu.processor_shared / (shared_bytes + reserved_bytes);
  return gpu.processors * std::clamp(fitting, 1, blocks_per_processor);
}

void plan_walks(const gpu_traits &gpu, launch_header &l, slot *slots, int size,
                const walker &kernel, int64_t rounds) {
  int64_t cost = 0;
  bool has_totals = false;
  for (int i = 0; i < l.slot_count; i++) {
    cost += cost_of(slots[i], l.sequences, size);
    has_totals |= leaves_shares(&slots[i]);
  }
  int columns =
      block_threads * ext_max(chunk_bytes / size, loose_columns) + 2 * max_shared_strip / size;
  l.shared_bytes = totals_at + has_totals * columns * kernel.total_bytes;

  // One slot fills one wave, and no more: a few blocks over would take as long again.
  int64_t wave = wave_of(gpu, l.shared_bytes);
  if (l.slot_count == 1)
    return plan_walk(slots[0], l, size, kernel,
                     std::clamp<int64_t>(cost / min_block_cost, 1, wave));
  int64_t round_cost = rounds * ext_max(cost / (concat_waves * wave), min_block_cost);
  for (int i = 0; i < l.slot_count; i++)
    plan_walk(slots[i], l, size, kernel,
              (cost_of(slots[i], l.sequences, size) / round_cost + 1) * rounds);
}

ext_status find_scratch(ext_call *call, launch_header &l, size_t share_bytes) {
  size_t note_bytes = l.blocks * sizeof(note);
  auto *scratch = static_cast<char *>(ext_scratch(call, note_bytes + share_bytes + l.blocks));
  if (!scratch) return ext_last_status();
  l.notes = reinterpret_cast<note *>(scratch);
  l.shares = scratch + note_bytes;
  l.gave_up = reinterpret_cast<bool *>(scratch + note_bytes + share_bytes);
  return EXT_OK;
}

}  // namespace

ext_status plan_launch(ext_call *call, const pool_job &job, const walker *kernel, int64_t *next,
                       int capacity, launch_header &l, slot *slots) {
  l = {job.y, job.sequences, job.y_width, job.pad_value};
  bool is_gradient = job.slots[0].x_grad;
  for (; *next < job.slot_count && l.slot_count < capacity; ++*next) {
    const pool_slot &given = job.slots[*next];
    if (is_gradient || leaves_shares(&given) == (kernel != nullptr))
      slots[l.slot_count++] = {given};
  }
  if (l.slot_count == 0) return EXT_OK;

  int size = ext_dtype_size(job.dtype);
  int64_t rounds = rounds_for(l.slot_count, job.sequences * job.y_width * size);
  gpu_traits gpu;
  EXT_TRY(find_gpu_traits(gpu));
  if (kernel) plan_walks(gpu, l, slots, size, *kernel, rounds);
  int64_t blocks = 0, stretches = 0, shares = 0;
  for (int i = 0; i < l.slot_count; i++) {
    slot &s = slots[i];
    if (!kernel) plan_picks(s, job.sequences, size);
    int64_t own_blocks = (rounds > 1 ? ext_ceil_div(s.stretches, rounds) : s.stretches) * s.strips;
    s.first_block = blocks;
    s.blocks = own_blocks;
    s.first_stretch = stretches;
    s.first_share = shares;
    blocks += own_blocks;
    stretches += s.stretches;
    if (leaves_shares(&s) && s.stretches > 1) shares += 2 * s.width * s.stretches;
  }
  if (blocks * rounds > INT32_MAX) return too_large();
  l.round_blocks = blocks;
  l.blocks = blocks * rounds;
  if (shares > 0 || is_gradient) EXT_TRY(find_scratch(call, l, shares * kernel->share_bytes));
  return ext_fault_sink_open(call, describe_bad_offsets, &l.sink);
}
