/* Parses the sizes in a declaration, and checks that every call can solve for their names. */
#include <string.h>

#include "declaration/parser.h"

static int find_named_dim(const ext_op *op, const char *name) {
  for (int i = 0; i < op->named_dim_count; i++) {
    if (strcmp(op->named_dims[i], name) == 0) return i;
  }
  return NONE;
}

static ext_status use_named_dim(parser *p, const char *name, int *named_dim) {
  int found = find_named_dim(p->op, name);
  *named_dim = found == NONE ? p->op->named_dim_count : found;
  if (found != NONE) return EXT_OK;
  if (*named_dim == MAX_NAMED_DIMS)
    return scan_fail(scan_back(&p->scan), "more than %d named dims", MAX_NAMED_DIMS);
  p->op->named_dims[p->op->named_dim_count++] = name;
  return EXT_OK;
}

ext_status parse_give_dim(parser *p, const char *name, param *giver) {
  EXT_TRY(use_named_dim(p, name, &giver->named_dim));
  p->known.named_dims |= UINT64_C(1) << giver->named_dim;
  return EXT_OK;
}

static bool is_known(const parser *p, const char *name) {
  int named_dim = find_named_dim(p->op, name);
  return named_dim != NONE && p->known.named_dims >> named_dim & 1;
}

static ext_status fail_unknown(parser *p, const char *name) {
  return scan_fail(scan_back(&p->scan), "nothing earlier gives a value to '%s' in every call",
                   name);
}

static ext_status parse_factor(parser *p, dim_term *term, int *unknowns_left) {
  const char *name = scan_name(&p->scan);
  if (name) {
    if (term->factor_count == MAX_FACTORS)
      return scan_fail(scan_back(&p->scan), "more than %d names in a product", MAX_FACTORS);
    if (!is_known(p, name) && (*unknowns_left)-- == 0) return fail_unknown(p, name);
    return use_named_dim(p, name, &term->factors[term->factor_count++]);
  }
  int64_t number;
  scanner start = p->scan;
  if (!scan_integer(&p->scan, &number) || number < 0)
    return scan_fail(&start, "expected a dim: a name, a number, '_', '?', '*' or '...'");
  return __builtin_mul_overflow(term->coefficient, number, &term->coefficient)
             ? scan_fail(&start, "the product overflows")
             : EXT_OK;
}

/* `unknowns` is how many times it may use a name that is not known yet. */
static ext_status parse_sum(parser *p, dim_rule *rule, int unknowns) {
  for (int sign = 1; sign != 0; sign = scan_mark(&p->scan, "+")   ? 1
                                       : scan_mark(&p->scan, "-") ? -1
                                                                  : 0) {
    if (rule->term_count == MAX_TERMS)
      return scan_fail(&p->scan, "more than %d terms in a dim", MAX_TERMS);
    dim_term *term = &rule->terms[rule->term_count++];
    term->coefficient = sign;
    do EXT_TRY(parse_factor(p, term, &unknowns));
    while (scan_mark(&p->scan, "*"));
  }
  for (const dim_term *term = rule->terms; term < rule->terms + rule->term_count; term++) {
    for (int i = 0; i < term->factor_count; i++)
      p->known.named_dims |= UINT64_C(1) << term->factors[i];
  }
  return EXT_OK;
}

static ext_status parse_dim(parser *p, param *tensor) {
  if (tensor->rule_count == MAX_DIM_RULES)
    return scan_fail(&p->scan, "more than %d dims; use '...'", MAX_DIM_RULES);
  dim_rule *rule = &tensor->rules[tensor->rule_count++];
  /* A gradient's shape comes from its input, so its dims only check it, as an input's do. */
  bool is_input = tensor->kind == PARAM_INPUT || tensor->gradient_of != NONE;
  rule->kind = scan_mark(&p->scan, "...")    ? DIM_SHARED
               : scan_mark(&p->scan, "*")    ? DIM_REST
               : scan_mark(&p->scan, "?")    ? DIM_OPEN
               : scan_keyword(&p->scan, "_") ? DIM_ANY
                                             : DIM_SUM;
  if (rule->kind == DIM_OPEN) {
    tensor->is_open = true;
    return is_input ? scan_fail(scan_back(&p->scan),
                                "'?' is for an output whose size the kernel gives; use '_'")
                    : EXT_OK;
  }
  /* An input's dim is solved for one name. A `broadcast` one may wait for later inputs instead. */
  if (rule->kind == DIM_SUM)
    return parse_sum(p, rule, tensor->broadcast ? MAX_TERMS * MAX_FACTORS : is_input);
  if (tensor->broadcast && rule->kind != DIM_SHARED)
    return scan_fail(scan_back(&p->scan),
                     "a 'broadcast' shape can't have '_' or '*'; name the dim");
  if (rule->kind == DIM_ANY)
    return is_input ? EXT_OK : scan_fail(scan_back(&p->scan), "an output's dim can't be '_'");

  if (tensor->variadic != NONE)
    return scan_fail(scan_back(&p->scan), "a shape may have one '*' or '...'");
  tensor->variadic = tensor->rule_count - 1;
  if (rule->kind == DIM_SHARED) {
    p->known.shared_dims |= is_input;
    if (!p->known.shared_dims)
      return scan_fail(scan_back(&p->scan), "no input has a '...' in every call");
  } else if (!is_input && !p->op->def.shape && !op_is_pointwise(p->op)) {
    return scan_fail(scan_back(&p->scan), "an output with '*' needs a .shape callback");
  }
  return EXT_OK;
}

ext_status parse_shape(parser *p, param *tensor) {
  EXT_TRY(scan_expect(&p->scan, "["));
  const char *start = p->scan.at - 1;
  if (!scan_mark(&p->scan, "]")) {
    do EXT_TRY(parse_dim(p, tensor));
    while (scan_mark(&p->scan, ","));
    EXT_TRY(scan_expect(&p->scan, "]"));
  }
  tensor->shape_text = scan_keep(&p->scan, start);
  return EXT_OK;
}

ext_status parse_check_dims_given(const parser *p, const param *input, const scanner *place) {
  const char *lacking = input->variadic != NONE && !p->known.shared_dims ? "..." : NULL;
  for (const dim_rule *rule = input->rules; rule < input->rules + input->rule_count; rule++) {
    for (const dim_term *term = rule->terms; term < rule->terms + rule->term_count; term++) {
      for (int i = 0; i < term->factor_count; i++) {
        if (!(p->known.named_dims >> term->factors[i] & 1))
          lacking = p->op->named_dims[term->factors[i]];
      }
    }
  }
  if (!lacking) return EXT_OK;
  return scan_fail(place, "'%s' is 'broadcast', so another argument must give '%s' in every call",
                   input->name, lacking);
}

static ext_status parse_length(parser *p, int64_t *length) {
  scanner start = p->scan;
  if (scan_integer(&p->scan, length) && *length >= 1 && *length <= MAX_LIST_LENGTH) return EXT_OK;
  return scan_fail(&start, "expected a name for the list's length, or a limit from 1 to %d",
                   MAX_LIST_LENGTH);
}

ext_status parse_list_length(parser *p, param *list) {
  EXT_TRY(scan_expect(&p->scan, "("));
  const char *name = scan_name(&p->scan);
  if (!name) {
    EXT_TRY(parse_length(p, &list->max_length));
    list->min_length = list->max_length;
    return scan_expect(&p->scan, ")");
  }
  if (list->kind == PARAM_OUTPUT && list->gradient_of == NONE && !is_known(p, name))
    return fail_unknown(p, name);
  EXT_TRY(parse_give_dim(p, name, list));
  list->min_length = list->kind == PARAM_INPUT;
  if (scan_mark(&p->scan, "<=")) EXT_TRY(parse_length(p, &list->max_length));
  return scan_expect(&p->scan, ")");
}
