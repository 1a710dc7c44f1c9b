/* Keeps objects and memory alive for the length of one call. */
#include "call/call.h"

int call_keep(py_call *call, PyObject *object) {
  if (!object) return -1;
  if (!call->kept) call->kept = PyList_New(0);
  int result = call->kept ? PyList_Append(call->kept, object) : -1;
  Py_DECREF(object);
  return result;
}

/* The memory is a bytes object's. A bytearray would not do: when there is no memory for its
 * contents, CPython frees it before all its fields are set. */
void *call_memory(py_call *call, size_t bytes) {
  PyObject *memory = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)bytes);
  return call_keep(call, memory) < 0 ? NULL : PyBytes_AsString(memory);
}

void call_release_kept(py_call *call) {
  PyObject *type, *error, *traceback; /* a producer's deleter may run Python code */
  PyErr_Fetch(&type, &error, &traceback);
  Py_CLEAR(call->kept);
  PyErr_Restore(type, error, traceback);
}
