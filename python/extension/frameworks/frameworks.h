/* The second layer (see extension.h): what we ask of the frameworks whose arrays an op takes.
 *
 * Each framework has an *adapter*, a small Python module such as ext_tensor/_numpy.py, and
 * adapter.c calls its functions. PyTorch has C code as well, because there a whole call should cost
 * about a microsecond. */
#pragma once

#include "support/support.h"

/* ---- torch_native.c ---- */

/* Looks up PyTorch's functions, given what native_layout in _torch_private.py returned. The other
 * native_ functions may be called only once it has set native_is_ready. */
int native_load(PyObject *given);
extern bool native_is_ready;

/* Whether a mode, a torch.func transform or a tracer is active on this thread. */
bool native_is_intercepted(void);
bool native_is_profiling(void);

typedef struct native_facts {
  bool is_ordinary; /* strided, on the CPU or a GPU, and not lazily negated or conjugated */
  bool is_on_gpu, needs_gradient;
  ext_dtype dtype;
} native_facts;

/* For this and the next, `object` must be a plain tensor: see torch_adapter_if_plain. */
native_facts native_facts_of(PyObject *object);

/* Describes an ordinary tensor that has memory. For any other it returns false, with no
 * exception. */
bool native_describe(PyObject *object, ext_tensor *described);

/* ---- torch.c ---- */

/* Looks up what this file needs in an adapter, if that is PyTorch's; otherwise it does nothing.
 * Until then, no object is recognised as PyTorch's. */
int torch_load(PyObject *adapter);
bool adapter_is_torch(PyObject *adapter);

/* PyTorch's adapter, borrowed, if the object is a *plain* tensor: a torch.Tensor or a Parameter,
 * and not of any other subclass. Otherwise NULL, with no exception. This only compares two
 * pointers. */
PyObject *torch_adapter_if_plain(PyObject *object);

/* Makes torch_native.c ready, unless that has been tried. It needs a plain tensor to examine, and
 * we can't create one for it, as a tracer might record that. */
int torch_try_native(PyObject *example);

/* The dtype that a torch.dtype stands for. EXT_NO_DTYPE for one that we lack, or any other
 * object. */
ext_dtype torch_dtype_of(PyObject *object);

/* Describes a PyTorch tensor in `*tensor`, which is valid while the object lives.
 *
 * The memory of a lazily negated or conjugated tensor does not hold its values. Then `*resolved` is
 * set to a new tensor that does, which the caller must release, and that one is described. If
 * `resolved` is NULL, such a tensor is refused. */
int torch_borrow(PyObject *object, ext_tensor *tensor, PyObject **resolved);

/* As adapter_allocate. `shape` and `strides` are those of `wanted`, as tuples. */
PyObject *torch_allocate(PyObject *like, const ext_tensor *wanted, PyObject *shape,
                         PyObject *strides, void **data);

/* Increments a tensor's version counter, by which autograd detects writes. */
int torch_note_write(PyObject *object);

/* PyTorch's current stream on a GPU. */
int torch_stream(ext_place gpu, void **stream);

/* If `*stream` is the legacy default stream and PyTorch is capturing a CUDA graph, changes it to
 * PyTorch's stream. Otherwise work on our own tensors would run once and be missing from the graph.
 * It may be called before torch_load. */
int torch_follow_capture(ext_place gpu, void **stream);

/* Reasons why PyTorch must see a call. Those that return an int give 1, 0 or -1. */
int torch_lacks_plain_memory(PyObject *object); /* such as a meta or sparse tensor */
int torch_is_autocasting(void);
bool torch_is_in_forward_mode(void); /* if not, no tensor has a tangent */
int torch_has_tangent(PyObject *object);
int torch_needs_gradient(PyObject *object);

/* An Unread (see _torch.py) is the shape, dtype and device of a tensor. A backward passes one in
 * place of a tensor whose values the gradient op does not read. */
bool torch_is_unread(PyObject *object);
int torch_describe_unread(PyObject *object, ext_tensor *tensor);

/* Returns 1, or 0 for an Unread that only the dispatcher can take: it has symbolic sizes, or its
 * device is neither the CPU nor CUDA. */
int torch_place_of_unread(PyObject *object, ext_place *place);

/* Begin and end an event of PyTorch's profiler, around a call. The second steals both of its
 * arguments and returns `result`, which is NULL if the call failed. */
PyObject *torch_begin_event(const ext_op *op, PyObject *arguments);
PyObject *torch_end_event(PyObject *event, PyObject *result);

/* ---- adapter.c ---- */

/* The adapter of the object's framework, or None if we know none for its type. Borrowed. */
PyObject *adapter_of(PyObject *object);

/* Whether the framework is tracking the object's gradient. For PyTorch, use
 * torch_needs_gradient. */
int adapter_needs_gradient(PyObject *adapter, PyObject *object);

/* Whether a call with this object must be handed to its adapter's `call`. That holds for all of
 * JAX's objects, and for one whose gradient is being tracked. */
int adapter_takes_call(PyObject *adapter, PyObject *object);

/* Sets `*stream` to the framework's current stream. With None for `adapter` it is left as it is,
 * except as torch_follow_capture says. */
int adapter_stream(PyObject *adapter, ext_place gpu, void **stream);

/* The object to ask for a capsule: this one, unless the adapter's `exportable` gives another. */
PyObject *adapter_exportable(PyObject *adapter, PyObject *object);

/* Asks an array on `place` for a capsule whose data is ready on our current stream. */
PyObject *adapter_request_capsule(PyObject *adapter, PyObject *producer, ext_place place);

/* A new array of the framework, with the dtype, shape and strides of `layout`, on the place of the
 * array `like`. `*data` is set to its address. */
PyObject *adapter_allocate(PyObject *adapter, PyObject *like, const ext_tensor *layout,
                           void **data);

/* The same for a kernel's scratch memory on a GPU, which lasts as long as the returned object. */
PyObject *adapter_scratch(PyObject *adapter, PyObject *like, const ext_tensor *layout, void **data);

/* Increments the object's version counter, if its framework keeps one. */
int adapter_note_write(PyObject *adapter, PyObject *object);

/* ---- stream.c ---- */

/* A period during which a framework's stream is the runtime's current stream. Start it zeroed. */
typedef struct stream_scope {
  ext_place place; /* the GPU that was entered, or the CPU if none was */
  void *previous_stream;
} stream_scope;

/* Makes the framework's stream on `place` current, until stream_leave. For the CPU both do
 * nothing. */
int stream_enter(stream_scope *scope, PyObject *adapter, ext_place place);
ext_status stream_leave(stream_scope *scope);

/* Brackets a copy, a cast or an allocation of our own tensors, from one place to another. The work
 * runs on the stream that an op on those tensors would use, with the GIL released. */
typedef struct tensor_work {
  stream_scope scope;
  PyThreadState *paused;
} tensor_work;

int tensor_work_begin(tensor_work *work, ext_place from, ext_place to);
void tensor_work_end(tensor_work *work);

/* ext_tensor_copy_to, between those two. If it returns NULL, call raise_last_error. */
ext_tensor *tensor_copy_on_stream(const ext_tensor *tensor, ext_place place);

/* The stream object that this thread's ext_tensor.stream was given for a place, borrowed. NULL,
 * with no exception, if there is none. */
PyObject *stream_owner(ext_place place);

/* The module's function of that name. */
PyObject *swap_stream(PyObject *module, PyObject *args);
