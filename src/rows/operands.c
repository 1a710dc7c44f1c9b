/* Gives kernels their operands, and afterwards completes the outputs.
 *
 * A kernel takes a tensor whose step along a row is 1 or 0, and on a GPU only in the dtype that it
 * was compiled for. Any other input is first copied to scratch. Any other output is written to a
 * temporary, and copied back. An output that is a sum over rows gets partial sums, which are added
 * up at the end. */
#include <ext_tensor/detail/convert.h>

#include "dispatch/call.h"
#include "loop/gradient.h"
#include "rows/column_sums.h"
#include "rows/rows.h"

/* A tensor that views an operand. Dims along which the value is broadcast are left out, unless
 * `expands`. */
static ext_status view_of(const row_loop *loop, int value, const loop_operand *operand,
                          bool expands, ext_tensor *view) {
  int64_t shape[LOOP_MAX_NDIM], strides[LOOP_MAX_NDIM];
  int ndim = 0, first = !role_is_per_element(loop->program.values[value].role);
  for (int d = (int)ext_min(loop->ndim, LOOP_MAX_NDIM); d-- > first;) {
    if (!expands && loop->tensors[value].given.strides[d] == 0) continue;
    shape[ndim] = loop->shape[d];
    strides[ndim++] = operand->strides[d];
  }
  EXT_TRY(tensor_init(view, loop->place, operand->dtype, ndim, shape));
  return tensor_point_at(view, operand->data, strides);
}

static ext_status copy(const row_loop *loop, int value, const loop_operand *to,
                       const loop_operand *from, bool expands) {
  ext_tensor target, source;
  EXT_TRY(view_of(loop, value, to, expands, &target));
  EXT_TRY(view_of(loop, value, from, expands, &source));
  return ext_tensor_copy_from(&target, &source);
}

/* Gives `dense` the strides of a dense array of the value, and returns how many elements that has.
 * With `expands`, it also has the dims along which the value is broadcast. */
static int64_t lay_out_densely(const row_loop *loop, int value, bool expands, loop_operand *dense) {
  int64_t size = 1;
  dense->strides[0] = 0;
  for (int d = !role_is_per_element(loop->program.values[value].role); d < loop->ndim; d++) {
    bool varies = expands || loop->tensors[value].given.strides[d] != 0;
    dense->strides[d] = varies ? size : 0;
    size *= varies ? loop->shape[d] : 1;
  }
  return size;
}

/* The same, with scratch for it. */
static ext_status make_dense(const row_loop *loop, int value, ext_dtype dtype, bool expands,
                             loop_operand *dense) {
  int64_t size = lay_out_densely(loop, value, expands, dense);
  dense->dtype = dtype;
  dense->data = ext_scratch(loop->plan.call, (size_t)size * ext_dtype_size(dtype));
  return dense->data ? EXT_OK : ext_last_status();
}

static void set_operand(const row_loop *loop, const loop_operand *from, ext_row_operand *to) {
  to->data = from->data;
  to->dtype = from->dtype;
  to->step = from->strides[0];
  for (int d = 1; d < loop->ndim && d <= loop->plan.ndim; d++)
    to->strides[d - 1] = from->strides[d];
}

/* Whether an input must be copied because an output shares its memory. That is safe for elements,
 * which one thread reads and then writes. But all the threads that share a row read its `[...]`
 * values and its EXT_ENTRYs, each at its own time. */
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

static bool is_usable_as_is(const row_loop *loop, const loop_operand *given, ext_dtype dtype) {
  return given->dtype == dtype && (given->strides[0] == 0 || given->strides[0] == 1) &&
         !(loop->copies_all && varies_with_row(loop, given));
}

static ext_status open_input(const row_loop *loop, int value, ext_dtype dtype) {
  const loop_operand *given = &loop->tensors[value].given;
  ext_row_operand *operand = &loop->operands[value];
  bool is_seed = loop->program.values[value].role == EXT_ELEMENT_UNIFORM;
  set_operand(loop, given, operand);
  if (given->by_value) {
    _Alignas(8) char element[sizeof(ext_complex128)] = {0};
    ext_cast_element_(dtype, element, given->dtype, given->data);
    memcpy(&operand->bits, element, sizeof operand->bits);
    operand->data = NULL;
    operand->dtype = dtype;
    return EXT_OK;
  }
  if (is_seed || (is_usable_as_is(loop, given, dtype) && !may_be_overwritten(loop, value)))
    return EXT_OK;

  loop_operand dense;
  bool expands = loop->copies_all && varies_with_row(loop, given);
  EXT_TRY(make_dense(loop, value, dtype, expands, &dense));
  set_operand(loop, &dense, operand);
  return copy(loop, value, &dense, given, expands);
}

static ext_status open_output(const row_loop *loop, int value, ext_dtype dtype) {
  row_tensor *tensor = &loop->tensors[value];
  ext_row_operand *operand = &loop->operands[value];
  ext_row_role role = loop->program.values[value].role;
  bool is_summed = row_output_is_summed(loop, value);
  set_operand(loop, &tensor->given, operand);
  operand->sums =
      role == EXT_COLUMN_OUTPUT || (is_summed && role == EXT_BROADCAST_OUTPUT && !loop->copies_all);
  if (is_summed && role == EXT_ELEMENT_OUTPUT) {
    return ext_fail(EXT_RUNTIME_ERROR,
                    "%s is smaller than the loop, so it can't be an element output",
                    loop->program.values[value].name);
  }
  if (operand->sums || (!is_summed && is_usable_as_is(loop, &tensor->given, dtype))) return EXT_OK;

  loop_operand dense;
  EXT_TRY(make_dense(loop, value, is_summed ? loop->computing : dtype, true, &dense));
  set_operand(loop, &dense, operand);
  tensor->temporary = dense.data;
  tensor->temporary_dtype = dense.dtype;
  tensor->columns = role == EXT_ROW_OUTPUT ? 1 : loop->shape[0];
  tensor->chunks = tensor->first_dim = 1;
  return EXT_OK;
}

/* The callback of ext_row_plan. */
static void *partial_sums(const ext_row_plan *plan, int value, int64_t chunks, int64_t columns) {
  const row_loop *loop = (const row_loop *)plan;
  row_tensor *tensor = &loop->tensors[value];
  size_t count = (size_t)(plan->segments * chunks * columns);
  tensor->temporary = ext_scratch(plan->call, count * ext_dtype_size(loop->computing));
  tensor->temporary_dtype = loop->computing;
  tensor->columns = columns;
  tensor->chunks = chunks;
  tensor->first_dim = loop->copies_all ? loop->ndim : 2;
  return tensor->temporary;
}

/* Fills in the plan's shape. If every tensor gets a dense copy, all the rows are one segment. */
static void describe_rows(row_loop *loop) {
  ext_row_plan *plan = &loop->plan;
  plan->operands = loop->operands;
  plan->partial_sums = partial_sums;
  plan->width = loop->shape[0];
  plan->segments = plan->shape[0] = 1;
  plan->ndim = loop->copies_all ? 1 : loop->ndim - 1;
  for (int d = 1; d < loop->ndim; d++) {
    *(d == 1 || loop->copies_all ? &plan->shape[0] : &plan->segments) *= loop->shape[d];
    if (!loop->copies_all) plan->shape[d - 1] = loop->shape[d];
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
      dtype = role == EXT_ROW_INPUT ? row_stage_dtype(loop, k) : EXT_INT64;
    EXT_TRY(role_is_output(role) ? open_output(loop, k, dtype) : open_input(loop, k, dtype));
  }
  return EXT_OK;
}

/* Appends a dim to a loop whose operand 0 is the target, and whose operand 1 is dense. */
static void add_dim(loop_plan *plan, int64_t size, int64_t target_stride) {
  plan->shape[plan->ndim] = size;
  plan->operands[0].strides[plan->ndim] = target_stride;
  plan->operands[1].strides[plan->ndim++] = plan->size;
  plan->size *= size;
}

/* Sums a value's temporary into `target`, over the chunks and every dim along which that is
 * broadcast. */
static ext_status add_up_temporary(const row_loop *loop, int value, const loop_operand *target) {
  const row_tensor *tensor = &loop->tensors[value];
  loop_plan plan;
  loop_start(&plan, 0, NULL);
  loop_add(&plan, target->data, target->dtype, 0, NULL, NULL);
  loop_add(&plan, tensor->temporary, loop->computing, 0, NULL, NULL);
  add_dim(&plan, tensor->columns, target->strides[0]);
  add_dim(&plan, tensor->chunks, 0);
  for (int d = tensor->first_dim; d < loop->ndim; d++)
    add_dim(&plan, loop->shape[d], target->strides[d]);
  return gradient_add_up(
      &plan,
      &(gradient_request){.place = loop->place, .scratch = ext_scratch, .call = loop->plan.call});
}

static ext_status close_output(const row_loop *loop, int value) {
  const row_tensor *tensor = &loop->tensors[value];
  loop_operand dense = {.data = tensor->temporary, .dtype = tensor->temporary_dtype};
  if (!row_output_is_summed(loop, value)) {
    lay_out_densely(loop, value, false, &dense);
  } else if (ext_computing_dtype(tensor->given.dtype) == loop->computing) {
    return add_up_temporary(loop, value, &tensor->given);
  } else {
    EXT_TRY(make_dense(loop, value, loop->computing, false, &dense));
    EXT_TRY(add_up_temporary(loop, value, &dense));
  }
  return copy(loop, value, &tensor->given, &dense, false);
}

/* Whether column_sums.h can finish this output. */
static bool is_one_row_of_sums(const row_loop *loop, int value) {
  return place_is_gpu(loop->place) && loop->operands[value].sums && loop->plan.segments == 1 &&
         loop->tensors[value].given.strides[0] == 1;
}

/* Launches for the targets that have been collected, and empties the list. */
static ext_status flush_column_sums(const row_loop *loop, column_sums_params *sums) {
  void (*launch)(const column_sums_params *, void *) = EXT_GPU(launch_column_sums);
  if (!launch || sums->count == 0) return EXT_OK;
  launch(sums, loop->plan.stream);
  sums->count = 0;
  return gpu_launch_status();
}

ext_status row_close_operands(const row_loop *loop) {
  column_sums_params sums = {.columns = loop->plan.width, .computing = loop->computing};
  for (int k = 0; k < loop->program.value_count; k++) {
    const row_tensor *tensor = &loop->tensors[k];
    if (!tensor->temporary) continue;
    if (!is_one_row_of_sums(loop, k)) {
      EXT_TRY(close_output(loop, k));
      continue;
    }
    sums.rows = tensor->chunks;
    sums.targets[sums.count].partial = tensor->temporary;
    sums.targets[sums.count].sums = tensor->given.data;
    sums.targets[sums.count++].dtype = tensor->given.dtype;
    if (sums.count == COLUMN_SUMS_MAX_TARGETS) EXT_TRY(flush_column_sums(loop, &sums));
  }
  return flush_column_sums(loop, &sums);
}
