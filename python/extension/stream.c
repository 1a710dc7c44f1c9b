/* Which stream a call from Python runs on. */
#include "extension.h"

/* The objects behind the streams that ext_tensor.stream has made current, which it keeps alive. */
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

int call_enter_gpu(py_call *call, PyObject *adapter, ext_place place) {
  if (!place_is_gpu(place)) return 0;
  if (ext_host_stream(place, &call->previous_stream) != EXT_OK) return raise_last_error(), -1;
  void *stream = call->previous_stream;
  if (adapter_stream(adapter, place, &stream) < 0) return -1;
  if (ext_set_stream(place, stream) != EXT_OK) return raise_last_error(), -1;
  call->place = place;
  return 0;
}

ext_status call_leave_gpu(py_call *call) {
  ext_place place = call->place;
  if (!place_is_gpu(place)) return EXT_OK;
  call->place = ext_cpu();
  return ext_set_stream(place, call->previous_stream);
}

PyObject *keep_for_graph(PyObject *Py_UNUSED(module), PyObject *args) {
  PyObject *object, *adapter;
  ext_place place;
  if (!PyArg_ParseTuple(args, "OO", &object, &adapter) || producer_place(object, &place) < 0)
    return NULL;
  py_call call = {0};
  PyObject *tensor = call_enter_gpu(&call, adapter, place) == 0 ? tensor_import(object) : NULL;
  bool is_kept = tensor && ext_host_keep_for_graph(tensor_unwrap(tensor)) == EXT_OK;
  if (!is_kept) raise_last_error();
  Py_XDECREF(tensor);
  return call_leave_gpu(&call) == EXT_OK && is_kept ? Py_NewRef(Py_None) : raise_last_error();
}
