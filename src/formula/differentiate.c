/* Reverse-mode automatic differentiation. It goes through the graph from the outputs back to the
 * inputs. A node's gradient (its adjoint) is the sum of the contributions of the nodes that use it,
 * and the table in primitives.c says what each of those contributes.
 *
 * A contribution carries the condition under which its branch is taken. In `x > 0 ? sqrt(x) : 0`,
 * the derivative of sqrt is NaN for x < 0, and multiplying that by 0 would leave it NaN. So the
 * condition is applied last, by a select. */

#include "graph.h"

/* A gradient that is `value` where `when` holds, and 0 elsewhere. With a NULL `value`, it is 0
 * everywhere. */
typedef struct contribution {
  node *value, *when;
  bool is_masked; /* `value` is already 0 where `when` is false */
} contribution;

/* The gradient as one node, with its condition applied. */
static node *masked(graph *g, contribution s) {
  return s.is_masked ? s.value : apply(g, SELECT, s.when, s.value, real_literal(g, 0));
}

static void add_contribution(graph *g, contribution *sum, contribution more) {
  if (!sum->value) {
    *sum = more;
    return;
  }
  node *when = apply(g, OR, sum->when, more.when, NULL);
  if (sum->when != when) *sum = (contribution){masked(g, *sum), when, true};
  if (more.when != when) more = (contribution){masked(g, more), when, true};
  *sum = (contribution){apply(g, ADD, sum->value, more.value, NULL), when,
                        sum->is_masked && more.is_masked};
}

/* A value that is broadcast along a row gets the sum of its elements' gradients. That sum is 0 if
 * no element took the branch. So "the sum is not 0" serves as the new condition, and no second
 * reduction has to count the elements that took it. */
static contribution sum_along_row(graph *g, contribution terms) {
  if (terms.when->level != PER_ELEMENT)
    return (contribution){apply(g, SUM, terms.value, NULL, NULL), terms.when, terms.is_masked};
  node *sum = apply(g, SUM, masked(g, terms), NULL, NULL);
  return (contribution){sum, apply(g, IS_NONZERO, sum, NULL, NULL), true};
}

/* All that a node has received so far. */
typedef struct adjoint {
  contribution own, along_row; /* the second is still to be summed along the row */
} adjoint;

/* Adds a contribution to the adjoint of `to`. `is_per_element` says that each element makes one. */
static void propagate(graph *g, adjoint *adjoints, node *to, bool is_per_element, contribution s) {
  bool is_broadcast = is_per_element && to->level != PER_ELEMENT && g->op->width;
  add_contribution(g, is_broadcast ? &adjoints[to->id].along_row : &adjoints[to->id].own, s);
}

/* Simplifies a sum of two contributions for use where `condition` holds, by dropping their tests of
 * it. */
static node *assuming(graph *g, node *sum, const node *condition) {
  if (sum->op != ADD) return sum;
  node *terms[2];
  for (int i = 0; i < 2; i++) {
    node *term = sum->operands[i];
    terms[i] = term->op == SELECT && term->operands[0] == condition ? term->operands[1] : term;
  }
  return apply(g, ADD, terms[0], terms[1], NULL);
}

/* The chain rule for one node, whose gradient is `s`. Three cases are not in the table. */
static void propagate_to_operands(graph *g, adjoint *adjoints, node *n, contribution s) {
  const primitive *p = &primitives[n->op];
  if (p->flags & NO_DERIVATIVE_RULE)
    fail(g->source, n->at,
         "%s has no gradient here; wrap it in stop_gradient, or declare the output nograd",
         p->name);
  if (n->op == ENTRY) {
    s.when = apply(g, AND, s.when, apply(g, EQUAL, column_node(g), n->operands[1], NULL), NULL);
    s.is_masked = false;
    propagate(g, adjoints, n->operands[0], true, s);
  } else if (n->op == LOG_OF_SUM) { /* each term gets its softmax, exp(term - logsumexp) */
    node *largest = n->operands[0]->operands[0], *term = largest->operands[0];
    node *exponent = apply(g, SUBTRACT, term, apply(g, ADD, largest, n, NULL), NULL);
    s.value = apply(g, MULTIPLY, s.value, apply(g, EXP, exponent, NULL, NULL), NULL);
    s.is_masked = false;
    propagate(g, adjoints, term, true, s);
  } else if (n->op == MULTIPLY && n->operands[0] == n->operands[1]) {
    /* A square makes one contribution, in place of two equal ones. */
    contribution both = {lower_rule(g, "scaled(2 * g, a)", n, s.value), s.when, false};
    propagate(g, adjoints, n->operands[0], n->level == PER_ELEMENT, both);
    return;
  }
  for (int i = 0; i < p->arity; i++) {
    const derivative *d = &p->derivatives[i];
    if (!d->term || !n->operands[i]->is_active) continue;
    contribution part = {lower_rule(g, d->term, n, s.value), s.when, false};
    part.is_masked = s.is_masked && part.value == s.value && !d->when;
    if (d->when) part.when = apply(g, AND, s.when, lower_rule(g, d->when, n, NULL), NULL);
    if (d->when) part.value = assuming(g, part.value, part.when);
    propagate(g, adjoints, n->operands[i], n->level == PER_ELEMENT || is_reduction(n), part);
  }
}

void differentiate(graph *g, node *const *results, node **gradients) {
  const signature *op = g->op;
  const int count = g->count;
  adjoint *adjoints = NEW(g->source, adjoint, count);
  for (int i = 0; i < op->param_count; i++) {
    const param *p = &op->params[i];
    if (has_gradient(op, p) && p->kind == PARAM_INPUT) gradients[i] = real_literal(g, 0);
    if (!has_gradient(op, p) || p->kind == PARAM_INPUT || !results[i]->is_active) continue;
    contribution seed = {load_tensor(g, LOAD_GRADIENT, i), bool_literal(g, true), true};
    if (outputs_with_gradients(op) > 1)
      seed.when = intern(g, (node){.op = IS_GRADIENT_PRESENT, .index = i, .type = TYPE_BOOL});
    propagate(g, adjoints, results[i], p->shape == SHAPE_ELEMENTS, seed);
  }
  for (int id = count - 1; id >= 0; id--) {
    node *n = g->nodes[id];
    adjoint *a = &adjoints[id];
    if (a->along_row.value) add_contribution(g, &a->own, sum_along_row(g, a->along_row));
    if (!a->own.value) continue;
    if (n->op == LOAD) {
      gradients[n->index] = masked(g, a->own);
    } else {
      propagate_to_operands(g, adjoints, n, a->own);
    }
  }
}
