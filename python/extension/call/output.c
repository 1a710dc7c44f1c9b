/* A call's outputs. Each entry of one is given by `out=`, or skipped by a False there, or allocated
 * by the framework of the call's `like`, or else allocated by the runtime. */
#include "call/call.h"

PyObject *checker_allocator;

static const param *param_of(const py_call *call, int output) {
  return &call->op->params[call->op->arg_count + output];
}

static bool is_sequence(PyObject *object) { return PyTuple_Check(object) || PyList_Check(object); }

/* Prepares an output that has `count` entries. A list's result starts as all None. */
static int make_handles(py_call *call, int output, int64_t count) {
  py_output *state = &call->outputs[output];
  state->count = count;
  state->handles = &state->single;
  if (!param_of(call, output)->is_list) return 0;
  state->result = PyList_New(count);
  for (int64_t k = 0; state->result && k < count; k++)
    PyList_SetItem(state->result, k, Py_NewRef(Py_None));
  state->handles = state->result ? call_memory(call, (size_t)count * sizeof *state->handles) : NULL;
  for (int64_t k = 0; state->handles && k < count; k++) state->handles[k] = state->single;
  return state->handles ? 0 : -1;
}

/* Steals `tensor`. */
static void set_result(py_call *call, int output, int64_t entry, PyObject *tensor) {
  if (param_of(call, output)->is_list) {
    PyList_SetItem(call->outputs[output].result, entry, tensor);
  } else {
    call->outputs[output].result = tensor;
  }
}

/* Borrowed; None if that entry has no tensor yet. */
static PyObject *result_at(const py_call *call, int output, int64_t entry) {
  PyObject *result = call->outputs[output].result;
  return param_of(call, output)->is_list ? PyList_GetItem(result, entry)
         : result                        ? result
                                         : Py_None;
}

static int read_entry(py_call *call, int output, int64_t entry, PyObject *object,
                      temp_tensor *temp) {
  if (object == Py_None) return 0;
  ext_tensor *tensor =
      object == Py_False ? EXT_UNWANTED : operand_read(call, object, USE_WRITTEN, temp);
  if (!tensor) return -1;
  call->outputs[output].handles[entry] = tensor;
  if (object != Py_False) set_result(call, output, entry, Py_NewRef(object));
  return 0;
}

static int read_output(py_call *call, int output, PyObject *object, temp_tensor *temp) {
  const param *p = param_of(call, output);
  if (!p->is_list)
    return make_handles(call, output, 1) < 0 ? -1 : read_entry(call, output, 0, object, temp);
  call->outputs[output].single = object == Py_False ? EXT_UNWANTED : NULL; /* for every entry */
  if (object == Py_None || object == Py_False) return 0;
  if (!is_sequence(object) || PySequence_Size(object) > p->max_length) {
    PyErr_Format(PyExc_TypeError, "%s is a list, of at most %lld tensors", p->name,
                 (long long)p->max_length);
    return -1;
  }
  PyObject *items = PySequence_Tuple(object);
  if (call_keep(call, items) < 0 || make_handles(call, output, PyTuple_Size(items)) < 0) return -1;
  temp_tensor *temps = call_memory(call, (size_t)PyTuple_Size(items) * sizeof *temps);
  for (Py_ssize_t k = 0; temps && k < PyTuple_Size(items); k++) {
    if (read_entry(call, output, k, PyTuple_GetItem(items, k), &temps[k]) < 0) return -1;
  }
  return temps ? 0 : -1;
}

/* The first tensor within up to `depth` levels of lists and tuples, or None. */
static PyObject *first_within(PyObject *object, int depth) {
  if (depth == 0 || !is_sequence(object)) return object == Py_False ? Py_None : object;
  bool is_list = PyList_Check(object);
  PyObject *first = Py_None;
  for (Py_ssize_t i = 0; first == Py_None && i < Py_SIZE(object); i++)
    first =
        first_within(is_list ? PyList_GetItem(object, i) : PyTuple_GetItem(object, i), depth - 1);
  return first;
}

PyObject *outputs_first(PyObject *out) {
  return first_within(out, 2); /* it may be a tuple of lists */
}

int outputs_read(py_call *call, PyObject *out, temp_tensor *temps) {
  int count = call->output_count;
  if (count != 1 && (!PyTuple_Check(out) || PyTuple_Size(out) != count)) {
    PyErr_Format(PyExc_TypeError, "%s: out must be a tuple of %d tensors", call->op->name, count);
    return -1;
  }
  for (int i = 0; i < count; i++) {
    if (read_output(call, i, count == 1 ? out : PyTuple_GetItem(out, i), &temps[i]) == 0) continue;
    add_error_context(call->op->name, "out", count == 1 ? -1 : i);
    return -1;
  }
  return 0;
}

ext_tensor **outputs_handles(ext_host *host, int output, int64_t count) {
  py_call *call = (py_call *)host;
  py_output *state = &call->outputs[output];
  if (!state->handles && make_handles(call, output, count) < 0)
    return ext_fail(EXT_OUT_OF_MEMORY, "out of memory"), NULL;
  if (state->count == count) return state->handles;
  ext_fail(EXT_INVALID_ARGUMENT, "out has %lld entries for %s, but the result has %lld",
           (long long)state->count, param_of(call, output)->name, (long long)count);
  return NULL;
}

static PyObject *allocate_for_checker(const py_call *call, const ext_tensor *layout, int output,
                                      int64_t entry, void **data) {
  const param *p = output == HOST_SCRATCH ? NULL : param_of(call, output);
  PyObject *tensor = PyObject_CallFunction(
      checker_allocator, "zLsNN", p ? p->name : NULL, (long long)(p && p->is_list ? entry : -1),
      ext_dtype_name(layout->dtype), tuple_of_dims(layout->ndim, layout->shape),
      tuple_of_dims(layout->ndim, layout->strides));
  if (tensor) *data = tensor_unwrap(tensor)->data;
  return tensor;
}

ext_status outputs_allocate(ext_host *host, const ext_tensor *layout, int output, int64_t entry,
                            void **data) {
  py_call *call = (py_call *)host;
  if (PyErr_Occurred()) return ext_fail(EXT_OUT_OF_MEMORY, "the framework could not allocate");
  bool is_scratch = output == HOST_SCRATCH;
  PyObject *array = checker_allocator ? allocate_for_checker(call, layout, output, entry, data)
                    : is_scratch      ? adapter_scratch(call->adapter, call->like, layout, data)
                                      : adapter_allocate(call->adapter, call->like, layout, data);
  if (array && !is_scratch) set_result(call, output, entry, array);
  if (array && (!is_scratch || call_keep(call, array) == 0)) return EXT_OK;
  add_error_context(call->op->name, "the result", -1);
  return ext_fail(EXT_OUT_OF_MEMORY, "the framework could not allocate");
}

/* Makes a Tensor of each handle that the runtime has allocated. It goes on after a failure, so that
 * no handle leaks. */
static void wrap_new_handles(py_call *call, int output) {
  const py_output *state = &call->outputs[output];
  for (int64_t k = 0; k < state->count; k++) {
    if (!state->handles[k] || state->handles[k] == EXT_UNWANTED ||
        result_at(call, output, k) != Py_None)
      continue;
    PyObject *tensor = tensor_wrap(state->handles[k]);
    if (tensor) set_result(call, output, k, tensor);
  }
}

static PyObject *new_result(const py_output *state) {
  return Py_NewRef(state->result ? state->result : Py_None);
}

PyObject *outputs_result(py_call *call) {
  int count = call->output_count;
  for (int i = 0; !call->host.allocate && i < count; i++) wrap_new_handles(call, i);
  if (PyErr_Occurred()) return NULL;
  if (count <= 1) return count ? new_result(call->outputs) : Py_NewRef(Py_None);
  PyObject *tuple = PyTuple_New(count);
  for (int i = 0; tuple && i < count; i++) PyTuple_SetItem(tuple, i, new_result(&call->outputs[i]));
  return tuple;
}
