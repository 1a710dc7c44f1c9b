/* An op's mathematics as a graph. Asking twice for one term gives one node (hash consing), and a
 * node is always younger than its operands, so going by `id` is a topological order. */
#pragma once

#include "syntax.h"

typedef enum value_type {
  TYPE_BOOL,
  TYPE_INTEGER,
  TYPE_REAL
} value_type; /* each converts to the next */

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

  SUM,
  ROW_MAX,
  ROW_MIN,
  ARGMAX,
  LOGSUMEXP,     /* as the row layer's roles of those names */
  SECOND_RESULT, /* of the last two */
  LOG_OF_SUM,    /* logsumexp is LOGSUMEXP + LOG_OF_SUM, of which only this has a gradient */
  ENTRY,         /* of a LOAD or a UNIFORM, at a column */
  IS_COLUMN,     /* whether an index is in range; where it is used and is not, the call fails */

  STOP_GRADIENT,
  SELECT,
  AND,
  OR,
  NOT,
  IS_NONZERO,
  TO_REAL,
  TO_INTEGER, /* these lose nothing */
  ROUND,
  TRUNCATE,
  WRAP, /* to the dtype that is their second operand */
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
  FIRST_PLAIN,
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
  JUMPS = 1,     /* a last bit of an operand can change the result by a lot */
  FROM_LIBM = 2, /* its vector and scalar forms may differ */
  INTERNAL = 4,  /* formulas can't name it */
  UNDERIVED = 8, /* it has a derivative, but not one that we know */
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
  /* Its C, with $0, $1 and $2 for the operands. With no `text` it is a call or an operator of its
   * own name. `quick` may be used where no last bit matters. */
  const char *text, *on_integers, *quick;
} primitive;

extern const primitive primitives[];
extern const int primitive_count;

/* Functions that are written in the notation itself. */
extern const char prelude[];

/* ---- graph.c ---- */

typedef struct node {
  int op; /* an index of `primitives` */
  struct node *operands[3];
  int index, stream; /* of a leaf; `stream` tells the draws of a UNIFORM apart */
  int64_t integer;   /* of a literal that is not real, and a fixed DTYPE */
  double real;
  value_type type;

  level level;
  int id;
  int passes_before;     /* how many must have ended before it can be computed */
  bool is_active;        /* a gradient flows through it to some input */
  bool is_exact;         /* something that JUMPS depends on it */
  bool is_contested;     /* a row's max or min depends on it */
  const char *name, *at; /* that the formula gave it, if any, and where it was first written */

  struct node *next_in_bucket;
  struct node *replacement; /* in the rewriting that has this `visit` */
  int visit;
} node;

typedef struct graph {
  source *source;
  const signature *op;
  node **nodes, **buckets;
  int count, capacity, visit;
  const char *at; /* what new nodes get */
} graph;

static inline bool is_reduction(const node *n) { return n->op >= SUM && n->op <= LOGSUMEXP; }

node *real_literal(graph *g, double value);
node *integer_literal(graph *g, int64_t value);
node *bool_literal(graph *g, bool value);
bool is_literal(const node *n, double value);

/* `made` has the fields up to `level`. */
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

node *dtype_node(graph *g, int variable, int dtype); /* the first may be NONE */

/* `value[index]`. */
node *entry_of(graph *g, node *value, node *index);

/* ---- differentiate.c ---- */

/* The gradient of each input that has one, by param, from those of the outputs. */
void differentiate(graph *g, node *const *results, node **gradients);

/* An index that must be a column wherever `is_used` holds. */
typedef struct check {
  node *index, *is_used;
  const char *name;
} check;

/* Gives their number. */
int find_checks(graph *g, node *const *results, check **checks);
