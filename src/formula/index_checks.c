/* Finds the condition under which each index is used.
 *
 * An index that is out of range fails the call only if its branch is taken, although both branches
 * of a `?:` are computed. So this goes from the outputs back to the indices, and collects the
 * conditions on the way. For `t < 0 ? 0 : x[t]`, it finds that t must be in range wherever !(t <
 * 0). */
#include "graph.h"

/* The condition under which a node's value is used. NULL means never. */
typedef struct usage {
  node *own;
  node *by_elements; /* for a value of the row: it is used if this holds for any element */
} usage;

static void add_use(graph *g, node **so_far, node *more) {
  *so_far = *so_far ? apply(g, OR, *so_far, more, NULL) : more;
}

static node *holds_for_any_element(graph *g, node *condition) {
  node *count = apply(g, SUM, convert(g, condition, TYPE_REAL), NULL, NULL);
  return apply(g, IS_NONZERO, count, NULL, NULL);
}

/* As in C, `?:`, && and || use a later operand only if the first says so. */
static node *use_of_operand(graph *g, const node *n, int operand, node *is_used) {
  if (operand == 0 || (n->op != SELECT && n->op != AND && n->op != OR)) return is_used;
  node *first = n->operands[0];
  bool needs_false = n->op == OR || operand == 2;
  return apply(g, AND, is_used, needs_false ? apply(g, NOT, first, NULL, NULL) : first, NULL);
}

/* Whether each node depends on an index, by id. */
static bool *find_indexed(const graph *g) {
  bool *has_index = NEW(g->source, bool, g->count);
  for (int id = 0; id < g->count; id++) {
    const node *n = g->nodes[id];
    has_index[id] = n->op == IS_COLUMN;
    for (int i = 0; i < 3 && n->operands[i]; i++) has_index[id] |= has_index[n->operands[i]->id];
  }
  return has_index;
}

static const char *name_of_index(const node *index) {
  const node *named = index->op == TO_INTEGER ? index->operands[0] : index;
  return named->name ? named->name : "an index";
}

int find_checks(graph *g, node *const *results, index_check **checks) {
  const int count = g->count;
  const bool *has_index = find_indexed(g);
  usage *usages = NEW(g->source, usage, count);
  for (int i = 0; i < g->op->param_count; i++) {
    if (results[i]) usages[results[i]->id].own = bool_literal(g, true);
  }
  int found = 0;
  *checks = NEW(g->source, index_check, count);
  for (int id = count - 1; id >= 0; id--) {
    const node *n = g->nodes[id];
    usage *u = &usages[id];
    if (u->by_elements) add_use(g, &u->own, holds_for_any_element(g, u->by_elements));
    if (!u->own) continue;
    if (n->op == IS_COLUMN)
      (*checks)[found++] = (index_check){n->operands[0], u->own, name_of_index(n->operands[0])};
    for (int i = 0; i < 3 && n->operands[i]; i++) {
      const node *operand = n->operands[i];
      if (!has_index[operand->id]) continue;
      node *use = use_of_operand(g, n, i, u->own);
      bool is_broadcast = use->level == PER_ELEMENT && operand->level != PER_ELEMENT;
      add_use(g, is_broadcast ? &usages[operand->id].by_elements : &usages[operand->id].own, use);
    }
  }
  return found;
}
