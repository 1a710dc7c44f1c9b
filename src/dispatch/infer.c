/* Shape inference for hosts that compile: steps 1 to 4 of a call, on tensors that have no memory
 * and perhaps symbolic sizes. It is the very code of a real call, so the two can't disagree. */
#include "dispatch/call.h"

ext_status ext_host_describe(ext_inference *inference, ext_tensor *tensor, ext_place place,
                             ext_dtype dtype, int ndim, const int64_t *shape,
                             const int64_t *strides) {
  size_algebra *outer = current_algebra;
  current_algebra = &inference->algebra;
  ext_status status = tensor_init(tensor, ext_cpu(), dtype, ndim, shape);
  tensor->place = place; /* which this machine need not have */
  if (status == EXT_OK) layout_set_strides(tensor, strides);
  current_algebra = outer;
  return status;
}

static ext_status infer(ext_inference *inference, ext_call *call, int arg_count,
                        const ext_arg *args) {
  EXT_TRY(call_bind(call, arg_count, args));
  EXT_TRY(call_check_places_and_dtypes(call));
  if (call->op->has_dims) EXT_TRY(call_check_dims(call));
  EXT_TRY(call_shape_outputs(call));
  for (int i = 0; i < call->op->param_count; i++) {
    const argument *a = &call->arguments[i];
    if (param_is_tensor(&call->op->params[i])) inference->report(inference, a->count, a->values);
  }
  return EXT_OK;
}

ext_status ext_host_infer(ext_inference *inference, const ext_op *op, int arg_count,
                          const ext_arg *args) {
  EXT_TRY(op_check_usable(op));
  ext_host no_host = {0};
  ext_call call;
  call_start(&call, op, &no_host);
  call.inference = inference;

  size_algebra *outer = current_algebra;
  current_algebra = &inference->algebra;
  ext_status status = infer(inference, &call, arg_count, args);
  current_algebra = outer;
  return call_end(&call, status);
}
