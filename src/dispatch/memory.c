/* Memory that lasts for one call: the arena for small bookkeeping, a kernel's scratch, and
 * temporary tensors. All of it is freed when the call ends. */
#include <stdlib.h>

#include "base/cpu.h"
#include "dispatch/call.h"

/* The block's own fields take the first cache line, and the caller gets the rest. */
static call_block *add_block(ext_call *call, size_t bytes) {
  call_block *block = cpu_allocate(bytes < SIZE_MAX / 2 ? bytes + CACHE_LINE : bytes);
  if (!block) return NULL;
  *block = (call_block){.next = call->blocks};
  return call->blocks = block;
}

static void *allocate_block(ext_call *call, size_t bytes) {
  call_block *block = add_block(call, bytes);
  return block ? (char *)block + CACHE_LINE : NULL;
}

bool call_grow_arena(ext_call *call, size_t bytes) {
  /* Large enough that a list of tensors takes a few blocks, and not one each. */
  const size_t least = 32 << 10;
  if (bytes < least) bytes = least;
  call->spare = allocate_block(call, bytes);
  call->spare_bytes = call->spare ? bytes : 0;
  return call->spare != NULL;
}

ext_status call_check_thread(const ext_call *call) {
  if (call->thread == &error_count) return EXT_OK;
  return ext_fail(EXT_RUNTIME_ERROR, "only the thread that entered a kernel may ask for memory");
}

ext_status call_ask_host(ext_call *call, const ext_tensor *layout, int output, int64_t entry,
                         void **data) {
  if (call->paused) call->host->resume(call->host);
  ext_status status = call->host->allocate(call->host, layout, output, entry, data);
  if (call->paused) call->host->pause(call->host);
  return status;
}

static void *allocate_on_place(ext_call *call, size_t bytes) {
  if (call->host->allocate && (place_is_gpu(call->place) || call->host->allocates_cpu_scratch)) {
    ext_tensor layout;
    void *data = NULL;
    int64_t size = bytes ? (int64_t)bytes : 1;
    if (tensor_init(&layout, call->place, EXT_UINT8, 1, &size) != EXT_OK) return NULL;
    return call_ask_host(call, &layout, HOST_SCRATCH, 0, &data) == EXT_OK ? data : NULL;
  }
  if (!place_is_gpu(call->place)) return allocate_block(call, bytes);
  call_block *block = add_block(call, 0);
  if (!block) return NULL;
  block->on_gpu = storage_allocate(call->place, bytes);
  return block->on_gpu ? block->on_gpu->owned : NULL;
}

void *ext_scratch(ext_call *call, size_t bytes) {
  if (!call) return FAIL_NULL(EXT_INVALID_ARGUMENT, "%s: the call is NULL", __func__);
  void *data = call_check_thread(call) == EXT_OK ? allocate_on_place(call, bytes) : NULL;
  if (!data) call_note_failure(call);
  return data;
}

ext_tensor *call_copy_fields(ext_call *call, const ext_tensor *tensor) {
  ext_tensor *copy = call_allocate(call, sizeof *copy);
  if (copy) tensor_assign(copy, tensor);
  return copy;
}

ext_tensor *call_temporary(ext_call *call, const ext_tensor *like, bool copy_values) {
  ext_tensor *temporary = call_allocate(call, sizeof *temporary);
  if (!temporary ||
      tensor_init(temporary, like->place, like->dtype, like->ndim, like->shape) != EXT_OK)
    return NULL;
  temporary->borrowed = true;
  temporary->data =
      place_is_gpu(like->place) == place_is_gpu(call->place)
          ? allocate_on_place(call, tensor_bytes(like))
          : allocate_block(call, tensor_bytes(like)); /* a scalar that goes with a GPU */
  if (!temporary->data || (copy_values && tensor_copy(temporary, like) != EXT_OK)) return NULL;
  return temporary;
}

void call_free_memory(ext_call *call) {
  while (call->blocks) {
    call_block *block = call->blocks;
    call->blocks = block->next;
    storage_release(block->on_gpu);
    free(block);
  }
}
