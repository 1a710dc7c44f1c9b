/* Step 2 of a call: checks that the inputs are on one place, binds each type variable to a dtype,
 * and converts plain numbers to the dtype of the tensors that they go with. */
#include <ext_tensor/detail/convert.h>
#include <inttypes.h>

#include "dispatch/call.h"

/* A `mut` input is never a scalar: it must be on the call's place, and have its declared dtype. */
static bool is_scalar(const ext_call *call, const param *p, const ext_tensor *tensor) {
  return op_takes_as_scalar(call->op, tensor) && !p->mutated;
}

/* A `shape` input may be anywhere, and gives the place only if no other input does. */
OUT_OF_LINE static ext_status check_places(ext_call *call) {
  origin first = {NULL, 0};
  call->place = ext_cpu();
  for (int i = 0; i < call->op->input_count; i++) {
    const param *p = &call->op->params[i];
    for (int64_t k = 0; k < call->arguments[i].count; k++) {
      const ext_tensor *tensor = call->arguments[i].values[k].tensor;
      if (is_scalar(call, p, tensor) || (p->shape_only && first.param)) continue;
      if (!first.param || first.param->shape_only) {
        first = (origin){p, k};
        call->place = tensor->place;
      } else if (!place_same(tensor->place, call->place)) {
        return ext_fail(EXT_INVALID_ARGUMENT,
                        "%s is on %s, but %s is on %s; copy one to the other's place",
                        label_of(p, k).chars, text_of_place(tensor->place).chars,
                        label_of(first.param, first.index).chars, text_of_place(call->place).chars);
      }
    }
  }
  return EXT_OK;
}

COLD static ext_status refuse_dtype(const ext_call *call, const param *p, int64_t index,
                                    ext_dtype dtype) {
  int variable = p->type_variable;
  ext_dtype bound = call_bound_dtype(call, p);
  if (!bound) {
    dtype_set open = variable == NONE ? 0 : call->op->type_variables[variable].dtypes;
    return ext_fail(EXT_WRONG_TYPE, "%s is %s, but must be %s", label_of(p, index).chars,
                    ext_dtype_name(dtype), text_of_dtypes(open | p->dtypes).chars);
  }
  origin from = call->types[variable].from;
  return ext_fail(EXT_WRONG_TYPE, "%s is %s, but must be %s, since %s is %s; cast one of them",
                  label_of(p, index).chars, ext_dtype_name(dtype),
                  text_of_dtypes(dtype_bit(bound) | p->dtypes).chars,
                  label_of(from.param, from.index).chars, ext_dtype_name(bound));
}

static inline ext_status check_dtype(ext_call *call, const param *p, int64_t index,
                                     ext_dtype dtype) {
  int variable = p->type_variable;
  if (variable != NONE) {
    ext_dtype bound = call->types[variable].dtype;
    if (dtype == bound) return EXT_OK;
    if (!bound && call->op->type_variables[variable].dtypes & dtype_bit(dtype)) {
      call->types[variable].from = (origin){p, index};
      call->types[variable].dtype = dtype;
      return EXT_OK;
    }
  }
  return p->dtypes & dtype_bit(dtype) ? EXT_OK : refuse_dtype(call, p, index, dtype);
}

static ext_text text_of_number(const ext_tensor *number) {
  ext_text text = {""};
  const double *parts = (const double *)number->data;
  switch (number->dtype) {
    case EXT_INT64: text_append(&text, "%" PRId64, *(const int64_t *)number->data); break;
    case EXT_UINT64: text_append(&text, "%" PRIu64, *(const uint64_t *)number->data); break;
    case EXT_FLOAT64: text_append(&text, "%.15g", parts[0]); break;
    default: text_append(&text, "%g%+gj", parts[0], parts[1]);
  }
  return text;
}

/* Whether `element`, which is `number` cast to `dtype`, still has its value. Floats may round. */
static bool holds(ext_dtype dtype, const void *element, const ext_tensor *number) {
  if (number->dtype == EXT_COMPLEX128) return dtype_table[dtype].family == FAMILY_COMPLEX;
  if (!ext_is_integral_(dtype) && dtype_table[dtype].family != FAMILY_SCALE) return true;
  double given, kept;
  ext_cast_element_(EXT_FLOAT64, &given, number->dtype, number->data);
  ext_cast_element_(EXT_FLOAT64, &kept, dtype, element);
  /* From 2^63 on, a double can't tell the end of a range from what saturated to it. */
  return kept == given &&
         (ext_is_integral_(number->dtype) || !ext_is_integral_(dtype) || fabs(given) < 0x1p63);
}

static ext_status convert_number(ext_call *call, const param *p, param_value *value) {
  ext_dtype dtype = ext_computing_dtype(call_bound_dtype(call, p));
  if (p->type_variable == NONE) dtype = dtype_widest(p->dtypes);
  if (!dtype_is_valid(dtype))
    return ext_fail(EXT_WRONG_TYPE, "%s is a number, and there is no tensor to give it a dtype",
                    p->name);
  if (dtype_check_castable(dtype) != EXT_OK) return error_prefix(p->name);

  ext_tensor *converted = call_copy_fields(call, value->tensor);
  char *element = call_allocate(call, sizeof(ext_complex128));
  if (!converted || !element) return EXT_OUT_OF_MEMORY;
  ext_cast_element_(dtype, element, value->tensor->dtype, value->tensor->data);
  if (!holds(dtype, element, value->tensor)) {
    return ext_fail(EXT_INVALID_ARGUMENT, "%s is %s, which %s can't hold; cast the tensor first",
                    p->name, text_of_number(value->tensor).chars, ext_dtype_name(dtype));
  }
  converted->dtype = dtype;
  converted->data = element;
  value->tensor = converted;
  return EXT_OK;
}

/* A number, or a float32 scalar, may go with float16 tensors. So it must not bind their type
 * variable, and is checked after them. */
static bool waits_for_others(const ext_call *call, const param *p, const ext_tensor *tensor) {
  return is_scalar(call, p, tensor) && (tensor->is_number || tensor->dtype == EXT_FLOAT32);
}

/* This runs twice. A float32 input that is declared `T | float32` fits whatever T is, so the first
 * pass skips it. It binds T in the `last` pass, if no other input has. */
static inline ext_status check_dtypes(ext_call *call, bool last) {
  for (param_set left = call->op->typed_args; left;) {
    int i = param_set_take(&left);
    const param *p = &call->op->params[i];
    const argument *a = &call->arguments[i];
    for (int64_t k = 0; k < a->count; k++) {
      bool is_input = p->kind == PARAM_INPUT;
      if (is_input && call->survey.any_scalar && waits_for_others(call, p, a->values[k].tensor))
        continue;
      ext_dtype dtype = is_input ? a->values[k].tensor->dtype : (ext_dtype)a->values[k].integer;
      if (last || !(p->dtypes & dtype_bit(dtype))) EXT_TRY(check_dtype(call, p, k, dtype));
    }
  }
  return EXT_OK;
}

static bool has_open_type(const ext_call *call) {
  for (int i = 0; i < call->op->type_variable_count; i++) {
    if (!call->types[i].dtype) return true;
  }
  return false;
}

OUT_OF_LINE static ext_status check_scalars(ext_call *call) {
  const ext_op *op = call->op;
  for (int i = 0; i < op->input_count; i++) {
    const ext_tensor *tensor = call->arguments[i].single.tensor;
    if (!tensor) continue;
    bool stands_in = ext_computing_dtype(call_bound_dtype(call, &op->params[i])) == EXT_FLOAT32;
    if (waits_for_others(call, &op->params[i], tensor) && !tensor->is_number && !stands_in)
      EXT_TRY(check_dtype(call, &op->params[i], 0, EXT_FLOAT32));
  }
  for (int i = 0; i < op->input_count; i++) {
    param_value *value = &call->arguments[i].single;
    if (!value->tensor || (call->lacking && !call_bound_dtype(call, &op->params[i]))) continue;
    if (value->tensor->is_number) EXT_TRY(convert_number(call, &op->params[i], value));
  }
  return EXT_OK;
}

ext_status call_check_places_and_dtypes(ext_call *call) {
  if (call->survey.mixed_places) EXT_TRY(check_places(call));
  for (int i = 0; i < call->op->type_variable_count; i++) call->types[i].dtype = EXT_NO_DTYPE;
  EXT_TRY(check_dtypes(call, false));
  if (has_open_type(call)) EXT_TRY(check_dtypes(call, true));
  return call->survey.any_scalar && op_is_pointwise(call->op) ? check_scalars(call) : EXT_OK;
}
