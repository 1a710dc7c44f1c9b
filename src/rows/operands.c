/* Gives kernels their operands. They take only elements that are neighbours along a row, or all
 * one, and on a GPU only the dtypes that they were compiled for. Any other tensor is copied. */
#include <ext_tensor/detail/convert.h>

#include "dispatch/call.h"
#include "loop/gradient.h"
#include "rows/add_up.h"
#include "rows/rows.h"

/* A tensor over an operand. Dims along which it is broadcast have size 1, unless `spreads`. */
static ext_status view_of(const row_loop *loop, int value, const loop_operand *operand,
                          bool spreads, ext_tensor *view) {
  int64_t shape[LOOP_MAX_NDIM], strides[LOOP_MAX_NDIM];
  int ndim = 0, first = !role_is_per_element(loop->program.values[value].role);
  for (int d = (int)ext_min(loop->ndim, LOOP_MAX_NDIM); d-- > first;) {
    if (!spreads && loop->tensors[value].given.strides[d] == 0) continue;
    shape[ndim] = loop->shape[d];
    strides[ndim++] = operand->strides[d];
  }
  EXT_TRY(tensor_init(view, loop->place, operand->dtype, ndim, shape));
  return tensor_point_at(view, operand->data, strides);
}

static ext_status copy(const row_loop *loop, int value, const loop_operand *to,
                       const loop_operand *from, bool spreads) {
  ext_tensor target, source;
  EXT_TRY(view_of(loop, value, to, spreads, &target));
  EXT_TRY(view_of(loop, value, from, spreads, &source));
  return ext_tensor_copy_from(&target, &source);
}

/* Gives `dense` the strides of a dense array of the value, and says how many elements that has. */
static int64_t lay_out_densely(const row_loop *loop, int value, bool spreads, loop_operand *dense) {
  int64_t size = 1;
  dense->strides[0] = 0;
  for (int d = !role_is_per_element(loop->program.values[value].role); d < loop->ndim; d++) {
    bool varies = spreads || loop->tensors[value].given.strides[d] != 0;
    dense->strides[d] = varies ? size : 0;
    size *= varies ? loop->shape[d] : 1;
  }
  return size;
}

static ext_status make_dense(const row_loop *loop, int value, ext_dtype dtype, bool spreads,
                             loop_operand *dense) {
  int64_t size = lay_out_densely(loop, value, spreads, dense);
  dense->dtype = dtype;
  dense->data = ext_scratch(loop->plan.call, (size_t)size * ext_dtype_size(dtype));
  return dense->data ? EXT_OK : ext_last_status();
}

static void hand_over(const row_loop *loop, const loop_operand *from, ext_row_operand *to) {
  to->data = from->data;
  to->dtype = from->dtype;
  to->step = from->strides[0];
  for (int d = 1; d < loop->ndim && d <= loop->plan.ndim; d++)
    to->strides[d - 1] = from->strides[d];
}

/* Threads that share a row each read its `[...]` values and its entries, at any time. */
static bool may_be_overwritten(const row_loop *loop, int value) {
  const ext_row_value *input = &loop->program.values[value];
  if (input->role != EXT_ROW_INPUT && !input->is_indexed) return false;
  for (int k = 0; k < loop->program.value_count; k++) {
    if (role_is_output(loop->program.values[k].role) &&
        loop->tensors[k].given.data == loop->tensors[value].given.data)
      return true;
  }
  return false;
}

static bool varies_with_row(const row_loop *loop, const loop_operand *operand) {
  for (int d = 1; d < loop->ndim; d++) {
    if (operand->strides[d] != 0) return true;
  }
  return false;
}

static bool is_fit(const row_loop *loop, const loop_operand *given, ext_dtype dtype) {
  return given->dtype == dtype && (given->strides[0] == 0 || given->strides[0] == 1) &&
         !(loop->is_dense && varies_with_row(loop, given));
}

static ext_status open_input(const row_loop *loop, int value, ext_dtype dtype) {
  const loop_operand *given = &loop->tensors[value].given;
  ext_row_operand *operand = &loop->operands[value];
  bool is_seed = loop->program.values[value].role == EXT_ELEMENT_UNIFORM;
  hand_over(loop, given, operand);
  if (given->by_value) {
    _Alignas(8) char element[sizeof(ext_complex128)] = {0};
    ext_cast_element_(dtype, element, given->dtype, given->data);
    memcpy(&operand->bits, element, sizeof operand->bits);
    operand->data = NULL;
    operand->dtype = dtype;
    return EXT_OK;
  }
  if (is_seed || (is_fit(loop, given, dtype) && !may_be_overwritten(loop, value))) return EXT_OK;

  loop_operand dense;
  bool spreads = loop->is_dense && varies_with_row(loop, given);
  EXT_TRY(make_dense(loop, value, dtype, spreads, &dense));
  hand_over(loop, &dense, operand);
  return copy(loop, value, &dense, given, spreads);
}

static ext_status open_output(const row_loop *loop, int value, ext_dtype dtype) {
  row_tensor *tensor = &loop->tensors[value];
  ext_row_operand *operand = &loop->operands[value];
  ext_row_role role = loop->program.values[value].role;
  bool is_summed = row_output_is_summed(loop, value);
  hand_over(loop, &tensor->given, operand);
  operand->sums =
      role == EXT_COLUMN_OUTPUT || (is_summed && role == EXT_BROADCAST_OUTPUT && !loop->is_dense);
  if (is_summed && role == EXT_ELEMENT_OUTPUT) {
    return ext_fail(EXT_RUNTIME_ERROR,
                    "%s is smaller than the loop, so it can't be an element output",
                    loop->program.values[value].name);
  }
  if (operand->sums || (!is_summed && is_fit(loop, &tensor->given, dtype))) return EXT_OK;

  loop_operand dense;
  EXT_TRY(make_dense(loop, value, is_summed ? loop->computing : dtype, true, &dense));
  hand_over(loop, &dense, operand);
  tensor->stand_in = dense.data;
  tensor->stand_in_dtype = dense.dtype;
  tensor->columns = role == EXT_ROW_OUTPUT ? 1 : loop->shape[0];
  tensor->chunks = tensor->first_dim = 1;
  return EXT_OK;
}

static void *partial_sums(const ext_row_plan *plan, int value, int64_t chunks, int64_t columns) {
  const row_loop *loop = (const row_loop *)plan;
  row_tensor *tensor = &loop->tensors[value];
  size_t count = (size_t)(plan->segments * chunks * columns);
  tensor->stand_in = ext_scratch(plan->call, count * ext_dtype_size(loop->computing));
  tensor->stand_in_dtype = loop->computing;
  tensor->columns = columns;
  tensor->chunks = chunks;
  tensor->first_dim = loop->is_dense ? loop->ndim : 2;
  return tensor->stand_in;
}

static void describe_rows(row_loop *loop) {
  ext_row_plan *plan = &loop->plan;
  plan->operands = loop->operands;
  plan->partial_sums = partial_sums;
  plan->width = loop->shape[0];
  plan->segments = plan->shape[0] = 1;
  plan->ndim = loop->is_dense ? 1 : loop->ndim - 1;
  for (int d = 1; d < loop->ndim; d++) {
    *(d == 1 || loop->is_dense ? &plan->shape[0] : &plan->segments) *= loop->shape[d];
    if (!loop->is_dense) plan->shape[d - 1] = loop->shape[d];
  }
}

ext_status row_open_operands(row_loop *loop, const ext_dtype *dtypes) {
  describe_rows(loop);
  for (int k = 0; k < loop->program.value_count; k++) {
    ext_row_role role = loop->program.values[k].role;
    const loop_operand *given = &loop->tensors[k].given;
    if (role == EXT_GATHERED_INPUT)
      memcpy(loop->operands[k].strides, given->strides + 1,
             (size_t)loop->plan.ndim * sizeof(int64_t));
    if (!given->data) continue;
    bool is_compiled_in = dtypes && role_is_per_element(role) && role != EXT_ELEMENT_UNIFORM;
    ext_dtype dtype = is_compiled_in ? dtypes[k] : given->dtype;
    if (given->by_value && !is_compiled_in)
      dtype = role == EXT_ROW_INPUT ? row_carrier(loop, k) : EXT_INT64;
    EXT_TRY(role_is_output(role) ? open_output(loop, k, dtype) : open_input(loop, k, dtype));
  }
  return EXT_OK;
}

static void add_dim(loop_plan *plan, int64_t size, int64_t target_stride) {
  plan->shape[plan->ndim] = size;
  plan->operands[0].strides[plan->ndim] = target_stride;
  plan->operands[1].strides[plan->ndim++] = plan->size;
  plan->size *= size;
}

static ext_status add_up(const row_loop *loop, int value, const loop_operand *target) {
  const row_tensor *tensor = &loop->tensors[value];
  loop_plan plan;
  loop_start(&plan, 0, NULL);
  loop_add(&plan, target->data, target->dtype, 0, NULL, NULL);
  loop_add(&plan, tensor->stand_in, loop->computing, 0, NULL, NULL);
  add_dim(&plan, tensor->columns, target->strides[0]);
  add_dim(&plan, tensor->chunks, 0);
  for (int d = tensor->first_dim; d < loop->ndim; d++)
    add_dim(&plan, loop->shape[d], target->strides[d]);
  return gradient_add_up(
      &plan,
      &(gradient_job){.place = loop->place, .scratch = ext_scratch, .call = loop->plan.call});
}

static ext_status close_output(const row_loop *loop, int value) {
  const row_tensor *tensor = &loop->tensors[value];
  loop_operand dense = {.data = tensor->stand_in, .dtype = tensor->stand_in_dtype};
  if (!row_output_is_summed(loop, value)) {
    lay_out_densely(loop, value, false, &dense);
  } else if (ext_computing_dtype(tensor->given.dtype) == loop->computing) {
    return add_up(loop, value, &tensor->given);
  } else {
    EXT_TRY(make_dense(loop, value, loop->computing, false, &dense));
    EXT_TRY(add_up(loop, value, &dense));
  }
  return copy(loop, value, &tensor->given, &dense, false);
}

static bool is_one_row_of_sums(const row_loop *loop, int value) {
  return place_is_gpu(loop->place) && loop->operands[value].sums && loop->plan.segments == 1 &&
         loop->tensors[value].given.strides[0] == 1;
}

static ext_status add_up_on_gpu(const row_loop *loop, add_up_job *job) {
  void (*launch)(const add_up_job *, void *) = EXT_GPU(launch_add_up);
  if (!launch || job->count == 0) return EXT_OK;
  launch(job, loop->plan.stream);
  job->count = 0;
  return gpu_launch_status();
}

ext_status row_close_operands(const row_loop *loop) {
  add_up_job job = {.columns = loop->plan.width, .computing = loop->computing};
  for (int k = 0; k < loop->program.value_count; k++) {
    const row_tensor *tensor = &loop->tensors[k];
    if (!tensor->stand_in) continue;
    if (!is_one_row_of_sums(loop, k)) {
      EXT_TRY(close_output(loop, k));
      continue;
    }
    job.rows = tensor->chunks;
    job.targets[job.count].partial = tensor->stand_in;
    job.targets[job.count].sums = tensor->given.data;
    job.targets[job.count++].dtype = tensor->given.dtype;
    if (job.count == ADD_UP_AT_ONCE) EXT_TRY(add_up_on_gpu(loop, &job));
  }
  return add_up_on_gpu(loop, &job);
}
