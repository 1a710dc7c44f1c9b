/* Prints a program's table of values, and each stage as straight-line C.
 *
 * A stage's nodes are printed in the order of their ids. Most become a `const` variable, but short
 * arithmetic that is used once is written into its user, so that the result is fit to read. */
#include <ctype.h>
#include <math.h>

#include "program.h"

enum { MAX_INLINED = 60 }; /* characters; a longer term gets a line of its own */

/* How tightly an expression binds, which decides whether it needs parentheses as an operand. */
typedef enum binding { LOOSE, A_SUM, A_PRODUCT, ATOM } binding;

typedef struct c_expression {
  const char *text;
  binding binding;
} c_expression;

typedef struct printer {
  FILE *to;
  const program *p;
  int stage;
  c_expression *expressions; /* by id */
} printer;

static const char *capitals(source *s, const char *text) {
  char *copy = format_text(s, "%s", text);
  for (char *c = copy; *c; c++) *c = (char)toupper((unsigned char)*c);
  return copy;
}

const char *dtype_constant(source *s, int dtype) {
  return format_text(s, "EXT_%s", dtype ? capitals(s, dtype_name(dtype)) : "NO_DTYPE");
}

static const char *literal_text(source *s, const node *n) {
  if (n->type == TYPE_BOOL) return n->integer ? "true" : "false";
  if (n->type == TYPE_INTEGER) return format_text(s, "INT64_C(%lld)", (long long)n->integer);
  if (isnan(n->real)) return "(real)NAN";
  if (isinf(n->real)) return n->real > 0 ? "(real)INFINITY" : "(real)-INFINITY";
  const char *digits = shortest_text(s, n->real);
  return format_text(s, "(real)%s%s", digits, same(digits, "-0") ? ".0" : "");
}

/* A macro of the row layer, such as "EXT_ROW_INT(3)". */
static const char *accessor(const printer *pr, int index, const char *kind) {
  return format_text(pr->p->g->source, "EXT_%s%s(%d)", kind,
                     pr->p->values[index].is_integer ? "_INT" : "", index);
}

/* The C of a leaf that is not a value of the layer's. */
static const char *leaf_text(const printer *pr, const node *n) {
  static const char *const types[] = {"bool", "int", "float"};
  const signature *op = pr->p->g->op;
  source *s = pr->p->g->source;
  switch (n->op) {
    case LITERAL: return literal_text(s, n);
    case ATTRIBUTE:
      return format_text(s, "ext_attr_%s(call, \"%s\")", types[n->type], op->params[n->index].name);
    case IS_PRESENT:
      return format_text(s, "ext_input(call, \"%s\") != NULL", op->params[n->index].name);
    case IS_GRADIENT_PRESENT:
      return format_text(s, "ext_input(call, \"%s_grad\") != NULL", op->params[n->index].name);
    case WIDTH: return format_text(s, "ext_dim(call, \"%s\")", op->width);
    case DTYPE:
      return n->index == NONE
                 ? dtype_constant(s, (int)n->integer)
                 : format_text(s, "ext_type(call, \"%s\")", op->variables[n->index].name);
    default: return primitives[n->op].text;
  }
}

/* The node's C, with $0, $1 and $2 for its operands, and @ before a function of libm. */
static const char *pattern_of(const printer *pr, const node *n) {
  const primitive *p = &primitives[n->op];
  const node *a = n->operands[0];
  source *s = pr->p->g->source;
  if (n->op == SELECT && n->type == TYPE_REAL) return "ext_select($0, $1, $2)";
  if (n->op == TO_REAL) return a->type == TYPE_BOOL ? "$0 ? (real)1 : (real)0" : "(real)$0";
  if (n->op == TO_INTEGER)
    return a->type == TYPE_BOOL ? "$0 ? INT64_C(1) : INT64_C(0)" : "(int64_t)(int32_t)$0";
  if (n->op == ENTRY)
    return format_text(s, "EXT_ENTRY%s(%d, $1)", n->type == TYPE_INTEGER ? "_INT" : "",
                       pr->p->value_of[a->id]);
  if (n->type == TYPE_INTEGER && p->on_integers) return p->on_integers;
  if (is_pass(pr->stage) && p->quick && !n->must_be_exact) return p->quick;
  if (is_pass(pr->stage) && n->op == DIVIDE && n->operands[1]->level != PER_ELEMENT)
    return "ext_divide_by_row($0, $1)";
  if (p->text) return p->text;
  if (!isalpha((unsigned char)p->name[0]))
    return format_text(s, p->arity == 1 ? "%s$0" : "$0 %s $1", p->name);
  return format_text(s, "%s%s(%.*s)", p->flags & FROM_LIBM ? "@" : "", p->name, 4 * p->arity - 2,
                     "$0, $1, $2");
}

/* A pattern is an ATOM if it is one call, unlike `(real)$0` or `f($0) + g($0)`. */
static binding binding_of(const char *pattern) {
  if (same(pattern, "$0 + $1") || same(pattern, "$0 - $1")) return A_SUM;
  if (same(pattern, "$0 * $1") || same(pattern, "$0 / $1")) return A_PRODUCT;
  bool is_call =
      strcspn(pattern, " ") > strcspn(pattern, "(") && pattern[0] != '(' && !strstr(pattern, ") +");
  return is_call && pattern[strlen(pattern) - 1] == ')' ? ATOM : LOOSE;
}

/* The text that replaces one $0, $1 or $2 of a pattern: in parentheses, if it needs them. */
static const char *operand_text(const printer *pr, const node *n, const char *pattern,
                                const char *placeholder) {
  const int index = placeholder[1] - '0';
  const c_expression operand = pr->expressions[n->operands[index]->id];
  const binding around = binding_of(pattern);
  bool is_argument = placeholder > pattern && placeholder[2] && strchr(",)", placeholder[2]) &&
                     (placeholder[-1] == '(' || placeholder[-1] == ' ') && around == ATOM;
  /* a + b + c needs none on the left, but a + (b + c) rounds differently. */
  bool binds_first =
      (around == A_SUM || around == A_PRODUCT) && operand.binding >= around + (index > 0);
  bool needs_none = operand.binding == ATOM || is_argument || binds_first;
  return needs_none ? operand.text : format_text(pr->p->g->source, "(%s)", operand.text);
}

/* Fills in a node's pattern. */
static c_expression expand_pattern(const printer *pr, const node *n) {
  source *s = pr->p->g->source;
  const char *pattern = pattern_of(pr, n), *text = "";
  for (const char *c = pattern; *c;) {
    int length = *c == '$' ? 2 : *c == '@' ? (int)strcspn(c, "(") : (int)strcspn(c, "$@");
    if (*c == '$') {
      text = format_text(s, "%s%s", text, operand_text(pr, n, pattern, c));
    } else if (*c == '@') {
      /* A term that is compared with a copy of itself must not vary by a bit, as it may between
       * the vector and the scalar form of a function. */
      text =
          format_text(s, n->must_be_exact && n->is_self_compared ? "%sext_scalar(%.*s)" : "%s%.*s",
                      text, length - 1, c + 1);
    } else {
      text = format_text(s, "%s%.*s", text, length, c);
    }
    c += length;
  }
  return (c_expression){text, binding_of(pattern)};
}

/* Prints a variable for a node. A user's name gets a prefix, so that it can't be a keyword or a
 * macro. */
static c_expression print_variable(const printer *pr, const node *n, const char *text) {
  static const char *const types[] = {"bool", "int64_t", "real"};
  const char *name =
      format_text(pr->p->g->source, "v%d%s%s", n->id, n->name ? "_" : "", n->name ? n->name : "");
  fprintf(pr->to, "  const %s %s = %s;\n", types[n->type], name, text);
  return (c_expression){name, ATOM};
}

/* Returns how later lines refer to a node, having printed a variable for it if it needs one. Loads
 * and calls always get one, as within a `?:` they would stop vectorisation. */
static c_expression print_node(const printer *pr, const node *n, int uses) {
  source *s = pr->p->g->source;
  if (!is_computed_in(n, pr->stage)) {
    const char *read =
        accessor(pr, pr->p->value_of[n->id], n->level == PER_ELEMENT ? "ELEMENT" : "ROW");
    return print_variable(pr, n, n->type == TYPE_BOOL ? format_text(s, "%s != 0", read) : read);
  }
  if (n->op == LITERAL || n->op == DTYPE) return (c_expression){leaf_text(pr, n), ATOM};
  if (!n->operands[0]) return print_variable(pr, n, leaf_text(pr, n));
  c_expression made = expand_pattern(pr, n);
  bool is_inlined = uses == 1 && !n->name && made.binding != ATOM && n->type != TYPE_BOOL &&
                    strlen(made.text) <= MAX_INLINED;
  return is_inlined ? made : print_variable(pr, n, made.text);
}

static void print_stage(FILE *to, const program *p, int stage, const char *head) {
  const int *uses = uses_in(p, stage);
  printer pr = {to, p, stage, NEW(p->g->source, c_expression, p->g->count)};
  bool has_work = stage == CONSTANTS_STAGE;
  for (int id = 0; id < p->g->count; id++) has_work |= uses[id] > 0;
  if (!has_work) return;

  fprintf(to, "%s {\n", head);
  for (int id = 0; id < p->g->count; id++) {
    if (uses[id]) pr.expressions[id] = print_node(&pr, p->g->nodes[id], uses[id]);
  }
  for (int k = 0; k < p->value_count; k++) {
    if (stage_that_sets(p, &p->values[k]) != stage) continue;
    const node *n = term_of(&p->values[k]);
    const char *kind = stage == CONSTANTS_STAGE ? "CONSTANT" : is_pass(stage) ? "ELEMENT" : "ROW";
    fprintf(to, n->type == TYPE_BOOL ? "  %s = %s ? (real)1 : (real)0;\n" : "  %s = %s;\n",
            accessor(&pr, k, kind), pr.expressions[n->id].text);
  }
  for (int i = 0; i < p->direction->check_count; i++) {
    const index_check *c = &p->direction->checks[i];
    if (stage_of_check(c) != stage) continue;
    fprintf(to, "  EXT_CHECK_INDEX(%d, %s, %s);\n", p->first_check + i,
            pr.expressions[c->is_used->id].text, pr.expressions[c->index->id].text);
  }
  fputs("}\n\n", to);
}

static const char *quoted_or_null(source *s, const char *name) {
  return name ? format_text(s, "\"%s\"", name) : "NULL";
}

void print_program(FILE *to, const program *p) {
  source *s = p->g->source;
  const char *name = p->direction->name;
  fprintf(to, "EXT_ROW_PROGRAM(\n    op_%s, %s", name, quoted_or_null(s, p->g->op->width));
  for (int k = 0; k < p->value_count; k++) {
    const value *v = &p->values[k];
    fprintf(to, ",\n    /* %d */ {%s, %s, 0x%x, %s, %s, %d}", k, v->role,
            quoted_or_null(s, v->name), v->passes, v->is_integer ? "true" : "false",
            v->is_indexed ? "true" : "false", v->entry);
  }
  fputs(")\n\n", to);
  for (int stage = 0; stage <= row_stage(p->pass_count); stage++)
    print_stage(to, p, stage,
                format_text(s, "EXT_ROW_%s(op_%s, %d)", is_pass(stage) ? "PASS" : "STAGE", name,
                            stage / 2));
}

void print_constants(FILE *to, const program *p) {
  print_stage(to, p, CONSTANTS_STAGE,
              format_text(p->g->source, "EXT_ROW_CONSTANTS(op_%s_constants)", p->direction->name));
}
