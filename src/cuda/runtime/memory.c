/* GPU memory, from one of CUDA's stream-ordered pools for each GPU. The pool is our own and not the
 * default one, so that its settings don't affect other libraries in the process. */
#include <pthread.h>
#include <stdatomic.h>

#include "cuda/runtime/runtime.h"

/* A pool may cache freed memory up to one part in this many of the GPU's. That is enough that a
 * loop does not go back to the driver, and little enough not to starve a framework's own
 * allocator. */
enum { CACHE_DIVISOR = 16 };

typedef struct pool {
  cudaMemPool_t handle;
  int64_t cache_limit;       /* the bytes that it may cache, beyond those in use */
  int64_t in_use, threshold; /* in bytes */
} pool;

static pthread_mutex_t pools_lock = PTHREAD_MUTEX_INITIALIZER;
static pool pools[MAX_GPUS];

/* Makes the pool at its first use. */
static cudaError_t find_pool(int index, cudaMemPool_t *handle) {
  cudaError_t error = cudaSuccess;
  pthread_mutex_lock(&pools_lock);
  if (!pools[index].handle) {
    struct cudaMemPoolProps properties = {.allocType = cudaMemAllocationTypePinned,
                                          .location = {cudaMemLocationTypeDevice, index}};
    size_t unused, total = 0;
    error = cudaMemGetInfo(&unused, &total);
    pools[index].cache_limit = (int64_t)(total / CACHE_DIVISOR);
    if (error == cudaSuccess) error = cudaMemPoolCreate(&pools[index].handle, &properties);
  }
  *handle = pools[index].handle;
  pthread_mutex_unlock(&pools_lock);
  return error;
}

/* At each wait, the driver trims a pool to its "release threshold", which counts the memory in use
 * as well as the cached. So the threshold has to follow the bytes in use. It does so in steps,
 * which keeps that call out of most allocations. */
static void note_use(int index, int64_t change) {
  pool *own = &pools[index];
  pthread_mutex_lock(&pools_lock);
  own->in_use += change;
  int64_t most = own->in_use + own->cache_limit, step = own->cache_limit / 8;
  if (own->threshold > most || own->threshold < most - 2 * step) {
    own->threshold = most - step;
    if (cudaMemPoolSetAttribute(own->handle, cudaMemPoolAttrReleaseThreshold, &own->threshold))
      cudaGetLastError();
  }
  pthread_mutex_unlock(&pools_lock);
}

static cudaMemPool_t pool_if_made(int index) {
  pthread_mutex_lock(&pools_lock);
  cudaMemPool_t handle = pools[index].handle;
  pthread_mutex_unlock(&pools_lock);
  return handle;
}

ext_status pool_trim(int index) {
  cudaMemPool_t handle = pool_if_made(index);
  if (!handle) return EXT_OK;
  /* Finishing the retired memory only queued its frees, and the pool counts those after a wait. */
  EXT_TRY(cuda_status(cudaDeviceSynchronize(), "synchronize"));
  return cuda_status(cudaMemPoolTrimTo(handle, 0), "release the pool's memory");
}

/* Any wait makes the driver trim the pool (see note_use), so this waits for the side stream, which
 * is nearly idle. */
void pool_trim_excess(int index) {
  cudaStream_t side;
  if (!pool_if_made(index)) return;
  int mode = gpu_relax_capture();
  if (gpu_side_stream(index, &side) != cudaSuccess || cudaStreamSynchronize(side) != cudaSuccess)
    cudaGetLastError();
  gpu_restore_capture(mode);
}

bool gpu_has_pool(int index) {
  enum { NOT_ASKED, HAS, LACKS };
  static atomic_int answers[MAX_GPUS];
  int supported;
  if (answers[index] == NOT_ASKED) {
    if (cudaDeviceGetAttribute(&supported, cudaDevAttrMemoryPoolsSupported, index) == cudaSuccess) {
      answers[index] = supported ? HAS : LACKS;
    } else {
      cudaGetLastError();
    }
  }
  return answers[index] != LACKS;
}

/* Allocates for the legacy stream without using it. That stream waits for others, so using it while
 * one of those is being captured would invalidate the capture. */
static cudaError_t allocate_on_side_stream(int index, cudaMemPool_t handle, size_t bytes,
                                           void **data) {
  cudaStream_t side;
  cudaError_t error = gpu_side_stream(index, &side);
  if (error == cudaSuccess) error = cudaMallocFromPoolAsync(data, bytes, handle, side);
  if (error != cudaSuccess) return error;
  error = cudaStreamSynchronize(side);
  if (error != cudaSuccess) cudaFreeAsync(*data, side);
  return error;
}

static cudaError_t allocate(int index, void *stream, size_t bytes, void **data) {
  if (!gpu_has_pool(index)) return cudaMalloc(data, bytes);
  cudaMemPool_t handle;
  cudaError_t error = find_pool(index, &handle);
  if (error != cudaSuccess) return error;
  error = !stream && gpu_stream_is_capturing(index, stream)
              ? allocate_on_side_stream(index, handle, bytes, data)
              : cudaMallocFromPoolAsync(data, bytes, handle, stream);
  if (error == cudaSuccess) note_use(index, (int64_t)bytes);
  return error;
}

/* An empty tensor needs an address too. */
static size_t at_least_one(size_t bytes) { return bytes ? bytes : 1; }

void *gpu_allocate(int index, void *stream, size_t bytes) {
  int previous;
  if (gpu_enter(index, &previous) != EXT_OK) return NULL;
  void *data = NULL;
  int mode = gpu_relax_capture();
  cudaError_t error = allocate(index, stream, at_least_one(bytes), &data);
  /* Out of memory: free what is retired, and try once more. */
  if (error == cudaErrorMemoryAllocation) {
    cudaGetLastError();
    if (retired_finish_ours(index) == EXT_OK) {
      pool_trim_excess(index);
      error = allocate(index, stream, at_least_one(bytes), &data);
    }
  }
  gpu_restore_capture(mode);
  gpu_leave(index, previous);
  if (error == cudaSuccess) return data;

  char action[64];
  snprintf(action, sizeof action, "allocate %zu bytes on cuda:%d", bytes, index);
  cuda_status(error, action);
  return NULL;
}

void gpu_free(int index, void *stream, void *data, size_t bytes) {
  int previous;
  if (gpu_enter(index, &previous) != EXT_OK) return; /* the process is ending, and CUDA with it */
  int mode = gpu_relax_capture();
  bool has_pool = gpu_has_pool(index);
  if ((has_pool ? cudaFreeAsync(data, stream) : cudaFree(data)) != cudaSuccess) cudaGetLastError();
  if (has_pool) note_use(index, -(int64_t)at_least_one(bytes));
  gpu_restore_capture(mode);
  gpu_leave(index, previous);
}

void gpu_free_idle(int index, void *data, size_t bytes) {
  int previous;
  if (gpu_enter(index, &previous) != EXT_OK) return;
  cudaStream_t side = NULL; /* if there is none, the legacy stream will do */
  if (gpu_side_stream(index, &side) != cudaSuccess) cudaGetLastError();
  gpu_free(index, side, data, bytes);
  gpu_leave(index, previous);
}
