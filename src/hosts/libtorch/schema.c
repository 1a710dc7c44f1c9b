/* Writes an op's schema for PyTorch's dispatcher, which Python and C++ programs both define.
 *
 * A schema has the declared arguments, and then keywords for what those can't say:
 *
 *     x__number: Scalar?    a number for the pointwise input x, which is then None. Wrapped as a
 *                           tensor, it would put CPU work into a compiled GPU model
 *     y__wanted: bool       False skips the optional output y, which is then None
 *     ys__wanted: bool[]?   the same for each entry of a list, which then holds only the wanted
 *                           ones. An empty one skips them all
 *     eps__number: Scalar?  a symbol for the float attribute eps, which is then ignored. PyTorch
 *                           would compile anew for each value of a `float`. For a list, `Scalar[]?`
 *     dtype__string: str?   the name of the attribute dtype, which is then ignored. For a list,
 *                           `str[]?`
 *
 * Its results are all the outputs, `saved` ones too. Exported programs hold these names. */
#include <ctype.h>
#include <ext_tensor/detail/libtorch_bridge.h>
#include <inttypes.h>
#include <locale.h>
#include <math.h>
#include <stdlib.h>

#include "base/error.h"
#include "dispatch/host.h"

static const char *const type_names[] = {
    [PARAM_INPUT] = "Tensor", [PARAM_OUTPUT] = "Tensor",    [PARAM_BOOL] = "bool",
    [PARAM_INT] = "SymInt",   [PARAM_FLOAT] = "float",      [PARAM_STRING] = "str",
    [PARAM_CHOICE] = "str",   [PARAM_DTYPE] = "ScalarType",
};

static const char *brackets(const param *p) { return p->is_list ? "[]" : ""; }

static bool takes_number(const ext_op *op, const param *p) {
  return p->kind == PARAM_INPUT && op_is_pointwise(op) && !p->mutated;
}

/* A schema has no default for a list of tensors, or for what comes before a required argument. */
static bool may_have_default(const ext_op *op, const param *p) {
  for (; p < op->params + op->arg_count; p++) {
    if (p->kind == PARAM_INPUT ? p->is_list || !p->optional : !p->has_default) return false;
  }
  return true;
}

static bool is_identifier(const char *text) {
  const char *end = text;
  while (isalnum((unsigned char)*end) || *end == '_') end++;
  return end > text && !*end && !isdigit((unsigned char)*text);
}

/* A default that a schema can't spell is None. */
static void print_with_default(FILE *to, const param *p) {
  if (p->is_list) {
    fprintf(to, "? %s=None", p->name);
    return;
  }
  const param_value value = p->default_count ? p->defaults[0] : (param_value){NULL};
  const param_kind kind = p->kind;
  const char *word = kind == PARAM_CHOICE   ? choice_name(p, value.integer)
                     : kind == PARAM_STRING ? value.string
                                            : "";
  if (kind == PARAM_INPUT) {
    fprintf(to, " %s=None", p->name);
  } else if (kind == PARAM_BOOL) {
    fprintf(to, " %s=%s", p->name, value.integer ? "True" : "False");
  } else if (kind == PARAM_INT) {
    fprintf(to, " %s=%" PRId64, p->name, value.integer);
  } else if (kind == PARAM_FLOAT && isfinite(value.real)) {
    fprintf(to, " %s=%.16e", p->name, value.real);
  } else if (is_identifier(word)) {
    fprintf(to, " %s=\"%s\"", p->name, word);
  } else {
    fprintf(to, "? %s=None", p->name);
  }
}

static void print_argument(FILE *to, const ext_op *op, int index) {
  const param *p = &op->params[index];
  fprintf(to, "%s%s", index ? ", " : "", type_names[p->kind]);
  if (p->mutated) fprintf(to, "(a%d!)", index);
  bool may_be_none = p->kind == PARAM_INPUT && !p->is_list && (p->optional || takes_number(op, p));
  fputs(may_be_none ? "?" : brackets(p), to);
  if (may_have_default(op, p)) {
    print_with_default(to, p);
  } else {
    fprintf(to, " %s", p->name);
  }
}

static void print_keywords(FILE *to, const ext_op *op) {
  const char *gap = op->arg_count ? ", *, " : "*, ";
  for (int i = 0; i < op->input_count; i++) {
    if (!takes_number(op, &op->params[i])) continue;
    fprintf(to, "%sScalar? %s__number=None", gap, op->params[i].name);
    gap = ", ";
  }
  for (int i = 0; i < op->param_count; i++) {
    const param *p = &op->params[i];
    if (p->kind != PARAM_OUTPUT || !p->optional) continue;
    fprintf(to, p->is_list ? "%sbool[]? %s__wanted=None" : "%sbool %s__wanted=True", gap, p->name);
    gap = ", ";
  }
  for (int i = 0; i < op->arg_count; i++) {
    const param *p = &op->params[i];
    if (p->kind == PARAM_FLOAT)
      fprintf(to, "%sScalar%s? %s__number=None", gap, brackets(p), p->name);
    if (p->kind == PARAM_DTYPE) fprintf(to, "%sstr%s? %s__string=None", gap, brackets(p), p->name);
    if (p->kind == PARAM_FLOAT || p->kind == PARAM_DTYPE) gap = ", ";
  }
}

static void print_schema(FILE *to, const ext_op *op) {
  fprintf(to, "%s(", op->name);
  for (int i = 0; i < op->arg_count; i++) print_argument(to, op, i);
  print_keywords(to, op);
  bool is_tuple = op_output_count(op) != 1;
  fputs(is_tuple ? ") -> (" : ") -> ", to);
  for (int i = 0; i < op->param_count; i++) {
    const param *p = &op->params[i];
    if (p->kind == PARAM_OUTPUT)
      fprintf(to, "%sTensor%s", i > op->arg_count ? ", " : "", brackets(p));
  }
  fputs(is_tuple ? ")" : "", to);
}

char *ext_host_torch_schema(const ext_op *op) {
  if (op_check_usable(op) != EXT_OK) return NULL;
  char *text = NULL;
  size_t length;
  FILE *to = open_memstream(&text, &length);
  if (!to) return FAIL_NULL(EXT_OUT_OF_MEMORY, "there is no memory for a schema");
  locale_t plain = newlocale(LC_ALL_MASK, "C", NULL); /* the host's may have a decimal comma */
  locale_t hosts = uselocale(plain);
  print_schema(to, op);
  uselocale(hosts);
  freelocale(plain);
  if ((ferror(to) | fclose(to)) == 0) return text;
  free(text);
  return FAIL_NULL(EXT_OUT_OF_MEMORY, "there is no memory for a schema");
}

ext_status ext_torch_list_ops_(ext_torch_definer_ *define, void *context) {
  for (const ext_library *each = NULL; (each = ext_host_next_library(each));) {
    for (const ext_op *op = ext_host_newest_op(each); op; op = op->older) {
      char *schema = ext_host_torch_schema(op);
      if (!schema) return ext_last_status();
      define(context, op, op->library, op->name, schema);
      free(schema);
    }
  }
  return EXT_OK;
}
