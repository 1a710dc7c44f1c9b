/* ext_bound_infer: finds the dtypes and shapes of a bound op's outputs without running it.
 *
 * It turns each ext_form into a tensor with no memory, and hands those to the dispatcher's
 * ext_host_infer. That calls back here for arithmetic on symbolic sizes, and to report the
 * outputs. */
#include <stdlib.h>

#include "bound/bound.h"
#include "bound/expressions.h"

/* The state of one inference. */
typedef struct infer_state {
  ext_inference inference; /* first, so that its callbacks can cast their pointer to this struct */
  expression_graph graph;
  char graph_error[ERROR_CAPACITY]; /* the message of the graph's failure */
  const ext_op *op;
  int reported; /* how many inputs and outputs have been reported so far */
  ext_form *outputs;
  int64_t capacity;       /* of `outputs` */
  int64_t output_count;   /* the tensors reported so far for all outputs */
  int64_t returned_count; /* the same without the `saved` outputs */
} infer_state;

/* Saves the message of the graph's first failure. A check that fails as a result would overwrite
 * it. */
static void save_graph_error(infer_state *state) {
  if (state->graph.failure && !*state->graph_error)
    snprintf(state->graph_error, sizeof state->graph_error, "%s", ext_last_error());
}

static int64_t answer(size_algebra *algebra, size_question question, int64_t a, int64_t b) {
  infer_state *state = (infer_state *)algebra;
  int64_t result = expression_answer(&state->graph, question, a, b);
  save_graph_error(state);
  return result;
}

static ext_text name_of(size_algebra *algebra, int64_t symbol) {
  return expression_name(&((infer_state *)algebra)->graph, symbol);
}

/* Whether a dim of an output is declared as `?`, so that only the kernel knows its size. */
static bool is_open_dim(const param *output, int ndim, int dim) {
  int spare = ndim - output->rule_count; /* the further dims that a `...` stands for */
  for (int r = 0; r < output->rule_count; r++) {
    int at = output->variadic != NONE && r > output->variadic ? r + spare : r;
    if (at == dim && output->rules[r].kind == DIM_OPEN) return true;
  }
  return false;
}

static void describe_output(infer_state *state, const param *declared, const ext_tensor *tensor,
                            ext_form *form) {
  *form = (ext_form){.name = declared->name};
  if (!tensor) return;
  form->dtype = tensor->dtype;
  form->ndim = tensor->ndim;
  for (int d = 0; d < tensor->ndim; d++) {
    form->shape[d] = is_open_dim(declared, tensor->ndim, d)
                         ? (ext_size){-1, NULL}
                         : expression_export(&state->graph, tensor->shape[d]);
  }
  save_graph_error(state);
}

/* Is called for each input and then each output, with the `count` tensors that it has. */
static void report(ext_inference *inference, int64_t count, const param_value *tensors) {
  infer_state *state = (infer_state *)inference;
  int output = state->reported++ - state->op->input_count;
  for (int64_t k = 0; output >= 0 && k < count; k++, state->output_count++) {
    state->returned_count += output < op_returned_count(state->op);
    if (state->output_count >= state->capacity) continue;
    describe_output(state, &state->op->params[state->op->arg_count + output], tensors[k].tensor,
                    &state->outputs[state->output_count]);
  }
}

static ext_status describe_input(infer_state *state, const ext_form *form, ext_place place,
                                 ext_tensor *tensor) {
  static const int64_t no_strides[EXT_MAX_NDIM];
  int64_t shape[EXT_MAX_NDIM];
  for (int d = 0; d < form->ndim && d < EXT_MAX_NDIM; d++) {
    ext_size size = form->shape[d];
    if (size.expression ? !state->graph.algebra || !state->graph.algebra->combine
                        : size.number < 0) {
      return ext_fail(EXT_INVALID_ARGUMENT, "dim %d is %s", d,
                      size.expression ? "an expression, but there is no algebra" : "negative");
    }
    shape[d] = expression_import(&state->graph, size);
  }
  EXT_TRY(state->graph.failure);
  return ext_host_describe(&state->inference, tensor, place, form->dtype, form->ndim, shape,
                           no_strides);
}

/* Fills in `args`, indexed by param, from the forms. `tensors` and `entries` each have room for
 * `count`: the tensors themselves, and the pointers to them that a list needs. */
static ext_status describe_inputs(infer_state *state, const ext_bound *bound, int count,
                                  const ext_form *forms, ext_tensor *tensors,
                                  const ext_tensor **entries, ext_arg *args) {
  for (int i = 0, previous = NONE; i < count; i++) {
    if (!forms[i].name) return ext_fail(EXT_INVALID_ARGUMENT, "input %d has no name", i);
    int index = bound_find_input(bound, forms[i].name);
    if (index == NONE) return ext_last_status();
    const param *declared = &bound->op->params[index];
    if (args[index].name && !(declared->is_list && index == previous)) {
      return ext_fail(EXT_WRONG_TYPE, "%s is given twice%s", declared->name,
                      declared->is_list ? "; a list's entries must be adjacent" : "");
    }
    if (describe_input(state, &forms[i], bound->place, &tensors[i]) != EXT_OK)
      return error_prefix(declared->name);
    entries[i] = &tensors[i];
    if (index == previous) {
      args[index].count++;
    } else {
      args[index] = declared->is_list
                        ? ext_arg_list(declared->name, EXT_ARG_TENSOR, 1, (const void *)&entries[i])
                        : ext_arg_tensor(declared->name, entries[i]);
    }
    previous = index;
  }
  return EXT_OK;
}

static ext_status infer(infer_state *state, const ext_bound *bound, int count,
                        const ext_form *forms, ext_tensor *tensors) {
  ext_arg args[MAX_PARAMS] = {0};
  if (describe_inputs(state, bound, count, forms, tensors, (const ext_tensor **)(tensors + count),
                      args))
    return bound_prefix_error(bound);
  ext_status status = ext_host_infer(&state->inference, state->op, bound_merge(bound, args), args);
  if (state->graph.failure)
    return ext_fail(state->graph.failure, "%s: %s", state->op->name, state->graph_error);
  if (status != EXT_OK || state->output_count == state->capacity ||
      state->returned_count == state->capacity)
    return status;
  return ext_fail(EXT_INVALID_ARGUMENT, "%s: it has %lld outputs, but there is room for %lld",
                  state->op->name, (long long)state->returned_count, (long long)state->capacity);
}

ext_status ext_bound_infer(const ext_bound *bound, const ext_algebra *algebra, int input_count,
                           const ext_form *inputs, int output_count, ext_form *outputs) {
  if (!bound) return error_null(__func__, "the bound op");
  if (input_count < 0 || input_count > MAX_PARAMS * MAX_LIST_LENGTH || (input_count && !inputs))
    return ext_fail(EXT_INVALID_ARGUMENT, "%s: inputs is NULL, or its count is wrong", __func__);
  size_t bytes = (size_t)(input_count + 1) * (sizeof(ext_tensor) + sizeof(ext_tensor *));
  ext_tensor *tensors = malloc(bytes);
  if (!tensors) return error_no_memory(bytes);
  infer_state state = {.inference = {.algebra = {answer, name_of}, .report = report},
                       .graph = {.algebra = algebra},
                       .op = bound->op,
                       .outputs = outputs,
                       .capacity = outputs ? output_count : 0};
  ext_status status = infer(&state, bound, input_count, inputs, tensors);
  free(state.graph.nodes);
  free(tensors);
  return status;
}
