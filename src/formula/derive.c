/* Works out the two directions of an op: what each computes, and what the gradient takes from the
 * forward in place of computing it again. */
#include <math.h>

#include "program.h"

bool *needed_by(const graph *g, const direction *d, int only) {
  bool *marks = NEW(g->source, bool, g->count);
  for (int i = 0; i < g->op->param_count; i++) {
    if (d->results[i] && (only == NONE || only == i)) marks[d->results[i]->id] = true;
  }
  for (const check *c = d->checks; c < d->checks + d->check_count; c++)
    marks[c->index->id] = marks[c->is_used->id] = true;
  mark_operands(g, marks);
  return marks;
}

static direction rewritten(graph *g, direction d, replacer *replace, void *context) {
  check *checks = NEW(g->source, check, d.check_count);
  start_rewriting(g);
  for (int i = 0; i < g->op->param_count; i++)
    d.results[i] = rewrite(g, d.results[i], replace, context);
  for (int i = 0; i < d.check_count; i++) {
    checks[i].name = d.checks[i].name;
    checks[i].index = rewrite(g, d.checks[i].index, replace, context);
    checks[i].is_used = rewrite(g, d.checks[i].is_used, replace, context);
  }
  d.checks = checks;
  return d;
}

/* Two rewrites that must wait until the gradient has been found. stop_gradient(x) becomes x, so
 * that the two share their terms. And `column < t`, which a mask or a target tests for every
 * element, becomes a comparison of 32-bit integers in place of 64-bit ones. */
static node *simplified(graph *g, node *n, void *context) {
  if (n->op == STOP_GRADIENT) return rewrite(g, n->operands[0], simplified, context);
  if (primitives[n->op].typing != COMPARES || !(primitives[n->op].flags & JUMPS)) return NULL;
  for (int side = 0; side < 2; side++) {
    node *other = n->operands[!side], *zero = integer_literal(g, 0);
    if (n->operands[side]->op != COLUMN || other->level == PER_ELEMENT) continue;
    node *sign = apply(g, COLUMN_AGAINST, rewrite(g, other, simplified, context), NULL, NULL);
    return apply(g, n->op, side ? zero : sign, side ? sign : zero, NULL);
  }
  return NULL;
}

/* A GPU's conversion to float8 clamps as it goes. If it need not also tell overflows, it takes
 * three instructions fewer, of the 17 that memory leaves time for. */
static node *stored_in(graph *g, const param *output, node *n) {
  const dtype_set dtypes = dtypes_of(g->op, output);
  const double largest = dtypes == FLOAT8_E4M3FN ? 448 : dtypes == FLOAT8_E5M2 ? 57344 : NAN;
  bool saturates = same(primitives[n->op].name, "clamp") && n->level == PER_ELEMENT &&
                   is_literal(n->operands[1], -largest) && is_literal(n->operands[2], largest);
  return saturates ? apply(g, SATURATED, n->operands[0], n->operands[2], NULL) : n;
}

/* Finds where a last bit matters: before a comparison, an integer, or the coarse steps of a float8.
 * Such terms must also come out the same in both directions, or no element would equal the max. */
static void mark_exact(graph *g, const direction *forward, const direction *backward) {
  const bool *in_forward = needed_by(g, forward, NONE), *in_backward = needed_by(g, backward, NONE);
  for (int i = 0; i < g->op->param_count; i++) {
    if (forward->results[i] && !(dtypes_of(g->op, &g->op->params[i]) & FLOATS))
      forward->results[i]->is_exact = true;
  }
  for (int id = g->count - 1; id >= 0; id--) {
    const node *n = g->nodes[id];
    for (int i = 0; (in_forward[id] || in_backward[id]) && i < 3 && n->operands[i]; i++) {
      n->operands[i]->is_exact |= n->is_exact || primitives[n->op].flags & JUMPS;
      n->operands[i]->is_contested |= n->is_contested || n->op == ROW_MAX || n->op == ROW_MIN;
    }
  }
}

/* What the gradient takes from the forward. */
typedef struct taking {
  direction *forward;
  const bool *in_forward;   /* by id, for the nodes that there were before the taking began */
  bool is_read[MAX_PARAMS]; /* the outputs that it reads */
} taking;

/* A row's reductions cost the forward a few bytes to save, and the gradient a pass to repeat. */
static node *with_forward_results(graph *g, node *n, void *context) {
  const taking *t = context;
  direction *forward = t->forward;
  bool is_result = (is_reduction(n) && n->op != ARGMAX) || n->op == SECOND_RESULT;
  if (is_result && n->type == TYPE_REAL && t->in_forward[n->id]) {
    forward->saved[forward->saved_count] = n;
    return leaf(
        g,
        (node){.op = SAVED, .index = forward->saved_count++, .type = TYPE_REAL, .level = PER_ROW});
  }
  for (int i = 0; i < g->op->param_count; i++) {
    if (t->is_read[i] && forward->results[i] == n) return load_tensor(g, LOAD, i);
  }
  return NULL;
}

static direction after_taking(graph *g, direction backward, taking *t) {
  t->forward->saved_count = 0;
  backward = rewritten(g, backward, with_forward_results, t);
  backward.saved_count = t->forward->saved_count;
  return backward;
}

static int whole_tensors_read(const graph *g, direction d) {
  const bool *needed = needed_by(g, &d, NONE);
  int count = 0;
  for (int id = 0; id < g->count; id++) {
    const node *n = g->nodes[id];
    count += needed[id] && n->op == LOAD && n->level == PER_ELEMENT &&
             g->op->params[n->index].shape != SHAPE_COLUMNS;
  }
  return count;
}

/* An output holds its node exactly only if the formula itself rounds it, as in y = T(a + b). */
static bool holds_its_node(graph *g, const param *output, const node *n) {
  int dtype = output->variable == NONE ? __builtin_ctz(output->dtypes) : 0;
  return n->op == ROUND && n->level == PER_ELEMENT &&
         n->operands[1] == dtype_node(g, output->variable, dtype);
}

/* An output is read in place of the inputs that it is made of, where that means fewer tensors. */
static direction reading_least(graph *g, direction *forward, direction backward) {
  taking best = {.forward = forward, .in_forward = needed_by(g, forward, NONE)};
  forward->saved = NEW(g->source, node *, g->count);
  int least = whole_tensors_read(g, after_taking(g, backward, &best));
  for (int i = 0; i < g->op->param_count; i++) {
    if (!forward->results[i] || !holds_its_node(g, &g->op->params[i], forward->results[i]))
      continue;
    best.is_read[i] = true;
    int count = whole_tensors_read(g, after_taking(g, backward, &best));
    best.is_read[i] = count < least;
    least = count < least ? count : least;
  }
  return after_taking(g, backward, &best);
}

/* Two tensors that are each declared `T | float32` may have different dtypes in one call. */
static bool can_share_gradient(const param *a, const param *b) {
  return has_one_dtype(a) && a->variable == b->variable && a->dtypes == b->dtypes &&
         a->shape == b->shape && !a->optional && !b->optional && !a->broadcast && !b->broadcast;
}

/* Notes each gradient that is the incoming one, or the same as an earlier input's. */
static void find_equal_gradients(graph *g, direction *backward) {
  const signature *op = g->op;
  for (int i = 0; i < op->param_count; i++) {
    const node *gradient = backward->results[i];
    if (!gradient) continue;
    int other =
        gradient->op == LOAD_GRADIENT && outputs_with_gradients(op) == 1 ? gradient->index : i;
    for (int j = 0; other == i && j < i; j++) {
      if (backward->results[j] == gradient && !backward->same_as[j] &&
          can_share_gradient(&op->params[i], &op->params[j]))
        other = j;
    }
    if (other != i && can_share_gradient(&op->params[i], &op->params[other]))
      backward->same_as[i] = op->params[other].name;
  }
}

bool derive(graph *g, node **results, direction *forward, direction *backward) {
  const signature *op = g->op;
  *forward = (direction){.name = op->name};
  memcpy((void *)forward->results, (const void *)results, sizeof forward->results);
  forward->check_count = find_checks(g, results, &forward->checks);

  direction gradient = {.name = text_of(g->source, "%s_grad", op->name),
                        .is_gradient = true,
                        .checks = forward->checks,
                        .check_count = forward->check_count};
  if (outputs_with_gradients(op) > 0) differentiate(g, results, gradient.results);
  *forward = rewritten(g, *forward, simplified, NULL);
  gradient = rewritten(g, gradient, simplified, NULL);
  for (int i = 0; i < op->param_count; i++) {
    if (results[i]) forward->results[i] = stored_in(g, &op->params[i], forward->results[i]);
  }
  mark_exact(g, forward, &gradient);

  bool has_any = false;
  for (int i = 0; i < op->param_count; i++) has_any |= gradient.results[i] != NULL;
  if (!has_any) return false;
  *backward = reading_least(g, forward, gradient);
  find_equal_gradients(g, backward);
  return true;
}
