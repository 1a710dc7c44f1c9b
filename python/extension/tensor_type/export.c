/* Tensor.__dlpack__ and Tensor.__dlpack_device__: the producer's side of DLPack. */
#include "tensor_type/tensor_type.h"

/* A capsule whose data is ready on the consumer's `stream`, which is as __dlpack__ takes it. The
 * runtime makes an export ready on the current stream, so the consumer's is made current
 * meanwhile. */
static PyObject *export_on_stream(const ext_tensor *tensor, PyObject *stream, bool versioned,
                                  bool is_copy) {
  if (!place_is_gpu(tensor->place) && stream == Py_None)
    return capsule_of_tensor(tensor, versioned, is_copy);
  long long number = stream == Py_None ? DLPACK_LEGACY_DEFAULT_STREAM : PyLong_AsLongLong(stream);
  if (PyErr_Occurred()) return NULL;
  if (number != DLPACK_DONT_WAIT && (number < 1 || !place_is_gpu(tensor->place))) {
    return PyErr_Format(PyExc_ValueError,
                        "__dlpack__: stream is %lld, but must be None or -1, or on a GPU 1, 2 or a "
                        "stream's address",
                        number);
  }
  if (!place_is_gpu(tensor->place)) return capsule_of_tensor(tensor, versioned, is_copy);

  void *ours, *theirs = stream == Py_None ? NULL : PyLong_AsVoidPtr(stream);
  if (number == DLPACK_DONT_WAIT) theirs = tensor->storage->stream; /* so nothing waits */
  if (ext_host_stream(tensor->place, &ours) != EXT_OK ||
      ext_set_stream(tensor->place, theirs) != EXT_OK)
    return raise_last_error();
  PyObject *capsule = capsule_of_tensor(tensor, versioned, is_copy);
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

  /* PyTorch aborts on negative strides, so they are shared only if `copy` is False. */
  int copying = copy == Py_None ? moving || has_negative_stride(tensor) : PyObject_IsTrue(copy);
  if (copying < 0) return NULL;
  if (moving && !copying)
    return PyErr_Format(PyExc_BufferError,
                        "__dlpack__: dl_device is %R, which needs a copy, but copy is False",
                        device);
  if (!copying) return export_on_stream(tensor, stream, major >= 1, false);

  /* A write to a copy that nobody asked for would be lost, so that copy is read-only. */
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
