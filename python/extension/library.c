/* Loads libraries, and gives their parsed declarations as the plain data of _declaration.py. */
#include "extension.h"

static const char op_capsule[] = "ext_op";

const ext_op *op_of_capsule(PyObject *capsule) { return PyCapsule_GetPointer(capsule, op_capsule); }

/* Steals `item`. After any failure, the list is NULL. */
static void append(PyObject **list, PyObject *item) {
  if (*list && (!item || PyList_Append(*list, item) < 0)) Py_CLEAR(*list);
  Py_XDECREF(item);
}

/* A source file need not be in UTF-8, and a stray byte in its doc must not stop it from loading. */
static PyObject *text_of(const char *text) {
  return text ? PyUnicode_DecodeUTF8(text, (Py_ssize_t)strlen(text), "replace")
              : Py_NewRef(Py_None);
}

PyObject *names_of_dtypes(dtype_set dtypes) {
  PyObject *names = PyList_New(0);
  for (ext_dtype dtype = EXT_BOOL; (int)dtype < DTYPE_END; dtype++) {
    if (dtypes & dtype_bit(dtype)) append(&names, PyUnicode_FromString(ext_dtype_name(dtype)));
  }
  return names;
}

static PyObject *describe_dim(const ext_op *op, const dim_rule *rule) {
  static const char *const marks[] = {
      [DIM_ANY] = "_", [DIM_OPEN] = "?", [DIM_REST] = "*", [DIM_SHARED] = "..."};
  if (rule->kind != DIM_SUM) return PyUnicode_FromString(marks[rule->kind]);
  PyObject *terms = PyList_New(0);
  for (const dim_term *term = rule->terms; term < rule->terms + rule->term_count; term++) {
    PyObject *names = PyList_New(0);
    for (int i = 0; i < term->symbol_count; i++)
      append(&names, PyUnicode_FromString(op->symbols[term->symbols[i]]));
    append(&terms, Py_BuildValue("LN", (long long)term->coefficient, names));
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
  for (int64_t i = 0; i < p->default_count; i++) append(&values, describe_value(p, p->defaults[i]));
  return values;
}

/* The outputs of `read for`, or the choices of `read if`. */
static PyObject *describe_readers(const ext_op *op, const param *p) {
  PyObject *names = PyList_New(0);
  for (int i = 0; i < op->param_count; i++) {
    if (p->read_for >> i & 1) append(&names, PyUnicode_FromString(op->params[i].name));
  }
  const param *attribute = &op->params[p->read_if];
  for (int i = 0; p->read_choices && i < attribute->choice_count; i++) {
    if (p->read_choices >> attribute->choices[i].position & 1)
      append(&names, PyUnicode_FromString(attribute->choices[i].name));
  }
  return names;
}

static PyObject *truth(bool value) { return value ? Py_True : Py_False; }

static PyObject *describe_param(const ext_op *op, const param *p) {
  static const char *const kinds[] = {"input", "output", "bool",  "int",
                                      "float", "string", "dtype", "choice"};
  PyObject *dims = PyList_New(0), *choices = PyList_New(0);
  for (int r = 0; r < p->rule_count; r++) append(&dims, describe_dim(op, &p->rules[r]));
  for (int i = 0; i < p->choice_count; i++)
    append(&choices, PyUnicode_FromString(p->choices[i].name));
  /* clang-format off */
  return Py_BuildValue("{ss ss sO sO sO sO sO sO sO sO sz sz sL sL sz sN sN sN sN sz sN}",
      "name", p->name,
      "kind", kinds[p->kind],
      "is_list", truth(p->is_list),
      "strided", truth(p->strided),
      "optional", truth(p->optional),
      "mutated", truth(p->mutated),
      "shape_only", truth(p->shape_only),
      "broadcast", truth(p->broadcast),
      "nograd", truth(p->nograd),
      "saved", truth(p->saved),
      "same_as", p->same_as == NONE ? NULL : op->params[p->same_as].name,
      "symbol", p->symbol == NONE ? NULL : op->symbols[p->symbol],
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
    append(&params, describe_param(op, &op->params[i]));
  for (int i = 0; params && types && i < op->type_variable_count; i++)
    append(&types, Py_BuildValue("sN", op->type_variables[i].name,
                                 names_of_dtypes(op->type_variables[i].dtypes)));
  /* clang-format off */
  return Py_BuildValue("{sN ss sN s{sNsNsNsN} sO sO sO sO sO sO sO sO sN sN}",
      "handle", PyCapsule_New((void *)op, op_capsule, NULL),
      "name", op->name,
      "doc", text_of(op->def.doc ? op->def.doc : ""),
      "fields", "Inputs", text_of(op->def.inputs), "Attributes", text_of(op->def.attrs),
                "Outputs", text_of(op->def.outputs), "Types", text_of(op->def.types),
      "has_cpu", truth(op->def.cpu != NULL),
      "has_gpu", truth(op->def.gpu != NULL),
      "has_shape_rule", truth(op->def.shape != NULL),
      "pointwise", truth(op_is_pointwise(op)),
      "rowwise", truth(op->def.flags & EXT_OP_ROWWISE),
      "columnwise", truth(op->def.flags & EXT_OP_COLUMNWISE),
      "positional", truth(op->def.flags & EXT_OP_POSITIONAL),
      "deterministic", truth(!(op->def.flags & EXT_OP_NONDETERMINISTIC)),
      "params", params,
      "types", types);
  /* clang-format on */
}

/* Its address, which tells one version from another, its name and its ops. */
static PyObject *describe_library(const ext_library *library) {
  if (!library) return raise_last_error();
  PyObject *ops = PyList_New(0);
  for (const ext_op *op = ext_host_newest_op(library); ops && op; op = op->older)
    append(&ops, describe_op(op));
  return Py_BuildValue("NsN", PyLong_FromVoidPtr((void *)library), ext_library_name(library), ops);
}

PyObject *load_library(PyObject *Py_UNUSED(module), PyObject *path) {
  PyObject *bytes;
  if (!PyUnicode_FSConverter(path, (void *)&bytes)) return NULL;
  const ext_library *library = ext_library_load(PyBytes_AsString(bytes));
  Py_DECREF(bytes);
  return describe_library(library);
}

PyObject *set_ambiguity(PyObject *Py_UNUSED(module), PyObject *args) {
  PyObject *capsule, *message;
  if (!PyArg_ParseTuple(args, "OO", &capsule, &message)) return NULL;
  ext_op *op = (ext_op *)op_of_capsule(capsule);
  const char *text = op && message != Py_None ? string_of(message) : NULL;
  if (!op || PyErr_Occurred()) return NULL;
  if (text) Py_INCREF(message); /* for good, as any thread may be reading it */
  __atomic_store_n(&op->ambiguity, text, __ATOMIC_RELEASE);
  Py_RETURN_NONE;
}

PyObject *describe_builtins(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
  return describe_library(ext_host_library("ext_tensor"));
}
