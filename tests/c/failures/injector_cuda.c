/* The wrappers of the CUDA runtime. Calls that only give something back never fail here: a real one
 * fails only once the context, and all that it held, is lost. */
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <stdatomic.h>
#include <string.h>

#include "injector.h"

enum { GPUS = 3, WITHOUT_POOLS = 2 }; /* which are all the real GPU 0 */

static _Thread_local cudaError_t last_error;
static _Thread_local long uses_of_first;
static atomic_long launches[GPUS];

long ext_injector_launches(int gpu) { return launches[gpu]; }
long ext_injector_uses_of_first_gpu(void) { return uses_of_first; }

#define ASK_OR_FAIL(error, name, ...) \
  (is_to_fail(true, #name) ? (last_error = (error)) : __real_##name(__VA_ARGS__))
#define MAY_FAIL_TO_ASK(name, ...) ASK_OR_FAIL(cudaErrorUnknown, name, __VA_ARGS__)

/* These need a context, and a thread that has none gets that of GPU 0. */
#define FAIL_WITH(...) (uses_of_first += current_gpu <= 0, ASK_OR_FAIL(__VA_ARGS__))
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
  cudaError_t error = MAY_FAIL_TO_ASK(cudaGetDevice, gpu);
  if (error == cudaSuccess) *gpu = current_gpu < 0 ? 0 : current_gpu;
  return error;
}

WRAP(cudaError_t, cudaSetDevice, int gpu) {
  cudaError_t error = gpu == 0 ? __real_cudaSetDevice(0) : MAY_FAIL_TO_ASK(cudaSetDevice, 0);
  if (error == cudaSuccess) current_gpu = gpu;
  uses_of_first += gpu == 0;
  return error;
}

static CUresult get_context(CUcontext *context) {
  *context = current_gpu < 0 ? NULL : (CUcontext)&current_gpu;
  return CUDA_SUCCESS;
}

static CUresult clear_context(CUcontext none) {
  current_gpu = -1;
  return none ? CUDA_ERROR_INVALID_CONTEXT : CUDA_SUCCESS;
}

WRAP(cudaError_t, cudaGetDriverEntryPointByVersion, const char *name, void **function,
     unsigned version, unsigned long long flags, enum cudaDriverEntryPointQueryResult *found) {
  if (strcmp(name, "cuCtxGetCurrent") == 0) return *function = (void *)get_context, cudaSuccess;
  if (strcmp(name, "cuCtxSetCurrent") == 0) return *function = (void *)clear_context, cudaSuccess;
  return __real_cudaGetDriverEntryPointByVersion(name, function, version, flags, found);
}

WRAP(cudaError_t, cudaDeviceGetAttribute, int *value, enum cudaDeviceAttr which, int gpu) {
  if (which == cudaDevAttrMemoryPoolsSupported && gpu == WITHOUT_POOLS)
    return *value = 0, cudaSuccess;
  return MAY_FAIL_TO_ASK(cudaDeviceGetAttribute, value, which, gpu > 0 ? 0 : gpu);
}

WRAP(cudaError_t, cudaDeviceSynchronize, void) { return MAY_FAIL(cudaDeviceSynchronize, ); }

/* ---- Memory ---- */

WRAP(cudaError_t, cudaMemGetInfo, size_t *unused, size_t *total) {
  return MAY_FAIL(cudaMemGetInfo, unused, total);
}

WRAP(cudaError_t, cudaMemPoolCreate, cudaMemPool_t *pool, const struct cudaMemPoolProps *given) {
  if (given->location.id == WITHOUT_POOLS) return last_error = cudaErrorNotSupported;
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

WRAP(cudaError_t, cudaMalloc, void **data, size_t bytes) {
  return count(MAY_FAIL(cudaMalloc, data, bytes), 1);
}

WRAP(cudaError_t, cudaFree, void *data) { return count(__real_cudaFree(data), -1); }

WRAP(cudaError_t, cudaHostAlloc, void **data, size_t bytes, unsigned flags) {
  return count(FAIL_WITH(cudaErrorMemoryAllocation, cudaHostAlloc, data, bytes, flags), 1);
}

WRAP(cudaError_t, cudaFreeHost, void *data) { return count(__real_cudaFreeHost(data), -1); }

/* All managed memory is of GPU 1. */
WRAP(cudaError_t, cudaPointerGetAttributes, struct cudaPointerAttributes *facts, const void *data) {
  cudaError_t error = MAY_FAIL_TO_ASK(cudaPointerGetAttributes, facts, data);
  if (error == cudaSuccess && facts->type == cudaMemoryTypeManaged) facts->device = 1;
  return error;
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

WRAP(cudaError_t, cudaStreamCreateWithFlags, cudaStream_t *stream, unsigned flags) {
  return MAY_FAIL(cudaStreamCreateWithFlags, stream, flags);
}

#if CUDART_VERSION >= 13000 /* which gave it another argument */
WRAP(cudaError_t, cudaStreamGetCaptureInfo, cudaStream_t stream, enum cudaStreamCaptureStatus *is,
     unsigned long long *id, cudaGraph_t *graph, const cudaGraphNode_t **nodes,
     const cudaGraphEdgeData **edges, size_t *count) {
  return MAY_FAIL(cudaStreamGetCaptureInfo, stream, is, id, graph, nodes, edges, count);
}
#endif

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
