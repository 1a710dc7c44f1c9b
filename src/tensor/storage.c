#include "tensor/storage.h"

#include <stdlib.h>

#include "base/cpu.h"
#include "base/error.h"

storage *storage_borrow(ext_place place, void (*deleter)(void *), void *owner) {
  storage *s = malloc(sizeof *s);
  if (!s) {
    error_no_memory(sizeof *s);
    return NULL;
  }
  *s = (storage){.references = 1,
                 .place = place,
                 .stream = place_stream(place),
                 .deleter = deleter,
                 .owner = owner};
  return s;
}

storage *storage_allocate(ext_place place, size_t bytes) {
  storage *s = storage_borrow(place, NULL, NULL);
  if (!s) return NULL;
  s->owned =
      place_is_gpu(place) ? gpu_allocate(place.index, s->stream, bytes) : cpu_allocate(bytes);
  if (!s->owned) {
    free(s);
    return NULL;
  }
  s->owned_bytes = bytes;
  s->made_in_capture = place_is_gpu(place) && gpu_is_capturing(s->stream);
  return s;
}

storage *storage_retain(storage *s) {
  if (s) s->references++;
  return s;
}

static void destroy(storage *s) {
  if (s->deleter) s->deleter(s->owner);
  if (s->owned && place_is_gpu(s->place)) {
    gpu_free(s->place.index, s->stream, s->owned, s->owned_bytes);
  } else {
    free(s->owned);
  }
  free(s);
}

static void destroy_retired(gpu_retiree *retiree) {
  storage *s = (storage *)retiree;
  s->stream = place_stream(s->place); /* all work on it is done, and its own stream may be gone */
  destroy(s);
}

static bool may_be_in_use(const storage *s) {
  if (!place_is_gpu(s->place)) return false;
  if (!s->owned) return s->deleter != NULL;
  /* A free is ordered on the stream. But a graph may free only what it allocated. */
  return s->exported || (!s->made_in_capture && gpu_is_capturing(s->stream));
}

void storage_release(storage *s) {
  if (!s || --s->references > 0) return;
  if (!may_be_in_use(s)) {
    destroy(s);
    return;
  }
  s->retiree = (gpu_retiree){.index = s->place.index,
                             .stream = s->stream,
                             .any_stream = s->exported,
                             .finish = destroy_retired};
  gpu_retire(&s->retiree);
}

ext_status storage_freeze(storage *s) {
  if (place_is_gpu(s->place)) EXT_TRY(gpu_wait(s->place.index, s->stream));
  s->frozen = true;
  s->exported = true; /* as with an export, we won't know its readers */
  return EXT_OK;
}

static ext_status order(const storage *s, bool beginning) {
  void *current = s ? place_stream(s->place) : NULL;
  if (!s || current == s->stream || s->frozen) return EXT_OK;
  return gpu_order(s->place.index, beginning ? current : s->stream,
                   beginning ? s->stream : current);
}

ext_status storage_begin_use(const storage *s) { return order(s, true); }

ext_status storage_end_use(const storage *s) {
  ext_status status = order(s, false);
  /* Or its own stream might free it, or any other tensor of the call, under the work. */
  if (status != EXT_OK) gpu_wait(s->place.index, place_stream(s->place));
  return status;
}
