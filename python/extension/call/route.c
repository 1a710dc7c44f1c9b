/* Decides who runs a call from Python. It looks at each argument once, and route_of then applies
 * the rules. docs/pytorch.md gives those in a user's words. */
#include "call/call.h"

/* What is known of a call's arguments so far. */
typedef struct call_facts {
  const ext_op *op;
  PyObject *framework; /* the adapter of one that must run the call itself, or NULL */
  bool any_torch;      /* a plain PyTorch tensor */
  bool any_on_gpu;     /* among those */
  bool any_foreign;    /* an array that is not PyTorch's, such as NumPy's or our own */
  bool any_unread, any_unread_on_gpu;
  bool needs_gradient;   /* for a PyTorch tensor */
  bool needs_dispatcher; /* for a subclass, a symbol, a tangent, or a tensor with no plain memory */
  bool is_malformed; /* an argument is missing, is not the list that it should be, or is too long */
  bool any_16_bit_float;
  bool dtypes_clash;                   /* the op would refuse the PyTorch tensors' dtypes */
  ext_dtype types[MAX_TYPE_VARIABLES]; /* the dtype that each type variable has taken, if any */
} call_facts;

static void note_dtype(call_facts *facts, const param *p, ext_dtype dtype) {
  facts->any_16_bit_float |= dtype == EXT_FLOAT16 || dtype == EXT_BFLOAT16;
  if (p->dtypes & dtype_bit(dtype)) return;
  int variable = p->type_variable;
  if (variable != NONE && !facts->types[variable] &&
      facts->op->type_variables[variable].dtypes & dtype_bit(dtype))
    facts->types[variable] = dtype;
  facts->dtypes_clash |= variable == NONE || facts->types[variable] != dtype;
}

/* Here and below, `p` is NULL for a tensor of `out=`. */
static int note_torch_tensor(call_facts *facts, const param *p, PyObject *object) {
  facts->any_torch = true;
  if (!native_is_ready && torch_try_native(object) < 0) return -1;
  if (!native_is_ready) return facts->needs_dispatcher = true, 0; /* we can't tell what it is */

  native_facts tensor = native_facts_of(object);
  int is_special = tensor.is_ordinary ? 0 : !p ? 1 : torch_lacks_plain_memory(object);
  if (is_special == 0 && torch_is_in_forward_mode()) is_special = torch_has_tangent(object);
  facts->needs_dispatcher |= is_special > 0;
  facts->any_on_gpu |= tensor.is_on_gpu;
  facts->needs_gradient |= tensor.needs_gradient && !(p && p->shape_only);
  if (p) note_dtype(facts, p, tensor.dtype);
  return is_special < 0 ? -1 : 0;
}

static int note_unread(call_facts *facts, PyObject *object) {
  ext_place place;
  facts->any_unread = true;
  int is_plain = torch_place_of_unread(object, &place);
  facts->needs_dispatcher |= is_plain == 0;
  facts->any_unread_on_gpu |= is_plain > 0 && place_is_gpu(place);
  return is_plain < 0 ? -1 : 0;
}

static int note_entry(call_facts *facts, const param *p, PyObject *object) {
  if (torch_adapter_if_plain(object)) return note_torch_tensor(facts, p, object);
  if (object == Py_None || is_number(object)) return 0;
  if (tensor_unwrap(object)) return facts->any_foreign = true, 0;
  PyObject *adapter = adapter_of(object); /* this may load PyTorch's, so we ask again below */
  if (!adapter) return -1;
  if (torch_adapter_if_plain(object)) return note_torch_tensor(facts, p, object);
  if (torch_is_unread(object)) return note_unread(facts, object);
  if (adapter_is_torch(adapter)) return facts->needs_dispatcher = true, 0;
  facts->any_foreign = true;
  int takes_call = facts->framework ? 0 : adapter_takes_call(adapter, object);
  if (takes_call > 0) facts->framework = adapter;
  return takes_call < 0 ? -1 : 0;
}

typedef int entry_visitor(call_facts *facts, const param *p, PyObject *object);

/* Visits an object, or the entries of as many levels of lists and tuples as `depth` says. */
static int visit(call_facts *facts, const param *p, PyObject *object, int depth,
                 entry_visitor *note) {
  bool is_list = depth > 0 && PyList_Check(object);
  if (!is_list && !(depth > 0 && PyTuple_Check(object))) {
    facts->is_malformed |= p && depth > 0 && object != Py_None;
    if (note(facts, p, object) == 0) return 0;
    return add_error_context(facts->op->name, p ? p->name : "out", -1), -1;
  }
  if (Py_SIZE(object) > (p ? p->max_length : MAX_LIST_LENGTH)) return facts->is_malformed = true, 0;
  for (Py_ssize_t k = 0; k < Py_SIZE(object); k++) {
    PyObject *entry = Py_NewRef(is_list ? PyList_GetItem(object, k) : PyTuple_GetItem(object, k));
    int status = p ? note(facts, p, entry) : visit(facts, p, entry, depth - 1, note);
    Py_DECREF(entry);
    if (status < 0 && p) add_error_context(facts->op->name, p->name, k);
    if (status < 0) return -1;
  }
  return 0;
}

/* Whether an object is a PyTorch symbol, an fx proxy, or a tensor of a subclass. */
static int is_torch_symbol(PyObject *object) {
  PyObject *adapter = adapter_of(object);
  return !adapter ? -1 : adapter_is_torch(adapter) && !torch_adapter_if_plain(object);
}

/* An attribute that is not a plain value, such as a tensor, could change before the backward. So if
 * the call needs a gradient it goes to the dispatcher, which reads the value once. A symbol always
 * goes there. */
static int note_attribute(call_facts *facts, const param *p, PyObject *object) {
  (void)p;
  if (is_number(object) || PyUnicode_Check(object) || torch_dtype_of(object)) return 0;
  int is_symbol = is_torch_symbol(object);
  facts->needs_dispatcher |= facts->needs_gradient || is_symbol > 0;
  return is_symbol < 0 ? -1 : 0;
}

static int gather_facts(call_facts *facts, PyObject *const *given, PyObject *out) {
  for (int i = 0; i < facts->op->arg_count; i++) {
    const param *p = &facts->op->params[i];
    entry_visitor *note = p->kind == PARAM_INPUT ? note_entry : note_attribute;
    facts->is_malformed |= !given[i] && !p->optional && !p->has_default;
    if (given[i] && visit(facts, p, given[i], p->is_list, note) < 0) return -1;
  }
  return out ? visit(facts, NULL, out, 2, note_entry) : 0; /* it may be a tuple of lists */
}

route route_of(const ext_op *op, PyObject *const *given, PyObject *out, bool can_record,
               PyObject **framework) {
  call_facts facts = {.op = op};
  if (gather_facts(&facts, given, out) < 0) return ROUTE_FAILED;
  *framework = facts.framework;
  if (facts.framework) return ROUTE_FRAMEWORK;
  if (facts.needs_dispatcher || (facts.any_torch && native_is_intercepted()))
    return ROUTE_DISPATCHER;

  /* Results are allocated beside a real PyTorch tensor, so an Unread needs one on its place. */
  if (facts.any_unread &&
      (!facts.any_torch || facts.any_foreign || facts.any_unread_on_gpu > facts.any_on_gpu))
    return ROUTE_DISPATCHER;

  /* Autocast changes only a call whose dtypes the op would refuse, so other calls save the time of
   * asking. A foreign array's dtype is not known here, and may clash with a 16-bit float. */
  int casts = facts.dtypes_clash || (facts.any_16_bit_float && facts.any_foreign)
                  ? torch_is_autocasting()
                  : 0;
  if (casts) return casts > 0 ? ROUTE_DISPATCHER : ROUTE_FAILED;

  if (!facts.needs_gradient) return ROUTE_PLAIN;
  bool is_recordable =
      can_record && !out && !facts.any_foreign && !facts.any_unread && !facts.is_malformed;
  return is_recordable ? ROUTE_RECORDED : ROUTE_DISPATCHER;
}
