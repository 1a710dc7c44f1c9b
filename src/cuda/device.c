/* Devices, the order of streams, and copies. */
#include <ext_tensor/numeric.h>
#include <pthread.h>
#include <stdatomic.h>

#include "cuda/runtime.h"

static pthread_once_t counted = PTHREAD_ONCE_INIT;
static int device_count;
static cudaError_t count_error;
static atomic_uint_fast64_t used_devices; /* a bit each, so that we wake no other GPU */

/* A forked child can't use its parent's GPUs, so it has nothing to wait for. */
static void forget_devices(void) { used_devices = 0; }

static void count_devices(void) {
  count_error = cudaGetDeviceCount(&device_count);
  device_count = count_error == cudaSuccess ? (int)ext_min(device_count, MAX_GPUS) : 0;
  pthread_atfork(NULL, NULL, forget_devices);
}

int ext_gpu_count(void) {
  pthread_once(&counted, count_devices);
  return device_count;
}

const char *gpu_absence(void) {
  if (count_error == cudaErrorInsufficientDriver) return "the CUDA driver is missing or too old";
  return cudaGetErrorString(count_error);
}

ext_status cuda_status(cudaError_t error, const char *action) {
  if (error == cudaSuccess) return EXT_OK;
  cudaGetLastError();
  return ext_fail(error == cudaErrorMemoryAllocation ? EXT_OUT_OF_MEMORY : EXT_RUNTIME_ERROR,
                  "CUDA failed to %s: %s", action, cudaGetErrorString(error));
}

ext_status gpu_enter(int index, int *previous) {
  uint64_t bit = UINT64_C(1) << index;
  if (!(used_devices & bit)) used_devices |= bit;
  EXT_TRY(cuda_status(cudaGetDevice(previous), "find the current GPU"));
  return *previous == index ? EXT_OK : cuda_status(cudaSetDevice(index), "select the GPU");
}

void gpu_leave(int index, int previous) {
  if (previous != index) cudaSetDevice(previous);
}

bool gpu_is_capturing(void *stream) {
  enum cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
  cudaError_t error = cudaStreamIsCapturing(stream, &capture);
  if (error != cudaSuccess) cudaGetLastError();
  /* The error means that this is the legacy stream, and that using it would spoil a capture. */
  return error == cudaErrorStreamCaptureImplicit || capture != cudaStreamCaptureStatusNone;
}

void *gpu_outside_capture(void *(*make)(ext_call *), ext_call *call) {
  enum cudaStreamCaptureMode mode = cuda_relax_capture();
  void *made = make(call);
  cuda_restore_capture(mode);
  return made;
}

ext_status gpu_describe(int index, ext_text *name, int *architecture) {
  struct cudaDeviceProp properties;
  EXT_TRY(cuda_status(cudaGetDeviceProperties(&properties, index), "describe the GPU"));
  snprintf(name->chars, sizeof name->chars, "%s", properties.name);
  *architecture = properties.major * 10 + properties.minor;
  return EXT_OK;
}

static bool is_in_graph(void *stream) { return stream && gpu_is_capturing(stream); }

static ext_status order_across(int index, void *stream, int other_index, void *other) {
  int previous;
  EXT_TRY(gpu_enter(other_index, &previous));
  cudaEvent_t event = NULL;
  cudaError_t error = cudaEventCreateWithFlags(&event, cudaEventDisableTiming);
  if (error == cudaSuccess) error = cudaEventRecord(event, other);
  if (error == cudaSuccess && index != other_index) error = cudaSetDevice(index);
  if (error == cudaSuccess) error = cudaStreamWaitEvent(stream, event, 0);
  if (event) cudaEventDestroy(event);
  if (previous != index || previous != other_index) cudaSetDevice(previous);
  return cuda_status(error, "order two streams");
}

ext_status gpu_order(int index, void *stream, void *other) {
  /* An event can't cross the edge of a graph. Whoever replays it orders it with the rest. */
  if (is_in_graph(stream) != is_in_graph(other)) return EXT_OK;
  return order_across(index, stream, index, other);
}

ext_status gpu_launch_status(void) { return cuda_status(cudaGetLastError(), "launch a kernel"); }

static ext_status copy_with_cpu(void *to, const void *from, size_t bytes, void *stream) {
  if (gpu_is_capturing(stream)) {
    return ext_fail(EXT_RUNTIME_ERROR,
                    "a copy to or from the CPU waits, so a CUDA graph can't capture it");
  }
  EXT_TRY(cuda_status(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream), "copy"));
  return cuda_status(cudaStreamSynchronize(stream), "finish a copy");
}

/* Runs on the source's stream, between two waits that tie it to the target's. */
static ext_status copy_between_gpus(void *to, ext_place to_place, const void *from,
                                    ext_place from_place, size_t bytes) {
  void *source = place_stream(from_place), *target = place_stream(to_place);
  EXT_TRY(order_across(from_place.index, source, to_place.index, target));
  EXT_TRY(cuda_status(
      cudaMemcpyPeerAsync(to, to_place.index, from, from_place.index, bytes, source), "copy"));
  return order_across(to_place.index, target, from_place.index, source);
}

ext_status gpu_copy(void *to, ext_place to_place, const void *from, ext_place from_place,
                    size_t bytes) {
  ext_place gpu = place_is_gpu(from_place) ? from_place : to_place;
  int previous;
  EXT_TRY(gpu_enter(gpu.index, &previous));
  ext_status status = to_place.kind == from_place.kind
                          ? copy_between_gpus(to, to_place, from, from_place, bytes)
                          : copy_with_cpu(to, from, bytes, place_stream(gpu));
  gpu_leave(gpu.index, previous);
  return status;
}

ext_status ext_synchronize(void) {
  for (int index = 0; index < MAX_GPUS; index++) {
    if (!(used_devices >> index & 1)) continue;
    int previous;
    EXT_TRY(gpu_enter(index, &previous));
    ext_status status = retirees_drain(index);
    gpu_leave(index, previous);
    EXT_TRY(status);
  }
  return gpu_raise_fault();
}
