/* Tensors in page-locked CPU memory. */
#include "base/error.h"
#include "tensor/tensor.h"

static void retire(void *block) { pinned_retire(block); }

static ext_status pin(ext_tensor *fields, pinned_block **block) {
  if (ext_gpu_count() == 0)
    return ext_fail(EXT_RUNTIME_ERROR, "no memory can be pinned, as there is no GPU: %s",
                    gpu_absence());
  *block = pinned_take(tensor_bytes(fields));
  return *block ? tensor_point_at(fields, pinned_data(*block), NULL) : ext_last_status();
}

ext_tensor *ext_tensor_new_pinned(ext_dtype dtype, int ndim, const int64_t *shape) {
  ext_tensor fields;
  pinned_block *block = NULL;
  if (tensor_init(&fields, ext_cpu(), dtype, ndim, shape) == EXT_OK &&
      pin(&fields, &block) == EXT_OK)
    return tensor_adopt(&fields, retire, block);
  error_prefix(__func__);
  return NULL;
}
