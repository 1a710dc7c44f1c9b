// How the pools and their gradients share their work among a GPU's blocks; see pool.h for the path.
#pragma once

#include <ext_tensor/cuda.cuh>

#include "device.cuh"

constexpr int block_threads = 128;
constexpr int blocks_per_processor = 5;  // with more, a thread would have too few registers
constexpr int slots_per_launch = 240;    // fits the 32 KB of a kernel's parameters
constexpr int loose_columns = 4;         // of a thread, which share its work for each sequence
constexpr int picks_in_flight = 4;       // rows for each thread of a first or last

// Shared memory has a window of offsets, the tiles, and the threads' totals. The tiles take what
// leaves room for all blocks, and keeps each within the 48 KB that any GPU grants.
constexpr int window_sequences = 1024;
constexpr int tiles_at = window_sequences * sizeof(int) + line_bytes;
constexpr int all_tile_bytes = 254 * line_bytes;
constexpr int totals_at = tiles_at + all_tile_bytes;

// How threads lie across a strip. See lanes.cuh.
enum class lane_kind : uint8_t { packed, loose, single };

__host__ __device__ constexpr int lane_columns(lane_kind kind, int element_bytes) {
  return kind == lane_kind::packed  ? chunk_bytes / element_bytes
         : kind == lane_kind::loose ? loose_columns
                                    : 1;
}

// How rows of some width and stride lie in shared memory. See tile.cuh.
struct tiling {
  uint16_t pitch;      // in bytes
  uint16_t rows;       // that fit
  uint8_t chunk_bits;  // 2^chunk_bits chunks cover a row
};

struct slot : pool_slot {
  int64_t first_share;
  uint32_t first_block, blocks;  // in each round
  uint32_t first_stretch, stretches, strips;
  int stretch;  // in steps of the path
  uint32_t inverse_cut;
  uint16_t strip_columns, cut;  // a group of threads takes `cut` rows of a long sequence
  uint16_t tile_bytes;          // two tiles of x, or one of x_grad, come before that of y_grad
  tiling x_tiles, y_tiles;
  uint8_t lanes, groups;
  lane_kind kind;
};

// What a block tells the second kernel of the sequence that comes into its stretch.
struct note {
  int64_t sequence, length;
  uint32_t first, last;  // the stretches with its shares; equal if there is no such sequence
};

struct launch_header {
  void *y;
  int64_t sequences, y_width;
  double pad_value;
  ext_fault_sink sink;
  void *shares;   // each stretch has two rows: for the sequence that ends there, and that goes on
  note *notes;    // per block
  bool *gave_up;  // per stretch
  uint32_t blocks, round_blocks;
  int slot_count, shared_bytes;
};

// A block's part of its slot.
struct place {
  const slot &s;
  uint32_t stretch;  // which may be past the last, in the last rounds
  int64_t first_column;
  int columns;
};

// Slots travel as kernel parameters, so nothing is copied from the host.
template <int Capacity>
struct launch : launch_header {
  slot slots[Capacity];

  __device__ place own_place() const {
    uint32_t round = slot_count > 1 ? blockIdx.x / round_blocks : 0;
    uint32_t block = blockIdx.x - round * round_blocks;
    int low = 0;
    for (int high = slot_count; high - low > 1;) {
      int middle = (low + high) / 2;
      (slots[middle].first_block <= block ? low : high) = middle;
    }
    const slot &s = slots[low];
    block += round * s.blocks - s.first_block;
    uint32_t stretch = block / s.strips;
    int64_t first_column = int64_t{block - stretch * s.strips} * s.strip_columns;
    return {s, stretch, first_column,
            static_cast<int>(ext_min(s.strip_columns, s.width - first_column))};
  }
};

static_assert(sizeof(launch<slots_per_launch>) < 32764);

template <class T>
__device__ T *y_row(const launch_header &l, const slot &s, int64_t sequence) {
  return static_cast<T *>(l.y) + sequence * l.y_width + s.column;
}

template <class Share>
__device__ Share *share_row(const launch_header &l, const slot &s, int64_t stretch, bool goes_on) {
  return static_cast<Share *>(l.shares) + s.first_share + (2 * stretch + goes_on) * s.width;
}

// Gives whether a sequence's offsets are valid, and reports them if not.
__device__ inline bool check_sequence(const launch_header &l, const slot &s, int64_t sequence) {
  int64_t begin = offset_at(&s, sequence), end = offset_at(&s, ext_min(sequence + 1, l.sequences));
  if (is_valid_sequence(&s, l.sequences, sequence, begin, end)) return true;
  ext::report(l.sink, bad_offsets(&s, l.sequences, sequence, begin, end));
  return false;
}

// What the planner must know of a kernel that walks the path.
struct walker {
  int total_bytes, share_bytes;  // for each column, in a thread and in a share
  int max_stretch;               // of a slot that leaves shares
};

// Plans a launch of the next slots of the job, from `*next` on, and moves that past them. Without
// a walker, it takes the pools that only pick a row; with one, all others.
ext_status plan_launch(ext_call *call, const pool_job &job, const walker *kernel, int64_t *next,
                       int capacity, launch_header &l, slot *slots);

// Calls `enqueue` with each launch that the job needs.
template <class Enqueue>
ext_status for_each_launch(ext_call *call, const pool_job &job, const walker *kernel,
                           Enqueue enqueue) {
  auto in_launches = [&](auto capacity) {
    launch<capacity()> l;
    for (int64_t next = 0; next < job.slot_count;) {
      EXT_TRY(plan_launch(call, job, kernel, &next, capacity(), l, l.slots));
      if (l.blocks > 0) EXT_TRY(enqueue(l, static_cast<cudaStream_t>(job.stream)));
    }
    return EXT_OK;
  };
  return job.slot_count == 1 ? in_launches(std::integral_constant<int, 1>{})
                             : in_launches(std::integral_constant<int, slots_per_launch>{});
}
