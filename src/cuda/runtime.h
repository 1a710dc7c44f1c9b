/* Shared by the files that call the CUDA runtime. */
#pragma once

#include <cuda_runtime_api.h>

#include "cuda/gpu.h"

/* Turns a CUDA error into ours, and clears it so that the next launch is not blamed. */
ext_status cuda_status(cudaError_t error, const char *action);

/* While any thread captures a graph, CUDA forbids calls such as allocation on all of them, and
 * spoils the capture. Ours don't touch the captured work, so they are made between these two. */
static inline enum cudaStreamCaptureMode cuda_relax_capture(void) {
  enum cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cudaThreadExchangeStreamCaptureMode(&mode);
  return mode;
}

static inline void cuda_restore_capture(enum cudaStreamCaptureMode mode) {
  cudaThreadExchangeStreamCaptureMode(&mode);
}

/* As gpu_order, for streams that may be on different GPUs. */
ext_status gpu_order_across(int index, void *stream, int other_index, void *other);

/* Gives the driver the pool's memory that is not in use. The GPU must be idle. */
ext_status pool_trim(int index);

/* Whether CPU memory is page-locked, by anyone. */
bool pinned_holds(const void *address);

/* Keeps a block that no GPU is using, for a later pinned_take. */
void pinned_give_back(pinned_block *block);

/* Unlocks the blocks that were kept longest. That waits for the GPU. */
void pinned_keep_at_most(size_t limit);

/* These two need the GPU to be current. The first finishes the retirees whose work is done. The
 * second waits for the whole GPU, and finishes them all. */
void retirees_poll(int index);
ext_status retirees_drain(int index);
