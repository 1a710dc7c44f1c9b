/* Parses the clause that says when an input's values are read: `read for y_grad`, or
 * `read if pool is max | min`. dispatch/conditional_reads.c applies it to a call. */
#include <string.h>

#include "declaration/parser.h"

static const param *scan_param(parser *p) {
  const char *name = scan_name(&p->scan);
  int index = name ? op_find_param(p->op, name, strlen(name)) : NONE;
  return index == NONE ? NULL : &p->op->params[index];
}

static ext_status parse_outputs(parser *p, param *input) {
  do {
    const param *output = scan_param(p);
    if (!output || output->kind != PARAM_OUTPUT || !output->optional)
      return scan_fail(scan_back(&p->scan), "expected the name of an optional output");
    input->read_for |= 1U << (output - p->op->params);
  } while (scan_mark(&p->scan, "|"));
  return EXT_OK;
}

static ext_status parse_choices(parser *p, param *input) {
  const param *attribute = scan_param(p);
  if (!attribute || attribute->kind != PARAM_CHOICE)
    return scan_fail(scan_back(&p->scan), "expected the name of an attribute that is a choice");
  if (attribute->is_list &&
      (input->named_dim == NONE || input->named_dim != attribute->named_dim)) {
    return scan_fail(scan_back(&p->scan), "'%s' is a list, so '%s' must be one of the same length",
                     attribute->name, input->name);
  }
  input->read_if = (int)(attribute - p->op->params);
  if (!scan_keyword(&p->scan, "is")) return scan_fail(&p->scan, "expected 'is'");
  do {
    param_value value = {.string = scan_name(&p->scan)};
    if (!value.string || attribute_convert(attribute, EXT_ARG_STRING, &value) != EXT_OK)
      return scan_fail(scan_back(&p->scan), "expected a choice of '%s'", attribute->name);
    input->read_choices |= 1U << value.integer;
  } while (scan_mark(&p->scan, "|"));
  return EXT_OK;
}

ext_status parse_reading(parser *p, param *input) {
  if (input->mutated || input->shape_only)
    return scan_fail(&p->scan, "'read' does not go with 'mut' or 'shape'");
  if (scan_keyword(&p->scan, "for")) {
    EXT_TRY(parse_outputs(p, input));
  } else if (scan_keyword(&p->scan, "if")) {
    EXT_TRY(parse_choices(p, input));
  } else {
    return scan_fail(&p->scan, "expected 'for' or 'if'");
  }
  return scan_at_end(&p->scan) ? EXT_OK : scan_expect(&p->scan, ",");
}
