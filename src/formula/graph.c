/* Makes and shares the graph's nodes, and simplifies them as they are made. A simplification
 * changes no result, unless its comment says how. */
#include "graph.h"

#include <math.h>

static uint64_t bits_of(double real) {
  uint64_t bits;
  memcpy(&bits, &real, sizeof bits);
  return bits;
}

/* Multiplicative hashing, by 2^64 over the golden ratio. */
static uint64_t hash_with(uint64_t hash, int64_t part) {
  return (hash ^ hash >> 32 ^ (uint64_t)part) * 0x9e3779b97f4a7c15U;
}

static node **bucket_of(const graph *g, const node *n) {
  uint64_t hash = hash_with(
      hash_with(hash_with(hash_with(bits_of(n->real), n->op), n->index), n->stream), n->integer);
  for (int i = 0; i < 3 && n->operands[i]; i++) hash = hash_with(hash, n->operands[i]->id);
  return &g->buckets[(hash >> 32) % (uint64_t)g->capacity];
}

static bool is_same_term(const node *a, const node *b) {
  return a->op == b->op && a->type == b->type && a->index == b->index && a->stream == b->stream &&
         a->integer == b->integer && bits_of(a->real) == bits_of(b->real) &&
         memcmp((const void *)a->operands, (const void *)b->operands, sizeof a->operands) == 0;
}

static void insert(graph *g, node *n) {
  node **bucket = bucket_of(g, n);
  n->next_in_bucket = *bucket;
  g->nodes[n->id] = *bucket = n;
}

static void grow(graph *g) {
  node **old = g->nodes;
  g->capacity = g->capacity ? 4 * g->capacity : 64;
  g->nodes = NEW(g->source, node *, g->capacity);
  g->buckets = NEW(g->source, node *, g->capacity);
  for (int id = 0; id < g->count; id++) insert(g, old[id]);
}

node *intern(graph *g, node made) {
  if (g->count == g->capacity) grow(g);
  for (node *n = *bucket_of(g, &made); n; n = n->next_in_bucket) {
    if (is_same_term(n, &made)) return n;
  }
  node *n = NEW(g->source, node, 1);
  *n = made;
  n->id = g->count++;
  n->at = g->at;
  insert(g, n);
  return n;
}

node *real_literal(graph *g, double value) {
  return intern(g, (node){.op = LITERAL, .real = value, .type = TYPE_REAL});
}

node *integer_literal(graph *g, int64_t value) {
  return intern(
      g, (node){.op = LITERAL, .integer = value, .real = (double)value, .type = TYPE_INTEGER});
}

node *bool_literal(graph *g, bool value) {
  return intern(g, (node){.op = LITERAL, .integer = value, .real = value, .type = TYPE_BOOL});
}

bool is_literal(const node *n, double value) { return n->op == LITERAL && n->real == value; }

/* Whether a gradient flows from a node through that operand to some input. */
static bool passes_gradient(const node *n, int operand) {
  const primitive *p = &primitives[n->op];
  if (n->op == LOG_OF_SUM && n->operands[0]->op == SECOND_RESULT)
    return n->operands[0]->operands[0]->operands[0]->is_active; /* the reduction's terms */
  bool has_derivative =
      p->derivatives[operand].term || p->flags & NO_DERIVATIVE_RULE || n->op == ENTRY;
  return n->type == TYPE_REAL && has_derivative && n->operands[operand]->is_active;
}

/* Whether a node is `x - logsumexp(x)`, in the form that simplify_subtraction gives it. That is at
 * most 0, so its exp can't overflow. */
static bool is_log_softmax(const node *n) {
  /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): an exp has its operand */
  if (n->op != SUBTRACT || n->operands[1]->op != LOG_OF_SUM || n->operands[0]->op != SUBTRACT)
    return false;
  const node *largest = n->operands[0]->operands[1];
  return largest->op == LOGSUMEXP && largest->operands[0] == n->operands[0]->operands[0];
}

/* A node with operands, exactly as given, with the fields that follow from them. */
static node *make_inner(graph *g, int op, value_type type, node *a, node *b, node *c) {
  node made = {.op = op, .operands = {a, b, c}, .type = type};
  for (int i = 0; i < 3 && made.operands[i]; i++) {
    const node *operand = made.operands[i];
    if (operand->level > made.level) made.level = operand->level;
    if (operand->passes_before > made.passes_before) made.passes_before = operand->passes_before;
    made.is_active |= passes_gradient(&made, i);
    made.may_overflow |= operand->may_overflow;
  }
  made.may_overflow = type == TYPE_REAL && (made.may_overflow || primitives[op].flags & GROWS_FAST);
  if (op == EXP && is_log_softmax(a)) made.may_overflow = false;
  if (is_reduction(&made) || op == ENTRY) made.level = PER_ROW;
  if (op == COLUMN_AGAINST) made.level = PER_ELEMENT;
  made.passes_before += is_reduction(&made);
  return intern(g, made);
}

node *convert(graph *g, node *n, value_type type) {
  if (n->type == type) return n;
  if (n->op == LITERAL) {
    return type == TYPE_REAL   ? real_literal(g, n->real)
           : type == TYPE_BOOL ? bool_literal(g, n->real != 0)
                               : integer_literal(g, n->integer);
  }
  if (n->op == TO_INTEGER) return convert(g, n->operands[0], type);
  if (type == TYPE_BOOL) return apply(g, NOT_EQUAL, n, integer_literal(g, 0), NULL);
  /* Few CPUs turn a vector of 64-bit integers into floats, so `c ? 1 : 0` is chosen as a real. */
  if (n->op == SELECT && n->operands[1]->op == LITERAL && n->operands[2]->op == LITERAL)
    return apply(g, SELECT, n->operands[0], convert(g, n->operands[1], type),
                 convert(g, n->operands[2], type));
  return make_inner(g, type == TYPE_REAL ? TO_REAL : TO_INTEGER, type, n, NULL, NULL);
}

/* Whether `part` is one of the operands of a chain of && or of ||. It may miss some. */
static bool is_joined_in(const node *chain, int op, const node *part) {
  enum { DEPTH = 8 }; /* a limit on the search, which keeps compiling time linear */
  for (int depth = 0; chain != part && chain->op == op && depth < DEPTH; depth++)
    chain = chain->operands[chain->operands[1] == part];
  return chain == part;
}

/* Whether `a` is true only where `b` is, as far as their form shows. */
static bool implies(const node *a, const node *b) {
  return is_literal(a, 0) || is_literal(b, 1) || is_joined_in(a, AND, b) || is_joined_in(b, OR, a);
}

static bool are_opposite(const node *a, const node *b) {
  return (a->op == NOT && a->operands[0] == b) || (b->op == NOT && b->operands[0] == a);
}

/* NOLINTBEGIN(clang-analyzer-core.NullDereference): a primitive gets all its operands */
static node *simplify_or(graph *g, node *a, node *b) {
  if (implies(a, b) || implies(b, a)) return implies(a, b) ? b : a;
  if (are_opposite(a, b)) return bool_literal(g, true);
  /* (p && q) || (p && !q) is p. */
  bool share_first = a->op == AND && b->op == AND && a->operands[0] == b->operands[0];
  return share_first && are_opposite(a->operands[1], b->operands[1]) ? a->operands[0] : NULL;
}

static node *simplify_select(graph *g, node *condition, node *a, node *b) {
  if (condition->op == LITERAL || a == b) return is_literal(condition, 0) ? b : a;
  if (condition->op == NOT) return apply(g, SELECT, condition->operands[0], b, a);
  /* An absent tensor loads as 0, so "a if it is present, or else 0" is just a. */
  bool asks_for_a = a->index == condition->index &&
                    ((condition->op == IS_PRESENT && a->op == LOAD) ||
                     (condition->op == IS_GRADIENT_PRESENT && a->op == LOAD_GRADIENT));
  return asks_for_a && b->op == LITERAL && bits_of(b->real) == 0 ? a : NULL;
}

/* These may differ from pow in the last bit, and take a tenth of its time. */
static node *simplify_pow(graph *g, node *a, const node *b) {
  if (b->op != LITERAL) return NULL;
  if (fabs(b->real) == 0.5) return apply(g, b->real > 0 ? SQRT : RSQRT, a, NULL, NULL);
  if (b->real == 1) return a;
  if (b->real == -1) return apply(g, DIVIDE, real_literal(g, 1), a, NULL);
  if (b->real != 2 && b->real != 3 && b->real != 4) return NULL;
  node *square = apply(g, MULTIPLY, a, a, NULL);
  return b->real == 2 ? square : apply(g, MULTIPLY, square, b->real == 3 ? a : square, NULL);
}

static bool is_logsumexp(const node *n) { return n->op == ADD && n->operands[0]->op == LOGSUMEXP; }

/* A logsumexp is m + log(s), where m is the largest term. If m is 1,000, that sum has lost four
 * digits of log(s). So x - (m + log(s)) becomes (x - m) - log(s), which keeps them. */
static node *simplify_subtraction(graph *g, node *a, node *b) {
  if (is_logsumexp(b))
    return apply(g, SUBTRACT, apply(g, SUBTRACT, a, b->operands[0], NULL), b->operands[1], NULL);
  if (is_logsumexp(a))
    return apply(g, ADD, apply(g, SUBTRACT, a->operands[0], b, NULL), a->operands[1], NULL);
  return NULL;
}

/* A simpler node that has the same value, or NULL. */
static node *simplify(graph *g, int op, node *a, node *b, node *c) {
  switch (op) {
    case NEGATE:
      if (a->op != LITERAL) return a->op == NEGATE ? a->operands[0] : NULL;
      return a->type == TYPE_REAL ? real_literal(g, -a->real) : integer_literal(g, -a->integer);
    case NOT:
      if (a->op == LITERAL) return bool_literal(g, !a->integer);
      return a->op == NOT ? a->operands[0] : NULL;
    case AND: return implies(a, b) ? a : implies(b, a) ? b : NULL;
    case OR: return simplify_or(g, a, b);
    case SELECT: return simplify_select(g, a, b, c);
    case MULTIPLY: return is_literal(a, 1) ? b : is_literal(b, 1) ? a : NULL;
    case SCALED: return apply(g, b->may_overflow ? TIMES : MULTIPLY, a, b, NULL);
    case SUBTRACT: return simplify_subtraction(g, a, b);
    case POW: return simplify_pow(g, a, b);
    case STOP_GRADIENT: return a->is_active ? NULL : a;
    default: return NULL;
  }
}

static value_type widest(const node *a, const node *b, const node *c) {
  value_type type = a->type;
  if (b && b->type > type) type = b->type;
  return c && c->type > type ? c->type : type;
}

static value_type special_type(int op, const node *a, const node *b, const node *c) {
  switch (op) {
    case SELECT: return widest(b, c, NULL);
    case SECOND_RESULT: return a->op == ARGMAX ? TYPE_INTEGER : TYPE_REAL;
    case TO_REAL: return TYPE_REAL;
    case TO_INTEGER:
    case TRUNCATE: return TYPE_INTEGER;
    default: return a->type;
  }
}

node *apply(graph *g, int op, node *a, node *b, node *c) {
  typing rule = primitives[op].typing;
  value_type type = rule == SPECIAL_TYPING                             ? special_type(op, a, b, c)
                    : rule == ON_BOOLS                                 ? TYPE_BOOL
                    : rule == ON_REALS || widest(a, b, c) == TYPE_REAL ? TYPE_REAL
                                                                       : TYPE_INTEGER;
  if (rule != SPECIAL_TYPING || op == SELECT) {
    a = convert(g, a, op == SELECT ? TYPE_BOOL : type);
    b = b ? convert(g, b, type) : NULL;
    c = c ? convert(g, c, type) : NULL;
  }
  node *simpler = simplify(g, op, a, b, c);
  if (simpler) return simpler;
  /* The older operand goes first, so that a * b and b * a are one node. That also keeps a LOGSUMEXP
   * before its LOG_OF_SUM, where is_logsumexp looks for it. */
  bool commutes = op == ADD || op == MULTIPLY || op == EQUAL || op == NOT_EQUAL;
  bool swaps = commutes && a->id > b->id;
  return make_inner(g, op, rule == COMPARES ? TYPE_BOOL : type, swaps ? b : a, swaps ? a : b, c);
}
/* NOLINTEND(clang-analyzer-core.NullDereference) */

void start_rewriting(graph *g) { g->visit++; }

node *rewrite(graph *g, node *n, replacer *replace, void *context) {
  if (!n || n->visit == g->visit) return n ? n->replacement : NULL;
  node *made = replace(g, n, context);
  if (!made && !n->operands[0]) made = n;
  if (!made) {
    node *operands[3];
    for (int i = 0; i < 3; i++) operands[i] = rewrite(g, n->operands[i], replace, context);
    made = apply(g, n->op, operands[0], operands[1], operands[2]);
  }
  if (!made->name) made->name = n->name;
  made->must_be_exact |= n->must_be_exact;
  made->is_self_compared |= n->is_self_compared;
  g->rewritten_count++;
  n->visit = g->visit;
  return n->replacement = made;
}

void mark_operands(const graph *g, bool *marks) {
  for (int id = g->count - 1; id >= 0; id--) {
    for (int i = 0; marks[id] && i < 3 && g->nodes[id]->operands[i]; i++)
      marks[g->nodes[id]->operands[i]->id] = true;
  }
}
