/* An op as a builtin function, whose signature and arguments come from its declaration. */
#include "extension.h"

/* A builtin pickles by name only if its `self` is a module, so each op has a tiny one for this. */
typedef struct py_op {
  const ext_op *op;
  PyMethodDef method;
  PyObject *doc;
} py_op;

static void release_lock(ext_host *host) { ((py_call *)host)->paused = PyEval_SaveThread(); }
static void take_lock(ext_host *host) { PyEval_RestoreThread(((py_call *)host)->paused); }

/* Fills `given`, by param, and `*out`. */
static int match_arguments(const ext_op *op, PyObject *const *args, Py_ssize_t count,
                           PyObject *names, PyObject **given, PyObject **out) {
  if (count > op->arg_count) {
    PyErr_Format(PyExc_TypeError, "%s: %zd arguments were given, but it takes %d", op->name, count,
                 op->arg_count);
    return -1;
  }
  for (int i = 0; i < count; i++) given[i] = args[i];
  for (Py_ssize_t k = 0; names && k < PyTuple_Size(names); k++) {
    PyObject *name = PyTuple_GetItem(names, k);
    bool is_out = op_output_count(op) > 0 && PyUnicode_CompareWithASCIIString(name, "out") == 0;
    PyObject **slot = is_out ? out : NULL;
    for (int i = 0; !slot && i < op->arg_count; i++) {
      if (PyUnicode_CompareWithASCIIString(name, op->params[i].name) == 0) slot = &given[i];
    }
    if (!slot || *slot) {
      PyErr_Format(PyExc_TypeError,
                   slot ? "%s: %U is given twice" : "%s: no argument is named '%U'", op->name,
                   name);
      return -1;
    }
    *slot = args[count + k];
  }
  return 0;
}

static ext_arg_kind kind_of(const param *p) {
  switch (p->kind) {
    case PARAM_INPUT: return EXT_ARG_TENSOR;
    case PARAM_BOOL:
    case PARAM_INT: return EXT_ARG_INT;
    case PARAM_FLOAT: return EXT_ARG_FLOAT;
    default: return EXT_ARG_STRING;
  }
}

static operand_use use_of(const param *input) {
  return input->mutated ? USE_WRITTEN : input->shape_only ? USE_SHAPE : USE_VALUES;
}

static int read_value(py_call *call, const param *p, PyObject *object, operand *room,
                      param_value *value) {
  const char *helper = p->kind == PARAM_DTYPE && !PyUnicode_Check(object) ? "dtype_name"
                       : p->kind == PARAM_BOOL && !PyLong_Check(object)   ? "plain_number"
                                                                          : NULL;
  if (helper) {
    object = call_helper(helper, object);
    if (call_keep(call, object) < 0) return -1;
  }
  switch (kind_of(p)) {
    case EXT_ARG_TENSOR: value->tensor = operand_read(call, object, use_of(p), room); break;
    case EXT_ARG_INT: value->integer = PyLong_AsLongLong(object); break;
    case EXT_ARG_FLOAT: value->real = PyFloat_AsDouble(object); break;
    case EXT_ARG_STRING: value->string = string_of(object); break;
  }
  return PyErr_Occurred() ? -1 : 0;
}

/* On failure, `*index` is the entry at fault, or -1 for the list itself. */
static int read_list(py_call *call, const param *p, PyObject *object, ext_arg *arg,
                     Py_ssize_t *index) {
  if (!PyList_Check(object) && !PyTuple_Check(object)) {
    PyErr_Format(PyExc_TypeError, "expected a list or a tuple, but got %R", Py_TYPE(object));
    return -1;
  }
  *arg = ext_arg_list(p->name, kind_of(p), PySequence_Size(object), NULL);
  if (arg->count > p->max_length) return 0; /* the call refuses it, unread */

  PyObject *items = PySequence_Tuple(object); /* which no other thread can change */
  if (call_keep(call, items) < 0) return -1;
  size_t count = (size_t)PyTuple_Size(items), rooms = p->kind == PARAM_INPUT ? count : 0;
  operand *room = call_memory(call, rooms * sizeof(operand) + count * sizeof(param_value));
  if (!room) return -1;
  param_value *values = (param_value *)(room + rooms);
  *arg = ext_arg_list(p->name, kind_of(p), (int64_t)count, values);
  for (*index = 0; *index < arg->count; ++*index) {
    if (read_value(call, p, PyTuple_GetItem(items, *index), rooms ? &room[*index] : NULL,
                   &values[*index]) < 0)
      return -1;
  }
  return 0;
}

static int read_argument(py_call *call, const param *p, PyObject *object, operand *room,
                         ext_arg *arg) {
  Py_ssize_t index = -1;
  *arg = (ext_arg){.name = p->name, .kind = kind_of(p)};
  if ((p->is_list ? read_list(call, p, object, arg, &index)
                  : read_value(call, p, object, room, (param_value *)&arg->as)) == 0)
    return 0;
  add_error_context(call->op->name, p->name, index);
  return -1;
}

static PyObject *read_and_call(py_call *call, PyObject **given, PyObject *out) {
  const ext_op *op = call->op;
  operand rooms[MAX_PARAMS];
  ext_arg args[MAX_PARAMS];
  int count = 0;

  /* A framework will read its `out` on its own stream, so then that one is met first. */
  PyObject *out_adapter = out ? adapter_of(outputs_first(out)) : Py_None;
  if (!out_adapter) return NULL;
  bool out_first = out_adapter != Py_None;
  if (out_first && outputs_read(call, out, rooms + op->arg_count) < 0) return NULL;
  PyObject *first_out = call->like;
  if (!place_is_gpu(call->place)) call->like = NULL; /* with no stream at stake, inputs lead */
  for (int i = 0; i < op->arg_count; i++) {
    if (!given[i] || (given[i] == Py_None && op->params[i].optional)) continue;
    if (read_argument(call, &op->params[i], given[i], &rooms[i], &args[count]) < 0) return NULL;
    if (count++ == i) args[i].name = NULL; /* it is in its place, so it needs no search */
  }
  if (!call->like) call->like = first_out;
  if (out && !out_first && outputs_read(call, out, rooms + op->arg_count) < 0) return NULL;

  call->host =
      (ext_host){outputs_slots, call->adapter != Py_None || watcher ? outputs_allocate : NULL,
                 release_lock, take_lock, .allocates_cpu_scratch = watcher != NULL};
  return ext_host_call(&call->host, op, count, args) == EXT_OK ? outputs_pack(call)
                                                               : raise_last_error();
}

static PyObject *call_op(PyObject *self, PyObject *const *args, Py_ssize_t count, PyObject *names) {
  py_output outputs[MAX_PARAMS];
  py_call call = {
      .op = ((py_op *)PyModule_GetState(self))->op, .adapter = Py_None, .outputs = outputs};
  for (int i = 0; i < op_output_count(call.op); i++) outputs[i] = (py_output){0};
  PyObject *given[MAX_PARAMS] = {0}, *out = NULL;
  if (match_arguments(call.op, args, count, names, given, &out) < 0) return NULL;
  PyObject *result = read_and_call(&call, given, out == Py_None ? NULL : out);

  PyObject *type, *error, *traceback; /* a producer's deleter may run Python code */
  PyErr_Fetch(&type, &error, &traceback);
  Py_XDECREF(call.kept);
  PyErr_Restore(type, error, traceback);
  for (int i = 0; i < op_output_count(call.op); i++) Py_XDECREF(outputs[i].result);
  if (call_leave_gpu(&call) != EXT_OK) Py_CLEAR(result);
  return result ? result : raise_last_error();
}

static void free_holder(void *holder) { Py_XDECREF(((py_op *)PyModule_GetState(holder))->doc); }

PyObject *function_of(PyObject *Py_UNUSED(module), PyObject *args) {
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "ext_tensor.ops",
                                   .m_size = sizeof(py_op), .m_free = free_holder};
  PyObject *capsule, *module_name, *doc;
  if (!PyArg_ParseTuple(args, "OUU", &capsule, &module_name, &doc)) return NULL;
  const ext_op *op = op_of_capsule(capsule);
  const char *text = op ? string_of(doc) : NULL;
  PyObject *holder = text ? PyModule_Create(&definition) : NULL;
  if (!holder) return NULL;
  py_op *state = PyModule_GetState(holder);
  *state =
      (py_op){op,
              {op->name, (PyCFunction)(void (*)(void))call_op, METH_FASTCALL | METH_KEYWORDS, text},
              Py_NewRef(doc)};
  PyObject *function = PyCFunction_NewEx(&state->method, holder, module_name);
  Py_DECREF(holder);
  return function;
}
