/* Reads a node as a call: its attributes, and which of its inputs go to which param. */
#include <inttypes.h>

#include "hosts/onnx/onnx.h"

enum { UNSAID = -1 }; /* a count that the node leaves to be worked out */

static ext_text keyword(const param *input, const char *ending) {
  ext_text name;
  snprintf(name.chars, sizeof name.chars, "%s__%s", input->name, ending);
  return name;
}

static ext_status read_count(onnx_source source, const param *input, onnx_node *node,
                             int64_t *count) {
  static const param an_int = {.kind = PARAM_INT};
  ext_text name = keyword(input, "count");
  if (!onnx_has_attribute(source, name.chars)) {
    bool is_fixed = !input->optional && input->min_length == input->max_length;
    *count = is_fixed ? input->max_length : UNSAID;
    return EXT_OK;
  }
  ext_arg said;
  int64_t most = input->is_list ? input->max_length : 1;
  EXT_TRY(onnx_read_attribute(source, name.chars, &an_int, &node->blocks, &said));
  *count = said.as.integer;
  if (said.kind == EXT_ARG_INT && !said.is_list && *count >= 0 && *count <= most) return EXT_OK;
  return ext_fail(EXT_INVALID_ARGUMENT, "%s must be an int from 0 to %" PRId64, name.chars, most);
}

static ext_status read_input(onnx_source source, const param *input, onnx_node *node) {
  ext_arg *arg = &node->args[node->arg_count++];
  ext_text number = keyword(input, "number");
  if (op_is_pointwise(node->op) && onnx_has_attribute(source, number.chars))
    return onnx_read_attribute(source, number.chars, input, &node->blocks, arg);
  *arg = (ext_arg){input->name, EXT_ARG_TENSOR, input->is_list, 1, {NULL}};
  return input->is_list || input->optional ? read_count(source, input, node, &arg->count) : EXT_OK;
}

static int64_t tensors_in(const ext_arg *arg) {
  return arg->kind == EXT_ARG_TENSOR ? arg->count : 0;
}

static bool have_one_length(const param *a, const param *b) {
  return !a->optional && !b->optional && a->named_dim == b->named_dim;
}

/* A node's inputs are one flat list. Those that no stated count accounts for are divided among the
 * other params, if that can be done in only one way. */
static ext_status share_inputs(onnx_node *node) {
  const param *params = node->op->params, *first = NULL;
  int64_t left = (int64_t)node->input_count, sharers = 0;
  for (int i = 0; i < node->op->input_count; i++) {
    if (tensors_in(&node->args[i]) != UNSAID) left -= tensors_in(&node->args[i]);
  }
  for (int i = 0; i < node->op->input_count; i++) {
    if (tensors_in(&node->args[i]) != UNSAID) continue;
    if (first && left > 0 && !have_one_length(first, &params[i])) {
      return ext_fail(EXT_INVALID_ARGUMENT,
                      "the node must say how many of its inputs are %s, as the attribute %s",
                      params[i].name, keyword(&params[i], "count").chars);
    }
    first = &params[i];
    sharers++;
  }
  int64_t share = left > 0 && first ? left / sharers : 0;
  if (first && !first->is_list && share > 1) share = 1;
  for (int i = 0; i < node->op->input_count; i++) {
    if (tensors_in(&node->args[i]) == UNSAID) node->args[i].count = share;
  }
  if (left == share * sharers) return EXT_OK;
  return ext_fail(EXT_INVALID_ARGUMENT, "the node's %zu inputs don't fit \"%s\"", node->input_count,
                  node->op->def.inputs ? node->op->def.inputs : "");
}

ext_status onnx_read_node(onnx_source source, const ext_op *op, size_t input_count,
                          onnx_node *node) {
  *node = (onnx_node){.api = source.api, .op = op, .input_count = input_count};
  if (op->mistake) return ext_fail(EXT_RUNTIME_ERROR, "%s", op->mistake);
  for (int i = 0; i < op->input_count; i++) EXT_TRY(read_input(source, &op->params[i], node));
  EXT_TRY(share_inputs(node));
  for (int i = 0; i < op->input_count; i++) {
    if (!op->params[i].mutated || node->args[i].count == 0) continue;
    return ext_fail(EXT_INVALID_ARGUMENT,
                    "%s is written in place, which ONNX does not allow of an input",
                    op->params[i].name);
  }
  for (const param *p = op->params + op->input_count; p < op->params + op->arg_count; p++) {
    if (onnx_has_attribute(source, p->name)) {
      EXT_TRY(onnx_read_attribute(source, p->name, p, &node->blocks, &node->args[node->arg_count]));
      node->arg_count++;
    } else if (source.info) { /* it is slow, and a shape callback's failure is ignored */
      EXT_TRY(onnx_check_spelling(source, op, p->name));
    }
  }
  return EXT_OK;
}

const param *onnx_input_param(const onnx_node *node, size_t index) {
  int i = 0;
  for (int64_t end = 0; (end += tensors_in(&node->args[i])) <= (int64_t)index;) i++;
  return &node->op->params[i];
}

void onnx_arguments(const onnx_node *node, const ext_tensor *const *inputs, ext_arg *args) {
  for (int i = 0; i < node->arg_count; i++) {
    args[i] = node->args[i];
    if (args[i].kind != EXT_ARG_TENSOR || args[i].count == 0) continue;
    if (args[i].is_list) args[i].as.list = inputs;
    if (!args[i].is_list) args[i].as.tensor = *inputs;
    inputs += args[i].count;
  }
}
