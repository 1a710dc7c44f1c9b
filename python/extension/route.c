/* Decides who runs a call from Python. docs/pytorch.md has the rules in a user's words. */
#include "extension.h"

/* What the tensors among a call's arguments are. */
typedef struct survey {
  const ext_op *op;
  PyObject *claimant; /* the adapter of a framework that must run the call itself */
  bool any_torch, any_foreign, any_on_gpu;
  bool any_unread, any_unread_on_gpu;
  bool needs_gradient;
  bool any_special; /* a subclass, a symbol, a tangent, or a tensor with no plain memory */
  bool is_malformed;
  bool any_half, dtypes_clash;
  ext_dtype types[MAX_TYPE_VARIABLES];
} survey;

static void note_dtype(survey *s, const param *p, ext_dtype dtype) {
  s->any_half |= dtype == EXT_FLOAT16 || dtype == EXT_BFLOAT16;
  if (p->dtypes & dtype_bit(dtype)) return;
  int variable = p->type_variable;
  if (variable != NONE && !s->types[variable] &&
      s->op->type_variables[variable].dtypes & dtype_bit(dtype))
    s->types[variable] = dtype;
  s->dtypes_clash |= variable == NONE || s->types[variable] != dtype;
}

/* Here and below, `p` is NULL for a tensor of `out=`. */
static int note_torch_tensor(survey *s, const param *p, PyObject *object) {
  s->any_torch = true;
  if (!native_is_ready && torch_seek_natives(object) < 0) return -1;
  if (!native_is_ready) return s->any_special = true, 0; /* so only PyTorch can tell what it is */

  native_facts facts = native_facts_of(object);
  int special = facts.is_ordinary ? 0 : !p ? 1 : torch_lacks_plain_memory(object);
  if (special == 0 && torch_is_in_forward_mode()) special = torch_has_tangent(object);
  s->any_special |= special > 0;
  s->any_on_gpu |= facts.is_on_gpu;
  s->needs_gradient |= facts.needs_gradient && !(p && p->shape_only);
  if (p) note_dtype(s, p, facts.dtype);
  return special < 0 ? -1 : 0;
}

static int note_unread(survey *s, PyObject *object) {
  ext_place place;
  s->any_unread = true;
  int is_plain = torch_place_of_unread(object, &place);
  s->any_special |= is_plain == 0;
  s->any_unread_on_gpu |= is_plain > 0 && place_is_gpu(place);
  return is_plain < 0 ? -1 : 0;
}

static int note_entry(survey *s, const param *p, PyObject *object) {
  if (torch_adapter_if_plain(object)) return note_torch_tensor(s, p, object);
  if (object == Py_None || is_number(object)) return 0;
  if (tensor_unwrap(object)) return s->any_foreign = true, 0;
  PyObject *adapter = adapter_of(object); /* which may be the first to load PyTorch's */
  if (!adapter) return -1;
  if (torch_adapter_if_plain(object)) return note_torch_tensor(s, p, object);
  if (torch_is_unread(object)) return note_unread(s, object);
  if (adapter_is_torch(adapter)) return s->any_special = true, 0;
  s->any_foreign = true;
  int claims = s->claimant ? 0 : adapter_claims(adapter, object);
  if (claims > 0) s->claimant = adapter;
  return claims < 0 ? -1 : 0;
}

typedef int entry_visitor(survey *s, const param *p, PyObject *object);

/* Visits an object, or the entries of as many levels of lists and tuples as `depth` says. */
static int visit(survey *s, const param *p, PyObject *object, int depth, entry_visitor *note) {
  bool is_list = depth > 0 && PyList_Check(object);
  if (!is_list && !(depth > 0 && PyTuple_Check(object))) {
    s->is_malformed |= p && depth > 0 && object != Py_None;
    if (note(s, p, object) == 0) return 0;
    return add_error_context(s->op->name, p ? p->name : "out", -1), -1;
  }
  if (Py_SIZE(object) > (p ? p->max_length : MAX_LIST_LENGTH)) return s->is_malformed = true, 0;
  for (Py_ssize_t k = 0; k < Py_SIZE(object); k++) {
    PyObject *entry = Py_NewRef(is_list ? PyList_GetItem(object, k) : PyTuple_GetItem(object, k));
    int status = p ? note(s, p, entry) : visit(s, p, entry, depth - 1, note);
    Py_DECREF(entry);
    if (status < 0 && p) add_error_context(s->op->name, p->name, k);
    if (status < 0) return -1;
  }
  return 0;
}

/* An attribute that is not a plain value could change before the backward, so that call goes the
 * dispatcher's way, which reads it once. A symbol can go no other way. */
static int note_attribute(survey *s, const param *p, PyObject *object) {
  (void)p;
  if (is_number(object) || PyUnicode_Check(object) || torch_dtype_of(object)) return 0;
  int is_symbol = torch_is_symbol(object);
  s->any_special |= s->needs_gradient || is_symbol > 0;
  return is_symbol < 0 ? -1 : 0;
}

static int take_survey(survey *s, PyObject *const *given, PyObject *out) {
  for (int i = 0; i < s->op->arg_count; i++) {
    const param *p = &s->op->params[i];
    entry_visitor *note = p->kind == PARAM_INPUT ? note_entry : note_attribute;
    s->is_malformed |= !given[i] && !p->optional && !p->has_default;
    if (given[i] && visit(s, p, given[i], p->is_list, note) < 0) return -1;
  }
  return out ? visit(s, NULL, out, 2, note_entry) : 0; /* it may be a tuple of lists */
}

route route_of(const ext_op *op, PyObject *const *given, PyObject *out, bool can_record,
               PyObject **claimant) {
  survey s = {.op = op};
  if (take_survey(&s, given, out) < 0) return ROUTE_FAILED;
  *claimant = s.claimant;
  if (s.claimant) return ROUTE_FRAMEWORK;
  if (s.any_special || (s.any_torch && native_is_intercepted())) return ROUTE_DISPATCHER;

  /* Results are made beside a real tensor, so an Unread needs one on its place. */
  if (s.any_unread && (!s.any_torch || s.any_foreign || s.any_unread_on_gpu > s.any_on_gpu))
    return ROUTE_DISPATCHER;

  /* Autocast changes only a call that its dtypes would fail, so no other pays for the question. */
  int casts = s.dtypes_clash || (s.any_half && s.any_foreign) ? torch_is_autocasting() : 0;
  if (casts) return casts > 0 ? ROUTE_DISPATCHER : ROUTE_FAILED;

  if (!s.needs_gradient) return ROUTE_PLAIN;
  bool is_simple = can_record && !out && !s.any_foreign && !s.any_unread && !s.is_malformed;
  return is_simple ? ROUTE_RECORDED : ROUTE_DISPATCHER;
}
