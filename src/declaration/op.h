/* An op's declaration, parsed into the form that each call is checked against. For example,
 *
 *   .inputs = "x: T[..., H], weight: T[H]", .attrs = "eps: float = 1e-6", .outputs = "y: T[..., H]"
 *
 * becomes four *params* (x, weight, eps, y), one *type variable* (T) and one *named dim* (H). Each
 * tensor param has a *dim rule* for each entry between its brackets. */
#pragma once

#include <ext_tensor.h>

#include "base/dtype.h"
#include "base/guard.h"

enum {
  MAX_PARAMS = 32,
  MAX_NAMED_DIMS = 32,
  MAX_TYPE_VARIABLES = 8,
  MAX_DIM_RULES = 8,
  MAX_TERMS = 3,
  MAX_FACTORS = 3,
  MAX_CHOICES = 32,
  MAX_LIST_LENGTH = 4096,
  MAX_DEFAULTS = 128, /* values, over all of an op's attributes */
  INITIALS = 32,      /* buckets for a name's first letter; both cases share one */
  NONE = -1,
};

typedef enum param_kind {
  PARAM_INPUT,
  PARAM_OUTPUT,
  PARAM_BOOL,
  PARAM_INT,
  PARAM_FLOAT,
  PARAM_STRING,
  PARAM_DTYPE,
  PARAM_CHOICE
} param_kind;

/* A product, such as `2 * D`, of a number and some named dims. */
typedef struct dim_term {
  int64_t coefficient;
  int factor_count;
  int factors[MAX_FACTORS]; /* indices of named dims */
} dim_term;

typedef enum dim_kind {
  DIM_SUM,    /* of terms, such as `2 * D + 1` */
  DIM_ANY,    /* `_` */
  DIM_OPEN,   /* `?`: the kernel gives it */
  DIM_REST,   /* `*`: any number of dims */
  DIM_SHARED, /* `...`: any number of dims, the same wherever it stands */
} dim_kind;

typedef struct dim_rule {
  dim_kind kind;
  int term_count;
  dim_term terms[MAX_TERMS];
} dim_rule;

/* One spelling in an attribute such as `pool: sum | average/mean`. */
typedef struct choice {
  const char *name;
  int position; /* what the kernel sees: 1 for both average and mean */
} choice;

/* A tensor, or an attribute. Bools, dtypes and choices are held as integers. */
typedef union param_value {
  const ext_tensor *tensor;
  int64_t integer;
  double real;
  const char *string;
} param_value;

typedef uint32_t param_set; /* a bit for each of an op's params */

/* Removes the first param from a set that is not empty, and gives its index. */
static inline int param_set_take(param_set *set) {
  int index = __builtin_ctz(*set);
  *set &= *set - 1;
  return index;
}

/* An input, an attribute or an output. */
typedef struct param {
  const char *name;
  param_kind kind;
  int column; /* where its name starts in the declaration's text, for messages */
  bool is_list, has_default;
  bool strided, optional, mutated, shape_only, broadcast;
  bool nograd, saved;
  bool is_open;  /* an output with a `?` */
  int named_dim; /* the named dim that this list's length, or this int, sets; or NONE */
  int64_t min_length, max_length;
  int gradient_of; /* for the output `x_grad`, the index of the input x; or NONE */
  int same_as;     /* for `x_grad: ... = y_grad`, the index of y_grad; or NONE */

  /* For an input whose values only some calls read; see parse_reads.c. */
  param_set read_for;    /* the outputs after `read for`, if any */
  int read_if;           /* the attribute after `read if`, if `read_choices` is not 0 */
  uint32_t read_choices; /* a bit for each choice after `is` */

  int type_variable; /* or NONE */
  dtype_set dtypes;  /* allowed besides the variable's, as in `T | float32` */

  const char *shape_text;
  int rule_count;
  int variadic; /* the rule that is DIM_REST or DIM_SHARED, or NONE */
  dim_rule rules[MAX_DIM_RULES];

  int choice_count;
  choice choices[MAX_CHOICES];
  int64_t default_count;
  param_value *defaults;
} param;

struct ext_op {
  const char *library, *name;
  ext_op_def def;
  const char *(*take_cuda_error)(void); /* may be NULL */
  unwinder unwinder;
  const char *mistake;   /* in the declaration, or NULL. With one, the rest is not valid */
  const char *ambiguity; /* says which other op has the same name, or NULL */
  const ext_op *older;   /* the next in its library's list */

  bool mutates, has_output_list, reads_at_times;
  bool gives_gradients;    /* it is pointwise, and every output is an `<input>_grad` */
  bool suits_shared_loops; /* it is pointwise, and within the limits of pointwise_loop.h */
  bool needs_float64;      /* for its constants; see expression.c */
  int input_count, arg_count, param_count; /* params are inputs, then attributes, then outputs */
  int saved_count;                         /* outputs that are declared `saved`; they come last */
  int named_dim_count, type_variable_count;
  /* Sets of params, so that a step of a call looks only at those that concern it. */
  param_set tensors, written, typed_args, shaped_inputs, broadcast_inputs, dim_givers;
  param_set copies;       /* the outputs with a `same_as`, which we fill in for the kernel */
  bool has_dims;          /* some shape is more than `[*]`, or some list's length has a name */
  dtype_set alike_dtypes; /* for which a call may take the fast path of alike.c */
  uint8_t first_with_initial[INITIALS]; /* the param at which a search for a name starts */
  const char *named_dims[MAX_NAMED_DIMS];
  struct {
    const char *name;
    dtype_set dtypes;
  } type_variables[MAX_TYPE_VARIABLES];
  param params[MAX_PARAMS];
  int default_count;
  param_value defaults[MAX_DEFAULTS];
  char names[]; /* what the names above point into */
};

static inline bool param_is_tensor(const param *p) { return p->kind <= PARAM_OUTPUT; }
static inline bool param_is_written(const param *p) {
  return p->mutated || p->kind == PARAM_OUTPUT;
}
static inline bool param_is_read_at_times(const param *p) { return p->read_for || p->read_choices; }

/* An output that is declared `float32 | float64`, and has the precision of its call. */
static inline bool param_follows_precision(const param *p) {
  return p->kind == PARAM_OUTPUT && p->gradient_of == NONE && p->type_variable == NONE &&
         p->dtypes == (dtype_bit(EXT_FLOAT32) | dtype_bit(EXT_FLOAT64));
}

static inline bool op_is_pointwise(const ext_op *op) { return op->def.flags & EXT_OP_POINTWISE; }

/* How a host spells a value of the param. */
static inline ext_arg_kind param_arg_kind(const param *p) {
  switch (p->kind) {
    case PARAM_INPUT: return EXT_ARG_TENSOR;
    case PARAM_BOOL:
    case PARAM_INT: return EXT_ARG_INT;
    case PARAM_FLOAT: return EXT_ARG_FLOAT;
    default: return EXT_ARG_STRING;
  }
}

static inline int op_output_count(const ext_op *op) { return op->param_count - op->arg_count; }

/* How many outputs every caller gets: all but the `saved` ones. */
static inline int op_returned_count(const ext_op *op) {
  return op_output_count(op) - op->saved_count;
}

static inline int op_search_start(const ext_op *op, const char *name) {
  return op->first_with_initial[(unsigned char)name[0] % INITIALS];
}

/* The index of the param whose name is the first `length` characters of `name`, or NONE. */
int op_find_param(const ext_op *op, const char *name, size_t length);

/* The length of "x" in "x_grad", or 0 for a name with no such ending. */
size_t gradient_stem(const char *name);

/* The bytes that `names` needs. */
size_t declaration_names_size(const ext_op_def *def);

/* Fills in a zeroed op from its `def`. */
ext_status declaration_parse(ext_op *op);

/* Refuses an EXT_POINTWISE that C would misread, as it does 1/2, and sets `needs_float64`. */
ext_status expressions_check(ext_op *op);

/* Fails unless `gradient` takes only what `op` can give it, and gives gradients of its inputs. */
ext_status declaration_check_gradient(const ext_op *gradient, const ext_op *op);

static inline ext_status op_check_usable(const ext_op *op) {
  if (op)
    return op->mistake ? ext_fail(EXT_RUNTIME_ERROR, "%s: %s", op->name, op->mistake) : EXT_OK;
  ext_fail(EXT_INVALID_ARGUMENT, "the op is NULL");
  return EXT_INVALID_ARGUMENT; /* spelt out for the static analyzer */
}

/* For an op that was found by the name in a saved file. */
static inline ext_status op_check_unambiguous(const ext_op *op) {
  const char *ambiguity = __atomic_load_n(&op->ambiguity, __ATOMIC_ACQUIRE);
  return ambiguity ? ext_fail(EXT_RUNTIME_ERROR, "%s", ambiguity) : EXT_OK;
}

/* Names are so short that this loop is quicker than a call to strcmp. */
static inline bool same_name(const char *a, const char *b) {
  for (; *a == *b; a++, b++) {
    if (!*a) return true;
  }
  return false;
}

/* Converts a single value of the given kind to what the attribute holds. */
ext_status attribute_convert(const param *attribute, ext_arg_kind kind, param_value *value);

/* Fails with "is a string, but must be an int", or the like. */
COLD ext_status param_refuse_kind(const param *p, ext_arg_kind kind);

static inline const char *choice_name(const param *attribute, int64_t position) {
  int i = 0;
  while (attribute->choices[i].position != position) i++;
  return attribute->choices[i].name;
}
