/* Turns the Python arguments of a call into the runtime's. */
#include "call/call.h"

int arguments_match(const ext_op *op, PyObject *const *args, Py_ssize_t count, PyObject *names,
                    PyObject **given, PyObject **out) {
  if (count > op->arg_count) {
    PyErr_Format(PyExc_TypeError, "%s: %zd arguments were given, but it takes %d", op->name, count,
                 op->arg_count);
    return -1;
  }
  for (int i = 0; i < op->arg_count; i++) given[i] = i < count ? args[i] : NULL;
  for (Py_ssize_t k = 0; names && k < Py_SIZE(names); k++) {
    PyObject *name = PyTuple_GetItem(names, k);
    bool is_out = op_output_count(op) > 0 && PyUnicode_CompareWithASCIIString(name, "out") == 0;
    PyObject **destination = is_out ? out : NULL;
    for (int i = 0; !destination && i < op->arg_count; i++) {
      if (PyUnicode_CompareWithASCIIString(name, op->params[i].name) == 0) destination = &given[i];
    }
    if (!destination || *destination) {
      PyErr_Format(PyExc_TypeError,
                   destination ? "%s: %U is given twice" : "%s: no argument is named '%U'",
                   op->name, name);
      return -1;
    }
    *destination = args[count + k];
  }
  return 0;
}

static operand_use use_of(const param *input) {
  return input->mutated ? USE_WRITTEN : input->shape_only ? USE_SHAPE : USE_VALUES;
}

/* Reads one entry. An attribute that is not of Python's own type, such as a NumPy scalar or dtype,
 * is first converted by a helper in _adapters.py. */
static int read_value(py_call *call, const param *p, PyObject *object, temp_tensor *temp,
                      param_value *value) {
  ext_dtype dtype = p->kind == PARAM_DTYPE ? torch_dtype_of(object) : EXT_NO_DTYPE;
  if (dtype) return value->string = ext_dtype_name(dtype), 0;
  const char *helper = p->kind == PARAM_DTYPE && !PyUnicode_Check(object) ? "dtype_name"
                       : p->kind == PARAM_BOOL && !PyLong_Check(object)   ? "plain_number"
                                                                          : NULL;
  if (p->kind == PARAM_FLOAT && !PyFloat_Check(object) && !PyLong_Check(object)) {
    if (call->inference) {
      inference_defer_float(call->inference, p);
      value->real = 1; /* a placeholder */
      return 0;
    }
    helper = "plain_float";
  }
  if (helper) {
    object = call_helper(helper, object);
    if (call_keep(call, object) < 0) return -1;
  }
  switch (param_arg_kind(p)) {
    case EXT_ARG_TENSOR:
      value->tensor = call->inference ? inference_operand(call->inference, object, temp)
                                      : operand_read(call, object, use_of(p), temp);
      return value->tensor ? 0 : -1;
    case EXT_ARG_INT:
      value->integer = call->inference && p->kind == PARAM_INT
                           ? size_of_object(call->inference, object)
                           : PyLong_AsLongLong(object);
      break;
    case EXT_ARG_FLOAT: value->real = PyFloat_AsDouble(object); break;
    case EXT_ARG_STRING: value->string = string_of(object); return value->string ? 0 : -1;
  }
  return PyErr_Occurred() ? -1 : 0;
}

/* On failure, `*index` is the entry at fault, or -1 for the list itself. */
static int read_list(py_call *call, const param *p, PyObject *object, ext_arg *arg,
                     Py_ssize_t *index) {
  if (!PyList_Check(object) && !PyTuple_Check(object)) {
    PyErr_Format(PyExc_TypeError, "expected a list or a tuple, but got %R", Py_TYPE(object));
    return -1;
  }
  *arg = ext_arg_list(p->name, param_arg_kind(p), PySequence_Size(object), NULL);
  if (arg->count > p->max_length) return 0; /* the runtime will refuse it by its length */

  PyObject *items = PySequence_Tuple(object); /* a tuple, so no other thread can change it */
  if (call_keep(call, items) < 0) return -1;
  size_t count = (size_t)PyTuple_Size(items), temp_count = p->kind == PARAM_INPUT ? count : 0;
  temp_tensor *temps =
      call_memory(call, temp_count * sizeof(temp_tensor) + count * sizeof(param_value));
  if (!temps) return -1;
  param_value *values = (param_value *)(temps + temp_count);
  *arg = ext_arg_list(p->name, param_arg_kind(p), (int64_t)count, values);
  for (*index = 0; *index < arg->count; ++*index) {
    if (read_value(call, p, PyTuple_GetItem(items, *index), temp_count ? &temps[*index] : NULL,
                   &values[*index]) < 0)
      return -1;
  }
  return 0;
}

static int read_argument(py_call *call, const param *p, PyObject *object, temp_tensor *temp,
                         ext_arg *arg) {
  Py_ssize_t index = -1;
  *arg = (ext_arg){.name = p->name, .kind = param_arg_kind(p)};
  if ((p->is_list ? read_list(call, p, object, arg, &index)
                  : read_value(call, p, object, temp, (param_value *)&arg->as)) == 0)
    return 0;
  add_error_context(call->op->name, p->name, index);
  return -1;
}

int arguments_read(py_call *call, PyObject *const *given, temp_tensor *temps, ext_arg *args) {
  int count = 0;
  for (int i = 0; i < call->op->arg_count; i++) {
    const param *p = &call->op->params[i];
    /* PyTorch passes None for a default that its schema can't express. */
    bool may_be_none = p->optional || (p->has_default && call->is_internal);
    if (!given[i] || (given[i] == Py_None && may_be_none)) continue;
    if (read_argument(call, p, given[i], &temps[i], &args[count]) < 0) return -1;
    if (count++ == i) args[i].name = NULL; /* positional, which saves a search by name */
  }
  return count;
}
