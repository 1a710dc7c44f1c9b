/* Internal: the C functions that ext_tensor/libtorch.hpp calls. That header is compiled into a
 * user's program, against its own libtorch. It only converts PyTorch's values to the structs below,
 * and the library does the rest. */
#ifndef EXT_TENSOR_DETAIL_LIBTORCH_BRIDGE_H
#define EXT_TENSOR_DETAIL_LIBTORCH_BRIDGE_H

#include <ext_tensor.h>

EXT_BEGIN_C

/* Calls `define` for each op of the latest library of each name. The strings last for that call. */
typedef void ext_torch_definer_(void *context, const ext_op *op, const char *library,
                                const char *name, const char *schema);
EXT_API ext_status ext_torch_list_ops_(ext_torch_definer_ *define, void *context);

/* A tensor of PyTorch's. Frozen. */
typedef struct ext_torch_tensor {
  void *data;
  ext_place place;
  int scalar_type; /* a c10::ScalarType */
  int ndim;
  const int64_t *shape, *strides;
} ext_torch_tensor;

/* What a call needs of PyTorch. Frozen. */
typedef struct ext_torch_caller {
  const int *scalar_types; /* by ext_dtype, or -1 */
  int dtype_count;
  void *stream; /* the current one on the tensors' GPU */
  /* Sets the `data` of an entry of an output, or for the output -1 of scratch. False on failure. */
  bool (*allocate)(struct ext_torch_caller *caller, ext_torch_tensor *tensor, int output,
                   int64_t entry);
} ext_torch_caller;

/* Runs an op on the arguments of its schema, by their names there, less those that are None. A
 * tensor is given as `as.list`, which points to ext_torch_tensor, and a dtype as a ScalarType. */
EXT_API ext_status ext_torch_call_(ext_torch_caller *caller, const ext_op *op, int arg_count,
                                   const ext_arg *args);

EXT_END_C

#endif
