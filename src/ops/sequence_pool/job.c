/* Turns the tensors of any pooling op into a pool_job, and runs that on its device. */
#include <ext_tensor/isa.h>
#include <inttypes.h>
#include <stdlib.h>

#include "../on_gpu.h"
#include "pool.h"

pool_kernel EXT_ISA_VARIANTS(pool_cpu), EXT_ISA_VARIANTS(pool_grad_cpu);

ext_status pool_job_open(const ext_tensor *y, int64_t capacity, pool_job *job) {
  *job = (pool_job){.y = (void *)ext_tensor_data(y, ext_tensor_dtype(y)),
                    .stream = ext_tensor_stream(y),
                    .dtype = ext_tensor_dtype(y),
                    .is_on_gpu = ext_tensor_place(y).kind == EXT_PLACE_GPU,
                    .sequences = ext_tensor_shape(y)[0],
                    .slots = malloc((size_t)capacity * sizeof(pool_slot))};
  if (job->slots) return EXT_OK;
  ext_fail(EXT_OUT_OF_MEMORY, "out of memory for %" PRId64 " slots", capacity);
  return EXT_OUT_OF_MEMORY; /* a constant, so that the static analyzer sees a failure */
}

pool_slot *pool_job_add(pool_job *job, const ext_tensor *offsets, int64_t rows, int64_t width,
                        int64_t type) {
  pool_slot *slot = &job->slots[job->slot_count++];
  *slot = (pool_slot){.offsets = ext_tensor_strided_data(offsets, ext_tensor_dtype(offsets)),
                      .offsets_dtype = ext_tensor_dtype(offsets),
                      .rows = rows,
                      .width = width,
                      .stride = width,
                      .column = job->y_width,
                      .type = (pool_kind)type};
  job->y_width += width;
  return slot;
}

/* Kernels need each row to be dense, but allow any gap between rows, as in a slice of columns. A
 * table's rows may even overlap. Any other layout is copied. */
ext_status pool_slot_set_x(ext_call *call, const ext_tensor *x, pool_slot *slot) {
  int ndim = ext_tensor_ndim(x);
  const int64_t *shape = ext_tensor_shape(x), *strides = ext_tensor_strides(x);
  ext_dtype dtype = ext_tensor_dtype(x);
  bool fits = slot->ids || shape[0] == 1 || strides[0] >= slot->width;
  for (int64_t d = ndim - 1, dense = 1; d > 0; dense *= shape[d--])
    fits &= shape[d] == 1 || strides[d] == dense;
  if (fits || ext_tensor_size(x) == 0) {
    slot->x = ext_tensor_strided_data(x, dtype);
    if (shape[0] > 1 && slot->width > 0) slot->stride = strides[0];
    return EXT_OK;
  }
  void *data = ext_scratch(call, (size_t)ext_tensor_size(x) * ext_dtype_size(dtype));
  if (!data) return ext_last_status();
  slot->x = data;
  ext_tensor *copy =
      ext_tensor_wrap(ext_tensor_place(x), dtype, ndim, shape, (ext_memory){.data = data});
  ext_status status = copy ? ext_tensor_copy_from(copy, x) : ext_last_status();
  ext_tensor_release(copy);
  return status;
}

ext_status pool_job_run(ext_call *call, const pool_job *job) {
  if (job->slot_count == 0) return EXT_OK;
  const bool is_gradient = job->slots[0].x_grad != NULL;
  if (job->is_on_gpu)
    return is_gradient ? ON_GPU(pool_grad_gpu, call, job) : ON_GPU(pool_gpu, call, job);
  return (is_gradient ? EXT_ISA_PICK(pool_grad_cpu) : EXT_ISA_PICK(pool_cpu))(call, job);
}

ext_status pool_set_result_shape(ext_call *call, ext_extent width) {
  ext_extent entries = ext_extent_at(call, ext_inputs(call, "offsets")[0], 0);
  ext_extent shape[] = {ext_extent_add(call, entries, ext_extent_of(-1)), width};
  return ext_set_output_shape(call, "y", 2, shape);
}

ext_status pool_check_gradient_shape(ext_call *call, ext_extent width, const char *inputs) {
  const ext_tensor *y_grad = ext_input(call, "y_grad");
  if (ext_extent_match(call, ext_extent_at(call, y_grad, 1), width)) return EXT_OK;
  return ext_fail(EXT_INVALID_ARGUMENT, "y_grad has shape %s, but the widths of %s add up to %s",
                  ext_shape_text(y_grad).chars, inputs, ext_extent_text(width).chars);
}
