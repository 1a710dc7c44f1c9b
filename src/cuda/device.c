/* Devices, and the order of streams. */
#include <ext_tensor/numeric.h>
#include <pthread.h>
#include <stdatomic.h>

#include "cuda/runtime.h"

static pthread_once_t counted = PTHREAD_ONCE_INIT;
static int device_count;
static cudaError_t count_error;
static atomic_uint_fast64_t used_devices; /* a bit each, so that we wake no other GPU */

static bool in_forked_child; /* which can't use its parent's GPUs, so has nothing to wait for */

static void forget_devices(void) {
  in_forked_child = true;
  used_devices = 0;
}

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
  *previous = 0;
  if (in_forked_child) {
    return ext_fail(EXT_RUNTIME_ERROR,
                    "cuda:%d can't be used in a forked child, as its parent had started CUDA; "
                    "spawn the process instead",
                    index);
  }
  uint64_t bit = UINT64_C(1) << index;
  if (!(used_devices & bit)) used_devices |= bit;
  if (device_count > 1) EXT_TRY(cuda_status(cudaGetDevice(previous), "find the current GPU"));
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

ext_status gpu_order_across(int index, void *stream, int other_index, void *other) {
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
  return gpu_order_across(index, stream, index, other);
}

ext_status gpu_wait(int index, void *stream) {
  int previous;
  EXT_TRY(gpu_enter(index, &previous));
  cudaError_t error = cudaStreamSynchronize(stream);
  gpu_leave(index, previous);
  return cuda_status(error, "wait for a stream");
}

ext_status gpu_launch_status(void) { return cuda_status(cudaGetLastError(), "launch a kernel"); }

static ext_status drain_used_devices(bool trim) {
  for (int index = 0; index < MAX_GPUS; index++) {
    if (!(used_devices >> index & 1)) continue;
    int previous;
    EXT_TRY(gpu_enter(index, &previous));
    ext_status status = retirees_drain(index);
    if (status == EXT_OK && trim) status = pool_trim(index);
    gpu_leave(index, previous);
    EXT_TRY(status);
  }
  return EXT_OK;
}

ext_status ext_synchronize(void) {
  EXT_TRY(drain_used_devices(false));
  return gpu_raise_fault();
}

ext_status ext_release_cached_memory(void) {
  EXT_TRY(drain_used_devices(true));
  if (used_devices) pinned_keep_at_most(0);
  return EXT_OK;
}
