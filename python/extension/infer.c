/* Asks what an op would give, for sizes that may be a framework's symbols. */
#include "extension.h"

typedef struct py_inference {
  ext_inference inference; /* first, so that its callbacks can find the rest */
  PyObject *algebra;       /* has a function for each question */
  PyObject *symbols;       /* by their numbers */
  PyObject *reported;
  const ext_op *op;
  PyObject *const *given; /* by param */
} py_inference;

int64_t inference_size(py_inference *self, PyObject *object) {
  if (PyLong_Check(object)) return PyLong_AsLongLong(object);
  return PyList_Append(self->symbols, object) < 0 ? 1
                                                  : FIRST_SYMBOL + PyList_Size(self->symbols) - 1;
}

static PyObject *object_of(const py_inference *self, int64_t size) {
  uint64_t number = (uint64_t)size - (uint64_t)FIRST_SYMBOL;
  return number < (uint64_t)PyList_Size(self->symbols)
             ? Py_NewRef(PyList_GetItem(self->symbols, (Py_ssize_t)number))
             : PyLong_FromLongLong(size);
}

/* Calls a function of the algebra on `a`, and on `b` too if that is not NULL. */
static PyObject *ask(const py_inference *self, const char *function, int64_t a, const int64_t *b) {
  PyObject *first = object_of(self, a), *second = first && b ? object_of(self, *b) : NULL;
  PyObject *result = PyErr_Occurred() ? NULL
                                      : PyObject_CallMethod(self->algebra, function,
                                                            b ? "(OO)" : "(O)", first, second);
  Py_XDECREF(first);
  Py_XDECREF(second);
  return result;
}

static int64_t answer(size_algebra *algebra, size_question question, int64_t a, int64_t b) {
  static const char *const functions[] = {[SIZE_ADD] = "add",       [SIZE_SUB] = "sub",
                                          [SIZE_MUL] = "mul",       [SIZE_DIV] = "floordiv",
                                          [SIZE_MAX_OF] = "larger", [SIZE_SAME] = "same",
                                          [SIZE_MATCH] = "match",   [SIZE_PIN] = "pin"};
  py_inference *self = (py_inference *)algebra;
  if (PyErr_Occurred()) return 1;
  PyObject *result = ask(self, functions[question], a, question == SIZE_PIN ? NULL : &b);
  int64_t size = result ? inference_size(self, result) : 1;
  Py_XDECREF(result);
  return PyErr_Occurred() ? 1 : size;
}

static ext_text name_of(size_algebra *algebra, int64_t symbol) {
  py_inference *self = (py_inference *)algebra;
  ext_text text = {"?"};
  if (PyErr_Occurred()) return text;
  PyObject *name = ask(self, "name", symbol, NULL);
  const char *chars = name ? string_of(name) : NULL;
  if (chars) snprintf(text.chars, sizeof text.chars, "%s", chars);
  Py_XDECREF(name);
  return text;
}

void inference_open_float(py_inference *self, const param *attribute) {
  self->inference.open_floats |= 1U << (attribute - self->op->params);
}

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

static bool read_sizes(py_inference *self, PyObject *tuple, int ndim, int64_t *sizes) {
  for (int d = 0; d < ndim && !PyErr_Occurred(); d++) {
    PyObject *size = PyTuple_GetItem(tuple, d);
    if (size) sizes[d] = inference_size(self, size);
  }
  return !PyErr_Occurred();
}

ext_tensor *inference_operand(py_call *call, PyObject *object, operand *room) {
  if (!PyTuple_Check(object)) return operand_number(object, room);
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
  if (!read_sizes(call->inference, shape_tuple, ndim, shape) ||
      !read_sizes(call->inference, strides_tuple, ndim, strides))
    return NULL;
  if (ext_host_describe(&call->inference->inference, &room->tensor,
                        gpu < 0 ? ext_cpu() : ext_gpu(gpu), dtype, ndim, shape, strides) != EXT_OK)
    return raise_last_error(), NULL;
  return PyErr_Occurred() ? NULL : &room->tensor; /* the algebra may have raised */
}

static PyObject *tuple_of_sizes(const py_inference *self, int ndim, const int64_t *sizes) {
  PyObject *tuple = PyTuple_New(ndim);
  for (int d = 0; tuple && d < ndim; d++) {
    PyObject *size = object_of(self, sizes[d]);
    if (!size || PyTuple_SetItem(tuple, d, size) < 0) Py_CLEAR(tuple);
  }
  return tuple;
}

static PyObject *layout_of(const py_inference *self, const ext_tensor *tensor) {
  if (!tensor) return Py_NewRef(Py_None);
  return Py_BuildValue("siNN", ext_dtype_name(tensor->dtype),
                       place_is_gpu(tensor->place) ? tensor->place.index : -1,
                       tuple_of_sizes(self, tensor->ndim, tensor->shape),
                       tuple_of_sizes(self, tensor->ndim, tensor->strides));
}

static void report(ext_inference *inference, int64_t count, const param_value *tensors) {
  py_inference *self = (py_inference *)inference;
  PyObject *layouts = PyErr_Occurred() ? NULL : PyList_New(count);
  for (int64_t k = 0; layouts && k < count; k++) {
    PyObject *layout = layout_of(self, tensors[k].tensor);
    if (!layout || PyList_SetItem(layouts, k, layout) < 0) Py_CLEAR(layouts);
  }
  if (layouts) PyList_Append(self->reported, layouts);
  Py_XDECREF(layouts);
}

PyObject *infer(PyObject *Py_UNUSED(module), PyObject *args) {
  PyObject *capsule, *arguments, *given[MAX_PARAMS] = {0};
  py_inference self = {.inference = {{answer, name_of}, report, 0, pin_floats}, .given = given};
  if (!PyArg_ParseTuple(args, "OO!O", &capsule, &PyTuple_Type, &arguments, &self.algebra))
    return NULL;
  self.op = op_of_capsule(capsule);
  py_call call = {.op = self.op, .inference = &self, .is_kernel = true};
  if (!call.op) return NULL;
  for (int i = 0; i < call.op->arg_count && i < PyTuple_Size(arguments); i++)
    given[i] = PyTuple_GetItem(arguments, i);

  operand rooms[MAX_PARAMS];
  ext_arg read[MAX_PARAMS];
  self.symbols = PyList_New(0);
  self.reported = PyList_New(0);
  int count = PyErr_Occurred() ? -1 : arguments_read(&call, given, rooms, read);
  if (count >= 0 && ext_host_infer(&self.inference, call.op, count, read) != EXT_OK)
    raise_last_error();
  if (PyErr_Occurred()) Py_CLEAR(self.reported);
  Py_XDECREF(self.symbols);
  Py_XDECREF(call.kept);
  return self.reported;
}
