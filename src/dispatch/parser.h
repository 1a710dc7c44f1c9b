/* The state of a parse, which declaration.c leads. */
#pragma once

#include "dispatch/op.h"
#include "dispatch/scanner.h"

/* What every call has settled by the point that is being parsed, whichever inputs it leaves out. */
typedef struct knowledge {
  uint64_t symbols, type_variables; /* a bit each */
  bool shared_dims;
} knowledge;

typedef struct parser {
  scanner scan;
  ext_op *op;
  knowledge known;
  const char *readings[MAX_PARAMS]; /* by input, the text after its `read`; or NULL */
} parser;

/* ---- reading.c ---- */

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
ext_status parse_give_symbol(parser *p, const char *name, param *giver);
