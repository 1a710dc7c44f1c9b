/* Inputs whose values only some calls read, as declared by `read for y_grad` or by
 * `read if pool is max | min`.
 *
 * They save memory in training. The gradient of a sum pool needs only the shape of x, so a host
 * need not keep x for the backward. In such a call the input is treated as if it were declared
 * `shape`. */
#include "dispatch/call.h"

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
