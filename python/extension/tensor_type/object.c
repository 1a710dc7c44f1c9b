/* Makes and frees Tensors, and passes their writes on to their sources. */
#include "tensor_type/tensor_type.h"

PyTypeObject *tensor_type;

PyObject *tensor_wrap(ext_tensor *tensor) {
  if (!tensor) return raise_last_error();
  py_tensor *self = PyObject_New(py_tensor, tensor_type);
  if (self) {
    self->handle = tensor;
    self->source = NULL;
    self->stream = Py_XNewRef(stream_owner(tensor->place));
  } else {
    ext_tensor_release(tensor);
  }
  return (PyObject *)self;
}

PyObject *tensor_wrap_view(ext_tensor *view, PyObject *of) {
  py_tensor *self = (py_tensor *)tensor_wrap(view), *whole = (py_tensor *)of;
  if (!self || view->storage != whole->handle->storage) return (PyObject *)self;
  Py_XDECREF(self->stream);
  self->source = Py_XNewRef(whole->source);
  self->stream = Py_XNewRef(whole->stream);
  return (PyObject *)self;
}

void tensor_set_source(PyObject *self, PyObject *source) {
  ((py_tensor *)self)->source = Py_NewRef(source);
}

int tensor_note_write(PyObject *self) {
  PyObject *source = ((py_tensor *)self)->source, *adapter = source ? adapter_of(source) : NULL;
  return adapter ? adapter_note_write(adapter, source) : source ? -1 : 0;
}

void tensor_dealloc(PyObject *self) {
  PyObject *type, *error, *traceback; /* a producer's deleter may run Python code */
  PyErr_Fetch(&type, &error, &traceback);
  ext_tensor_release(tensor_unwrap(self));
  Py_XDECREF(((py_tensor *)self)->source);
  Py_XDECREF(((py_tensor *)self)->stream);
  PyErr_Restore(type, error, traceback);
  PyObject_Free(self);
  Py_DECREF(tensor_type);
}
