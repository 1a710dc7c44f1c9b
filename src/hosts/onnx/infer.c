/* Runs an op's checks and shape rule on the symbolic sizes of an ONNX graph.
 *
 * A rule may ask whether two sizes are the same, as broadcasting does. PyTorch compiles again when
 * the answer changes, but here one shape must hold for every Run. So the rule is tried several
 * times: once with every answer "no", and then once for each question with that answer "yes". A
 * size on which these trials differ is reported as unknown. */
#include "hosts/onnx/onnx.h"

/* What a rule gets if it reads a symbolic size as a number. 5040 is large and has many divisors, so
 * it passes most checks. */
enum { ANY_SIZE = 5040 };

typedef struct trial {
  ext_inference inference; /* first, so that its callbacks can find the rest */
  const ext_op *op;
  onnx_shapes *shapes;
  int64_t next_symbol, questions;
  int64_t yes_to;  /* the question that this trial answers with yes, or NONE */
  int64_t same[2]; /* the sizes that it was about */
  int reported;    /* how many of the op's tensors have been reported */
  bool pinned, undecided;
} trial;

const char *onnx_symbol_name(const onnx_shapes *shapes, int64_t size) {
  uint64_t number = (uint64_t)size - (uint64_t)FIRST_SYMBOL;
  return number < (uint64_t)shapes->symbol_count ? shapes->names[number] : NULL;
}

static int64_t answer(size_algebra *algebra, size_question question, int64_t a, int64_t b) {
  trial *t = (trial *)algebra;
  switch (question) {
    case SIZE_MATCH: return true; /* each Run checks */
    case SIZE_PIN: return t->pinned = true, ANY_SIZE;
    case SIZE_SAME:
      if (t->questions++ != t->yes_to) return false;
      return t->same[0] = a, t->same[1] = b, true;
    default: return t->next_symbol++;
  }
}

static ext_text name_of(size_algebra *algebra, int64_t symbol) {
  const char *name = onnx_symbol_name(((trial *)algebra)->shapes, symbol);
  ext_text text;
  snprintf(text.chars, sizeof text.chars, "%s", name && *name ? name : "?");
  return text;
}

static bool agree(const trial *t, int64_t a, int64_t b) {
  return a == b || (a == t->same[0] && b == t->same[1]) || (a == t->same[1] && b == t->same[0]);
}

static void join(const trial *t, const ext_tensor *tensor, onnx_layout *layout) {
  if (!layout->dtype) {
    *layout = (onnx_layout){.dtype = tensor->dtype, .ndim = tensor->ndim};
    memcpy(layout->shape, tensor->shape, (size_t)tensor->ndim * sizeof *layout->shape);
  }
  if (layout->ndim != tensor->ndim) layout->ndim = ONNX_UNKNOWN;
  for (int d = 0; d < layout->ndim; d++) {
    int64_t size = layout->shape[d];
    bool is_computed = size < 0 && !onnx_symbol_name(t->shapes, size);
    if (t->pinned || is_computed || !agree(t, size, tensor->shape[d]))
      layout->shape[d] = ONNX_UNKNOWN;
  }
}

static void report(ext_inference *inference, int64_t count, const param_value *tensors) {
  trial *t = (trial *)inference;
  int output = t->reported++ - t->op->input_count;
  if (output < 0 || output >= op_returned_count(t->op) || count == 0 || !tensors[0].tensor) return;
  struct onnx_entries *entries = &t->shapes->outputs[output];
  if (!entries->layouts) {
    entries->count = count;
    entries->layouts = host_take_memory(&t->shapes->blocks, (size_t)count, sizeof(onnx_layout));
  }
  t->undecided |= !entries->layouts || entries->count != count;
  for (int64_t k = 0; k < count && !t->undecided; k++)
    join(t, tensors[k].tensor, &entries->layouts[k]);
}

static ext_status run_trial(trial *t, const onnx_node *node, ext_tensor *tensors,
                            const ext_arg *args) {
  t->next_symbol = FIRST_SYMBOL + t->shapes->symbol_count;
  t->questions = t->reported = 0;
  for (size_t i = 0; i < node->input_count; i++) {
    const onnx_layout *input = &t->shapes->inputs[i];
    EXT_TRY(ext_host_describe(&t->inference, &tensors[i], ext_cpu(), input->dtype, input->ndim,
                              input->shape, tensors[i].strides)); /* the row-major ones it sets */
  }
  return ext_host_infer(&t->inference, node->op, node->arg_count, args);
}

static bool gives_gradient_of(const ext_op *op, const param *input) {
  for (int i = op->arg_count; i < op->param_count; i++) {
    if (op->params[i].gradient_of == input - op->params) return true;
  }
  return false;
}

/* ONNX Runtime shows an unknown rank as 0. Gives such an input the least rank that is declared, and
 * says whether any may have a higher one. */
static bool widen_scalars(const onnx_node *node, onnx_shapes *shapes) {
  bool in_doubt = false;
  for (size_t i = 0; i < node->input_count; i++) {
    onnx_layout *input = &shapes->inputs[i];
    if (input->ndim > 0) continue;
    const param *p = onnx_input_param(node, i);
    if (p->broadcast) { /* it may have rank 0, and shapes nothing but its own gradient */
      in_doubt |= gives_gradient_of(node->op, p);
      continue;
    }
    in_doubt |= p->variadic != NONE;
    while (input->ndim < p->rule_count - (p->variadic != NONE)) {
      shapes->names[shapes->symbol_count] = "";
      input->shape[input->ndim++] = FIRST_SYMBOL + shapes->symbol_count++;
    }
  }
  return in_doubt;
}

/* Marks as unknown the sizes that only the kernel knows, and any that an unknown rank
 * may affect. */
static void forget(const param *output, bool in_doubt, onnx_layout *layout) {
  if (in_doubt && (output->variadic != NONE || output->broadcast)) layout->ndim = ONNX_UNKNOWN;
  for (int r = 0; r < output->rule_count && layout->ndim != ONNX_UNKNOWN; r++) {
    int d = r > output->variadic ? r + layout->ndim - output->rule_count : r;
    if (in_doubt || output->rules[r].kind == DIM_OPEN) layout->shape[d] = ONNX_UNKNOWN;
  }
}

onnx_verdict onnx_infer(const onnx_node *node, onnx_shapes *shapes) {
  const ext_op *op = node->op;
  ext_tensor *tensors = host_take_memory(&shapes->blocks, node->input_count, sizeof *tensors);
  const ext_tensor **inputs =
      host_take_memory(&shapes->blocks, node->input_count, sizeof(ext_tensor *));
  if (!tensors || !inputs) return ONNX_REFUSED;
  for (size_t i = 0; i < node->input_count; i++) inputs[i] = &tensors[i];
  ext_arg args[MAX_PARAMS];
  onnx_arguments(node, inputs, args);
  bool in_doubt = widen_scalars(node, shapes);

  trial t = {.inference = {.algebra = {answer, name_of}, .report = report},
             .op = op,
             .shapes = shapes,
             .yes_to = NONE};
  bool passed = run_trial(&t, node, tensors, args) == EXT_OK;
  int64_t questions = t.questions;
  while (++t.yes_to < questions) passed |= run_trial(&t, node, tensors, args) == EXT_OK;
  if (t.undecided || (!passed && (in_doubt || t.pinned))) return ONNX_UNDECIDED;
  if (!passed) return questions ? ONNX_UNLIKELY : ONNX_REFUSED;

  for (int i = 0; i < op_returned_count(op); i++) {
    for (int64_t k = 0; k < shapes->outputs[i].count; k++)
      forget(&op->params[op->arg_count + i], in_doubt, &shapes->outputs[i].layouts[k]);
  }
  return ONNX_SHAPED;
}
