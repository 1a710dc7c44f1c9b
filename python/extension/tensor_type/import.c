/* Makes a Tensor from another framework's array, with no copy: the consumer's side of DLPack. */
#include "tensor_type/tensor_type.h"

/* The object to ask for a capsule. A tensor whose gradient is being tracked is refused. A PyTorch
 * tensor is detached, since under no_grad it may still have requires_grad set, and then PyTorch
 * won't export it. */
static PyObject *exportable(PyObject *producer, PyObject *adapter) {
  bool is_torch = adapter_is_torch(adapter);
  int needs_gradient =
      is_torch ? torch_needs_gradient(producer) : adapter_needs_gradient(adapter, producer);
  if (is_torch && needs_gradient == 0 && torch_is_in_forward_mode())
    needs_gradient = torch_has_tangent(producer);
  if (needs_gradient > 0) {
    PyErr_SetString(PyExc_RuntimeError,
                    "the tensor requires grad, which an ext_tensor.Tensor can't carry; pass "
                    "tensor.detach(), or give the tensor itself to the op");
  }
  if (needs_gradient != 0) return NULL;
  if (!is_torch) return adapter_exportable(adapter, producer);
  ext_tensor checked; /* only so that a tensor which can't be shared is refused */
  if (torch_borrow(producer, &checked, NULL) < 0) return NULL;
  return PyObject_CallMethod(producer, "detach", NULL);
}

PyObject *tensor_import(PyObject *producer) {
  if (PyCapsule_CheckExact(producer)) return tensor_wrap(capsule_consume(producer, false));
  if (tensor_unwrap(producer))
    return tensor_wrap_view(ext_tensor_share(tensor_unwrap(producer)), producer);
  ext_place place;
  PyObject *adapter = adapter_of(producer),
           *source = adapter ? exportable(producer, adapter) : NULL;
  PyObject *capsule = source && producer_place(source, &place) == 0
                          ? adapter_request_capsule(adapter, source, place)
                          : NULL;
  PyObject *tensor = capsule ? tensor_wrap(capsule_consume(capsule, true)) : NULL;
  if (tensor && source != producer) tensor_set_source(tensor, source);
  Py_XDECREF(capsule);
  Py_XDECREF(source);
  return tensor;
}
