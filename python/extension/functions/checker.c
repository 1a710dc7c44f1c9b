/* The module's functions for `ext-tensor check`, which runs kernels on memory of its own making,
 * and reports why one has crashed. */
#include "functions/functions.h" /* first, as Python.h must be */

#include <signal.h>
#include <unistd.h>

static int crash_report; /* a file descriptor */

/* A signal handler that writes out the last error. A kernel mostly crashes by using a NULL that a
 * failed call returned, and that call's message says why. */
static void report_crash(int number) {
  const char *message = ext_last_error(); /* NOLINT(bugprone-signal-handler): it only reads */
  if (write(crash_report, message, strlen(message)) < 0) _exit(1);
  raise(number);
}

static PyObject *watch(PyObject *Py_UNUSED(module), PyObject *args) {
  PyObject *allocate;
  if (!PyArg_ParseTuple(args, "Oi", &allocate, &crash_report)) return NULL;
  checker_allocator = Py_NewRef(allocate);
  struct sigaction action = {.sa_handler = report_crash, .sa_flags = SA_RESETHAND};
  sigaction(SIGSEGV, &action, NULL);
  sigaction(SIGBUS, &action, NULL);
  Py_RETURN_NONE;
}

static PyObject *take_error(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
  PyObject *message = PyUnicode_FromFormat("%s", ext_last_error());
  ext_fail(EXT_OK, "%s", "");
  return message;
}

static void release_buffer(void *buffer) { ext_tensor_release(buffer); }

/* It does not check that the view lies within the buffer. */
static PyObject *view_bytes(PyObject *Py_UNUSED(module), PyObject *args) {
  PyObject *object;
  Py_ssize_t start;
  ext_dtype dtype;
  dim_list shape, strides;
  if (!PyArg_ParseTuple(args, "OnO&O&O&", &object, &start, parse_dtype, &dtype, parse_dims, &shape,
                        parse_dims, &strides))
    return NULL;
  ext_tensor *buffer = ext_tensor_share(tensor_unwrap(object));
  if (!buffer) return raise_last_error();
  ext_memory memory = {buffer->data + start, strides.dims, false, release_buffer, buffer};
  return tensor_wrap(ext_tensor_wrap(buffer->place, dtype, shape.ndim, shape.dims, memory));
}

PyMethodDef checker_functions[] = {
    {"watch", watch, METH_VARARGS, NULL},
    {"take_error", take_error, METH_NOARGS, NULL},
    {"view_bytes", view_bytes, METH_VARARGS, NULL},
    {0},
};
