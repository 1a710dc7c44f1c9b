/* The module's functions that make tensors, or that take one. */
#include "functions/functions.h"

static PyObject *from_dlpack(PyObject *Py_UNUSED(module), PyObject *producer) {
  PyObject *tensor = tensor_import(producer);
  if (!tensor) add_error_context("from_dlpack", "x", -1);
  return tensor;
}

static PyObject *empty(PyObject *Py_UNUSED(module), PyObject *args, PyObject *kwargs) {
  static char *names[] = {"shape", "dtype", "place", "pinned", NULL};
  dim_list shape;
  ext_dtype dtype = EXT_FLOAT32;
  ext_place place = ext_cpu();
  int pinned = false;
  if (!PyArg_ParseTupleAndKeywords(args, kwargs, "O&|O&O&$p:empty", names, parse_dims, &shape,
                                   parse_dtype, &dtype, parse_place, &place, &pinned))
    return NULL;
  if (pinned && place_is_gpu(place)) {
    return PyErr_Format(PyExc_ValueError,
                        "empty: only CPU memory can be pinned, but place is cuda:%d", place.index);
  }
  if (pinned) return tensor_wrap(ext_tensor_new_pinned(dtype, shape.ndim, shape.dims));
  ext_tensor *tensor = ext_tensor_new(place, dtype, shape.ndim, shape.dims);
  tensor_work work;
  if (tensor && tensor_work_begin(&work, place, place) == 0) {
    bool is_allocated = ext_tensor_mutable_data(tensor, dtype) != NULL;
    tensor_work_end(&work);
    if (is_allocated) return tensor_wrap(tensor);
  }
  ext_tensor_release(tensor);
  return raise_last_error();
}

static PyObject *place_of(PyObject *Py_UNUSED(module), PyObject *producer) {
  ext_place place;
  return producer_place(producer, &place) < 0 ? NULL : name_of_place(place);
}

static PyObject *keep_for_graph(PyObject *Py_UNUSED(module), PyObject *args) {
  PyObject *object, *adapter;
  ext_place place;
  if (!PyArg_ParseTuple(args, "OO", &object, &adapter) || producer_place(object, &place) < 0)
    return NULL;
  stream_scope scope = {0};
  PyObject *tensor = stream_enter(&scope, adapter, place) == 0 ? tensor_import(object) : NULL;
  bool is_kept = tensor && ext_host_keep_for_graph(tensor_unwrap(tensor)) == EXT_OK;
  if (!is_kept) raise_last_error();
  Py_XDECREF(tensor);
  return stream_leave(&scope) == EXT_OK && is_kept ? Py_NewRef(Py_None) : raise_last_error();
}

PyMethodDef tensor_functions[] = {
    {"from_dlpack", from_dlpack, METH_O,
     "from_dlpack(x, /)\n--\n\nA Tensor that shares the memory of x, which has __dlpack__ or is a "
     "capsule."},
    {"empty", (PyCFunction)(void (*)(void))empty, METH_VARARGS | METH_KEYWORDS,
     "empty(shape, dtype='float32', place='cpu', *, pinned=False)\n--\n\nA new Tensor whose values "
     "are undefined. A pinned one is in page-locked CPU memory."},
    {"place_of", place_of, METH_O, NULL},
    {"keep_for_graph", keep_for_graph, METH_VARARGS, NULL},
    {"restore_tensor", restore_tensor, METH_VARARGS, NULL},
    {0},
};
