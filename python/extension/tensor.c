/* The type ext_tensor.Tensor: a handle that never changes. */
#include <ext_tensor/shape.h>

#include "extension.h"

typedef struct py_tensor {
  PyObject_HEAD
  ext_tensor *handle;
  PyObject *source; /* a framework's tensor on the same memory, which counts writes; or NULL */
  PyObject *stream; /* what keeps alive the stream that the storage was made on; or NULL */
} py_tensor;

static PyTypeObject *tensor_type;

PyObject *tensor_wrap(ext_tensor *tensor) {
  if (!tensor) return raise_last_error();
  py_tensor *self = PyObject_New(py_tensor, tensor_type);
  if (self) {
    self->handle = tensor;
    self->source = NULL;
    self->stream = Py_XNewRef(stream_owner(tensor->place));
  } else {
    ext_tensor_release(tensor);
  }
  return (PyObject *)self;
}

ext_tensor *tensor_unwrap(PyObject *object) {
  return Py_TYPE(object) == tensor_type ? ((py_tensor *)object)->handle : NULL;
}

PyObject *tensor_wrap_view(ext_tensor *view, PyObject *of) {
  py_tensor *self = (py_tensor *)tensor_wrap(view), *whole = (py_tensor *)of;
  if (!self || view->storage != whole->handle->storage) return (PyObject *)self;
  Py_XDECREF(self->stream);
  self->source = Py_XNewRef(whole->source);
  self->stream = Py_XNewRef(whole->stream);
  return (PyObject *)self;
}

void tensor_set_source(PyObject *self, PyObject *source) {
  ((py_tensor *)self)->source = Py_NewRef(source);
}

int tensor_note_write(PyObject *self) {
  PyObject *source = ((py_tensor *)self)->source, *adapter = source ? adapter_of(source) : NULL;
  return adapter ? adapter_note_write(adapter, source) : source ? -1 : 0;
}

static void dealloc(PyObject *self) {
  PyObject *type, *error, *traceback; /* a producer's deleter may run Python code */
  PyErr_Fetch(&type, &error, &traceback);
  ext_tensor_release(tensor_unwrap(self));
  Py_XDECREF(((py_tensor *)self)->source);
  Py_XDECREF(((py_tensor *)self)->stream);
  PyErr_Restore(type, error, traceback);
  PyObject_Free(self);
  Py_DECREF(tensor_type);
}

int parse_place(PyObject *object, void *result) {
  PyObject *number = call_helper("gpu_index", object);
  int index = -1;
  bool parsed = number && PyArg_Parse(number, "i", &index);
  Py_XDECREF(number);
  *(ext_place *)result = index < 0 ? ext_cpu() : ext_gpu(index);
  return parsed;
}

int parse_dtype(PyObject *object, void *result) {
  PyObject *name = call_helper("dtype_name", object);
  const char *text = name ? string_of(name) : NULL;
  ext_dtype dtype = *(ext_dtype *)result = text ? ext_dtype_from_name(text) : EXT_NO_DTYPE;
  Py_XDECREF(name);
  if (dtype == EXT_NO_DTYPE) raise_last_error();
  return dtype != EXT_NO_DTYPE;
}

int parse_dims(PyObject *object, void *result) {
  dim_list *s = result;
  PyObject *dims = PySequence_Check(object) ? PySequence_Tuple(object) : PyTuple_Pack(1, object);
  if (!dims) return 0;
  if (PyTuple_Size(dims) > EXT_MAX_NDIM)
    PyErr_Format(PyExc_ValueError, "the rank is %zd, but must be from 0 to %d", PyTuple_Size(dims),
                 EXT_MAX_NDIM);
  for (s->ndim = 0; !PyErr_Occurred() && s->ndim < PyTuple_Size(dims); s->ndim++)
    s->dims[s->ndim] = PyLong_AsLongLong(PyTuple_GetItem(dims, s->ndim));
  Py_DECREF(dims);
  if (PyErr_Occurred()) add_error_context("Tensor", "shape", -1);
  return !PyErr_Occurred();
}

/* Around a Tensor's own work, between two places: it runs on the stream that an op on it would, and
 * lets other threads run. */
static int begin_work(py_call *work, ext_place from, ext_place to) {
  *work = (py_call){0};
  if (call_enter_gpu(work, Py_None, place_is_gpu(from) ? from : to) < 0) return -1;
  work->paused = PyEval_SaveThread();
  return 0;
}

static void end_work(py_call *work) {
  PyEval_RestoreThread(work->paused);
  call_leave_gpu(work); /* which puts back a stream that was current, and so can't fail */
}

ext_tensor *tensor_copy_on_stream(const ext_tensor *tensor, ext_place place) {
  py_call work;
  if (begin_work(&work, tensor->place, place) < 0) return NULL;
  ext_tensor *copy = ext_tensor_copy_to(tensor, place);
  end_work(&work);
  return copy;
}

PyObject *tensor_empty(PyObject *Py_UNUSED(module), PyObject *args, PyObject *kwargs) {
  static char *names[] = {"shape", "dtype", "place", "pinned", NULL};
  dim_list s;
  ext_dtype dtype = EXT_FLOAT32;
  ext_place place = ext_cpu();
  int pinned = false;
  if (!PyArg_ParseTupleAndKeywords(args, kwargs, "O&|O&O&$p:empty", names, parse_dims, &s,
                                   parse_dtype, &dtype, parse_place, &place, &pinned))
    return NULL;
  if (pinned && place_is_gpu(place)) {
    return PyErr_Format(PyExc_ValueError,
                        "empty: only CPU memory can be pinned, but place is cuda:%d", place.index);
  }
  if (pinned) return tensor_wrap(ext_tensor_new_pinned(dtype, s.ndim, s.dims));
  ext_tensor *tensor = ext_tensor_new(place, dtype, s.ndim, s.dims);
  py_call work;
  if (tensor && begin_work(&work, place, place) == 0) {
    bool is_allocated = ext_tensor_mutable_data(tensor, dtype) != NULL;
    end_work(&work);
    if (is_allocated) return tensor_wrap(tensor);
  }
  ext_tensor_release(tensor);
  return raise_last_error();
}

static PyObject *reshape(PyObject *self, PyObject *argument) {
  dim_list s;
  if (!parse_dims(argument, &s)) return NULL;
  const ext_tensor *tensor = tensor_unwrap(self);
  ext_tensor *view = ext_tensor_share(tensor);
  if (view && ext_tensor_reshape(view, s.ndim, s.dims) == EXT_OK) {
    if (view->size == tensor->size) return tensor_wrap_view(view, self);
    ext_fail(EXT_INVALID_ARGUMENT, "reshape: the size can't change from %s to %s",
             ext_shape_text(tensor).chars, ext_shape_text(view).chars);
  }
  ext_tensor_release(view);
  return raise_last_error();
}

static PyObject *cast(PyObject *self, PyObject *argument) {
  const ext_tensor *tensor = tensor_unwrap(self);
  ext_dtype dtype;
  py_call work;
  if (!parse_dtype(argument, &dtype) || begin_work(&work, tensor->place, tensor->place) < 0)
    return NULL;
  ext_tensor *result = ext_tensor_cast(tensor, dtype);
  end_work(&work);
  return tensor_wrap(result);
}

static PyObject *copy_to(PyObject *self, PyObject *argument) {
  ext_place place;
  if (!parse_place(argument, &place)) return NULL;
  return tensor_wrap(tensor_copy_on_stream(tensor_unwrap(self), place));
}

static PyObject *copy_from(PyObject *self, PyObject *argument) {
  PyObject *source = tensor_import(argument), *result = NULL;
  if (!source) return add_error_context("copy_from", "source", -1), NULL;
  ext_tensor *to = tensor_unwrap(self), *from = tensor_unwrap(source);
  py_call work;
  if (tensor_note_write(self) == 0 && begin_work(&work, from->place, to->place) == 0) {
    ext_status status = ext_tensor_copy_from(to, from);
    end_work(&work);
    result = status == EXT_OK ? Py_NewRef(Py_None) : raise_last_error();
  }
  Py_DECREF(source);
  return result;
}

static PyObject *contiguous(PyObject *self, PyObject *Py_UNUSED(unused)) {
  const ext_tensor *tensor = tensor_unwrap(self);
  return tensor_wrap_view(
      tensor->contiguous ? ext_tensor_share(tensor) : tensor_copy_on_stream(tensor, tensor->place),
      self);
}

static PyObject *note_write(PyObject *self, PyObject *Py_UNUSED(unused)) {
  return tensor_note_write(self) < 0 ? NULL : Py_NewRef(Py_None);
}

/* Without it, numpy.asarray would give an array of one object, and no error. */
static PyObject *to_numpy(PyObject *self, PyObject *args, PyObject *kwargs) {
  PyObject *call = PyTuple_Pack(3, self, args, kwargs ? kwargs : Py_None);
  PyObject *array = call ? call_helper("to_numpy", call) : NULL;
  Py_XDECREF(call);
  return array;
}

PyObject *name_of_place(ext_place place) {
  return PyUnicode_FromFormat(place_is_gpu(place) ? "cuda:%d" : "cpu", place.index);
}

static PyObject *get_place(PyObject *self, void *Py_UNUSED(closure)) {
  return name_of_place(tensor_unwrap(self)->place);
}
static PyObject *get_dtype(PyObject *self, void *Py_UNUSED(closure)) {
  return PyUnicode_FromString(ext_dtype_name(tensor_unwrap(self)->dtype));
}
static PyObject *get_shape(PyObject *self, void *Py_UNUSED(closure)) {
  return tuple_of_dims(tensor_unwrap(self)->ndim, tensor_unwrap(self)->shape);
}
static PyObject *get_strides(PyObject *self, void *Py_UNUSED(closure)) {
  return tuple_of_dims(tensor_unwrap(self)->ndim, tensor_unwrap(self)->strides);
}
static PyObject *get_size(PyObject *self, void *Py_UNUSED(closure)) {
  return PyLong_FromLongLong(tensor_unwrap(self)->size);
}

static PyObject *get_is_frozen(PyObject *self, void *Py_UNUSED(closure)) {
  return PyBool_FromLong(tensor_unwrap(self)->storage->frozen);
}

static PyObject *repr(PyObject *self) {
  const ext_tensor *tensor = tensor_unwrap(self);
  PyObject *place = get_place(self, NULL);
  PyObject *text =
      place ? PyUnicode_FromFormat("<ext_tensor.Tensor %s%s on %U>", ext_dtype_name(tensor->dtype),
                                   ext_shape_text(tensor).chars, place)
            : NULL;
  Py_XDECREF(place);
  return text;
}

static PyGetSetDef properties[] = {
    {"place", get_place, NULL, "'cpu', or a GPU such as 'cuda:0'.", NULL},
    {"dtype", get_dtype, NULL, "A name such as 'float32'.", NULL},
    {"shape", get_shape, NULL, "The size of each dim.", NULL},
    {"strides", get_strides, NULL, "The step of each dim, in elements.", NULL},
    {"size", get_size, NULL, "The number of elements.", NULL},
    {"_is_frozen", get_is_frozen, NULL, "Whether it is a bound op's, and so never changes.", NULL},
    {0},
};

static PyMethodDef methods[] = {
    {"reshape", reshape, METH_O,
     "reshape($self, shape, /)\n--\n\nA view of the same size; one dim may be -1."},
    {"cast", cast, METH_O, "cast($self, dtype, /)\n--\n\nThe values as dtype, in new storage."},
    {"copy_to", copy_to, METH_O, "copy_to($self, place, /)\n--\n\nA contiguous copy on place."},
    {"copy_from", copy_from, METH_O,
     "copy_from($self, source, /)\n--\n\nWrites into this tensor one of its shape, from any place "
     "or dtype."},
    {"contiguous", contiguous, METH_NOARGS,
     "contiguous($self, /)\n--\n\nThe values, dense and row-major; copied only if need be."},
    {"__dlpack__", (PyCFunction)(void (*)(void))tensor_dlpack, METH_VARARGS | METH_KEYWORDS,
     "__dlpack__($self, /, *, stream=None, max_version=None, dl_device=None, copy=None)\n--\n\nA "
     "DLPack capsule."},
    {"__array__", (PyCFunction)(void (*)(void))to_numpy, METH_VARARGS | METH_KEYWORDS,
     "__array__($self, /, dtype=None, *, copy=None)\n--\n\nA NumPy array of a CPU tensor."},
    {"_note_write", note_write, METH_NOARGS, NULL},
    {"__copy__", tensor_duplicate, METH_NOARGS, "__copy__($self)\n--\n\n"},
    {"__deepcopy__", tensor_duplicate, METH_O, "__deepcopy__($self, memo, /)\n--\n\n"},
    {"__reduce__", tensor_reduce, METH_NOARGS, "__reduce__($self)\n--\n\n"},
    {"__dlpack_device__", tensor_dlpack_device, METH_NOARGS,
     "__dlpack_device__($self, /)\n--\n\nDLPack's device type and index."},
    {0},
};

int tensor_type_add(PyObject *module) {
  PyType_Slot slots[] = {
      {Py_tp_doc, "A tensor on the CPU or a GPU. Make one with from_dlpack or empty."},
      {Py_tp_dealloc, dealloc},
      {Py_tp_repr, repr},
      {Py_nb_bool, tensor_truth},
      {Py_tp_richcompare, tensor_compare},
      {Py_tp_hash, tensor_hash},
      {Py_tp_getset, properties},
      {Py_tp_methods, methods},
      {0},
  };
  PyType_Spec spec = {
      "ext_tensor.Tensor", sizeof(py_tensor), 0,
      Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION | Py_TPFLAGS_IMMUTABLETYPE, slots};
  tensor_type = (PyTypeObject *)PyType_FromSpec(&spec);
  return tensor_type ? PyModule_AddType(module, tensor_type) : -1;
}
