/* The rules that a signature must keep. The runtime would refuse most of these too, but only here
 * can a message point into the file. */
#include "../base/python_names.h"
#include "syntax.h"

static bool has_rows(const param *p) {
  return p->shape == SHAPE_ELEMENTS || p->shape == SHAPE_ROWS;
}

/* In Python an op is an attribute of its library, beside `name`, `path` and private ones. In C,
 * EXT_OP(ext) would define `ext_op`, which is a type. */
static void check_op_name(source *s, const signature *op) {
  if (is_python_keyword(op->name))
    fail(s, op->at, "'%s' is a keyword in Python; choose another name", op->name);
  if (op->name[0] == '_') fail(s, op->at, "an op's name can't start with _; choose another");
  if (same(op->name, "name") || same(op->name, "path") || same(op->name, "ext"))
    fail(s, op->at, "the name '%s' is taken in every library; choose another", op->name);
}

/* An output must keep the rules of an input, as the gradient op may take it as one. */
static void check_param_name(source *s, const signature *op, const param *p) {
  if (is_python_keyword(p->name))
    fail(s, p->at, "'%s' is a keyword in Python; choose another name", p->name);
  if (same(p->name, "row_stats") || same(p->name, "out"))
    fail(s, p->at, "the name '%s' is taken in every op; choose another", p->name);
  if (find_variable(op, p->name) != NONE ||
      (op->width && same(p->name, op->width) && p->kind != PARAM_INT))
    fail(s, p->at, "'%s' names a type or a dim too; choose another name", p->name);
  int clashing = find_param(op, format_text(s, "%s_grad", p->name));
  if (clashing != NONE && is_tensor(p) &&
      (!op->mutates || op->params[clashing].kind == PARAM_OUTPUT))
    fail(s, op->params[clashing].at, "the gradient of %s takes this name; choose another", p->name);
}

static void check_dtypes(source *s, const signature *op, const param *p) {
  dtype_set all = dtypes_of(op, p);
  if (all & (FLOATS | FLOAT8S) && all & (BOOLS | INTEGERS))
    fail(s, p->at,
         "%s may be a float or an integer, which compute differently; write an op for each",
         p->name);
  if (p->kind == PARAM_DTYPE && p->default_text &&
      !(all >> dtype_named(s, (token){.text = p->default_text}) & 1))
    fail(s, p->at, "%s can't be %s; list that after 'where'", p->name, p->default_text);
  if (p->optional && !(all & (FLOATS | FLOAT8S)) && p->fill.kind != TOKEN_INTEGER)
    fail(s, p->fill.at, "%s holds integers, so its default must be one; write one such as 0",
         p->name);
  if (p->kind != PARAM_OUTPUT) return;
  if (!has_one_dtype(p))
    fail(s, p->at,
         "an output can't have a choice of dtypes; give it one dtype, or one type variable");
  if (p->variable != NONE && !op->variables[p->variable].is_always_known) {
    fail(s, p->at,
         "nothing gives %s a dtype in every call; use it for an input that is not optional",
         op->variables[p->variable].name);
  }
}

static void check_shape(source *s, const signature *op, param *p, bool all_scalars) {
  if (op->is_pointwise && p->shape != SHAPE_ANY && p->shape != SHAPE_SCALAR)
    fail(s, p->at,
         "[*] makes this op pointwise, so %s must be [*] or []; for rows write [..., H] in its "
         "place",
         p->name);
  if (is_written(p) && !all_scalars && (p->shape == SHAPE_COLUMNS || p->shape == SHAPE_SCALAR)) {
    fail(
        s, p->at,
        "each row is computed alone, so %s must be %s; a sum over rows needs a hand-written kernel",
        p->name, op->is_pointwise ? "[*]" : "[..., H] or [...]");
  }
  if (p->mutated && (p->optional || p->broadcast))
    fail(s, p->at,
         "an input that is written in place can't be optional or broadcast; leave that out");
  p->broadcast &= !op->is_pointwise; /* in a pointwise op, every input broadcasts anyway */
  if (p->broadcast && !has_rows(p))
    fail(s, p->at, "'broadcast' is for [..., H] and [...]; leave it out");
}

/* Every call must be able to tell `...` and the width from inputs that it is sure to have. */
static void check_dims_are_given(source *s, const signature *op) {
  bool knows_rows = op->is_pointwise, knows_width = !op->width || find_param(op, op->width) != NONE;
  bool has_input = false;
  for (const param *p = op->params; p < op->params + op->param_count; p++) {
    if (p->kind != PARAM_INPUT || p->optional || p->broadcast) continue;
    has_input = true;
    knows_rows |= has_rows(p);
    knows_width |= p->shape == SHAPE_ELEMENTS || p->shape == SHAPE_COLUMNS;
  }
  if (has_input && knows_rows && knows_width) return;
  fail(s, op->at,
       "nothing gives %s its shape; add an input %s that is neither optional nor broadcast",
       op->name,
       op->is_pointwise ? "[*]"
       : op->width      ? "[..., H]"
                        : "[...]");
}

void check_signature(source *s, signature *op) {
  param *end = op->params + op->param_count;
  bool all_scalars = true, writes = false;
  for (param *p = op->params; p < end; p++) {
    op->is_pointwise |= is_tensor(p) && p->shape == SHAPE_ANY;
    op->mutates |= p->mutated;
    all_scalars &= !is_tensor(p) || p->shape == SHAPE_SCALAR;
    writes |= is_written(p);
    if (p->variable != NONE && p->kind != PARAM_OUTPUT && !p->optional)
      op->variables[p->variable].is_always_known |=
          !(p->dtypes & ~op->variables[p->variable].dtypes);
    if (p->kind == PARAM_OUTPUT) p->nograd |= !(dtypes_of(op, p) & FLOATS);
  }
  op->is_pointwise |= all_scalars;
  check_op_name(s, op);
  if (!writes)
    fail(s, op->at, "%s gives nothing; add -> (y: T[*]), or declare an input mut", op->name);
  check_dims_are_given(s, op);
  for (param *p = op->params; p < end; p++) {
    check_param_name(s, op, p);
    check_dtypes(s, op, p);
    if (is_tensor(p)) check_shape(s, op, p, all_scalars);
  }
}
