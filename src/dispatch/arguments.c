/* Matches a caller's arguments to the declared params. */
#include <inttypes.h>
#include <string.h>
#include <strings.h>

#include "dispatch/call.h"

static const char *const given_kinds[] = {"a tensor", "an int", "a float", "a string"};
static const char *const declared_kinds[] = {
    [PARAM_INPUT] = "a tensor",  [PARAM_BOOL] = "a bool",     [PARAM_INT] = "an int",
    [PARAM_FLOAT] = "a float",   [PARAM_STRING] = "a string", [PARAM_DTYPE] = "a dtype",
    [PARAM_CHOICE] = "a string",
};

ext_text label_of(const param *p, int64_t index) {
  ext_text label = {""};
  text_append(&label, p->is_list ? "%s[%" PRId64 "]" : "%s", p->name, index);
  return label;
}

/* Here and below, a message goes on from the argument's label. */
static ext_status convert_choice(const param *attribute, param_value *value) {
  for (int i = 0; i < attribute->choice_count; i++) {
    if (strcasecmp(value->string, attribute->choices[i].name) == 0) {
      value->integer = attribute->choices[i].position;
      return EXT_OK;
    }
  }
  ext_text choices = {""};
  for (int i = 0; i < attribute->choice_count; i++) {
    text_append(&choices, "%s%s",
                i == 0                            ? ""
                : i + 1 < attribute->choice_count ? ", "
                                                  : " or ",
                attribute->choices[i].name);
  }
  return ext_fail(EXT_INVALID_ARGUMENT, "is '%.64s', but must be %s", value->string, choices.chars);
}

static ext_status wrong_kind(const param *p, ext_arg_kind kind) {
  return ext_fail(EXT_WRONG_TYPE, "is %s, but must be %s", given_kinds[kind],
                  declared_kinds[p->kind]);
}

ext_status attribute_convert(const param *attribute, ext_arg_kind kind, param_value *value) {
  bool is_int = kind == EXT_ARG_INT, is_string = kind == EXT_ARG_STRING;
  if (is_string && !value->string) return ext_fail(EXT_INVALID_ARGUMENT, "is NULL");
  switch (attribute->kind) {
    case PARAM_BOOL:
      if (is_int) value->integer = value->integer != 0;
      return is_int ? EXT_OK : wrong_kind(attribute, kind);
    case PARAM_INT: return is_int ? EXT_OK : wrong_kind(attribute, kind);
    case PARAM_FLOAT:
      if (is_int) value->real = (double)value->integer;
      return is_int || kind == EXT_ARG_FLOAT ? EXT_OK : wrong_kind(attribute, kind);
    case PARAM_STRING: return is_string ? EXT_OK : wrong_kind(attribute, kind);
    case PARAM_CHOICE:
      return is_string ? convert_choice(attribute, value) : wrong_kind(attribute, kind);
    default:
      if (!is_int && !is_string) return wrong_kind(attribute, kind);
      if (is_string) value->integer = ext_dtype_from_name(value->string);
      if (dtype_is_valid(value->integer)) return EXT_OK;
      return is_string
                 ? ext_fail(EXT_WRONG_TYPE, "%s", ext_last_error())
                 : ext_fail(EXT_WRONG_TYPE, "is %" PRId64 ", which is not a dtype", value->integer);
  }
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

static ext_status convert_tensor(ext_call *call, const param *input, param_value *value) {
  const ext_tensor *given = value->tensor;
  if (!given) return ext_fail(EXT_INVALID_ARGUMENT, "is NULL");
  if (input->shape_only) return given->is_number ? EXT_OK : call_keep_shape_alone(call, value);
  if (call->infers) return EXT_OK;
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

static ext_status convert_input(ext_call *call, const param *input, ext_arg_kind kind,
                                param_value *value) {
  if (kind == EXT_ARG_TENSOR) return convert_tensor(call, input, value);
  if (kind == EXT_ARG_STRING || !op_is_pointwise(call->op)) return wrong_kind(input, kind);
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

static ext_status check_list(const param *p, const ext_arg *arg) {
  if (arg->is_list != p->is_list) {
    return ext_fail(EXT_WRONG_TYPE, "%s must %sbe a list", p->name, p->is_list ? "" : "not ");
  }
  if (!p->is_list) return EXT_OK;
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

static ext_status bind(ext_call *call, const param *p, const ext_arg *arg, argument *to) {
  _Static_assert(sizeof(param_value) == sizeof(void *),
                 "lists of any kind are read as param_values");
  if (to->values) return ext_fail(EXT_WRONG_TYPE, "%s is given twice", p->name);
  if ((unsigned)arg->kind > EXT_ARG_STRING)
    return ext_fail(EXT_WRONG_TYPE, "%s has the unknown kind %d", p->name, (int)arg->kind);
  if (p->optional && (arg->is_list ? p->is_list && arg->count == 0
                                   : arg->kind == EXT_ARG_TENSOR && !arg->as.tensor)) {
    *to = (argument){.values = &to->single};
    return EXT_OK;
  }
  EXT_TRY(check_list(p, arg));
  to->count = p->is_list ? arg->count : 1;
  size_t bytes = (size_t)to->count * sizeof(param_value);
  to->values = p->is_list ? call_allocate(call, bytes) : &to->single;
  if (!to->values) return EXT_OUT_OF_MEMORY;
  if (bytes) memcpy(to->values, p->is_list ? arg->as.list : &arg->as, bytes);

  for (int64_t i = 0; i < to->count; i++) {
    ext_status status = p->kind == PARAM_INPUT ? convert_input(call, p, arg->kind, &to->values[i])
                                               : attribute_convert(p, arg->kind, &to->values[i]);
    if (status != EXT_OK) return ext_fail(status, "%s %s", label_of(p, i).chars, ext_last_error());
  }
  return EXT_OK;
}

static ext_status find_param(const ext_op *op, const char *name, int *index) {
  int found = op_find_param(op, name, strlen(name));
  if (found >= 0 && found < op->arg_count) {
    *index = found;
    return EXT_OK;
  }
  ext_text names = {""};
  for (int i = 0; i < op->arg_count; i++)
    text_append(&names, "%s%s", i ? ", " : "", op->params[i].name);
  return ext_fail(EXT_WRONG_TYPE, "no argument is named '%.64s'; there are %s", name, names.chars);
}

ext_status call_bind(ext_call *call, int arg_count, const ext_arg *args) {
  const ext_op *op = call->op;
  if (arg_count < 0 || (arg_count > 0 && !args))
    return ext_fail(EXT_INVALID_ARGUMENT, "args is NULL, or its count is negative");
  for (int i = 0; i < op->arg_count; i++) call->arguments[i].values = NULL;

  for (int i = 0, index = 0; i < arg_count; i++, index++) {
    if (args[i].name) EXT_TRY(find_param(op, args[i].name, &index));
    if (index >= op->arg_count)
      return ext_fail(EXT_WRONG_TYPE, "%d arguments were given, but it takes %d", arg_count,
                      op->arg_count);
    EXT_TRY(bind(call, &op->params[index], &args[i], &call->arguments[index]));
  }
  for (int i = 0; i < op->arg_count; i++) {
    argument *a = &call->arguments[i];
    if (a->values) continue;
    const param *p = &op->params[i];
    if (!p->has_default && !p->optional)
      return ext_fail(EXT_WRONG_TYPE, "the argument %s is missing", p->name);
    *a = (argument){.count = p->default_count, .values = p->has_default ? p->defaults : &a->single};
    if (p->has_default && !p->is_list) a->single = p->defaults[0];
  }
  return EXT_OK;
}
