/* Places (the CPU, or one GPU), and each thread's current stream on each GPU. */
#include "base/error.h"
#include "cuda/gpu.h"

static _Thread_local void *current_streams[MAX_GPUS];

ext_place ext_cpu(void) { return (ext_place){EXT_PLACE_CPU, 0}; }
ext_place ext_gpu(int index) { return (ext_place){EXT_PLACE_GPU, index}; }
bool ext_place_equal(ext_place a, ext_place b) { return place_same(a, b); }

ext_status place_check(ext_place place) {
  if (place.kind == EXT_PLACE_CPU && place.index == 0) return EXT_OK;
  if (!place_is_gpu(place)) {
    return ext_fail(EXT_INVALID_ARGUMENT,
                    "kind %d with index %d is not a place; use ext_cpu or ext_gpu", (int)place.kind,
                    place.index);
  }
  int count = ext_gpu_count();
  if (count == 0) {
    return ext_fail(EXT_INVALID_ARGUMENT, "cuda:%d is not available, as there is no GPU: %s",
                    place.index, gpu_absence());
  }
  if (place.index < 0 || place.index >= count) {
    return ext_fail(EXT_INVALID_ARGUMENT, "cuda:%d is not available: the last GPU is cuda:%d",
                    place.index, count - 1);
  }
  return EXT_OK;
}

void *place_stream(ext_place place) {
  return place_is_gpu(place) ? current_streams[place.index] : NULL;
}

ext_status ext_set_stream(ext_place gpu, void *stream) {
  EXT_TRY(place_check(gpu));
  if (!place_is_gpu(gpu))
    return ext_fail(EXT_INVALID_ARGUMENT, "%s: the CPU has no streams", __func__);
  /* The legacy default stream has two handles, NULL and cudaStreamLegacy, which is 1. Streams are
   * compared by their handles, so only NULL is stored. */
  current_streams[(unsigned)gpu.index] = (uintptr_t)stream == 1 ? NULL : stream;
  return EXT_OK;
}
