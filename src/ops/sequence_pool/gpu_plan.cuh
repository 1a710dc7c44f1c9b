// The plan by which a pool or its gradient is shared among a GPU's blocks, and the params that
// carry it to a kernel. gpu_plan.cu makes the plan. pool.h explains the merge path, and lanes.cuh
// the groups and lanes of a block.
//
// A block takes one column tile of one partition of one slot. The first pass is one of four
// kernels:
//
//   first_last_gpu.cu   first and last, which copy one row of each sequence
//   pool_gpu.cu         the other pools of dense rows, in tiles
//   direct_gpu.cu       the other pools of looked-up rows, straight into registers
//   pool_grad_gpu.cu    every gradient, in tiles
//
// They are built from these parts:
//
//   partition.cuh          finds a block's partition
//   tile_loop.cuh          goes through it in tiles, which are kept in shared memory
//   tile_copy.cuh          copies a tile in or out; tile_gather.cuh fills one from a table
//   tile_reduce.cuh        reduces the sequences in a tile
//   combine_partials.cuh   the second pass, for sequences that cross partitions
//   forward.cuh            what pool_gpu.cu and direct_gpu.cu share
#pragma once

#include <ext_tensor/cuda.cuh>

#include "arithmetic.cuh"
#include "checks.cuh"

constexpr int sector_bytes = 32, line_bytes = 128;  // the units of a GPU's caches
constexpr int block_threads = 128;
constexpr int blocks_per_multiprocessor = 5;  // with more, a thread would have too few registers
constexpr int slots_per_launch = 214;         // as many as fit in the 32 KB of a kernel's params
constexpr int first_last_rows = 4;            // the rows that a thread copies, for first and last

// For direct_gpu.cu: the blocks that a multiprocessor should hold, and the longest partition.
// Shared memory there has an entry for each of a partition's items.
constexpr int direct_blocks_per_multiprocessor = 8;
constexpr int max_direct_items = 1024;

// The shared memory of a kernel that works in tiles:
//
//   | window of offsets | tiles                     | accumulators |
//   0                   tiles_at                    accumulators_at
//
// The size of the tiles depends on the GPU, so accumulators_at is among the params.
constexpr int window_sequences = 1024;
constexpr int tiles_at = window_sequences * sizeof(int) + line_bytes;

extern __shared__ __align__(line_bytes)
char shared_memory[];

// Addresses in shared memory are kept as byte offsets. With a stored pointer the compiler could not
// tell that it points there, and would use generic loads and stores.
template <class T>
__device__ T *shared_at(int offset) {
  return reinterpret_cast<T *>(shared_memory + offset);
}

// How a tile's rows lie in shared memory; see tile_copy.cuh.
struct tile_layout {
  uint16_t pitch;     // the bytes from one row to the next
  uint16_t rows;      // the most that a tile holds
  uint8_t pack_bits;  // 2^pack_bits packs cover a row
};

// A slot, and how it is cut into blocks.
struct planned_slot : pool_slot {
  int64_t first_partial;         // where its partial results start, among those of the launch
  uint32_t first_block, blocks;  // its blocks within each round; see count_rounds
  uint32_t first_partition, partitions, column_tiles;
  int partition_items;          // the length of a partition. For first and last, it is in sequences
  uint32_t inverse_share_rows;  // about 2^32 / share_rows, to divide by multiplying
  uint16_t tile_columns;
  uint16_t share_rows;  // the rows of a tile that each group takes; see tile_loop.cuh
  uint16_t tile_bytes;  // of each of two buffers for x, or of one for x_grad. y_grad's follows
  tile_layout x_layout, y_layout;
  uint8_t lanes, groups;  // a block has `groups` groups of `lanes` threads
  lane_layout layout;
};

// The sequence that comes into a block's partition from an earlier one. The first pass notes it for
// the second.
struct crossing_sequence {
  int64_t sequence, length;
  // The partitions that have its partial results. They are equal if there is no such sequence.
  uint32_t first_partition, last_partition;
};

// The params that all slots of a launch share.
struct common_params {
  void *y;
  int64_t sequences, y_width;
  double pad_value;
  ext_fault_sink sink;
  void *partials;                // see partial_row
  crossing_sequence *crossings;  // one for each block; null if there is no second pass
  bool *met_bad_offsets;         // one for each partition, in a gradient
  uint32_t blocks, blocks_per_round;
  int slot_count, shared_bytes, accumulators_at;
};

// What one block works on: a slot, a partition and a column tile.
struct block_work {
  const planned_slot &slot;
  uint32_t partition;  // in the last rounds it may be past the slot's last, and the block is idle
  int64_t first_column;
  int columns;
};

// A kernel's params. They hold the slots themselves, so no copy to the GPU need come first.
template <int Capacity>
struct pool_params : common_params {
  planned_slot slots[Capacity];

  // Finds the calling block's work, by a binary search for its slot.
  __device__ block_work find_work() const {
    uint32_t round = slot_count > 1 ? blockIdx.x / blocks_per_round : 0;
    uint32_t block = blockIdx.x - round * blocks_per_round;
    int low = 0;
    for (int high = slot_count; high - low > 1;) {
      int middle = (low + high) / 2;
      (slots[middle].first_block <= block ? low : high) = middle;
    }
    const planned_slot &slot = slots[low];
    block += round * slot.blocks - slot.first_block;
    uint32_t partition = block / slot.column_tiles;
    int64_t first_column = int64_t{block - partition * slot.column_tiles} * slot.tile_columns;
    return {slot, partition, first_column,
            static_cast<int>(ext_min(slot.tile_columns, slot.width - first_column))};
  }
};

static_assert(sizeof(pool_params<slots_per_launch>) < 32764);  // CUDA's limit

template <class T>
__device__ T *y_row(const common_params &params, const planned_slot &slot, int64_t sequence) {
  return static_cast<T *>(params.y) + sequence * params.y_width + slot.column;
}

// Each partition has two rows of partial results. The first is for the sequence that came from an
// earlier partition and ends in this one. The second is for the sequence that `goes_on` past it.
template <class Partial>
__device__ Partial *partial_row(const common_params &params, const planned_slot &slot,
                                int64_t partition, bool goes_on) {
  return static_cast<Partial *>(params.partials) + slot.first_partial +
         (2 * partition + goes_on) * slot.width;
}

// Which kernel a launch is for, in the order of the list at the top.
enum class pool_method { first_last, tiles, direct, gradient };

// Plans one launch, for up to `capacity` of the job's slots from `*next` on, and advances `*next`.
// It skips the slots that are for another kernel.
ext_status plan_launch(ext_call *call, const pool_job &job, pool_method method, int64_t *next,
                       int capacity, common_params &params, planned_slot *slots);

// Calls `enqueue` with the params of each launch that the job needs. It needs several if it has
// more than `Capacity` slots.
template <int Capacity, class Enqueue>
ext_status for_each_launch(ext_call *call, const pool_job &job, pool_method method,
                           Enqueue enqueue) {
  pool_params<Capacity> params;
  for (int64_t next = 0; next < job.slot_count;) {
    EXT_TRY(plan_launch(call, job, method, &next, Capacity, params, params.slots));
    if (params.blocks > 0) EXT_TRY(enqueue(params));
  }
  return EXT_OK;
}
