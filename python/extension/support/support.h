/* The first layer (see extension.h): errors, conversions between Python's values and the runtime's,
 * and DLPack capsules. It knows no framework. */
#pragma once

#include "extension.h"

/* ---- errors.c ---- */

/* Raises this thread's latest ext_tensor failure, unless an exception is set already. Returns
 * NULL. */
PyObject *raise_last_error(void);

/* Says which argument the current exception is about, by putting "op: argument[index]: " before its
 * message. Pass an `index` of -1 for an argument that is not a list. */
void add_error_context(const char *op, const char *argument, Py_ssize_t index);

/* ---- objects.c ---- */

/* Calls the function `name` of ext_tensor/_adapters.py, which has what is easier said in Python. */
PyObject *call_helper(const char *name, PyObject *argument);

/* 1, 0 or -1. Python's own PyObject_HasAttr would take any failure, such as a MemoryError, to mean
 * that there is no such attribute. */
int has_attribute(PyObject *object, PyObject *name);
int has_attribute_named(PyObject *object, const char *name);

/* A str's UTF-8 text, which is valid while `object` lives. Refuses any other type, and a str with a
 * NUL in it. */
const char *string_of(PyObject *object);

/* Appends `item` to `*list`, and steals it. Either may be NULL. After any failure `*list` is NULL,
 * so a list can be built with one check at the end. */
void list_append(PyObject **list, PyObject *item);

static inline bool is_number(PyObject *object) {
  return PyLong_Check(object) || PyFloat_Check(object) || PyComplex_Check(object);
}

/* Whether the result of a call is true: 1 or 0, or -1 if the call failed. Steals `result`. */
static inline int truth_of(PyObject *result) {
  int truth = result ? PyObject_IsTrue(result) : -1;
  Py_XDECREF(result);
  return truth;
}

/* ---- convert.c ---- */

typedef struct dim_list {
  int ndim;
  int64_t dims[EXT_MAX_NDIM];
} dim_list;

/* Converters for the "O&" of PyArg_ParseTuple, so they return 1 on success and 0 on failure.
 * `result` points to a dim_list, an ext_dtype and an ext_place. */
int parse_dims(PyObject *object, void *result);
int parse_dtype(PyObject *object, void *result);
int parse_place(PyObject *object, void *result);

PyObject *tuple_of_dims(int ndim, const int64_t *dims);
PyObject *names_of_dtypes(dtype_set dtypes); /* a list of str */
PyObject *name_of_place(ext_place place);    /* such as "cpu" or "cuda:0" */

/* Python holds an op as a *handle*: a capsule that points to it, and does not own it. */
PyObject *handle_of_op(const ext_op *op);
const ext_op *op_of_handle(PyObject *handle);

/* ---- capsule.c ---- */

/* In DLPack's Python protocol, a *producer* is an object with the methods __dlpack__ and
 * __dlpack_device__. The first returns a capsule that describes its memory. A capsule is
 * *versioned* from DLPack 1.0 on, and *legacy* before that. */

/* Values of __dlpack__'s `stream` that are not a stream's address. */
enum { DLPACK_LEGACY_DEFAULT_STREAM = 1, DLPACK_DONT_WAIT = -1 };

/* Call it once, before the rest. */
int capsule_init(void);

/* Where a producer's memory is. A device that is neither the CPU nor CUDA is reported as the CPU,
 * and is refused later, when its capsule is read. */
int producer_place(PyObject *producer, ext_place *place);

/* Ask a producer for a capsule. On a GPU, its data is ready for work that is queued on `stream`. */
PyObject *capsule_request_on_cpu(PyObject *producer);
PyObject *capsule_request_on_gpu(PyObject *producer, void *stream);

/* Describes a capsule's memory in `*tensor`, which is valid while the capsule lives. The capsule
 * still owns that memory. */
int capsule_borrow(PyObject *capsule, ext_tensor *tensor);

/* A new tensor that takes over a capsule's memory. Pass `was_requested` for a capsule from one of
 * the capsule_request functions, and not from the user. */
ext_tensor *capsule_consume(PyObject *capsule, bool was_requested);

/* A capsule that shares a tensor's memory. `is_copy` tells the consumer that the tensor is a
 * copy. */
PyObject *capsule_of_tensor(const ext_tensor *tensor, bool versioned, bool is_copy);
