/* The C half of the Python package. Functions that give an int give -1 with an exception set. */
#pragma once

#include <Python.h>
#include <dlpack/dlpack.h>

#include "dispatch/host.h"

/* ---- module.c ---- */

/* Raises this thread's latest ext_tensor failure, unless an exception is set. Returns NULL. */
PyObject *raise_last_error(void);

/* Puts "<op>: <label>: " before the message of the exception that is set; `index` < 0 means that
 * the argument is not in a list. */
void add_error_context(const char *op, const char *argument, Py_ssize_t index);

/* Calls a function of the module ext_tensor._adapters. */
PyObject *call_helper(const char *name, PyObject *argument);

/* 1, 0 or -1. Python's own PyObject_HasAttr takes any failure, such as a MemoryError, for a no. */
int has_attribute(PyObject *object, PyObject *name);
int has_attribute_named(PyObject *object, const char *name);

PyObject *tuple_of_dims(int ndim, const int64_t *dims);

/* Valid while `object` is. Refuses what is not a str, or has a NUL in it. */
const char *string_of(PyObject *object);

static inline bool is_number(PyObject *object) {
  return PyLong_Check(object) || PyFloat_Check(object) || PyComplex_Check(object);
}

/* ---- tensor.c ---- */

typedef struct dim_list {
  int ndim;
  int64_t dims[EXT_MAX_NDIM];
} dim_list;

/* Converters for "O&", so they give 1 on success. */
int parse_dims(PyObject *object, void *result);
int parse_dtype(PyObject *object, void *result);
int parse_place(PyObject *object, void *result);

PyObject *name_of_place(ext_place place);

int tensor_type_add(PyObject *module);
PyObject *tensor_wrap(ext_tensor *tensor);   /* takes it over; NULL raises the last error */
ext_tensor *tensor_unwrap(PyObject *object); /* NULL, with no exception, for other objects */
PyObject *tensor_empty(PyObject *module, PyObject *args, PyObject *kwargs);

/* As tensor_wrap, for a handle that may share the storage of the Tensor `of`. */
PyObject *tensor_wrap_view(ext_tensor *view, PyObject *of);

/* A Tensor that was imported from a framework raises that tensor's version when it is written. */
void tensor_set_source(PyObject *self, PyObject *source);
int tensor_note_write(PyObject *self);

/* ext_tensor_copy_to, as Tensor.copy_to calls it. NULL needs raise_last_error. */
ext_tensor *tensor_copy_on_stream(const ext_tensor *tensor, ext_place place);

/* ---- value.c ---- */

int tensor_truth(PyObject *self);
PyObject *tensor_compare(PyObject *self, PyObject *other, int comparison);
Py_hash_t tensor_hash(PyObject *self);
PyObject *tensor_duplicate(PyObject *self, PyObject *memo);
PyObject *tensor_reduce(PyObject *self, PyObject *unused);
PyObject *restore_tensor(PyObject *module, PyObject *args);

/* ---- capsule.c ---- */

int capsule_load(void); /* before any other */

/* The producer's place, or the CPU if it is one that the import itself will refuse. */
int producer_place(PyObject *producer, ext_place *place);

/* Asks for a capsule whose data is ready on our current stream. */
PyObject *capsule_request(PyObject *producer, ext_place place, PyObject *adapter);

/* Reads a capsule and leaves it unused, so the tensor is valid while the capsule lives. */
int capsule_borrow(PyObject *capsule, ext_tensor *tensor);

PyObject *tensor_import(PyObject *producer); /* or a capsule */
PyObject *tensor_dlpack(PyObject *self, PyObject *args, PyObject *kwargs);
PyObject *tensor_dlpack_device(PyObject *self, PyObject *unused);

/* ---- adapter.c ---- */

/* The module that speaks for the object's framework, or None. Borrowed. */
PyObject *adapter_of(PyObject *object);

/* Whether a framework other than PyTorch is tracking the object's gradient. */
int adapter_needs_gradient(PyObject *adapter, PyObject *object);

/* Whether a call with this object must be left to its adapter's `call`: any of JAX's must, and so
 * must one that needs a gradient. */
int adapter_claims(PyObject *adapter, PyObject *object);

/* The framework's current stream. With None for `adapter`, see torch_follow_capture. */
int adapter_stream(PyObject *adapter, ext_place gpu, void **stream);

/* A new array of the framework, with `like` as an example of one on the same place. */
PyObject *adapter_allocate(PyObject *adapter, PyObject *like, const ext_tensor *layout,
                           void **data);

/* The same for scratch on a GPU, which lasts as long as the object. */
PyObject *adapter_scratch(PyObject *adapter, PyObject *like, const ext_tensor *layout, void **data);

/* What to ask for the object's capsule: itself, unless its adapter has an `exportable`. */
PyObject *adapter_exportable(PyObject *adapter, PyObject *object);

/* Raises the object's version, if its framework keeps one. */
int adapter_note_write(PyObject *adapter, PyObject *object);

/* ---- torch.c ---- */

/* Takes note of an adapter, if it is PyTorch's. The rest need that. */
int torch_load(PyObject *adapter);
bool adapter_is_torch(PyObject *adapter);

/* PyTorch's adapter if the object is a tensor of no subclass, which is quick to tell; or NULL. */
PyObject *torch_adapter_if_plain(PyObject *object);

int torch_stream(ext_place gpu, void **stream);

/* Puts PyTorch's stream in place of the legacy one while it is being captured, or work on our own
 * tensors would run once and be missing from the graph. It needs no torch_load. */
int torch_follow_capture(ext_place gpu, void **stream);

PyObject *torch_allocate(PyObject *like, const ext_tensor *wanted, PyObject *shape,
                         PyObject *strides, void **data);

/* Reasons for PyTorch to see a call. */
int torch_lacks_plain_memory(PyObject *object); /* such as a meta tensor */
int torch_is_symbol(PyObject *object);          /* or a proxy, or a subclass */
int torch_is_autocasting(void);
bool torch_is_in_forward_mode(void);
int torch_has_tangent(PyObject *object);
int torch_needs_gradient(PyObject *object);

/* EXT_NO_DTYPE for any but a torch.dtype that we have too. */
ext_dtype torch_dtype_of(PyObject *object);

/* An Unread of _torch.py stands for a tensor whose values a gradient does not read. */
bool torch_is_unread(PyObject *object);
int torch_describe_unread(PyObject *object, ext_tensor *tensor);

/* 1, or 0 for one that a plain call can't take: it has symbols, or is on another device. */
int torch_place_of_unread(PyObject *object, ext_place *place);

/* Describes a PyTorch tensor, after the checks that PyTorch's own table leaves out. If it is lazily
 * negated or conjugated, `*resolved` is a new tensor with its values, and that is described; a NULL
 * `resolved` refuses such a tensor. */
int torch_borrow(PyObject *object, ext_tensor *tensor, PyObject **resolved);
int torch_note_write(PyObject *object);

/* Around a call, an event of PyTorch's profiler. The second steals both, and gives the result. */
PyObject *torch_begin_event(const ext_op *op, PyObject *arguments);
PyObject *torch_end_event(PyObject *event, PyObject *result);

/* Tries once to make torch_native.c ready. That needs a plain tensor to look at, and can't make
 * one, as that might be traced. */
int torch_seek_natives(PyObject *example);

/* ---- torch_native.c ---- */

/* Takes what native_layout in _torch_private.py gave. The functions below need it to have set the
 * flag. */
int native_load(PyObject *given);
extern bool native_is_ready;

bool native_is_intercepted(void); /* by a mode, a transform or a tracer */
bool native_is_profiling(void);

typedef struct native_facts {
  bool is_ordinary; /* dense memory on the CPU or a GPU, which holds its values */
  bool is_on_gpu, needs_gradient;
  ext_dtype dtype;
} native_facts;

native_facts native_facts_of(PyObject *object);

/* False, with no exception, for any but an ordinary tensor whose memory holds its values. */
bool native_describe(PyObject *object, ext_tensor *described);

/* ---- route.c ---- */

typedef enum route {
  ROUTE_PLAIN,      /* straight to the kernel */
  ROUTE_RECORDED,   /* the same, and then into PyTorch's autograd graph */
  ROUTE_DISPATCHER, /* as torch.ops.<library>.<op>, where all of PyTorch's features see it */
  ROUTE_FRAMEWORK,  /* to the `call` of the adapter in `*claimant`: JAX's, or Paddle's */
  ROUTE_FAILED,     /* with an exception set */
} route;

/* `given` is by param, and `out` may be NULL. */
route route_of(const ext_op *op, PyObject *const *given, PyObject *out, bool can_record,
               PyObject **claimant);

/* ---- operand.c ---- */

/* One output of a call, which may be a list. */
typedef struct py_output {
  PyObject *result;   /* a tensor, or a list of them and None; NULL for None */
  ext_tensor **slots; /* NULL until `out` or the call says how many */
  int64_t count;
  ext_tensor *single;
} py_output;

/* What one call of an op holds. */
typedef struct py_call {
  ext_host host; /* first, so that its callbacks can find the rest */
  const ext_op *op;
  PyObject *kept;           /* a list of what must outlive the call, or NULL */
  PyObject *like, *adapter; /* the argument whose kind the results take, and its adapter */
  ext_place place;          /* of `like`. On a GPU, its framework's stream is the current one */
  bool like_is_shape;       /* only its shape is read, so the call may yet be on another place */
  PyObject *weight;         /* one of a bound op's, from a GPU if any is; or NULL */
  void *previous_stream;
  PyThreadState *paused;
  py_output *outputs;
  int output_count;
  bool is_kernel;                 /* a host made the call, and not a user: see py_op */
  struct py_inference *inference; /* NULL in a call that runs */
} py_call;

/* Room for an operand that has no handle of its own. */
typedef struct operand {
  ext_tensor tensor;
  _Alignas(16) double number[2];
} operand;

/* Steals `object`, which may be NULL with an exception set. */
int call_keep(py_call *call, PyObject *object);

void call_release_kept(py_call *call);

/* Memory for the length of the call, or NULL. */
void *call_memory(py_call *call, size_t bytes);

typedef enum operand_use { USE_VALUES, USE_SHAPE, USE_WRITTEN } operand_use;

/* The first operand on a GPU enters it, and so makes its framework's stream the current one. */
ext_tensor *operand_read(py_call *call, PyObject *object, operand_use use, operand *room);
ext_tensor *operand_number(PyObject *object, operand *room);

/* Meets a bound op's weight, after the other inputs: it leads only if they are on another place. */
int operands_meet_weight(py_call *call);

/* ---- stream.c ---- */

/* Makes a framework's stream the current one, until call_leave_gpu. It takes the CPU too. */
int call_enter_gpu(py_call *call, PyObject *adapter, ext_place place);
ext_status call_leave_gpu(py_call *call);

/* The object that ext_tensor.stream was given for a place, or NULL. Borrowed. */
PyObject *stream_owner(ext_place place);

/* See _core.pyi. */
PyObject *swap_stream(PyObject *module, PyObject *args);
PyObject *keep_for_graph(PyObject *module, PyObject *args);

/* ---- arguments.c ---- */

/* Fills `given`, by param, and `*out`. */
int arguments_match(const ext_op *op, PyObject *const *args, Py_ssize_t count, PyObject *names,
                    PyObject **given, PyObject **out);

/* Fills `args`, with a room for each param, and gives their count. */
int arguments_read(py_call *call, PyObject *const *given, operand *rooms, ext_arg *args);

/* ---- infer.c ---- */

/* infer(op, arguments, algebra): the layouts of an op's tensors; see _core.pyi. */
PyObject *infer(PyObject *module, PyObject *args);

/* An int or a symbol, as a size; and a layout or a number, as a tensor. */
int64_t inference_size(struct py_inference *inference, PyObject *object);
ext_tensor *inference_operand(py_call *call, PyObject *object, operand *room);

/* Notes that a float attribute is a symbol. */
void inference_open_float(struct py_inference *inference, const param *attribute);

/* ---- output.c ---- */

/* Reads `out=`, with a room for each output. */
int outputs_read(py_call *call, PyObject *out, operand *rooms);

/* The first tensor of `out=`, or None. Borrowed. */
PyObject *outputs_first(PyObject *out);

/* The host's callbacks. */
ext_tensor **outputs_slots(ext_host *host, int output, int64_t count);
ext_status outputs_allocate(ext_host *host, const ext_tensor *layout, int output, int64_t entry,
                            void **data);

/* What the call returns. */
PyObject *outputs_pack(py_call *call);

/* ---- record.c ---- */

/* A call as one flat list of entries: its arguments and then its results, with lists spread out. */
typedef struct call_record {
  PyObject *entries, *marks; /* two lists */
  int list_count;
  Py_ssize_t lengths[MAX_PARAMS]; /* of the params that are lists */
} call_record;

/* Takes the arguments, with `defaults` for those that are left out. Release it even on failure. */
int record_start(call_record *record, const ext_op *op, PyObject *const *given, PyObject *defaults);

/* Takes what the kernel returned, and gives the call's kind: see torch/_plain_node.py. */
PyObject *record_finish(call_record *record, const ext_op *op, PyObject *results);

void record_release(call_record *record);

/* ---- op.c ---- */

/* function_of(op, module_name, doc, dispatch): an op as a builtin function. */
PyObject *function_of(PyObject *module, PyObject *args);

/* set_recorder(function, record, defaults): see _core.pyi. */
PyObject *set_recorder(PyObject *module, PyObject *args);

/* ---- library.c ---- */

PyObject *load_library(PyObject *module, PyObject *path);
PyObject *set_ambiguity(PyObject *module, PyObject *args); /* see _core.pyi */
PyObject *describe_builtins(PyObject *module, PyObject *unused);
const ext_op *op_of_capsule(PyObject *capsule);
PyObject *names_of_dtypes(dtype_set dtypes);

/* ---- bound.c ---- */

extern PyMethodDef bound_functions[]; /* see _core.pyi */

/* ---- watch.c ---- */

/* The function that allocates for every call, scratch too. NULL unless this process checks ops. */
extern PyObject *watcher;
PyObject *watcher_allocate(const py_call *call, const ext_tensor *layout, int output, int64_t entry,
                           void **data);

PyObject *watch(PyObject *module, PyObject *args);
PyObject *take_error(PyObject *module, PyObject *unused);
PyObject *view_bytes(PyObject *module, PyObject *args);
