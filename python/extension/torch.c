/* PyTorch, whose calls must cost a microsecond or two, and so is read through its DLPack table. */
#include "extension.h"

static struct {
  PyObject *adapter;
  const DLPackExchangeAPI *table;
  PyObject *dtype_keywords; /* {"dtype": torch.float32} and so on, by ext_dtype */
  PyObject *plain_type, *parameter_type, *is_neg, *is_conj, *is_grad_enabled, *forward_ad,
      *empty_on_cpu, *increment_versions, *interceptors, *is_autocasting;
  PyObject *requires_grad, *storage_offset, *new_empty_strided, *dtype, *dual_level; /* names */
} torch;

int torch_load(PyObject *adapter) {
  if (torch.adapter || !PyObject_HasAttrString(adapter, "exchange_table")) return 0;
  PyObject *capsule = PyObject_GetAttrString(adapter, "exchange_table");
  torch.table = capsule ? PyCapsule_GetPointer(capsule, "dlpack_exchange_api") : NULL;
  Py_XDECREF(capsule);
  if (!torch.table) return -1;
  if (torch.table->header.version.major != DLPACK_MAJOR_VERSION) {
    PyErr_Format(PyExc_BufferError, "PyTorch has DLPack %u, but only %d can be read",
                 torch.table->header.version.major, DLPACK_MAJOR_VERSION);
    return -1;
  }
  torch.dtype_keywords = PyTuple_New(DTYPE_END);
  for (int dtype = EXT_BOOL; !PyErr_Occurred() && dtype < DTYPE_END; dtype++) {
    PyTuple_SetItem(
        torch.dtype_keywords, dtype,
        PyObject_CallMethod(adapter, "dtype_keyword", "s", ext_dtype_name((ext_dtype)dtype)));
  }
  struct {
    PyObject **slot;
    const char *name;
  } members[] = {{&torch.plain_type, "Tensor"},
                 {&torch.parameter_type, "Parameter"},
                 {&torch.interceptors, "interceptors"},
                 {&torch.is_autocasting, "is_autocasting"},
                 {&torch.is_neg, "is_neg"},
                 {&torch.is_conj, "is_conj"},
                 {&torch.is_grad_enabled, "is_grad_enabled"},
                 {&torch.forward_ad, "forward_ad_state"},
                 {&torch.empty_on_cpu, "empty_on_cpu"},
                 {&torch.increment_versions, "increment_versions"}};
  for (size_t i = 0; i < sizeof members / sizeof *members && !PyErr_Occurred(); i++)
    *members[i].slot = PyObject_GetAttrString(adapter, members[i].name);
  if (PyErr_Occurred()) return -1;
  torch.dtype = PyUnicode_InternFromString("dtype");
  torch.requires_grad = PyUnicode_InternFromString("requires_grad");
  torch.new_empty_strided = PyUnicode_InternFromString("new_empty_strided");
  torch.storage_offset = PyUnicode_InternFromString("storage_offset");
  torch.dual_level = PyUnicode_InternFromString("_current_level");
  if (PyErr_Occurred()) return -1;
  torch.adapter = adapter;
  return 0;
}

bool adapter_is_torch(PyObject *adapter) { return adapter == torch.adapter; }

int torch_stream(ext_place gpu, void **stream) {
  return torch.table->current_work_stream(kDLCUDA, gpu.index, stream) ? -1 : 0;
}

PyObject *torch_allocate(PyObject *like, const ext_tensor *wanted, PyObject *layout, void **data) {
  PyObject *keywords = PyTuple_GetItem(torch.dtype_keywords, wanted->dtype), *result;
  if (!place_is_gpu(wanted->place) && (PyObject *)Py_TYPE(like) == torch.plain_type) {
    result = PyObject_CallFunctionObjArgs(torch.empty_on_cpu, PyTuple_GetItem(layout, 0),
                                          PyTuple_GetItem(layout, 1),
                                          PyDict_GetItem(keywords, torch.dtype), NULL);
  } else {
    PyObject *method = PyObject_GetAttr(like, torch.new_empty_strided);
    result = method ? PyObject_Call(method, layout, keywords) : NULL;
    Py_XDECREF(method);
  }
  DLTensor described;
  if (result && torch.table->dltensor_from_py_object_no_sync(result, &described)) Py_CLEAR(result);
  if (result) *data = described.data ? (char *)described.data + described.byte_offset : NULL;
  return result;
}

/* Takes a new reference to a bool or an int: 1, 0, or -1 if it is NULL. */
static int truth_of(PyObject *answer) {
  int truth = answer ? PyObject_IsTrue(answer) : -1;
  Py_XDECREF(answer);
  return truth;
}

int torch_needs_gradient(PyObject *object) {
  int marked = truth_of(PyObject_GetAttr(object, torch.requires_grad));
  int needs = marked > 0 ? truth_of(PyObject_CallNoArgs(torch.is_grad_enabled)) : marked;
  if (needs != 0) return needs;
  PyObject *level = PyDict_GetItem(torch.forward_ad, torch.dual_level);
  bool in_forward_mode = !level || PyLong_AsLong(level) >= 0;
  return in_forward_mode
             ? truth_of(PyObject_CallMethod(torch.adapter, "has_tangent", "(O)", object))
             : 0;
}

/* A view of storage that has no memory (a sharded or functional tensor's) has its offset for an
 * address. Real memory is seldom that low, so the question is seldom asked. */
static int lacks_memory(PyObject *object, const DLTensor *described) {
  uintptr_t address = (uintptr_t)described->data;
  if (address == 0 || address >= (uintptr_t)1 << 40) return 0;
  PyObject *offset = PyObject_CallMethodObjArgs(object, torch.storage_offset, NULL);
  if (!offset) return -1;
  size_t elements = PyLong_AsSize_t(offset);
  Py_DECREF(offset);
  return address == elements * (described->dtype.bits / 8U);
}

static int describe(PyObject *object, ext_tensor *tensor) {
  DLTensor described;
  if (torch.table->dltensor_from_py_object_no_sync(object, &described) != 0) {
    /* The table's own message comes with a C++ backtrace. */
    PyErr_Clear();
    Py_XDECREF(PyObject_CallMethod(torch.adapter, "refuse", "(O)", object));
    return -1;
  }
  int lacking = lacks_memory(object, &described);
  if (lacking < 0) return -1;
  if (lacking) described.data = NULL;
  if (ext_host_borrow(tensor, &described) == EXT_OK) return 0;
  raise_last_error();
  return -1;
}

int torch_is_intercepted(void) {
  int found = 0;
  for (Py_ssize_t i = 0; found == 0 && i < Py_SIZE(torch.interceptors); i++)
    found = truth_of(PyObject_CallNoArgs(PyTuple_GetItem(torch.interceptors, i)));
  return found;
}

int torch_is_autocasting(void) { return truth_of(PyObject_CallNoArgs(torch.is_autocasting)); }

bool torch_is_subclass(PyObject *object) {
  PyObject *type = (PyObject *)Py_TYPE(object);
  return type != torch.plain_type && type != torch.parameter_type;
}

int torch_borrow(PyObject *object, ext_tensor *tensor, PyObject **resolved) {
  if (describe(object, tensor) < 0) return -1;
  int lazy = truth_of(PyObject_CallFunctionObjArgs(torch.is_neg, object, NULL));
  if (lazy == 0 && tensor->dtype >= EXT_COMPLEX64)
    lazy = truth_of(PyObject_CallFunctionObjArgs(torch.is_conj, object, NULL));
  if (lazy <= 0) return lazy;
  if (!resolved) {
    PyErr_SetString(PyExc_BufferError,
                    "the tensor is lazily conjugated or negated, so its memory does not hold its "
                    "values; use resolve_conj() or resolve_neg()");
    return -1;
  }
  *resolved = PyObject_CallMethod(torch.adapter, "resolve", "(O)", object);
  return *resolved ? describe(*resolved, tensor) : -1;
}

int torch_note_write(PyObject *object) {
  PyObject *result = PyObject_CallFunction(torch.increment_versions, "((O))", object);
  Py_XDECREF(result);
  return result ? 0 : -1;
}
