// The pools that read x straight into registers, and need no search before they start.
//
// A first kernel cuts each slot into runs of equally many sequences. It checks their offsets, and
// pools all but the heavy runs, which have far more than their share of the rows. Of those it
// leaves notes. A second kernel cuts the rows into equal stretches, and pools what the notes name
// in each.
#pragma once

#include "device.cuh"

namespace runs {

// With more blocks on a multiprocessor, a thread could have too few rows in flight.
constexpr int block_threads = 256, light_processor_blocks = 4, heavy_processor_blocks = 3;
constexpr int slots_per_launch = 224;  // fits the 32 KB of a kernel's parameters
constexpr int bundle_sequences = 32;   // a run of a bundle has one for each thread of a warp
constexpr uint32_t no_run = UINT32_MAX;

// Of a chunk in the computing type, for elements of this size.
constexpr int total_bytes(int size) { return size == 2 ? 2 * chunk_bytes : chunk_bytes; }

struct slot : pool_slot {
  int64_t first_share;
  uint32_t first_note, runs, strips;
  int heavy_rows;  // a run with more is heavy
  int note_rows;   // from a row that has a note to the next; at most heavy_rows
  int stretch;     // in rows: a multiple of note_rows
  uint16_t run_sequences;
  uint16_t groups, inverse_lanes;  // a group of `lanes` threads lies across a strip
  uint8_t lanes, stretch_notes;
  uint8_t fold_bits;       // a chunk holds 2^fold_bits whole rows
  uint8_t fold_distances;  // a bit for each distance, in elements, at which they then meet
  uint8_t edge_rows;       // at each end of x, whose chunks may reach outside it
};

struct launch_header {
  void *y;
  int64_t sequences, y_width;
  double pad_value;
  bool is_bundled;  // if not, all rows are whole, aligned chunks
  ext_fault_sink sink;
  void *shares;        // a stretch has two rows: for a sequence it continues, and for one it starts
  uint32_t *notes;     // the heavy run that holds a row, or no_run
  uint32_t *arrivals;  // per stretch and strip: the shares that are in, of the sequence it starts
  uint32_t blocks, round_blocks, heavy_blocks;
  int slot_count, bundle_count;
  int list_at, totals_at, tile_pitch, shared_bytes;  // of shared memory, in bytes
};

// Slots travel as kernel parameters, so nothing is copied from the host.
template <int Capacity>
struct launch : launch_header {
  // Each slot's first block in a round, or each bundle's first slot; and then the end.
  uint32_t starts[Capacity + 1];
  uint32_t heavy_starts[Capacity + 1];
  slot slots[Capacity];

  __device__ int slot_of(uint32_t block, const uint32_t *firsts) const {
    int low = 0;
    for (int high = slot_count; Capacity > 1 && high - low > 1;) {
      int middle = (low + high) / 2;
      (firsts[middle] <= block ? low : high) = middle;
    }
    return low;
  }
};

using concat_launch = launch<slots_per_launch>;
static_assert(sizeof(concat_launch) < 32764);

// Every block of a first kernel calls this.
__device__ inline void prepare_heavy_blocks(const launch_header &l) {
  let_next_kernel_start();
#pragma unroll 1
  for (uint64_t i = uint64_t{blockIdx.x} * blockDim.x + threadIdx.x; i < l.heavy_blocks;
       i += uint64_t{l.blocks} * blockDim.x)
    l.arrivals[i] = 0;
}

// A warp leaves the notes for a run's rows, which must be rows of x.
__device__ inline void leave_notes(const launch_header &l, const slot &s, uint32_t run,
                                   int64_t begin, int64_t end) {
  if (s.note_rows == 0) return;
  uint32_t note = end - begin > s.heavy_rows ? run : no_run;
#pragma unroll 1
  for (int64_t i = uint64_t(begin + s.note_rows - 1) / uint32_t(s.note_rows) + threadIdx.x % 32;
       i * s.note_rows < end; i += 32)
    l.notes[s.first_note + i] = note;
}

template <int Capacity>
ext_status enqueue_light(const pool_job &job, const launch<Capacity> &l);
template <int Capacity>
ext_status enqueue_heavy(const pool_job &job, const launch<Capacity> &l);
ext_status enqueue_bundles(const pool_job &job, const concat_launch &l);

// Runs need aligned rows, and bundles narrow ones. The walk takes anything, but searches first.
enum class method { walk, runs, bundles };

// These two pass over the slots that only pick a row.
method method_for(const pool_job &job);
ext_status pool(ext_call *call, const pool_job &job, method way);

}  // namespace runs
