/* An op as a builtin Python function. A call starts at call_op, and call/call.h lists its steps. */
#include "functions/functions.h"

/* What an op's function knows. A builtin function pickles by name only if its `self` is a module,
 * so each op gets a module of its own, and this is that module's state. */
typedef struct py_op {
  const ext_op *op;
  PyMethodDef method;
  PyObject *handle;
  PyObject *doc; /* owns the text that `method` points to */
  /* The function to call for ROUTE_DISPATCHER. It is None in the function that a host uses as the
   * op's kernel, whose calls are never routed: see `is_internal` in call.h. */
  PyObject *dispatch;
  PyObject *record, *defaults; /* for ROUTE_RECORDED; NULL until set_recorder is called */
} py_op;

static void release_gil(ext_host *host) { ((py_call *)host)->paused = PyEval_SaveThread(); }
static void take_gil(ext_host *host) { PyEval_RestoreThread(((py_call *)host)->paused); }

static PyObject *read_and_call(py_call *call, PyObject *const *given, PyObject *out) {
  const ext_op *op = call->op;
  temp_tensor temps[MAX_PARAMS];
  ext_arg args[MAX_PARAMS];

  /* A framework will read its `out=` on its own stream. So a framework's `out=` is read before the
   * inputs, and becomes `like`. On the CPU, where there is no stream, an input is preferred. */
  PyObject *out_adapter = out ? adapter_of(outputs_first(out)) : Py_None;
  if (!out_adapter) return NULL;
  bool out_first = out_adapter != Py_None;
  if (out_first && outputs_read(call, out, temps + op->arg_count) < 0) return NULL;
  PyObject *first_out = call->like;
  if (!place_is_gpu(call->stream.place)) call->like = NULL;
  int count = arguments_read(call, given, temps, args);
  if (count < 0) return NULL;
  if (!call->like) call->like = first_out;
  if (out && !out_first && outputs_read(call, out, temps + op->arg_count) < 0) return NULL;
  if (operands_note_weight(call) < 0) return NULL;

  call->host = (ext_host){
      .destinations = outputs_handles,
      .allocate = call->adapter != Py_None || checker_allocator ? outputs_allocate : NULL,
      .pause = release_gil,
      .resume = take_gil,
      .takes_saved = call->is_internal,
      .allocates_cpu_scratch = checker_allocator != NULL};
  return ext_host_call(&call->host, op, count, args) == EXT_OK ? outputs_result(call) : NULL;
}

static PyObject *call_plain(const ext_op *op, PyObject *const *given, PyObject *out,
                            bool is_internal) {
  py_output outputs[MAX_PARAMS];
  py_call call = {.op = op, .adapter = Py_None, .outputs = outputs, .is_internal = is_internal};
  call.output_count = call.is_internal ? op_output_count(call.op) : op_returned_count(call.op);
  for (int i = 0; i < call.output_count; i++) outputs[i] = (py_output){0};
  PyObject *result = read_and_call(&call, given, out);
  if (!result) raise_last_error();

  if (call.kept) call_release_kept(&call);
  for (int i = 0; i < call.output_count; i++) Py_XDECREF(outputs[i].result);
  if (stream_leave(&call.stream) != EXT_OK) Py_CLEAR(result);
  return result ? result : raise_last_error();
}

/* `given` as a list, with None for the arguments that were left out. */
static PyObject *list_of_arguments(const ext_op *op, PyObject *const *given) {
  PyObject *arguments = PyList_New(op->arg_count);
  for (int i = 0; arguments && i < op->arg_count; i++)
    PyList_SetItem(arguments, i, Py_NewRef(given[i] ? given[i] : Py_None));
  return arguments;
}

static PyObject *call_recorded(const py_op *state, PyObject *const *given) {
  call_record record;
  PyObject *results = NULL, *plan_key = NULL, *returned = NULL;
  if (record_start(&record, state->op, given, state->defaults) == 0)
    results = call_plain(state->op, given, NULL, true);
  if (results) plan_key = record_finish(&record, state->op, results);
  if (plan_key)
    returned = PyObject_CallFunctionObjArgs(state->record, plan_key, record.entries, NULL);
  Py_XDECREF(plan_key);
  Py_XDECREF(results);
  record_release(&record);
  return returned;
}

/* Passes the arguments of a METH_FASTCALL function on to a Python function. */
static PyObject *call_python(PyObject *function, PyObject *const *args, Py_ssize_t count,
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

static PyObject *call_in_framework(PyObject *adapter, const py_op *state, PyObject *const *given,
                                   PyObject *out) {
  PyObject *arguments = list_of_arguments(state->op, given);
  if (!arguments) return NULL;
  PyObject *result =
      PyObject_CallMethod(adapter, "call", "OOO", state->handle, arguments, out ? out : Py_None);
  Py_DECREF(arguments);
  return result;
}

/* Takes one of the two routes on which we run the kernel ourselves. */
static PyObject *call_directly(const py_op *state, route chosen, PyObject *const *given,
                               PyObject *out) {
  return chosen == ROUTE_PLAIN ? call_plain(state->op, given, out, false)
                               : call_recorded(state, given);
}

/* PyTorch's profiler sees only what the dispatcher does, so it has to be told of a direct call. */
COLD static PyObject *call_profiled(const py_op *state, route chosen, PyObject *const *given,
                                    PyObject *out) {
  PyObject *arguments = list_of_arguments(state->op, given);
  PyObject *event = arguments ? torch_begin_event(state->op, arguments) : NULL;
  Py_XDECREF(arguments);
  return event ? torch_end_event(event, call_directly(state, chosen, given, out)) : NULL;
}

/* What Python calls for `lib.op(...)`. */
static PyObject *call_op(PyObject *self, PyObject *const *args, Py_ssize_t count, PyObject *names) {
  const py_op *state = PyModule_GetState(self);
  PyObject *given[MAX_PARAMS], *out = NULL, *framework = NULL;
  if (arguments_match(state->op, args, count, names, given, &out) < 0) return NULL;
  if (out == Py_None) out = NULL;
  if (state->dispatch == Py_None) return call_plain(state->op, given, out, true);
  route chosen = route_of(state->op, given, out, state->record != NULL, &framework);
  switch (chosen) {
    case ROUTE_PLAIN:
    case ROUTE_RECORDED:
      if (native_is_ready && native_is_profiling()) return call_profiled(state, chosen, given, out);
      return call_directly(state, chosen, given, out);
    case ROUTE_DISPATCHER: return call_python(state->dispatch, args, count, names);
    case ROUTE_FRAMEWORK: return call_in_framework(framework, state, given, out);
    default: return NULL;
  }
}

static void free_state(void *holder) {
  const py_op *state = PyModule_GetState(holder);
  Py_XDECREF(state->handle);
  Py_XDECREF(state->doc);
  Py_XDECREF(state->dispatch);
  Py_XDECREF(state->record);
  Py_XDECREF(state->defaults);
}

static PyObject *function_of(PyObject *Py_UNUSED(module), PyObject *args) {
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "ext_tensor.ops",
                                   .m_size = sizeof(py_op), .m_free = free_state};
  PyObject *handle, *module_name, *doc, *dispatch;
  if (!PyArg_ParseTuple(args, "OUUO", &handle, &module_name, &doc, &dispatch)) return NULL;
  const ext_op *op = op_of_handle(handle);
  const char *text = op ? string_of(doc) : NULL;
  PyObject *holder = text ? PyModule_Create(&definition) : NULL;
  if (!holder) return NULL;
  py_op *state = PyModule_GetState(holder);
  *state = (py_op){.op = op,
                   .method = {op->name, (PyCFunction)(void (*)(void))call_op,
                              METH_FASTCALL | METH_KEYWORDS, text},
                   .handle = Py_NewRef(handle),
                   .doc = Py_NewRef(doc),
                   .dispatch = Py_NewRef(dispatch)};
  PyObject *function = PyCFunction_NewEx(&state->method, holder, module_name);
  Py_DECREF(holder);
  return function;
}

static PyObject *set_recorder(PyObject *Py_UNUSED(module), PyObject *args) {
  PyObject *function, *record, *defaults;
  if (!PyArg_ParseTuple(args, "O!OO!", &PyCFunction_Type, &function, &record, &PyTuple_Type,
                        &defaults))
    return NULL;
  bool is_op = PyCFunction_GetFunction(function) == (PyCFunction)(void (*)(void))call_op;
  if (!is_op) return PyErr_Format(PyExc_TypeError, "%R is not an op", function);
  py_op *state = PyModule_GetState(PyCFunction_GetSelf(function));
  PyObject *earlier_record = state->record, *earlier_defaults = state->defaults;
  state->record = Py_NewRef(record);
  state->defaults = Py_NewRef(defaults);
  Py_XDECREF(earlier_record);
  Py_XDECREF(earlier_defaults);
  Py_RETURN_NONE;
}

PyMethodDef op_functions[] = {
    {"function_of", function_of, METH_VARARGS, NULL},
    {"set_recorder", set_recorder, METH_VARARGS, NULL},
    {0},
};
