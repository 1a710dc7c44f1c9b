/* Makes, shares and releases handles, and reads their fields. */
#include "tensor/tensor.h"

#include <stdlib.h>

#include "base/cpu.h"
#include "base/dtype.h"
#include "base/error.h"

ext_status tensor_init(ext_tensor *tensor, ext_place place, ext_dtype dtype, int ndim,
                       const int64_t *shape) {
  if (!place_same(place, (ext_place){EXT_PLACE_CPU, 0})) EXT_TRY(place_check(place));
  EXT_TRY(dtype_check(dtype));
  tensor->data = NULL;
  tensor->storage = NULL;
  tensor->lender = NULL;
  tensor->place = place;
  tensor->dtype = dtype;
  tensor->borrowed = tensor->read_only = tensor->is_number = false;
  return layout_set_shape(tensor, ndim, shape);
}

ext_status tensor_find_offset_range(const ext_tensor *tensor, int64_t *low, int64_t *high) {
  if (layout_offset_range(tensor, low, high)) return EXT_OK;
  return ext_fail(EXT_BAD_BUFFER, "the strides %s of shape %s overflow 64 bits",
                  text_of_dims(tensor->ndim, tensor->strides).chars, ext_shape_text(tensor).chars);
}

static ext_status check_reach(const ext_tensor *tensor, const void *data) {
  int64_t low, high;
  EXT_TRY(tensor_find_offset_range(tensor, &low, &high));
  if ((uintptr_t)(-low * dtype_table[tensor->dtype].size) < (uintptr_t)data) return EXT_OK;
  return ext_fail(EXT_BAD_BUFFER, "the strides %s of shape %s reach below address 0",
                  text_of_dims(tensor->ndim, tensor->strides).chars, ext_shape_text(tensor).chars);
}

ext_status tensor_point_at(ext_tensor *tensor, void *data, const int64_t *strides) {
  static _Alignas(CACHE_LINE) char nothing[1];
  tensor->borrowed = true;
  if (tensor->size == 0) {
    tensor->data = data ? data : nothing;
    return EXT_OK;
  }
  if (!data)
    return ext_fail(EXT_BAD_BUFFER, "the data is NULL, but the shape is %s",
                    ext_shape_text(tensor).chars);
  if (strides) layout_set_strides(tensor, strides);
  if (!tensor->contiguous) EXT_TRY(check_reach(tensor, data));
  tensor->data = data;
  return EXT_OK;
}

ext_tensor *tensor_new_handle(const ext_tensor *fields) {
  ext_tensor *tensor = malloc(sizeof *tensor);
  if (!tensor) {
    error_no_memory(sizeof *tensor);
    return NULL;
  }
  tensor_assign(tensor, fields);
  tensor->lender = NULL;
  storage_retain(tensor->storage);
  return tensor;
}

ext_status tensor_allocate(ext_tensor *tensor) {
  if (tensor->lender) return tensor->lender->lend(tensor->lender);
  storage *fresh = storage_allocate(tensor->place, tensor_bytes(tensor));
  if (!fresh) return ext_last_status();
  storage_release(tensor->storage);
  tensor->storage = fresh;
  tensor->data = fresh->owned;
  tensor->borrowed = tensor->read_only = false;
  return EXT_OK;
}

ext_status tensor_check_readable(const ext_tensor *tensor, const char *name) {
  if (!tensor) return ext_fail(EXT_INVALID_ARGUMENT, "%s is NULL", name);
  if (tensor->data) return EXT_OK;
  return ext_fail(EXT_INVALID_ARGUMENT,
                  "%s, of shape %s, is not allocated yet; call ext_tensor_mutable_data first", name,
                  ext_shape_text(tensor).chars);
}

ext_status tensor_check_writable(const ext_tensor *tensor, const char *name) {
  if (!tensor) return ext_fail(EXT_INVALID_ARGUMENT, "%s is NULL", name);
  if (tensor->read_only) return ext_fail(EXT_BAD_BUFFER, "%s is read-only", name);
  if (tensor->contiguous || !layout_overlaps_itself(tensor)) return EXT_OK;
  return ext_fail(EXT_INVALID_ARGUMENT, "%s overlaps itself: its shape is %s and its strides %s",
                  name, ext_shape_text(tensor).chars,
                  text_of_dims(tensor->ndim, tensor->strides).chars);
}

ext_tensor *ext_tensor_new(ext_place place, ext_dtype dtype, int ndim, const int64_t *shape) {
  ext_tensor fields;
  if (tensor_init(&fields, place, dtype, ndim, shape) == EXT_OK) return tensor_new_handle(&fields);
  error_prefix(__func__);
  return NULL;
}

ext_tensor *tensor_adopt(ext_tensor *fields, void (*deleter)(void *), void *owner) {
  ext_tensor *tensor = fields ? tensor_new_handle(fields) : NULL;
  if (tensor) tensor->storage = storage_borrow(tensor->place, tensor_bytes(tensor), deleter, owner);
  if (tensor && tensor->storage) return tensor;
  free(tensor);
  if (deleter) deleter(owner);
  return NULL;
}

ext_tensor *ext_tensor_wrap(ext_place place, ext_dtype dtype, int ndim, const int64_t *shape,
                            ext_memory memory) {
  ext_tensor fields;
  bool valid = tensor_init(&fields, place, dtype, ndim, shape) == EXT_OK &&
               tensor_point_at(&fields, memory.data, memory.strides) == EXT_OK;
  if (!valid) error_prefix(__func__);
  fields.read_only = memory.read_only;
  return tensor_adopt(valid ? &fields : NULL, memory.deleter, memory.owner);
}

static bool is_given(const ext_tensor *tensor, const char *function) {
  if (!tensor) error_null(function, "the tensor");
  return tensor != NULL;
}

ext_tensor *ext_tensor_share(const ext_tensor *tensor) {
  return is_given(tensor, __func__) ? tensor_new_handle(tensor) : NULL;
}

void ext_tensor_release(ext_tensor *tensor) {
  if (!tensor) return;
  storage_release(tensor->storage);
  free(tensor);
}

ext_place ext_tensor_place(const ext_tensor *tensor) {
  return is_given(tensor, __func__) ? tensor->place : ext_cpu();
}
ext_dtype ext_tensor_dtype(const ext_tensor *tensor) {
  return is_given(tensor, __func__) ? tensor->dtype : EXT_NO_DTYPE;
}
int ext_tensor_ndim(const ext_tensor *tensor) {
  return is_given(tensor, __func__) ? tensor->ndim : 0;
}

static bool has_numbers(const ext_tensor *tensor, const char *function) {
  if (tensor && tensor->has_symbols) layout_pin(tensor);
  return is_given(tensor, function);
}

int64_t ext_tensor_size(const ext_tensor *tensor) {
  return has_numbers(tensor, __func__) ? tensor->size : 0;
}
const int64_t *ext_tensor_shape(const ext_tensor *tensor) {
  return has_numbers(tensor, __func__) ? tensor->shape : NULL;
}
const int64_t *ext_tensor_strides(const ext_tensor *tensor) {
  return has_numbers(tensor, __func__) ? tensor->strides : NULL;
}
void *ext_tensor_stream(const ext_tensor *tensor) {
  return is_given(tensor, __func__) ? place_stream(tensor->place) : NULL;
}

bool ext_tensor_is_contiguous(const ext_tensor *tensor) {
  return has_numbers(tensor, __func__) && tensor->contiguous;
}

ext_text ext_shape_text(const ext_tensor *tensor) {
  return tensor ? text_of_dims(tensor->ndim, tensor->shape) : (ext_text){"NULL"};
}
