/* Copies of dense bytes between the CPU and a GPU, or between two GPUs.
 *
 * A GPU can copy only to and from pinned memory. For other CPU memory the driver goes through a
 * pinned buffer, on one thread. For a large copy this file does the same on several threads, and
 * with double buffering. Each worker fills (or empties) one buffer while its other one crosses the
 * bus:
 *
 *   CPU   fill A | fill B | fill A | ...
 *   bus          | send A | send B | ... */
#include <ext_tensor/numeric.h>
#include <stdatomic.h>

#include "base/cpu.h"
#include "cuda/runtime/runtime.h"

enum {
  CHUNK_BYTES = 2 << 20,      /* a huge page, and enough to hide what a transfer costs to start */
  MAX_WORKERS = 8,            /* more would only queue for the driver's lock and the bus */
  MIN_STAGED_BYTES = 8 << 20, /* less has too few chunks to be worth waking the threads */
};

/* A copy that goes through pinned buffers. */
typedef struct staged_copy {
  char *to;
  const char *from;
  int64_t bytes;
  bool to_gpu;
  int gpu;
  cudaStream_t stream;
  char *buffers;               /* two chunks for each worker */
  atomic_int_fast64_t claimed; /* the bytes that workers have taken so far */
} staged_copy;

typedef struct chunk {
  int64_t start;
  size_t bytes; /* 0 once there are no more */
  char *buffer;
} chunk;

/* Takes the next chunk of the copy, to go through `buffer`. */
static chunk claim(staged_copy *copy, char *buffer) {
  int64_t start = atomic_fetch_add(&copy->claimed, CHUNK_BYTES);
  return (chunk){start, (size_t)ext_max(0, ext_min(CHUNK_BYTES, copy->bytes - start)), buffer};
}

/* Queues a chunk's transfer between its buffer and the GPU, in either direction, and records
 * `arrived` after it. */
static cudaError_t transfer(const staged_copy *copy, chunk part, cudaEvent_t arrived) {
  void *to = copy->to_gpu ? copy->to + part.start : part.buffer;
  const void *from = copy->to_gpu ? part.buffer : copy->from + part.start;
  cudaError_t error = cudaMemcpyAsync(to, from, part.bytes, cudaMemcpyDefault, copy->stream);
  return error == cudaSuccess ? cudaEventRecord(arrived, copy->stream) : error;
}

/* One worker's loop. `sent` is the chunk that is crossing the bus. */
static cudaError_t run_worker(staged_copy *copy, char *buffers, cudaEvent_t arrived) {
  chunk sent = {.buffer = buffers + CHUNK_BYTES};
  for (char *spare = buffers;;) {
    chunk next = claim(copy, spare);
    if (copy->to_gpu && next.bytes)
      cpu_copy_streaming(next.buffer, copy->from + next.start, next.bytes);
    cudaError_t error = cudaEventSynchronize(arrived);
    if (error == cudaSuccess && next.bytes) error = transfer(copy, next, arrived);
    if (error != cudaSuccess) return error;
    if (!copy->to_gpu && sent.bytes)
      cpu_copy_streaming(copy->to + sent.start, sent.buffer, sent.bytes);
    if (!next.bytes) return cudaSuccess;
    spare = sent.buffer;
    sent = next;
  }
}

/* A thread that is given a range of workers runs only the first, since that goes on until no chunk
 * is left. */
static ext_status run_workers(int64_t first, int64_t end, void *context) {
  (void)end;
  staged_copy *copy = context;
  int mode = gpu_relax_capture();
  cudaEvent_t arrived = NULL;
  /* This is not undone. A pool thread has no GPU of its own, and going back to GPU 0 would make a
   * context there. */
  cudaError_t error = cudaSetDevice(copy->gpu);
  if (error == cudaSuccess) error = cudaEventCreateWithFlags(&arrived, cudaEventDisableTiming);
  if (error == cudaSuccess)
    error = run_worker(copy, copy->buffers + first * 2 * CHUNK_BYTES, arrived);
  if (arrived) cudaEventDestroy(arrived);
  gpu_restore_capture(mode);
  return cuda_status(error, "copy");
}

static ext_status copy_staged(staged_copy *copy) {
  int64_t workers = ext_min(ext_num_threads(), MAX_WORKERS);
  /* If the stream is cudaStreamPerThread, the workers' transfers would not be ordered after this
   * thread's earlier work. So wait for that. */
  EXT_TRY(gpu_wait(copy->gpu, copy->stream));
  pinned_block *block = pinned_take((size_t)(workers * 2 * CHUNK_BYTES));
  if (!block) return ext_last_status();
  copy->buffers = pinned_data(block);
  workers = ext_min(workers, ext_ceil_div(copy->bytes, CHUNK_BYTES));
  ext_status status = ext_parallel_for(workers, 1, run_workers, copy);
  /* After a failure, a transfer may still be using the buffers. */
  (status == EXT_OK ? pinned_give_back : pinned_retire)(block);
  return status;
}

static ext_status copy_with_cpu(void *to, const void *from, size_t bytes, bool to_gpu,
                                ext_place gpu) {
  void *stream = place_stream(gpu);
  if (gpu_is_capturing(gpu)) {
    return ext_fail(EXT_RUNTIME_ERROR,
                    "a copy to or from the CPU waits, so a CUDA graph can't capture it");
  }
  if (bytes >= MIN_STAGED_BYTES && !pinned_holds(to_gpu ? from : to)) {
    return copy_staged(&(staged_copy){.to = to,
                                      .from = from,
                                      .bytes = (int64_t)bytes,
                                      .to_gpu = to_gpu,
                                      .gpu = gpu.index,
                                      .stream = stream});
  }
  EXT_TRY(cuda_status(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream), "copy"));
  return cuda_status(cudaStreamSynchronize(stream), "finish a copy");
}

/* The copy runs on the source's stream. That first waits for the target's stream, and afterwards
 * the target's waits for it. */
static ext_status copy_between_gpus(void *to, ext_place to_place, const void *from,
                                    ext_place from_place, size_t bytes) {
  void *source = place_stream(from_place), *target = place_stream(to_place);
  EXT_TRY(gpu_order_across(from_place.index, source, to_place.index, target));
  EXT_TRY(cuda_status(
      cudaMemcpyPeerAsync(to, to_place.index, from, from_place.index, bytes, source), "copy"));
  return gpu_order_across(to_place.index, target, from_place.index, source);
}

ext_status gpu_copy(void *to, ext_place to_place, const void *from, ext_place from_place,
                    size_t bytes) {
  ext_place gpu = place_is_gpu(from_place) ? from_place : to_place;
  int previous;
  EXT_TRY(gpu_enter(gpu.index, &previous));
  int mode = gpu_relax_capture(); /* or its waits would invalidate another thread's capture */
  ext_status status = to_place.kind == from_place.kind
                          ? copy_between_gpus(to, to_place, from, from_place, bytes)
                          : copy_with_cpu(to, from, bytes, place_is_gpu(to_place), gpu);
  gpu_restore_capture(mode);
  gpu_leave(gpu.index, previous);
  return status;
}
