// The second pass on a GPU: combines the partial results of each sequence that crosses partitions.
#pragma once

#include "gpu_plan.cuh"

// The second kernel has the same grid as the first. The blocks of the partitions that a sequence
// comes into share its columns between them, so that even a huge sequence is combined quickly. The
// Combiner has:
//
//   partial, accumulator                the types of one column, as stored and as combined
//   neutral()                           an empty accumulator
//   from_partial(partial, partition)    converts a partial result
//   add(sum, other)                     `other` may come from an earlier or a later partition
//   finish(crossing, column, sum)       stores the result
template <class Combiner>
__device__ void combine_partials(const common_params &params, const block_work &work,
                                 const crossing_sequence &crossing, const Combiner &combiner) {
  using partial = typename Combiner::partial;
  constexpr int in_flight = 4;
  __shared__ typename Combiner::accumulator accumulators[block_threads];
  if (crossing.first_partition == crossing.last_partition) return;
  auto [slot, partition, first_column, columns] = work;
  uint32_t block_rank = partition - crossing.first_partition - 1;
  int sharing_blocks = min(crossing.last_partition - crossing.first_partition, columns);
  if (block_rank >= sharing_blocks) return;
  // Lanes lie across the columns. If there are few columns and many partial results, the block
  // forms several groups, each of which takes some of the partial results.
  int lanes = block_threads, groups = 1;
  for (; lanes > 1 && lanes / 2 * sharing_blocks >= columns &&
         groups * in_flight <= crossing.last_partition - crossing.first_partition;
       lanes /= 2)
    groups *= 2;
  int group = threadIdx.x / lanes;

#pragma unroll 1
  for (int start = block_rank * lanes; start < columns; start += sharing_blocks * lanes) {
    int c = start + (threadIdx.x & (lanes - 1));
    auto sum = combiner.neutral();
#pragma unroll 1
    for (uint32_t k = crossing.first_partition + group; k <= crossing.last_partition && c < columns;
         k += in_flight * groups) {
      partial partials[in_flight];
#pragma unroll
      for (int i = 0; i < in_flight; i++) {
        uint32_t at = min(k + i * groups, crossing.last_partition);
        partials[i] =
            partial_row<partial>(params, slot, at, at < crossing.last_partition)[first_column + c];
      }
#pragma unroll
      for (int i = 0; i < in_flight; i++) {
        if (k + i * groups <= crossing.last_partition)
          combiner.add(sum, combiner.from_partial(partials[i], k + i * groups));
      }
    }
    // A tree reduction over the groups.
#pragma unroll 1
    for (int distance = block_threads / 2; distance >= lanes; distance /= 2) {
      if (threadIdx.x >= distance && threadIdx.x < 2 * distance) accumulators[threadIdx.x] = sum;
      __syncthreads();
      if (threadIdx.x < distance) combiner.add(sum, accumulators[threadIdx.x + distance]);
    }
    if (group == 0 && c < columns) combiner.finish(crossing, first_column + c, sum);
    __syncthreads();
  }
}
