/* Inputs that are declared `broadcast`. For `mask: broadcast bool[..., K]` a caller may pass [K] or
 * [B, 1, K], and the kernel sees the whole declared shape, with a stride of 0 where it repeats. */
#include "dispatch/call.h"

/* The order of these tests matters for symbolic sizes; see ext_extent_broadcast. */
static bool size_broadcasts(int64_t size, int64_t full) {
  return size == 1 || size_same(size, full) || size_same(size, 1) || size_match(size, full);
}

static ext_status check_input(ext_call *call, const param *p, const ext_tensor *given) {
  int ndim;
  int64_t full[EXT_MAX_NDIM];
  EXT_TRY(call_declared_shape(call, p, &ndim, full));
  bool fits = given->ndim <= ndim;
  for (int d = 0; fits && d < given->ndim; d++)
    fits = size_broadcasts(given->shape[d], full[ndim - given->ndim + d]);
  if (fits) return EXT_OK;
  return ext_fail(EXT_INVALID_ARGUMENT, "%s has shape %s, but must broadcast to %s, which is %s",
                  p->name, ext_shape_text(given).chars, p->shape_text,
                  text_of_dims(ndim, full).chars);
}

ext_status call_check_broadcast_inputs(ext_call *call) {
  if (call->lacking) return EXT_OK; /* what is left out may be what gives the dims */
  for (param_set left = call->op->broadcast_inputs; left;) {
    int i = param_set_take(&left);
    const ext_tensor *given = call->arguments[i].single.tensor;
    if (given) EXT_TRY(check_input(call, &call->op->params[i], given));
  }
  return EXT_OK;
}

static ext_status expand_input(ext_call *call, const param *p, param_value *input) {
  const ext_tensor *given = input->tensor;
  int ndim;
  int64_t full[EXT_MAX_NDIM], strides[EXT_MAX_NDIM];
  EXT_TRY(call_declared_shape(call, p, &ndim, full));
  for (int d = 0; d < ndim; d++) {
    int own = d - (ndim - given->ndim);
    strides[d] = own >= 0 && given->shape[own] == full[d] ? given->strides[own] : 0;
  }
  ext_tensor *view = call_copy_fields(call, given);
  if (!view) return EXT_OUT_OF_MEMORY;
  if (layout_set_shape(view, ndim, full) != EXT_OK) return error_prefix(p->name);
  layout_set_strides(view, strides);
  input->tensor = view;
  return EXT_OK;
}

ext_status call_expand_broadcast_inputs(ext_call *call) {
  for (param_set left = call->op->broadcast_inputs; left;) {
    int i = param_set_take(&left);
    param_value *input = &call->arguments[i].single;
    if (input->tensor) EXT_TRY(expand_input(call, &call->op->params[i], input));
  }
  return EXT_OK;
}
