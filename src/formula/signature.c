/* Parses what stands before an op's body: `name(params) -> (outputs) where types`. */
#include <ctype.h>
#include <math.h>
#include <stdlib.h>

#include "syntax.h"

int find_param(const signature *op, const char *name) {
  for (int i = 0; i < op->param_count; i++) {
    if (same(op->params[i].name, name)) return i;
  }
  return NONE;
}

int find_variable(const signature *op, const char *name) {
  for (int i = 0; i < op->variable_count; i++) {
    if (same(op->variables[i].name, name)) return i;
  }
  return NONE;
}

static _Noreturn void refuse_dtype(scanner *s, token name) {
  guess g = {.wanted = name.text};
  dtypes_consider(&g);
  fail(s->source, name.at, "'%s' is not a dtype; %s", name.text,
       guess_remedy(s->source, &g,
                    "write one such as float32 or int64, or a type variable, which starts with a "
                    "capital letter"));
}

/* The index of the type variable of that name, which its first use adds. */
static int use_variable(scanner *s, signature *op, token name) {
  if (!isupper((unsigned char)name.text[0])) refuse_dtype(s, name);
  int found = find_variable(op, name.text);
  if (found != NONE) return found;
  if (op->variable_count == MAX_TYPE_VARIABLES)
    fail(s->source, name.at, "an op may have up to %d type variables; let some tensors share one",
         MAX_TYPE_VARIABLES);
  op->variables[op->variable_count] = (type_variable){.name = name.text, .at = name.at};
  return op->variable_count++;
}

/* Parses a choice such as `T | float32`, whose first word, `name`, has been taken already. */
static void parse_dtypes(scanner *s, signature *op, param *p, token name) {
  for (;; name = expect_name(s, "a dtype")) {
    int dtype = dtype_named(s->source, name);
    if (!dtype && p->variable != NONE)
      fail(s->source, name.at, "a tensor may have one type variable; leave this one out");
    if (!dtype) p->variable = use_variable(s, op, name);
    p->dtypes |= dtype ? 1U << dtype : 0;
    if (!accept(s, "|")) return;
  }
}

static shape_kind parse_shape(scanner *s, signature *op) {
  const char *at = s->next.at;
  expect(s, "[", "and the tensor's shape, as in T[..., H]");
  bool has_rows = accept(s, "...");
  shape_kind shape = has_rows ? SHAPE_ROWS : accept(s, "*") ? SHAPE_ANY : SHAPE_SCALAR;
  if (shape != SHAPE_ANY && (!has_rows || accept(s, ",")) && s->next.kind == TOKEN_NAME &&
      !same(s->next.text, "_")) {
    token width = scan(s);
    if (op->width && !same(op->width, width.text) && same(s->next.text, "]")) {
      fail(s->source, width.at,
           "all of an op's rows have one length, which is %s here; two need a hand-written kernel",
           op->width);
    }
    op->width = width.text;
    shape = has_rows ? SHAPE_ELEMENTS : SHAPE_COLUMNS;
  }
  if (accept(s, "]")) return shape;
  fail(
      s->source, at,
      "a shape is [..., H], [...], [H], [] or [*], with any name for H; others need a hand-written "
      "kernel");
}

/* A number with its sign, inf, true or false. */
static token parse_constant(scanner *s) {
  const char *at = s->next.at;
  bool is_negative = accept(s, "-");
  if (!is_negative) accept(s, "+");
  token number = scan(s);
  if (same(number.text, "inf")) {
    number.kind = TOKEN_REAL, number.real = INFINITY;
  } else if (same(number.text, "true") || same(number.text, "false")) {
    number.kind = TOKEN_INTEGER, number.integer = number.text[0] == 't';
    number.real = (double)number.integer;
  } else if (number.kind != TOKEN_INTEGER && number.kind != TOKEN_REAL) {
    fail(s->source, at, "expected a number, inf, true or false");
  }
  if (is_negative) number.real = -number.real, number.integer = -number.integer;
  number.at = at;
  return number;
}

static const char *parse_default(scanner *s, const param *attribute) {
  if (attribute->kind == PARAM_DTYPE) {
    token name = expect_name(s, "a dtype");
    if (!dtype_named(s->source, name)) refuse_dtype(s, name);
    return dtype_name(dtype_named(s->source, name));
  }
  token number = parse_constant(s);
  if (attribute->kind != PARAM_FLOAT && number.kind != TOKEN_INTEGER)
    fail(s->source, number.at, "this is not an integer; declare %s as float", attribute->name);
  if (attribute->kind == PARAM_BOOL) return number.integer ? "true" : "false";
  if (attribute->kind == PARAM_INT)
    return format_text(s->source, "%lld", (long long)number.integer);
  return shortest_text(s->source, number.real);
}

/* Takes one word such as `optional` or `mut`. False if there is none. */
static bool parse_qualifier(scanner *s, param *p) {
  token word = s->next;
  if (accept(s, "strided")) return true; /* a formula takes any strides anyway */
  if (accept(s, "list") || accept(s, "saved") || accept(s, "shape") || accept(s, "string") ||
      accept(s, "any"))
    fail(s->source, word.at, "a formula has no '%s'; that needs a hand-written kernel", word.text);
  bool *qualifier = accept(s, "optional")    ? &p->optional
                    : accept(s, "mut")       ? &p->mutated
                    : accept(s, "broadcast") ? &p->broadcast
                    : accept(s, "nograd")    ? &p->nograd
                                             : NULL;
  if (!qualifier) return false;
  bool is_input = p->kind == PARAM_INPUT, is_for_outputs = qualifier == &p->nograd;
  if (is_input == is_for_outputs) {
    fail(s->source, word.at, "'%s' is for %s", word.text,
         is_input ? "outputs; for an input write stop_gradient(x) in the body"
                  : "inputs; leave it out");
  }
  return *qualifier = true;
}

static void parse_attribute(scanner *s, signature *op, param *p, token type) {
  p->kind = same(type.text, "float")  ? PARAM_FLOAT
            : same(type.text, "int")  ? PARAM_INT
            : same(type.text, "bool") ? PARAM_BOOL
                                      : PARAM_DTYPE;
  if (p->kind == PARAM_DTYPE &&
      (dtype_named(s->source, type) || !isupper((unsigned char)type.text[0]))) {
    fail(s->source, type.at,
         "an attribute is a float, an int or a bool, and a tensor has a shape, as in float32[*]");
  }
  if (p->kind == PARAM_DTYPE) p->variable = use_variable(s, op, type);
  if (accept(s, "=")) p->default_text = parse_default(s, p);
}

static void parse_param(scanner *s, signature *op, param_kind kind) {
  token name = expect_name(s, "a name, as in x: T[..., H]");
  if (find_param(op, name.text) != NONE)
    fail(s->source, name.at, "'%s' is declared twice; to write an input in place, declare it mut",
         name.text);
  if (op->param_count == MAX_PARAMS)
    fail(s->source, name.at, "an op may have up to %d inputs, attributes and outputs; split it",
         MAX_PARAMS);
  param *p = &op->params[op->param_count++];
  *p = (param){.name = name.text, .at = name.at, .kind = kind, .variable = NONE};
  expect(s, ":", "and a type, as in x: T[..., H] or eps: float");
  bool is_qualified = false;
  while (parse_qualifier(s, p)) is_qualified = true;
  token type = expect_name(s, "a type, such as T[..., H] or float");
  if (kind == PARAM_INPUT && !is_qualified && !same(s->next.text, "[") &&
      !same(s->next.text, "|")) {
    parse_attribute(s, op, p, type);
    return;
  }
  if (kind == PARAM_INPUT && p > op->params && !is_tensor(p - 1))
    fail(s->source, name.at, "tensors come before attributes; move %s before %s", p->name,
         p[-1].name);
  parse_dtypes(s, op, p, type);
  p->shape = parse_shape(s, op);
  if (p->optional) {
    expect(s, "=", "and the number that it stands for when it is absent, as in optional T[H] = 0");
    p->fill = parse_constant(s);
  } else if (same(s->next.text, "=")) {
    fail(s->source, s->next.at,
         "only an input that is declared optional may have a default; write optional before its "
         "type");
  }
}

static void parse_params(scanner *s, signature *op, param_kind kind) {
  expect(s, "(", kind == PARAM_INPUT ? "and the op's parameters" : "around the outputs");
  while (!accept(s, ")")) {
    parse_param(s, op, kind);
    if (!accept(s, ",") && !same(s->next.text, ")")) expect(s, ",", "or ')' after a parameter");
  }
}

/* Parses the `I: int32 | int64; T: ...` after `where`. */
static void parse_where(scanner *s, signature *op) {
  do {
    token name = expect_name(s, "a type variable, as in where I: int32 | int64");
    int found = find_variable(op, name.text);
    if (found == NONE || op->variables[found].dtypes) {
      fail(s->source, name.at, "%s %s; leave it out", name.text,
           found == NONE ? "is not the type of any parameter" : "has its dtypes already");
    }
    expect(s, ":", "and its dtypes");
    do {
      token dtype = expect_name(s, "a dtype");
      if (!dtype_named(s->source, dtype)) refuse_dtype(s, dtype);
      op->variables[found].dtypes |= 1U << dtype_named(s->source, dtype);
    } while (accept(s, "|"));
  } while (accept(s, ";") && !same(s->next.text, "{"));
}

void parse_signature(scanner *s, signature *op) {
  token name = expect_name(s, "the op's name");
  op->name = name.text;
  op->at = name.at;
  parse_params(s, op, PARAM_INPUT);
  if (accept(s, "->")) parse_params(s, op, PARAM_OUTPUT);
  if (accept(s, "where")) parse_where(s, op);
  for (int i = 0; i < op->variable_count; i++) {
    if (!op->variables[i].dtypes) op->variables[i].dtypes = FLOATS;
  }
}
