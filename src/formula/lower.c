/* Turns syntax trees into the graph. It looks names up, expands helpers inline, and checks
 * arguments. A name's value is simply a node, so statements leave no trace. */
#include <math.h>

#include "graph.h"

/* A helper's memoised result for some arguments. Without these, a chain of helpers that each call
 * the one before twice would take time that doubles with each link. */
typedef struct expansion {
  const helper *helper;
  node *arguments[MAX_HELPER_PARAMS], *result;
  struct expansion *next;
} expansion;

enum { EXPANSION_BUCKETS = 1021 }; /* a prime, which leaves few in a bucket at MAX_EXPANSION */

typedef struct lowering {
  graph *g;
  const formula_file *file, *builtins;
  expansion **expansions;  /* a hash table */
  bool *is_expanding;      /* by helper, to catch recursion */
  int steps, depth, draws; /* against the limits; `draws` counts the calls of `uniform` */
} lowering;

/* The names that an expression can see, besides the op's dim and the constants. */
typedef struct scope {
  int count;
  const char *const *names;
  node *const *values;
  bool is_body;      /* whether it is the op's own body, which also sees the params */
  bool is_builtin;   /* whether it is the prelude or a derivative, and so not in the user's file */
  const token *call; /* for the prelude: the call in the user's file that led to it */
} scope;

static node *evaluate(lowering *l, const scope *in, const tree *t);

/* Where a message should point, which is always into the user's file. */
static const token *token_to_blame(const scope *in, const tree *t) {
  return in->call ? in->call : &t->token;
}

static void require_rows(const lowering *l, const token *user) {
  if (l->g->op->width) return;
  fail(l->g->source, user->at,
       "'%s' works along a row, but this op has none; declare its tensors as T[..., H]",
       user->text);
}

static _Noreturn void refuse_name(const lowering *l, const scope *in, const token *name) {
  const signature *op = l->g->op;
  int index = find_param(op, name->text);
  guess g = {.wanted = name->text};
  for (int i = 0; i < in->count; i++) guess_consider(&g, in->names[i]);
  for (int i = 0; in->is_body && i < op->param_count; i++) guess_consider(&g, op->params[i].name);
  guess_consider(&g, "column");
  const char *remedy = guess_remedy(
      l->g->source, &g,
      in->is_body ? "declare it, or assign it on an earlier line" : "pass it to the helper");
  if (index != NONE)
    remedy = !in->is_body                    ? "pass it to the helper"
             : is_tensor(&op->params[index]) ? "assign it on an earlier line"
                                             : "round to a dtype by its variable, as in T(x)";
  fail(l->g->source, name->at, "'%s' has no value here; %s", name->text, remedy);
}

static node *evaluate_name(lowering *l, const scope *in, const tree *t) {
  graph *g = l->g;
  const char *name = t->token.text;
  for (int i = 0; i < in->count; i++) {
    if (same(in->names[i], name)) return in->values[i];
  }
  int index = in->is_body ? find_param(g->op, name) : NONE;
  if (index != NONE) {
    param_kind kind = g->op->params[index].kind;
    if (kind == PARAM_OUTPUT || kind == PARAM_DTYPE) refuse_name(l, in, &t->token);
    return value_of_param(g, index);
  }
  const char *width = in->is_builtin ? "width" : g->op->width;
  if (width && same(name, width)) return width_node(g);
  if (same(name, "pi")) return real_literal(g, 3.14159265358979323846);
  if (same(name, "inf") || same(name, "nan")) return real_literal(g, *name == 'i' ? INFINITY : NAN);
  if (same(name, "true") || same(name, "false")) return bool_literal(g, *name == 't');
  if (!same(name, "column")) refuse_name(l, in, &t->token);
  require_rows(l, &t->token);
  return column_node(g);
}

/* NOLINTBEGIN(clang-analyzer-core.NullDereference): a tree has all its operands */
static node *evaluate_index(lowering *l, const scope *in, const tree *t, node *value, node *index) {
  source *s = l->g->source;
  if (!l->g->op->width)
    fail(s, t->token.at,
         "x[t] takes an entry of a row, but this op has none; declare x as T[..., H]");
  const tree *row = t->operands[0];
  if (value->level != PER_ELEMENT && in->is_body && row->kind == TREE_NAME &&
      find_param(l->g->op, row->token.text) != NONE)
    fail(s, t->token.at, "%s has one value for the whole row, so leave the index out",
         row->token.text);
  if (index->type != TYPE_INTEGER)
    fail(s, t->token.at,
         "an index must be an integer; declare it as int64[...], or write int64(t)");
  if (index->level == PER_ELEMENT)
    fail(s, t->token.at,
         "an index must be one integer for each row; one for each element needs a hand-written "
         "kernel");
  return entry_of(l->g, value, index);
}

static node *apply_primitive(lowering *l, const scope *in, const tree *t, int op, node **operands) {
  graph *g = l->g;
  for (int i = 0; primitives[op].typing == ON_INTEGERS && i < t->count; i++) {
    if (operands[i]->type != TYPE_REAL) continue;
    fail(g->source, t->token.at, "'%s' is for integers; %s", t->token.text,
         same(t->token.text, "^") ? "for a power write pow(a, b)"
                                  : "for conditions write &&, || and !");
  }
  if (same(t->token.text, "~") && operands[0]->type == TYPE_BOOL)
    fail(g->source, t->token.at, "as in C, ~ of a bool would always be true; write !");
  if (op >= SUM && op <= LOGSUMEXP) require_rows(l, token_to_blame(in, t));
  node *made = apply(g, op, operands[0], operands[1], operands[2]);
  if (op != ARGMAX && op != LOGSUMEXP) return made;
  node *second = apply(g, SECOND_RESULT, made, NULL, NULL);
  return op == ARGMAX ? second
                      : apply(g, ADD, made, apply(g, LOG_OF_SUM, second, NULL, NULL), NULL);
}

/* NOLINTEND(clang-analyzer-core.NullDereference) */

/* The primitive of that name with `count` operands, or NONE. If there is one of that name with
 * another number, it sets `arity` to that, for the message. */
static int find_primitive(const scope *in, const char *name, int count, int *arity) {
  for (int op = 0; op < primitive_count; op++) {
    const primitive *p = &primitives[op];
    if (!same(p->name, name) || (p->flags & INTERNAL && !in->is_builtin)) continue;
    if (p->arity == count) return op;
    *arity = p->arity;
  }
  return NONE;
}

static int find_helper(const formula_file *file, const char *name) {
  for (int i = 0; i < file->helper_count; i++) {
    if (same(file->helpers[i]->name.text, name)) return i;
  }
  return NONE;
}

static void check_count(const lowering *l, const tree *t, int wanted) {
  if (t->count == wanted) return;
  fail(l->g->source, t->token.at, "%s takes %d argument%s, but has %d here", t->token.text, wanted,
       wanted == 1 ? "" : "s", t->count);
}

static node *expand_helper(lowering *l, const tree *t, int index, node **arguments) {
  const helper *h = l->file->helpers[index];
  check_count(l, t, h->param_count);
  unsigned hash = (unsigned)index;
  for (int i = 0; i < t->count; i++)
    hash = hash * (MAX_OPERATIONS + 1) + (unsigned)arguments[i]->id;
  expansion **bucket = &l->expansions[hash % EXPANSION_BUCKETS];
  for (const expansion *e = *bucket; e; e = e->next) {
    if (e->helper == h &&
        memcmp((const void *)e->arguments, (const void *)arguments, sizeof e->arguments) == 0)
      return e->result;
  }
  if (l->is_expanding[index])
    fail(l->g->source, t->token.at,
         "%s calls itself, but a helper is expanded where it is used; write the steps out",
         h->name.text);
  int draws = l->draws;
  l->is_expanding[index] = true;
  node *result = evaluate(l, &(scope){h->param_count, h->params, arguments}, h->body);
  l->is_expanding[index] = false;
  if (l->draws != draws) return result; /* the next call draws other numbers */
  expansion *made = NEW(l->g->source, expansion, 1);
  memcpy((void *)made->arguments, (const void *)arguments, sizeof made->arguments);
  made->helper = h;
  made->next = *bucket;
  *bucket = made;
  return made->result = result;
}

/* `uniform(seed)`. */
static node *lower_uniform(lowering *l, const tree *t, const node *seed) {
  graph *g = l->g;
  if (seed->op != LOAD || seed->type != TYPE_INTEGER ||
      g->op->params[seed->index].shape != SHAPE_SCALAR)
    fail(g->source, t->token.at,
         "uniform takes an input that is declared as seed: int64[], as it is");
  if (l->draws == MAX_DRAWS)
    fail(g->source, t->token.at, "an op may call uniform up to %d times; split it", MAX_DRAWS);
  return intern(g, (node){.op = UNIFORM,
                          .index = seed->index,
                          .stream = l->draws++,
                          .type = TYPE_REAL,
                          .level = PER_ELEMENT});
}

/* `T(x)` or `float32(x)`. */
static node *lower_cast(lowering *l, const tree *t, int variable, int dtype, node *value) {
  graph *g = l->g;
  if (variable != NONE && !g->op->variables[variable].is_always_known)
    fail(g->source, t->token.at,
         "nothing gives %s a dtype in every call; use it for an input that is not optional",
         t->token.text);
  dtype_set dtypes = variable == NONE ? 1U << dtype : g->op->variables[variable].dtypes;
  if (dtypes == BOOLS) return convert(g, value, TYPE_BOOL);
  node *target = dtype_node(g, variable, dtype);
  if (dtypes & (FLOATS | FLOAT8S))
    return apply(g, ROUND, convert(g, value, TYPE_REAL), target, NULL);
  if (value->type == TYPE_REAL) return apply(g, TRUNCATE, value, target, NULL);
  return apply(g, WRAP, convert(g, value, TYPE_INTEGER), target, NULL);
}

static _Noreturn void refuse_function(const lowering *l, const token *name) {
  guess g = {.wanted = name->text};
  for (int op = 0; op < primitive_count; op++) {
    if (!(primitives[op].flags & INTERNAL)) guess_consider(&g, primitives[op].name);
  }
  for (int i = 0; i < l->file->helper_count; i++)
    guess_consider(&g, l->file->helpers[i]->name.text);
  for (int i = 0; i < l->builtins->helper_count; i++)
    guess_consider(&g, l->builtins->helpers[i]->name.text);
  guess_consider(&g, "uniform");
  dtypes_consider(&g);
  fail(l->g->source, name->at, "there is no function '%s'; %s", name->text,
       guess_remedy(l->g->source, &g,
                    "define it with def, or see docs/formulas.md for those that there are"));
}

static node *expand_builtin(lowering *l, const scope *in, const tree *t, const helper *h,
                            node **arguments) {
  check_count(l, t, h->param_count);
  scope inner = {h->param_count, h->params, arguments, .is_builtin = true,
                 .call = token_to_blame(in, t)};
  return evaluate(l, &inner, h->body);
}

/* An operator is a call too, whose name is its symbol. A name is looked for among the file's
 * helpers, the primitives, the prelude, and last the types and `uniform`. */
static node *evaluate_call(lowering *l, const scope *in, const tree *t, node **arguments) {
  const char *name = t->token.text;
  int own = in->is_builtin ? NONE : find_helper(l->file, name);
  if (own != NONE) return expand_helper(l, t, own, arguments);
  int arity = NONE, op = find_primitive(in, name, t->count, &arity);
  if (op != NONE) return apply_primitive(l, in, t, op, arguments);
  if (arity != NONE) check_count(l, t, arity);
  int builtin = find_helper(l->builtins, name);
  if (builtin != NONE) return expand_builtin(l, in, t, l->builtins->helpers[builtin], arguments);
  int variable = find_variable(l->g->op, name), dtype = dtype_named(l->g->source, t->token);
  bool is_type = variable != NONE || dtype;
  if (!is_type && !same(name, "uniform")) refuse_function(l, &t->token);
  check_count(l, t, 1);
  return is_type ? lower_cast(l, t, variable, dtype, arguments[0])
                 : lower_uniform(l, t, arguments[0]);
}

/* Enforces the limits that bound the compiler's time and its stack. */
static void check_size(lowering *l, const char *at) {
  if (l->g->count > MAX_OPERATIONS || l->depth > MAX_OPERATIONS)
    fail(l->g->source, at,
         "%s has more than %d operations, with its helpers expanded; split it into several ops",
         l->g->op->name, MAX_OPERATIONS);
  if (++l->steps + l->g->rewritten_count > MAX_EXPANSION)
    fail(l->g->source, at, "expanding %s takes more than %d steps; name the terms that it repeats",
         l->g->op->name, MAX_EXPANSION);
}

static node *evaluate(lowering *l, const scope *in, const tree *t) {
  if (!in->is_builtin) check_size(l, t->token.at);
  if (t->kind == TREE_NAME) return evaluate_name(l, in, t);
  if (t->kind == TREE_NUMBER)
    return t->token.kind == TOKEN_REAL ? real_literal(l->g, t->token.real)
                                       : integer_literal(l->g, t->token.integer);
  node *operands[MAX_HELPER_PARAMS] = {NULL};
  l->depth++;
  for (int i = 0; i < t->count; i++) operands[i] = evaluate(l, in, t->operands[i]);
  if (!in->is_builtin) l->g->at = t->token.at;
  node *made = t->kind == TREE_INDEX ? evaluate_index(l, in, t, operands[0], operands[1])
                                     : evaluate_call(l, in, t, operands);
  l->depth--;
  return made;
}

static void check_assignment(const lowering *l, const scope *in, const token *name,
                             const node *value) {
  const signature *op = l->g->op;
  source *s = l->g->source;
  int index = find_param(op, name->text);
  for (int i = 0; i < in->count; i++) {
    if (same(in->names[i], name->text))
      fail(s, name->at, "%s is assigned already; give this value another name", name->text);
  }
  if (op->width && same(name->text, op->width))
    fail(s, name->at, "%s is the length of a row; choose another name", name->text);
  if (index == NONE) return;
  const param *p = &op->params[index];
  if (!is_written(p))
    fail(s, name->at, "%s is a parameter; choose another name%s", p->name,
         is_tensor(p) ? ", or declare it mut to write it in place" : "");
  if (op->width && p->shape == SHAPE_ROWS && value->level == PER_ELEMENT) {
    fail(s, name->at,
         "%s has one value for each row, but this has one for each element; reduce it, as with "
         "sum(...), or declare %s as [..., %s]",
         p->name, p->name, op->width);
  }
}

void lower(graph *g, const formula_file *file, const formula_file *builtins, const formula *op,
           node **results) {
  lowering *l = NEW(g->source, lowering, 1);
  l->g = g, l->file = file, l->builtins = builtins;
  l->expansions = NEW(g->source, expansion *, EXPANSION_BUCKETS);
  l->is_expanding = NEW(g->source, bool, file->helper_count);
  const char **names = NEW(g->source, const char *, op->statement_count);
  node **values = NEW(g->source, node *, op->statement_count);
  scope body = {0, names, values, .is_body = true};
  for (const statement *s = op->body; s; s = s->next) {
    node *value = evaluate(l, &body, s->value);
    check_size(l, s->name.at);
    check_assignment(l, &body, &s->name, value);
    if (!value->name) value->name = s->name.text;
    int index = find_param(g->op, s->name.text);
    if (index != NONE) results[index] = value;
    names[body.count] = s->name.text;
    values[body.count++] = value;
  }
  for (int i = 0; i < g->op->param_count; i++) {
    const param *p = &g->op->params[i];
    if (is_written(p) && !results[i])
      fail(g->source, op->end, "%s is never assigned; add %s = ...; before this", p->name, p->name);
  }
}

node *lower_rule(graph *g, const char *text, node *y, node *gradient) {
  static const char *const names[] = {"a", "b", "c", "y", "g"};
  node *const values[] = {y->operands[0], y->operands[1], y->operands[2], y, gradient};
  scanner tokens = scanner_of(g->source, text);
  static const formula_file no_helpers;
  lowering l = {.g = g, .file = &no_helpers, .builtins = &no_helpers};
  return evaluate(&l, &(scope){5, names, values, .is_builtin = true}, parse_expression(&tokens));
}
