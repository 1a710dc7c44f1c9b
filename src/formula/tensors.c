/* The nodes through which a formula reads its params, and single entries of its rows. */
#include <math.h>

#include "graph.h"

/* An op with no H runs as a pointwise one, so its `[...]` tensors vary by element. So does an op of
 * scalars alone, which is the only kind that may write a scalar. */
static level level_of(const signature *op, const param *p) {
  if (p->shape == SHAPE_ROWS) return op->width ? PER_ROW : PER_ELEMENT;
  return p->shape == SHAPE_SCALAR && !is_written(p) ? PER_ROW : PER_ELEMENT;
}

/* Bools and short integers load as reals, which hold them exactly, and which vectorise on any
 * CPU. */
node *load_tensor(graph *g, opcode op, int index) {
  const param *p = &g->op->params[index];
  dtype_set dtypes = dtypes_of(g->op, p);
  return intern(g,
                (node){.op = op,
                       .index = index,
                       .type = dtypes & LONG_INTEGERS ? TYPE_INTEGER : TYPE_REAL,
                       .level = level_of(g->op, p),
                       .is_active = op == LOAD && p->kind == PARAM_INPUT && dtypes & FLOATS,
                       .name = op == LOAD ? p->name : format_text(g->source, "%s_grad", p->name)});
}

node *width_node(graph *g) {
  return intern(g, (node){.op = WIDTH, .type = TYPE_INTEGER, .name = g->op->width});
}

node *column_node(graph *g) {
  return intern(g,
                (node){.op = COLUMN, .type = TYPE_INTEGER, .level = PER_ELEMENT, .name = "column"});
}

node *dtype_node(graph *g, int variable, int dtype) {
  return intern(g, (node){.op = DTYPE, .index = variable, .integer = dtype, .type = TYPE_INTEGER});
}

node *value_of_param(graph *g, int index) {
  const param *p = &g->op->params[index];
  if (!is_tensor(p)) {
    value_type type = p->kind == PARAM_BOOL  ? TYPE_BOOL
                      : p->kind == PARAM_INT ? TYPE_INTEGER
                                             : TYPE_REAL;
    return intern(g, (node){.op = ATTRIBUTE, .index = index, .type = type, .name = p->name});
  }
  dtype_set dtypes = dtypes_of(g->op, p);
  node *value = load_tensor(g, LOAD, index);
  if (dtypes == BOOLS) value = convert(g, value, TYPE_BOOL);
  if (dtypes & INTEGERS) value = convert(g, value, TYPE_INTEGER);
  if (!p->optional) return value;
  node *fill = p->fill.kind == TOKEN_REAL ? real_literal(g, p->fill.real)
                                          : integer_literal(g, p->fill.integer);
  node *is_present = intern(g, (node){.op = IS_PRESENT, .index = index, .type = TYPE_BOOL});
  return apply(g, SELECT, is_present, value, convert(g, fill, value->type));
}

/* The replacer for entry_of: it moves the index down to the leaves. */
static node *at_index(graph *g, node *n, void *index) {
  if (n->level != PER_ELEMENT) return n;
  if (n->op == COLUMN) return index;
  return n->operands[0] ? NULL : apply(g, ENTRY, n, index, NULL);
}

/* f(a, b)[t] is f(a[t], b[t]), so only inputs are ever indexed, and no pass is needed for it. */
node *entry_of(graph *g, node *value, node *index) {
  const char *name_of_index = index->name;
  value->is_self_compared = true;
  start_rewriting(g);
  node *entry = rewrite(g, value, at_index, index);
  index->name = name_of_index; /* for messages; the rewriting may have named it "column" */
  node *out_of_range = value->type == TYPE_REAL ? real_literal(g, NAN) : bool_literal(g, false);
  return apply(g, SELECT, apply(g, IS_COLUMN, index, width_node(g), NULL), entry, out_of_range);
}
