/* Step 1 of a call: matches the caller's arguments, by position or name, to the declared params. It
 * converts attributes, fills in defaults, and wraps a plain number as a tensor. */
#include <inttypes.h>
#include <string.h>

#include "dispatch/call.h"

ext_text label_of(const param *p, int64_t index) {
  ext_text label = {""};
  text_append(&label, p->is_list ? "%s[%" PRId64 "]" : "%s", p->name, index);
  return label;
}

ext_status call_keep_shape_alone(ext_call *call, param_value *input) {
  const ext_tensor *given = input->tensor;
  ext_tensor *own = call_copy_fields(call, given);
  if (!own) return EXT_OUT_OF_MEMORY;
  own->data = NULL;
  own->storage = NULL;
  own->is_number = false;
  input->tensor = own;
  return layout_set_shape(own, given->ndim, given->shape);
}

/* Messages here and below start with a verb, as `blame` puts the argument's name in front.
 *
 * For an input that is declared `mut` or `shape`, or that has no memory. */
static ext_status convert_tensor(ext_call *call, const param *input, param_value *value) {
  const ext_tensor *given = value->tensor;
  if (input->shape_only) return given->is_number ? EXT_OK : call_keep_shape_alone(call, value);
  if (call->inference) return EXT_OK;
  if (!given->data && !param_is_read_at_times(input))
    return ext_fail(EXT_INVALID_ARGUMENT,
                    "is not allocated yet; call ext_tensor_mutable_data first");
  if (!input->mutated) return EXT_OK;
  EXT_TRY(tensor_check_writable(given, "is written in place, but"));

  /* A kernel gets its own copy of the fields, so that it can't change the caller's handle. */
  ext_tensor *own = call_copy_fields(call, given);
  if (!own) return EXT_OUT_OF_MEMORY;
  own->borrowed = true;
  value->tensor = own;
  return EXT_OK;
}

static ext_status convert_number(ext_call *call, const param *input, ext_arg_kind kind,
                                 param_value *value) {
  if (kind == EXT_ARG_STRING || !op_is_pointwise(call->op) || input->mutated)
    return param_refuse_kind(input, kind);
  struct number {
    ext_tensor tensor;
    param_value value;
  } *number = call_allocate(call, sizeof *number);
  if (!number) return EXT_OUT_OF_MEMORY;
  tensor_init(&number->tensor, ext_cpu(), kind == EXT_ARG_INT ? EXT_INT64 : EXT_FLOAT64, 0, NULL);
  number->value = *value;
  number->tensor.data = (char *)&number->value;
  number->tensor.is_number = true;
  value->tensor = &number->tensor;
  return EXT_OK;
}

static inline void note_input(ext_call *call, const param *input, const ext_tensor *tensor) {
  if (!call->survey.has_inputs) call->place = tensor->place;
  call->survey.has_inputs = true;
  if (!place_same(tensor->place, call->place)) call->survey.mixed_places = true;
  if (tensor->ndim == 0 && !place_is_gpu(tensor->place)) call->survey.any_scalar = true;
  call_note_tensor(call, input, tensor);
}

static inline ext_status convert(ext_call *call, const param *p, ext_arg_kind kind,
                                 param_value *value) {
  if (p->kind == PARAM_INT && kind == EXT_ARG_INT) return EXT_OK;
  if (p->kind != PARAM_INPUT) return attribute_convert(p, kind, value);
  if (kind != EXT_ARG_TENSOR) {
    EXT_TRY(convert_number(call, p, kind, value));
  } else if (!value->tensor) {
    return ext_fail(EXT_INVALID_ARGUMENT, "is NULL");
  } else if (!value->tensor->data || p->mutated || p->shape_only) {
    EXT_TRY(convert_tensor(call, p, value));
  }
  note_input(call, p, value->tensor);
  return EXT_OK;
}

COLD static ext_status blame(ext_status status, const param *p, int64_t index) {
  return ext_fail(status, "%s %s", label_of(p, index).chars, ext_last_error());
}

static ext_status check_list(const param *p, const ext_arg *arg) {
  if (p->min_length == p->max_length && arg->count != p->max_length) {
    return ext_fail(EXT_INVALID_ARGUMENT, "%s has %" PRId64 " entries, but must have %" PRId64,
                    p->name, arg->count, p->max_length);
  }
  if (arg->count < p->min_length || arg->count > p->max_length) {
    return ext_fail(EXT_INVALID_ARGUMENT,
                    "%s has %" PRId64 " entries, but must have from %" PRId64 " to %" PRId64,
                    p->name, arg->count, p->min_length, p->max_length);
  }
  return arg->count > 0 && !arg->as.list ? ext_fail(EXT_INVALID_ARGUMENT, "%s is NULL", p->name)
                                         : EXT_OK;
}

OUT_OF_LINE static ext_status bind_list(ext_call *call, const param *p, const ext_arg *arg,
                                        argument *to) {
  _Static_assert(sizeof(param_value) == sizeof(void *),
                 "lists of any kind are read as param_values");
  EXT_TRY(check_list(p, arg));
  size_t bytes = (size_t)arg->count * sizeof(param_value);
  param_value *values = call_allocate(call, bytes);
  if (!values) return EXT_OUT_OF_MEMORY;
  if (bytes) memcpy(values, arg->as.list, bytes);
  *to = (argument){.count = arg->count, .values = values};
  for (int64_t i = 0; i < arg->count; i++) {
    ext_status status = convert(call, p, arg->kind, &values[i]);
    if (status != EXT_OK) return blame(status, p, i);
  }
  return EXT_OK;
}

static ext_status bind(ext_call *call, const param *p, const ext_arg *arg, argument *to) {
  if ((unsigned)arg->kind > EXT_ARG_STRING)
    return ext_fail(EXT_WRONG_TYPE, "%s has the unknown kind %d", p->name, (int)arg->kind);
  if (p->optional && (arg->is_list ? p->is_list && arg->count == 0
                                   : arg->kind == EXT_ARG_TENSOR && !arg->as.tensor)) {
    *to = (argument){.values = &to->single};
    return EXT_OK;
  }
  if (arg->is_list != p->is_list)
    return ext_fail(EXT_WRONG_TYPE, "%s must %sbe a list", p->name, p->is_list ? "" : "not ");
  if (p->is_list) return bind_list(call, p, arg, to);
  *to = (argument){1, &to->single, {.integer = arg->as.integer}};
  ext_status status = convert(call, p, arg->kind, &to->single);
  return status == EXT_OK ? EXT_OK : blame(status, p, 0);
}

static ext_status bind_default(ext_call *call, int index) {
  const param *p = &call->op->params[index];
  argument *to = &call->arguments[index];
  if (!p->has_default && !p->optional) {
    if (!call->partial || p->kind != PARAM_INPUT)
      return ext_fail(EXT_WRONG_TYPE, "the argument %s is missing", p->name);
    call->lacking |= 1U << index;
  }
  *to = (argument){.count = p->default_count, .values = p->has_default ? p->defaults : &to->single};
  if (p->has_default && !p->is_list) to->single = p->defaults[0];
  return EXT_OK;
}

static int find_argument(const ext_op *op, const char *name) {
  for (int i = op_search_start(op, name); i < op->arg_count; i++) {
    if (same_name(op->params[i].name, name)) return i;
  }
  return NONE;
}

COLD static ext_status refuse_name(const ext_op *op, const char *name) {
  ext_text names = {""};
  for (int i = 0; i < op->arg_count; i++)
    text_append(&names, "%s%s", i ? ", " : "", op->params[i].name);
  return ext_fail(EXT_WRONG_TYPE, "no argument is named '%.64s'; there are %s", name, names.chars);
}

ext_status call_bind(ext_call *call, int arg_count, const ext_arg *args) {
  const ext_op *op = call->op;
  if (arg_count < 0 || (arg_count > 0 && !args))
    return ext_fail(EXT_INVALID_ARGUMENT, "args is NULL, or its count is negative");

  int bound = call->alike ? op->input_count : 0;
  param_set missing = (param_set)((UINT64_C(1) << op->arg_count) - (UINT64_C(1) << bound));
  for (int i = bound, index = bound; i < arg_count; i++, index++) {
    if (args[i].name) index = find_argument(op, args[i].name);
    if (index == NONE) return refuse_name(op, args[i].name);
    if (index >= op->arg_count)
      return ext_fail(EXT_WRONG_TYPE, "%d arguments were given, but it takes %d", arg_count,
                      op->arg_count);
    if (!(missing >> index & 1))
      return ext_fail(EXT_WRONG_TYPE, "%s is given twice", op->params[index].name);
    missing &= ~(1U << index);
    EXT_TRY(bind(call, &op->params[index], &args[i], &call->arguments[index]));
  }
  while (missing) EXT_TRY(bind_default(call, param_set_take(&missing)));
  return EXT_OK;
}
