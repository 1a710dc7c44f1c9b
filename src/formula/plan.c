/* Assigns a direction's nodes to stages, and numbers the values that pass between those.
 *
 * Each reduction runs in the first pass that can give its terms, so those that don't depend on one
 * another share a pass. Outputs for each element come in the last pass. A term for each element
 * that two passes need is computed in both: arithmetic costs less than the registers that would
 * keep it. */
#include "program.h"

static bool is_tensor_leaf(const node *n) {
  return n->op == LOAD || n->op == LOAD_GRADIENT || n->op == SAVED || n->op == UNIFORM;
}

/* Whether the row layer provides it, so that no stage computes it. */
static bool is_from_layer(const node *n) {
  return is_tensor_leaf(n) || is_reduction(n) || n->op == SECOND_RESULT;
}

bool is_computed_in(const node *n, int stage) {
  if (n->op == LITERAL || (n->op == DTYPE && n->index == NONE)) return true;
  if (is_from_layer(n)) return false;
  return n->level == PER_CALL  ? stage == CONSTANTS_STAGE
         : n->level == PER_ROW ? stage == row_stage(n->passes_before)
                               : is_pass(stage);
}

int stage_that_sets(const program *p, const value *v) {
  const node *n = v->node;
  if (v->is_output) return v->param ? pass_stage(p->pass_count - 1) : row_stage(n->passes_before);
  if (n && is_reduction(n)) return pass_stage(n->passes_before - 1);
  if (!n || is_from_layer(n)) return SET_BY_LAYER;
  return n->level == PER_CALL ? CONSTANTS_STAGE : row_stage(n->passes_before);
}

int stage_of_check(const index_check *c) {
  int a = c->index->passes_before, b = c->is_used->passes_before;
  return row_stage(a > b ? a : b);
}

int *uses_in(const program *p, int stage) {
  int *uses = NEW(p->g->source, int, p->g->count);
  for (const value *v = p->values; v < p->values + p->value_count; v++) {
    if (stage_that_sets(p, v) == stage) uses[term_of(v)->id]++;
  }
  for (const index_check *c = p->direction->checks;
       c < p->direction->checks + p->direction->check_count; c++) {
    /* EXT_CHECK_INDEX uses its index twice, so that must have a name. */
    if (stage_of_check(c) == stage) uses[c->index->id] += 2, uses[c->is_used->id]++;
  }
  for (int id = p->g->count - 1; id >= 0; id--) {
    const node *n = p->g->nodes[id];
    if (!uses[id] || !is_computed_in(n, stage)) continue;
    int first = n->op == ENTRY ? 1 : 0; /* an entry is fetched apart from its row's elements */
    for (int i = first; i < 3 && n->operands[i]; i++) uses[n->operands[i]->id]++;
  }
  return uses;
}

static value *add_value(program *p, const char *role, const node *n) {
  if (p->value_count == MAX_VALUES) {
    fail(p->g->source, p->g->op->at,
         "%s would keep more than %d tensors, reductions and constants between its stages; split "
         "it into several ops",
         p->direction->name, MAX_VALUES);
  }
  value *v = &p->values[p->value_count++];
  *v = (value){.role = role, .node = n, .is_integer = n && n->type == TYPE_INTEGER};
  return v;
}

/* Adds a value through which stages read a node. */
static value *add_value_for(program *p, const char *role, const node *n) {
  p->value_of[n->id] = p->value_count;
  return add_value(p, role, n);
}

static void add_input(program *p, const node *n) {
  if (n->op == SAVED) {
    value *v = add_value_for(p, "EXT_ROW_INPUT", n);
    v->name = "row_stats", v->entry = n->index;
    return;
  }
  const param *from = &p->g->op->params[n->index];
  value *v = add_value_for(p,
                           n->op == UNIFORM               ? "EXT_ELEMENT_UNIFORM"
                           : n->level == PER_ROW          ? "EXT_ROW_INPUT"
                           : from->shape == SHAPE_COLUMNS ? "EXT_COLUMN_INPUT"
                                                          : "EXT_ELEMENT_INPUT",
                           n);
  v->name = n->op == LOAD_GRADIENT ? format_text(p->g->source, "%s_grad", from->name) : from->name;
  v->entry = n->stream;
  if (n->level == PER_ELEMENT && n->op != UNIFORM) v->param = from;
}

/* The gradient of an input that was broadcast is a sum, which its role asks the layer for. */
static void add_output(program *p, int index) {
  const signature *op = p->g->op;
  const param *to = &op->params[index];
  bool is_gradient = p->direction->is_gradient;
  bool is_per_row = op->width && (to->shape == SHAPE_ROWS || to->shape == SHAPE_SCALAR);
  bool may_be_summed =
      is_gradient && (to->broadcast || to->shape == SHAPE_ANY || to->shape == SHAPE_SCALAR);
  value *v = add_value(p,
                       is_per_row                   ? "EXT_ROW_OUTPUT"
                       : to->shape == SHAPE_COLUMNS ? "EXT_COLUMN_OUTPUT"
                       : may_be_summed              ? "EXT_BROADCAST_OUTPUT"
                                                    : "EXT_ELEMENT_OUTPUT",
                       p->direction->results[index]);
  v->name = is_gradient ? format_text(p->g->source, "%s_grad", to->name) : to->name;
  v->is_output = true;
  v->param = is_per_row ? NULL : to;
  v->entry = v->node->op == SATURATED;
  if (!is_per_row && v->node->passes_before >= p->pass_count)
    p->pass_count = v->node->passes_before + 1;
}

static void add_reduction(program *p, const node *n) {
  static const char *const roles[] = {"EXT_ROW_SUM", "EXT_ROW_MAX", "EXT_ROW_MIN", "EXT_ROW_ARGMAX",
                                      "EXT_ROW_LOGSUMEXP"};
  if (n->passes_before > p->pass_count) p->pass_count = n->passes_before;
  add_value_for(p, roles[n->op - SUM], n);
  bool has_second_result = n->op == ARGMAX || n->op == LOGSUMEXP;
  if (has_second_result) add_value(p, "EXT_ROW_LOCAL", NULL)->is_integer = n->op == ARGMAX;
}

/* Gives a value to each node that a stage reads and does not compute. Call it for later stages
 * first, as what they need adds to the work of earlier ones. */
static void connect_stage(program *p, int stage) {
  const int *uses = uses_in(p, stage);
  for (int id = 0; id < p->g->count; id++) {
    const node *n = p->g->nodes[id];
    if (uses[id] && n->op == ENTRY) p->values[p->value_of[n->operands[0]->id]].is_indexed = true;
    if (!uses[id] || is_computed_in(n, stage)) continue;
    if (p->value_of[id] == NONE)
      add_value_for(p, n->level == PER_CALL ? "EXT_ROW_CONSTANT" : "EXT_ROW_LOCAL", n);
    if (n->level == PER_ELEMENT) p->values[p->value_of[id]].passes |= 1U << stage / 2;
  }
}

program *plan(graph *g, const direction *d) {
  program *p = NEW(g->source, program, 1);
  p->g = g, p->direction = d;
  p->value_of = NEW(g->source, int, g->count);
  const bool *needed = needed_by(g, d, NONE);
  for (int id = 0; id < g->count; id++) {
    p->value_of[id] = NONE;
    if (needed[id] && is_tensor_leaf(g->nodes[id])) add_input(p, g->nodes[id]);
  }
  for (int i = 0; i < g->op->param_count; i++) {
    if (d->results[i] && (!d->same_as[i] || g->op->is_pointwise)) add_output(p, i);
  }
  for (int i = 0; !d->is_gradient && i < d->saved_count; i++) {
    value *v = add_value(p, "EXT_ROW_OUTPUT", d->saved[i]);
    v->name = "row_stats", v->entry = i, v->is_output = true;
  }
  for (int id = 0; id < g->count; id++) {
    const node *n = g->nodes[id];
    if (needed[id] && is_reduction(n)) add_reduction(p, n);
    if (needed[id] && n->op == SECOND_RESULT) p->value_of[id] = p->value_of[n->operands[0]->id] + 1;
  }
  if (p->pass_count > MAX_PASSES) {
    fail(g->source, g->op->at,
         "%s would take %d passes over a row, as each reduction waits for another, but the limit "
         "is %d; split it into several ops",
         d->name, p->pass_count, MAX_PASSES);
  }
  for (value *v = p->values; v < p->values + p->value_count; v++) {
    int stage = stage_that_sets(p, v);
    if (is_pass(stage)) v->passes = 1U << stage / 2;
  }
  p->first_check = p->value_count;
  for (int i = 0; i < d->check_count; i++)
    add_value(p, "EXT_ROW_INDEX", NULL)->name = d->checks[i].name;
  for (int stage = row_stage(p->pass_count); stage >= 0; stage--) connect_stage(p, stage);
  if (p->value_count == 0) add_value(p, "EXT_ROW_LOCAL", NULL); /* as C has no empty arrays */
  return p;
}
