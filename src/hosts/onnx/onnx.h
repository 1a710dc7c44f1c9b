/* The adapter for ONNX Runtime: a custom-op library that offers it every loaded op. docs/onnx.md
 * says how a node spells a call. ONNX Runtime calls us at three times:
 *
 *   when options are made   register.c lists the ops
 *   when a model loads      node.c reads a node, and shapes.c infers and checks its shapes
 *   in each Run             kernel.c runs the op */
#pragma once

#include <stdlib.h>
#include <string.h>

#include "dispatch/host.h"
#include "hosts/memory.h"
#include "hosts/onnx/ort_api.h"

/* The version of ONNX Runtime's API that we ask for, so nothing newer may be called. It is the
 * first that lets an op choose the type of a variadic output. */
enum { ONNX_API = 18 };

/* An op as one of ONNX Runtime's providers has it. It takes and gives any number of tensors of any
 * dtypes, so that the checks, and their messages, are our own. */
typedef struct onnx_op {
  OrtCustomOp callbacks; /* first, so that they can find the rest */
  const OrtApi *api;
  const ext_op *op;
  bool is_for_gpu;
  size_t settable_outputs; /* the most that the shape callback may set; see register.c */
} onnx_op;

/* Where to read a node's attributes: `info` while its kernel is being made, or `context` while its
 * shapes are being inferred. */
typedef struct onnx_source {
  const OrtApi *api;
  const OrtKernelInfo *info;
  const OrtShapeInferContext *context;
} onnx_source;

/* A call of an op, but for its tensors. Once read it never changes, so Runs may share it. */
typedef struct onnx_node {
  const OrtApi *api;
  const ext_op *op;
  ext_arg args[MAX_PARAMS]; /* every input, with its count, and then the attributes it gives */
  int arg_count;
  size_t input_count;
  host_block *blocks;
} onnx_node;

/* ---- values.c ---- */

/* Releases ONNX Runtime's status, and records it as this thread's failure if it is one. */
ext_status onnx_check(const OrtApi *api, OrtStatus *status);
#define ONNX_TRY(api, call) EXT_TRY(onnx_check(api, (api)->call))

/* Releases a status, and says whether it was a success. A failure is not recorded. */
bool onnx_succeeded(const OrtApi *api, OrtStatus *status);

/* NULL for EXT_OK, and otherwise this thread's latest failure. */
OrtStatus *onnx_status_of(const OrtApi *api, ext_status status);

/* Puts the op's name before a failure, as the runtime does. */
ext_status onnx_blame(const ext_op *op, ext_status status);

/* UNDEFINED for a dtype that ONNX Runtime has no tensors of. */
ONNXTensorElementDataType onnx_type_of(ext_dtype dtype);
ext_status onnx_check_output_dtype(const param *output, ext_dtype dtype);

typedef struct onnx_layout {
  ext_dtype dtype;
  int ndim;
  int64_t shape[EXT_MAX_NDIM];
} onnx_layout;

ext_status onnx_read_layout(const OrtApi *api, const OrtTensorTypeAndShapeInfo *info,
                            const char *label, onnx_layout *layout);

/* ---- attributes.c ---- */

bool onnx_has_attribute(onnx_source source, const char *name);

/* Reads the node's attribute `name` as the argument for `p`. If `p` is an input, the attribute is a
 * plain number in its place. The runtime checks its kind. */
ext_status onnx_read_attribute(onnx_source source, const char *name, const param *p,
                               host_block **blocks, ext_arg *arg);

/* ---- spelling.c ---- */

/* Fails if the node has an attribute whose name is one typo away from `name`. */
ext_status onnx_check_spelling(onnx_source source, const ext_op *op, const char *name);

/* ---- node.c ---- */

/* Free its blocks afterwards, on failure too. */
ext_status onnx_read_node(onnx_source source, const ext_op *op, size_t input_count,
                          onnx_node *node);

/* The param to which one of the node's inputs belongs. */
const param *onnx_input_param(const onnx_node *node, size_t index);

/* The `arg_count` arguments of a call on these tensors. */
void onnx_arguments(const onnx_node *node, const ext_tensor *const *inputs, ext_arg *args);

/* ---- infer.c ---- */

enum { ONNX_UNKNOWN = -1 }; /* a size, or a rank */

/* A node's tensors as the graph describes them. A size may be a symbol of base/size.h. */
typedef struct onnx_shapes {
  onnx_layout *inputs;
  int64_t symbol_count;
  const char **names; /* of each symbol, or "" */
  struct onnx_entries {
    int64_t count;
    onnx_layout *layouts;
  } outputs[MAX_PARAMS];
  host_block *blocks;
} onnx_shapes;

typedef enum onnx_verdict {
  ONNX_SHAPED,    /* the outputs are filled in, and hold for every Run */
  ONNX_UNDECIDED, /* too little is known */
  ONNX_UNLIKELY,  /* no size that was tried will do */
  ONNX_REFUSED,   /* none can, and this thread's latest failure says why */
} onnx_verdict;

onnx_verdict onnx_infer(const onnx_node *node, onnx_shapes *shapes);

/* NULL if the size is not one of the inputs' symbols. */
const char *onnx_symbol_name(const onnx_shapes *shapes, int64_t size);

/* ---- shapes.c ---- */

OrtStatus *onnx_infer_shapes(const OrtCustomOp *callbacks, OrtShapeInferContext *context);

/* Fails if the node's input types show that no Run of it can succeed. */
ext_status onnx_check_shapes(const onnx_node *node, const OrtKernelInfo *info, size_t output_count);

/* ---- scratch.c ---- */

/* What the nodes of a session share, on one GPU. */
typedef struct onnx_scratch onnx_scratch;

/* For a node of the CUDA provider. It also finds which GPU that node is on. */
ext_status onnx_scratch_open(const OrtApi *api, const OrtKernelInfo *info, onnx_scratch **scratch,
                             ext_place *gpu);
void onnx_scratch_close(onnx_scratch *scratch);

/* Memory for work on `stream`. `user` is any address that stands for one call. */
ext_status onnx_scratch_take(onnx_scratch *scratch, const void *user, void *stream, size_t bytes,
                             void **data);
void onnx_scratch_give_back(onnx_scratch *scratch, const void *user);

/* ---- kernel.c ---- */

OrtStatus *onnx_create_kernel(const OrtCustomOp *callbacks, const OrtApi *api,
                              const OrtKernelInfo *info, void **kernel);
OrtStatus *onnx_compute(void *kernel, OrtKernelContext *context);
void onnx_destroy_kernel(void *kernel);
