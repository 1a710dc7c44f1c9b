/* A Tensor as a Python value: its truth, its equality, its copies and its pickles. */
#include <ext_tensor/shape.h>

#include "tensor_type/tensor_type.h"

static size_t bytes_of(const ext_tensor *tensor) {
  return (size_t)tensor->size * ext_dtype_size(tensor->dtype);
}

int tensor_truth(PyObject *self) {
  const ext_tensor *tensor = tensor_unwrap(self);
  if (tensor->size != 1) {
    PyErr_Format(PyExc_ValueError,
                 "only a Tensor of one element is true or false, but this one has shape %s",
                 ext_shape_text(tensor).chars);
    return -1;
  }
  ext_tensor *on_cpu = tensor_copy_on_stream(tensor, ext_cpu());
  ext_tensor *flag = on_cpu ? ext_tensor_cast(on_cpu, EXT_BOOL) : NULL;
  int truth = flag ? *flag->data != 0 : (raise_last_error(), -1);
  ext_tensor_release(flag);
  ext_tensor_release(on_cpu);
  return truth;
}

/* Refuses to compare a Tensor with a number or another Tensor. Python's default compares
 * identities, so `t == 0` would be false whatever t holds. */
PyObject *tensor_compare(PyObject *self, PyObject *other, int Py_UNUSED(comparison)) {
  if (self == other || !(is_number(other) || tensor_unwrap(other))) Py_RETURN_NOTIMPLEMENTED;
  return PyErr_Format(PyExc_TypeError,
                      "an ext_tensor.Tensor can't be compared; compare numpy.from_dlpack(t) or "
                      "torch.from_dlpack(t), or use `is`");
}

/* By identity. A class that defines comparison inherits no hash, and a Tensor may be a dict's
 * key. */
Py_hash_t tensor_hash(PyObject *self) { return (Py_hash_t)((uintptr_t)self / sizeof(PyObject)); }

PyObject *tensor_duplicate(PyObject *self, PyObject *Py_UNUSED(memo)) {
  const ext_tensor *tensor = tensor_unwrap(self);
  return tensor_wrap(tensor_copy_on_stream(tensor, tensor->place));
}

/* Saved pickles hold the name ext_tensor._core.restore_tensor and these arguments, so neither may
 * change. */
PyObject *tensor_reduce(PyObject *self, PyObject *Py_UNUSED(unused)) {
  const ext_tensor *tensor = tensor_unwrap(self);
  PyObject *module = PyImport_ImportModule("ext_tensor._core"), *result = NULL;
  PyObject *restore = module ? PyObject_GetAttrString(module, "restore_tensor") : NULL;
  ext_tensor *on_cpu = restore ? tensor_copy_on_stream(tensor, ext_cpu()) : NULL;
  if (on_cpu) {
    result =
        Py_BuildValue("O(y#sNN)", restore, on_cpu->data, (Py_ssize_t)bytes_of(on_cpu),
                      ext_dtype_name(on_cpu->dtype), tuple_of_dims(on_cpu->ndim, on_cpu->shape),
                      name_of_place(tensor->place));
  }
  if (!result) raise_last_error();
  ext_tensor_release(on_cpu);
  Py_XDECREF(restore);
  Py_XDECREF(module);
  return result;
}

PyObject *restore_tensor(PyObject *Py_UNUSED(module), PyObject *args) {
  const char *bytes;
  Py_ssize_t size;
  ext_dtype dtype;
  dim_list shape;
  ext_place place;
  if (!PyArg_ParseTuple(args, "y#O&O&O&", &bytes, &size, parse_dtype, &dtype, parse_dims, &shape,
                        parse_place, &place))
    return NULL;
  ext_tensor saved;
  if (ext_host_wrap(&saved, ext_cpu(), dtype, shape.ndim, shape.dims, NULL, (void *)bytes))
    return raise_last_error();
  if (bytes_of(&saved) != (size_t)size) {
    return PyErr_Format(PyExc_ValueError, "a pickled Tensor of shape %s has %zd bytes, not %zu",
                        ext_shape_text(&saved).chars, size, bytes_of(&saved));
  }
  return tensor_wrap(tensor_copy_on_stream(&saved, place));
}
