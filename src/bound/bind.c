/* Binds an op. The arguments go through a *partial* call, which makes those checks of a real call
 * that don't need the missing inputs. ext_bound_takes uses a partial call too. */
#include "bound/bound.h"
#include "dispatch/call.h"

/* Starts a partial call, and matches the arguments to the op's params. With `infers`, the tensors
 * only describe inputs, as in shape inference. */
static ext_status start_partial(ext_call *call, const ext_op *op, int arg_count,
                                const ext_arg *args, bool infers) {
  static ext_host no_host;
  static ext_inference no_symbols;
  call_start(call, op, &no_host);
  call->partial = true;
  call->inference = infers ? &no_symbols : NULL;
  EXT_TRY(call_bind(call, arg_count, args));
  call->survey.mixed_places = false; /* weights are copied to where they are needed */
  return EXT_OK;
}

static ext_status check_bindable(const param *input) {
  if (!input->mutated && !input->shape_only) return EXT_OK;
  return ext_fail(EXT_INVALID_ARGUMENT, "%s can't be bound, as %s; pass it to each call",
                  input->name,
                  input->mutated ? "it is written in place" : "only its shape is read");
}

/* Converts a checked argument to the form in which a bound op holds it. A list lives in the call's
 * memory. */
static ext_status to_bound_form(ext_call *call, const param *declared, const argument *given,
                                ext_arg *arg) {
  param_value *values = call_allocate(call, (size_t)(given->count + 1) * sizeof *values);
  if (!values) return EXT_OUT_OF_MEMORY;
  for (int64_t k = 0; k < given->count; k++) {
    values[k] = given->values[k];
    if (declared->kind == PARAM_CHOICE) values[k].string = choice_name(declared, values[k].integer);
    if (declared->kind == PARAM_DTYPE)
      values[k].string = ext_dtype_name((ext_dtype)values[k].integer);
  }
  *arg = (ext_arg){
      declared->name, param_arg_kind(declared), declared->is_list, given->count, {.list = values}};
  if (!declared->is_list) arg->as.integer = values[0].integer;
  return EXT_OK;
}

/* A scalar of a pointwise op does not count, as it stays on the CPU wherever the others are. */
static ext_place place_of_first_weight(const ext_bound *model) {
  for (const ext_arg *arg = model->args; arg < model->args + model->op->input_count; arg++) {
    const ext_tensor *first = arg->count > 0 ? arg_values(arg)->tensor : NULL;
    if (first && !(op_is_pointwise(model->op) && first->ndim == 0)) return first->place;
  }
  return ext_cpu();
}

/* Checks the call, and fills in `model`: a bound op that only borrows its arguments, for bound_copy
 * to copy. */
static ext_status check_and_fill(ext_call *call, ext_bound *model) {
  const ext_op *op = call->op;
  for (int i = 0; i < op->arg_count; i++) {
    const param *declared = &op->params[i];
    if (call_lacks(call, i) || (declared->optional && call->arguments[i].count == 0)) {
      if (declared->kind == PARAM_INPUT) model->free_inputs |= 1U << i;
      continue;
    }
    EXT_TRY(check_bindable(declared));
    EXT_TRY(to_bound_form(call, declared, &call->arguments[i], &model->args[i]));
  }
  EXT_TRY(call_check_places_and_dtypes(call));
  return op->has_dims ? call_check_dims(call) : EXT_OK;
}

ext_bound *bound_make(const ext_op *op, int arg_count, const ext_arg *args,
                      const ext_place *place) {
  if (op_check_usable(op) != EXT_OK) return NULL;
  ext_call call;
  ext_bound model = {.op = op}, *bound = NULL;
  if (start_partial(&call, op, arg_count, args, false) == EXT_OK &&
      check_and_fill(&call, &model) == EXT_OK)
    bound = bound_copy(&model, place ? *place : place_of_first_weight(&model));
  call_end(&call, bound ? EXT_OK : ext_last_status());
  return bound;
}

ext_bound *ext_bind(const ext_op *op, int arg_count, const ext_arg *args) {
  return bound_make(op, arg_count, args, NULL);
}

bool ext_bound_takes(const ext_bound *bound, const char *input, ext_dtype dtype) {
  if (!bound || !input) return error_null(__func__, bound ? "input" : "the bound op"), false;
  int index = bound_find_input(bound, input);
  ext_tensor example;
  if (index == NONE || tensor_init(&example, ext_cpu(), dtype, 1, (int64_t[]){1}) != EXT_OK)
    return bound_prefix_error(bound), false;

  ext_arg args[MAX_PARAMS] = {0};
  ext_call call;
  ext_status status = start_partial(&call, bound->op, bound_merge(bound, args), args, true);
  /* The example is added after the arguments were matched, so that its one tensor can stand for a
   * list of any length. */
  call.arguments[index] = (argument){1, &call.arguments[index].single, {&example}};
  call.lacking &= ~(1U << index);
  if (status == EXT_OK) status = call_check_places_and_dtypes(&call);
  return call_end(&call, status) == EXT_OK;
}
