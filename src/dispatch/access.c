/* The accessors with which a kernel or a shape rule reads its call: ext_input, ext_attr_int,
 * ext_dim and the rest. Each finds a param by its name, and abandons the call if there is no such
 * param. */
#include "dispatch/call.h"

void call_note_failure(ext_call *call) {
  ext_status none = EXT_OK; /* threads of a parallel loop may fail at once */
  if (!call || !__atomic_compare_exchange_n(&call->failure, &none, ext_last_status(), false,
                                            __ATOMIC_RELAXED, __ATOMIC_RELAXED))
    return;
  call->failure_text.chars[0] = '\0';
  text_append(&call->failure_text, "%s", ext_last_error());
}

ext_status call_abandon(ext_call *call) {
  call_note_failure(call);
  if (call) guard_leave();
  return ext_last_status();
}

typedef struct entry {
  ext_kernel *function;
  ext_call *call;
} entry;

static ext_status enter(void *given) {
  const entry *e = given;
  return e->function(e->call);
}

ext_status call_enter_op(ext_call *call, ext_kernel *function) {
  unsigned failures = *call->thread;
  ext_status status = guard_run(call->op->unwinder, enter, &(entry){function, call});
  if (call->failure != EXT_OK) return ext_fail(call->failure, "%s", call->failure_text.chars);
  if (status == EXT_OK || *call->thread != failures) return status;
  return ext_fail(status, "it gave the status %d with no message; return ext_fail(status, ...)",
                  status);
}

COLD static void note_unknown(ext_call *call, const char *function, const char *name) {
  ext_fail(EXT_RUNTIME_ERROR,
           "%s asked for '%.64s', but the declaration has nothing of that name and kind", function,
           name ? name : "NULL");
  call_abandon(call);
}

static inline int find(ext_call *call, const char *name, unsigned kinds, bool is_list,
                       const char *function) {
  if (call && name) {
    for (int i = op_search_start(call->op, name); i < call->op->param_count; i++) {
      const param *p = &call->op->params[i];
      if (!same_name(p->name, name)) continue;
      bool of_kind =
          kinds >> p->kind & 1 || (p->mutated && call->shaped && kinds >> PARAM_OUTPUT & 1);
      if (of_kind && p->is_list == is_list) return i;
    }
  }
  note_unknown(call, function, name);
  return NONE;
}

int call_find(ext_call *call, const char *name, unsigned kinds, bool is_list,
              const char *function) {
  return find(call, name, kinds, is_list, function);
}

static inline param_value single(ext_call *call, const char *name, unsigned kinds,
                                 const char *function) {
  int index = find(call, name, kinds, false, function);
  return !call || index == NONE ? (param_value){0} : call->arguments[index].single;
}

static const void *list(ext_call *call, const char *name, unsigned kinds, const char *function) {
  int index = find(call, name, kinds, true, function);
  if (!call || index == NONE) return NULL;
  const argument *a = &call->arguments[index];
  return a->count == 0 && call->op->params[index].optional ? NULL : a->values;
}

const ext_tensor *ext_input(ext_call *call, const char *name) {
  return single(call, name, 1U << PARAM_INPUT, __func__).tensor;
}

const ext_tensor *const *ext_inputs(ext_call *call, const char *name) {
  return list(call, name, 1U << PARAM_INPUT, __func__);
}

/* A shape rule has no outputs yet. */
static unsigned output_kinds(const ext_call *call) {
  return call && call->shaped ? 1U << PARAM_OUTPUT : 0;
}

ext_tensor *ext_output(ext_call *call, const char *name) {
  return (ext_tensor *)single(call, name, output_kinds(call), __func__).tensor;
}

ext_tensor *const *ext_outputs(ext_call *call, const char *name) {
  return list(call, name, output_kinds(call), __func__);
}

bool ext_attr_bool(ext_call *call, const char *name) {
  return single(call, name, 1U << PARAM_BOOL, __func__).integer;
}

int64_t ext_attr_int(ext_call *call, const char *name) {
  return size_pin(single(call, name, 1U << PARAM_INT | 1U << PARAM_CHOICE, __func__).integer);
}

/* While a host infers shapes, a float may have no value yet. Reading it makes the host give one. */
static const double *floats(ext_call *call, const char *name, bool is_list, const char *function) {
  int index = find(call, name, 1U << PARAM_FLOAT, is_list, function);
  if (!call || index == NONE) return NULL;
  argument *a = &call->arguments[index];
  if (call->inference && call->inference->open_floats >> index & 1)
    call->inference->pin_floats(call->inference, index, a->count, a->values);
  return &a->values->real;
}

double ext_attr_float(ext_call *call, const char *name) {
  const double *value = floats(call, name, false, __func__);
  return value ? *value : 0;
}

bool ext_attr_is_known(ext_call *call, const char *name) {
  bool is_list = false;
  for (int i = 0; call && name && i < call->op->arg_count; i++)
    is_list |= call->op->params[i].is_list && same_name(call->op->params[i].name, name);
  int index = call_find(call, name, 1U << PARAM_FLOAT, is_list, __func__);
  return call && index != NONE && !(call->inference && call->inference->open_floats >> index & 1);
}

ext_dtype ext_attr_dtype(ext_call *call, const char *name) {
  return (ext_dtype)single(call, name, 1U << PARAM_DTYPE, __func__).integer;
}

const char *ext_attr_string(ext_call *call, const char *name) {
  int index = call_find(call, name, 1U << PARAM_STRING | 1U << PARAM_CHOICE, false, __func__);
  if (index == NONE) return NULL;
  const param *p = &call->op->params[index];
  param_value value = call->arguments[index].single;
  return p->kind == PARAM_CHOICE ? choice_name(p, value.integer) : value.string;
}

const int64_t *ext_attr_ints(ext_call *call, const char *name) {
  unsigned kinds = 1U << PARAM_INT | 1U << PARAM_CHOICE | 1U << PARAM_BOOL | 1U << PARAM_DTYPE;
  int index = call_find(call, name, kinds, true, __func__);
  if (!call || index == NONE) return NULL;
  const argument *a = &call->arguments[index];
  for (int64_t k = 0; call->inference && k < a->count; k++) {
    if (size_is_symbol(a->values[k].integer)) a->values[k].integer = size_pin(a->values[k].integer);
  }
  return &a->values->integer;
}

const double *ext_attr_floats(ext_call *call, const char *name) {
  return floats(call, name, true, __func__);
}

const char *const *ext_attr_strings(ext_call *call, const char *name) {
  return list(call, name, 1U << PARAM_STRING, __func__);
}

/* A dim, or below a type variable, that only an absent input would set is 0. */
int64_t call_named_size(ext_call *call, const char *name, const char *function) {
  for (int i = 0; call && name && i < call->op->named_dim_count; i++) {
    if (!same_name(call->op->named_dims[i], name)) continue;
    return call->op->has_dims ? call->named_dims[i].value
                              : single(call, name, 1U << PARAM_INT, function).integer;
  }
  note_unknown(call, function, name);
  return 0;
}

int64_t ext_dim(ext_call *call, const char *name) {
  return size_pin(call_named_size(call, name, __func__));
}

ext_dtype ext_type(ext_call *call, const char *name) {
  for (int i = 0; call && name && i < call->op->type_variable_count; i++) {
    if (same_name(call->op->type_variables[i].name, name)) return call->types[i].dtype;
  }
  note_unknown(call, __func__, name);
  return EXT_NO_DTYPE;
}

ext_status ext_fault_sink_open(ext_call *call, ext_fault_describer *describe,
                               ext_fault_sink *sink) {
  if (!call || !describe || !sink || !place_is_gpu(call->place)) {
    return ext_fail(EXT_RUNTIME_ERROR, "%s needs a call on a GPU, a describer and a sink",
                    __func__);
  }
  call->opened_sink = true;
  return gpu_open_fault_sink(call->place, call->op->name, describe, sink);
}
