/* Asks producers for DLPack capsules, reads capsules, and makes them. */
#include "support/support.h"

static const char versioned_name[] = "dltensor_versioned", legacy_name[] = "dltensor";

/* Names and arguments that every request needs, made once to save time. */
static struct {
  PyObject *dlpack, *dlpack_device, *no_arguments, *cpu_keywords;
} constants;

/* The keywords of __dlpack__ for a stream. DLPack does not allow 0, CUDA's usual name for the
 * legacy default stream. */
static PyObject *gpu_keywords(long long stream) {
  return Py_BuildValue("{s(ii)sL}", "max_version", DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION,
                       "stream", stream ? stream : DLPACK_LEGACY_DEFAULT_STREAM);
}

int capsule_init(void) {
  constants.dlpack = PyUnicode_InternFromString("__dlpack__");
  constants.dlpack_device = PyUnicode_InternFromString("__dlpack_device__");
  constants.no_arguments = PyTuple_New(0);
  constants.cpu_keywords =
      Py_BuildValue("{s(ii)}", "max_version", DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION);
  return PyErr_Occurred() ? -1 : 0;
}

/* Calls producer.__dlpack__(**keywords). Steals `keywords`, which may be NULL. */
static PyObject *call_dlpack(PyObject *producer, PyObject *keywords) {
  PyObject *method = keywords ? PyObject_GetAttr(producer, constants.dlpack) : NULL,
           *capsule = NULL;
  if (method) {
    capsule = PyObject_Call(method, constants.no_arguments, keywords);
    if (!capsule && PyErr_ExceptionMatches(PyExc_TypeError)) { /* it may be a legacy producer */
      PyErr_Clear();
      if (PyDict_DelItemString(keywords, "max_version") == 0)
        capsule = PyObject_Call(method, constants.no_arguments, keywords);
    }
  }
  Py_XDECREF(method);
  Py_XDECREF(keywords);
  return capsule;
}

/* For CUDA's managed memory, __dlpack_device__ names GPU 0 whichever GPU it belongs to. Only its
 * address can tell, so this reads a capsule. */
static int place_of_managed(PyObject *producer, ext_place *place) {
  ext_tensor described;
  PyObject *capsule = call_dlpack(producer, gpu_keywords(DLPACK_DONT_WAIT));
  int status = capsule ? capsule_borrow(capsule, &described) : -1;
  if (status == 0) *place = described.place;
  Py_XDECREF(capsule);
  return status;
}

int producer_place(PyObject *producer, ext_place *place) {
  int is_producer = has_attribute(producer, constants.dlpack);
  if (is_producer < 0) return -1;
  if (!is_producer) {
    PyErr_Format(PyExc_TypeError, "expected a tensor, but got %R, which has no __dlpack__",
                 Py_TYPE(producer));
    return -1;
  }
  int type = kDLCPU, index = 0;
  PyObject *device = PyObject_CallMethodObjArgs(producer, constants.dlpack_device, NULL),
           *given_index;
  bool parsed = device && PyArg_Parse(device, "(iO)", &type, &given_index);
  bool on_gpu = type == kDLCUDA || type == kDLCUDAManaged; /* Paddle's CPU has None for an index */
  if (parsed && on_gpu) parsed = PyArg_Parse(device, "(ii)", &type, &index);
  Py_XDECREF(device);
  *place = on_gpu ? ext_gpu(index) : ext_cpu();
  if (!parsed) return -1;
  return type == kDLCUDAManaged && ext_gpu_count() > 1 ? place_of_managed(producer, place) : 0;
}

PyObject *capsule_request_on_cpu(PyObject *producer) {
  return call_dlpack(producer, PyDict_Copy(constants.cpu_keywords));
}

PyObject *capsule_request_on_gpu(PyObject *producer, void *stream) {
  return call_dlpack(producer, gpu_keywords((long long)(uintptr_t)stream));
}

/* CuPy divides its byte strides by the element's size as unsigned numbers, so a negative stride
 * arrives as one of nearly 2^64 bytes. No memory is that large, so it can be recognised and
 * repaired. */
static void repair_negative_strides(DLTensor *tensor) {
  const uint64_t longest_step = UINT64_C(1) << 48;
  unsigned size = tensor->dtype.bits / 8;
  if (tensor->device.device_type == kDLCPU || size < 2 || tensor->ndim > EXT_MAX_NDIM) return;
  for (int d = 0; tensor->strides && d < tensor->ndim; d++) {
    uint64_t back = UINT64_MAX / size - (uint64_t)tensor->strides[d];
    if (back < longest_step) tensor->strides[d] = -1 - (int64_t)back;
  }
}

/* The DLManagedTensorVersioned in a capsule or, if `*versioned` comes back false, the
 * DLManagedTensor. */
static void *open_capsule(PyObject *capsule, bool *versioned) {
  *versioned = PyCapsule_IsValid(capsule, versioned_name);
  if (*versioned) {
    DLManagedTensorVersioned *managed = PyCapsule_GetPointer(capsule, versioned_name);
    if (managed->version.major == DLPACK_MAJOR_VERSION)
      repair_negative_strides(&managed->dl_tensor);
    return managed;
  }
  if (PyCapsule_IsValid(capsule, legacy_name)) {
    DLManagedTensor *managed = PyCapsule_GetPointer(capsule, legacy_name);
    repair_negative_strides(&managed->dl_tensor);
    return managed;
  }
  return PyErr_Format(PyExc_BufferError, "%R is not a DLPack capsule, or was used already",
                      capsule);
}

/* Whether the producer exported a copy. Unless the user asked for one, we make it read-only, as a
 * write would not reach the user's array. */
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

ext_tensor *capsule_consume(PyObject *capsule, bool was_requested) {
  bool versioned;
  void *managed = open_capsule(capsule, &versioned);
  /* DLPack has a consumer rename the capsule, so that its destructor leaves the memory alone. */
  if (!managed ||
      PyCapsule_SetName(capsule, versioned ? "used_dltensor_versioned" : "used_dltensor") < 0)
    return NULL;
  ext_tensor *tensor =
      versioned ? ext_tensor_from_dlpack(managed) : ext_tensor_from_legacy_dlpack(managed);
  if (!tensor) return raise_last_error(), NULL;
  if (was_requested && is_a_copy(managed, versioned)) tensor->read_only = true;
  return tensor;
}

/* A capsule's destructor. One that was consumed has another name by now. */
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

PyObject *capsule_of_tensor(const ext_tensor *tensor, bool versioned, bool is_copy) {
  PyObject *capsule;
  if (versioned) {
    DLManagedTensorVersioned *managed = ext_tensor_to_dlpack(tensor);
    if (!managed) return raise_last_error();
    if (is_copy) managed->flags |= DLPACK_FLAG_BITMASK_IS_COPIED;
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
