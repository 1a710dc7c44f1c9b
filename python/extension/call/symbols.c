/* Reads the arguments of a call that only infers shapes, whose sizes may be a framework's
 * symbols. */
#include "call/call.h"

int64_t size_of_object(py_inference *inference, PyObject *object) {
  if (PyLong_Check(object)) return PyLong_AsLongLong(object);
  return PyList_Append(inference->symbols, object) < 0
             ? 1
             : FIRST_SYMBOL + PyList_Size(inference->symbols) - 1;
}

PyObject *object_of_size(const py_inference *inference, int64_t size) {
  uint64_t number = (uint64_t)size - (uint64_t)FIRST_SYMBOL;
  return number < (uint64_t)PyList_Size(inference->symbols)
             ? Py_NewRef(PyList_GetItem(inference->symbols, (Py_ssize_t)number))
             : PyLong_FromLongLong(size);
}

static bool read_sizes(py_inference *inference, PyObject *tuple, int ndim, int64_t *sizes) {
  for (int d = 0; d < ndim && !PyErr_Occurred(); d++) {
    PyObject *size = PyTuple_GetItem(tuple, d);
    if (size) sizes[d] = size_of_object(inference, size);
  }
  return !PyErr_Occurred();
}

ext_tensor *inference_operand(py_inference *inference, PyObject *object, temp_tensor *temp) {
  if (!PyTuple_Check(object)) return operand_of_number(object, temp);
  ext_dtype dtype;
  int gpu;
  PyObject *shape_tuple, *strides_tuple;
  if (!PyArg_ParseTuple(object, "O&iO!O!", parse_dtype, &dtype, &gpu, &PyTuple_Type, &shape_tuple,
                        &PyTuple_Type, &strides_tuple))
    return NULL;
  if (PyTuple_Size(shape_tuple) > EXT_MAX_NDIM) {
    PyErr_Format(PyExc_ValueError, "the rank is %zd, but must be from 0 to %d",
                 PyTuple_Size(shape_tuple), EXT_MAX_NDIM);
    return NULL;
  }
  int ndim = (int)PyTuple_Size(shape_tuple);
  int64_t shape[EXT_MAX_NDIM], strides[EXT_MAX_NDIM];
  if (!read_sizes(inference, shape_tuple, ndim, shape) ||
      !read_sizes(inference, strides_tuple, ndim, strides))
    return NULL;
  if (ext_host_describe(&inference->inference, &temp->tensor, gpu < 0 ? ext_cpu() : ext_gpu(gpu),
                        dtype, ndim, shape, strides) != EXT_OK)
    return raise_last_error(), NULL;
  return PyErr_Occurred() ? NULL : &temp->tensor; /* the algebra may have raised */
}

void inference_defer_float(py_inference *inference, const param *attribute) {
  inference->inference.open_floats |= 1U << (attribute - inference->op->params);
}
