/* Converts shapes, dtypes, places and ops between their forms in Python and in C. */
#include "support/support.h"

int parse_dims(PyObject *object, void *result) {
  dim_list *list = result;
  PyObject *dims = PySequence_Check(object) ? PySequence_Tuple(object) : PyTuple_Pack(1, object);
  if (!dims) return 0;
  if (PyTuple_Size(dims) > EXT_MAX_NDIM)
    PyErr_Format(PyExc_ValueError, "the rank is %zd, but must be from 0 to %d", PyTuple_Size(dims),
                 EXT_MAX_NDIM);
  for (list->ndim = 0; !PyErr_Occurred() && list->ndim < PyTuple_Size(dims); list->ndim++)
    list->dims[list->ndim] = PyLong_AsLongLong(PyTuple_GetItem(dims, list->ndim));
  Py_DECREF(dims);
  if (PyErr_Occurred()) add_error_context("Tensor", "shape", -1);
  return !PyErr_Occurred();
}

PyObject *tuple_of_dims(int ndim, const int64_t *dims) {
  PyObject *tuple = PyTuple_New(ndim);
  for (int d = 0; tuple && d < ndim; d++) {
    PyObject *dim = PyLong_FromLongLong(dims[d]);
    if (!dim || PyTuple_SetItem(tuple, d, dim) < 0) Py_CLEAR(tuple);
  }
  return tuple;
}

int parse_dtype(PyObject *object, void *result) {
  PyObject *name = call_helper("dtype_name", object);
  const char *text = name ? string_of(name) : NULL;
  ext_dtype dtype = *(ext_dtype *)result = text ? ext_dtype_from_name(text) : EXT_NO_DTYPE;
  Py_XDECREF(name);
  if (dtype == EXT_NO_DTYPE) raise_last_error();
  return dtype != EXT_NO_DTYPE;
}

PyObject *names_of_dtypes(dtype_set dtypes) {
  PyObject *names = PyList_New(0);
  for (ext_dtype dtype = EXT_BOOL; (int)dtype < DTYPE_END; dtype++) {
    if (dtypes & dtype_bit(dtype)) list_append(&names, PyUnicode_FromString(ext_dtype_name(dtype)));
  }
  return names;
}

int parse_place(PyObject *object, void *result) {
  PyObject *number = call_helper("gpu_index", object);
  int index = -1;
  bool parsed = number && PyArg_Parse(number, "i", &index);
  Py_XDECREF(number);
  *(ext_place *)result = index < 0 ? ext_cpu() : ext_gpu(index);
  return parsed;
}

PyObject *name_of_place(ext_place place) {
  return PyUnicode_FromFormat(place_is_gpu(place) ? "cuda:%d" : "cpu", place.index);
}

static const char op_capsule_name[] = "ext_op";

PyObject *handle_of_op(const ext_op *op) {
  return PyCapsule_New((void *)op, op_capsule_name, NULL);
}

const ext_op *op_of_handle(PyObject *handle) {
  return PyCapsule_GetPointer(handle, op_capsule_name);
}
