/* What a call asks of PyTorch. There are three ways to ask, and the quickest that can answer is
 * used: torch_native.c; the table of C functions that PyTorch offers for DLPack; and Python
 * functions, from the adapter ext_tensor/_torch.py. */
#include "frameworks/frameworks.h"

/* What torch_load has looked up, and keeps for good. */
static struct {
  PyObject *adapter;
  const DLPackExchangeAPI *table;
  PyObject *dtypes[DTYPE_END]; /* PyTorch's, by ours */
  PyObject *plain_type, *parameter_type, *unread_type;
  PyObject *empty_on_cpu, *empty_on_current_gpu, *empty_beside, *current_gpu, *gpu_of;
  PyObject *has_started_cuda;
  PyObject *is_autocasting, *is_grad_enabled, *is_neg, *is_conj, *increment_versions;
  PyObject *forward_ad, *dual_level; /* a dict, and the key of the forward-mode level in it */
  bool has_tried_native;
} torch;

int torch_load(PyObject *adapter) {
  int is_new = torch.adapter ? 0 : has_attribute_named(adapter, "exchange_table");
  if (is_new <= 0) return is_new;
  PyObject *capsule = PyObject_GetAttrString(adapter, "exchange_table");
  torch.table = capsule ? PyCapsule_GetPointer(capsule, "dlpack_exchange_api") : NULL;
  Py_XDECREF(capsule);
  if (!torch.table) return -1;
  if (torch.table->header.version.major != DLPACK_MAJOR_VERSION) {
    PyErr_Format(PyExc_BufferError, "PyTorch has DLPack %u, but only %d can be read",
                 torch.table->header.version.major, DLPACK_MAJOR_VERSION);
    return -1;
  }
  for (int dtype = EXT_BOOL; !PyErr_Occurred() && dtype < DTYPE_END; dtype++) {
    torch.dtypes[dtype] =
        PyObject_CallMethod(adapter, "dtype_named", "s", ext_dtype_name((ext_dtype)dtype));
  }
  struct {
    PyObject **destination;
    const char *name;
  } members[] = {{&torch.plain_type, "Tensor"},
                 {&torch.parameter_type, "Parameter"},
                 {&torch.unread_type, "Unread"},
                 {&torch.empty_on_cpu, "empty_on_cpu"},
                 {&torch.empty_on_current_gpu, "empty_on_current_gpu"},
                 {&torch.empty_beside, "empty_beside"},
                 {&torch.current_gpu, "current_gpu"},
                 {&torch.gpu_of, "gpu_of"},
                 {&torch.has_started_cuda, "has_started_cuda"},
                 {&torch.is_autocasting, "is_autocasting"},
                 {&torch.is_grad_enabled, "is_grad_enabled"},
                 {&torch.is_neg, "is_neg"},
                 {&torch.is_conj, "is_conj"},
                 {&torch.increment_versions, "increment_versions"},
                 {&torch.forward_ad, "forward_ad_state"},
                 {&torch.dual_level, "dual_level"}};
  for (size_t i = 0; i < sizeof members / sizeof *members && !PyErr_Occurred(); i++)
    *members[i].destination = PyObject_GetAttrString(adapter, members[i].name);
  if (PyErr_Occurred()) return -1;
  torch.adapter = adapter;
  return 0;
}

bool adapter_is_torch(PyObject *adapter) { return adapter == torch.adapter; }

PyObject *torch_adapter_if_plain(PyObject *object) {
  PyObject *type = (PyObject *)Py_TYPE(object);
  return type == torch.plain_type || type == torch.parameter_type ? torch.adapter : NULL;
}

/* Reads the int that a call returned. Steals `number`, which is NULL if the call failed. */
static int read_index(PyObject *number, int *index) {
  if (number) *index = (int)PyLong_AsLong(number);
  Py_XDECREF(number);
  return PyErr_Occurred() ? -1 : 0;
}

int torch_try_native(PyObject *example) {
  if (torch.has_tried_native) return 0;
  PyObject *layout = PyObject_CallMethod(torch.adapter, "native_layout", "(O)", example);
  int status = !layout ? -1 : layout == Py_None ? 0 : native_load(layout);
  Py_XDECREF(layout);
  torch.has_tried_native = status == 0;
  return status;
}

/* ---- Tensors ---- */

ext_dtype torch_dtype_of(PyObject *object) {
  int dtype = DTYPE_END - 1;
  while (dtype > EXT_NO_DTYPE && torch.dtypes[dtype] != object) dtype--;
  return (ext_dtype)dtype;
}

/* Whether a tensor is a view of storage that has no memory, as a sharded or functional tensor's has
 * not. Its address is then its offset from NULL. Real memory is seldom at so low an address, so
 * PyTorch is seldom asked for the offset. */
static int lacks_memory(PyObject *object, const DLTensor *described) {
  const uintptr_t offset_limit = (uintptr_t)1 << 40;
  uintptr_t address = (uintptr_t)described->data;
  if (address == 0 || address >= offset_limit) return 0;
  PyObject *offset = PyObject_CallMethod(object, "storage_offset", NULL);
  if (!offset) return -1;
  size_t elements = PyLong_AsSize_t(offset);
  Py_DECREF(offset);
  return address == elements * (described->dtype.bits / 8U);
}

static int describe_by_dlpack(PyObject *object, ext_tensor *tensor) {
  DLTensor described;
  if (torch.table->dltensor_from_py_object_no_sync(object, &described) != 0) {
    /* PyTorch's message holds a C++ backtrace, so the adapter raises a plainer one. */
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

int torch_borrow(PyObject *object, ext_tensor *tensor, PyObject **resolved) {
  bool is_plain = torch_adapter_if_plain(object) != NULL;
  if (is_plain && native_is_ready && native_describe(object, tensor)) return 0;
  if (describe_by_dlpack(object, tensor) < 0) return -1;
  if (is_plain && torch_try_native(object) < 0) return -1;
  int lazy = truth_of(PyObject_CallFunctionObjArgs(torch.is_neg, object, NULL));
  if (lazy == 0 && (tensor->dtype == EXT_COMPLEX64 || tensor->dtype == EXT_COMPLEX128))
    lazy = truth_of(PyObject_CallFunctionObjArgs(torch.is_conj, object, NULL));
  if (lazy <= 0) return lazy;
  if (!resolved) {
    PyErr_SetString(PyExc_BufferError,
                    "the tensor is lazily conjugated or negated, so its memory does not hold its "
                    "values; use resolve_conj() or resolve_neg()");
    return -1;
  }
  *resolved = PyObject_CallMethod(torch.adapter, "resolve", "(O)", object);
  return *resolved ? describe_by_dlpack(*resolved, tensor) : -1;
}

PyObject *torch_allocate(PyObject *like, const ext_tensor *wanted, PyObject *shape,
                         PyObject *strides, void **data) {
  bool on_gpu = place_is_gpu(wanted->place);
  int current = 0;
  if (on_gpu && ext_gpu_count() > 1 && read_index(PyObject_CallNoArgs(torch.current_gpu), &current))
    return NULL;
  PyObject *dtype = torch.dtypes[wanted->dtype];
  /* The two quick functions make only plain tensors, on the CPU or the current GPU. */
  PyObject *result =
      torch_adapter_if_plain(like) && current == wanted->place.index
          ? PyObject_CallFunctionObjArgs(on_gpu ? torch.empty_on_current_gpu : torch.empty_on_cpu,
                                         shape, strides, dtype, NULL)
          : PyObject_CallFunctionObjArgs(torch.empty_beside, like, shape, strides, dtype, NULL);
  ext_tensor made;
  if (result && torch_borrow(result, &made, NULL) < 0) Py_CLEAR(result);
  if (result) *data = made.data;
  return result;
}

int torch_note_write(PyObject *object) {
  PyObject *tensors = PyTuple_Pack(1, object);
  PyObject *result =
      tensors ? PyObject_CallFunctionObjArgs(torch.increment_versions, tensors, NULL) : NULL;
  Py_XDECREF(tensors);
  Py_XDECREF(result);
  return result ? 0 : -1;
}

/* ---- Streams ---- */

int torch_stream(ext_place gpu, void **stream) {
  return torch.table->current_work_stream(kDLCUDA, gpu.index, stream) ? -1 : 0;
}

/* Loads the adapter if the program has imported PyTorch. We may not have seen a tensor of PyTorch's
 * yet, as a CUDA graph can hold only ops on tensors of our own. */
static int load_if_imported(void) {
  static bool was_tried;
  if (torch.adapter || was_tried || !PyDict_GetItemString(PyImport_GetModuleDict(), "torch.cuda"))
    return 0;
  was_tried = true;
  PyObject *adapter = call_helper("torch_adapter", Py_None);
  int status = !adapter ? -1 : adapter == Py_None ? 0 : torch_load(adapter);
  Py_XDECREF(adapter);
  return status;
}

int torch_follow_capture(ext_place gpu, void **stream) {
  if (*stream) return 0; /* the user has chosen a stream */
  if (load_if_imported() < 0) return -1;
  int has_started = torch.adapter ? truth_of(PyObject_CallNoArgs(torch.has_started_cuda)) : 0;
  void *theirs = NULL;
  if (has_started < 0 || (has_started && torch_stream(gpu, &theirs) < 0)) return -1;
  if (ext_host_is_captured(gpu, theirs)) *stream = theirs;
  return 0;
}

/* ---- Reasons why PyTorch must see a call ---- */

int torch_lacks_plain_memory(PyObject *object) {
  return truth_of(PyObject_CallMethod(torch.adapter, "lacks_plain_memory", "(O)", object));
}

int torch_is_autocasting(void) { return truth_of(PyObject_CallNoArgs(torch.is_autocasting)); }

bool torch_is_in_forward_mode(void) {
  PyObject *level = PyDict_GetItemWithError(torch.forward_ad, torch.dual_level);
  return !level || PyLong_AsLong(level) >= 0;
}

int torch_has_tangent(PyObject *object) {
  return truth_of(PyObject_CallMethod(torch.adapter, "has_tangent", "(O)", object));
}

int torch_needs_gradient(PyObject *object) {
  int marked = truth_of(PyObject_GetAttrString(object, "requires_grad"));
  return marked > 0 ? truth_of(PyObject_CallNoArgs(torch.is_grad_enabled)) : marked;
}

/* ---- Unread tensors ---- */

enum { UNREAD_SHAPE, UNREAD_DTYPE, UNREAD_DEVICE }; /* the items of the tuple */

bool torch_is_unread(PyObject *object) { return (PyObject *)Py_TYPE(object) == torch.unread_type; }

int torch_place_of_unread(PyObject *object, ext_place *place) {
  enum { OTHER_DEVICE = -2 }; /* as gpu_of in _torch.py says it */
  int gpu = OTHER_DEVICE;
  if (read_index(
          PyObject_CallFunctionObjArgs(torch.gpu_of, PyTuple_GetItem(object, UNREAD_DEVICE), NULL),
          &gpu))
    return -1;
  *place = gpu < 0 ? ext_cpu() : ext_gpu(gpu);
  PyObject *sizes = PyTuple_GetItem(object, UNREAD_SHAPE);
  for (Py_ssize_t d = 0; d < Py_SIZE(sizes); d++) {
    if (!PyLong_CheckExact(PyTuple_GetItem(sizes, d))) return 0;
  }
  return gpu != OTHER_DEVICE;
}

int torch_describe_unread(PyObject *object, ext_tensor *tensor) {
  PyObject *sizes = PyTuple_GetItem(object, UNREAD_SHAPE);
  ext_dtype dtype = torch_dtype_of(PyTuple_GetItem(object, UNREAD_DTYPE));
  ext_place place;
  if (torch_place_of_unread(object, &place) < 0) return -1;
  int64_t shape[EXT_MAX_NDIM];
  int ndim = (int)PyTuple_Size(sizes);
  for (int d = 0; d < ndim && d < EXT_MAX_NDIM; d++)
    shape[d] = PyLong_AsLongLong(PyTuple_GetItem(sizes, d));
  if (ext_host_wrap(tensor, place, dtype, ndim, shape, NULL, NULL) == EXT_OK) return 0;
  return raise_last_error(), -1;
}

/* ---- The profiler ---- */

PyObject *torch_begin_event(const ext_op *op, PyObject *arguments) {
  return PyObject_CallMethod(torch.adapter, "begin_event", "ssO", op->library, op->name, arguments);
}

PyObject *torch_end_event(PyObject *event, PyObject *result) {
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  Py_XDECREF(PyObject_CallMethod(event, "__exit__", "OOO", Py_None, Py_None, Py_None));
  Py_DECREF(event);
  if (type) PyErr_Restore(type, value, traceback);
  if (PyErr_Occurred()) Py_CLEAR(result);
  return result;
}
