/* The state of the parser for declarations, and what its files share. It is a recursive-descent
 * parser, which parse.c starts. docs/declarations.md has the grammar. */
#pragma once

#include "declaration/op.h"
#include "declaration/scanner.h"

/* The names that are sure to have a value at this point of the declaration, in every call. A name
 * that only an optional input gives is not among them. An output may use only these. */
typedef struct knowledge {
  uint64_t named_dims, type_variables; /* a bit each */
  bool shared_dims;
} knowledge;

typedef struct parser {
  scanner scan;
  ext_op *op;
  knowledge known;
  const char *readings[MAX_PARAMS]; /* by input, the text after its `read`; or NULL */
} parser;

/* ---- parse.c ---- */

/* The index of a variable of `.types`, or NONE. */
int op_find_type_variable(const ext_op *op, const char *name);

/* What every param starts with: `name:`, and then `list(...)` if it is there. */
ext_status parse_head(parser *p, param_kind kind, param *to);

/* Inserts a param at `index` among the op's. */
ext_status parse_add_param(parser *p, int index, const param *added);

/* ---- parse_attributes.c ---- */

ext_status parse_attribute(parser *p);

/* ---- parse_reads.c ---- */

/* What follows `read`, once every param is known. */
ext_status parse_reading(parser *p, param *input);

/* ---- parse_dims.c ---- */

/* `[N, 2 * D]`. */
ext_status parse_shape(parser *p, param *tensor);

/* Fails unless every call has a value for each name, and any `...`, in a `broadcast` input's shape.
 * It is for when all the inputs are known. */
ext_status parse_check_dims_given(const parser *p, const param *input, const scanner *place);

/* What follows `list`: `(N)`, `(N <= 64)` or `(2)`. */
ext_status parse_list_length(parser *p, param *list);

/* Makes `name` a dim that the param gives a value to, by being an int or a list. */
ext_status parse_give_dim(parser *p, const char *name, param *giver);
