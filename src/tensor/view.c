/* Reshapes and views: other shapes and strides over the same storage. */
#include <inttypes.h>

#include "base/dtype.h"
#include "base/error.h"
#include "tensor/tensor.h"

/* Gives `result` the shape, with a -1 in it replaced so that the size is `tensor`'s. */
static ext_status infer_shape(const ext_tensor *tensor, int ndim, const int64_t *shape,
                              ext_tensor *result) {
  if (ndim < 0 || ndim > EXT_MAX_NDIM || !shape) return layout_set_shape(result, ndim, shape);
  int64_t dims[EXT_MAX_NDIM] = {0};
  int unknown = -1;
  for (int d = 0; d < ndim; d++) {
    if (shape[d] < -1 || (shape[d] == -1 && unknown >= 0)) {
      return ext_fail(EXT_INVALID_ARGUMENT,
                      "the shape %s may have one -1, and no other negative dim",
                      text_of_dims(ndim, shape).chars);
    }
    if (shape[d] == -1) unknown = d;
    dims[d] = shape[d] == -1 ? 1 : shape[d];
  }
  EXT_TRY(layout_set_shape(result, ndim, dims));
  if (unknown < 0) return EXT_OK;
  if (result->size == 0 || tensor->size % result->size != 0) {
    return ext_fail(EXT_INVALID_ARGUMENT,
                    "no single value for the -1 in %s gives the %" PRId64 " elements of %s",
                    text_of_dims(ndim, shape).chars, tensor->size, ext_shape_text(tensor).chars);
  }
  dims[unknown] = tensor->size / result->size;
  return layout_set_shape(result, ndim, dims);
}

static ext_status reshape(ext_tensor *tensor, int ndim, const int64_t *shape) {
  if (!tensor) return ext_fail(EXT_INVALID_ARGUMENT, "the tensor is NULL");
  ext_tensor result;
  tensor_assign(&result, tensor);
  EXT_TRY(infer_shape(tensor, ndim, shape, &result));
  if (tensor->lender && tensor->data && !layout_same_shape(tensor, &result)) {
    return ext_fail(EXT_RUNTIME_ERROR,
                    "the output has its memory already, so it can't go from %s to %s; reshape it "
                    "before ext_tensor_mutable_data, and work in scratch until its size is known",
                    ext_shape_text(tensor).chars, ext_shape_text(&result).chars);
  }
  if (result.size == tensor->size) {
    if (!layout_reshape(tensor, &result)) {
      return ext_fail(
          EXT_INVALID_ARGUMENT,
          "shape %s with strides %s can't be seen as %s; make the tensor contiguous first",
          ext_shape_text(tensor).chars, text_of_dims(tensor->ndim, tensor->strides).chars,
          ext_shape_text(&result).chars);
    }
  } else if (tensor->borrowed) {
    return ext_fail(EXT_INVALID_ARGUMENT,
                    "the tensor borrows its memory, so its size can't change from %s to %s",
                    ext_shape_text(tensor).chars, ext_shape_text(&result).chars);
  } else {
    storage_release(result.storage);
    result.storage = NULL;
    result.data = NULL;
  }
  tensor_assign(tensor, &result);
  return EXT_OK;
}

ext_status ext_tensor_reshape(ext_tensor *tensor, int ndim, const int64_t *shape) {
  return reshape(tensor, ndim, shape) == EXT_OK ? EXT_OK : error_prefix("reshape");
}

static ext_status make_view(const ext_tensor *tensor, int ndim, const int64_t *shape,
                            const int64_t *strides, int64_t offset, ext_tensor *view) {
  EXT_TRY(tensor_check_readable(tensor, "the tensor"));
  tensor_assign(view, tensor);
  EXT_TRY(layout_set_shape(view, ndim, shape));
  if (ndim > 0 && !strides) return ext_fail(EXT_INVALID_ARGUMENT, "the strides are NULL");
  if (view->size == 0) return EXT_OK;

  int64_t low, high, view_low, view_high;
  layout_set_strides(view, strides);
  EXT_TRY(tensor_find_offset_range(view, &view_low, &view_high));
  if (tensor->size == 0 || !layout_offset_range(tensor, &low, &high) || offset < low - view_low ||
      offset > high - view_high) {
    return ext_fail(EXT_OUT_OF_RANGE,
                    "shape %s with strides %s at offset %" PRId64
                    " reaches outside the tensor, of shape %s",
                    ext_shape_text(view).chars, text_of_dims(ndim, strides).chars, offset,
                    ext_shape_text(tensor).chars);
  }
  view->data += offset * dtype_table[view->dtype].size;
  return EXT_OK;
}

ext_tensor *ext_tensor_view(const ext_tensor *tensor, int ndim, const int64_t *shape,
                            const int64_t *strides, int64_t offset) {
  ext_tensor view;
  if (make_view(tensor, ndim, shape, strides, offset, &view) == EXT_OK)
    return tensor_new_handle(&view);
  error_prefix(__func__);
  return NULL;
}
