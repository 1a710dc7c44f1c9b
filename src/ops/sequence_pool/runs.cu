// Chooses and plans the kernels of runs.cuh.
#include <algorithm>

#include "runs.cuh"

namespace runs {
namespace {

constexpr int min_lanes = 16, max_lanes = 64;  // across a strip of a wide row
constexpr int min_block_bytes = 4 << 10, max_block_bytes = 64 << 10;  // of x, for an even run
constexpr int min_heavy_bytes = 128 << 10, min_stretch_bytes = 16 << 10;
constexpr int max_group_sequences = 8;  // of a run
constexpr int max_thread_rows = 2048;   // of a stretch: bounds the length of a float32 sum
constexpr int max_stretch_notes = 31;   // a warp reads them at once, with one of the next stretch
constexpr int64_t max_rows = 1 << 30;   // of a slot, so that a run's bounds fit 32 bits

// A single slot suits runs if its rows are this wide, or its sequences this short on average.
constexpr int wide_row_bytes = 512, short_sequence_rows = 4;

// A slot suits a bundle up to this width and this average length.
constexpr int bundled_row_bytes = 256, bundled_sequence_rows = 32;
constexpr int max_bundle_slots = 16, max_bundle_bytes = 1024, max_bundled_run_rows = 2048;

// Cuts a row into even strips. They are narrow where a sequence would be too much for a block.
void plan_strips(slot &s, int64_t sequences, int size, int64_t block_bytes) {
  int64_t chunks = ext_max(ext_ceil_div(s.width * size, chunk_bytes), 1);
  int64_t mean = s.rows / sequences + 1, most = max_lanes;
  while (most > min_lanes && most * chunk_bytes * mean > block_bytes) most /= 2;
  int64_t strips = ext_ceil_div(chunks, most);
  s.lanes = strips > 1 ? ext_ceil_div(chunks, 2 * strips) * 2 : chunks;  // whole sectors
  s.strips = ext_ceil_div(chunks, s.lanes);
  s.groups = block_threads / s.lanes;
  s.inverse_lanes = ext_ceil_div(1 << 15, s.lanes);
  int64_t row_bytes = ext_max(s.stride, 1) * size;
  for (; row_bytes << (s.fold_bits + 1) <= chunk_bytes; s.fold_bits++)
    s.fold_distances |= 1 << (s.stride << s.fold_bits);
  s.edge_rows = ext_ceil_div(chunk_bytes, row_bytes) + (1 << s.fold_bits);
}

int64_t strip_bytes_of(const slot &s, int size) { return ext_max(s.width * size / s.strips, 1); }

void plan_runs(slot &s, int64_t sequences, int size, int64_t block_bytes, int64_t heavy_bytes) {
  int64_t strip_bytes = strip_bytes_of(s, size);
  int64_t each = (s.rows + sequences) * strip_bytes / sequences + sizeof(int64_t);
  int64_t count = std::clamp<int64_t>(block_bytes / each, 1, max_group_sequences * s.groups);
  s.run_sequences = count > s.groups ? count / s.groups * s.groups : count;
  s.heavy_rows = ext_min(heavy_bytes / strip_bytes, max_thread_rows * s.groups);
}

// Gives the count of stretches.
int64_t plan_stretches(slot &s, int size, int64_t stretch_bytes) {
  if (s.rows <= s.heavy_rows || s.width == 0) return 0;
  int64_t share_bytes = int64_t{s.strips} * s.lanes * total_bytes(size);
  int64_t wanted =
      std::min<int64_t>({ext_ceil_div(stretch_bytes, strip_bytes_of(s, size)),
                         max_thread_rows * s.groups, int64_t{max_stretch_notes} * s.heavy_rows});
  wanted = ext_max(wanted, min_stretch(share_bytes, s.width * size));
  s.stretch_notes = ext_min(ext_ceil_div(wanted, s.heavy_rows), max_stretch_notes);
  s.note_rows = ext_ceil_div(wanted, s.stretch_notes);
  s.heavy_rows = ext_max(s.heavy_rows, s.note_rows);
  s.stretch = s.note_rows * s.stretch_notes;
  return ext_ceil_div(s.rows, s.stretch);
}

// Gives the count of blocks.
template <int Capacity>
int64_t plan_rounds(launch<Capacity> &l, int size) {
  int64_t rounds = rounds_for(l.slot_count, l.sequences * l.y_width * size), blocks = 0;
  for (int i = 0; i < l.slot_count; i++) {
    l.starts[i] = blocks;
    blocks += ext_ceil_div(l.slots[i].runs, rounds) * l.slots[i].strips;
  }
  l.round_blocks = l.starts[l.slot_count] = blocks;
  return blocks * rounds;
}

// Gives the count of blocks.
template <int Capacity>
int64_t plan_bundles(launch<Capacity> &l, int size) {
  int64_t widest = 0;
  for (int i = 0, first = 0; i < l.slot_count; i++) {
    const slot &s = l.slots[i];
    bool joins = i > 0 && i - first < max_bundle_slots &&
                 s.column == l.slots[i - 1].column + l.slots[i - 1].width &&
                 (s.column + s.width - l.slots[first].column) * size <= max_bundle_bytes;
    if (!joins) l.starts[l.bundle_count++] = first = i;
    widest = ext_max(widest, s.column + s.width - l.slots[first].column);
  }
  l.starts[l.bundle_count] = l.slot_count;
  int word = ext_max(size, 4);
  l.tile_pitch = (ext_ceil_div(widest * size, word) | 1) * word;  // odd, to meet different banks
  return int64_t{l.slots[0].runs} * l.bundle_count;
}

// Shared memory has a count and the bounds, a list of sequences, and the threads' totals.
void plan_shared_memory(launch_header &l, int sequences, int size) {
  l.list_at = (sequences + 2) * sizeof(int);
  l.totals_at = ext_ceil_div(l.list_at + sequences * sizeof(uint16_t), chunk_bytes) * chunk_bytes;
  l.shared_bytes = l.totals_at + block_threads * total_bytes(size);
}

// Plans the launch's slots, which hold so many bytes, and takes its scratch memory.
template <int Capacity>
ext_status plan(ext_call *call, launch<Capacity> &l, int size, int64_t bytes) {
  gpu_traits gpu;
  EXT_TRY(find_gpu_traits(gpu));
  int64_t wave = gpu.processors * light_processor_blocks;
  int64_t block_bytes = std::clamp<int64_t>(bytes / wave, min_block_bytes, max_block_bytes);
  int64_t heavy_bytes = ext_max(bytes / wave, min_heavy_bytes);
  // Just short of a wave of stretches, as each slot's count is rounded up.
  int64_t stretch_bytes =
      ext_max(bytes / (gpu.processors * heavy_processor_blocks * 35 / 36 + 1), min_stretch_bytes);
  int64_t heavy_blocks = 0, shares = 0, notes = 0, longest_run = 0;
  for (int i = 0; i < l.slot_count; i++) {
    slot &s = l.slots[i];
    plan_strips(s, l.sequences, size, block_bytes);
    if (l.is_bundled) {
      s.run_sequences = bundle_sequences;
      s.heavy_rows = max_bundled_run_rows;
    } else {
      plan_runs(s, l.sequences, size, block_bytes, heavy_bytes);
    }
    int64_t runs = ext_ceil_div(l.sequences, s.run_sequences);
    if (runs > INT32_MAX) return too_large();
    s.runs = runs;
    longest_run = ext_max(longest_run, s.run_sequences);
    int64_t stretches = plan_stretches(s, size, stretch_bytes);
    l.heavy_starts[i] = heavy_blocks;
    s.first_share = shares;
    s.first_note = notes;
    heavy_blocks += stretches * s.strips;
    notes += stretches * s.stretch_notes;
    if (stretches > 1) shares += 2 * (stretches - 1) * s.strips * s.lanes;
  }
  plan_shared_memory(l, longest_run, size);
  int64_t blocks = l.is_bundled ? plan_bundles(l, size) : plan_rounds(l, size);
  if (std::max({blocks, heavy_blocks, notes}) > INT32_MAX) return too_large();
  l.blocks = blocks;
  l.heavy_blocks = heavy_blocks;
  if (heavy_blocks == 0) return EXT_OK;

  size_t share_bytes = shares * total_bytes(size);
  l.shares = ext_scratch(call, share_bytes + (notes + heavy_blocks) * sizeof(uint32_t));
  if (!l.shares) return ext_last_status();
  l.notes = reinterpret_cast<uint32_t *>(static_cast<char *>(l.shares) + share_bytes);
  l.arrivals = l.notes + notes;
  return EXT_OK;
}

// Pools the next slots of the job, from `next` on, and moves that past them.
template <int Capacity>
ext_status pool_some(ext_call *call, const pool_job &job, bool is_bundled, int64_t &next) {
  launch<Capacity> l{{job.y, job.sequences, job.y_width, job.pad_value, is_bundled}};
  int size = ext_dtype_size(job.dtype);
  int64_t bytes = 0;
  for (; next < job.slot_count && l.slot_count < Capacity; next++) {
    const pool_slot &s = job.slots[next];
    if (!leaves_shares(&s)) continue;
    l.slots[l.slot_count++] = {s};
    bytes += s.rows * s.width * size;
  }
  if (l.slot_count == 0) return EXT_OK;
  EXT_TRY(plan(call, l, size, bytes));
  EXT_TRY(ext_fault_sink_open(call, describe_bad_offsets, &l.sink));
  if constexpr (Capacity > 1) {
    if (is_bundled) EXT_TRY(enqueue_bundles(job, l));
  }
  if (!is_bundled) EXT_TRY(enqueue_light(job, l));
  return l.heavy_blocks > 0 ? enqueue_heavy(job, l) : EXT_OK;
}

}  // namespace

method method_for(const pool_job &job) {
  const int size = ext_dtype_size(job.dtype);
  const bool is_concat = job.slot_count > 1;
  bool suits_runs = true, suits_bundles = is_concat;
  for (const pool_slot *s = job.slots; s < job.slots + job.slot_count; s++) {
    if (!leaves_shares(s)) continue;
    if (job.sequences == 0 || s->rows > max_rows) return method::walk;
    const int64_t row_bytes = s->width * size, mean = s->rows / job.sequences;
    suits_runs &=
        (reinterpret_cast<uintptr_t>(s->x) | row_bytes | s->stride * size) % chunk_bytes == 0 &&
        (is_concat || row_bytes >= wide_row_bytes || mean < short_sequence_rows);
    suits_bundles &= row_bytes <= bundled_row_bytes && mean <= bundled_sequence_rows;
  }
  return suits_runs ? method::runs : suits_bundles ? method::bundles : method::walk;
}

ext_status pool(ext_call *call, const pool_job &job, method way) {
  const auto pool_next = job.slot_count == 1 ? pool_some<1> : pool_some<slots_per_launch>;
  for (int64_t next = 0; next < job.slot_count;)
    EXT_TRY(pool_next(call, job, way == method::bundles, next));
  return EXT_OK;
}

}  // namespace runs
