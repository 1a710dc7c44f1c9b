/* Checks the expressions of an EXT_POINTWISE for the places where C differs from mathematics.
 *
 *  - C divides integers as integers, so `1/2 * x` is 0. An int has 32 bits, so `1 << 31` is
 *    negative. And `0 < x < 1` compares 1 with the truth of `0 < x`. Those are refused.
 *  - In a C file each literal is narrowed to float, which keeps `0.5 * x` out of double. But then
 *    `1 - 0.99999` loses digits that C++, and so the GPU, keeps. Such an op is computed in float64.
 *
 * The compiler has accepted the text already. So this precedence-climbing parser follows only the
 * types and the constants, and steps over whatever it does not know. */
#include <ctype.h>
#include <float.h>
#include <limits.h>
#include <math.h>
#include <string.h>

#include "declaration/op.h"
#include "declaration/scanner.h"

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
  bool is_int; /* a constant of C's type int, and not of a wider one */
} value;

static const value other = {.kind = OTHER, .varies = true, .wide = 1, .narrow = 1};
static const value truth = {.kind = INTEGER, .varies = true, .wide = 1, .narrow = 1};

/* A part of the text that does not mean what it seems to. */
typedef struct mistake {
  const char *start, *end;
  const char *why; /* NULL if there is none */
} mistake;

typedef struct reader {
  scanner scan;
  mistake first;
  /* An int that overflows may come back into range, as in `(1 << 31) - 1`, and is then right. So
   * we count the ints that are still out of range, and forget `overflow` when none is. */
  mistake overflow;
  int wrapped_count;
  bool may_have_template; /* whose < and > look like comparisons */
  bool loses_digits, has_double_cast, has_inexact_literal;
} reader;

static const char name_chars[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ_0123456789:";

static value read_conditional(reader *r);
static value read_unary(reader *r);

static void note_mistake(const reader *r, mistake *kept, const char *start, const char *why) {
  if (!kept->why) *kept = (mistake){start, r->scan.at, why};
}

static bool wraps(value v) { return v.is_int && (v.wide < INT_MIN || v.wide > INT_MAX); }

/* The result of a sum, a product or a negation replaces its operands in `wrapped_count`. */
static void count_wrapped(reader *r, const char *start, value result, int wrapped_operands) {
  if (!result.is_int) return;
  r->wrapped_count += wraps(result) - wrapped_operands;
  if (r->wrapped_count == 0) r->overflow.why = NULL;
  if (wraps(result)) {
    note_mistake(r, &r->overflow, start,
                 "is too large for an int, so C would wrap it; write it with a decimal point, or "
                 "as in 1LL << 31");
  }
}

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
  value number = {.kind = INTEGER, .wide = scan_leading_real(&r->scan)};
  bool is_hex = tolower(start[1]) == 'x';
  if (start + strcspn(start, is_hex ? ".pP" : ".eE") < r->scan.at) number.kind = LITERAL;
  if (tolower(*r->scan.at) == 'f') number.wide = (float)number.wide;
  bool has_suffix = isalpha((unsigned char)*r->scan.at);
  number.is_int = number.kind == INTEGER && !has_suffix && number.wide <= INT_MAX;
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
  r->may_have_template |= *r->scan.at == '<' && strchr(r->scan.at, '>');
  while (scan_mark(&r->scan, "(") || scan_mark(&r->scan, "[") || scan_mark(&r->scan, "{"))
    read_group(r);
  return other;
}

static value read_unary(reader *r) {
  if (scan_mark(&r->scan, "+")) return read_unary(r);
  if (scan_mark(&r->scan, "!")) return read_unary(r), truth;
  if (!scan_mark(&r->scan, "-")) return read_operand(r);
  const char *start = r->scan.taken;
  value operand = read_unary(r), negated = operand;
  negated.wide = -operand.wide;
  negated.narrow = -operand.narrow;
  count_wrapped(r, start, negated, wraps(operand));
  return negated;
}

static double apply(char sign, double a, double b) {
  return sign == '+' ? a + b : sign == '-' ? a - b : sign == '*' ? a * b : a / b;
}

static value arithmetic(reader *r, const char *start, char sign, value a, value b) {
  enum { HARMLESS_ULPS = 4 };
  if (a.kind == OTHER || b.kind == OTHER) return other;
  value result = {a.kind > b.kind ? a.kind : b.kind, a.varies || b.varies,
                  apply(sign, a.wide, b.wide), (float)apply(sign, a.narrow, b.narrow),
                  a.is_int && b.is_int};
  if (result.kind == LITERAL) {
    float right = (float)result.wide;
    r->loses_digits |=
        result.narrow != right && !isnan(right) &&
        !(fabsf(result.narrow - right) <= HARMLESS_ULPS * FLT_EPSILON * fabsf(right));
    return result;
  }
  if (sign != '/') {
    count_wrapped(r, start, result, wraps(a) + wraps(b));
  } else if (result.varies || result.wide != trunc(result.wide)) {
    note_mistake(r, &r->first, start,
                 "divides integers, so C would drop the remainder; give one side a decimal point, "
                 "as in 1.0 / 2");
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
  int comparisons = 0;
  for (const struct binary *b; (b = take_binary(r, least_level));) {
    value right = read_binary(r, b->level + 1);
    if (b->level == 7 && ++comparisons > 1 && !r->may_have_template) {
      note_mistake(r, &r->first, start,
                   "would compare with the truth of its first comparison; join the two with &&");
    }
    if (strchr("+-*/", *b->mark)) {
      left = arithmetic(r, start, *b->mark, left, right);
    } else if (strcmp(b->mark, "<<") == 0 && !left.varies && !right.varies) {
      /* A shift is a product with a power of two. That power is not in the text, so it is counted
       * here for `arithmetic` to take off again. */
      value power = {.kind = INTEGER, .wide = exp2(right.wide), .is_int = left.is_int};
      r->wrapped_count += wraps(power);
      left = arithmetic(r, start, '*', left, power);
    } else {
      bool is_truth = b->level <= 2 || b->level == 6 || b->level == 7;
      left = is_truth || (left.kind == INTEGER && right.kind == INTEGER) ? truth : other;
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
  result.is_int = false;
  return result;
}

ext_status expressions_check(ext_op *op) {
  reader r = {.scan = {.text = op->def.expressions_, .at = op->def.expressions_}};
  read_conditional(&r);
  op->needs_float64 = r.loses_digits || (r.has_double_cast && r.has_inexact_literal);
  mistake found = r.first.why ? r.first : r.overflow;
  if (!found.why) return EXT_OK;
  int length = (int)(found.end - found.start);
  while (found.start[length - 1] == ' ') length--;
  return ext_fail(EXT_RUNTIME_ERROR, "'%.*s' %s", length, found.start, found.why);
}
