/* Turns the runtime's failures into Python exceptions, and says which argument was at fault. */
#include "support/support.h"

PyObject *raise_last_error(void) {
  if (PyErr_Occurred()) return NULL;
  PyObject *types[] = {
      [EXT_OK] = PyExc_RuntimeError,
      [EXT_INVALID_ARGUMENT] = PyExc_ValueError,
      [EXT_WRONG_TYPE] = PyExc_TypeError,
      [EXT_OUT_OF_RANGE] = PyExc_IndexError,
      [EXT_BAD_BUFFER] = PyExc_BufferError,
      [EXT_OUT_OF_MEMORY] = PyExc_MemoryError,
      [EXT_RUNTIME_ERROR] = PyExc_RuntimeError,
  };
  ext_status status = ext_last_status();
  return PyErr_Format(types[(unsigned)status <= EXT_RUNTIME_ERROR ? status : EXT_RUNTIME_ERROR],
                      "%s", ext_last_error());
}

void add_error_context(const char *op, const char *argument, Py_ssize_t index) {
  PyObject *type, *error, *traceback;
  PyErr_Fetch(&type, &error, &traceback);
  PyErr_NormalizeException(&type, &error, &traceback);
  if (type == PyExc_OverflowError) type = (Py_DECREF(type), Py_NewRef(PyExc_ValueError));
  if (type != PyExc_TypeError && type != PyExc_ValueError && type != PyExc_BufferError &&
      type != PyExc_RuntimeError) {
    PyErr_Restore(type, error, traceback); /* other types may need more than a message */
    return;
  }
  if (index < 0) {
    PyErr_Format(type, "%s: %s: %S", op, argument, error);
  } else {
    PyErr_Format(type, "%s: %s[%zd]: %S", op, argument, index, error);
  }
  Py_DECREF(type);
  Py_XDECREF(error);
  Py_XDECREF(traceback);
}
