/* The small functions of host.h. Each lends a host something that the library does not export. */
#include "dispatch/host.h"

ext_status ext_host_borrow(ext_tensor *tensor, const void *dltensor) {
  return tensor_from_dltensor(tensor, dltensor);
}

ext_status ext_host_borrow_versioned(ext_tensor *tensor,
                                     const struct DLManagedTensorVersioned *managed) {
  return tensor_from_versioned(tensor, managed);
}

ext_status ext_host_wrap(ext_tensor *tensor, ext_place place, ext_dtype dtype, int ndim,
                         const int64_t *shape, const int64_t *strides, void *data) {
  EXT_TRY(tensor_init(tensor, place, dtype, ndim, shape));
  if (strides || data) return tensor_point_at(tensor, data, strides);
  static const int64_t zeros[EXT_MAX_NDIM];
  layout_set_strides(tensor, zeros);
  return EXT_OK;
}

ext_status ext_host_stream(ext_place place, void **stream) {
  EXT_TRY(place_check(place));
  *stream = place_stream(place);
  return EXT_OK;
}

ext_status ext_host_describe_gpu(int index, ext_text *name, int *architecture) {
  EXT_TRY(place_check(ext_gpu(index)));
  return gpu_describe(index, name, architecture);
}

ext_text ext_host_gpu_code(const ext_op *op) { return gpu_code_text(op->library); }

ext_status ext_host_check_gpu_code(const ext_op *op, int architecture) {
  return gpu_code_check(op->library, architecture);
}

bool ext_host_is_captured(ext_place gpu, void *stream) {
  return gpu_capture_of(gpu.index, stream) != 0;
}

ext_status ext_host_keep_for_graph(const ext_tensor *tensor) {
  return gpu_is_capturing(tensor->place) ? storage_begin_export(tensor->storage) : EXT_OK;
}

ext_status ext_host_fetch(void *to, const void *from, ext_place place, size_t bytes) {
  if (place_is_gpu(place)) return gpu_copy(to, ext_cpu(), from, place, bytes);
  memcpy(to, from, bytes);
  return EXT_OK;
}

bool ext_host_finish(void) {
  gpu_stop_collecting();
  return gpu_print_lost_faults();
}
