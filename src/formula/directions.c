/* Makes the two directions of an op, its forward and its gradient. After differentiating, it
 * simplifies both, marks the terms whose last bit matters, and decides what the gradient takes from
 * the forward in place of computing it again. */
#include <math.h>

#include "program.h"

bool *needed_by(const graph *g, const direction *d, int only) {
  bool *marks = NEW(g->source, bool, g->count);
  for (int i = 0; i < g->op->param_count; i++) {
    if (d->results[i] && (only == NONE || only == i)) marks[d->results[i]->id] = true;
  }
  for (const index_check *c = d->checks; c < d->checks + d->check_count; c++)
    marks[c->index->id] = marks[c->is_used->id] = true;
  mark_operands(g, marks);
  return marks;
}

/* A direction with `rewrite` applied to all its results and checks. */
static direction rewritten(graph *g, direction d, replacer *replace, void *context) {
  index_check *checks = NEW(g->source, index_check, d.check_count);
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
  if (primitives[n->op].typing != COMPARES || !(primitives[n->op].flags & DISCONTINUOUS))
    return NULL;
  for (int side = 0; side < 2; side++) {
    node *other = n->operands[!side], *zero = integer_literal(g, 0);
    if (n->operands[side]->op != COLUMN || other->level == PER_ELEMENT) continue;
    node *sign = apply(g, COLUMN_AGAINST, rewrite(g, other, simplified, context), NULL, NULL);
    return apply(g, n->op, side ? zero : sign, side ? sign : zero, NULL);
  }
  return NULL;
}

/* Turns a clamp to the range of a float8 output into SATURATED. A GPU's conversion to float8 clamps
 * anyway, and need not then detect overflow. That saves three instructions for each element, of the
 * 17 that it has time for at the speed of memory. */
static node *saturate_if_clamped(graph *g, const param *output, node *n) {
  const dtype_set dtypes = dtypes_of(g->op, output);
  const double largest = dtypes == FLOAT8_E4M3FN ? 448 : dtypes == FLOAT8_E5M2 ? 57344 : NAN;
  bool saturates = same(primitives[n->op].name, "clamp") && n->level == PER_ELEMENT &&
                   is_literal(n->operands[1], -largest) && is_literal(n->operands[2], largest);
  return saturates ? apply(g, SATURATED, n->operands[0], n->operands[2], NULL) : n;
}

/* Marks the terms whose last bit matters: those that lead to a comparison, an integer, or the
 * coarse steps of a float8. They get no quick approximations. They must also come out the same in
 * both directions, or the gradient would find no element equal to the saved max. */
static void mark_exact(graph *g, const direction *forward, const direction *backward) {
  const bool *in_forward = needed_by(g, forward, NONE), *in_backward = needed_by(g, backward, NONE);
  for (int i = 0; i < g->op->param_count; i++) {
    if (forward->results[i] && !(dtypes_of(g->op, &g->op->params[i]) & FLOATS))
      forward->results[i]->must_be_exact = true;
  }
  for (int id = g->count - 1; id >= 0; id--) {
    const node *n = g->nodes[id];
    for (int i = 0; (in_forward[id] || in_backward[id]) && i < 3 && n->operands[i]; i++) {
      n->operands[i]->must_be_exact |= n->must_be_exact || primitives[n->op].flags & DISCONTINUOUS;
      n->operands[i]->is_self_compared |=
          n->is_self_compared || n->op == ROW_MAX || n->op == ROW_MIN;
    }
  }
}

/* What the gradient takes from the forward. */
typedef struct reuse {
  direction *forward;
  const bool *in_forward;   /* by id, for the nodes that existed before any was replaced */
  bool is_read[MAX_PARAMS]; /* by param: the forward's outputs that the gradient reads */
} reuse;

/* The replacer that makes the gradient read the forward's reductions and chosen outputs. A
 * reduction costs the forward a few bytes a row to save, and would cost the gradient a pass to
 * repeat. */
static node *read_from_forward(graph *g, node *n, void *context) {
  const reuse *t = context;
  direction *forward = t->forward;
  bool is_result = (is_reduction(n) && n->op != ARGMAX) || n->op == SECOND_RESULT;
  if (is_result && n->type == TYPE_REAL && t->in_forward[n->id]) {
    forward->saved[forward->saved_count] = n;
    return intern(
        g,
        (node){.op = SAVED, .index = forward->saved_count++, .type = TYPE_REAL, .level = PER_ROW});
  }
  for (int i = 0; i < g->op->param_count; i++) {
    if (t->is_read[i] && forward->results[i] == n) return load_tensor(g, LOAD, i);
  }
  return NULL;
}

static direction with_reuse(graph *g, direction backward, reuse *t) {
  t->forward->saved_count = 0;
  backward = rewritten(g, backward, read_from_forward, t);
  backward.saved_count = t->forward->saved_count;
  return backward;
}

/* Counts the forward's tensors with a value for each element that a direction reads. */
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

/* Decides, greedily, which outputs the gradient reads in place of the inputs that they are made of.
 * It takes each one that leaves fewer tensors to read, and so to keep until the backward. */
static direction reuse_forward(graph *g, direction *forward, direction backward) {
  reuse best = {.forward = forward, .in_forward = needed_by(g, forward, NONE)};
  forward->saved = NEW(g->source, node *, g->count);
  int least = whole_tensors_read(g, with_reuse(g, backward, &best));
  for (int i = 0; i < g->op->param_count; i++) {
    if (!forward->results[i] || !holds_its_node(g, &g->op->params[i], forward->results[i]))
      continue;
    best.is_read[i] = true;
    int count = whole_tensors_read(g, with_reuse(g, backward, &best));
    best.is_read[i] = count < least;
    least = count < least ? count : least;
  }
  return with_reuse(g, backward, &best);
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

bool make_directions(graph *g, node **results, direction *forward, direction *backward) {
  const signature *op = g->op;
  *forward = (direction){.name = op->name};
  memcpy((void *)forward->results, (const void *)results, sizeof forward->results);
  forward->check_count = find_checks(g, results, &forward->checks);

  direction gradient = {.name = format_text(g->source, "%s_grad", op->name),
                        .is_gradient = true,
                        .checks = forward->checks,
                        .check_count = forward->check_count};
  if (outputs_with_gradients(op) > 0) differentiate(g, results, gradient.results);
  *forward = rewritten(g, *forward, simplified, NULL);
  gradient = rewritten(g, gradient, simplified, NULL);
  for (int i = 0; i < op->param_count; i++) {
    if (results[i])
      forward->results[i] = saturate_if_clamped(g, &op->params[i], forward->results[i]);
  }
  mark_exact(g, forward, &gradient);

  bool has_any = false;
  for (int i = 0; i < op->param_count; i++) has_any |= gradient.results[i] != NULL;
  if (!has_any) return false;
  *backward = reuse_forward(g, forward, gradient);
  find_equal_gradients(g, backward);
  return true;
}
