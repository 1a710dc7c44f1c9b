/* Hands out pointers to a tensor's elements, after checking its dtype and layout. */
#include "base/dtype.h"
#include "base/error.h"
#include "tensor/tensor.h"

static ext_status check_dtype(const ext_tensor *tensor, ext_dtype expected) {
  if (tensor->dtype == expected) return EXT_OK;
  return ext_fail(EXT_WRONG_TYPE, "the tensor is %s, but %s was expected",
                  ext_dtype_name(tensor->dtype), ext_dtype_name(expected));
}

static ext_status check_contiguous(const ext_tensor *tensor) {
  if (ext_tensor_is_contiguous(tensor)) return EXT_OK;
  return ext_fail(EXT_INVALID_ARGUMENT,
                  "the tensor is not contiguous: its shape is %s and its strides %s; use "
                  "ext_tensor_contiguous, or ext_tensor_strided_data",
                  ext_shape_text(tensor).chars, text_of_dims(tensor->ndim, tensor->strides).chars);
}

static ext_status check_access(const ext_tensor *tensor, ext_dtype expected) {
  EXT_TRY(tensor_check_readable(tensor, "the tensor"));
  return check_dtype(tensor, expected);
}

static void *data_unless_failed(const ext_tensor *tensor, ext_status status, const char *function) {
  if (status == EXT_OK) return tensor->data;
  error_prefix(function);
  return NULL;
}

/* The common case, in which a read needs no further check. */
static bool is_array_of(const ext_tensor *tensor, ext_dtype dtype) {
  return tensor && tensor->data && tensor->dtype == dtype && tensor->contiguous;
}

const void *ext_tensor_strided_data(const ext_tensor *tensor, ext_dtype expected) {
  if (is_array_of(tensor, expected)) return tensor->data;
  return data_unless_failed(tensor, check_access(tensor, expected), __func__);
}

void *ext_tensor_mutable_strided_data(ext_tensor *tensor, ext_dtype expected) {
  ext_status status = check_access(tensor, expected);
  if (status == EXT_OK) status = tensor_check_writable(tensor, "the tensor");
  return data_unless_failed(tensor, status, __func__);
}

const void *ext_tensor_data(const ext_tensor *tensor, ext_dtype expected) {
  if (is_array_of(tensor, expected)) return tensor->data;
  ext_status status = check_access(tensor, expected);
  if (status == EXT_OK) status = check_contiguous(tensor);
  return data_unless_failed(tensor, status, __func__);
}

static ext_status prepare_to_write(ext_tensor *tensor, ext_dtype dtype, ext_place place) {
  EXT_TRY(tensor_check_writable(tensor, "the tensor"));
  EXT_TRY(check_contiguous(tensor));
  if (tensor->dtype == dtype && ext_place_equal(tensor->place, place))
    return tensor->data ? EXT_OK : tensor_allocate(tensor);

  ext_tensor fresh;
  EXT_TRY(tensor_init(&fresh, place, dtype, tensor->ndim, tensor->shape));
  if (tensor->borrowed || tensor->lender) {
    return ext_fail(EXT_INVALID_ARGUMENT,
                    "the tensor borrows its memory, as %s on %s, so it can't become %s on %s",
                    ext_dtype_name(tensor->dtype), text_of_place(tensor->place).chars,
                    ext_dtype_name(dtype), text_of_place(place).chars);
  }
  EXT_TRY(tensor_allocate(&fresh));
  storage_release(tensor->storage);
  tensor_assign(tensor, &fresh);
  return EXT_OK;
}

void *ext_tensor_mutable_data_on(ext_tensor *tensor, ext_dtype dtype, ext_place place) {
  return data_unless_failed(tensor, prepare_to_write(tensor, dtype, place), __func__);
}

void *ext_tensor_mutable_data(ext_tensor *tensor, ext_dtype dtype) {
  if (is_array_of(tensor, dtype) && !tensor->read_only) return tensor->data;
  ext_status status = prepare_to_write(tensor, dtype, ext_tensor_place(tensor));
  return data_unless_failed(tensor, status, __func__);
}
