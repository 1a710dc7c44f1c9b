/* The compiler's middle: an op's mathematics as a graph of terms.
 *
 * Asking twice for one term gives the same node (hash consing), so common subexpressions are
 * shared, and two terms are equal if their pointers are. A node is always made after its operands,
 * so going by `id` is a topological order. */
#pragma once

#include "syntax.h"

/* Where two types meet in one operation, the earlier is converted to the later. */
typedef enum value_type { TYPE_BOOL, TYPE_INTEGER, TYPE_REAL } value_type;

/* What a value varies with, and so where it is computed: once on the CPU, in double, before any
 * kernel runs; in a row stage; or in a pass. A node's level is usually the highest of its
 * operands', but a reduction and x[t] are PER_ROW. */
typedef enum level { PER_CALL, PER_ROW, PER_ELEMENT } level;

/* ---- primitives.c ---- */

/* Indices into `primitives`, for those that the compiler refers to. The rest, such as sin, follow
 * them in that table. */
typedef enum opcode {
  /* Leaves. A node's `index` is its param, except where a comment says otherwise. */
  LITERAL,
  ATTRIBUTE,
  IS_PRESENT,    /* whether an optional input was given */
  WIDTH,         /* H */
  DTYPE,         /* `index` is a type variable, or NONE for the fixed dtype in `integer` */
  LOAD,          /* a tensor's value */
  LOAD_GRADIENT, /* the incoming gradient of an output */
  IS_GRADIENT_PRESENT,
  SAVED,   /* number `index` of the reductions that the forward saved */
  COLUMN,  /* the element's position in its row */
  UNIFORM, /* a random number; the param is its seed */

  /* Reductions, as the row layer's roles of these names. ARGMAX and LOGSUMEXP are the largest term,
   * and have a SECOND_RESULT: its column, and the sum of exp(term - largest). */
  SUM,
  ROW_MAX,
  ROW_MIN,
  ARGMAX,
  LOGSUMEXP,
  SECOND_RESULT,
  LOG_OF_SUM, /* logsumexp is LOGSUMEXP + LOG_OF_SUM, of which only this has a gradient */

  ENTRY,          /* x[t], where x is a LOAD or a UNIFORM */
  SATURATED,      /* a clamp to the range of the float8 output that it is stored in */
  COLUMN_AGAINST, /* has the sign of `column` minus its operand */
  IS_COLUMN,      /* whether an index is in range; where it is used and is not, the call fails */

  STOP_GRADIENT,
  SELECT,
  AND,
  OR,
  NOT,
  IS_NONZERO, /* as != 0, but not DISCONTINUOUS: it only asks if a sum had any terms */

  /* Conversions between value types. TO_INTEGER takes a bool, or the load of a short integer. */
  TO_REAL,
  TO_INTEGER,

  /* Casts to the dtype that is their second operand: a real to a float, a real to an integer, and
   * an integer to a shorter one. */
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
  TIMES, /* two products that keep 0 * infinity from being NaN; see primitives.c */
  SCALED,
} opcode;

/* The type to which a primitive's operands are converted, which is also that of its result. */
typedef enum typing {
  SPECIAL_TYPING, /* a special case, in graph.c or where the node is made */
  ON_REALS,
  ON_NUMBERS, /* on integers if all operands are, and else on reals */
  ON_INTEGERS,
  ON_BOOLS,
  COMPARES, /* as ON_NUMBERS, but it gives a bool */
} typing;

/* A primitive's flags. */
enum {
  DISCONTINUOUS = 1,      /* the last bit of an operand can change the result by a lot */
  FROM_LIBM = 2,          /* its vector and scalar forms may differ in the last bit */
  INTERNAL = 4,           /* formulas can't name it */
  NO_DERIVATIVE_RULE = 8, /* it has a derivative, but the table does not give it */
  GROWS_FAST = 16,        /* it overflows for operands of an everyday size */
};

/* The gradient that an operand gets, as an expression of the formula language. In it `g` is the
 * result's gradient, `y` the result, and `a`, `b` and `c` the operands. Where the condition `when`
 * is false, the operand gets nothing, even if `term` is NaN. For log, it is {"g / a"}. */
typedef struct derivative {
  const char *term, *when;
} derivative;

/* An operator or a function that is not defined in terms of others. */
typedef struct primitive {
  const char *name; /* or the operator's symbol */
  int arity;
  typing typing;
  int flags;
  derivative derivatives[3]; /* one for each operand */
  /* Its C, with $0, $1 and $2 for the operands, and @ before a function of libm. With no `text`, it
   * is the call or the operator of its own name. `on_integers` replaces that for integers, and
   * `quick` may where the last bits don't matter. */
  const char *text, *on_integers, *quick;
} primitive;

extern const primitive primitives[];
extern const int primitive_count;

/* The prelude: the language's built-in definitions, such as `mean`. They are helpers, written in
 * the language itself, that every file can call. */
extern const char prelude[];

/* ---- graph.c ---- */

/* One term. The first group of fields says which term it is. The second follows from those, or is
 * noted by later steps. */
typedef struct node {
  int op; /* an index of `primitives` */
  struct node *operands[3];
  int index, stream; /* of a leaf; `stream` tells apart the calls of `uniform` */
  int64_t integer;   /* of a literal that is not real, and a fixed DTYPE */
  double real;
  value_type type;

  level level;
  int id;
  int passes_before;     /* how many passes must have ended before it can be computed */
  bool is_active;        /* a gradient flows through it to some input */
  bool may_overflow;     /* it depends on something that GROWS_FAST */
  bool must_be_exact;    /* its last bit matters, as something DISCONTINUOUS depends on it */
  bool is_self_compared; /* it may be compared with a copy of itself: its row's max, or x[t] */
  const char *name, *at; /* the formula's name for it, if any, and where it was first written */

  struct node *next_in_bucket;
  struct node *replacement; /* what `rewrite` made of it, if `visit` is the graph's */
  int visit;
} node;

typedef struct graph {
  source *source;
  const signature *op;
  node **nodes, **buckets; /* by id, and as a hash table; each has `capacity` entries */
  int count, capacity;
  int visit, rewritten_count; /* the number of the current rewriting, and the work of them all */
  const char *at;             /* the `at` of the nodes that are made next */
  bool mixes_columns;         /* of the forward; see compile.c */
} graph;

static inline bool is_reduction(const node *n) { return n->op >= SUM && n->op <= LOGSUMEXP; }

node *real_literal(graph *g, double value);
node *integer_literal(graph *g, int64_t value);
node *bool_literal(graph *g, bool value);
bool is_literal(const node *n, double value);

/* The node that is the same term as `made`, which is added to the graph if there is none yet. */
node *intern(graph *g, node made);

/* The node for a primitive on some operands, of which unused ones are NULL. It converts them as the
 * primitive needs, and simplifies, so the result may have another `op`. */
node *apply(graph *g, int op, node *a, node *b, node *c);
node *convert(graph *g, node *n, value_type type);

/* `rewrite` rebuilds a term with some of its parts replaced. It asks `replace` about each node from
 * the top down. That returns the replacement, or NULL to keep the node and go on to its operands.
 * Results are remembered until the next start_rewriting, so shared parts are rebuilt once. */
typedef node *replacer(graph *g, node *n, void *context);
void start_rewriting(graph *g);
node *rewrite(graph *g, node *n, replacer *replace, void *context);

/* Sets `marks[id]` for every node that a marked one depends on. */
void mark_operands(const graph *g, bool *marks);

/* ---- lower.c ---- */

/* Builds an op's graph. Sets `results[i]` to the node of param i, if that is an output or a `mut`
 * input. `builtins` is the parsed prelude. */
void lower(graph *g, const formula_file *file, const formula_file *builtins, const formula *op,
           node **results);

/* The node for a `derivative`'s text, applied to the node `y`, whose gradient is `gradient`. */
node *lower_rule(graph *g, const char *text, node *y, node *gradient);

/* ---- tensors.c ---- */

/* A tensor's value as it is loaded, by LOAD or LOAD_GRADIENT. */
node *load_tensor(graph *g, opcode op, int index);

/* What a param's name stands for in the body. */
node *value_of_param(graph *g, int index);

node *width_node(graph *g);
node *column_node(graph *g);

/* The dtype that a type variable has in a call; or if `variable` is NONE, the fixed `dtype`. */
node *dtype_node(graph *g, int variable, int dtype);

/* `value[index]`. */
node *entry_of(graph *g, node *value, node *index);

/* ---- differentiate.c ---- */

/* Sets `gradients[i]` to the node of the gradient of param i, for each input that has one. */
void differentiate(graph *g, node *const *results, node **gradients);

/* ---- index_checks.c ---- */

/* An index that must be in range wherever `is_used` holds. `name` is for the message. */
typedef struct index_check {
  node *index, *is_used;
  const char *name;
} index_check;

/* Sets `*checks` to a check for each index that the results use, and returns their number. */
int find_checks(graph *g, node *const *results, index_check **checks);
