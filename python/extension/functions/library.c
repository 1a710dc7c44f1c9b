/* Loads op libraries, and describes their parsed declarations as dicts and lists, from which
 * _declaration.py makes its classes. */
#include "functions/functions.h"

/* A str, or None for NULL. A source file need not be in UTF-8, so a stray byte in an op's doc is
 * replaced, and does not stop the library from loading. */
static PyObject *text_of(const char *text) {
  return text ? PyUnicode_DecodeUTF8(text, (Py_ssize_t)strlen(text), "replace")
              : Py_NewRef(Py_None);
}

/* A `Dim` of _declaration.py. */
static PyObject *describe_dim(const ext_op *op, const dim_rule *rule) {
  static const char *const marks[] = {
      [DIM_ANY] = "_", [DIM_OPEN] = "?", [DIM_REST] = "*", [DIM_SHARED] = "..."};
  if (rule->kind != DIM_SUM) return PyUnicode_FromString(marks[rule->kind]);
  PyObject *terms = PyList_New(0);
  for (const dim_term *term = rule->terms; term < rule->terms + rule->term_count; term++) {
    PyObject *names = PyList_New(0);
    for (int i = 0; i < term->factor_count; i++)
      list_append(&names, PyUnicode_FromString(op->named_dims[term->factors[i]]));
    list_append(&terms, Py_BuildValue("LN", (long long)term->coefficient, names));
  }
  return terms;
}

static PyObject *describe_value(const param *p, param_value value) {
  switch (p->kind) {
    case PARAM_BOOL: return PyBool_FromLong(value.integer != 0);
    case PARAM_INT: return PyLong_FromLongLong(value.integer);
    case PARAM_FLOAT: return PyFloat_FromDouble(value.real);
    case PARAM_STRING: return text_of(value.string);
    case PARAM_DTYPE: return PyUnicode_FromString(ext_dtype_name((ext_dtype)value.integer));
    default: return PyUnicode_FromString(choice_name(p, value.integer));
  }
}

static PyObject *describe_default(const param *p) {
  if (!p->has_default) return Py_NewRef(Py_None);
  if (!p->is_list) return describe_value(p, p->defaults[0]);
  PyObject *values = PyList_New(0);
  for (int64_t i = 0; i < p->default_count; i++)
    list_append(&values, describe_value(p, p->defaults[i]));
  return values;
}

/* The names in an input's `read for`, which are outputs, or in its `read if`, which are choices. */
static PyObject *describe_readers(const ext_op *op, const param *p) {
  PyObject *names = PyList_New(0);
  for (int i = 0; i < op->param_count; i++) {
    if (p->read_for >> i & 1) list_append(&names, PyUnicode_FromString(op->params[i].name));
  }
  const param *attribute = &op->params[p->read_if];
  for (int i = 0; p->read_choices && i < attribute->choice_count; i++) {
    if (p->read_choices >> attribute->choices[i].position & 1)
      list_append(&names, PyUnicode_FromString(attribute->choices[i].name));
  }
  return names;
}

static PyObject *borrowed_bool(bool value) { return value ? Py_True : Py_False; }

static PyObject *describe_param(const ext_op *op, const param *p) {
  static const char *const kinds[] = {"input", "output", "bool",  "int",
                                      "float", "string", "dtype", "choice"};
  PyObject *dims = PyList_New(0), *choices = PyList_New(0);
  for (int r = 0; r < p->rule_count; r++) list_append(&dims, describe_dim(op, &p->rules[r]));
  for (int i = 0; i < p->choice_count; i++)
    list_append(&choices, PyUnicode_FromString(p->choices[i].name));
  /* clang-format off */
  return Py_BuildValue("{ss ss sO sO sO sO sO sO sO sO sz sz sL sL sz sN sN sN sN sz sN}",
      "name", p->name,
      "kind", kinds[p->kind],
      "is_list", borrowed_bool(p->is_list),
      "strided", borrowed_bool(p->strided),
      "optional", borrowed_bool(p->optional),
      "mutated", borrowed_bool(p->mutated),
      "shape_only", borrowed_bool(p->shape_only),
      "broadcast", borrowed_bool(p->broadcast),
      "nograd", borrowed_bool(p->nograd),
      "saved", borrowed_bool(p->saved),
      "same_as", p->same_as == NONE ? NULL : op->params[p->same_as].name,
      "named_dim", p->named_dim == NONE ? NULL : op->named_dims[p->named_dim],
      "min_length", (long long)p->min_length,
      "max_length", (long long)p->max_length,
      "type_variable", p->type_variable == NONE ? NULL : op->type_variables[p->type_variable].name,
      "dtypes", names_of_dtypes(p->dtypes),
      "dims", dims,
      "choices", choices,
      "default", describe_default(p),
      "read_if", p->read_choices ? op->params[p->read_if].name : NULL,
      "readers", describe_readers(op, p));
  /* clang-format on */
}

static PyObject *describe_op(const ext_op *op) {
  if (op->mistake) return PyErr_Format(PyExc_RuntimeError, "%s: %s", op->name, op->mistake);
  PyObject *params = PyList_New(0), *types = PyList_New(0);
  for (int i = 0; params && i < op->param_count; i++)
    list_append(&params, describe_param(op, &op->params[i]));
  for (int i = 0; params && types && i < op->type_variable_count; i++)
    list_append(&types, Py_BuildValue("sN", op->type_variables[i].name,
                                      names_of_dtypes(op->type_variables[i].dtypes)));
  /* clang-format off */
  return Py_BuildValue("{sN ss sN s{sNsNsNsN} sO sO sO sO sO sO sO sO sN sN}",
      "handle", handle_of_op(op),
      "name", op->name,
      "doc", text_of(op->def.doc ? op->def.doc : ""),
      "fields", "Inputs", text_of(op->def.inputs), "Attributes", text_of(op->def.attrs),
                "Outputs", text_of(op->def.outputs), "Types", text_of(op->def.types),
      "has_cpu", borrowed_bool(op->def.cpu != NULL),
      "has_gpu", borrowed_bool(op->def.gpu != NULL),
      "has_shape_rule", borrowed_bool(op->def.shape != NULL),
      "pointwise", borrowed_bool(op_is_pointwise(op)),
      "rowwise", borrowed_bool(op->def.flags & EXT_OP_ROWWISE),
      "columnwise", borrowed_bool(op->def.flags & EXT_OP_COLUMNWISE),
      "positional", borrowed_bool(op->def.flags & EXT_OP_POSITIONAL),
      "deterministic", borrowed_bool(!(op->def.flags & EXT_OP_NONDETERMINISTIC)),
      "params", params,
      "types", types);
  /* clang-format on */
}

/* A tuple of the library's address, which tells one version of it from another, its name, and its
 * ops. */
static PyObject *describe_library(const ext_library *library) {
  if (!library) return raise_last_error();
  PyObject *ops = PyList_New(0);
  for (const ext_op *op = ext_host_newest_op(library); ops && op; op = op->older)
    list_append(&ops, describe_op(op));
  return Py_BuildValue("NsN", PyLong_FromVoidPtr((void *)library), ext_library_name(library), ops);
}

static PyObject *load_library(PyObject *Py_UNUSED(module), PyObject *path) {
  PyObject *bytes;
  if (!PyUnicode_FSConverter(path, (void *)&bytes)) return NULL;
  const ext_library *library = ext_library_load(PyBytes_AsString(bytes));
  Py_DECREF(bytes);
  return describe_library(library);
}

static PyObject *set_ambiguity(PyObject *Py_UNUSED(module), PyObject *args) {
  PyObject *handle, *message;
  if (!PyArg_ParseTuple(args, "OO", &handle, &message)) return NULL;
  ext_op *op = (ext_op *)op_of_handle(handle);
  const char *text = op && message != Py_None ? string_of(message) : NULL;
  if (!op || PyErr_Occurred()) return NULL;
  if (text) Py_INCREF(message); /* never released, as any thread may be reading its text */
  __atomic_store_n(&op->ambiguity, text, __ATOMIC_RELEASE);
  Py_RETURN_NONE;
}

static PyObject *describe_builtins(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
  return describe_library(ext_host_library("ext_tensor"));
}

static PyObject *gpu_code(PyObject *Py_UNUSED(module), PyObject *handle) {
  const ext_op *op = op_of_handle(handle);
  return op ? PyUnicode_FromString(ext_host_gpu_code(op).chars) : NULL;
}

static PyObject *check_gpu_code(PyObject *Py_UNUSED(module), PyObject *args) {
  PyObject *handle;
  int architecture;
  const ext_op *op =
      PyArg_ParseTuple(args, "Oi", &handle, &architecture) ? op_of_handle(handle) : NULL;
  if (!op) return NULL;
  if (ext_host_check_gpu_code(op, architecture) != EXT_OK) return raise_last_error();
  Py_RETURN_NONE;
}

static PyObject *torch_schema(PyObject *Py_UNUSED(module), PyObject *handle) {
  const ext_op *op = op_of_handle(handle);
  char *text = op ? ext_host_torch_schema(op) : NULL;
  PyObject *schema = text ? PyUnicode_FromString(text) : raise_last_error();
  free(text);
  return schema;
}

PyMethodDef library_functions[] = {
    {"load_library", load_library, METH_O, NULL},
    {"describe_builtins", describe_builtins, METH_NOARGS, NULL},
    {"set_ambiguity", set_ambiguity, METH_VARARGS, NULL},
    {"gpu_code", gpu_code, METH_O, NULL},
    {"check_gpu_code", check_gpu_code, METH_VARARGS, NULL},
    {"torch_schema", torch_schema, METH_O, NULL},
    {0},
};
