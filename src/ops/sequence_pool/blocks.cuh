// How the pools and their gradients share their work among a GPU's blocks; see pool.h for the path.
#pragma once

#include <ext_tensor/cuda.cuh>

#include "arithmetic.cuh"
#include "checks.cuh"

constexpr int sector_bytes = 32, line_bytes = 128;  // of the caches
constexpr int block_threads = 128;
constexpr int blocks_per_processor = 5;  // with more, a thread would have too few registers
constexpr int slots_per_launch = 214;    // fits the 32 KB of a kernel's parameters
constexpr int picks_in_flight = 4;       // rows for each thread of a first or last

// For direct_gpu.cu, whose shared memory holds something of each step of a partition.
constexpr int direct_processor_blocks = 8;
constexpr int max_direct_steps = 1024;

// In a walk, shared memory has a window of offsets, the tiles, and the threads' totals. The tiles'
// size follows the GPU's, so a launch says where the totals are.
constexpr int window_sequences = 1024;
constexpr int tiles_at = window_sequences * sizeof(int) + line_bytes;

extern __shared__ __align__(line_bytes)
char shared_memory[];

// Places in shared memory are kept as offsets: through a stored pointer, accesses would be generic.
template <class T>
__device__ T *shared_at(int offset) {
  return reinterpret_cast<T *>(shared_memory + offset);
}

// How rows of some width and stride lie in shared memory. See tile.cuh.
struct tiling {
  uint16_t pitch;      // in bytes
  uint16_t rows;       // that fit
  uint8_t chunk_bits;  // 2^chunk_bits chunks cover a row
};

// A slot, and how it is cut.
struct planned_slot : pool_slot {
  int64_t first_partial;
  uint32_t first_block, blocks;  // in each round
  uint32_t first_partition, partitions, strips;
  int partition;  // in steps of the path
  uint32_t inverse_cut;
  uint16_t strip_columns, cut;  // a group of threads takes `cut` rows of a long sequence
  uint16_t tile_bytes;          // two tiles of x, or one of x_grad, come before that of y_grad
  tiling x_tiles, y_tiles;
  uint8_t lanes, groups;
  lane_layout layout;
};

// What a block tells the second kernel of the sequence that comes into its partition.
struct crossing {
  int64_t sequence, length;
  uint32_t first, last;  // the partitions with its partials; equal if there is no such sequence
};

struct launch_header {
  void *y;
  int64_t sequences, y_width;
  double pad_value;
  ext_fault_sink sink;
  void
      *partials;  // each partition has two rows: for the sequence that ends there, and that goes on
  crossing *crossings;  // per block
  bool *gave_up;        // per partition
  uint32_t blocks, round_blocks;
  int slot_count, shared_bytes, totals_at;
};

// A block's partition and strip.
struct assignment {
  const planned_slot &s;
  uint32_t partition;  // which may be past the last, in the last rounds
  int64_t first_column;
  int columns;
};

// Slots travel as kernel parameters, so nothing is copied from the host.
template <int Capacity>
struct pool_launch : launch_header {
  planned_slot slots[Capacity];

  __device__ assignment own_assignment() const {
    uint32_t round = slot_count > 1 ? blockIdx.x / round_blocks : 0;
    uint32_t block = blockIdx.x - round * round_blocks;
    int low = 0;
    for (int high = slot_count; high - low > 1;) {
      int middle = (low + high) / 2;
      (slots[middle].first_block <= block ? low : high) = middle;
    }
    const planned_slot &s = slots[low];
    block += round * s.blocks - s.first_block;
    uint32_t partition = block / s.strips;
    int64_t first_column = int64_t{block - partition * s.strips} * s.strip_columns;
    return {s, partition, first_column,
            static_cast<int>(ext_min(s.strip_columns, s.width - first_column))};
  }
};

static_assert(sizeof(pool_launch<slots_per_launch>) < 32764);

template <class T>
__device__ T *y_row(const launch_header &l, const planned_slot &s, int64_t sequence) {
  return static_cast<T *>(l.y) + sequence * l.y_width + s.column;
}

template <class Partial>
__device__ Partial *partial_row(const launch_header &l, const planned_slot &s, int64_t partition,
                                bool goes_on) {
  return static_cast<Partial *>(l.partials) + s.first_partial + (2 * partition + goes_on) * s.width;
}

// Which kernel a launch is for. The first takes the pools that only pick a row, and each of the
// next two all the others.
enum class method { picks, tiles, direct, gradient };

// Plans a launch of the job's slots from `*next` on, and moves that past them.
ext_status plan_launch(ext_call *call, const pool_job &job, method way, int64_t *next, int capacity,
                       launch_header &l, planned_slot *slots);

// Calls `enqueue` with each launch that the job needs.
template <int Capacity, class Enqueue>
ext_status for_each_launch(ext_call *call, const pool_job &job, method way, Enqueue enqueue) {
  pool_launch<Capacity> l;
  for (int64_t next = 0; next < job.slot_count;) {
    EXT_TRY(plan_launch(call, job, way, &next, Capacity, l, l.slots));
    if (l.blocks > 0) EXT_TRY(enqueue(l));
  }
  return EXT_OK;
}
