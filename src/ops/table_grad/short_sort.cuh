// A least-significant-digit radix sort on a GPU, for up to about half a million keys.
//
// CUB's sort is a chain of kernels and memsets, which no other kernel on the stream can overlap.
// This one has two kernels for each digit, one to count and one to move. Both are launched early
// (see early_launch.cuh), so the op's next kernel can run beside them. The price is that every
// block reads every block's counts, which would not scale to more keys.
#pragma once

#include <cub/block/block_radix_rank.cuh>
#include <cub/block/block_scan.cuh>

#include "../launch.cuh"
#include "table_grad.h"

namespace short_sort {

constexpr int digit_bits = 8, digits = 1 << digit_bits;  // a block has a thread for each digit
constexpr int keys_per_thread = 16, keys_per_block = digits * keys_per_thread;
constexpr int max_keys = 128 * keys_per_block;

// The params of one pass, whose digit starts at bit `shift` of a key.
struct pass_params {
  const uint64_t *from;
  uint64_t *to;
  int *counts;  // [block][digit]
  int key_count, shift;

  __device__ uint32_t Digit(uint64_t key) const { return (key >> shift) % digits; }  // CUB's name

  // The index of this thread's key number `i`. Each warp has consecutive keys, as CUB's ranking
  // requires.
  __device__ int index_of(int i) const {
    return blockIdx.x * keys_per_block + (threadIdx.x / 32 * keys_per_thread + i) * 32 +
           threadIdx.x % 32;
  }

  // Waits for the previous kernel, and loads this thread's keys. Those past the end get the highest
  // digit, so they rank last and displace no real key.
  __device__ void load(uint64_t (&keys)[keys_per_thread]) const {
    let_next_kernel_start();
    wait_for_previous_kernel();
#pragma unroll
    for (int i = 0; i < keys_per_thread; i++)
      keys[i] = index_of(i) < key_count ? from[index_of(i)] : UINT64_MAX;
  }
};

__global__ void __launch_bounds__(digits) count_digits(pass_params params) {
  __shared__ int counts[digits];
  counts[threadIdx.x] = 0;
  uint64_t keys[keys_per_thread];
  params.load(keys);
  __syncthreads();
  for (uint64_t key : keys) atomicAdd(&counts[params.Digit(key)], 1);
  __syncthreads();
  params.counts[blockIdx.x * digits + threadIdx.x] = counts[threadIdx.x];
}

__global__ void __launch_bounds__(digits, 4) move_keys(pass_params params) {
  using ranking = cub::BlockRadixRankMatch<digits, digit_bits, false>;
  using scan = cub::BlockScan<int, digits, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ ranking::TempStorage for_ranking;
  __shared__ scan::TempStorage for_scan;
  __shared__ int rank_to_position[digits];  // for each digit: a key's final position, less its rank
                                            // in the block
  uint64_t keys[keys_per_thread];
  params.load(keys);

  // Counts the keys with this thread's digit, in the earlier blocks and in all of them.
  constexpr int in_flight = 32;
  int in_earlier_blocks = 0, in_all = 0;
  for (int first = 0; first < gridDim.x; first += in_flight) {
    int counts[in_flight];
#pragma unroll
    for (int i = 0; i < in_flight; i++)
      counts[i] = first + i < gridDim.x ? params.counts[(first + i) * digits + threadIdx.x] : 0;
#pragma unroll
    for (int i = 0; i < in_flight; i++) {
      if (first + i == blockIdx.x) in_earlier_blocks = in_all;
      in_all += counts[i];
    }
  }
  int of_lower_digits, ranks[keys_per_thread], first_rank[1];
  scan(for_scan).ExclusiveSum(in_all, of_lower_digits);
  ranking(for_ranking).RankKeys(keys, ranks, params, first_rank);
  rank_to_position[threadIdx.x] = of_lower_digits + in_earlier_blocks - first_rank[0];
  __syncthreads();
#pragma unroll
  for (int i = 0; i < keys_per_thread; i++) {
    if (params.index_of(i) < params.key_count)
      params.to[ranks[i] + rank_to_position[params.Digit(keys[i])]] = keys[i];
  }
}

inline bool can_sort(const table_grad &grad) {
  return grad.key_count > 0 && grad.key_count <= max_keys;
}

inline size_t count_bytes(const table_grad &grad) {
  return ext_ceil_div(grad.key_count, keys_per_block) * digits * sizeof(int);
}

// Sorts the keys. Since its launches are early, the previous kernel on the stream must be one of
// this call's.
inline ext_status sort(table_grad *grad) {
  const unsigned blocks = ext_ceil_div(grad->key_count, keys_per_block);
  for (int done = 0; done < grad->row_bits; done += digit_bits) {
    const pass_params params{grad->keys, grad->spare_keys, grad->digit_counts, int(grad->key_count),
                             grad->entry_bits + done};
    EXT_TRY(
        launch_kernel(/*is_early=*/true, count_digits, {blocks, digits, 0, grad->stream}, params));
    EXT_TRY(launch_kernel(/*is_early=*/true, move_keys, {blocks, digits, 0, grad->stream}, params));
    std::swap(grad->keys, grad->spare_keys);
  }
  return EXT_OK;
}

}  // namespace short_sort
