/* Ordering streams by events, waiting for them, and the few streams that are our own: the proxies
 * (see gpu_proxy_stream) and the side stream (see gpu_side_stream). */
#include <stdatomic.h>

#include "cuda/runtime/runtime.h"

/* Threads beyond this many share proxies, which may order their work more than it needs. The side
 * stream comes after the proxies. */
enum { PROXIES = 32, SIDE_STREAM = PROXIES };

static _Atomic(cudaStream_t) own_streams[MAX_GPUS][PROXIES + 1];

/* Makes the stream at its first use. */
static cudaError_t find_own_stream(int index, int number, cudaStream_t *stream) {
  *stream = own_streams[index][number];
  if (*stream) return cudaSuccess;
  cudaStream_t made;
  cudaError_t error = cudaStreamCreateWithFlags(&made, cudaStreamNonBlocking);
  if (error != cudaSuccess) return error;
  if (atomic_compare_exchange_strong(&own_streams[index][number], stream, made)) {
    *stream = made;
  } else {
    cudaStreamDestroy(made); /* another thread was first */
  }
  return cudaSuccess;
}

cudaError_t gpu_side_stream(int index, cudaStream_t *stream) {
  return find_own_stream(index, SIDE_STREAM, stream);
}

ext_status gpu_proxy_stream(int index, void **stream) {
  static atomic_uint threads;
  static _Thread_local unsigned serial;
  if (!serial) serial = ++threads;
  int previous;
  EXT_TRY(gpu_enter(index, &previous));
  cudaStream_t proxy;
  cudaError_t error = find_own_stream(index, (int)(serial % PROXIES), &proxy);
  gpu_leave(index, previous);
  *stream = proxy;
  return cuda_status(error, "make a stream");
}

/* Makes an event, and records it on a stream. A failure to select the GPU goes to `*entered`. */
static cudaError_t record_event(int index, void *stream, cudaEvent_t *event, ext_status *entered) {
  int previous;
  *entered = gpu_enter(index, &previous);
  if (*entered != EXT_OK) return cudaSuccess;
  cudaError_t error = cudaEventCreateWithFlags(event, cudaEventDisableTiming);
  if (error == cudaSuccess) error = cudaEventRecord(*event, stream);
  gpu_leave(index, previous);
  return error;
}

ext_status gpu_order_across(int index, void *stream, int other_index, void *other) {
  int previous;
  EXT_TRY(gpu_enter(index, &previous));
  cudaEvent_t event = NULL;
  ext_status entered;
  cudaError_t error = record_event(other_index, other, &event, &entered);
  if (entered == EXT_OK && error == cudaSuccess) error = cudaStreamWaitEvent(stream, event, 0);
  if (event) cudaEventDestroy(event);
  gpu_leave(index, previous);
  return entered == EXT_OK ? cuda_status(error, "order two streams") : entered;
}

ext_status gpu_order(int index, void *stream, void *other) {
  /* An event can't order work inside a graph with work outside it. That is left to whoever replays
   * the graph. */
  if (gpu_capture_of(index, stream) != gpu_capture_of(index, other)) return EXT_OK;
  return gpu_order_across(index, stream, index, other);
}

ext_status gpu_wait(int index, void *stream) {
  int previous;
  EXT_TRY(gpu_enter(index, &previous));
  int mode = gpu_relax_capture();
  cudaError_t error = cudaStreamSynchronize(stream);
  gpu_restore_capture(mode);
  gpu_leave(index, previous);
  return cuda_status(error, "wait for a stream");
}

/* cudaDeviceSynchronize invalidates a capture on any thread, as does an event over all streams, and
 * CUDA can't be asked whether one is under way. But the driver also waits for every stream before
 * it frees pinned memory, and that leaves captures alone. So this pins a byte and frees it. Other
 * threads can't launch kernels until it returns. */
ext_status gpu_fence(void) {
  void *byte;
  int mode = gpu_relax_capture();
  cudaError_t error = cudaHostAlloc(&byte, 1, cudaHostAllocDefault);
  if (error == cudaSuccess) error = cudaFreeHost(byte);
  gpu_restore_capture(mode);
  return cuda_status(error, "wait for the GPU");
}
