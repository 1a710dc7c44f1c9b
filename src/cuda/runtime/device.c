/* Devices: how many there are, which is current, and waiting for them. */
#include <cuda.h>
#include <ext_tensor/numeric.h>
#include <pthread.h>
#include <stdatomic.h>

#include "cuda/runtime/runtime.h"

enum { NO_GPU = -1 };

static pthread_once_t counted = PTHREAD_ONCE_INIT;
static int device_count;
static cudaError_t count_error;
static atomic_uint_fast64_t used_devices; /* a bit each; waiting touches only these GPUs */

/* A forked child can't use its parent's GPUs, and so has nothing to wait for. */
static bool in_forked_child;

static void forget_devices(void) {
  in_forked_child = true;
  used_devices = 0;
}

/* CUDA's runtime can't tell a thread that has no GPU from one on GPU 0. Restoring GPU 0 for such a
 * thread would make a context there, of some 500 MB. The driver's API can tell, but we don't link
 * to it, so these two functions are looked up. They are needed only with several GPUs. */
static __typeof__(cuCtxGetCurrent) *get_context;
static __typeof__(cuCtxSetCurrent) *set_context;

static void find_in_driver(const char *name, void *function) {
  const unsigned version = 12000;
  cudaGetDriverEntryPointByVersion(name, function, version, 0, NULL);
}

static void count_devices(void) {
  count_error = cudaGetDeviceCount(&device_count);
  device_count = count_error == cudaSuccess ? (int)ext_min(device_count, MAX_GPUS) : 0;
  if (device_count > 1) {
    find_in_driver("cuCtxGetCurrent", (void *)&get_context);
    find_in_driver("cuCtxSetCurrent", (void *)&set_context);
  }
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

uint64_t gpus_in_use(void) { return used_devices; }

/* This thread's current GPU, or NO_GPU. */
static ext_status find_current(int *index) {
  CUcontext context = NULL;
  if (get_context && set_context && get_context(&context) == CUDA_SUCCESS && !context) {
    *index = NO_GPU;
    return EXT_OK;
  }
  return cuda_status(cudaGetDevice(index), "find the current GPU");
}

ext_status gpu_current(int *index) {
  *index = 0;
  if (device_count > 1 && !in_forked_child) EXT_TRY(find_current(index));
  if (*index == NO_GPU) *index = used_devices ? __builtin_ctzll(used_devices) : 0;
  return EXT_OK;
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
  if (device_count > 1) EXT_TRY(find_current(previous));
  return *previous == index ? EXT_OK : cuda_status(cudaSetDevice(index), "select the GPU");
}

void gpu_leave(int index, int previous) {
  if (previous == NO_GPU) {
    set_context(NULL);
  } else if (previous != index && cudaSetDevice(previous) != cudaSuccess) {
    cudaGetLastError();
  }
}

ext_status gpu_describe(int index, ext_text *name, int *architecture) {
  struct cudaDeviceProp properties;
  EXT_TRY(cuda_status(cudaGetDeviceProperties(&properties, index), "describe the GPU"));
  snprintf(name->chars, sizeof name->chars, "%s", properties.name);
  *architecture = properties.major * 10 + properties.minor;
  return EXT_OK;
}

void gpu_find_owner(const void *managed, int *index) {
  struct cudaPointerAttributes attributes;
  if (!managed || ext_gpu_count() < 2) return;
  if (cudaPointerGetAttributes(&attributes, managed) != cudaSuccess) {
    cudaGetLastError();
  } else if (attributes.type == cudaMemoryTypeManaged && attributes.device >= 0) {
    *index = attributes.device;
  }
}

ext_status gpu_launch_status(void) {
  int index;
  ext_status status = cuda_status(cudaGetLastError(), "launch a kernel");
  if (status == EXT_RUNTIME_ERROR && gpu_current(&index) == EXT_OK)
    gpu_explain_failure(EXT_LIBRARY, index);
  return status;
}

/* Waits for each GPU that is in use, and frees its retired memory. With `trim`, also empties its
 * pool. */
static ext_status drain_used_devices(bool trim) {
  for (int index = 0; index < MAX_GPUS; index++) {
    if (!(used_devices >> index & 1)) continue;
    int previous;
    EXT_TRY(gpu_enter(index, &previous));
    ext_status status = retired_finish_all(index);
    if (status == EXT_OK && trim) status = pool_trim(index);
    gpu_leave(index, previous);
    EXT_TRY(status);
  }
  return EXT_OK;
}

ext_status ext_synchronize(void) {
  EXT_TRY(drain_used_devices(false));
  return gpu_raise_any_fault();
}

ext_status ext_release_cached_memory(void) {
  EXT_TRY(drain_used_devices(true));
  if (!used_devices) return EXT_OK;
  int index = __builtin_ctzll(used_devices), previous;
  EXT_TRY(gpu_enter(index, &previous));
  pinned_keep_at_most(0);
  gpu_leave(index, previous);
  return EXT_OK;
}
