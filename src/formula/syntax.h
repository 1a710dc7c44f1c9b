/* The compiler's front end: tokens, signatures and syntax trees. They hold a .op file as it was
 * written, and each `at` points into its text, for messages. */
#pragma once

#include <ext_tensor.h> /* only for the enum ext_dtype and its list */

#include <stdint.h>
#include <string.h>

#include "source.h"

enum { NONE = -1 }; /* in place of an index */

static inline bool same(const char *a, const char *b) { return strcmp(a, b) == 0; }

/* ---- scan.c ---- */

/* A punctuator is an operator, a bracket or a separator, such as `<=`, `[` or `;`. */
typedef enum token_kind {
  TOKEN_END,
  TOKEN_NAME,
  TOKEN_INTEGER,
  TOKEN_REAL,
  TOKEN_PUNCTUATOR
} token_kind;

typedef struct token {
  token_kind kind;
  const char *at, *text;
  int64_t integer;
  double real; /* set for an integer too */
} token;

/* A stream of tokens, with one of lookahead. */
typedef struct scanner {
  source *source;
  const char *start, *rest; /* of the text, which ends with a 0, and of what follows `next` */
  token next;
  const char *after_last;            /* the end of the token before `next` */
  const char *comment, *comment_end; /* the comment just above `next`, or NULL */
  int nesting;                       /* the parser's depth, against MAX_NESTING */
} scanner;

scanner scanner_of(source *s, const char *text);

/* Takes the next token. */
token scan(scanner *s);

/* Takes the next token if it has that text. */
bool accept(scanner *s, const char *text);

/* These fail if the token is not there, with "expected 'text' remedy" or "expected what". */
void expect(scanner *s, const char *text, const char *remedy);
token expect_name(scanner *s, const char *what);

/* The comment above the next token, without its slashes and stars. It becomes an op's doc. */
const char *scan_doc(const scanner *s);

/* ---- dtypes.c ---- */

typedef uint32_t dtype_set; /* a bit for each ext_dtype */

#define ONLY(dtype) (1 << (dtype))
#define FROM_TO(first, last) (2 * ONLY(last) - ONLY(first))

/* The sets of those that formulas can compute with. An int64_t can't hold every uint64. */
enum {
  BOOLS = ONLY(EXT_BOOL),
  INTEGERS = FROM_TO(EXT_INT8, EXT_UINT32),
  /* Those that a float32 can't hold. */
  LONG_INTEGERS = ONLY(EXT_INT32) | ONLY(EXT_INT64) | ONLY(EXT_UINT32),
  FLOAT8_E4M3FN = ONLY(EXT_FLOAT8_E4M3FN),
  FLOAT8_E5M2 = ONLY(EXT_FLOAT8_E5M2),
  FLOAT8S = FLOAT8_E4M3FN | FLOAT8_E5M2,
  FLOATS = FROM_TO(EXT_FLOAT16, EXT_FLOAT64),
};

const char *dtype_name(int dtype);

/* 0 if the token names none. It fails on one that formulas can't compute with. */
int dtype_named(source *s, token name);
void dtypes_consider(guess *g);

/* ---- signature.c ---- */

typedef enum shape_kind {
  SHAPE_ELEMENTS, /* [..., H] */
  SHAPE_ROWS,     /* [...] */
  SHAPE_COLUMNS,  /* [H] */
  SHAPE_SCALAR,   /* [] */
  SHAPE_ANY,      /* [*] */
} shape_kind;

typedef enum param_kind {
  PARAM_INPUT,
  PARAM_OUTPUT,
  PARAM_BOOL,
  PARAM_INT,
  PARAM_FLOAT,
  PARAM_DTYPE
} param_kind;

/* An input, an attribute or an output. Those from PARAM_BOOL on are the attributes. */
typedef struct param {
  const char *name, *at;
  param_kind kind;
  int variable;     /* its type variable's index, or NONE */
  dtype_set dtypes; /* those that it allows besides the variable's, as in T | float32 */
  shape_kind shape;
  bool optional, mutated, broadcast, nograd;
  const char *default_text; /* of an attribute, as a declaration spells it; or NULL */
  token fill;               /* the number that an optional input stands for when it is absent */
} param;

typedef struct type_variable {
  const char *name, *at;
  dtype_set dtypes;
  bool is_always_known; /* every call gives it a dtype, by an input or an attribute */
} type_variable;

typedef struct signature {
  const char *name, *at, *doc;
  param params[MAX_PARAMS];
  int param_count, variable_count;
  type_variable variables[MAX_TYPE_VARIABLES];
  const char *width; /* the dim along a row; NULL if the op has no rows to reduce */
  bool is_pointwise, mutates;
} signature;

static inline bool is_tensor(const param *p) { return p->kind <= PARAM_OUTPUT; }
static inline bool is_written(const param *p) { return p->kind == PARAM_OUTPUT || p->mutated; }

static inline dtype_set dtypes_of(const signature *op, const param *p) {
  return p->dtypes | (p->variable == NONE ? 0 : op->variables[p->variable].dtypes);
}

/* Whether it is declared with one dtype or one type variable, and no alternative. */
static inline bool has_one_dtype(const param *p) {
  return __builtin_popcount(p->dtypes) + (p->variable != NONE) == 1;
}

static inline bool has_gradient(const signature *op, const param *p) {
  return is_tensor(p) && !op->mutates && !p->nograd && dtypes_of(op, p) & FLOATS;
}

static inline int outputs_with_gradients(const signature *op) {
  int count = 0;
  for (const param *p = op->params; p < op->params + op->param_count; p++)
    count += p->kind == PARAM_OUTPUT && has_gradient(op, p);
  return count;
}

/* Parses from the op's name up to the `{` of its body. */
void parse_signature(scanner *s, signature *op);

/* Each gives an index, or NONE. */
int find_param(const signature *op, const char *name);
int find_variable(const signature *op, const char *name);

/* ---- check_signature.c ---- */

/* Refuses a signature that a declaration or the row layer could not express. It also fills in the
 * fields that follow from the rest, such as `is_pointwise`. */
void check_signature(source *s, signature *op);

/* ---- parse.c ---- */

typedef enum tree_kind { TREE_NUMBER, TREE_NAME, TREE_OPERATOR, TREE_CALL, TREE_INDEX } tree_kind;

/* An expression. A TREE_INDEX is `x[t]`. */
typedef struct tree {
  tree_kind kind;
  token token; /* the number, the name, the operator or the '[' */
  int count;
  const struct tree **operands;
} tree;

/* `name = value;`, in a list. */
typedef struct statement {
  token name;
  const tree *value;
  struct statement *next;
} statement;

/* `def name(params) = body;` */
typedef struct helper {
  token name;
  int param_count;
  const char *params[MAX_HELPER_PARAMS];
  const tree *body;
} helper;

/* One op. */
typedef struct formula {
  signature signature;
  statement *body;
  int statement_count;
  const char *end; /* of the body */
} formula;

typedef struct formula_file {
  formula *ops[MAX_OPS];
  helper *helpers[MAX_HELPERS];
  int op_count, helper_count;
} formula_file;

formula_file *parse_file(source *s, const char *text);
const tree *parse_expression(scanner *s);
