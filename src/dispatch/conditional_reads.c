/* Inputs whose values only some calls read, as declared by `read for y_grad` or by
 * `read if pool is max | min`. This parses those clauses, and applies them to a call.
 *
 * They save memory in training. The gradient of a sum pool needs only the shape of x, so a host
 * need not keep x for the backward. In such a call the input is treated as if it were declared
 * `shape`. */
#include <string.h>
#include <strings.h>

#include "dispatch/call.h"
#include "dispatch/parser.h"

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
  if (attribute->is_list && (input->symbol == NONE || input->symbol != attribute->symbol)) {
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

static bool wants_any(const ext_call *call, param_set outputs) {
  for (int i = call->op->arg_count; i < call->op->param_count; i++) {
    for (int64_t k = 0; outputs >> i & 1 && k < call->arguments[i].count; k++) {
      if (call->arguments[i].values[k].tensor) return true;
    }
  }
  return false;
}

static bool is_chosen(const ext_call *call, const param *input, int64_t entry) {
  bool by_entry = call->op->params[input->read_if].is_list;
  int64_t position = call->arguments[input->read_if].values[by_entry ? entry : 0].integer;
  return input->read_choices >> position & 1;
}

ext_status call_drop_unread(ext_call *call) {
  for (int i = 0; i < call->op->input_count; i++) {
    const param *p = &call->op->params[i];
    if (!param_is_read_at_times(p)) continue;
    bool is_wanted = wants_any(call, p->read_for);
    for (int64_t k = 0; k < call->arguments[i].count; k++) {
      param_value *value = &call->arguments[i].values[k];
      if (!(p->read_for ? is_wanted : is_chosen(call, p, k))) {
        EXT_TRY(call_keep_shape_alone(call, value));
      } else if (!value->tensor->data) {
        return tensor_check_readable(value->tensor, label_of(p, k).chars);
      }
    }
  }
  return EXT_OK;
}
