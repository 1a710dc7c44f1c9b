/* Parses the attributes of a declaration, such as `eps: float = 1e-6` or `pool: sum | max
 * = sum`. */
#include <string.h>
#include <strings.h>

#include "declaration/parser.h"

/* `sum | average/mean`, of which `name` is the first word. */
static ext_status parse_choices(parser *p, param *attribute, const char *name) {
  for (int position = 0;; name = scan_name(&p->scan)) {
    if (!name) return scan_fail(&p->scan, "expected a choice");
    if (attribute->choice_count == MAX_CHOICES)
      return scan_fail(scan_back(&p->scan), "more than %d choices", MAX_CHOICES);
    for (int i = 0; i < attribute->choice_count; i++) {
      if (strcasecmp(name, attribute->choices[i].name) == 0)
        return scan_fail(scan_back(&p->scan), "'%s' is a choice already, in any letter case", name);
    }
    attribute->choices[attribute->choice_count++] = (choice){name, position};
    if (scan_mark(&p->scan, "|")) {
      position++;
    } else if (!scan_mark(&p->scan, "/")) {
      return position > 0
                 ? EXT_OK
                 : scan_fail(
                       scan_back(&p->scan),
                       "'%s' is not bool, int, float, string, a type variable or a list of choices",
                       name);
    }
  }
}

static ext_status parse_value(parser *p, param *attribute) {
  if (p->op->default_count == MAX_DEFAULTS)
    return scan_fail(&p->scan, "more than %d default values", MAX_DEFAULTS);
  param_value *value = &p->op->defaults[p->op->default_count++];
  attribute->default_count++;
  scanner start = p->scan;
  bool found = false;
  switch (attribute->kind) {
    case PARAM_BOOL:
      value->integer = scan_keyword(&p->scan, "true");
      found = value->integer || scan_keyword(&p->scan, "false");
      break;
    case PARAM_INT: found = scan_integer(&p->scan, &value->integer); break;
    case PARAM_FLOAT: found = scan_real(&p->scan, &value->real); break;
    case PARAM_STRING: found = (value->string = scan_quoted(&p->scan)) != NULL; break;
    default:
      value->string = scan_name(&p->scan);
      found = value->string && attribute_convert(attribute, EXT_ARG_STRING, value) == EXT_OK;
  }
  if (found && attribute->kind == PARAM_DTYPE)
    found = p->op->type_variables[attribute->type_variable].dtypes &
            dtype_bit((ext_dtype)value->integer);
  return found ? EXT_OK
               : scan_fail(&start, "expected a default that '%s' can hold", attribute->name);
}

static ext_status parse_default(parser *p, param *attribute) {
  attribute->has_default = true;
  attribute->defaults = &p->op->defaults[p->op->default_count];
  if (!attribute->is_list) return parse_value(p, attribute);
  scanner start = p->scan;
  EXT_TRY(scan_expect(&p->scan, "["));
  while (!scan_mark(&p->scan, "]")) {
    if (attribute->default_count > 0 && !scan_mark(&p->scan, ","))
      return scan_fail(&p->scan, "expected ',' or ']'");
    EXT_TRY(parse_value(p, attribute));
  }
  if (attribute->default_count < attribute->min_length ||
      attribute->default_count > attribute->max_length)
    return scan_fail(&start, "the default has a length that '%s' can't have", attribute->name);
  return EXT_OK;
}

ext_status parse_attribute(parser *p) {
  static const char *const plain_kinds[] = {[PARAM_BOOL] = "bool",
                                            [PARAM_INT] = "int",
                                            [PARAM_FLOAT] = "float",
                                            [PARAM_STRING] = "string"};
  param attribute;
  EXT_TRY(parse_head(p, PARAM_CHOICE, &attribute));
  const char *name = scan_name(&p->scan);
  if (!name) return scan_fail(&p->scan, "expected the attribute's type");
  attribute.type_variable = op_find_type_variable(p->op, name);
  attribute.kind = attribute.type_variable == NONE ? PARAM_CHOICE : PARAM_DTYPE;
  for (param_kind kind = PARAM_BOOL; kind <= PARAM_STRING; kind++) {
    if (strcmp(name, plain_kinds[kind]) == 0) attribute.kind = kind;
  }
  if (attribute.kind == PARAM_CHOICE) EXT_TRY(parse_choices(p, &attribute, name));
  if (attribute.kind == PARAM_INT && !attribute.is_list)
    EXT_TRY(parse_give_dim(p, attribute.name, &attribute));
  if (attribute.kind == PARAM_DTYPE && !attribute.is_list)
    p->known.type_variables |= UINT64_C(1) << attribute.type_variable;
  if (scan_mark(&p->scan, "=")) EXT_TRY(parse_default(p, &attribute));
  return parse_add_param(p, p->op->param_count, &attribute);
}
