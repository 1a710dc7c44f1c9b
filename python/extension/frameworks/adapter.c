/* Finds an object's adapter, and calls the adapter's functions. ext_tensor/_adapters.py lists
 * those. For PyTorch, it goes through torch.c. */
#include "frameworks/frameworks.h"

static PyObject *adapters_by_type; /* a dict of what adapter_for has returned */
static PyObject *jax_adapter;      /* NULL until one of JAX's objects is seen */

PyObject *adapter_of(PyObject *object) {
  PyObject *type = (PyObject *)Py_TYPE(object), *adapter = torch_adapter_if_plain(object);
  if (adapter) return adapter;
  if (!adapters_by_type) adapters_by_type = PyDict_New();
  if (!adapters_by_type) return NULL;
  adapter = PyDict_GetItemWithError(adapters_by_type, type);
  if (adapter || PyErr_Occurred()) return adapter;

  adapter = call_helper("adapter_for", type);
  if (!adapter) return NULL;
  int is_jax = torch_load(adapter) == 0 ? has_attribute_named(adapter, "TAKES_EVERY_CALL") : -1;
  bool ready = is_jax >= 0 && PyDict_SetItem(adapters_by_type, type, adapter) == 0;
  if (ready && is_jax) jax_adapter = adapter;
  Py_DECREF(adapter);
  return ready ? adapter : NULL;
}

/* An adapter's function, borrowed; or NULL, with no exception, if it has none of that name. `*key`
 * caches the name as a Python string. */
static PyObject *optional_function(PyObject *adapter, const char *name, PyObject **key) {
  if (adapter == Py_None) return NULL;
  if (!*key) *key = PyUnicode_InternFromString(name);
  return *key ? PyDict_GetItem(PyModule_GetDict(adapter), *key) : NULL;
}

int adapter_needs_gradient(PyObject *adapter, PyObject *object) {
  static PyObject *key;
  PyObject *function = optional_function(adapter, "stays_in_graph", &key);
  if (!function) return PyErr_Occurred() ? -1 : 0;
  return truth_of(PyObject_CallFunctionObjArgs(function, object, NULL));
}

int adapter_takes_call(PyObject *adapter, PyObject *object) {
  return adapter == jax_adapter ? 1 : adapter_needs_gradient(adapter, object);
}

int adapter_stream(PyObject *adapter, ext_place gpu, void **stream) {
  if (adapter_is_torch(adapter)) return torch_stream(gpu, stream);
  if (adapter == Py_None) return torch_follow_capture(gpu, stream);
  PyObject *address = PyObject_CallMethod(adapter, "current_stream", "i", gpu.index);
  if (address) *stream = PyLong_AsVoidPtr(address);
  Py_XDECREF(address);
  return PyErr_Occurred() ? -1 : 0;
}

PyObject *adapter_exportable(PyObject *adapter, PyObject *object) {
  static PyObject *key;
  PyObject *function = optional_function(adapter, "exportable", &key);
  if (!function) return PyErr_Occurred() ? NULL : Py_NewRef(object);
  return PyObject_CallFunctionObjArgs(function, object, NULL);
}

PyObject *adapter_request_capsule(PyObject *adapter, PyObject *producer, ext_place place) {
  if (!place_is_gpu(place)) return capsule_request_on_cpu(producer);
  void *ours, *theirs;
  if (ext_host_stream(place, &ours) != EXT_OK) return raise_last_error();
  theirs = ours;
  if (adapter != Py_None && adapter_stream(adapter, place, &theirs) < 0) return NULL;
  /* The producer makes our stream wait for its own, with an event. If only one of the two is being
   * captured in a CUDA graph, that spoils the capture. So we then name its own stream, for which it
   * does nothing. */
  bool only_one_is_captured =
      ours != theirs && ext_host_is_captured(place, ours) != ext_host_is_captured(place, theirs);
  return capsule_request_on_gpu(producer, only_one_is_captured ? theirs : ours);
}

/* The address of a new array. An adapter gives None for it where reading a capsule is quicker. */
static int read_address(PyObject *array, PyObject *address, void **data) {
  if (address != Py_None) return *data = PyLong_AsVoidPtr(address), PyErr_Occurred() ? -1 : 0;
  ext_tensor described;
  PyObject *capsule = capsule_request_on_cpu(array);
  int status = capsule ? capsule_borrow(capsule, &described) : -1;
  if (status == 0) *data = described.data;
  Py_XDECREF(capsule);
  return status;
}

/* Takes the (array, address) that an adapter has allocated, and returns the array. Steals `pair`,
 * which may be NULL. */
static PyObject *array_of_pair(PyObject *pair, void **data) {
  PyObject *result = NULL, *address;
  bool made = pair && PyArg_ParseTuple(pair, "OO", &result, &address) &&
              read_address(result, address, data) == 0;
  result = made ? Py_NewRef(result) : NULL;
  Py_XDECREF(pair);
  return result;
}

PyObject *adapter_allocate(PyObject *adapter, PyObject *like, const ext_tensor *layout,
                           void **data) {
  PyObject *shape = tuple_of_dims(layout->ndim, layout->shape),
           *strides = tuple_of_dims(layout->ndim, layout->strides);
  PyObject *result = NULL;
  if (shape && strides)
    result = adapter_is_torch(adapter)
                 ? torch_allocate(like, layout, shape, strides, data)
                 : array_of_pair(PyObject_CallMethod(adapter, "empty", "O(OO)s", like, shape,
                                                     strides, ext_dtype_name(layout->dtype)),
                                 data);
  Py_XDECREF(shape);
  Py_XDECREF(strides);
  return result;
}

PyObject *adapter_scratch(PyObject *adapter, PyObject *like, const ext_tensor *layout,
                          void **data) {
  if (adapter_is_torch(adapter)) return adapter_allocate(adapter, like, layout, data);
  return array_of_pair(PyObject_CallMethod(adapter, "scratch", "OL", like, (long long)layout->size),
                       data);
}

int adapter_note_write(PyObject *adapter, PyObject *object) {
  static PyObject *key;
  if (adapter_is_torch(adapter)) return torch_note_write(object);
  PyObject *function = optional_function(adapter, "note_write", &key);
  if (function) Py_XDECREF(PyObject_CallFunctionObjArgs(function, object, NULL));
  return PyErr_Occurred() ? -1 : 0;
}
