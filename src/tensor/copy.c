/* Copies that keep the dtype, within a place and between places. */
#include "base/error.h"
#include "tensor/tensor.h"

loop_operand *tensor_add_to_loop(loop_plan *plan, const ext_tensor *tensor) {
  return loop_add(plan, tensor->data, tensor->dtype, tensor->ndim, tensor->shape, tensor->strides);
}

static ext_status begin_use(const ext_tensor *to, const ext_tensor *from) {
  EXT_TRY(storage_begin_use(to->storage));
  return storage_begin_use(from->storage);
}

/* This is needed even if the work failed, since it may have queued some kernels first. */
static ext_status end_use(const ext_tensor *to, const ext_tensor *from, ext_status of_the_work) {
  ext_status of_target = storage_end_use(to->storage), of_source = storage_end_use(from->storage);
  return of_source ? of_source : of_target ? of_target : of_the_work;
}

ext_status tensor_run_loop(ext_tensor *to, const ext_tensor *from, tensor_loop_runner *run) {
  loop_plan plan;
  loop_start(&plan, to->ndim, to->shape);
  tensor_add_to_loop(&plan, to);
  tensor_add_to_loop(&plan, from)->by_value = !ext_place_equal(to->place, from->place);
  EXT_TRY(begin_use(to, from));
  return end_use(to, from, run(&plan, to->place));
}

static ext_status transfer(ext_tensor *to, const ext_tensor *from) {
  EXT_TRY(begin_use(to, from));
  ext_status status = gpu_copy(to->data, to->place, from->data, from->place, tensor_bytes(to));
  EXT_TRY(end_use(to, from, status));
  return place_is_gpu(to->place) ? EXT_OK : gpu_raise_fault(from->place);
}

static ext_tensor *contiguous_copy(const ext_tensor *tensor, ext_place place) {
  ext_tensor *copy = ext_tensor_new(place, tensor->dtype, tensor->ndim, tensor->shape);
  if (copy && tensor_allocate(copy) == EXT_OK && tensor_copy(copy, tensor) == EXT_OK) return copy;
  ext_tensor_release(copy);
  return NULL;
}

ext_status tensor_copy(ext_tensor *to, const ext_tensor *from) {
  if (ext_place_equal(to->place, from->place)) return tensor_run_loop(to, from, loop_copy);
  bool is_contiguous = ext_tensor_is_contiguous(from);
  if (is_contiguous && ext_tensor_is_contiguous(to)) return transfer(to, from);

  /* A copy between devices moves one contiguous block. So a strided source is first made contiguous
   * on its own device, and a strided target is filled from a contiguous copy on its own. */
  ext_tensor *between = contiguous_copy(from, is_contiguous ? to->place : from->place);
  ext_status status = between ? tensor_copy(to, between) : ext_last_status();
  ext_tensor_release(between);
  return status;
}

ext_tensor *ext_tensor_copy_to(const ext_tensor *tensor, ext_place place) {
  bool valid =
      tensor_check_readable(tensor, "the tensor") == EXT_OK && place_check(place) == EXT_OK;
  ext_tensor *copy = valid ? contiguous_copy(tensor, place) : NULL;
  if (!copy) error_prefix("copy_to");
  return copy;
}

ext_tensor *ext_tensor_contiguous(const ext_tensor *tensor) {
  if (tensor_check_readable(tensor, "ext_tensor_contiguous: the tensor") != EXT_OK) return NULL;
  return ext_tensor_is_contiguous(tensor) ? tensor_new_handle(tensor)
                                          : contiguous_copy(tensor, tensor->place);
}
