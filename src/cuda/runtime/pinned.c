/* A cache of pinned (page-locked) CPU memory. Pinning takes far longer than a copy, and unpinning
 * waits for the GPU, so freed blocks are cached for the next request:
 *
 *   pinned_take -> in use -> pinned_retire -> retired, until the GPU is idle -> cached */
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "base/error.h"
#include "cuda/runtime/runtime.h"

enum { PAGE_BYTES = 4096 };

/* The most bytes to cache, since the system can neither swap nor reclaim pinned memory. */
static const size_t max_cached_bytes = (size_t)1 << 30;

/* Once this many bytes are retired, pinned_take waits for them before it pins more. */
static const size_t max_retired_bytes = (size_t)256 << 20;

struct pinned_block {
  gpu_retired_memory retired; /* first, so that its callback can find the rest */
  void *data;
  size_t bytes;
  pinned_block *next;
};

static pthread_mutex_t cache_lock = PTHREAD_MUTEX_INITIALIZER;
static pinned_block *cached; /* a list, newest first */
static size_t cached_bytes;
static atomic_size_t retired_bytes; /* let go of, but perhaps still being read by a GPU */

void *pinned_data(const pinned_block *block) { return block->data; }

bool pinned_holds(const void *address) {
  struct cudaPointerAttributes attributes;
  if (cudaPointerGetAttributes(&attributes, address) == cudaSuccess)
    return attributes.type == cudaMemoryTypeHost;
  cudaGetLastError();
  return false;
}

void pinned_keep_at_most(size_t limit) {
  pthread_mutex_lock(&cache_lock);
  pinned_block *oldest = NULL;
  if (cached_bytes > limit) {
    pinned_block **link = &cached;
    for (cached_bytes = 0; cached_bytes + (*link)->bytes <= limit; link = &(*link)->next)
      cached_bytes += (*link)->bytes;
    oldest = *link;
    *link = NULL;
  }
  pthread_mutex_unlock(&cache_lock);

  while (oldest) {
    pinned_block *block = oldest;
    oldest = block->next;
    int mode = gpu_relax_capture();
    if (cudaFreeHost(block->data) != cudaSuccess) cudaGetLastError();
    gpu_restore_capture(mode);
    free(block);
  }
}

void pinned_give_back(pinned_block *block) {
  pthread_mutex_lock(&cache_lock);
  block->next = cached;
  cached = block;
  cached_bytes += block->bytes;
  pthread_mutex_unlock(&cache_lock);
  pinned_keep_at_most(max_cached_bytes);
}

static void give_back_retired(gpu_retired_memory *retired) {
  retired_bytes -= retired->bytes;
  pinned_give_back((pinned_block *)retired);
}

void pinned_retire(pinned_block *block) {
  retired_bytes += block->bytes;
  gpu_retire(&block->retired);
}

/* Takes the newest cached block that is large enough, and at most twice that. */
static pinned_block *take_cached(size_t bytes) {
  pthread_mutex_lock(&cache_lock);
  pinned_block **link = &cached;
  while (*link && ((*link)->bytes < bytes || (*link)->bytes / 2 > bytes)) link = &(*link)->next;
  pinned_block *block = *link;
  if (block) {
    *link = block->next;
    cached_bytes -= block->bytes;
  }
  pthread_mutex_unlock(&cache_lock);
  return block;
}

static pinned_block *pin_new_block(size_t bytes) {
  pinned_block *block = calloc(1, sizeof *block);
  if (!block) {
    error_no_memory(sizeof *block);
    return NULL;
  }
  block->bytes = bytes;
  int mode = gpu_relax_capture();
  cudaError_t error = cudaHostAlloc(&block->data, bytes, cudaHostAllocPortable);
  gpu_restore_capture(mode);
  if (error == cudaSuccess) return block;
  free(block);
  char action[64];
  snprintf(action, sizeof action, "pin %zu bytes", bytes);
  cuda_status(error, action);
  return NULL;
}

pinned_block *pinned_take(size_t bytes) {
  int index, previous;
  if (gpu_current(&index) != EXT_OK || gpu_enter(index, &previous) != EXT_OK) return NULL;
  bytes = bytes ? (bytes + PAGE_BYTES - 1) / PAGE_BYTES * PAGE_BYTES : PAGE_BYTES;
  pinned_block *block = take_cached(bytes);
  /* Pinning is slower than waiting, and a loop must not pin memory faster than it is given back. */
  if (!block && retired_bytes >= max_retired_bytes && retired_finish_ours(index) == EXT_OK)
    block = take_cached(bytes);
  if (!block) block = pin_new_block(bytes);
  if (block)
    block->retired = (gpu_retired_memory){
        .index = index, .bytes = block->bytes, .any_stream = true, .finish = give_back_retired};
  gpu_leave(index, previous);
  return block;
}
