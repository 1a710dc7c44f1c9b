/* The wrappers of the CUDA runtime. Calls that only give something back never fail here: a real one
 * fails only once the context, and all that it held, is lost. */
#include <cuda_runtime_api.h>
#include <stdatomic.h>

#include "injector.h"

enum { GPUS = 2 }; /* which are both the real GPU 0 */

static _Thread_local cudaError_t last_error;
static atomic_long launches[GPUS];

long ext_injector_launches(int gpu) { return launches[gpu]; }

#define FAIL_WITH(error, name, ...) \
  (is_to_fail(true, #name) ? (last_error = (error)) : __real_##name(__VA_ARGS__))
#define MAY_FAIL(name, ...) FAIL_WITH(cudaErrorUnknown, name, __VA_ARGS__)

static cudaError_t count(cudaError_t error, long change) {
  if (error == cudaSuccess) note_held(change);
  return error;
}

WRAP(cudaError_t, cudaGetLastError, void) {
  cudaError_t injected = last_error, real = __real_cudaGetLastError();
  last_error = cudaSuccess;
  return injected ? injected : real;
}

/* ---- Devices ---- */

WRAP(cudaError_t, cudaGetDeviceCount, int *gpus) {
  cudaError_t error = __real_cudaGetDeviceCount(gpus);
  if (error == cudaSuccess) *gpus = GPUS;
  return error;
}

WRAP(cudaError_t, cudaGetDevice, int *gpu) {
  cudaError_t error = MAY_FAIL(cudaGetDevice, gpu);
  if (error == cudaSuccess) *gpu = current_gpu;
  return error;
}

WRAP(cudaError_t, cudaSetDevice, int gpu) {
  cudaError_t error = gpu == 0 ? __real_cudaSetDevice(0) : MAY_FAIL(cudaSetDevice, 0);
  if (error == cudaSuccess) current_gpu = gpu;
  return error;
}

WRAP(cudaError_t, cudaDeviceGetAttribute, int *value, enum cudaDeviceAttr which, int gpu) {
  return MAY_FAIL(cudaDeviceGetAttribute, value, which, gpu > 0 ? 0 : gpu);
}

WRAP(cudaError_t, cudaDeviceSynchronize, void) { return MAY_FAIL(cudaDeviceSynchronize, ); }

/* ---- Memory ---- */

WRAP(cudaError_t, cudaMemGetInfo, size_t *unused, size_t *total) {
  return MAY_FAIL(cudaMemGetInfo, unused, total);
}

WRAP(cudaError_t, cudaMemPoolCreate, cudaMemPool_t *pool, const struct cudaMemPoolProps *given) {
  struct cudaMemPoolProps properties = *given;
  properties.location.id = 0;
  return MAY_FAIL(cudaMemPoolCreate, pool, &properties);
}

WRAP(cudaError_t, cudaMemPoolSetAttribute, cudaMemPool_t pool, enum cudaMemPoolAttr which,
     void *value) {
  return MAY_FAIL(cudaMemPoolSetAttribute, pool, which, value);
}

WRAP(cudaError_t, cudaMemPoolTrimTo, cudaMemPool_t pool, size_t bytes) {
  return MAY_FAIL(cudaMemPoolTrimTo, pool, bytes);
}

/* Not for want of memory, after which the library tries again. */
WRAP(cudaError_t, cudaMallocFromPoolAsync, void **data, size_t bytes, cudaMemPool_t pool,
     cudaStream_t stream) {
  return count(MAY_FAIL(cudaMallocFromPoolAsync, data, bytes, pool, stream), 1);
}

WRAP(cudaError_t, cudaFreeAsync, void *data, cudaStream_t stream) {
  return count(__real_cudaFreeAsync(data, stream), -1);
}

WRAP(cudaError_t, cudaHostAlloc, void **data, size_t bytes, unsigned flags) {
  return count(FAIL_WITH(cudaErrorMemoryAllocation, cudaHostAlloc, data, bytes, flags), 1);
}

WRAP(cudaError_t, cudaFreeHost, void *data) { return count(__real_cudaFreeHost(data), -1); }

WRAP(cudaError_t, cudaPointerGetAttributes, struct cudaPointerAttributes *facts, const void *data) {
  return MAY_FAIL(cudaPointerGetAttributes, facts, data);
}

WRAP(cudaError_t, cudaMemcpyAsync, void *to, const void *from, size_t bytes,
     enum cudaMemcpyKind kind, cudaStream_t stream) {
  return MAY_FAIL(cudaMemcpyAsync, to, from, bytes, kind, stream);
}

WRAP(cudaError_t, cudaMemcpyPeerAsync, void *to, int to_gpu, const void *from, int from_gpu,
     size_t bytes, cudaStream_t stream) {
  (void)to_gpu, (void)from_gpu;
  return MAY_FAIL(cudaMemcpyPeerAsync, to, 0, from, 0, bytes, stream);
}

WRAP(cudaError_t, cudaMemsetAsync, void *data, int value, size_t bytes, cudaStream_t stream) {
  return MAY_FAIL(cudaMemsetAsync, data, value, bytes, stream);
}

/* ---- Streams and events ---- */

WRAP(cudaError_t, cudaStreamIsCapturing, cudaStream_t stream, enum cudaStreamCaptureStatus *is) {
  return MAY_FAIL(cudaStreamIsCapturing, stream, is);
}

WRAP(cudaError_t, cudaStreamQuery, cudaStream_t stream) {
  return MAY_FAIL(cudaStreamQuery, stream);
}

WRAP(cudaError_t, cudaStreamSynchronize, cudaStream_t stream) {
  return MAY_FAIL(cudaStreamSynchronize, stream);
}

WRAP(cudaError_t, cudaStreamWaitEvent, cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  return MAY_FAIL(cudaStreamWaitEvent, stream, event, flags);
}

WRAP(cudaError_t, cudaEventCreateWithFlags, cudaEvent_t *event, unsigned flags) {
  return count(MAY_FAIL(cudaEventCreateWithFlags, event, flags), 1);
}

WRAP(cudaError_t, cudaEventDestroy, cudaEvent_t event) {
  return count(__real_cudaEventDestroy(event), -1);
}

WRAP(cudaError_t, cudaEventRecord, cudaEvent_t event, cudaStream_t stream) {
  return MAY_FAIL(cudaEventRecord, event, stream);
}

WRAP(cudaError_t, cudaEventQuery, cudaEvent_t event) { return MAY_FAIL(cudaEventQuery, event); }

WRAP(cudaError_t, cudaEventSynchronize, cudaEvent_t event) {
  return MAY_FAIL(cudaEventSynchronize, event);
}

/* ---- Kernels ---- */

WRAP(cudaError_t, cudaFuncGetAttributes, struct cudaFuncAttributes *facts, const void *kernel) {
  return MAY_FAIL(cudaFuncGetAttributes, facts, kernel);
}

WRAP(cudaError_t, cudaFuncSetAttribute, const void *kernel, enum cudaFuncAttribute which,
     int value) {
  return MAY_FAIL(cudaFuncSetAttribute, kernel, which, value);
}

WRAP(cudaError_t, cudaLaunchKernelExC, const cudaLaunchConfig_t *config, const void *kernel,
     void **arguments) {
  launches[current_gpu]++;
  return MAY_FAIL(cudaLaunchKernelExC, config, kernel, arguments);
}

#if CUDART_VERSION >= 13000 /* whose nvcc makes this of <<<...>>> */
WRAP(cudaError_t, __cudaLaunchKernel, cudaKernel_t kernel, dim3 blocks, dim3 threads,
     void **arguments, size_t shared_bytes, cudaStream_t stream) {
  launches[current_gpu]++;
  return MAY_FAIL(__cudaLaunchKernel, kernel, blocks, threads, arguments, shared_bytes, stream);
}
#endif
