/* Checks some of an op's arguments, as far as can be done without the others. */
#include "bound/bound.h"
#include "dispatch/call.h"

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

static ext_status refuse_unless_constant(const param *input) {
  if (!input->mutated && !input->shape_only) return EXT_OK;
  return ext_fail(EXT_INVALID_ARGUMENT, "%s can't be bound, as %s; pass it to each call",
                  input->name,
                  input->mutated ? "it is written in place" : "only its shape is read");
}

/* The argument as a bound op holds it, in the call's memory. */
static ext_status spell_argument(ext_call *call, const param *p, const argument *a, ext_arg *arg) {
  param_value *values = call_allocate(call, (size_t)(a->count + 1) * sizeof *values);
  if (!values) return EXT_OUT_OF_MEMORY;
  for (int64_t k = 0; k < a->count; k++) {
    values[k] = a->values[k];
    if (p->kind == PARAM_CHOICE) values[k].string = choice_name(p, values[k].integer);
    if (p->kind == PARAM_DTYPE) values[k].string = ext_dtype_name((ext_dtype)values[k].integer);
  }
  *arg = (ext_arg){p->name, param_arg_kind(p), p->is_list, a->count, {.list = values}};
  if (!p->is_list) arg->as.integer = values[0].integer;
  return EXT_OK;
}

static ext_place place_of_first_weight(const ext_bound *model) {
  for (const ext_arg *arg = model->args; arg < model->args + model->op->input_count; arg++) {
    const ext_tensor *first = arg->count > 0 ? values_of(arg)->tensor : NULL;
    if (first && !(op_is_pointwise(model->op) && first->ndim == 0)) return first->place;
  }
  return ext_cpu();
}

/* Fills in a bound op that only borrows its arguments. */
static ext_status check_and_spell(ext_call *call, ext_bound *model) {
  const ext_op *op = call->op;
  for (int i = 0; i < op->arg_count; i++) {
    const param *p = &op->params[i];
    if (call_lacks(call, i) || (p->optional && call->arguments[i].count == 0)) {
      if (p->kind == PARAM_INPUT) model->free_inputs |= 1U << i;
      continue;
    }
    EXT_TRY(refuse_unless_constant(p));
    EXT_TRY(spell_argument(call, p, &call->arguments[i], &model->args[i]));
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
      check_and_spell(&call, &model) == EXT_OK)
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
    return bound_blame(bound), false;

  ext_arg args[MAX_PARAMS] = {0};
  ext_call call;
  ext_status status = start_partial(&call, bound->op, bound_merge(bound, args), args, true);
  /* It joins late, as one entry stands for a list of any length. */
  call.arguments[index] = (argument){1, &call.arguments[index].single, {&example}};
  call.lacking &= ~(1U << index);
  if (status == EXT_OK) status = call_check_places_and_dtypes(&call);
  return call_end(&call, status) == EXT_OK;
}
