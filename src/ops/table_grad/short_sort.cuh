// A radix sort of few keys, from the lowest digit of their rows up.
//
// CUB's sort is a chain of kernels and memsets, beside which nothing else can start. This one has
// two early launches for each digit, so that the op's next kernel may run at the same time. The
// price is that each block reads the counts of them all, so it does not suit many keys.
#pragma once

#include <cub/block/block_radix_rank.cuh>
#include <cub/block/block_scan.cuh>

#include "../launch.cuh"
#include "table_grad.h"

namespace short_sort {

constexpr int digit_bits = 8, digits = 1 << digit_bits;  // a block has a thread for each digit
constexpr int thread_keys = 16, block_keys = digits * thread_keys;
constexpr int max_keys = 128 * block_keys;

struct pass {
  const uint64_t *from;
  uint64_t *to;
  int *counts;  // [block, digit]
  int key_count, shift;

  __device__ uint32_t Digit(uint64_t key) const { return (key >> shift) % digits; }  // for CUB

  // Each warp has a stretch of the block's keys, as CUB's ranking wants.
  __device__ int place_of(int i) const {
    return blockIdx.x * block_keys + (threadIdx.x / 32 * thread_keys + i) * 32 + threadIdx.x % 32;
  }

  // Keys past the end rank last, and so displace none.
  __device__ void load(uint64_t (&keys)[thread_keys]) const {
    let_next_kernel_start();
    wait_for_previous_kernel();
#pragma unroll
    for (int i = 0; i < thread_keys; i++)
      keys[i] = place_of(i) < key_count ? from[place_of(i)] : UINT64_MAX;
  }
};

__global__ void __launch_bounds__(digits) count_digits(pass p) {
  __shared__ int counts[digits];
  counts[threadIdx.x] = 0;
  uint64_t keys[thread_keys];
  p.load(keys);
  __syncthreads();
  for (uint64_t key : keys) atomicAdd(&counts[p.Digit(key)], 1);
  __syncthreads();
  p.counts[blockIdx.x * digits + threadIdx.x] = counts[threadIdx.x];
}

__global__ void __launch_bounds__(digits, 4) move_keys(pass p) {
  using ranking = cub::BlockRadixRankMatch<digits, digit_bits, false>;
  using scan = cub::BlockScan<int, digits, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ ranking::TempStorage for_ranking;
  __shared__ scan::TempStorage for_scan;
  __shared__ int moves[digits];  // from a key's rank in the block to its place among all
  uint64_t keys[thread_keys];
  p.load(keys);

  constexpr int in_flight = 32;
  int in_earlier_blocks = 0, in_all = 0;
  for (int first = 0; first < gridDim.x; first += in_flight) {
    int counts[in_flight];
#pragma unroll
    for (int i = 0; i < in_flight; i++)
      counts[i] = first + i < gridDim.x ? p.counts[(first + i) * digits + threadIdx.x] : 0;
#pragma unroll
    for (int i = 0; i < in_flight; i++) {
      if (first + i == blockIdx.x) in_earlier_blocks = in_all;
      in_all += counts[i];
    }
  }
  int of_lower_digits, ranks[thread_keys], first_rank[1];
  scan(for_scan).ExclusiveSum(in_all, of_lower_digits);
  ranking(for_ranking).RankKeys(keys, ranks, p, first_rank);
  moves[threadIdx.x] = of_lower_digits + in_earlier_blocks - first_rank[0];
  __syncthreads();
#pragma unroll
  for (int i = 0; i < thread_keys; i++) {
    if (p.place_of(i) < p.key_count) p.to[ranks[i] + moves[p.Digit(keys[i])]] = keys[i];
  }
}

inline bool suits(const table_grad &g) { return g.key_count > 0 && g.key_count <= max_keys; }

inline size_t count_bytes(const table_grad &g) {
  return ext_ceil_div(g.key_count, block_keys) * digits * sizeof(int);
}

// A kernel of this call must have written the keys.
inline ext_status run(table_grad *g) {
  const unsigned blocks = ext_ceil_div(g->key_count, block_keys);
  for (int done = 0; done < g->row_bits; done += digit_bits) {
    const pass p{g->keys, g->spare_keys, g->digit_counts, int(g->key_count), g->entry_bits + done};
    EXT_TRY(launch_kernel(/*is_early=*/true, count_digits, {blocks, digits, 0, g->stream}, p));
    EXT_TRY(launch_kernel(/*is_early=*/true, move_keys, {blocks, digits, 0, g->stream}, p));
    std::swap(g->keys, g->spare_keys);
  }
  return EXT_OK;
}

}  // namespace short_sort
