/* An op as a builtin function, whose signature and arguments come from its declaration. */
#include "extension.h"

/* A builtin pickles by name only if its `self` is a module, so each op has a tiny one for this. */
typedef struct py_op {
  const ext_op *op;
  PyMethodDef method;
  PyObject *doc;
  PyObject *dispatch; /* takes the calls that PyTorch must see; None if this is what it calls */
} py_op;

static void release_lock(ext_host *host) { ((py_call *)host)->paused = PyEval_SaveThread(); }
static void take_lock(ext_host *host) { PyEval_RestoreThread(((py_call *)host)->paused); }

static PyObject *read_and_call(py_call *call, PyObject **given, PyObject *out) {
  const ext_op *op = call->op;
  operand rooms[MAX_PARAMS];
  ext_arg args[MAX_PARAMS];

  /* A framework will read its `out` on its own stream, so then that one is met first. */
  PyObject *out_adapter = out ? adapter_of(outputs_first(out)) : Py_None;
  if (!out_adapter) return NULL;
  bool out_first = out_adapter != Py_None;
  if (out_first && outputs_read(call, out, rooms + op->arg_count) < 0) return NULL;
  PyObject *first_out = call->like;
  if (!place_is_gpu(call->place)) call->like = NULL; /* with no stream at stake, inputs lead */
  int count = arguments_read(call, given, rooms, args);
  if (count < 0) return NULL;
  if (!call->like) call->like = first_out;
  if (out && !out_first && outputs_read(call, out, rooms + op->arg_count) < 0) return NULL;

  call->host =
      (ext_host){outputs_slots, call->adapter != Py_None || watcher ? outputs_allocate : NULL,
                 release_lock, take_lock, .allocates_cpu_scratch = watcher != NULL};
  ext_status status = ext_host_call(&call->host, op, count, args);
  if (status == EXT_OK) return outputs_pack(call);
  /* Autocast changes only a call that its dtypes would fail, so no other pays for the question. */
  if (status == EXT_WRONG_TYPE && call->met_torch && !PyErr_Occurred())
    call->needs_dispatch = torch_is_autocasting() > 0;
  return raise_last_error();
}

static PyObject *call_again(PyObject *function, PyObject *const *args, Py_ssize_t count,
                            PyObject *names) {
  PyObject *positional = PyTuple_New(count), *named = PyDict_New(), *result = NULL;
  for (Py_ssize_t i = 0; positional && i < count; i++)
    PyTuple_SetItem(positional, i, Py_NewRef(args[i]));
  for (Py_ssize_t k = 0; names && k < PyTuple_Size(names) && !PyErr_Occurred(); k++)
    PyDict_SetItem(named, PyTuple_GetItem(names, k), args[count + k]);
  if (!PyErr_Occurred()) result = PyObject_Call(function, positional, named);
  Py_XDECREF(positional);
  Py_XDECREF(named);
  return result;
}

static PyObject *call_op(PyObject *self, PyObject *const *args, Py_ssize_t count, PyObject *names) {
  const py_op *state = PyModule_GetState(self);
  py_output outputs[MAX_PARAMS];
  py_call call = {.op = state->op,
                  .adapter = Py_None,
                  .outputs = outputs,
                  .may_dispatch = state->dispatch != Py_None};
  for (int i = 0; i < op_output_count(call.op); i++) outputs[i] = (py_output){0};
  PyObject *given[MAX_PARAMS] = {0}, *out = NULL;
  if (arguments_match(call.op, args, count, names, given, &out) < 0) return NULL;
  PyObject *result = read_and_call(&call, given, out == Py_None ? NULL : out);

  PyObject *type, *error, *traceback; /* a producer's deleter may run Python code */
  PyErr_Fetch(&type, &error, &traceback);
  Py_XDECREF(call.kept);
  PyErr_Restore(type, error, traceback);
  for (int i = 0; i < op_output_count(call.op); i++) Py_XDECREF(outputs[i].result);
  if (call_leave_gpu(&call) != EXT_OK) Py_CLEAR(result);
  if (!call.needs_dispatch) return result ? result : raise_last_error();
  PyErr_Clear();
  return call_again(state->dispatch, args, count, names);
}

static void free_holder(void *holder) {
  const py_op *state = PyModule_GetState(holder);
  Py_XDECREF(state->doc);
  Py_XDECREF(state->dispatch);
}

PyObject *function_of(PyObject *Py_UNUSED(module), PyObject *args) {
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "ext_tensor.ops",
                                   .m_size = sizeof(py_op), .m_free = free_holder};
  PyObject *capsule, *module_name, *doc, *dispatch;
  if (!PyArg_ParseTuple(args, "OUUO", &capsule, &module_name, &doc, &dispatch)) return NULL;
  const ext_op *op = op_of_capsule(capsule);
  const char *text = op ? string_of(doc) : NULL;
  PyObject *holder = text ? PyModule_Create(&definition) : NULL;
  if (!holder) return NULL;
  py_op *state = PyModule_GetState(holder);
  *state =
      (py_op){op,
              {op->name, (PyCFunction)(void (*)(void))call_op, METH_FASTCALL | METH_KEYWORDS, text},
              Py_NewRef(doc),
              Py_NewRef(dispatch)};
  PyObject *function = PyCFunction_NewEx(&state->method, holder, module_name);
  Py_DECREF(holder);
  return function;
}
