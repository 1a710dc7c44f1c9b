/* Reads the expressions of an EXT_POINTWISE for the two places where C is not mathematics.
 *
 *  - C divides integers as integers, so `1/2 * x` is 0. That is refused.
 *  - In a C file each literal is narrowed to float, which keeps `0.5 * x` out of double. But then
 *    `1 - 0.99999` loses digits that C++, and so the GPU, keeps. Such an op is computed in float64.
 *
 * The compiler has accepted the text already. So this is a precedence parser that follows only the
 * types and the constants, and steps over whatever it does not know. */
#include <ctype.h>
#include <ext_tensor/pointwise_loop.h>
#include <float.h>
#include <math.h>
#include <string.h>

#include "dispatch/call.h"
#include "dispatch/scanner.h"

typedef enum value_kind {
  INTEGER, /* made of integer literals and comparisons */
  LITERAL, /* the same with a real literal among them */
  OTHER,   /* an input, a function's result, or an integer that a cast asked for */
} value_kind;

typedef struct value {
  value_kind kind;
  bool varies; /* as a comparison of inputs does. It is then taken to be 1 */
  double wide; /* as C++ works it out */
  float narrow;
} value;

static const value other = {OTHER, true, 1, 1};

typedef struct reader {
  scanner scan;
  const char *division, *division_end; /* the first that drops a remainder, or NULL */
  bool loses_digits, has_double_cast, has_inexact_literal;
} reader;

static const char name_chars[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ_0123456789:";

static value read_conditional(reader *r);
static value read_unary(reader *r);

/* Up to the closing bracket: a list of arguments, or the statements of a `({ ... })`. */
static value read_group(reader *r) {
  value last = other;
  while (!scan_at_end(&r->scan) && !strchr(")]}", *r->scan.at)) {
    const char *start = r->scan.at;
    last = read_conditional(r);
    if (r->scan.at == start) r->scan.at++;
  }
  if (*r->scan.at) r->scan.at++;
  return last;
}

static value read_number(reader *r) {
  const char *start = r->scan.at;
  value number = {INTEGER, false, scan_leading_real(&r->scan), 0};
  bool is_hex = tolower(start[1]) == 'x';
  if (start + strcspn(start, is_hex ? ".pP" : ".eE") < r->scan.at) number.kind = LITERAL;
  if (tolower(*r->scan.at) == 'f') number.wide = (float)number.wide;
  while (isalnum((unsigned char)*r->scan.at)) r->scan.at++;
  number.narrow = (float)number.wide;
  r->has_inexact_literal |= number.narrow != number.wide;
  return number;
}

/* With any template arguments, whose < and > would else be taken for comparisons. */
static void skip_name(scanner *s) {
  while (*s->at && strchr(name_chars, *s->at) && (*s->at != ':' || s->at[1] == ':'))
    s->at += *s->at == ':' ? 2 : 1;
  const char *end = s->at + 1;
  while (*s->at == '<' && *end && (strchr(name_chars, *end) || strchr(", ", *end))) end++;
  if (*s->at == '<' && end[0] == '>' && end[1] && strchr("(:", end[1])) {
    s->at = end + 1;
    skip_name(s);
  }
}

/* After a `(`. Names alone in parentheses are a type if an operand follows them. */
static bool skip_cast(reader *r) {
  static const char *const real_types[] = {"double", "float"};
  scanner after = r->scan;
  for (int i = 0; i < 2; i++) {
    if (!scan_keyword(&after, real_types[i]) || !scan_mark(&after, ")")) continue;
    r->has_double_cast |= i == 0;
    return r->scan = after, true;
  }
  after = r->scan;
  while (isalpha((unsigned char)*after.at) || *after.at == '_' || *after.at == ' ') {
    after.at += *after.at == ' ' ? 1 : strspn(after.at, name_chars);
  }
  if (after.at == r->scan.at || !scan_mark(&after, ")") || scan_at_end(&after)) return false;
  if (!strchr(name_chars, *after.at) && !strchr("(.", *after.at)) return false;
  return *after.at != ':' && (r->scan = after, true);
}

static value read_operand(reader *r) {
  if (scan_at_end(&r->scan)) return other;
  unsigned char first = (unsigned char)*r->scan.at;
  if (isdigit(first) || (first == '.' && isdigit((unsigned char)r->scan.at[1])))
    return read_number(r);
  if (scan_mark(&r->scan, "(")) return skip_cast(r) ? (read_unary(r), other) : read_group(r);
  skip_name(&r->scan);
  while (scan_mark(&r->scan, "(") || scan_mark(&r->scan, "[") || scan_mark(&r->scan, "{"))
    read_group(r);
  return other;
}

static value read_unary(reader *r) {
  if (scan_mark(&r->scan, "+")) return read_unary(r);
  if (scan_mark(&r->scan, "!")) return read_unary(r), (value){INTEGER, true, 1, 1};
  if (!scan_mark(&r->scan, "-")) return read_operand(r);
  value negated = read_unary(r);
  return (value){negated.kind, negated.varies, -negated.wide, -negated.narrow};
}

static double apply(char sign, double a, double b) {
  return sign == '+' ? a + b : sign == '-' ? a - b : sign == '*' ? a * b : a / b;
}

static value arithmetic(reader *r, const char *start, char sign, value a, value b) {
  enum { HARMLESS_ULPS = 4 };
  if (a.kind == OTHER || b.kind == OTHER) return other;
  value result = {a.kind > b.kind ? a.kind : b.kind, a.varies || b.varies,
                  apply(sign, a.wide, b.wide), (float)apply(sign, a.narrow, b.narrow)};
  if (result.kind == LITERAL) {
    float right = (float)result.wide;
    r->loses_digits |=
        result.narrow != right && !isnan(right) &&
        !(fabsf(result.narrow - right) <= HARMLESS_ULPS * FLT_EPSILON * fabsf(right));
    return result;
  }
  if (sign == '/' && !r->division && (result.varies || result.wide != trunc(result.wide))) {
    r->division = start;
    r->division_end = r->scan.at;
  }
  result.narrow = (float)result.wide; /* both languages keep integers exact */
  return result;
}

/* Longer marks come before those that they start with. A higher level binds tighter. */
static const struct binary {
  const char *mark;
  int level;
} binaries[] = {{"||", 1}, {"&&", 2}, {"==", 6}, {"!=", 6}, {"<<", 8}, {">>", 8},
                {"<=", 7}, {">=", 7}, {"|", 3},  {"^", 4},  {"&", 5},  {"<", 7},
                {">", 7},  {"+", 9},  {"-", 9},  {"*", 10}, {"/", 10}, {"%", 10}};

static const struct binary *take_binary(reader *r, int least_level) {
  for (size_t i = 0; i < sizeof binaries / sizeof *binaries; i++) {
    scanner after = r->scan;
    if (!scan_mark(&after, binaries[i].mark)) continue;
    return binaries[i].level < least_level ? NULL : (r->scan = after, &binaries[i]);
  }
  return NULL;
}

static value read_binary(reader *r, int least_level) {
  scan_at_end(&r->scan);
  const char *start = r->scan.at;
  value left = read_unary(r);
  for (const struct binary *b; (b = take_binary(r, least_level));) {
    value right = read_binary(r, b->level + 1);
    if (strchr("+-*/", *b->mark)) {
      left = arithmetic(r, start, *b->mark, left, right);
    } else if (strcmp(b->mark, "<<") == 0 && !left.varies && !right.varies) {
      left = arithmetic(r, start, '*', left, (value){INTEGER, false, exp2(right.wide), 1});
    } else {
      bool is_truth = b->level <= 2 || b->level == 6 || b->level == 7;
      left = is_truth || (left.kind == INTEGER && right.kind == INTEGER)
                 ? (value){INTEGER, true, 1, 1}
                 : other;
    }
  }
  return left;
}

static value read_conditional(reader *r) {
  value condition = read_binary(r, 1);
  if (!scan_mark(&r->scan, "?")) return condition;
  value taken = read_conditional(r);
  value otherwise = scan_mark(&r->scan, ":") ? read_conditional(r) : other;
  value result = taken.kind >= otherwise.kind ? taken : otherwise;
  result.varies = true;
  return result;
}

ext_status expressions_check(ext_op *op) {
  reader r = {.scan = {.text = op->def.expressions_, .at = op->def.expressions_}};
  read_conditional(&r);
  op->needs_float64 = r.loses_digits || (r.has_double_cast && r.has_inexact_literal);
  if (!r.division) return EXT_OK;
  int length = (int)(r.division_end - r.division);
  while (r.division[length - 1] == ' ') length--;
  return ext_fail(EXT_RUNTIME_ERROR,
                  "'%.*s' divides integers, so C would drop the remainder; give one side a "
                  "decimal point, as in 1.0 / 2",
                  length, r.division);
}

bool ext_needs_float64_(const ext_call *call) { return call && call->op->needs_float64; }
