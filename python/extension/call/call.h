/* The fourth layer (see extension.h): the steps of one call of an op. functions/op.c takes them in
 * this order:
 *
 *   arguments_match   finds the Python object that was given for each param
 *   route_of          decides who runs the call. If it is not PyTorch or another framework:
 *   arguments_read    turns the objects into the runtime's arguments
 *   outputs_read      does the same for `out=`
 *   ext_host_call     runs the kernel, and calls outputs_handles and outputs_allocate back
 *   outputs_result    makes what the call returns
 *
 * Throughout, `given` is an array with a borrowed object for each of the op's arguments, in the
 * declared order, and NULL for one that was left out. An *entry* is one item of a list, or the
 * whole value of a param that is not a list. */
#pragma once

#include "tensor_type/tensor_type.h"

/* ---- state.c ---- */

/* One output of a call, which may be a list. */
typedef struct py_output {
  PyObject *result; /* a tensor, or a list of tensors and None; NULL stands for None */
  /* A handle for each entry, as ext_op_call takes them. NULL until their count is known, from
   * `out=` or from the runtime. */
  ext_tensor **handles;
  int64_t count;
  ext_tensor *single; /* what `handles` points to; for a list, the value that each starts with */
} py_output;

/* The state of one call of an op. */
typedef struct py_call {
  ext_host host; /* first, so that its callbacks can cast it to a py_call */
  const ext_op *op;
  PyObject *kept; /* a list of objects that must live until the call ends, or NULL */

  /* Results are arrays of the same framework as one of the call's tensors, as with NumPy's `like=`.
   * operand.c chooses that tensor. */
  PyObject *like;      /* borrowed; NULL until a tensor has been read */
  PyObject *adapter;   /* of `like`; None makes the results ext_tensor.Tensors */
  stream_scope stream; /* its place is that of `like` */
  bool like_is_shape;  /* only shapes have been read so far, so the call's place may yet change */

  PyObject *weight;      /* a bound op's weight among the inputs, one on a GPU if any is; or NULL */
  PyThreadState *paused; /* while the runtime has the GIL released */
  py_output *outputs;
  int output_count;
  /* The arguments come from our own code, as when a host runs the op as its kernel. None then
   * stands for a default, and the `saved` outputs are returned too. */
  bool is_internal;
  struct py_inference *inference; /* NULL unless the call only infers shapes */
} py_call;

/* Keeps `object` alive until call_release_kept. It steals the reference, and fails for NULL, so the
 * result of a Python function can be passed unchecked. */
int call_keep(py_call *call, PyObject *object);

/* Memory that lasts until call_release_kept. */
void *call_memory(py_call *call, size_t bytes);

void call_release_kept(py_call *call);

/* ---- operand.c ---- */

/* A tensor that lasts for one call. It describes an operand that has no handle of its own: another
 * framework's array, or a Python number, whose value is then in `number`. */
typedef struct temp_tensor {
  ext_tensor tensor;
  _Alignas(16) double number[2];
} temp_tensor;

typedef enum operand_use { USE_VALUES, USE_SHAPE, USE_WRITTEN } operand_use;

/* The tensor that an object stands for, valid until the call ends. It may be in `temp`. If the
 * object becomes the call's `like`, its framework's stream is entered. */
ext_tensor *operand_read(py_call *call, PyObject *object, operand_use use, temp_tensor *temp);

/* A Python number, as a tensor with no dims. */
ext_tensor *operand_of_number(PyObject *object, temp_tensor *temp);

/* Call it after all other tensors are read. A bound op's weight becomes `like` only if there is
 * none, or if the weight is on a GPU and `like` is not, or `like` gives only a shape on another
 * place. */
int operands_note_weight(py_call *call);

/* ---- symbols.c ---- */

/* The state of a call that only infers shapes. Any size in it may be a *symbol*, such as a
 * torch.SymInt. The runtime holds a symbol as a reserved integer: see base/size.h. */
typedef struct py_inference {
  ext_inference inference; /* first, so that its callbacks can cast it to a py_inference */
  PyObject *algebra;       /* does arithmetic on symbols: see `infer` in _core.pyi */
  PyObject *symbols;       /* a list, whose item i is the size FIRST_SYMBOL + i */
  PyObject *reported;      /* what `infer` will return */
  const ext_op *op;
  PyObject *const *given;
} py_inference;

/* An int or a symbol as a size, and back. After the first, check PyErr_Occurred. */
int64_t size_of_object(py_inference *inference, PyObject *object);
PyObject *object_of_size(const py_inference *inference, int64_t size);

/* As operand_read, for a number or a layout: a tuple (dtype, GPU's index or -1, shape, strides). */
ext_tensor *inference_operand(py_inference *inference, PyObject *object, temp_tensor *temp);

/* Notes that a float attribute is a symbol, so its value is fetched only if a shape rule reads
 * it. */
void inference_defer_float(py_inference *inference, const param *attribute);

/* ---- arguments.c ---- */

/* Fills `given` and `*out` from the arguments of a METH_FASTCALL function: `count` positional ones,
 * and then one for each keyword in `names`. `*out` must start as NULL. */
int arguments_match(const ext_op *op, PyObject *const *args, Py_ssize_t count, PyObject *names,
                    PyObject **given, PyObject **out);

/* Fills `args`, and returns their count. `temps` must have an element for each param. */
int arguments_read(py_call *call, PyObject *const *given, temp_tensor *temps, ext_arg *args);

/* ---- output.c ---- */

/* A Python function that allocates every call's outputs and scratch, in place of the frameworks. It
 * is NULL except in a process that `ext-tensor check` has started. */
extern PyObject *checker_allocator;

/* The first tensor in `out=`, or None. Borrowed. */
PyObject *outputs_first(PyObject *out);

/* Reads `out=`. `temps` must have an element for each output. */
int outputs_read(py_call *call, PyObject *out, temp_tensor *temps);

/* Callbacks for an ext_host. */
ext_tensor **outputs_handles(ext_host *host, int output, int64_t count);
ext_status outputs_allocate(ext_host *host, const ext_tensor *layout, int output, int64_t entry,
                            void **data);

/* What the call returns: None, its one output, or a tuple of them. */
PyObject *outputs_result(py_call *call);

/* ---- route.c ---- */

/* Who runs a call. */
typedef enum route {
  ROUTE_PLAIN,      /* we do, at once */
  ROUTE_RECORDED,   /* we do, and then add a node to PyTorch's autograd graph */
  ROUTE_DISPATCHER, /* PyTorch does, as torch.ops.<library>.<op>, so all its features see it */
  ROUTE_FRAMEWORK,  /* JAX or Paddle does, through the `call` of its adapter */
  ROUTE_FAILED,     /* nobody: an exception is set */
} route;

/* `out` may be NULL. Without `can_record`, the route is never ROUTE_RECORDED. For ROUTE_FRAMEWORK,
 * `*framework` is set to the adapter, borrowed. */
route route_of(const ext_op *op, PyObject *const *given, PyObject *out, bool can_record,
               PyObject **framework);

/* ---- record.c ---- */

/* What torch/_autograd/direct.py needs in order to add a finished call to the autograd graph. */
typedef struct call_record {
  PyObject *entries;   /* a list of the arguments' entries, and then the results' */
  PyObject *key_items; /* a list with an item of the plan key for each entry */
  int list_count;
  Py_ssize_t lengths[MAX_PARAMS]; /* of the params that are lists */
} call_record;

/* Adds the arguments, with the items of the tuple `defaults` for those that were left out. Call
 * record_release even if it fails. */
int record_start(call_record *record, const ext_op *op, PyObject *const *given, PyObject *defaults);

/* Adds what the kernel returned. Returns the call's *plan key*: a tuple that is equal for any two
 * calls that can share the plan of their backward. */
PyObject *record_finish(call_record *record, const ext_op *op, PyObject *results);

void record_release(call_record *record);
