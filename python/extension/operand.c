/* Turns a Python object into a tensor for the length of one call. */
#include "extension.h"

int call_keep(py_call *call, PyObject *object) {
  if (!object) return -1;
  if (!call->kept) call->kept = PyList_New(0);
  int result = call->kept ? PyList_Append(call->kept, object) : -1;
  Py_DECREF(object);
  return result;
}

void call_release_kept(py_call *call) {
  PyObject *type, *error, *traceback; /* a producer's deleter may run Python code */
  PyErr_Fetch(&type, &error, &traceback);
  Py_CLEAR(call->kept);
  PyErr_Restore(type, error, traceback);
}

/* Not a bytearray: CPython frees one half made if there is no memory for its contents. */
void *call_memory(py_call *call, size_t bytes) {
  PyObject *memory = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)bytes);
  return call_keep(call, memory) < 0 ? NULL : PyBytes_AsString(memory);
}

/* Results take the kind of the first tensor that is on the call's place. A `shape` input need not
 * be, nor need a CPU scalar that goes with a GPU. */
static bool takes_the_lead(const py_call *call, ext_place place, operand_use use) {
  if (!call->like) return true;
  if (use == USE_SHAPE) return false;
  return call->like_is_shape ? !place_same(place, call->place)
                             : place_is_gpu(place) && !place_is_gpu(call->place);
}

static int note_tensor(py_call *call, PyObject *object, PyObject *adapter, ext_place place,
                       operand_use use) {
  bool leads = takes_the_lead(call, place, use);
  if (leads || use != USE_SHAPE) call->like_is_shape = use == USE_SHAPE;
  if (!leads) return 0;
  call->like = object;
  call->adapter = adapter;
  if (call_leave_gpu(call) != EXT_OK) return raise_last_error(), -1;
  return call_enter_gpu(call, adapter, place);
}

int operands_meet_weight(py_call *call) {
  if (!call->weight) return 0;
  return note_tensor(call, call->weight, Py_None, tensor_unwrap(call->weight)->place, USE_VALUES);
}

/* An int is kept exact if 64 bits can hold it. */
static int read_integer(PyObject *object, ext_dtype *dtype, double *room) {
  int overflow;
  int64_t value = PyLong_AsLongLongAndOverflow(object, &overflow);
  *dtype = overflow ? EXT_UINT64 : EXT_INT64;
  if (overflow) value = (int64_t)PyLong_AsUnsignedLongLong(object);
  memcpy(room, &value, sizeof value);
  if (overflow && PyErr_Occurred()) {
    PyErr_Clear();
    *dtype = EXT_FLOAT64;
    *room = PyLong_AsDouble(object);
  }
  return PyErr_Occurred() ? -1 : 0;
}

ext_tensor *operand_number(PyObject *object, operand *room) {
  ext_dtype dtype = PyComplex_Check(object) ? EXT_COMPLEX128 : EXT_FLOAT64;
  if (PyLong_Check(object)) {
    if (read_integer(object, &dtype, room->number) < 0) return NULL;
  } else {
    room->number[0] = PyComplex_RealAsDouble(object);
    if (PyErr_Occurred()) return NULL;
    room->number[1] = PyComplex_ImagAsDouble(object);
  }
  room->tensor = (ext_tensor){.data = (char *)room->number,
                              .place = ext_cpu(),
                              .dtype = dtype,
                              .is_number = true,
                              .contiguous = true,
                              .size = 1};
  return &room->tensor;
}

/* Memory that another framework orders on its own stream must be held until our work is done. As
 * the storage is given that stream, the call makes the framework's later work wait for ours. */
static ext_tensor *import_foreign(py_call *call, PyObject *object, PyObject *adapter) {
  PyObject *imported = tensor_import(object);
  if (call_keep(call, imported) < 0) return NULL;
  ext_tensor *tensor = tensor_unwrap(imported);
  if (adapter == Py_None) return tensor;
  return adapter_stream(adapter, tensor->place, &tensor->storage->stream) < 0 ? NULL : tensor;
}

static ext_tensor *read_torch(py_call *call, PyObject *object, PyObject *adapter, operand_use use,
                              operand *room) {
  /* It takes no lead, as no result can be made after it. */
  if (torch_is_unread(object))
    return torch_describe_unread(object, &room->tensor) < 0 ? NULL : &room->tensor;

  bool is_written = use == USE_WRITTEN;
  PyObject *resolved = NULL;
  int failed = torch_borrow(object, &room->tensor, is_written ? NULL : &resolved);
  if ((resolved && call_keep(call, resolved) < 0) || failed) return NULL;
  /* The version counts a write before it is made, as it may fail halfway. */
  if ((is_written && torch_note_write(object) < 0) ||
      note_tensor(call, object, adapter, room->tensor.place, use) < 0)
    return NULL;
  if (call->adapter == adapter || !place_is_gpu(room->tensor.place)) return &room->tensor;
  return import_foreign(call, resolved ? resolved : object, adapter);
}

static ext_tensor *read_producer(py_call *call, PyObject *object, PyObject *adapter,
                                 operand_use use, operand *room) {
  ext_place place;
  if (producer_place(object, &place) < 0 || note_tensor(call, object, adapter, place, use) < 0 ||
      (use == USE_WRITTEN && adapter_note_write(adapter, object) < 0))
    return NULL;
  if (place_is_gpu(place) && (adapter == Py_None || adapter != call->adapter))
    return import_foreign(call, object, adapter);
  PyObject *source = adapter_exportable(adapter, object);
  PyObject *capsule = source ? capsule_request(source, place, adapter) : NULL;
  Py_XDECREF(source);
  return call_keep(call, capsule) < 0 || capsule_borrow(capsule, &room->tensor) < 0 ? NULL
                                                                                    : &room->tensor;
}

static ext_tensor *read_own(py_call *call, PyObject *object, operand_use use) {
  ext_tensor *own = tensor_unwrap(object);
  if (own->storage && own->storage->frozen) {
    if (use != USE_SHAPE && (!call->weight || place_is_gpu(own->place))) call->weight = object;
    return own;
  }
  if (use == USE_WRITTEN && tensor_note_write(object) < 0) return NULL;
  return note_tensor(call, object, Py_None, own->place, use) < 0 ? NULL : own;
}

ext_tensor *operand_read(py_call *call, PyObject *object, operand_use use, operand *room) {
  if (tensor_unwrap(object)) return read_own(call, object, use);
  PyObject *adapter = adapter_of(object);
  if (!adapter) return NULL;
  if (adapter_is_torch(adapter)) return read_torch(call, object, adapter, use, room);
  if (adapter == Py_None && use != USE_WRITTEN && op_is_pointwise(call->op)) {
    if (is_number(object)) return operand_number(object, room);
    PyObject *plain = call_helper("plain_number", object);
    if (call_keep(call, plain) < 0) return NULL;
    if (is_number(plain)) return operand_number(plain, room);
  }
  return read_producer(call, object, adapter, use, room);
}
