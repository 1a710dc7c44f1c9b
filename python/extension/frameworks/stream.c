/* Chooses the CUDA stream for work that is started from Python. For a framework's arrays it is that
 * framework's current stream. For our own tensors it is the one that ext_tensor.stream has set. */
#include "frameworks/frameworks.h"

/* For each GPU, the stream object that ext_tensor.stream was given. The reference keeps the stream
 * from being destroyed while it is current. */
static _Thread_local PyObject *owners[MAX_GPUS];

PyObject *stream_owner(ext_place place) { return place_is_gpu(place) ? owners[place.index] : NULL; }

PyObject *swap_stream(PyObject *Py_UNUSED(module), PyObject *args) {
  ext_place place;
  PyObject *address, *owner;
  if (!PyArg_ParseTuple(args, "O&OO", parse_place, &place, &address, &owner)) return NULL;
  void *previous, *stream = PyLong_AsVoidPtr(address);
  if (PyErr_Occurred() || ext_host_stream(place, &previous) != EXT_OK) return raise_last_error();
  PyObject *kept = stream_owner(place);
  PyObject *result = Py_BuildValue("NO", PyLong_FromVoidPtr(previous), kept ? kept : Py_None);
  if (result && ext_set_stream(place, stream) != EXT_OK) Py_CLEAR(result);
  if (!result) return raise_last_error();
  owners[place.index] = owner == Py_None ? NULL : Py_NewRef(owner);
  Py_XDECREF(kept);
  return result;
}

int stream_enter(stream_scope *scope, PyObject *adapter, ext_place place) {
  if (!place_is_gpu(place)) return 0;
  if (ext_host_stream(place, &scope->previous_stream) != EXT_OK) return raise_last_error(), -1;
  void *stream = scope->previous_stream;
  if (adapter_stream(adapter, place, &stream) < 0) return -1;
  if (ext_set_stream(place, stream) != EXT_OK) return raise_last_error(), -1;
  scope->place = place;
  return 0;
}

ext_status stream_leave(stream_scope *scope) {
  ext_place place = scope->place;
  if (!place_is_gpu(place)) return EXT_OK;
  scope->place = ext_cpu();
  return ext_set_stream(place, scope->previous_stream);
}

int tensor_work_begin(tensor_work *work, ext_place from, ext_place to) {
  *work = (tensor_work){0};
  if (stream_enter(&work->scope, Py_None, place_is_gpu(from) ? from : to) < 0) return -1;
  work->paused = PyEval_SaveThread();
  return 0;
}

void tensor_work_end(tensor_work *work) {
  PyEval_RestoreThread(work->paused);
  stream_leave(&work->scope); /* it restores a stream that was current, so it can't fail */
}

ext_tensor *tensor_copy_on_stream(const ext_tensor *tensor, ext_place place) {
  tensor_work work;
  if (tensor_work_begin(&work, tensor->place, place) < 0) return NULL;
  ext_tensor *copy = ext_tensor_copy_to(tensor, place);
  tensor_work_end(&work);
  return copy;
}
