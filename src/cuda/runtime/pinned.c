/* Page-locked CPU memory. Locking takes far longer than a copy, and unlocking waits for the GPU, so
 * freed blocks are kept for the next request. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "base/error.h"
#include "cuda/runtime/runtime.h"

enum { PAGE = 4096 };
static const size_t most_kept = (size_t)1 << 30; /* as the system can neither swap nor reclaim it */
static const size_t most_retired = (size_t)256 << 20;

struct pinned_block {
  gpu_retiree retiree; /* first, so that its callback can find the rest */
  void *data;
  size_t bytes;
  pinned_block *next;
};

static pthread_mutex_t kept_lock = PTHREAD_MUTEX_INITIALIZER;
static pinned_block *kept; /* the latest first */
static size_t kept_bytes;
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
  pthread_mutex_lock(&kept_lock);
  pinned_block *oldest = NULL;
  if (kept_bytes > limit) {
    pinned_block **link = &kept;
    for (kept_bytes = 0; kept_bytes + (*link)->bytes <= limit; link = &(*link)->next)
      kept_bytes += (*link)->bytes;
    oldest = *link;
    *link = NULL;
  }
  pthread_mutex_unlock(&kept_lock);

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
  pthread_mutex_lock(&kept_lock);
  block->next = kept;
  kept = block;
  kept_bytes += block->bytes;
  pthread_mutex_unlock(&kept_lock);
  pinned_keep_at_most(most_kept);
}

static void give_back_retired(gpu_retiree *retiree) {
  retired_bytes -= retiree->bytes;
  pinned_give_back((pinned_block *)retiree);
}

void pinned_retire(pinned_block *block) {
  retired_bytes += block->bytes;
  gpu_retire(&block->retiree);
}

static pinned_block *find_kept(size_t bytes) {
  pthread_mutex_lock(&kept_lock);
  pinned_block **link = &kept;
  while (*link && ((*link)->bytes < bytes || (*link)->bytes / 2 > bytes)) link = &(*link)->next;
  pinned_block *block = *link;
  if (block) {
    *link = block->next;
    kept_bytes -= block->bytes;
  }
  pthread_mutex_unlock(&kept_lock);
  return block;
}

static pinned_block *lock_pages(size_t bytes) {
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
  bytes = bytes ? (bytes + PAGE - 1) / PAGE * PAGE : PAGE;
  pinned_block *block = find_kept(bytes);
  /* Locking is slower than waiting, and a loop must not lock faster than the collector unlocks. */
  if (!block && retired_bytes >= most_retired && retirees_free_ours(index) == EXT_OK)
    block = find_kept(bytes);
  if (!block) block = lock_pages(bytes);
  if (block)
    block->retiree = (gpu_retiree){
        .index = index, .bytes = block->bytes, .any_stream = true, .finish = give_back_retired};
  gpu_leave(index, previous);
  return block;
}
