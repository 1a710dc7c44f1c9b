/* Allocates and frees storage, and keeps its uses in order across streams and CUDA graphs. */
#include "tensor/storage.h"

#include <stdlib.h>

#include "base/cpu.h"
#include "base/error.h"

static storage *new_storage(ext_place place, size_t bytes) {
  if (place_is_gpu(place)) gpu_help_collect();
  storage *s = malloc(sizeof *s);
  if (!s) return error_no_memory(sizeof *s), NULL;
  *s = (storage){.references = 1, .place = place, .stream = place_stream(place), .bytes = bytes};
  return s;
}

/* cudaStreamPerThread can't be a home stream: it means a different stream on each thread, and
 * another thread may use or free the storage. So a real stream, the proxy, takes its place. */
static ext_status give_proxy_if_needed(storage *s) {
  if (s->stream != PER_THREAD_STREAM || s->made_in) return EXT_OK;
  void *proxy;
  EXT_TRY(gpu_proxy_stream(s->place.index, &proxy));
  EXT_TRY(gpu_order(s->place.index, proxy, s->stream));
  s->stream = proxy;
  s->has_proxy = true;
  return EXT_OK;
}

static void release_from_graph(void *s) { storage_release(s); }

/* A graph's kernels go on using the memory for as long as anyone may replay it. */
static ext_status tie_to_graph(storage *s, uint64_t capture) {
  if (!capture || s->tied_to == capture || !(s->owned || s->deleter)) return EXT_OK;
  s->references++;
  ext_status status =
      gpu_tie_to_graph(s->place.index, place_stream(s->place), release_from_graph, s);
  if (status != EXT_OK) {
    s->references--;
    return status;
  }
  s->tied_to = capture;
  s->has_unknown_users = true;
  return EXT_OK;
}

static uint64_t current_capture(const storage *s) {
  return place_is_gpu(s->place) ? gpu_capture_of(s->place.index, place_stream(s->place)) : 0;
}

storage *storage_borrow(ext_place place, size_t bytes, void (*deleter)(void *), void *owner) {
  storage *s = new_storage(place, bytes);
  if (!s || give_proxy_if_needed(s) != EXT_OK) return free(s), NULL;
  s->deleter = deleter;
  s->owner = owner;
  return s;
}

static ext_status settle_on_gpu(storage *s) {
  uint64_t capture = current_capture(s);
  bool has_pool = gpu_has_pool(s->place.index);
  if (has_pool) s->made_in = capture;
  EXT_TRY(give_proxy_if_needed(s));
  if (has_pool) return EXT_OK;
  s->has_unknown_users = true; /* so that it is freed only when idle, and by the collector */
  return tie_to_graph(s, capture);
}

storage *storage_allocate(ext_place place, size_t bytes) {
  storage *s = new_storage(place, bytes);
  if (!s) return NULL;
  s->owned =
      place_is_gpu(place) ? gpu_allocate(place.index, s->stream, bytes) : cpu_allocate(bytes);
  if (!s->owned) return free(s), NULL;
  if (!place_is_gpu(place) || settle_on_gpu(s) == EXT_OK) return s;
  storage_release(s);
  return NULL; /* NOLINT(clang-analyzer-unix.Malloc): that was its only reference */
}

storage *storage_retain(storage *s) {
  if (s) s->references++;
  return s;
}

static void destroy_idle(gpu_retired_memory *retired) {
  storage *s = (storage *)retired;
  if (s->deleter) s->deleter(s->owner);
  if (s->owned && place_is_gpu(s->place)) {
    gpu_free_idle(s->place.index, s->owned, s->bytes);
  } else {
    free(s->owned);
  }
  free(s);
}

/* A free is ordered on the storage's stream. But a graph may free only what it allocated. */
static bool can_free_on_stream(const storage *s) {
  if (!s->owned || s->has_unknown_users) return false;
  if (s->made_in && s->made_in == gpu_capture_of(s->place.index, s->stream)) return true;
  return !gpu_stream_is_capturing(s->place.index, s->stream);
}

void storage_release(storage *s) {
  if (!s || --s->references > 0) return;
  if (!place_is_gpu(s->place) || !(s->owned || s->deleter)) {
    destroy_idle(&s->retired);
    return;
  }
  /* The thread may have launched kernels of its own on the stream that made the storage. */
  if (s->has_proxy && !s->has_unknown_users &&
      gpu_order(s->place.index, s->stream, PER_THREAD_STREAM) != EXT_OK)
    s->has_unknown_users = true;
  if (can_free_on_stream(s)) {
    gpu_free(s->place.index, s->stream, s->owned, s->bytes);
    free(s);
    return;
  }
  s->retired = (gpu_retired_memory){.index = s->place.index,
                                    .bytes = s->bytes,
                                    .stream = s->stream,
                                    .any_stream = s->has_unknown_users,
                                    .is_foreign = !s->owned,
                                    .finish = destroy_idle};
  gpu_retire(&s->retired);
}

ext_status storage_freeze(storage *s) {
  if (place_is_gpu(s->place)) EXT_TRY(gpu_wait(s->place.index, s->stream));
  s->frozen = true;
  s->has_unknown_users = true;
  return EXT_OK;
}

static ext_status order(const storage *s, bool beginning) {
  void *current = s ? place_stream(s->place) : NULL;
  if (!s || current == s->stream || s->frozen) return EXT_OK;
  return gpu_order(s->place.index, beginning ? current : s->stream,
                   beginning ? s->stream : current);
}

ext_status storage_begin_use(storage *s) {
  if (!s || !place_is_gpu(s->place)) return EXT_OK;
  uint64_t capture = current_capture(s);
  if (capture != s->made_in) EXT_TRY(tie_to_graph(s, capture));
  return order(s, true);
}

ext_status storage_begin_export(storage *s) {
  if (!s) return EXT_OK;
  EXT_TRY(tie_to_graph(s, current_capture(s)));
  EXT_TRY(order(s, true));
  s->has_unknown_users = true;
  return EXT_OK;
}

ext_status storage_end_use(const storage *s) {
  ext_status status = order(s, false);
  /* Or its own stream might free it, or any other tensor of the call, under the work. */
  if (status != EXT_OK) gpu_wait(s->place.index, place_stream(s->place));
  return status;
}
