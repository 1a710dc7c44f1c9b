/* A stream-ordered pool per GPU. It is our own, so its settings don't change the host's. */
#include <pthread.h>
#include <stdatomic.h>

#include "cuda/runtime/runtime.h"

/* Of a GPU's memory, one part in this many stays in the pool when it is freed: enough that a loop
 * does not go back to the driver, and little enough not to starve the host's allocator. */
enum { KEPT_SHARE = 16 };

typedef struct pool {
  cudaMemPool_t handle;
  int64_t spare; /* bytes that it may keep beyond those in use */
  int64_t in_use, threshold;
} pool;

static pthread_mutex_t pools_lock = PTHREAD_MUTEX_INITIALIZER;
static pool pools[MAX_GPUS];

static cudaError_t find_pool(int index, cudaMemPool_t *handle) {
  cudaError_t error = cudaSuccess;
  pthread_mutex_lock(&pools_lock);
  if (!pools[index].handle) {
    struct cudaMemPoolProps properties = {.allocType = cudaMemAllocationTypePinned,
                                          .location = {cudaMemLocationTypeDevice, index}};
    size_t unused, total = 0;
    error = cudaMemGetInfo(&unused, &total);
    pools[index].spare = (int64_t)(total / KEPT_SHARE);
    if (error == cudaSuccess) error = cudaMemPoolCreate(&pools[index].handle, &properties);
  }
  *handle = pools[index].handle;
  pthread_mutex_unlock(&pools_lock);
  return error;
}

/* At each wait the driver trims a pool to its threshold, which counts the memory in use as well. So
 * the threshold follows that, in steps, to keep the call out of most allocations. */
static void note_use(int index, int64_t change) {
  pool *p = &pools[index];
  pthread_mutex_lock(&pools_lock);
  p->in_use += change;
  int64_t most = p->in_use + p->spare, step = p->spare / 8;
  if (p->threshold > most || p->threshold < most - 2 * step) {
    p->threshold = most - step;
    if (cudaMemPoolSetAttribute(p->handle, cudaMemPoolAttrReleaseThreshold, &p->threshold))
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
  /* Draining the retirees queued their frees, which the pool counts only after a wait. */
  EXT_TRY(cuda_status(cudaDeviceSynchronize(), "synchronize"));
  return cuda_status(cudaMemPoolTrimTo(handle, 0), "release the pool's memory");
}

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

/* Using the legacy stream would spoil another thread's capture of a stream that waits for it. */
static cudaError_t allocate_aside(int index, cudaMemPool_t handle, size_t bytes, void **data) {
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
              ? allocate_aside(index, handle, bytes, data)
              : cudaMallocFromPoolAsync(data, bytes, handle, stream);
  if (error == cudaSuccess) note_use(index, (int64_t)bytes);
  return error;
}

/* Even no bytes need an address. */
static size_t at_least_one(size_t bytes) { return bytes ? bytes : 1; }

void *gpu_allocate(int index, void *stream, size_t bytes) {
  int previous;
  if (gpu_enter(index, &previous) != EXT_OK) return NULL;
  void *data = NULL;
  int mode = gpu_relax_capture();
  cudaError_t error = allocate(index, stream, at_least_one(bytes), &data);
  if (error == cudaErrorMemoryAllocation) {
    cudaGetLastError();
    if (retirees_free_ours(index) == EXT_OK) {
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
