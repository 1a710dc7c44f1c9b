/* An op's mathematics as a graph. Asking twice for one term gives one node (hash consing), and a
 * node is always younger than its operands, so going by `id` is a topological order. */
#pragma once

#include "syntax.h"

/* Where two meet, the earlier is converted to the later. */
typedef enum value_type { TYPE_BOOL, TYPE_INTEGER, TYPE_REAL } value_type;

/* What a value varies with. The host works out a call's in double, before any kernel runs. */
typedef enum level { PER_CALL, PER_ROW, PER_ELEMENT } level;

/* ---- primitives.c ---- */

/* Those that the compiler names. C's plain functions follow them in the table. */
typedef enum opcode {
  /* Leaves. `index` is the param, but for a DTYPE's type variable and a SAVED's position. */
  LITERAL,
  ATTRIBUTE,
  IS_PRESENT,
  WIDTH,
  DTYPE,
  LOAD,
  LOAD_GRADIENT,
  IS_GRADIENT_PRESENT,
  SAVED,
  COLUMN,
  UNIFORM,

  /* Reductions, as the row layer's roles of these names. ARGMAX and LOGSUMEXP are the largest term,
   * and have a SECOND_RESULT: its column, and the sum of exp(term - largest). */
  SUM,
  ROW_MAX,
  ROW_MIN,
  ARGMAX,
  LOGSUMEXP,
  SECOND_RESULT,
  LOG_OF_SUM, /* logsumexp is LOGSUMEXP + LOG_OF_SUM, of which only this has a gradient */

  ENTRY,          /* of a LOAD or a UNIFORM, at a column */
  SATURATED,      /* a clamp to the range of the float8 output that it is stored in */
  COLUMN_AGAINST, /* has the sign of `column` less its operand */
  IS_COLUMN,      /* whether an index is in range; where it is used and is not, the call fails */

  STOP_GRADIENT,
  SELECT,
  AND,
  OR,
  NOT,
  IS_NONZERO, /* as != 0, but it never JUMPS: it tests a sum for having had any terms */

  /* Conversions between value types. TO_INTEGER takes a bool, or the load of a short integer. */
  TO_REAL,
  TO_INTEGER,

  /* To the dtype that is their second operand: a real to a float, a real to an integer, and an
   * integer to a shorter one. */
  ROUND,
  TRUNCATE,
  WRAP,

  ADD,
  SUBTRACT,
  MULTIPLY,
  DIVIDE,
  NEGATE,
  EQUAL,
  NOT_EQUAL,
  POW,
  SQRT,
  RSQRT,
  EXP,
  TIMES, /* the two careful products of primitives.c */
  SCALED,
} opcode;

typedef enum typing {
  TYPED_APART, /* by whoever makes the node */
  ON_REALS,
  ON_NUMBERS, /* on integers if all operands are, and else on reals */
  ON_INTEGERS,
  ON_BOOLS,
  COMPARES, /* as ON_NUMBERS, but it gives a bool */
} typing;

enum {
  JUMPS = 1,       /* a last bit of an operand can change the result by a lot */
  FROM_LIBM = 2,   /* its vector and scalar forms may differ */
  INTERNAL = 4,    /* formulas can't name it */
  UNDERIVED = 8,   /* it has a derivative, but not one that we know */
  GROWS_FAST = 16, /* it overflows for operands of an everyday size */
};

/* What an operand gets of the result's gradient, in the notation: `g` is that gradient, `y` the
 * result, and `a`, `b` and `c` the operands. Where `when` is false, it gets nothing, not even NaN.
 */
typedef struct derivative {
  const char *term, *when;
} derivative;

typedef struct primitive {
  const char *name; /* or the operator's mark */
  int arity;
  typing typing;
  int flags;
  derivative derivatives[3];
  /* Its C, with $0, $1 and $2 for the operands, and @ before a function of libm. With no `text` it
   * is a call or an operator of its own name. `quick` may be used where no last bit matters. */
  const char *text, *on_integers, *quick;
} primitive;

extern const primitive primitives[];
extern const int primitive_count;

/* Functions that are written in the notation itself. */
extern const char prelude[];

/* ---- graph.c ---- */

/* The first group of fields says which term it is, and the rest follow from those. */
typedef struct node {
  int op; /* an index of `primitives` */
  struct node *operands[3];
  int index, stream; /* of a leaf; `stream` tells the draws of a UNIFORM apart */
  int64_t integer;   /* of a literal that is not real, and a fixed DTYPE */
  double real;
  value_type type;

  level level;
  int id;
  int passes_before; /* how many must have ended before it can be computed */
  bool is_active;    /* a gradient flows through it to some input */
  bool may_overflow; /* it depends on something that GROWS_FAST */
  bool is_exact;     /* something that JUMPS depends on it */
  bool is_contested; /* it may be compared with a copy of itself: a row's max or min, or an entry */
  const char *name, *at; /* that the formula gave it, if any, and where it was first written */

  struct node *next_in_bucket;
  struct node *replacement; /* in the rewriting that has this `visit` */
  int visit;
} node;

typedef struct graph {
  source *source;
  const signature *op;
  node **nodes, **buckets;
  int count, capacity;
  int visit, rewritten_count; /* the number of this rewriting, and the nodes that all have met */
  const char *at;             /* what new nodes get */
  bool mixes_columns;         /* in the forward: a column depends on another, or on where it is */
} graph;

static inline bool is_reduction(const node *n) { return n->op >= SUM && n->op <= LOGSUMEXP; }

node *real_literal(graph *g, double value);
node *integer_literal(graph *g, int64_t value);
node *bool_literal(graph *g, bool value);
bool is_literal(const node *n, double value);

/* The node that is the same term as `made`, which is added to the graph if there is none yet. */
node *leaf(graph *g, node made);

/* Converts the operands as the primitive needs, and simplifies. Unused operands are NULL. */
node *apply(graph *g, int op, node *a, node *b, node *c);
node *convert(graph *g, node *n, value_type type);

/* Makes a node anew with some of what it depends on replaced. `replace` gives NULL for a node that
 * stays, but for its operands. Calls share their work until `start_rewriting` is called again. */
typedef node *replacer(graph *g, node *n, void *context);
void start_rewriting(graph *g);
node *rewrite(graph *g, node *n, replacer *replace, void *context);

/* Sets `marks[id]` for all that a marked node depends on. */
void mark_operands(const graph *g, bool *marks);

/* ---- lower.c ---- */

/* The node of each output and `mut` input, by param. */
void lower(graph *g, const formula_file *file, const formula_file *builtins, const formula *op,
           node **results);

/* A derivative's text, for the node `y` whose gradient is `gradient`. */
node *lower_rule(graph *g, const char *text, node *y, node *gradient);

/* ---- tensors.c ---- */

/* A tensor's value as it is loaded, by LOAD or LOAD_GRADIENT. */
node *load_tensor(graph *g, opcode op, int index);

/* What a param's name stands for in the body. */
node *value_of_param(graph *g, int index);

node *width_node(graph *g);
node *column_node(graph *g);

/* The dtype that a type variable has in a call, or with NONE for that, a fixed one. */
node *dtype_node(graph *g, int variable, int dtype);

/* `value[index]`. */
node *entry_of(graph *g, node *value, node *index);

/* ---- differentiate.c ---- */

/* The gradient of each input that has one, by param, from those of the outputs. */
void differentiate(graph *g, node *const *results, node **gradients);

/* ---- index_checks.c ---- */

/* An index that must be a column wherever `is_used` holds. */
typedef struct check {
  node *index, *is_used;
  const char *name;
} check;

/* Gives their number. */
int find_checks(graph *g, node *const *results, check **checks);
