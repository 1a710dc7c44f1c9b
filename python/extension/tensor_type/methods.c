/* The methods and properties of ext_tensor.Tensor, and the class that is made from them. */
#include <ext_tensor/shape.h>

#include "tensor_type/tensor_type.h"

static PyObject *reshape(PyObject *self, PyObject *argument) {
  dim_list shape;
  if (!parse_dims(argument, &shape)) return NULL;
  const ext_tensor *tensor = tensor_unwrap(self);
  ext_tensor *view = ext_tensor_share(tensor);
  if (view && ext_tensor_reshape(view, shape.ndim, shape.dims) == EXT_OK) {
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
  tensor_work work;
  if (!parse_dtype(argument, &dtype) || tensor_work_begin(&work, tensor->place, tensor->place) < 0)
    return NULL;
  ext_tensor *result = ext_tensor_cast(tensor, dtype);
  tensor_work_end(&work);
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
  tensor_work work;
  if (tensor_note_write(self) == 0 && tensor_work_begin(&work, from->place, to->place) == 0) {
    ext_status status = ext_tensor_copy_from(to, from);
    tensor_work_end(&work);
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

/* Tensor.__array__. Without it, numpy.asarray would silently give an array that holds one
 * object. */
static PyObject *to_numpy(PyObject *self, PyObject *args, PyObject *kwargs) {
  PyObject *call = PyTuple_Pack(3, self, args, kwargs ? kwargs : Py_None);
  PyObject *array = call ? call_helper("to_numpy", call) : NULL;
  Py_XDECREF(call);
  return array;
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
      {Py_tp_dealloc, tensor_dealloc},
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
