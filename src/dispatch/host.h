/* The interface for hosts: the Python extension, and the adapters for ONNX Runtime, XLA and
 * libtorch.
 *
 * A host fills in an ext_host, wraps its own tensors with ext_host_wrap, and calls ext_host_call.
 * Through the callbacks, outputs and scratch come from the host's own allocator. To learn an op's
 * output shapes without running it, a host calls ext_host_infer instead.
 *
 * Hosts are built and shipped with the library. So these symbols are exported, but are not part of
 * the API, and may change in any release. */
#pragma once

#include "declaration/op.h"
#include "library/registry.h"
#include "tensor/tensor.h"

/* A pointwise op takes a rank-0 CPU tensor as a scalar. It may then go with operands on any place,
 * and may be float32 beside 16-bit floats. */
static inline bool op_takes_as_scalar(const ext_op *op, const ext_tensor *tensor) {
  return op_is_pointwise(op) && tensor->ndim == 0 && !place_is_gpu(tensor->place);
}

enum { HOST_SCRATCH = -1 }; /* in place of an output's number */

/* What a host does for the length of one call. Any function but the first may be NULL. */
typedef struct ext_host {
  /* Says where output number `output` goes. It gives an array of `count` entries, each a tensor to
   * write into, NULL for a new one, or EXT_UNWANTED; or NULL on failure. It is called once for each
   * output, in order, and for a `saved` one only if `takes_saved` is set. */
  ext_tensor **(*destinations)(struct ext_host *host, int output, int64_t count);
  /* Finds memory for `layout`, which is an entry of an output, or HOST_SCRATCH. The host owns it,
   * so that entry's destination stays NULL. */
  ext_status (*allocate)(struct ext_host *host, const ext_tensor *layout, int output, int64_t entry,
                         void **data);
  /* Called around long work on the CPU, so that Python can release its lock. No other function is
   * called in between. */
  void (*pause)(struct ext_host *host);
  void (*resume)(struct ext_host *host);
  bool takes_saved;
  bool allocates_cpu_scratch; /* which otherwise comes from malloc, as that is quicker */
  bool awaits_bad_values;     /* wait for a GPU kernel that may report one, and fail this call */
} ext_host;

EXT_API ext_status ext_host_call(ext_host *host, const ext_op *op, int arg_count,
                                 const ext_arg *args);

/* What a host does while it asks what an op would give. Any size or int may be its symbol. */
typedef struct ext_inference {
  size_algebra algebra;
  /* Called for each input, as the shape rule left it, and then for each output. An absent output
   * is NULL, and a `?` has no meaningful size. */
  void (*report)(struct ext_inference *inference, int64_t count, const param_value *tensors);
  /* The float attributes whose values the host will know only at run time. If a shape rule reads
   * one anyway, `pin_floats` is asked to fill it in. */
  param_set open_floats;
  void (*pin_floats)(struct ext_inference *inference, int param, int64_t count,
                     param_value *values);
} ext_inference;

/* Fills in an argument for ext_host_infer, which runs all of a call but its kernel. */
EXT_API ext_status ext_host_describe(ext_inference *inference, ext_tensor *tensor, ext_place place,
                                     ext_dtype dtype, int ndim, const int64_t *shape,
                                     const int64_t *strides);
EXT_API ext_status ext_host_infer(ext_inference *inference, const ext_op *op, int arg_count,
                                  const ext_arg *args);

/* The op's schema in PyTorch, which the caller frees; NULL on failure. */
EXT_API char *ext_host_torch_schema(const ext_op *op);

/* Fill in a tensor that is valid while its source is, from a DLTensor or a versioned one. */
EXT_API ext_status ext_host_borrow(ext_tensor *tensor, const void *dltensor);
EXT_API ext_status ext_host_borrow_versioned(ext_tensor *tensor,
                                             const struct DLManagedTensorVersioned *managed);

/* The same from its parts. With neither strides nor data, it is only a shape, as a `shape` input
 * may be. Its strides are then 0, so that no result takes its layout. */
EXT_API ext_status ext_host_wrap(ext_tensor *tensor, ext_place place, ext_dtype dtype, int ndim,
                                 const int64_t *shape, const int64_t *strides, void *data);

/* The current stream of a place, which is checked. */
EXT_API ext_status ext_host_stream(ext_place place, void **stream);

/* A GPU's name and compute capability. If there is no such GPU, the failure says why. */
EXT_API ext_status ext_host_describe_gpu(int index, ext_text *name, int *architecture);

/* The GPU code in an op's library, as "sm_80, compute_90"; or "" if it has none. */
EXT_API ext_text ext_host_gpu_code(const ext_op *op);

/* Fails, and says how to rebuild, unless that code suits a GPU of this compute capability. */
EXT_API ext_status ext_host_check_gpu_code(const ext_op *op, int architecture);

/* Whether a stream of a GPU is being captured in a CUDA graph. */
EXT_API bool ext_host_is_captured(ext_place gpu, void *stream);

/* If the current stream is being captured, its graph keeps the tensor's memory alive. */
EXT_API ext_status ext_host_keep_for_graph(const ext_tensor *tensor);

/* Copies bytes from a place to the CPU, once the current stream has got that far. */
EXT_API ext_status ext_host_fetch(void *to, const void *from, ext_place place, size_t bytes);

/* For a host that is about to shut down, after which no thread of ours may call its deleters.
 * Prints each bad value of a GPU that nothing has raised, and says whether there was any. */
EXT_API bool ext_host_finish(void);
