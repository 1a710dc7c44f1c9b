// The second kernel, which joins the partials of sequences that cross partitions.
#pragma once

#include "blocks.cuh"

// It has a block for each of the first kernel's. Those of the partitions that a sequence comes into
// share out its columns, so even a giant one is joined quickly. The Joiner has:
//
//   partial, total             a column's, as a block left it and as they meet
//   neutral()
//   total_of(partial, partition)
//   add(total, other)        which may come from an earlier partition
//   finish(crossing, column, total)
template <class Joiner>
__device__ void join_partials(const launch_header &l, const assignment &own, const crossing &n,
                              const Joiner &joiner) {
  using partial = typename Joiner::partial;
  constexpr int in_flight = 4;
  __shared__ typename Joiner::accumulator totals[block_threads];
  if (n.first == n.last) return;
  auto [s, partition, first_column, columns] = own;
  uint32_t turn = partition - n.first - 1;
  int helpers = min(n.last - n.first, columns);
  if (turn >= helpers) return;
  // Threads lie across the columns, and what are left take partials side by side.
  int lanes = block_threads, ways = 1;
  for (; lanes > 1 && lanes / 2 * helpers >= columns && ways * in_flight <= n.last - n.first;
       lanes /= 2)
    ways *= 2;
  int way = threadIdx.x / lanes;

#pragma unroll 1
  for (int start = turn * lanes; start < columns; start += helpers * lanes) {
    int c = start + (threadIdx.x & (lanes - 1));
    auto accumulator = joiner.neutral();
#pragma unroll 1
    for (uint32_t k = n.first + way; k <= n.last && c < columns; k += in_flight * ways) {
      partial partials[in_flight];
#pragma unroll
      for (int i = 0; i < in_flight; i++) {
        uint32_t at = min(k + i * ways, n.last);
        partials[i] = partial_row<partial>(l, s, at, at < n.last)[first_column + c];
      }
#pragma unroll
      for (int i = 0; i < in_flight; i++) {
        if (k + i * ways <= n.last)
          joiner.add(accumulator, joiner.total_of(partials[i], k + i * ways));
      }
    }
#pragma unroll 1
    for (int half = block_threads / 2; half >= lanes; half /= 2) {
      if (threadIdx.x >= half && threadIdx.x < 2 * half) totals[threadIdx.x] = accumulator;
      __syncthreads();
      if (threadIdx.x < half) joiner.add(accumulator, totals[threadIdx.x + half]);
    }
    if (way == 0 && c < columns) joiner.finish(n, first_column + c, accumulator);
    __syncthreads();
  }
}
