// How a block finds its partition of the path; see pool.h.
#pragma once

#include "blocks.cuh"

// The sequences that hold two positions on the path. The whole block searches, a way for each
// thread. Whatever the offsets, a later position never gives an earlier sequence.
__device__ inline void find_sequences(const pool_slot &s, int64_t sequences,
                                      const int64_t (&positions)[2], int64_t (&found)[2]) {
  constexpr int bits = 7;
  static_assert(1 << bits == block_threads);
  found[0] = found[1] = 0;
  int64_t last = ext_max(sequences - 1, 0);
#pragma unroll 1
  for (int shift = (63 - __clzll(last | 1)) / bits * bits; shift >= 0; shift -= bits) {
    int64_t probes[2], entries[2];
#pragma unroll
    for (int k = 0; k < 2; k++) {
      probes[k] = found[k] + (int64_t{threadIdx.x} << shift);
      entries[k] = offset_at(&s, ext_min(probes[k], last));
    }
#pragma unroll
    for (int k = 0; k < 2; k++) {
      bool is_passed =
          threadIdx.x > 0 && probes[k] <= last && entries[k] <= positions[k] - probes[k];
      found[k] += int64_t{__syncthreads_count(is_passed)} << shift;
    }
  }
}

struct partition_of_path : assignment {
  const launch_header &l;
  int64_t first_sequence, first_row;
  int64_t finished;  // how many sequences end here. One more may start, or pass through
  int rows;          // or -1, if bad offsets misled the search
  int slack;

  // A cut that falls within `slack` rows of a sequence's start is moved back to it, so that short
  // sequences leave no partial results. The whole block must call this.
  __device__ partition_of_path(const launch_header &l, const assignment &own, int slack)
      : assignment(own), l(l), slack(slack) {
    const int64_t start = int64_t{partition} * s.partition, steps = s.rows + l.sequences;
    const int64_t cuts[2] = {start, ext_min(start + s.partition, steps)};
    int64_t found[2], at[2];
    let_next_kernel_start();
    find_sequences(s, l.sequences, cuts, found);
    if (cuts[0] == 0) found[0] = 0;
    if (cuts[1] == steps) found[1] = l.sequences;
#pragma unroll
    for (int k = 0; k < 2; k++) {
      at[k] = cuts[k] - found[k];
      const uint64_t before =
          slack > 0 && cuts[k] < steps ? at[k] - uint64_t(offset_at(&s, found[k])) : 0;
      if (before <= slack) at[k] -= before;
    }
    first_sequence = found[0];
    finished = found[1] - found[0];
    first_row = at[0];
    rows = at[0] >= 0 && at[0] <= at[1] && at[1] <= s.rows ? at[1] - at[0] : -1;
  }

  // Notes the sequence that comes into this partition from an earlier one, if any does.
  __device__ void note_crossing() const {
    if (threadIdx.x != block_threads - 1 || !l.crossings) return;
    crossing n{};
    const int64_t begin = offset_at(&s, first_sequence),
                  end = offset_at(&s, ext_min(first_sequence + 1, l.sequences));
    if (rows >= 0 && begin < first_row && first_row <= end && first_sequence < l.sequences &&
        is_valid_sequence(&s, l.sequences, first_sequence, begin, end)) {
      n = {first_sequence, end - begin, uint32_t((begin + first_sequence + slack) / s.partition),
           uint32_t((end + first_sequence) / s.partition)};
    }
    l.crossings[blockIdx.x] = n;
  }

  // After a block gave up. Some block finds what is wrong, since each sequence ends in one.
  __device__ void report_bad_offsets() const {
    const int64_t last = ext_max(l.sequences - 1, 0);
    for (int64_t i = threadIdx.x; i <= finished; i += block_threads) {
      if (!check_sequence(l.sink, s, l.sequences, ext_min(first_sequence + i, last))) return;
    }
  }
};
