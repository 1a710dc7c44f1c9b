/* The C part of ext_tensor.Bound (see _bound.py), which holds the runtime's bound op in a
 * capsule. */
#include "functions/functions.h" /* first, as Python.h must be */

#include "bound/bound.h"

static const char bound_capsule[] = "ext_bound";

static void release(PyObject *capsule) {
  ext_bound_release(PyCapsule_GetPointer(capsule, bound_capsule));
}

/* Takes back the GIL, which was released for the call that returned `bound`, and puts that in a
 * capsule. */
static PyObject *resume_and_wrap(PyThreadState *paused, ext_bound *bound) {
  PyEval_RestoreThread(paused);
  if (!bound) return raise_last_error();
  PyObject *capsule = PyCapsule_New(bound, bound_capsule, release);
  if (!capsule) ext_bound_release(bound);
  return capsule;
}

static int parse_bound(PyObject *capsule, void *result) {
  return (*(ext_bound **)result = PyCapsule_GetPointer(capsule, bound_capsule)) != NULL;
}

static PyObject *bind(PyObject *Py_UNUSED(module), PyObject *args) {
  PyObject *handle, *arguments, *given[MAX_PARAMS] = {0}, *result = NULL;
  if (!PyArg_ParseTuple(args, "OO!", &handle, &PyDict_Type, &arguments)) return NULL;
  py_call call = {.op = op_of_handle(handle), .adapter = Py_None, .is_internal = true};
  if (!call.op) return NULL;
  for (int i = 0; i < call.op->arg_count; i++) {
    /* PyDict_GetItemString would take a failure for an argument that was left out. */
    PyObject *name = PyUnicode_FromString(call.op->params[i].name);
    given[i] = name ? PyDict_GetItemWithError(arguments, name) : NULL;
    Py_XDECREF(name);
    if (PyErr_Occurred()) return NULL;
  }

  temp_tensor temps[MAX_PARAMS];
  ext_arg read[MAX_PARAMS];
  int count = arguments_read(&call, given, temps, read);
  if (count >= 0) {
    PyThreadState *paused = PyEval_SaveThread();
    result = resume_and_wrap(paused, ext_bind(call.op, count, read));
  }
  call_release_kept(&call);
  if (stream_leave(&call.stream) != EXT_OK) Py_CLEAR(result);
  return result ? result : raise_last_error();
}

static PyObject *bound_to(PyObject *Py_UNUSED(module), PyObject *args) {
  ext_bound *bound;
  ext_place place;
  if (!PyArg_ParseTuple(args, "O&O&", parse_bound, &bound, parse_place, &place)) return NULL;
  PyThreadState *paused = PyEval_SaveThread();
  return resume_and_wrap(paused, ext_bound_to(bound, place));
}

static PyObject *bound_save(PyObject *Py_UNUSED(module), PyObject *capsule) {
  ext_bound *bound;
  if (!parse_bound(capsule, (void *)&bound)) return NULL;
  size_t size = ext_bound_saved_size(bound);
  PyObject *bytes = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)size);
  if (!bytes) return NULL;
  char *buffer = PyBytes_AsString(bytes);
  PyThreadState *paused = PyEval_SaveThread();
  ext_status status = ext_bound_save(bound, buffer, size);
  PyEval_RestoreThread(paused);
  if (status == EXT_OK) return bytes;
  Py_DECREF(bytes);
  return raise_last_error();
}

static PyObject *bound_restore(PyObject *Py_UNUSED(module), PyObject *args) {
  const char *bytes;
  Py_ssize_t size;
  ext_place place;
  if (!PyArg_ParseTuple(args, "y#O&", &bytes, &size, parse_place, &place)) return NULL;
  PyThreadState *paused = PyEval_SaveThread();
  return resume_and_wrap(paused, ext_bound_restore(bytes, (size_t)size, place));
}

static PyObject *object_of_number(const ext_tensor *number) {
  const double *parts = (const double *)number->data;
  switch (number->dtype) {
    case EXT_INT64: return PyLong_FromLongLong(*(const int64_t *)number->data);
    case EXT_UINT64: return PyLong_FromUnsignedLongLong(*(const uint64_t *)number->data);
    case EXT_FLOAT64: return PyFloat_FromDouble(parts[0]);
    default: return PyComplex_FromDoubles(parts[0], parts[1]);
  }
}

static PyObject *object_of_value(const param *p, param_value value) {
  switch (p->kind) {
    case PARAM_INPUT:
      return value.tensor->is_number ? object_of_number(value.tensor)
                                     : tensor_wrap(ext_tensor_share(value.tensor));
    case PARAM_BOOL: return PyBool_FromLong(value.integer != 0);
    case PARAM_INT: return PyLong_FromLongLong(value.integer);
    case PARAM_FLOAT: return PyFloat_FromDouble(value.real);
    default: return PyUnicode_FromString(value.string);
  }
}

static PyObject *object_of_argument(const param *p, const ext_arg *arg) {
  if (!arg->is_list) return object_of_value(p, *arg_values(arg));
  PyObject *list = PyList_New(arg->count);
  for (int64_t k = 0; list && k < arg->count; k++) {
    PyObject *entry = object_of_value(p, arg_values(arg)[k]);
    if (!entry || PyList_SetItem(list, k, entry) < 0) Py_CLEAR(list);
  }
  return list;
}

/* The bound op's copy on a place, which is made if there is none. That is done on the framework's
 * stream, so that the runtime can tell if a CUDA graph is being captured. */
static const ext_bound *bound_on(const ext_bound *bound, ext_place place, PyObject *adapter) {
  stream_scope scope = {0};
  if (torch_load(adapter) < 0 || stream_enter(&scope, adapter, place) < 0) return NULL;
  PyThreadState *paused = PyEval_SaveThread();
  const ext_bound *there = ext_host_bound_on(bound, place);
  PyEval_RestoreThread(paused);
  return stream_leave(&scope) == EXT_OK ? there : NULL;
}

static PyObject *bound_arguments(PyObject *Py_UNUSED(module), PyObject *args) {
  const ext_bound *bound;
  ext_place place;
  PyObject *adapter = Py_None;
  if (!PyArg_ParseTuple(args, "O&O&|O", parse_bound, &bound, parse_place, &place, &adapter))
    return NULL;
  bound = bound_on(bound, place, adapter);
  if (!bound) return raise_last_error();
  PyObject *named = PyDict_New();
  for (int i = 0; named && i < bound->op->arg_count; i++) {
    const ext_arg *arg = &bound->args[i];
    if (!arg->name) continue;
    PyObject *value = object_of_argument(&bound->op->params[i], arg);
    if (!value || PyDict_SetItemString(named, arg->name, value) < 0) Py_CLEAR(named);
    Py_XDECREF(value);
  }
  return named;
}

static PyObject *bound_describe(PyObject *Py_UNUSED(module), PyObject *capsule) {
  ext_bound *bound;
  if (!parse_bound(capsule, (void *)&bound)) return NULL;
  return Py_BuildValue("ssN", bound->op->library, bound->op->name, name_of_place(bound->place));
}

static PyObject *bound_dtypes(PyObject *Py_UNUSED(module), PyObject *args) {
  ext_bound *bound;
  const char *input;
  if (!PyArg_ParseTuple(args, "O&s", parse_bound, &bound, &input)) return NULL;
  dtype_set taken = 0;
  for (ext_dtype dtype = EXT_BOOL; (int)dtype < DTYPE_END; dtype++) {
    if (ext_bound_takes(bound, input, dtype)) taken |= dtype_bit(dtype);
  }
  return names_of_dtypes(taken);
}

PyMethodDef bound_functions[] = {
    {"bind", bind, METH_VARARGS, NULL},
    {"bound_to", bound_to, METH_VARARGS, NULL},
    {"bound_save", bound_save, METH_O, NULL},
    {"bound_restore", bound_restore, METH_VARARGS, NULL},
    {"bound_arguments", bound_arguments, METH_VARARGS, NULL},
    {"bound_describe", bound_describe, METH_O, NULL},
    {"bound_dtypes", bound_dtypes, METH_VARARGS, NULL},
    {0},
};
