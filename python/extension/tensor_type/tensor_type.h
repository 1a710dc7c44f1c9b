/* The third layer (see extension.h): the class ext_tensor.Tensor. In these comments a Tensor is an
 * object of that class, which wraps one of the runtime's ext_tensor handles. */
#pragma once

#include "frameworks/frameworks.h"

/* ---- object.c ---- */

typedef struct py_tensor {
  PyObject_HEAD
  ext_tensor *handle; /* owned. Its memory can be written, but its shape and dtype never change */
  PyObject *source;   /* see tensor_set_source; may be NULL */
  PyObject *stream;   /* keeps alive the stream that the storage was made on; may be NULL */
} py_tensor;

extern PyTypeObject *tensor_type; /* set by tensor_type_add */

/* A Tensor that takes over a handle. Given NULL, it raises the last error, so the result of a
 * runtime function can be passed unchecked. */
PyObject *tensor_wrap(ext_tensor *tensor);

/* The same for a handle that may share its storage with the Tensor `of`. */
PyObject *tensor_wrap_view(ext_tensor *view, PyObject *of);

/* A Tensor's handle, borrowed. NULL, with no exception, for any other object. */
static inline ext_tensor *tensor_unwrap(PyObject *object) {
  return Py_TYPE(object) == tensor_type ? ((py_tensor *)object)->handle : NULL;
}

/* A Tensor's *source* is the framework's tensor that it was imported from. Whoever writes to a
 * Tensor calls tensor_note_write, which increments the source's version counter, if it has a
 * source. */
void tensor_set_source(PyObject *self, PyObject *source);
int tensor_note_write(PyObject *self);

void tensor_dealloc(PyObject *self);

/* ---- import.c ---- */

/* A Tensor that shares the memory of a producer, or that takes over a capsule. */
PyObject *tensor_import(PyObject *producer);

/* ---- export.c ---- */

PyObject *tensor_dlpack(PyObject *self, PyObject *args, PyObject *kwargs);
PyObject *tensor_dlpack_device(PyObject *self, PyObject *unused);

/* ---- value.c ---- */

int tensor_truth(PyObject *self);
PyObject *tensor_compare(PyObject *self, PyObject *other, int comparison);
Py_hash_t tensor_hash(PyObject *self);
PyObject *tensor_duplicate(PyObject *self, PyObject *memo); /* __copy__ and __deepcopy__ */
PyObject *tensor_reduce(PyObject *self, PyObject *unused);
PyObject *restore_tensor(PyObject *module, PyObject *args); /* which a pickle calls */

/* ---- methods.c ---- */

/* Creates the class, and adds it to the module. */
int tensor_type_add(PyObject *module);
