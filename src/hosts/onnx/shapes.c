/* Tells ONNX Runtime a node's output types, and checks a node when its model is loaded. */
#include <stdatomic.h>
#include <time.h>

#include "hosts/onnx/onnx.h"

static ext_status make_room(const onnx_node *node, onnx_shapes *shapes) {
  shapes->inputs = host_take_memory(&shapes->blocks, node->input_count, sizeof *shapes->inputs);
  shapes->names =
      host_take_memory(&shapes->blocks, node->input_count * EXT_MAX_NDIM, sizeof(char *));
  return shapes->inputs && shapes->names ? EXT_OK : EXT_OUT_OF_MEMORY;
}

static ext_status find_symbol(onnx_shapes *shapes, const char *name, int64_t *size) {
  int64_t number = *name ? 0 : shapes->symbol_count;
  while (number < shapes->symbol_count && !same_name(shapes->names[number], name)) number++;
  *size = FIRST_SYMBOL + number;
  if (number < shapes->symbol_count) return EXT_OK;
  size_t bytes = strlen(name) + 1;
  char *kept = host_take_memory(&shapes->blocks, bytes, 1);
  if (kept) shapes->names[shapes->symbol_count++] = memcpy(kept, name, bytes);
  return kept ? EXT_OK : EXT_OUT_OF_MEMORY;
}

static ext_status read_input(const OrtApi *api, const OrtTensorTypeAndShapeInfo *info,
                             const char *label, onnx_shapes *shapes, size_t index) {
  onnx_layout *input = &shapes->inputs[index];
  const char *names[EXT_MAX_NDIM];
  EXT_TRY(onnx_read_layout(api, info, label, input));
  ONNX_TRY(api, GetSymbolicDimensions(info, names, (size_t)input->ndim));
  for (int d = 0; d < input->ndim; d++) {
    if (input->shape[d] < 0) EXT_TRY(find_symbol(shapes, names[d], &input->shape[d]));
  }
  return EXT_OK;
}

/* ---- The shape callback ---- */

/* A unique name for an unknown size. ONNX Runtime requires one, and assumes that sizes of one name
 * are equal. It must also differ from any that an earlier process saved in the model. */
static ext_text new_name(void) {
  static atomic_ulong serial;
  ext_text name;
  snprintf(name.chars, sizeof name.chars, "unknown_%lx_%lu", (unsigned long)time(NULL), ++serial);
  return name;
}

static ext_status describe(const OrtApi *api, const onnx_shapes *shapes, const onnx_layout *layout,
                           OrtTensorTypeAndShapeInfo *info) {
  int64_t sizes[EXT_MAX_NDIM];
  const char *names[EXT_MAX_NDIM];
  ext_text made[EXT_MAX_NDIM];
  for (int d = 0; d < layout->ndim; d++) {
    sizes[d] = ext_max(layout->shape[d], -1);
    names[d] = sizes[d] < 0 ? onnx_symbol_name(shapes, layout->shape[d]) : "";
    if (sizes[d] >= 0 || (names[d] && *names[d])) continue;
    made[d] = new_name();
    names[d] = made[d].chars;
  }
  ONNX_TRY(api, SetTensorElementType(info, onnx_type_of(layout->dtype)));
  ONNX_TRY(api, SetDimensions(info, sizes, (size_t)layout->ndim));
  return onnx_check(api, api->SetSymbolicDimensions(info, names, (size_t)layout->ndim));
}

/* ONNX Runtime takes no dtype without a rank. Such an output keeps what the graph says of it. */
static bool set_output(const onnx_op *op, OrtShapeInferContext *context, const onnx_shapes *shapes,
                       const onnx_layout *layout, size_t index) {
  const OrtApi *api = op->api;
  OrtTensorTypeAndShapeInfo *info;
  if (layout->ndim == ONNX_UNKNOWN || !onnx_type_of(layout->dtype)) return true;
  if (index >= op->settable_outputs) return false;
  if (!onnx_succeeded(api, api->CreateTensorTypeAndShapeInfo(&info))) return false;
  bool is_set =
      describe(api, shapes, layout, info) == EXT_OK &&
      onnx_succeeded(api, api->ShapeInferContext_SetOutputTypeShape(context, index, info));
  api->ReleaseTensorTypeAndShapeInfo(info);
  return is_set;
}

static void set_outputs(const onnx_op *op, OrtShapeInferContext *context,
                        const onnx_shapes *shapes) {
  size_t index = 0;
  for (int i = 0; i < op_returned_count(op->op); i++) {
    for (int64_t k = 0; k < shapes->outputs[i].count; k++)
      set_output(op, context, shapes, &shapes->outputs[i].layouts[k], index++);
  }
}

static ext_dtype guess_dtype(const onnx_node *node, const onnx_shapes *shapes,
                             const param *output) {
  const ext_op *op = node->op;
  for (size_t i = 0; param_follows_precision(output) && i < node->input_count; i++) {
    if (shapes->inputs[i].dtype == EXT_FLOAT64) return EXT_FLOAT64;
  }
  if (output->type_variable == NONE) return (ext_dtype)__builtin_ctzll(output->dtypes);
  for (int i = op->input_count; i < op->arg_count; i++) {
    if (op->params[i].type_variable == output->type_variable) return EXT_NO_DTYPE;
  }
  for (size_t i = 0; i < node->input_count; i++) {
    ext_dtype dtype = shapes->inputs[i].dtype;
    if (op->type_variables[output->type_variable].dtypes & dtype_bit(dtype)) return dtype;
  }
  return EXT_NO_DTYPE;
}

/* ONNX Runtime ignores this callback's failure, and would only complain that output types are
 * missing. So we guess them. It then goes on to make the kernel, which reports the real cause. */
static void guess_outputs(const onnx_op *op, OrtShapeInferContext *context, const onnx_node *node,
                          const onnx_shapes *shapes) {
  const param *params = op->op->params;
  int64_t spare = node->input_count ? shapes->inputs[0].ndim - params[0].rule_count : 0;
  size_t index = 0;
  const param *end = params + op->op->param_count - op->op->saved_count;
  for (const param *p = params + op->op->arg_count; p < end; p++) {
    onnx_layout guess = {.dtype = guess_dtype(node, shapes, p)};
    guess.ndim =
        (int)ext_min(p->rule_count + (p->variadic != NONE ? ext_max(spare, -1) : 0), EXT_MAX_NDIM);
    memset(guess.shape, ONNX_UNKNOWN, sizeof guess.shape);
    for (int64_t k = 0; k < (p->is_list ? p->max_length : 1); k++) {
      if (!set_output(op, context, shapes, &guess, index++)) return;
    }
  }
}

static ext_status infer_shapes(const onnx_op *op, OrtShapeInferContext *context, onnx_node *node,
                               onnx_shapes *shapes) {
  const OrtApi *api = op->api;
  size_t count;
  ONNX_TRY(api, ShapeInferContext_GetInputCount(context, &count));
  ext_status read = onnx_read_node((onnx_source){api, .context = context}, op->op, count, node);
  EXT_TRY(make_room(node, shapes));
  for (size_t i = 0; i < count; i++) {
    OrtTensorTypeAndShapeInfo *info; /* which the context keeps */
    ONNX_TRY(api, ShapeInferContext_GetInputTypeShape(context, i, &info));
    EXT_TRY(read_input(api, info, "", shapes, i));
  }
  onnx_verdict verdict = read == EXT_OK ? onnx_infer(node, shapes) : ONNX_REFUSED;
  if (verdict == ONNX_SHAPED) {
    set_outputs(op, context, shapes);
  } else if (verdict != ONNX_UNDECIDED && !op->op->mistake) {
    guess_outputs(op, context, node, shapes);
  }
  return EXT_OK;
}

OrtStatus *onnx_infer_shapes(const OrtCustomOp *callbacks, OrtShapeInferContext *context) {
  onnx_node node = {0};
  onnx_shapes shapes = {0};
  infer_shapes((const onnx_op *)callbacks, context, &node, &shapes);
  host_free_memory(node.blocks);
  host_free_memory(shapes.blocks);
  return NULL; /* success, since ONNX Runtime would leak a failure's status */
}

/* ---- The check ---- */

static ext_status read_inputs(const onnx_node *node, const OrtKernelInfo *info,
                              onnx_shapes *shapes) {
  const OrtApi *api = node->api;
  ext_status status = make_room(node, shapes);
  for (size_t i = 0; i < node->input_count && status == EXT_OK; i++) {
    OrtTypeInfo *type;
    const OrtTensorTypeAndShapeInfo *tensor;
    ONNX_TRY(api, KernelInfo_GetInputTypeInfo(info, i, &type));
    status = onnx_check(api, api->CastTypeInfoToTensorInfo(type, &tensor));
    if (status == EXT_OK)
      status = read_input(api, tensor, onnx_input_param(node, i)->name, shapes, i);
    api->ReleaseTypeInfo(type);
  }
  return status;
}

static ext_status check_outputs(const ext_op *op, const onnx_shapes *shapes, size_t room) {
  size_t count = 0;
  for (int i = 0; i < op_returned_count(op); i++) {
    const struct onnx_entries *entries = &shapes->outputs[i];
    count += (size_t)entries->count;
    if (entries->count)
      EXT_TRY(onnx_check_output_dtype(&op->params[op->arg_count + i], entries->layouts->dtype));
  }
  if (count == room) return EXT_OK;
  return ext_fail(EXT_INVALID_ARGUMENT, "the node has %zu outputs, but the op gives %zu", room,
                  count);
}

ext_status onnx_check_shapes(const onnx_node *node, const OrtKernelInfo *info,
                             size_t output_count) {
  onnx_shapes shapes = {0};
  ext_status status = onnx_blame(node->op, read_inputs(node, info, &shapes));
  onnx_verdict verdict = status == EXT_OK ? onnx_infer(node, &shapes) : ONNX_UNDECIDED;
  if (verdict == ONNX_REFUSED) status = ext_last_status();
  if (verdict == ONNX_SHAPED)
    status = onnx_blame(node->op, check_outputs(node->op, &shapes, output_count));
  host_free_memory(shapes.blocks);
  return status;
}
