/* _core.infer: asks what an op would return, for tensors that have a layout but no memory. The
 * runtime calls back here for arithmetic on symbolic sizes, and with the layouts that it finds.
 *
 * The callbacks have no way to fail. One that meets an exception leaves it set and returns a
 * harmless value, the later ones do nothing, and `infer` raises it at the end. */
#include "functions/functions.h"

/* Calls a function of the algebra on `a`, and on `b` too if that is not NULL. */
static PyObject *call_algebra(const py_inference *self, const char *function, int64_t a,
                              const int64_t *b) {
  PyObject *first = object_of_size(self, a), *second = first && b ? object_of_size(self, *b) : NULL;
  PyObject *result = PyErr_Occurred() ? NULL
                                      : PyObject_CallMethod(self->algebra, function,
                                                            b ? "(OO)" : "(O)", first, second);
  Py_XDECREF(first);
  Py_XDECREF(second);
  return result;
}

static int64_t answer_question(size_algebra *algebra, size_question question, int64_t a,
                               int64_t b) {
  static const char *const functions[] = {[SIZE_ADD] = "add",       [SIZE_SUB] = "sub",
                                          [SIZE_MUL] = "mul",       [SIZE_DIV] = "floordiv",
                                          [SIZE_MAX_OF] = "larger", [SIZE_SAME] = "same",
                                          [SIZE_MATCH] = "match",   [SIZE_PIN] = "pin"};
  py_inference *self = (py_inference *)algebra;
  if (PyErr_Occurred()) return 1;
  PyObject *result = call_algebra(self, functions[question], a, question == SIZE_PIN ? NULL : &b);
  int64_t size = result ? size_of_object(self, result) : 1;
  Py_XDECREF(result);
  return PyErr_Occurred() ? 1 : size;
}

static ext_text name_of_symbol(size_algebra *algebra, int64_t symbol) {
  py_inference *self = (py_inference *)algebra;
  ext_text text = {"?"};
  if (PyErr_Occurred()) return text;
  PyObject *name = call_algebra(self, "name", symbol, NULL);
  const char *chars = name ? string_of(name) : NULL;
  if (chars) snprintf(text.chars, sizeof text.chars, "%s", chars);
  Py_XDECREF(name);
  return text;
}

/* Fetches the values of a symbolic float attribute, because a shape rule reads it. */
static void pin_floats(ext_inference *inference, int index, int64_t count, param_value *values) {
  py_inference *self = (py_inference *)inference;
  PyObject *given = self->given[index];
  for (int64_t k = 0; k < count && !PyErr_Occurred(); k++) {
    const param *p = &self->op->params[index];
    PyObject *entry = p->is_list ? PySequence_GetItem(given, k) : Py_NewRef(given);
    PyObject *value = entry ? PyObject_CallMethod(self->algebra, "pin_float", "(O)", entry) : NULL;
    if (value) values[k].real = PyFloat_AsDouble(value);
    if (PyErr_Occurred()) add_error_context(self->op->name, p->name, p->is_list ? k : -1);
    Py_XDECREF(entry);
    Py_XDECREF(value);
  }
}

static PyObject *tuple_of_sizes(const py_inference *self, int ndim, const int64_t *sizes) {
  PyObject *tuple = PyTuple_New(ndim);
  for (int d = 0; tuple && d < ndim; d++) {
    PyObject *size = object_of_size(self, sizes[d]);
    if (!size || PyTuple_SetItem(tuple, d, size) < 0) Py_CLEAR(tuple);
  }
  return tuple;
}

/* A tuple (dtype, GPU's index or -1, shape, strides), or None for an absent tensor. */
static PyObject *layout_of(const py_inference *self, const ext_tensor *tensor) {
  if (!tensor) return Py_NewRef(Py_None);
  return Py_BuildValue("siNN", ext_dtype_name(tensor->dtype),
                       place_is_gpu(tensor->place) ? tensor->place.index : -1,
                       tuple_of_sizes(self, tensor->ndim, tensor->shape),
                       tuple_of_sizes(self, tensor->ndim, tensor->strides));
}

static void report_layouts(ext_inference *inference, int64_t count, const param_value *tensors) {
  py_inference *self = (py_inference *)inference;
  PyObject *layouts = PyErr_Occurred() ? NULL : PyList_New(count);
  for (int64_t k = 0; layouts && k < count; k++) {
    PyObject *layout = layout_of(self, tensors[k].tensor);
    if (!layout || PyList_SetItem(layouts, k, layout) < 0) Py_CLEAR(layouts);
  }
  if (layouts) PyList_Append(self->reported, layouts);
  Py_XDECREF(layouts);
}

static PyObject *infer(PyObject *Py_UNUSED(module), PyObject *args) {
  PyObject *handle, *arguments, *given[MAX_PARAMS] = {0};
  py_inference self = {
      .inference = {{answer_question, name_of_symbol}, report_layouts, 0, pin_floats},
      .given = given};
  if (!PyArg_ParseTuple(args, "OO!O", &handle, &PyTuple_Type, &arguments, &self.algebra))
    return NULL;
  self.op = op_of_handle(handle);
  py_call call = {.op = self.op, .inference = &self, .is_internal = true};
  if (!call.op) return NULL;
  for (int i = 0; i < call.op->arg_count && i < PyTuple_Size(arguments); i++)
    given[i] = PyTuple_GetItem(arguments, i);

  temp_tensor temps[MAX_PARAMS];
  ext_arg read[MAX_PARAMS];
  self.symbols = PyList_New(0);
  self.reported = PyList_New(0);
  int count = PyErr_Occurred() ? -1 : arguments_read(&call, given, temps, read);
  if (count >= 0 && ext_host_infer(&self.inference, call.op, count, read) != EXT_OK)
    raise_last_error();
  if (PyErr_Occurred()) Py_CLEAR(self.reported);
  Py_XDECREF(self.symbols);
  Py_XDECREF(call.kept);
  return self.reported;
}

PyMethodDef infer_functions[] = {
    {"infer", infer, METH_VARARGS, NULL},
    {0},
};
