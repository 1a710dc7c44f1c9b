/* Reverse-mode differentiation: it walks the graph from the outputs back to the inputs, and gives
 * each node the sum of the shares that its users hand on. A share carries the condition under which
 * its branches are taken. */

#include "graph.h"

/* A gradient, which is 0 where `when` is false, whatever `value` is there. So a branch that was not
 * taken adds nothing, even if its derivative is NaN. With no `value`, it is 0 everywhere. */
typedef struct share {
  node *value, *when;
  bool is_settled; /* the value is 0 there already */
} share;

/* The gradient as one node, with its condition applied. */
static node *settled(graph *g, share s) {
  return s.is_settled ? s.value : apply(g, SELECT, s.when, s.value, real_literal(g, 0));
}

static void add_share(graph *g, share *sum, share more) {
  if (!sum->value) {
    *sum = more;
    return;
  }
  node *when = apply(g, OR, sum->when, more.when, NULL);
  if (sum->when != when) *sum = (share){settled(g, *sum), when, true};
  if (more.when != when) more = (share){settled(g, more), when, true};
  *sum = (share){apply(g, ADD, sum->value, more.value, NULL), when,
                 sum->is_settled && more.is_settled};
}

/* A value that spreads along a row gets the sum of its elements' gradients. That sum is 0 if no
 * element took the branch. So "the sum is not 0" serves as the new share's condition, and no second
 * reduction has to count the elements that took it. */
static share sum_along_row(graph *g, share terms) {
  if (terms.when->level != PER_ELEMENT)
    return (share){apply(g, SUM, terms.value, NULL, NULL), terms.when, terms.is_settled};
  node *sum = apply(g, SUM, settled(g, terms), NULL, NULL);
  return (share){sum, apply(g, IS_NONZERO, sum, NULL, NULL), true};
}

/* All that a node has been handed so far. */
typedef struct adjoint {
  share own, along_row; /* the second is still to be summed */
} adjoint;

static void hand_on(graph *g, adjoint *adjoints, node *to, bool is_per_element, share s) {
  bool spreads = is_per_element && to->level != PER_ELEMENT && g->op->width;
  add_share(g, spreads ? &adjoints[to->id].along_row : &adjoints[to->id].own, s);
}

/* A sum of two shares, for a place where `condition` holds, and so need not be tested again. */
static node *given(graph *g, node *sum, const node *condition) {
  if (sum->op != ADD) return sum;
  node *terms[2];
  for (int i = 0; i < 2; i++) {
    node *term = sum->operands[i];
    terms[i] = term->op == SELECT && term->operands[0] == condition ? term->operands[1] : term;
  }
  return apply(g, ADD, terms[0], terms[1], NULL);
}

static void hand_to_operands(graph *g, adjoint *adjoints, node *n, share s) {
  const primitive *p = &primitives[n->op];
  if (p->flags & UNDERIVED)
    fail(g->source, n->at,
         "%s has no gradient here; wrap it in stop_gradient, or declare the output nograd",
         p->name);
  if (n->op == ENTRY) {
    s.when = apply(g, AND, s.when, apply(g, EQUAL, column_node(g), n->operands[1], NULL), NULL);
    s.is_settled = false;
    hand_on(g, adjoints, n->operands[0], true, s);
  } else if (n->op == LOG_OF_SUM) { /* each term's share is exp(term - logsumexp) */
    node *largest = n->operands[0]->operands[0], *term = largest->operands[0];
    node *exponent = apply(g, SUBTRACT, term, apply(g, ADD, largest, n, NULL), NULL);
    s.value = apply(g, MULTIPLY, s.value, apply(g, EXP, exponent, NULL, NULL), NULL);
    s.is_settled = false;
    hand_on(g, adjoints, term, true, s);
  } else if (n->op == MULTIPLY && n->operands[0] == n->operands[1]) {
    /* A square hands on one share, in place of two equal ones. */
    share both = {lower_rule(g, "scaled(2 * g, a)", n, s.value), s.when, false};
    hand_on(g, adjoints, n->operands[0], n->level == PER_ELEMENT, both);
    return;
  }
  for (int i = 0; i < p->arity; i++) {
    const derivative *d = &p->derivatives[i];
    if (!d->term || !n->operands[i]->is_active) continue;
    share part = {lower_rule(g, d->term, n, s.value), s.when, false};
    part.is_settled = s.is_settled && part.value == s.value && !d->when;
    if (d->when) part.when = apply(g, AND, s.when, lower_rule(g, d->when, n, NULL), NULL);
    if (d->when) part.value = given(g, part.value, part.when);
    hand_on(g, adjoints, n->operands[i], n->level == PER_ELEMENT || is_reduction(n), part);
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
    share seed = {load_tensor(g, LOAD_GRADIENT, i), bool_literal(g, true), true};
    if (outputs_with_gradients(op) > 1)
      seed.when = leaf(g, (node){.op = IS_GRADIENT_PRESENT, .index = i, .type = TYPE_BOOL});
    hand_on(g, adjoints, results[i], p->shape == SHAPE_ELEMENTS, seed);
  }
  for (int id = count - 1; id >= 0; id--) {
    node *n = g->nodes[id];
    adjoint *a = &adjoints[id];
    if (a->along_row.value) add_share(g, &a->own, sum_along_row(g, a->along_row));
    if (!a->own.value) continue;
    if (n->op == LOAD) {
      gradients[n->index] = settled(g, a->own);
    } else {
      hand_to_operands(g, adjoints, n, a->own);
    }
  }
}
