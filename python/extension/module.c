/* The module ext_tensor._core: its plain functions, and errors. */
#include <ext_tensor/isa.h>

#include "extension.h"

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
    PyErr_Restore(type, error, traceback); /* other types may not take a message */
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

PyObject *tuple_of_dims(int ndim, const int64_t *dims) {
  PyObject *tuple = PyTuple_New(ndim);
  for (int d = 0; tuple && d < ndim; d++) {
    PyObject *dim = PyLong_FromLongLong(dims[d]);
    if (!dim || PyTuple_SetItem(tuple, d, dim) < 0) Py_CLEAR(tuple);
  }
  return tuple;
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

static PyObject *none_unless_failed(ext_status status) {
  return status == EXT_OK ? Py_NewRef(Py_None) : raise_last_error();
}

static PyObject *from_dlpack(PyObject *Py_UNUSED(module), PyObject *producer) {
  PyObject *tensor = tensor_import(producer);
  if (!tensor) add_error_context("from_dlpack", "x", -1);
  return tensor;
}

static PyObject *without_the_lock(ext_status (*wait)(void)) {
  PyThreadState *paused = PyEval_SaveThread();
  ext_status status = wait();
  PyEval_RestoreThread(paused);
  return none_unless_failed(status);
}

static PyObject *synchronize(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
  return without_the_lock(ext_synchronize);
}
static PyObject *release_cached_memory(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
  return without_the_lock(ext_release_cached_memory);
}

static void fail_if_clean(int status, void *unused) {
  (void)unused;
  if (status == 0) exit(EXIT_FAILURE); /* glibc goes on with the other handlers */
}

static PyObject *finish(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
  PyThreadState *paused = PyEval_SaveThread();
  bool found_fault = ext_host_finish();
  PyEval_RestoreThread(paused);
  if (found_fault) on_exit(fail_if_clean, NULL); /* Python has no say in its status any more */
  return PyBool_FromLong(found_fault);
}

static PyObject *place_of(PyObject *Py_UNUSED(module), PyObject *producer) {
  ext_place place;
  return producer_place(producer, &place) < 0 ? NULL : name_of_place(place);
}

static PyObject *set_num_threads(PyObject *Py_UNUSED(module), PyObject *argument) {
  int count;
  if (PyArg_Parse(argument, "i", &count)) return none_unless_failed(ext_set_num_threads(count));
  add_error_context("set_num_threads", "count", -1);
  return NULL;
}

static PyObject *get_num_threads(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
  return PyLong_FromLong(ext_num_threads());
}
static PyObject *gpu_count(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
  return PyLong_FromLong(ext_gpu_count());
}
static PyObject *cpu_isa(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
  return PyUnicode_FromString(ext_isa_name(ext_cpu_isa()));
}

static PyObject *describe_gpu(PyObject *Py_UNUSED(module), PyObject *argument) {
  int index, architecture;
  ext_text name;
  if (!PyArg_Parse(argument, "i", &index)) return NULL;
  if (ext_host_describe_gpu(index, &name, &architecture) != EXT_OK) return raise_last_error();
  return Py_BuildValue("si", name.chars, architecture);
}

static PyObject *gpu_code(PyObject *Py_UNUSED(module), PyObject *handle) {
  const ext_op *op = op_of_capsule(handle);
  return op ? PyUnicode_FromString(ext_host_gpu_code(op).chars) : NULL;
}

static PyObject *check_gpu_code(PyObject *Py_UNUSED(module), PyObject *args) {
  PyObject *handle;
  int architecture;
  const ext_op *op =
      PyArg_ParseTuple(args, "Oi", &handle, &architecture) ? op_of_capsule(handle) : NULL;
  if (!op) return NULL;
  if (ext_host_check_gpu_code(op, architecture) != EXT_OK) return raise_last_error();
  Py_RETURN_NONE;
}

static PyObject *torch_schema(PyObject *Py_UNUSED(module), PyObject *handle) {
  const ext_op *op = op_of_capsule(handle);
  char *text = op ? ext_host_torch_schema(op) : NULL;
  PyObject *schema = text ? PyUnicode_FromString(text) : raise_last_error();
  free(text);
  return schema;
}

static PyMethodDef functions[] = {
    {"from_dlpack", from_dlpack, METH_O,
     "from_dlpack(x, /)\n--\n\nA Tensor that shares the memory of x, which has __dlpack__ or is a "
     "capsule."},
    {"empty", (PyCFunction)(void (*)(void))tensor_empty, METH_VARARGS | METH_KEYWORDS,
     "empty(shape, dtype='float32', place='cpu', *, pinned=False)\n--\n\nA new Tensor whose values "
     "are undefined. A pinned one is in page-locked CPU memory."},
    {"synchronize", synchronize, METH_NOARGS,
     "synchronize()\n--\n\nWaits for the GPUs, and raises a bad value that a kernel met."},
    {"release_cached_memory", release_cached_memory, METH_NOARGS,
     "release_cached_memory()\n--\n\nWaits for the GPUs, and frees the memory that was kept for "
     "reuse."},
    {"set_num_threads", set_num_threads, METH_O,
     "set_num_threads(count, /)\n--\n\nSets the CPU threads that one call may use."},
    {"get_num_threads", get_num_threads, METH_NOARGS,
     "get_num_threads()\n--\n\nThe CPU threads that one call may use."},
    {"gpu_count", gpu_count, METH_NOARGS, "gpu_count()\n--\n\nThe GPUs that this build can use."},
    {"cpu_isa", cpu_isa, METH_NOARGS,
     "cpu_isa()\n--\n\nThe instruction set in use: 'baseline', 'avx2' or 'avx512'."},
    {"describe_gpu", describe_gpu, METH_O, NULL},
    {"gpu_code", gpu_code, METH_O, NULL},
    {"check_gpu_code", check_gpu_code, METH_VARARGS, NULL},
    {"torch_schema", torch_schema, METH_O, NULL},
    {"finish", finish, METH_NOARGS, NULL},
    {"place_of", place_of, METH_O, NULL},
    {"swap_stream", swap_stream, METH_VARARGS, NULL},
    {"keep_for_graph", keep_for_graph, METH_VARARGS, NULL},
    {"restore_tensor", restore_tensor, METH_VARARGS, NULL},
    {"load_library", load_library, METH_O, NULL},
    {"set_ambiguity", set_ambiguity, METH_VARARGS, NULL},
    {"describe_builtins", describe_builtins, METH_NOARGS, NULL},
    {"function_of", function_of, METH_VARARGS, NULL},
    {"set_recorder", set_recorder, METH_VARARGS, NULL},
    {"infer", infer, METH_VARARGS, NULL},
    {"watch", watch, METH_VARARGS, NULL},
    {"take_error", take_error, METH_NOARGS, NULL},
    {"view_bytes", view_bytes, METH_VARARGS, NULL},
    {0},
};

PyMODINIT_FUNC PyInit__core(void) {
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "ext_tensor._core",
                                   .m_size = -1, .m_methods = functions};
  PyObject *module = PyModule_Create(&definition);
  if (module && (capsule_load() < 0 || tensor_type_add(module) < 0 ||
                 PyModule_AddFunctions(module, bound_functions) < 0 ||
                 PyModule_AddStringConstant(module, "__version__", ext_version()) < 0 ||
                 PyModule_AddIntConstant(module, "ABI_VERSION", EXT_ABI_VERSION) < 0))
    Py_CLEAR(module);
  return module;
}
