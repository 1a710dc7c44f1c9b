/* Scratch memory on a GPU, from a session's allocator.
 *
 * A call returns while its kernels are still queued, so its scratch can't go back to that
 * allocator, which might give it to a Run on another stream. It is kept for later calls on the same
 * stream, of any node, until the session ends; a CUDA graph needs it for that long anyway. ONNX
 * Runtime has a function that does as much, KernelContext_GetScratchBuffer, but it aborts when
 * memory runs out. */
#include <pthread.h>

#include "hosts/onnx/onnx.h"

typedef struct buffer {
  struct buffer *next;
  void *data, *stream;
  size_t bytes;
  const void *user; /* the call that has it, or NULL */
} buffer;

struct onnx_scratch {
  onnx_scratch *next;
  const OrtApi *api;
  OrtAllocator *allocator;
  const OrtMemoryInfo *memory; /* belongs to the allocator, so its address identifies that */
  int nodes;
  buffer *buffers;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static onnx_scratch *open_ones;

/* Finds or makes the scratch of the session that has this allocator, which it takes over. */
static onnx_scratch *join(const OrtApi *api, OrtAllocator *allocator, const OrtMemoryInfo *memory) {
  pthread_mutex_lock(&lock);
  onnx_scratch *scratch = open_ones;
  while (scratch && scratch->memory != memory) scratch = scratch->next;
  onnx_scratch *made = scratch ? NULL : malloc(sizeof *made);
  if (made) {
    *made = (onnx_scratch){open_ones, api, allocator, memory, 0, NULL};
    open_ones = scratch = made;
  } else {
    api->ReleaseAllocator(allocator);
  }
  if (scratch) scratch->nodes++;
  pthread_mutex_unlock(&lock);
  return scratch;
}

ext_status onnx_scratch_open(const OrtApi *api, const OrtKernelInfo *info, onnx_scratch **scratch,
                             ext_place *gpu) {
  OrtAllocator *allocator;
  const OrtMemoryInfo *memory;
  int index = 0;
  ONNX_TRY(api, KernelInfoGetAllocator(info, OrtMemTypeDefault, &allocator));
  ext_status status = onnx_check(api, api->AllocatorGetInfo(allocator, &memory));
  if (status == EXT_OK) status = onnx_check(api, api->MemoryInfoGetId(memory, &index));
  if (status != EXT_OK) return api->ReleaseAllocator(allocator), status;
  *gpu = ext_gpu(index);
  *scratch = join(api, allocator, memory);
  return *scratch ? EXT_OK : ext_fail(EXT_OUT_OF_MEMORY, "there is no memory for a kernel");
}

void onnx_scratch_close(onnx_scratch *scratch) {
  pthread_mutex_lock(&lock);
  bool is_last = --scratch->nodes == 0;
  onnx_scratch **link = &open_ones;
  while (*link != scratch) link = &(*link)->next;
  if (is_last) *link = scratch->next;
  pthread_mutex_unlock(&lock);
  if (!is_last) return;

  const OrtApi *api = scratch->api;
  for (buffer *next; scratch->buffers; scratch->buffers = next) {
    next = scratch->buffers->next;
    onnx_succeeded(api, api->AllocatorFree(scratch->allocator, scratch->buffers->data));
    free(scratch->buffers);
  }
  api->ReleaseAllocator(scratch->allocator);
  free(scratch);
}

static buffer *smallest_that_fits(const onnx_scratch *scratch, const void *stream, size_t bytes) {
  buffer *best = NULL;
  for (buffer *each = scratch->buffers; each; each = each->next) {
    bool fits = !each->user && each->stream == stream && each->bytes >= bytes;
    if (fits && (!best || each->bytes < best->bytes)) best = each;
  }
  return best;
}

/* Sizes are powers of two, so that inputs which grow bit by bit leave few buffers behind. */
static buffer *add_buffer(onnx_scratch *scratch, void *stream, size_t bytes) {
  const OrtApi *api = scratch->api;
  buffer *made = malloc(sizeof *made);
  if (!made) return ext_fail(EXT_OUT_OF_MEMORY, "there is no memory to keep scratch"), NULL;
  *made = (buffer){.next = scratch->buffers, .stream = stream, .bytes = 1 << 16};
  while (made->bytes < bytes) made->bytes *= 2;
  if (onnx_check(api, api->AllocatorAlloc(scratch->allocator, made->bytes, &made->data)) == EXT_OK)
    return scratch->buffers = made;
  ext_fail(EXT_OUT_OF_MEMORY, "ONNX Runtime could not allocate %zu bytes of scratch: %s",
           made->bytes, ext_last_error());
  free(made);
  return NULL;
}

ext_status onnx_scratch_take(onnx_scratch *scratch, const void *user, void *stream, size_t bytes,
                             void **data) {
  pthread_mutex_lock(&lock);
  buffer *found = smallest_that_fits(scratch, stream, bytes);
  if (!found) found = add_buffer(scratch, stream, bytes);
  if (found) found->user = user, *data = found->data;
  pthread_mutex_unlock(&lock);
  return found ? EXT_OK : EXT_OUT_OF_MEMORY;
}

void onnx_scratch_give_back(onnx_scratch *scratch, const void *user) {
  pthread_mutex_lock(&lock);
  for (buffer *each = scratch->buffers; each; each = each->next) {
    if (each->user == user) each->user = NULL;
  }
  pthread_mutex_unlock(&lock);
}
