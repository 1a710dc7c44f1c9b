/* Small helpers for Python objects of any type. */
#include "support/support.h"

PyObject *call_helper(const char *name, PyObject *argument) {
  PyObject *module = PyImport_ImportModule("ext_tensor._adapters");
  PyObject *result = module ? PyObject_CallMethod(module, name, "(O)", argument) : NULL;
  Py_XDECREF(module);
  return result;
}

int has_attribute(PyObject *object, PyObject *name) {
  PyObject *value = PyObject_GetAttr(object, name);
  if (value) return Py_DECREF(value), 1;
  if (!PyErr_ExceptionMatches(PyExc_AttributeError)) return -1;
  PyErr_Clear();
  return 0;
}

int has_attribute_named(PyObject *object, const char *name) {
  PyObject *key = PyUnicode_FromString(name);
  int found = key ? has_attribute(object, key) : -1;
  Py_XDECREF(key);
  return found;
}

const char *string_of(PyObject *object) {
  if (!PyUnicode_Check(object)) {
    PyErr_Format(PyExc_TypeError, "expected a str, but got %R", Py_TYPE(object));
    return NULL;
  }
  Py_ssize_t length;
  const char *text = PyUnicode_AsUTF8AndSize(object, &length);
  if (!text || strlen(text) == (size_t)length) return text;
  PyErr_SetString(PyExc_ValueError, "embedded null character");
  return NULL;
}

void list_append(PyObject **list, PyObject *item) {
  if (*list && (!item || PyList_Append(*list, item) < 0)) Py_CLEAR(*list);
  Py_XDECREF(item);
}
