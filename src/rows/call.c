/* The two entry points of the row layer, ext_rows_cpu_ and ext_rows_gpu_, and the choice among an
 * op's GPU kernels. rows.h lists the steps. */
#include "dispatch/call.h"

#include <ext_tensor/detail/convert.h>
#include <ext_tensor/isa.h>
#include <inttypes.h>

#include "rows/rows.h"

bool ext_rows_need_double(ext_call *call) {
  for (param_set left = call ? call->op->tensors : 0; left;) {
    const argument *tensors = &call->arguments[param_set_take(&left)];
    const ext_tensor *tensor = tensors->count ? tensors->values[0].tensor : NULL;
    if (tensor && tensor->dtype == EXT_FLOAT64) return true;
  }
  return false;
}

ext_status row_describe_bad_index(ext_fault fault) {
  const char *name;
  memcpy(&name, &fault.values[0], sizeof name);
  return ext_fail(EXT_OUT_OF_RANGE, "%s is %" PRId64 ", but a row has %" PRId64 " entries", name,
                  fault.values[1], fault.values[2]);
}

/* A program must have a gathered value if and only if it has a gather, and must match its width and
 * computing type. */
static bool suits_gather(ext_call *call, ext_row_program program, ext_dtype computing) {
  int gathered = 0, summed = 0;
  for (const ext_row_value *v = program.values; v < program.values + program.value_count; v++) {
    gathered += v->role == EXT_GATHERED_INPUT;
    summed += v->role == EXT_BROADCAST_OUTPUT || v->role == EXT_COLUMN_OUTPUT;
  }
  const ext_gather *gather = program.extras.gather;
  if (!gather) return gathered == 0;
  return gathered == 1 && summed == 0 && program.width &&
         ext_dim(call, program.width) == gather->width &&
         ext_computing_dtype(gather->dtype) == computing;
}

static ext_status check_program(const ext_call *call, ext_row_program program,
                                ext_place_kind device) {
  const char *mistake = NULL;
  if (!call || !call->shaped || call->place.kind != device) {
    mistake = "the call of a kernel on its own device";
  } else if (program.value_count > EXT_ROW_MAX_VALUES) {
    mistake = "no more values than EXT_ROW_MAX_VALUES";
  } else if (op_is_pointwise(call->op) ? program.width != NULL
                                       : !call->op->has_dims || !(call->shared_dims.from.param ||
                                                                  program.extras.gather)) {
    mistake = "an op with '...' in its inputs, or else a pointwise op and no dim for its rows";
  }
  if (!mistake) return EXT_OK;
  ext_fail(EXT_RUNTIME_ERROR, "a row program needs %s", mistake);
  return EXT_RUNTIME_ERROR; /* spelt out for the static analyzer */
}

/* Starts every operand afresh, and puts each constant in its operand's `bits`. */
static void set_constants(const row_loop *loop) {
  ext_row_number numbers[EXT_ROW_MAX_VALUES];
  const ext_row_program *program = &loop->program;
  memset(numbers, 0, (size_t)program->value_count * sizeof *numbers);
  if (program->constants) program->constants(loop->plan.call, numbers, false);
  for (int k = 0; k < program->value_count; k++) {
    const ext_row_value *value = &program->values[k];
    ext_row_operand *operand = &loop->operands[k];
    *operand = (ext_row_operand){.dtype = row_stage_dtype(loop, k)};
    if (value->role == EXT_ROW_INDEX) operand->bits = (uintptr_t)value->name;
    if (value->role != EXT_ROW_CONSTANT) continue;
    operand->bits = operand->dtype == EXT_FLOAT32 ? ext_float_to_bits((float)numbers[k].floating)
                                                  : (uint64_t)numbers[k].integer;
  }
}

static ext_status open_loop(ext_call *call, ext_row_program program, ext_dtype computing,
                            row_loop *loop) {
  if (!suits_gather(call, program, computing)) {
    ext_fail(EXT_RUNTIME_ERROR,
             "a gather needs a row program of its width and computing type, with one gathered "
             "value and no summed output");
    return EXT_RUNTIME_ERROR; /* spelt out for the static analyzer */
  }
  loop->plan = (ext_row_plan){.call = call, .gather = program.extras.gather};
  loop->program = program;
  loop->place = call->place;
  loop->computing = computing;
  loop->tensors = call_allocate(call, (size_t)program.value_count * sizeof *loop->tensors);
  loop->operands = call_allocate(call, (size_t)program.value_count * sizeof *loop->operands);
  if (!loop->tensors || !loop->operands) return EXT_OUT_OF_MEMORY;
  set_constants(loop);
  return row_lay_out(loop);
}

/* Deals with a call that has no elements. Its outputs that are not empty are sums of no terms, and
 * become 0. But rows of width 0 still have their `[...]` outputs to compute, so they set
 * `has_work`. */
static ext_status handle_empty(row_loop *loop, bool *has_work) {
  *has_work = loop->program.width || loop->shape[0] > 0;
  for (int d = 1; d < loop->ndim; d++) *has_work &= loop->shape[d] > 0;
  if (*has_work && loop->shape[0] > 0) return EXT_OK;
  for (int k = 0; k < loop->program.value_count; k++) {
    const ext_row_value *value = &loop->program.values[k];
    if (*has_work && !role_is_per_element(value->role)) continue;
    if (role_is_output(value->role) && loop->tensors[k].given.data)
      EXT_TRY(ext_tensor_fill(value->name ? ext_output(loop->plan.call, value->name)
                                          : loop->program.extras.unnamed_output,
                              0));
    loop->tensors[k].given.data = NULL;
  }
  return EXT_OK;
}

row_runner EXT_ISA_VARIANTS(row_run_on_cpu);

ext_status ext_rows_cpu_(ext_call *call, ext_row_program program, ext_dtype computing,
                         ext_row_stage *const *const *stages) {
  row_loop loop;
  bool has_work;
  EXT_TRY(check_program(call, program, EXT_PLACE_CPU));
  EXT_TRY(open_loop(call, program, computing, &loop));
  EXT_TRY(handle_empty(&loop, &has_work));
  if (!has_work) return EXT_OK;
  EXT_TRY(row_open_operands(&loop, NULL));
  EXT_TRY(EXT_ISA_PICK(row_run_on_cpu)(&loop, stages));
  return row_close_operands(&loop);
}

/* Whether a number survives a cast to `dtype`. One that is passed beside 16-bit tensors comes as a
 * float32, but most of those in use fit 16 bits too, and so need no other kernel. */
static bool holds_exactly(ext_dtype dtype, const loop_operand *number) {
  _Alignas(8) char converted[sizeof(ext_complex128)] = {0}, back[sizeof converted];
  ext_cast_element_(dtype, converted, number->dtype, number->data);
  ext_cast_element_(number->dtype, back, dtype, converted);
  return memcmp(back, number->data, ext_dtype_size(number->dtype)) == 0;
}

/* Whether a kernel that was compiled with `dtype` for this value takes it with no cast. */
static bool takes_as_is(const row_loop *loop, int value, ext_dtype dtype) {
  ext_row_role role = loop->program.values[value].role;
  const loop_operand *given = &loop->tensors[value].given;
  if (role == EXT_ROW_CONSTANT) return !dtype || loop->operands[value].bits == dtype;
  if (role == EXT_GATHERED_INPUT) return dtype == loop->plan.gather->dtype;
  if (!role_is_per_element(role) || role == EXT_ELEMENT_UNIFORM || !given->data) return true;
  if (row_output_is_summed(loop, value))
    return !loop->copies_all || role == EXT_COLUMN_OUTPUT || dtype == loop->computing;
  return given->dtype == dtype || (given->by_value && holds_exactly(dtype, given));
}

/* The same, but allowing a cast to or from the type that stages see, which changes no result. */
static bool takes_with_cast(const row_loop *loop, int value, ext_dtype dtype) {
  const ext_row_role role = loop->program.values[value].role;
  const bool can_be_cast = role != EXT_ROW_CONSTANT && role != EXT_GATHERED_INPUT;
  return takes_as_is(loop, value, dtype) || (can_be_cast && dtype == row_stage_dtype(loop, value));
}

/* The first kernel that suits every value, or NULL. */
static const ext_row_kernel *find_kernel(const row_loop *loop, const ext_row_kernel *const *kernels,
                                         bool (*suits)(const row_loop *, int, ext_dtype)) {
  for (; *kernels; kernels++) {
    bool all_suit = (*kernels)->computing == loop->computing;
    for (int k = 0; all_suit && k < loop->program.value_count; k++)
      all_suit = suits(loop, k, (*kernels)->dtypes[k]);
    if (all_suit) break;
  }
  return *kernels;
}

/* If the layer copied an input, the previous kernel on the stream is that copy, so the program must
 * not overlap it. */
static bool has_copied_input(const row_loop *loop) {
  for (int k = 0; k < loop->program.value_count; k++) {
    const void *data = loop->operands[k].data;
    if (role_is_input(loop->program.values[k].role) && data && data != loop->tensors[k].given.data)
      return true;
  }
  return false;
}

ext_status ext_rows_gpu_(ext_call *call, ext_row_program program,
                         const ext_row_kernel *const *kernels) {
  row_loop loop;
  bool has_work, has_index = false;
  EXT_TRY(check_program(call, program, EXT_PLACE_GPU));
  EXT_TRY(open_loop(call, program, ext_rows_need_double(call) ? EXT_FLOAT64 : EXT_FLOAT32, &loop));
  EXT_TRY(handle_empty(&loop, &has_work));
  if (!has_work) return EXT_OK;

  const ext_row_kernel *kernel = find_kernel(&loop, kernels, takes_as_is);
  if (!kernel) kernel = find_kernel(&loop, kernels, takes_with_cast);
  if (!kernel) return ext_fail(EXT_RUNTIME_ERROR, "it has no GPU kernel for these dtypes");
  for (int k = 0; k < program.value_count; k++)
    has_index |= program.values[k].role == EXT_ROW_INDEX;
  if (has_index) EXT_TRY(ext_fault_sink_open(call, row_describe_bad_index, &loop.plan.sink));
  loop.plan.stream = place_stream(loop.place);
  EXT_TRY(row_open_operands(&loop, kernel->dtypes));
  loop.plan.overlaps_previous = program.extras.overlaps_previous && !has_copied_input(&loop);
  EXT_TRY(kernel->launch(&loop.plan));
  return row_close_operands(&loop);
}
