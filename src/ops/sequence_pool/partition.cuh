// Finds the rows and sequences of a block's partition of the merge path; see pool.h.
//
// Nothing has checked the offsets at this point, so all of this must stay in bounds whatever they
// hold.
#pragma once

#include "gpu_plan.cuh"

// The merge-path search: finds the sequence that holds each of two items. The whole block searches
// together, with one probe for each thread, so each iteration settles 7 bits of the answer. Even
// with bad offsets, a later item never gives an earlier sequence.
__device__ inline void find_sequences(const pool_slot &slot, int64_t sequences,
                                      const int64_t (&items)[2], int64_t (&found)[2]) {
  constexpr int bits = 7;
  static_assert(1 << bits == block_threads);
  found[0] = found[1] = 0;
  int64_t last = ext_max(sequences - 1, 0);
#pragma unroll 1
  for (int shift = (63 - __clzll(last | 1)) / bits * bits; shift >= 0; shift -= bits) {
    int64_t probes[2], offsets[2];
#pragma unroll
    for (int k = 0; k < 2; k++) {
      probes[k] = found[k] + (int64_t{threadIdx.x} << shift);
      offsets[k] = offset_at(&slot, ext_min(probes[k], last));
    }
#pragma unroll
    for (int k = 0; k < 2; k++) {
      bool is_passed = threadIdx.x > 0 && probes[k] <= last && offsets[k] <= items[k] - probes[k];
      found[k] += int64_t{__syncthreads_count(is_passed)} << shift;
    }
  }
}

// A block's work, with the rows and sequences that its partition covers.
struct block_partition : block_work {
  const common_params &params;
  int64_t first_sequence, first_row;
  int64_t ending_sequences;  // how many end here. One more may start here, or pass through
  int rows;                  // how many rows it has, or -1 if bad offsets misled the search
  int slack;

  // Every thread of the block must call this. A boundary between partitions that falls within
  // `slack` rows after a sequence's start is moved back to that start, so that short sequences
  // leave no partial results.
  __device__ block_partition(const common_params &params, const block_work &work, int slack)
      : block_work(work), params(params), slack(slack) {
    const int64_t start = int64_t{partition} * slot.partition_items,
                  items = slot.rows + params.sequences;
    const int64_t boundaries[2] = {start, ext_min(start + slot.partition_items, items)};
    int64_t found[2], boundary_rows[2];
    let_next_kernel_start();
    find_sequences(slot, params.sequences, boundaries, found);
    if (boundaries[0] == 0) found[0] = 0;
    if (boundaries[1] == items) found[1] = params.sequences;
#pragma unroll
    for (int k = 0; k < 2; k++) {
      boundary_rows[k] = boundaries[k] - found[k];
      const uint64_t before = slack > 0 && boundaries[k] < items
                                  ? boundary_rows[k] - uint64_t(offset_at(&slot, found[k]))
                                  : 0;
      if (before <= slack) boundary_rows[k] -= before;
    }
    first_sequence = found[0];
    ending_sequences = found[1] - found[0];
    first_row = boundary_rows[0];
    rows = boundary_rows[0] >= 0 && boundary_rows[0] <= boundary_rows[1] &&
                   boundary_rows[1] <= slot.rows
               ? boundary_rows[1] - boundary_rows[0]
               : -1;
  }

  // Tells the second pass which sequence comes into this partition from an earlier one, if any
  // does.
  __device__ void note_crossing() const {
    if (threadIdx.x != block_threads - 1 || !params.crossings) return;
    crossing_sequence crossing{};
    const int64_t begin = offset_at(&slot, first_sequence),
                  end = offset_at(&slot, ext_min(first_sequence + 1, params.sequences));
    if (rows >= 0 && begin < first_row && first_row <= end && first_sequence < params.sequences &&
        is_valid_sequence(&slot, params.sequences, first_sequence, begin, end)) {
      crossing = {first_sequence, end - begin,
                  uint32_t((begin + first_sequence + slack) / slot.partition_items),
                  uint32_t((end + first_sequence) / slot.partition_items)};
    }
    params.crossings[blockIdx.x] = crossing;
  }

  // Looks for bad offsets among the block's sequences, and reports one. Every sequence ends in some
  // block's partition, so some block finds what is wrong.
  __device__ void report_bad_offsets() const {
    const int64_t last = ext_max(params.sequences - 1, 0);
    for (int64_t i = threadIdx.x; i <= ending_sequences; i += block_threads) {
      if (!check_sequence(params.sink, slot, params.sequences, ext_min(first_sequence + i, last)))
        return;
    }
  }
};
