/* A stream-ordered pool per GPU. It is our own, so its settings don't change the host's. */
#include <pthread.h>

#include "cuda/runtime.h"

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

ext_status pool_trim(int index) {
  pthread_mutex_lock(&pools_lock);
  cudaMemPool_t handle = pools[index].handle;
  pthread_mutex_unlock(&pools_lock);
  if (!handle) return EXT_OK;
  /* Draining the retirees queued their frees, which the pool counts only after a wait. */
  EXT_TRY(cuda_status(cudaDeviceSynchronize(), "synchronize"));
  return cuda_status(cudaMemPoolTrimTo(handle, 0), "release the pool's memory");
}

static cudaError_t allocate(int index, void *stream, size_t bytes, void **data) {
  cudaMemPool_t handle;
  cudaError_t error = find_pool(index, &handle);
  if (error != cudaSuccess) return error;
  error = cudaMallocFromPoolAsync(data, bytes, handle, stream);
  if (error != cudaErrorMemoryAllocation || gpu_is_capturing(stream)) return error;

  cudaGetLastError();
  if (retirees_drain(index) != EXT_OK) return error;
  return cudaMallocFromPoolAsync(data, bytes, handle, stream);
}

void *gpu_allocate(int index, void *stream, size_t bytes) {
  int previous;
  if (gpu_enter(index, &previous) != EXT_OK) return NULL;
  retirees_poll(index);
  void *data = NULL;
  enum cudaStreamCaptureMode mode = cuda_relax_capture();
  cudaError_t error = allocate(index, stream, bytes ? bytes : 1, &data);
  if (error == cudaSuccess) note_use(index, (int64_t)bytes);
  cuda_restore_capture(mode);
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
  enum cudaStreamCaptureMode mode = cuda_relax_capture();
  if (cudaFreeAsync(data, stream) != cudaSuccess) cudaGetLastError();
  note_use(index, -(int64_t)bytes);
  cuda_restore_capture(mode);
  gpu_leave(index, previous);
}
