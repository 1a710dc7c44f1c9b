/* Stands in for runtime/ in a build without CUDA. No GPU place passes place_check there, so only
 * the first few functions are ever called. The others exist so that the library links. */
#include "cuda/gpu.h"

int ext_gpu_count(void) { return 0; }
const char *gpu_absence(void) { return "ext_tensor was built without CUDA"; }
ext_status ext_synchronize(void) { return EXT_OK; }
ext_status ext_release_cached_memory(void) { return EXT_OK; }
void gpu_stop_collecting(void) {}
bool gpu_print_lost_faults(void) { return false; }

#pragma GCC diagnostic ignored "-Wunused-parameter"

bool gpu_begin_range(const char *library, const char *op) { return false; }
void gpu_find_owner(const void *managed, int *index) {}

static ext_status refuse(void) { return ext_fail(EXT_RUNTIME_ERROR, "%s", gpu_absence()); }

ext_status gpu_enter(int index, int *previous) { return refuse(); }
void gpu_end_range(void) {}
void gpu_leave(int index, int previous) {}
ext_status gpu_describe(int index, ext_text *name, int *architecture) { return refuse(); }
ext_status gpu_launch_status(void) { return refuse(); }
ext_status gpu_order(int index, void *stream, void *other) { return refuse(); }
ext_status gpu_wait(int index, void *stream) { return refuse(); }
ext_status gpu_proxy_stream(int index, void **stream) { return refuse(); }
uint64_t gpu_capture_of(int index, void *stream) { return 0; }
bool gpu_stream_is_capturing(int index, void *stream) { return false; }
int gpu_relax_capture(void) { return 0; }
void gpu_restore_capture(int mode) {}
bool gpu_has_pool(int index) { return false; }
void *gpu_allocate(int index, void *stream, size_t bytes) { return refuse(), NULL; }
void gpu_free(int index, void *stream, void *data, size_t bytes) {}
void gpu_free_idle(int index, void *data, size_t bytes) {}
pinned_block *pinned_take(size_t bytes) { return NULL; }
void *pinned_data(const pinned_block *block) { return NULL; }
void pinned_retire(pinned_block *block) {}
void gpu_retire(gpu_retired_memory *retired) { retired->finish(retired); }
void gpu_help_collect(void) {}
ext_status gpu_raise_fault(ext_place gpu) { return refuse(); }
ext_status gpu_check_if_asked(ext_place gpu, bool is_asked) { return refuse(); }

ext_status gpu_tie_to_graph(int index, void *stream, void (*release)(void *), void *object) {
  return refuse();
}

ext_status gpu_copy(void *to, ext_place to_place, const void *from, ext_place from_place,
                    size_t bytes) {
  return refuse();
}

ext_status gpu_open_fault_sink(ext_place gpu, const char *op, ext_fault_describer *describe,
                               ext_fault_sink *sink) {
  return refuse();
}
