/* Writing one tensor's values into another, whatever their dtypes, places and layouts. */
#include "cast/cast.h"

#include <ext_tensor/detail/convert.h>
#include <ext_tensor/isa.h>

#include "base/dtype.h"
#include "base/error.h"
#include "tensor/tensor.h"

cast_body_finder EXT_ISA_VARIANTS(find_cast_body);

static ext_status run_cast(loop_plan *plan, ext_place place) {
  cast_pair pair = {plan->operands[1].dtype, plan->operands[0].dtype};
  if (place_is_gpu(place)) return loop_run_gpu(plan, place, EXT_GPU(launch_cast), &pair);
  return loop_run_cpu(plan, EXT_ISA_PICK(find_cast_body)(pair.from, pair.to), &pair);
}

/* One loop can change either the dtype or the place, and only between tensors that don't overlap. A
 * cast also needs them aligned. Anything more goes through a temporary, one step at a time. */
static ext_status assign(ext_tensor *target, const ext_tensor *source) {
  bool same_dtype = target->dtype == source->dtype,
       same_place = ext_place_equal(target->place, source->place);
  bool overlaps = layout_overlaps(target, source) && !layout_coincides(target, source);
  if (!overlaps && same_dtype) return tensor_copy(target, source);
  if (!overlaps && same_place && tensor_is_aligned(source) && tensor_is_aligned(target))
    return tensor_run_loop(target, source, run_cast);

  ext_dtype next = tensor_is_aligned(source) ? target->dtype : source->dtype;
  ext_tensor *between = ext_tensor_new(source->place, next, source->ndim, source->shape);
  if (!between) return ext_last_status();
  ext_status status = tensor_allocate(between);
  if (status == EXT_OK) status = assign(between, source);
  if (status == EXT_OK) status = assign(target, between);
  ext_tensor_release(between);
  return status;
}

static ext_status check_cast(ext_dtype from, ext_dtype to) {
  if (from == to) return EXT_OK;
  EXT_TRY(dtype_check_castable(from));
  return dtype_check_castable(to);
}

static ext_status copy_from(ext_tensor *target, const ext_tensor *source) {
  EXT_TRY(tensor_check_writable(target, "the target"));
  EXT_TRY(tensor_check_readable(source, "the source"));
  if (!layout_same_shape(target, source)) {
    return ext_fail(EXT_INVALID_ARGUMENT, "the target has shape %s, but the source has %s",
                    ext_shape_text(target).chars, ext_shape_text(source).chars);
  }
  EXT_TRY(check_cast(source->dtype, target->dtype));
  if (!target->data) EXT_TRY(tensor_allocate(target));
  return assign(target, source);
}

ext_status ext_tensor_copy_from(ext_tensor *target, const ext_tensor *source) {
  return copy_from(target, source) == EXT_OK ? EXT_OK : error_prefix("copy_from");
}

static ext_status cast(ext_tensor *result, const ext_tensor *tensor, ext_dtype dtype) {
  EXT_TRY(tensor_check_readable(tensor, "the tensor"));
  EXT_TRY(tensor_init(result, tensor->place, dtype, tensor->ndim, tensor->shape));
  EXT_TRY(check_cast(tensor->dtype, dtype));
  layout_follow(result, tensor);
  EXT_TRY(tensor_allocate(result));
  return assign(result, tensor);
}

ext_tensor *ext_tensor_cast(const ext_tensor *tensor, ext_dtype dtype) {
  ext_tensor result = {0};
  ext_tensor *handle = cast(&result, tensor, dtype) == EXT_OK ? tensor_new_handle(&result) : NULL;
  storage_release(result.storage);
  if (!handle) error_prefix("cast");
  return handle;
}

static ext_status fill(ext_tensor *tensor, double value) {
  EXT_TRY(tensor_check_writable(tensor, "the tensor"));
  bool is_packed = dtype_table[tensor->dtype].family == FAMILY_PACKED;
  if (value != 0) EXT_TRY(dtype_check_castable(tensor->dtype)); /* packed zeros are zero bits */
  if (!tensor->data) EXT_TRY(tensor_allocate(tensor));
  if (!tensor_is_aligned(tensor)) {
    ext_tensor *aligned = ext_tensor_new(tensor->place, tensor->dtype, tensor->ndim, tensor->shape);
    if (!aligned) return ext_last_status();
    ext_status status = fill(aligned, value);
    if (status == EXT_OK) status = tensor_copy(tensor, aligned);
    ext_tensor_release(aligned);
    return status;
  }
  _Alignas(16) char element[16] = {0};
  if (!is_packed) ext_cast_element_(tensor->dtype, element, EXT_FLOAT64, &value);
  ext_tensor scalar = {.data = element, .place = ext_cpu(), .dtype = tensor->dtype, .size = 1};
  return tensor_run_loop(tensor, &scalar, loop_copy);
}

ext_status ext_tensor_fill(ext_tensor *tensor, double value) {
  return fill(tensor, value) == EXT_OK ? EXT_OK : error_prefix("fill");
}
