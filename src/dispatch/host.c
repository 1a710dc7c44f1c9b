#include "dispatch/host.h"

ext_status ext_host_borrow(ext_tensor *tensor, const void *dltensor) {
  return tensor_from_dltensor(tensor, dltensor);
}

ext_status ext_host_borrow_versioned(ext_tensor *tensor,
                                     const struct DLManagedTensorVersioned *managed) {
  return tensor_from_versioned(tensor, managed);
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
