/* DLPack's Python protocol, as a consumer and as a producer. */
#include "extension.h"

static const char versioned_name[] = "dltensor_versioned", legacy_name[] = "dltensor";

enum { LEGACY_DEFAULT_STREAM = 1, DONT_WAIT = -1 };

/* What each import says, made once. */
static struct {
  PyObject *dlpack, *dlpack_device, *no_arguments, *cpu_keywords;
} words;

static PyObject *keywords_for(long long stream) {
  return Py_BuildValue("{s(ii)sL}", "max_version", DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION,
                       "stream", stream ? stream : LEGACY_DEFAULT_STREAM);
}

int capsule_load(void) {
  words.dlpack = PyUnicode_InternFromString("__dlpack__");
  words.dlpack_device = PyUnicode_InternFromString("__dlpack_device__");
  words.no_arguments = PyTuple_New(0);
  words.cpu_keywords =
      Py_BuildValue("{s(ii)}", "max_version", DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION);
  return PyErr_Occurred() ? -1 : 0;
}

static PyObject *call_dlpack(PyObject *producer, PyObject *keywords) {
  PyObject *method = keywords ? PyObject_GetAttr(producer, words.dlpack) : NULL, *capsule = NULL;
  if (method) {
    capsule = PyObject_Call(method, words.no_arguments, keywords);
    if (!capsule && PyErr_ExceptionMatches(PyExc_TypeError)) { /* how a legacy producer answers */
      PyErr_Clear();
      if (PyDict_DelItemString(keywords, "max_version") == 0)
        capsule = PyObject_Call(method, words.no_arguments, keywords);
    }
  }
  Py_XDECREF(method);
  Py_XDECREF(keywords);
  return capsule;
}

/* Managed memory names GPU 0 whichever it belongs to, so only its address can tell. */
static int place_of_managed(PyObject *producer, ext_place *place) {
  ext_tensor described;
  PyObject *capsule = call_dlpack(producer, keywords_for(DONT_WAIT));
  int status = capsule ? capsule_borrow(capsule, &described) : -1;
  if (status == 0) *place = described.place;
  Py_XDECREF(capsule);
  return status;
}

int producer_place(PyObject *producer, ext_place *place) {
  int is_producer = has_attribute(producer, words.dlpack);
  if (is_producer < 0) return -1;
  if (!is_producer) {
    PyErr_Format(PyExc_TypeError, "expected a tensor, but got %R, which has no __dlpack__",
                 Py_TYPE(producer));
    return -1;
  }
  int type = kDLCPU, index = 0;
  PyObject *device = PyObject_CallMethodObjArgs(producer, words.dlpack_device, NULL), *given_index;
  bool parsed = device && PyArg_Parse(device, "(iO)", &type, &given_index);
  bool on_gpu = type == kDLCUDA || type == kDLCUDAManaged; /* Paddle's CPU has None for an index */
  if (parsed && on_gpu) parsed = PyArg_Parse(device, "(ii)", &type, &index);
  Py_XDECREF(device);
  *place = on_gpu ? ext_gpu(index) : ext_cpu();
  if (!parsed) return -1;
  return type == kDLCUDAManaged && ext_gpu_count() > 1 ? place_of_managed(producer, place) : 0;
}

PyObject *capsule_request(PyObject *producer, ext_place place, PyObject *adapter) {
  if (!place_is_gpu(place)) return call_dlpack(producer, PyDict_Copy(words.cpu_keywords));
  void *ours, *theirs;
  if (ext_host_stream(place, &ours) != EXT_OK) return raise_last_error();
  theirs = ours;
  if (adapter != Py_None && adapter_stream(adapter, place, &theirs) < 0) return NULL;
  /* The producer would order the two with an event, which across a graph's edge spoils the capture.
   * Asked for its own stream, it does nothing. */
  bool across_edge =
      ours != theirs && ext_host_is_captured(place, ours) != ext_host_is_captured(place, theirs);
  return call_dlpack(producer, keywords_for((long long)(uintptr_t)(across_edge ? theirs : ours)));
}

/* CuPy divides its strides by the element's size as unsigned numbers, so a step back arrives as
 * nearly 2^64 bytes forward. No memory is that large. */
static void mend_negative_strides(DLTensor *tensor) {
  const uint64_t longest_step = UINT64_C(1) << 48;
  unsigned size = tensor->dtype.bits / 8;
  if (tensor->device.device_type == kDLCPU || size < 2 || tensor->ndim > EXT_MAX_NDIM) return;
  for (int d = 0; tensor->strides && d < tensor->ndim; d++) {
    uint64_t back = UINT64_MAX / size - (uint64_t)tensor->strides[d];
    if (back < longest_step) tensor->strides[d] = -1 - (int64_t)back;
  }
}

static void *open_capsule(PyObject *capsule, bool *versioned) {
  *versioned = PyCapsule_IsValid(capsule, versioned_name);
  if (*versioned) {
    DLManagedTensorVersioned *managed = PyCapsule_GetPointer(capsule, versioned_name);
    if (managed->version.major == DLPACK_MAJOR_VERSION) mend_negative_strides(&managed->dl_tensor);
    return managed;
  }
  if (PyCapsule_IsValid(capsule, legacy_name)) {
    DLManagedTensor *managed = PyCapsule_GetPointer(capsule, legacy_name);
    mend_negative_strides(&managed->dl_tensor);
    return managed;
  }
  return PyErr_Format(PyExc_BufferError, "%R is not a DLPack capsule, or was used already",
                      capsule);
}

/* Nobody would see a write to a copy that the producer made unasked. */
static bool is_a_copy(const DLManagedTensorVersioned *managed, bool versioned) {
  return versioned && managed->flags & DLPACK_FLAG_BITMASK_IS_COPIED;
}

int capsule_borrow(PyObject *capsule, ext_tensor *tensor) {
  bool versioned;
  void *managed = open_capsule(capsule, &versioned);
  if (!managed) return -1;
  ext_status status = versioned ? ext_host_borrow_versioned(tensor, managed)
                                : ext_host_borrow(tensor, &((DLManagedTensor *)managed)->dl_tensor);
  if (status != EXT_OK) return raise_last_error(), -1;
  if (is_a_copy(managed, versioned)) tensor->read_only = true;
  return 0;
}

/* `was_requested` says that we asked for it, and so for no copy. */
static PyObject *consume(PyObject *capsule, bool was_requested) {
  bool versioned;
  void *managed = open_capsule(capsule, &versioned);
  if (!managed ||
      PyCapsule_SetName(capsule, versioned ? "used_dltensor_versioned" : "used_dltensor") < 0)
    return NULL;
  ext_tensor *tensor =
      versioned ? ext_tensor_from_dlpack(managed) : ext_tensor_from_legacy_dlpack(managed);
  if (tensor && was_requested && is_a_copy(managed, versioned)) tensor->read_only = true;
  return tensor_wrap(tensor);
}

/* A tensor that needs no gradient now may still be marked so, and then PyTorch won't export it. */
static PyObject *exportable(PyObject *producer, PyObject *adapter) {
  bool is_torch = adapter_is_torch(adapter);
  int needs_gradient =
      is_torch ? torch_needs_gradient(producer) : adapter_needs_gradient(adapter, producer);
  if (is_torch && needs_gradient == 0 && torch_is_in_forward_mode())
    needs_gradient = torch_has_tangent(producer);
  if (needs_gradient > 0) {
    PyErr_SetString(PyExc_RuntimeError,
                    "the tensor requires grad, which an ext_tensor.Tensor can't carry; pass "
                    "tensor.detach(), or give the tensor itself to the op");
  }
  if (needs_gradient != 0) return NULL;
  if (!is_torch) return adapter_exportable(adapter, producer);
  ext_tensor checked;
  if (torch_borrow(producer, &checked, NULL) < 0) return NULL;
  return PyObject_CallMethod(producer, "detach", NULL);
}

PyObject *tensor_import(PyObject *producer) {
  if (PyCapsule_CheckExact(producer)) return consume(producer, false);
  if (tensor_unwrap(producer))
    return tensor_wrap_view(ext_tensor_share(tensor_unwrap(producer)), producer);
  ext_place place;
  PyObject *adapter = adapter_of(producer),
           *source = adapter ? exportable(producer, adapter) : NULL;
  PyObject *capsule = source && producer_place(source, &place) == 0
                          ? capsule_request(source, place, adapter)
                          : NULL;
  PyObject *tensor = capsule ? consume(capsule, true) : NULL;
  if (tensor && source != producer) tensor_set_source(tensor, source);
  Py_XDECREF(capsule);
  Py_XDECREF(source);
  return tensor;
}

static void delete_if_unused(PyObject *capsule) {
  PyObject *type, *error, *traceback;
  PyErr_Fetch(&type, &error, &traceback);
  if (PyCapsule_IsValid(capsule, versioned_name)) {
    DLManagedTensorVersioned *managed = PyCapsule_GetPointer(capsule, versioned_name);
    managed->deleter(managed);
  } else if (PyCapsule_IsValid(capsule, legacy_name)) {
    DLManagedTensor *managed = PyCapsule_GetPointer(capsule, legacy_name);
    managed->deleter(managed);
  }
  PyErr_Restore(type, error, traceback);
}

static PyObject *make_capsule(const ext_tensor *tensor, bool versioned, bool copied) {
  PyObject *capsule;
  if (versioned) {
    DLManagedTensorVersioned *managed = ext_tensor_to_dlpack(tensor);
    if (!managed) return raise_last_error();
    if (copied) managed->flags |= DLPACK_FLAG_BITMASK_IS_COPIED;
    capsule = PyCapsule_New(managed, versioned_name, delete_if_unused);
    if (!capsule) managed->deleter(managed);
  } else {
    DLManagedTensor *managed = ext_tensor_to_legacy_dlpack(tensor);
    if (!managed) return raise_last_error();
    capsule = PyCapsule_New(managed, legacy_name, delete_if_unused);
    if (!capsule) managed->deleter(managed);
  }
  return capsule;
}

/* An export is ready on the current stream, so the consumer's is made current for it. */
static PyObject *export_on_stream(const ext_tensor *tensor, PyObject *stream, bool versioned,
                                  bool copied) {
  if (!place_is_gpu(tensor->place) && stream == Py_None)
    return make_capsule(tensor, versioned, copied);
  long long number = stream == Py_None ? LEGACY_DEFAULT_STREAM : PyLong_AsLongLong(stream);
  if (PyErr_Occurred()) return NULL;
  if (number != DONT_WAIT && (number < 1 || !place_is_gpu(tensor->place))) {
    return PyErr_Format(PyExc_ValueError,
                        "__dlpack__: stream is %lld, but must be None or -1, or on a GPU 1, 2 or a "
                        "stream's address",
                        number);
  }
  if (!place_is_gpu(tensor->place)) return make_capsule(tensor, versioned, copied);

  void *ours, *theirs = stream == Py_None ? NULL : PyLong_AsVoidPtr(stream);
  if (number == DONT_WAIT) theirs = tensor->storage->stream;
  if (ext_host_stream(tensor->place, &ours) != EXT_OK ||
      ext_set_stream(tensor->place, theirs) != EXT_OK)
    return raise_last_error();
  PyObject *capsule = make_capsule(tensor, versioned, copied);
  if (ext_set_stream(tensor->place, ours) != EXT_OK) Py_CLEAR(capsule);
  return capsule ? capsule : raise_last_error();
}

static bool has_negative_stride(const ext_tensor *tensor) {
  for (int d = 0; d < tensor->ndim; d++) {
    if (tensor->strides[d] < 0) return true;
  }
  return false;
}

PyObject *tensor_dlpack(PyObject *self, PyObject *args, PyObject *kwargs) {
  static char *names[] = {"stream", "max_version", "dl_device", "copy", NULL};
  PyObject *stream = Py_None, *version = Py_None, *device = Py_None, *copy = Py_None;
  if (!PyArg_ParseTupleAndKeywords(args, kwargs, "|$OOOO:__dlpack__", names, &stream, &version,
                                   &device, &copy))
    return NULL;
  const ext_tensor *tensor = tensor_unwrap(self);
  int major = 0, minor, type = place_is_gpu(tensor->place) ? kDLCUDA : kDLCPU,
      index = tensor->place.index;
  if (version != Py_None && !PyArg_Parse(version, "(ii)", &major, &minor)) return NULL;
  if (device != Py_None && !PyArg_Parse(device, "(ii)", &type, &index)) return NULL;
  if (type != kDLCPU && type != kDLCUDA)
    return PyErr_Format(PyExc_BufferError,
                        "__dlpack__: dl_device is %R, which is neither the CPU nor CUDA", device);
  ext_place place = type == kDLCPU ? ext_cpu() : ext_gpu(index);
  bool moving = !ext_place_equal(place, tensor->place);

  /* Negative strides abort PyTorch, so only a consumer that insists on sharing gets them. */
  int copying = copy == Py_None ? moving || has_negative_stride(tensor) : PyObject_IsTrue(copy);
  if (copying < 0) return NULL;
  if (moving && !copying)
    return PyErr_Format(PyExc_BufferError,
                        "__dlpack__: dl_device is %R, which needs a copy, but copy is False",
                        device);
  if (!copying) return export_on_stream(tensor, stream, major >= 1, false);

  /* A write to a copy that nobody asked for would be lost, so the consumer is told not to. */
  bool is_unasked = copy == Py_None && !moving;
  if (is_unasked && major < 1) {
    return PyErr_Format(PyExc_BufferError,
                        "__dlpack__: negative strides are exported as a read-only copy, which "
                        "legacy DLPack can't say; export tensor.contiguous()");
  }
  ext_tensor *duplicate = tensor_copy_on_stream(tensor, place);
  if (duplicate) duplicate->read_only = is_unasked;
  PyObject *capsule =
      duplicate ? export_on_stream(duplicate, moving && !place_is_gpu(place) ? Py_None : stream,
                                   major >= 1, true)
                : raise_last_error();
  ext_tensor_release(duplicate);
  return capsule;
}

PyObject *tensor_dlpack_device(PyObject *self, PyObject *Py_UNUSED(unused)) {
  ext_place place = tensor_unwrap(self)->place;
  return Py_BuildValue("(ii)", place_is_gpu(place) ? kDLCUDA : kDLCPU, place.index);
}
