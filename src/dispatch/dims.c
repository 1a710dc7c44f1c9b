/* Step 3 of a call: checks shapes and list lengths against their declared dims, and solves for the
 * named ones.
 *
 * Dims are taken in order, and the parser has made sure that each has at most one name that is
 * still unknown. So each is a linear equation: for `x: T[N], y: T[2 * K + N]`, x gives N, and y
 * then gives K. */
#include "dispatch/call.h"

/* A dim's rule with the known names replaced by their values: slope * unknown + constant. */
typedef struct linear_dim {
  int unknown;       /* the first named dim that has no value yet */
  int unknown_count; /* with more than one, the slope means nothing */
  int64_t slope, constant;
} linear_dim;

static bool evaluate(const ext_call *call, const dim_rule *rule, linear_dim *result) {
  *result = (linear_dim){NONE, 0, 0, 0};
  for (int t = 0; t < rule->term_count; t++) {
    const dim_term *term = &rule->terms[t];
    int64_t product = term->coefficient, *sum = &result->constant;
    for (int f = 0; f < term->factor_count; f++) {
      int named_dim = term->factors[f];
      if (!call->named_dims[named_dim].from.param) {
        if (result->unknown_count++ == 0) result->unknown = named_dim;
        sum = &result->slope;
      } else if (!size_mul(product, call->named_dims[named_dim].value, &product)) {
        return false;
      }
    }
    if (!size_add(*sum, product, sum)) return false;
  }
  return true;
}

/* For `x: T[B * K]` with B = 0, x can't tell K. K is then read from a later dim, or is 0 if none
 * has it. That is the only way in which a later dim can have two unknowns, and there K is taken
 * to be 0. */
static bool solve_linear(ext_call *call, const dim_rule *rule, int64_t size, origin here) {
  linear_dim l;
  if (!evaluate(call, rule, &l)) return false;
  if (l.unknown_count > 1 && call->partial) return true; /* another input will tell them apart */
  while (l.unknown_count > 1) {
    call->named_dims[l.unknown].from = here;
    if (!evaluate(call, rule, &l)) return false;
  }
  if (size_same(l.slope, 0)) return size_match(size, l.constant);
  int64_t rest, reached;
  if (!size_sub(size, l.constant, &rest)) return false;
  int64_t value = size_div(rest, l.slope);
  if (size_is_negative(value) || !size_mul(value, l.slope, &reached) || !size_match(reached, rest))
    return false;
  call->named_dims[l.unknown].from = here;
  call->named_dims[l.unknown].value = value;
  return true;
}

/* Most dims are one name, and need no arithmetic. */
static bool solve(ext_call *call, const dim_rule *rule, int64_t size, origin here) {
  const dim_term *term = rule->terms;
  if (rule->term_count != 1 || term->factor_count != 1 || term->coefficient != 1)
    return solve_linear(call, rule, size, here);
  int named_dim = term->factors[0];
  if (call->named_dims[named_dim].from.param)
    return size_match(size, call->named_dims[named_dim].value);
  call->named_dims[named_dim].from = here;
  call->named_dims[named_dim].value = size;
  return true;
}

static bool match_shared(ext_call *call, int ndim, const int64_t *shape, origin here) {
  if (!call->shared_dims.from.param) {
    call->shared_dims.from = here;
    call->shared_dims.ndim = ndim;
    call->shared_dims.shape = shape;
  }
  bool matches = ndim == call->shared_dims.ndim;
  for (int d = 0; matches && d < ndim; d++)
    matches = size_match(shape[d], call->shared_dims.shape[d]);
  return matches;
}

/* The error for a wrong shape. If one rule failed, it gives the values of that rule's names. */
COLD static ext_status mismatch(const ext_call *call, origin here, const ext_tensor *tensor,
                                const dim_rule *rule) {
  ext_text known = {""};
  if (rule && rule->kind == DIM_SHARED) {
    origin from = call->shared_dims.from;
    text_append(&known, ", and ... is %s in %s",
                text_of_dims(call->shared_dims.ndim, call->shared_dims.shape).chars,
                label_of(from.param, from.index).chars);
  }
  for (int t = 0; rule && t < rule->term_count; t++) {
    for (int f = 0; f < rule->terms[t].factor_count; f++) {
      int named_dim = rule->terms[t].factors[f];
      origin from = call->named_dims[named_dim].from;
      if (!from.param) continue;
      text_append(&known, ", and %s is %s", call->op->named_dims[named_dim],
                  text_of_size(call->named_dims[named_dim].value).chars);
      if (from.param->named_dim != named_dim)
        text_append(&known, " in %s", label_of(from.param, from.index).chars);
    }
  }
  return ext_fail(EXT_INVALID_ARGUMENT, "%s has shape %s, but must be %s%s",
                  label_of(here.param, here.index).chars, ext_shape_text(tensor).chars,
                  here.param->shape_text, known.chars);
}

ext_status call_check_shape(ext_call *call, origin here, const ext_tensor *tensor) {
  const param *p = here.param;
  int spare = tensor->ndim - p->rule_count + (p->variadic != NONE);
  if (spare < 0 || (spare > 0 && p->variadic == NONE)) return mismatch(call, here, tensor, NULL);
  const int64_t *size = tensor->shape;
  for (int r = 0; r < p->rule_count; r++) {
    const dim_rule *rule = &p->rules[r];
    if ((rule->kind == DIM_SUM && !solve(call, rule, *size, here)) ||
        (rule->kind == DIM_SHARED && !match_shared(call, spare, size, here))) {
      return mismatch(call, here, tensor, rule);
    }
    size += r == p->variadic ? spare : 1;
  }
  return EXT_OK;
}

static ext_status check_given_dim(ext_call *call, const param *p, const argument *a) {
  int64_t value = p->is_list ? a->count : a->single.integer;
  origin from = call->named_dims[p->named_dim].from;
  if (from.param && !size_match(call->named_dims[p->named_dim].value, value)) {
    return ext_fail(EXT_INVALID_ARGUMENT, "%s %s %s, but %s %s %s", p->name,
                    p->is_list ? "has length" : "is", text_of_size(value).chars, from.param->name,
                    from.param->is_list ? "has length" : "is",
                    text_of_size(call->named_dims[p->named_dim].value).chars);
  }
  if (!from.param) call->named_dims[p->named_dim].from = (origin){p, 0};
  call->named_dims[p->named_dim].value = value;
  return EXT_OK;
}

ext_status call_check_dims(ext_call *call) {
  const ext_op *op = call->op;
  call->shared_dims.from.param = NULL;
  for (int i = 0; i < op->named_dim_count; i++) {
    call->named_dims[i].from.param = NULL;
    call->named_dims[i].value = 0;
  }
  for (param_set left = op->dim_givers; left;) {
    int i = param_set_take(&left);
    bool absent = (op->params[i].optional || call_lacks(call, i)) && call->arguments[i].count == 0;
    if (!absent) EXT_TRY(check_given_dim(call, &op->params[i], &call->arguments[i]));
  }
  for (param_set left = op->shaped_inputs; left;) {
    int i = param_set_take(&left);
    const param_value *entries = call->arguments[i].values;
    for (int64_t k = 0; k < call->arguments[i].count; k++) {
      if (k == 0 || !layout_identical_shape(entries[k].tensor, entries[k - 1].tensor))
        EXT_TRY(call_check_shape(call, (origin){&op->params[i], k}, entries[k].tensor));
    }
  }
  return op->broadcast_inputs ? call_check_broadcast_inputs(call) : EXT_OK;
}

ext_status call_declared_shape(ext_call *call, const param *p, int *ndim, int64_t *shape) {
  const char *role = p->kind == PARAM_OUTPUT ? "output" : "input";
  if (p->variadic != NONE && p->rule_count - 1 + call->shared_dims.ndim > EXT_MAX_NDIM) {
    return ext_fail(EXT_INVALID_ARGUMENT, "the %s %s would have more than %d dims", role, p->name,
                    EXT_MAX_NDIM);
  }
  *ndim = 0;
  for (int r = 0; r < p->rule_count; r++) {
    linear_dim l;
    if (r == p->variadic) {
      for (int d = 0; d < call->shared_dims.ndim; d++)
        shape[(*ndim)++] = call->shared_dims.shape[d];
    } else if (evaluate(call, &p->rules[r], &l)) {
      shape[(*ndim)++] = l.constant;
    } else {
      return ext_fail(EXT_INVALID_ARGUMENT, "the shape %s of the %s %s overflows", p->shape_text,
                      role, p->name);
    }
  }
  return EXT_OK;
}
