/* What a bound op would give, for inputs that have only a dtype and a shape. */
#include <stdlib.h>

#include "bound/bound.h"
#include "bound/expressions.h"

typedef struct inquiry {
  ext_inference inference; /* first, so that its callbacks can find the rest */
  expression_graph graph;
  char complaint[ERROR_CAPACITY]; /* the graph's, which a failed check would overwrite */
  const ext_op *op;
  int reported; /* inputs and outputs so far */
  ext_form *outputs;
  int64_t room, output_count, returned_count;
} inquiry;

static void keep_complaint(inquiry *q) {
  if (q->graph.failure && !*q->complaint)
    snprintf(q->complaint, sizeof q->complaint, "%s", ext_last_error());
}

static int64_t answer(size_algebra *algebra, size_question question, int64_t a, int64_t b) {
  inquiry *q = (inquiry *)algebra;
  int64_t result = expression_answer(&q->graph, question, a, b);
  keep_complaint(q);
  return result;
}

static ext_text name_of(size_algebra *algebra, int64_t symbol) {
  return expression_name(&((inquiry *)algebra)->graph, symbol);
}

static bool is_open(const param *output, int ndim, int dim) {
  int spare = ndim - output->rule_count; /* the further dims that a `...` stands for */
  for (int r = 0; r < output->rule_count; r++) {
    int at = output->variadic != NONE && r > output->variadic ? r + spare : r;
    if (at == dim && output->rules[r].kind == DIM_OPEN) return true;
  }
  return false;
}

static void describe_output(inquiry *q, const param *p, const ext_tensor *tensor, ext_form *form) {
  *form = (ext_form){.name = p->name};
  if (!tensor) return;
  form->dtype = tensor->dtype;
  form->ndim = tensor->ndim;
  for (int d = 0; d < tensor->ndim; d++) {
    form->shape[d] = is_open(p, tensor->ndim, d) ? (ext_size){-1, NULL}
                                                 : expression_export(&q->graph, tensor->shape[d]);
  }
  keep_complaint(q);
}

static void report(ext_inference *inference, int64_t count, const param_value *tensors) {
  inquiry *q = (inquiry *)inference;
  int output = q->reported++ - q->op->input_count;
  for (int64_t k = 0; output >= 0 && k < count; k++, q->output_count++) {
    q->returned_count += output < op_returned_count(q->op);
    if (q->output_count >= q->room) continue;
    describe_output(q, &q->op->params[q->op->arg_count + output], tensors[k].tensor,
                    &q->outputs[q->output_count]);
  }
}

static ext_status describe_input(inquiry *q, const ext_form *form, ext_place place,
                                 ext_tensor *tensor) {
  static const int64_t no_strides[EXT_MAX_NDIM];
  int64_t shape[EXT_MAX_NDIM];
  for (int d = 0; d < form->ndim && d < EXT_MAX_NDIM; d++) {
    ext_size size = form->shape[d];
    if (size.expression ? !q->graph.algebra || !q->graph.algebra->combine : size.number < 0) {
      return ext_fail(EXT_INVALID_ARGUMENT, "dim %d is %s", d,
                      size.expression ? "an expression, but there is no algebra" : "negative");
    }
    shape[d] = expression_import(&q->graph, size);
  }
  EXT_TRY(q->graph.failure);
  return ext_host_describe(&q->inference, tensor, place, form->dtype, form->ndim, shape,
                           no_strides);
}

/* Fills `args`, by param, with tensors in `room`, and with lists of them in `entries`. */
static ext_status describe_inputs(inquiry *q, const ext_bound *bound, int count,
                                  const ext_form *forms, ext_tensor *room,
                                  const ext_tensor **entries, ext_arg *args) {
  for (int i = 0, previous = NONE; i < count; i++) {
    if (!forms[i].name) return ext_fail(EXT_INVALID_ARGUMENT, "input %d has no name", i);
    int index = bound_find_input(bound, forms[i].name);
    if (index == NONE) return ext_last_status();
    const param *p = &bound->op->params[index];
    if (args[index].name && !(p->is_list && index == previous)) {
      return ext_fail(EXT_WRONG_TYPE, "%s is given twice%s", p->name,
                      p->is_list ? "; a list's entries must be adjacent" : "");
    }
    if (describe_input(q, &forms[i], bound->place, &room[i]) != EXT_OK)
      return error_prefix(p->name);
    entries[i] = &room[i];
    if (index == previous) {
      args[index].count++;
    } else {
      args[index] = p->is_list ? ext_arg_list(p->name, EXT_ARG_TENSOR, 1, (const void *)&entries[i])
                               : ext_arg_tensor(p->name, entries[i]);
    }
    previous = index;
  }
  return EXT_OK;
}

static ext_status infer(inquiry *q, const ext_bound *bound, int count, const ext_form *forms,
                        ext_tensor *room) {
  ext_arg args[MAX_PARAMS] = {0};
  if (describe_inputs(q, bound, count, forms, room, (const ext_tensor **)(room + count), args))
    return bound_blame(bound);
  ext_status status = ext_host_infer(&q->inference, q->op, bound_merge(bound, args), args);
  if (q->graph.failure) return ext_fail(q->graph.failure, "%s: %s", q->op->name, q->complaint);
  if (status != EXT_OK || q->output_count == q->room || q->returned_count == q->room) return status;
  return ext_fail(EXT_INVALID_ARGUMENT, "%s: it has %lld outputs, but there is room for %lld",
                  q->op->name, (long long)q->returned_count, (long long)q->room);
}

ext_status ext_bound_infer(const ext_bound *bound, const ext_algebra *algebra, int input_count,
                           const ext_form *inputs, int output_count, ext_form *outputs) {
  if (!bound) return error_null(__func__, "the bound op");
  if (input_count < 0 || input_count > MAX_PARAMS * MAX_LIST_LENGTH || (input_count && !inputs))
    return ext_fail(EXT_INVALID_ARGUMENT, "%s: inputs is NULL, or its count is wrong", __func__);
  size_t bytes = (size_t)(input_count + 1) * (sizeof(ext_tensor) + sizeof(ext_tensor *));
  ext_tensor *room = malloc(bytes);
  if (!room) return error_no_memory(bytes);
  inquiry q = {.inference = {.algebra = {answer, name_of}, .report = report},
               .graph = {.algebra = algebra},
               .op = bound->op,
               .outputs = outputs,
               .room = outputs ? output_count : 0};
  ext_status status = infer(&q, bound, input_count, inputs, room);
  free(q.graph.nodes);
  free(room);
  return status;
}
