/* For hosts, such as the Python extension, that are built and shipped with the library. These
 * symbols are exported for them alone, and are not part of the API. */
#pragma once

#include "dispatch/op.h"
#include "tensor/tensor.h"

/* A scalar follows the other operands: it goes with any place, and may be in the computing type. */
static inline bool op_takes_as_scalar(const ext_op *op, const ext_tensor *tensor) {
  return op_is_pointwise(op) && tensor->ndim == 0 && !place_is_gpu(tensor->place);
}

enum { HOST_SCRATCH = -1 };

/* What a host does for the length of one call. Any function but the first may be NULL. */
typedef struct ext_host {
  /* The `count` entries of output number `output`, as ext_op_call takes them; NULL on failure. It
   * is asked once for each output, in order, but for `saved` ones only if it `takes_saved`. */
  ext_tensor **(*slots)(struct ext_host *host, int output, int64_t count);
  /* Finds memory for `layout`, which is an entry of an output, or HOST_SCRATCH. The host keeps it,
   * and that slot stays NULL. */
  ext_status (*allocate)(struct ext_host *host, const ext_tensor *layout, int output, int64_t entry,
                         void **data);
  /* Around long work on the CPU, during which no other function is called. */
  void (*pause)(struct ext_host *host);
  void (*resume)(struct ext_host *host);
  bool takes_saved;
  bool allocates_cpu_scratch; /* which otherwise comes from malloc, as that is quicker */
  bool awaits_bad_values; /* a GPU kernel that may report one is waited for, and fails its call */
} ext_host;

EXT_API ext_status ext_host_call(ext_host *host, const ext_op *op, int arg_count,
                                 const ext_arg *args);

/* What a host does while it asks what an op would give. Any size or int may be its symbol. */
typedef struct ext_inference {
  size_algebra algebra;
  /* Called for each input, as the shape rule left it, and then for each output. An absent output
   * is NULL, and a `?` has no meaningful size. */
  void (*report)(struct ext_inference *inference, int64_t count, const param_value *tensors);
  /* The float attributes whose values are yet to come. If a shape rule reads one all the same, the
   * function is asked to fill it in. */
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

/* The latest library of a name, or NULL. */
EXT_API const ext_library *ext_host_library(const char *name);

/* Walks the latest library of each name, from NULL to NULL. */
EXT_API const ext_library *ext_host_next_library(const ext_library *library);

/* Follow `older` for the rest. */
EXT_API const ext_op *ext_host_newest_op(const ext_library *library);

/* Fill in a tensor that is valid while its source is, from a DLTensor or a versioned one. */
EXT_API ext_status ext_host_borrow(ext_tensor *tensor, const void *dltensor);
EXT_API ext_status ext_host_borrow_versioned(ext_tensor *tensor,
                                             const struct DLManagedTensorVersioned *managed);

/* The same from its parts. With neither strides nor data it has no memory, and no layout that a
 * result could follow. */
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
