/* Shared by the files that call the CUDA runtime. */
#pragma once

#include <cuda_runtime_api.h>

#include "cuda/gpu.h"

/* ---- device.c ---- */

/* Turns a CUDA error into ours, and clears it so that the next launch is not blamed. */
ext_status cuda_status(cudaError_t error, const char *action);

/* A bit for each GPU that we have entered. A forked child has none. */
uint64_t gpus_in_use(void);

/* This thread's current GPU. If it has none: one that is in use, so that no other is woken. */
ext_status gpu_current(int *index);

/* ---- stream.c ---- */

/* As gpu_order, for streams that may be on different GPUs. */
ext_status gpu_order_across(int index, void *stream, int other_index, void *other);

/* A stream on which we queue only allocations and frees. The GPU must be current. */
cudaError_t gpu_side_stream(int index, cudaStream_t *stream);

/* Waits for all of the current GPU's work. Unlike cudaDeviceSynchronize, it spoils no capture. */
ext_status gpu_fence(void);

/* ---- memory.c: the GPU must be current ---- */

/* Gives the driver the pool's memory that is not in use. The GPU must be idle. */
ext_status pool_trim(int index);

/* The same for only what it holds beyond its share, with no wait for other work. */
void pool_trim_excess(int index);

/* ---- pinned.c ---- */

/* Whether CPU memory is page-locked, by anyone. */
bool pinned_holds(const void *address);

/* Keeps a block that no GPU is using, for a later pinned_take. */
void pinned_give_back(pinned_block *block);

/* Unlocks the blocks that were kept longest. That waits for the GPU. */
void pinned_keep_at_most(size_t limit);

/* ---- retire.c ---- */

/* Takes a retiree whose work is known to be done. It makes no CUDA call. */
void retiree_is_ready(gpu_retiree *retiree);

/* These need the GPU to be current, and wait for all its work. The first finishes every retiree of
 * it. The second finishes those that hold our own memory, and is safe during a capture. */
ext_status retirees_drain(int index);
ext_status retirees_free_ours(int index);

/* ---- fault.c ---- */

/* Raises one bad value of any stream or graph. */
ext_status gpu_raise_any_fault(void);
