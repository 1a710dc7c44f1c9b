/* What the files of this folder share, beyond cuda/gpu.h.
 *
 * CUDA keeps a thread's last error until cudaGetLastError reads it. So wherever these files ignore
 * a failure, they call that, or the next kernel launch would be blamed. */
#pragma once

#include <cuda_runtime_api.h>

#include "cuda/gpu.h"

/* ---- device.c ---- */

/* Turns a CUDA error into ours, as "CUDA failed to <action>", and clears it. */
ext_status cuda_status(cudaError_t error, const char *action);

/* A bit for each GPU that gpu_enter has been called for. A forked child has none. */
uint64_t gpus_in_use(void);

/* This thread's current GPU. If it has none, this picks one that is in use, so that no context is
 * made on another. */
ext_status gpu_current(int *index);

/* ---- stream.c ---- */

/* As gpu_order, for streams that may be on different GPUs. */
ext_status gpu_order_across(int index, void *stream, int other_index, void *other);

/* A stream on which we queue only allocations and frees. The GPU must be current. */
cudaError_t gpu_side_stream(int index, cudaStream_t *stream);

/* A "fence": waits for all of the current GPU's work. Unlike cudaDeviceSynchronize, it is safe
 * while a graph is being captured. */
ext_status gpu_fence(void);

/* ---- memory.c: the GPU must be current ---- */

/* Gives the driver the pool's memory that is not in use. The GPU must be idle. */
ext_status pool_trim(int index);

/* Gives back only the unused memory beyond what the pool may cache, and waits for no other work. */
void pool_trim_excess(int index);

/* ---- pinned.c ---- */

/* Whether CPU memory is page-locked, by anyone. */
bool pinned_holds(const void *address);

/* Caches a block that no GPU is using, for a later pinned_take. */
void pinned_give_back(pinned_block *block);

/* Frees the oldest cached blocks until at most `limit` bytes are left. Freeing waits for the
 * GPU. */
void pinned_keep_at_most(size_t limit);

/* ---- deferred_free.c ---- */

/* Queues retired memory whose work is known to be done. It makes no CUDA call. */
void retired_mark_ready(gpu_retired_memory *retired);

/* Both need the GPU to be current, and wait for all its work. The first then finishes all of its
 * retired memory. The second finishes only our own memory that was waiting for a fence, and is safe
 * during a capture. */
ext_status retired_finish_all(int index);
ext_status retired_finish_ours(int index);

/* ---- fault.c ---- */

/* Raises one fault, from any stream or graph. */
ext_status gpu_raise_any_fault(void);
