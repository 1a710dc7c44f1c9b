/* Prints a program's table of values, and each stage as straight-line C. */
#include <ctype.h>
#include <math.h>

#include "program.h"

enum { MAX_INLINED = 60 }; /* characters; a longer term gets a line of its own */

/* How tightly a term's text holds together. */
typedef enum binding { LOOSE, A_SUM, A_PRODUCT, ATOM } binding;

typedef struct term {
  const char *text;
  binding binding;
} term;

typedef struct printer {
  FILE *to;
  const program *p;
  int stage;
  term *terms; /* by id */
} printer;

static const char *capitals(source *s, const char *text) {
  char *copy = text_of(s, "%s", text);
  for (char *c = copy; *c; c++) *c = (char)toupper((unsigned char)*c);
  return copy;
}

const char *dtype_constant(source *s, int dtype) {
  return text_of(s, "EXT_%s", dtype ? capitals(s, dtype_name(dtype)) : "NO_DTYPE");
}

static const char *literal_text(source *s, const node *n) {
  if (n->type == TYPE_BOOL) return n->integer ? "true" : "false";
  if (n->type == TYPE_INTEGER) return text_of(s, "INT64_C(%lld)", (long long)n->integer);
  if (isnan(n->real)) return "(real)NAN";
  if (isinf(n->real)) return n->real > 0 ? "(real)INFINITY" : "(real)-INFINITY";
  const char *digits = shortest_text(s, n->real);
  return text_of(s, "(real)%s%s", digits, same(digits, "-0") ? ".0" : "");
}

static const char *accessor(const printer *pr, int index, const char *kind) {
  return text_of(pr->p->g->source, "EXT_%s%s(%d)", kind,
                 pr->p->values[index].is_integer ? "_INT" : "", index);
}

/* The C of a node that reads the call. */
static const char *leaf_text(const printer *pr, const node *n) {
  static const char *const types[] = {"bool", "int", "float"};
  const signature *op = pr->p->g->op;
  source *s = pr->p->g->source;
  switch (n->op) {
    case LITERAL: return literal_text(s, n);
    case ATTRIBUTE:
      return text_of(s, "ext_attr_%s(call, \"%s\")", types[n->type], op->params[n->index].name);
    case IS_PRESENT:
      return text_of(s, "ext_input(call, \"%s\") != NULL", op->params[n->index].name);
    case IS_GRADIENT_PRESENT:
      return text_of(s, "ext_input(call, \"%s_grad\") != NULL", op->params[n->index].name);
    case WIDTH: return text_of(s, "ext_dim(call, \"%s\")", op->width);
    case DTYPE:
      return n->index == NONE ? dtype_constant(s, (int)n->integer)
                              : text_of(s, "ext_type(call, \"%s\")", op->variables[n->index].name);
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
    return text_of(s, "EXT_ENTRY%s(%d, $1)", n->type == TYPE_INTEGER ? "_INT" : "",
                   pr->p->value_of[a->id]);
  if (n->type == TYPE_INTEGER && p->on_integers) return p->on_integers;
  if (is_pass(pr->stage) && p->quick && !n->is_exact) return p->quick;
  if (is_pass(pr->stage) && n->op == DIVIDE && n->operands[1]->level != PER_ELEMENT)
    return "ext_divide_by_row($0, $1)";
  if (p->text) return p->text;
  if (!isalpha((unsigned char)p->name[0]))
    return text_of(s, p->arity == 1 ? "%s$0" : "$0 %s $1", p->name);
  return text_of(s, "%s%s(%.*s)", p->flags & FROM_LIBM ? "@" : "", p->name, 4 * p->arity - 2,
                 "$0, $1, $2");
}

/* A pattern is an ATOM if it is one call: not `(real)$0`, `$0 ? f($1) : g($2)` or `f($0) + g($0)`.
 */
static binding binding_of(const char *pattern) {
  if (same(pattern, "$0 + $1") || same(pattern, "$0 - $1")) return A_SUM;
  if (same(pattern, "$0 * $1") || same(pattern, "$0 / $1")) return A_PRODUCT;
  bool is_call =
      strcspn(pattern, " ") > strcspn(pattern, "(") && pattern[0] != '(' && !strstr(pattern, ") +");
  return is_call && pattern[strlen(pattern) - 1] == ')' ? ATOM : LOOSE;
}

/* What replaces the $0, $1 or $2 at a place in the pattern: in parentheses, if it needs them. */
static const char *operand_text(const printer *pr, const node *n, const char *pattern,
                                const char *place) {
  const int index = place[1] - '0';
  const term operand = pr->terms[n->operands[index]->id];
  const binding around = binding_of(pattern);
  bool is_argument = place > pattern && place[2] && strchr(",)", place[2]) &&
                     (place[-1] == '(' || place[-1] == ' ') && around == ATOM;
  /* a + b + c needs none on the left, but a + (b + c) rounds differently. */
  bool binds_first =
      (around == A_SUM || around == A_PRODUCT) && operand.binding >= around + (index > 0);
  bool holds = operand.binding == ATOM || is_argument || binds_first;
  return holds ? operand.text : text_of(pr->p->g->source, "(%s)", operand.text);
}

static term term_of_inner(const printer *pr, const node *n) {
  source *s = pr->p->g->source;
  const char *pattern = pattern_of(pr, n), *text = "";
  for (const char *c = pattern; *c;) {
    int length = *c == '$' ? 2 : *c == '@' ? (int)strcspn(c, "(") : (int)strcspn(c, "$@");
    if (*c == '$') {
      text = text_of(s, "%s%s", text, operand_text(pr, n, pattern, c));
    } else if (*c == '@') {
      /* A term that is compared with a copy of itself must not vary by a bit, as it may between
       * the vector and the scalar form of a function. */
      text = text_of(s, n->is_exact && n->is_contested ? "%sext_scalar(%.*s)" : "%s%.*s", text,
                     length - 1, c + 1);
    } else {
      text = text_of(s, "%s%.*s", text, length, c);
    }
    c += length;
  }
  return (term){text, binding_of(pattern)};
}

/* A user's name gets a prefix, so that it can't be a keyword or a macro. */
static term name_term(const printer *pr, const node *n, const char *text) {
  static const char *const types[] = {"bool", "int64_t", "real"};
  const char *name =
      text_of(pr->p->g->source, "v%d%s%s", n->id, n->name ? "_" : "", n->name ? n->name : "");
  fprintf(pr->to, "  const %s %s = %s;\n", types[n->type], name, text);
  return (term){name, ATOM};
}

/* Loads and calls stand on lines of their own, as within a `?:` they would keep a loop scalar. */
static term print_node(const printer *pr, const node *n, int uses) {
  source *s = pr->p->g->source;
  if (!is_computed_in(n, pr->stage)) {
    const char *read =
        accessor(pr, pr->p->value_of[n->id], n->level == PER_ELEMENT ? "ELEMENT" : "ROW");
    return name_term(pr, n, n->type == TYPE_BOOL ? text_of(s, "%s != 0", read) : read);
  }
  if (n->op == LITERAL || n->op == DTYPE) return (term){leaf_text(pr, n), ATOM};
  if (!n->operands[0]) return name_term(pr, n, leaf_text(pr, n));
  term made = term_of_inner(pr, n);
  bool is_inlined = uses == 1 && !n->name && made.binding != ATOM && n->type != TYPE_BOOL &&
                    strlen(made.text) <= MAX_INLINED;
  return is_inlined ? made : name_term(pr, n, made.text);
}

static void print_stage(FILE *to, const program *p, int stage, const char *head) {
  const int *uses = uses_in(p, stage);
  printer pr = {to, p, stage, NEW(p->g->source, term, p->g->count)};
  bool has_work = stage == CONSTANTS_STAGE;
  for (int id = 0; id < p->g->count; id++) has_work |= uses[id] > 0;
  if (!has_work) return;

  fprintf(to, "%s {\n", head);
  for (int id = 0; id < p->g->count; id++) {
    if (uses[id]) pr.terms[id] = print_node(&pr, p->g->nodes[id], uses[id]);
  }
  for (int k = 0; k < p->value_count; k++) {
    if (stage_that_sets(p, &p->values[k]) != stage) continue;
    const node *n = term_of(&p->values[k]);
    const char *kind = stage == CONSTANTS_STAGE ? "CONSTANT" : is_pass(stage) ? "ELEMENT" : "ROW";
    fprintf(to, n->type == TYPE_BOOL ? "  %s = %s ? (real)1 : (real)0;\n" : "  %s = %s;\n",
            accessor(&pr, k, kind), pr.terms[n->id].text);
  }
  for (int i = 0; i < p->direction->check_count; i++) {
    const check *c = &p->direction->checks[i];
    if (stage_of_check(c) != stage) continue;
    fprintf(to, "  EXT_CHECK_INDEX(%d, %s, %s);\n", p->first_check + i,
            pr.terms[c->is_used->id].text, pr.terms[c->index->id].text);
  }
  fputs("}\n\n", to);
}

static const char *quoted_or_null(source *s, const char *name) {
  return name ? text_of(s, "\"%s\"", name) : "NULL";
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
    print_stage(
        to, p, stage,
        text_of(s, "EXT_ROW_%s(op_%s, %d)", is_pass(stage) ? "PASS" : "STAGE", name, stage / 2));
}

void print_constants(FILE *to, const program *p) {
  print_stage(to, p, CONSTANTS_STAGE,
              text_of(p->g->source, "EXT_ROW_CONSTANTS(op_%s_constants)", p->direction->name));
}
