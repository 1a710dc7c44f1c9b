/* Makes arguments of the kinds that an op declares, with shapes and values from a fuzzer's
 * input. */
#pragma once

#include "dispatch/host.h"
#include "fuzz.h"

enum { MOST_ENTRIES = 3, MOST_OUTPUTS = 8 };

typedef struct arguments {
  int count;
  ext_arg args[MAX_PARAMS];
  param_value values[MAX_PARAMS][MOST_ENTRIES];
} arguments;

static inline ext_dtype next_dtype(stream *s, const ext_op *op, const param *p) {
  dtype_set allowed = p->dtypes;
  if (p->type_variable != NONE) allowed |= op->type_variables[p->type_variable].dtypes;
  ext_dtype dtype = (ext_dtype)(next_byte(s) % EXT_COMPLEX128 + 1);
  while (!(allowed & dtype_bit(dtype))) dtype = (ext_dtype)(dtype % EXT_COMPLEX128 + 1);
  return dtype;
}

/* One that is large has no memory, and one that is too large is NULL. Those are arguments too. */
static inline ext_tensor *next_tensor(stream *s, const ext_op *op, const param *p) {
  int ndim = p->rule_count + (p->variadic == NONE ? 0 : next_byte(s) % 4 - 1);
  int64_t shape[EXT_MAX_NDIM];
  for (int d = 0; d < ndim; d++) shape[d] = next_number(s) ^ 1;
  ext_tensor *tensor = ext_tensor_new(ext_cpu(), next_dtype(s, op, p), ndim, shape);
  if (tensor && tensor->size <= 4096) REQUIRE(ext_tensor_fill(tensor, next_byte(s)) == EXT_OK);
  return tensor;
}

static inline param_value next_value(stream *s, const ext_op *op, const param *p) {
  switch (p->kind) {
    case PARAM_INPUT: return (param_value){.tensor = next_tensor(s, op, p)};
    case PARAM_DTYPE: return (param_value){.string = ext_dtype_name(next_dtype(s, op, p))};
    case PARAM_STRING: return (param_value){.string = "text"};
    case PARAM_CHOICE:
      return (param_value){.string = p->choices[next_byte(s) % p->choice_count].name};
    default: return (param_value){.integer = next_number(s)};
  }
}

static inline void make_arguments(stream *s, const ext_op *op, param_set wanted, arguments *a) {
  for (a->count = 0; wanted;) {
    const param *p = &op->params[param_set_take(&wanted)];
    if ((p->optional || p->has_default) && next_byte(s) % 2) continue;
    int count = p->is_list ? (next_byte(s) + 1) % (MOST_ENTRIES + 1) : 1;
    param_value *values = a->values[a->count];
    for (int k = 0; k < count; k++) values[k] = next_value(s, op, p);
    ext_arg *arg = &a->args[a->count++];
    *arg = (ext_arg){p->name, param_arg_kind(p), p->is_list, count, {.list = values}};
    if (!p->is_list) arg->as.integer = values->integer;
  }
}

static inline void release_arguments(arguments *a) {
  for (int i = 0; i < a->count; i++) {
    for (int k = 0; a->args[i].kind == EXT_ARG_TENSOR && k < a->args[i].count; k++)
      ext_tensor_release((ext_tensor *)a->values[i][k].tensor);
  }
}

static inline void release_outputs(ext_status status, ext_tensor **outputs) {
  for (int i = 0; i < MOST_OUTPUTS; i++) {
    REQUIRE(status == EXT_OK || !outputs[i]);
    ext_tensor_release(outputs[i]);
  }
}
