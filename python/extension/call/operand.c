/* Turns a Python object into a tensor for the length of one call. It also chooses the call's
 * `like`, the tensor that decides the framework of the results and the stream. */
#include "call/call.h"

/* `like` is the first tensor that is on the call's place. That is usually the very first tensor,
 * but a `shape` input may be on any place, and a CPU scalar may go with tensors on a GPU. */
static bool replaces_like(const py_call *call, ext_place place, operand_use use) {
  if (!call->like) return true;
  if (use == USE_SHAPE) return false;
  return call->like_is_shape ? !place_same(place, call->stream.place)
                             : place_is_gpu(place) && !place_is_gpu(call->stream.place);
}

/* Makes a tensor the call's `like` if it should be, and then enters its framework's stream. */
static int note_tensor(py_call *call, PyObject *object, PyObject *adapter, ext_place place,
                       operand_use use) {
  bool is_new_like = replaces_like(call, place, use);
  if (is_new_like || use != USE_SHAPE) call->like_is_shape = use == USE_SHAPE;
  if (!is_new_like) return 0;
  call->like = object;
  call->adapter = adapter;
  if (stream_leave(&call->stream) != EXT_OK) return raise_last_error(), -1;
  return stream_enter(&call->stream, adapter, place);
}

int operands_note_weight(py_call *call) {
  if (!call->weight) return 0;
  return note_tensor(call, call->weight, Py_None, tensor_unwrap(call->weight)->place, USE_VALUES);
}

/* An int becomes an int64 or a uint64 if it fits one, and else a float64. */
static int read_integer(PyObject *object, ext_dtype *dtype, double *number) {
  int overflow;
  int64_t value = PyLong_AsLongLongAndOverflow(object, &overflow);
  *dtype = overflow ? EXT_UINT64 : EXT_INT64;
  if (overflow) value = (int64_t)PyLong_AsUnsignedLongLong(object);
  memcpy(number, &value, sizeof value);
  if (overflow && PyErr_Occurred()) {
    PyErr_Clear();
    *dtype = EXT_FLOAT64;
    *number = PyLong_AsDouble(object);
  }
  return PyErr_Occurred() ? -1 : 0;
}

ext_tensor *operand_of_number(PyObject *object, temp_tensor *temp) {
  ext_dtype dtype = PyComplex_Check(object) ? EXT_COMPLEX128 : EXT_FLOAT64;
  if (PyLong_Check(object)) {
    if (read_integer(object, &dtype, temp->number) < 0) return NULL;
  } else {
    temp->number[0] = PyComplex_RealAsDouble(object);
    if (PyErr_Occurred()) return NULL;
    temp->number[1] = PyComplex_ImagAsDouble(object);
  }
  temp->tensor = (ext_tensor){.data = (char *)temp->number,
                              .place = ext_cpu(),
                              .dtype = dtype,
                              .is_number = true,
                              .contiguous = true,
                              .size = 1};
  return &temp->tensor;
}

/* Reads a GPU array whose framework is not the call's, and so may use another stream. Borrowing its
 * memory would not do, as that must be held until our kernel has run. Its storage is given the
 * framework's stream, so that the runtime makes the framework's later work wait for ours. */
static ext_tensor *import_on_other_stream(py_call *call, PyObject *object, PyObject *adapter) {
  PyObject *imported = tensor_import(object);
  if (call_keep(call, imported) < 0) return NULL;
  ext_tensor *tensor = tensor_unwrap(imported);
  if (adapter == Py_None) return tensor;
  return adapter_stream(adapter, tensor->place, &tensor->storage->stream) < 0 ? NULL : tensor;
}

static ext_tensor *read_torch(py_call *call, PyObject *object, PyObject *adapter, operand_use use,
                              temp_tensor *temp) {
  /* An Unread can't be `like`, as it is no tensor that a result could be made beside. */
  if (torch_is_unread(object))
    return torch_describe_unread(object, &temp->tensor) < 0 ? NULL : &temp->tensor;

  bool is_written = use == USE_WRITTEN;
  PyObject *resolved = NULL;
  int failed = torch_borrow(object, &temp->tensor, is_written ? NULL : &resolved);
  if ((resolved && call_keep(call, resolved) < 0) || failed) return NULL;
  /* The write is noted before it is made, as a call that fails may have written a part. */
  if ((is_written && torch_note_write(object) < 0) ||
      note_tensor(call, object, adapter, temp->tensor.place, use) < 0)
    return NULL;
  if (call->adapter == adapter || !place_is_gpu(temp->tensor.place)) return &temp->tensor;
  return import_on_other_stream(call, resolved ? resolved : object, adapter);
}

/* Reads any other array, through a DLPack capsule. */
static ext_tensor *read_producer(py_call *call, PyObject *object, PyObject *adapter,
                                 operand_use use, temp_tensor *temp) {
  ext_place place;
  if (producer_place(object, &place) < 0 || note_tensor(call, object, adapter, place, use) < 0 ||
      (use == USE_WRITTEN && adapter_note_write(adapter, object) < 0))
    return NULL;
  if (place_is_gpu(place) && (adapter == Py_None || adapter != call->adapter))
    return import_on_other_stream(call, object, adapter);
  PyObject *source = adapter_exportable(adapter, object);
  PyObject *capsule = source ? adapter_request_capsule(adapter, source, place) : NULL;
  Py_XDECREF(source);
  return call_keep(call, capsule) < 0 || capsule_borrow(capsule, &temp->tensor) < 0 ? NULL
                                                                                    : &temp->tensor;
}

/* Reads an ext_tensor.Tensor. One with frozen storage is a bound op's weight, which is left for
 * operands_note_weight. */
static ext_tensor *read_own(py_call *call, PyObject *object, operand_use use) {
  ext_tensor *own = tensor_unwrap(object);
  if (own->storage && own->storage->frozen) {
    if (use != USE_SHAPE && (!call->weight || place_is_gpu(own->place))) call->weight = object;
    return own;
  }
  if (use == USE_WRITTEN && tensor_note_write(object) < 0) return NULL;
  return note_tensor(call, object, Py_None, own->place, use) < 0 ? NULL : own;
}

ext_tensor *operand_read(py_call *call, PyObject *object, operand_use use, temp_tensor *temp) {
  if (tensor_unwrap(object)) return read_own(call, object, use);
  PyObject *adapter = adapter_of(object);
  if (!adapter) return NULL;
  if (adapter_is_torch(adapter)) return read_torch(call, object, adapter, use, temp);
  if (adapter == Py_None && use != USE_WRITTEN && op_is_pointwise(call->op)) {
    if (is_number(object)) return operand_of_number(object, temp);
    PyObject *plain = call_helper("plain_number", object); /* it may be a NumPy scalar */
    if (call_keep(call, plain) < 0) return NULL;
    if (is_number(plain)) return operand_of_number(plain, temp);
  }
  return read_producer(call, object, adapter, use, temp);
}
