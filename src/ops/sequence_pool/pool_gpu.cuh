// What the GPU kernels of the pools and of their gradients share.
#pragma once

#include <ext_tensor/cuda.cuh>

#include "pool.h"

constexpr int block_threads = 256;
constexpr int slots_per_launch = 256;  // fits the 32 KB of a kernel's parameters

// The last slot whose blocks start at or before this one.
template <class Slot, int Capacity>
__device__ int slot_of_block(const Slot (&slots)[Capacity], int count,
                             uint32_t Slot::*first_block) {
  int low = 0, high = count;
  while (Capacity > 1 && high - low > 1) {
    int middle = (low + high) / 2;
    (slots[middle].*first_block <= blockIdx.x ? low : high) = middle;
  }
  return low;
}

// The last sequence that starts at or before `row`. The whole block searches, 256 ways a step.
__device__ inline int64_t sequence_at(const pool_slot &s, int64_t sequences, int64_t row) {
  int64_t low = 0;
  for (int64_t count = sequences; count > 1;) {
    int64_t step = ext_ceil_div(count, block_threads), probe = threadIdx.x * step;
    int passed =
        __syncthreads_count(threadIdx.x > 0 && probe < count && offset_at(&s, low + probe) <= row);
    low += passed * step;
    count = ext_min(step, count - passed * step);
  }
  return low;
}

// From Hopper on, a kernel launched early starts while the one before it is ending. It must wait
// before it touches what that one writes.
template <auto Kernel, class Launch>
void launch_early(uint32_t blocks, cudaStream_t stream, const Launch &l) {
  static const bool can_wait = [] {
    cudaFuncAttributes built{};
    cudaFuncGetAttributes(&built, Kernel);
    return built.ptxVersion >= 90;
  }();
  cudaLaunchAttribute early{cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config{blocks, block_threads, 0, stream, &early, can_wait};
  cudaLaunchKernelEx(&config, Kernel, l);
}

__device__ inline void let_next_start() {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

__device__ inline void wait_for_previous() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
}
