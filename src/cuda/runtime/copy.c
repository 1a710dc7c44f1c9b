/* Copies of dense bytes between places. */
#include <ext_tensor/numeric.h>
#include <stdatomic.h>

#include "base/cpu.h"
#include "cuda/runtime/runtime.h"

enum {
  CHUNK = 2 << 20,        /* a huge page, and enough to hide what a transfer costs to start */
  MAX_LANES = 8,          /* more only queue for the driver's lock and the bus */
  STAGED_BYTES = 8 << 20, /* less has too few chunks to be worth waking the threads */
};

/* The driver moves pageable memory through a pinned buffer on one thread. We do so on several. Each
 * is a lane with two buffers: it fills or empties one while the other crosses the bus. */
typedef struct staged_copy {
  char *to;
  const char *from;
  int64_t bytes;
  bool upward;
  int gpu;
  cudaStream_t stream;
  char *buffers;
  atomic_int_fast64_t claimed; /* bytes that some lane has taken on */
} staged_copy;

typedef struct chunk {
  int64_t start;
  size_t bytes; /* 0 once there are no more */
  char *buffer;
} chunk;

static chunk claim(staged_copy *c, char *buffer) {
  int64_t start = atomic_fetch_add(&c->claimed, CHUNK);
  return (chunk){start, (size_t)ext_max(0, ext_min(CHUNK, c->bytes - start)), buffer};
}

static cudaError_t send(const staged_copy *c, chunk part, cudaEvent_t arrived) {
  void *to = c->upward ? c->to + part.start : part.buffer;
  const void *from = c->upward ? part.buffer : c->from + part.start;
  cudaError_t error = cudaMemcpyAsync(to, from, part.bytes, cudaMemcpyDefault, c->stream);
  return error == cudaSuccess ? cudaEventRecord(arrived, c->stream) : error;
}

static cudaError_t run_lane(staged_copy *c, char *buffers, cudaEvent_t arrived) {
  chunk sent = {.buffer = buffers + CHUNK};
  for (char *spare = buffers;;) {
    chunk next = claim(c, spare);
    if (c->upward && next.bytes) cpu_copy_streaming(next.buffer, c->from + next.start, next.bytes);
    cudaError_t error = cudaEventSynchronize(arrived);
    if (error == cudaSuccess && next.bytes) error = send(c, next, arrived);
    if (error != cudaSuccess) return error;
    if (!c->upward && sent.bytes) cpu_copy_streaming(c->to + sent.start, sent.buffer, sent.bytes);
    if (!next.bytes) return cudaSuccess;
    spare = sent.buffer;
    sent = next;
  }
}

/* One lane is enough for a range of them, as it goes on until no chunk is left. */
static ext_status run_lanes(int64_t first, int64_t end, void *context) {
  (void)end;
  staged_copy *c = context;
  int mode = gpu_relax_capture();
  cudaEvent_t arrived = NULL;
  /* Not undone: a worker has no GPU of its own, and going back to GPU 0 would wake that one. */
  cudaError_t error = cudaSetDevice(c->gpu);
  if (error == cudaSuccess) error = cudaEventCreateWithFlags(&arrived, cudaEventDisableTiming);
  if (error == cudaSuccess) error = run_lane(c, c->buffers + first * 2 * CHUNK, arrived);
  if (arrived) cudaEventDestroy(arrived);
  gpu_restore_capture(mode);
  return cuda_status(error, "copy");
}

static ext_status copy_staged(staged_copy *c) {
  int64_t lanes = ext_min(ext_num_threads(), MAX_LANES);
  /* The lanes can't follow the stream's earlier work if it is this thread's own default one. */
  EXT_TRY(gpu_wait(c->gpu, c->stream));
  pinned_block *block = pinned_take((size_t)(lanes * 2 * CHUNK));
  if (!block) return ext_last_status();
  c->buffers = pinned_data(block);
  lanes = ext_min(lanes, ext_ceil_div(c->bytes, CHUNK));
  ext_status status = ext_parallel_for(lanes, 1, run_lanes, c);
  (status == EXT_OK ? pinned_give_back : pinned_retire)(block);
  return status;
}

static ext_status copy_with_cpu(void *to, const void *from, size_t bytes, bool upward,
                                ext_place gpu) {
  void *stream = place_stream(gpu);
  if (gpu_is_capturing(gpu)) {
    return ext_fail(EXT_RUNTIME_ERROR,
                    "a copy to or from the CPU waits, so a CUDA graph can't capture it");
  }
  if (bytes >= STAGED_BYTES && !pinned_holds(upward ? from : to)) {
    return copy_staged(&(staged_copy){.to = to,
                                      .from = from,
                                      .bytes = (int64_t)bytes,
                                      .upward = upward,
                                      .gpu = gpu.index,
                                      .stream = stream});
  }
  EXT_TRY(cuda_status(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream), "copy"));
  return cuda_status(cudaStreamSynchronize(stream), "finish a copy");
}

/* Runs on the source's stream, between two waits that tie it to the target's. */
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
  int mode = gpu_relax_capture(); /* or its waits would spoil another thread's capture */
  ext_status status = to_place.kind == from_place.kind
                          ? copy_between_gpus(to, to_place, from, from_place, bytes)
                          : copy_with_cpu(to, from, bytes, place_is_gpu(to_place), gpu);
  gpu_restore_capture(mode);
  gpu_leave(gpu.index, previous);
  return status;
}
