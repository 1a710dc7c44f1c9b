/* Runs the steps of a call, which call.h lists, and then the kernel. It also has ext_op_call,
 * through which a C program acts as a host. */
#include "dispatch/call.h"

#include <inttypes.h>

#include "base/cpu.h"

/* A call with this many elements, inputs and outputs together, lets the host's other threads run.
 * A smaller one takes about as long as releasing Python's lock would. */
enum { LONG_WORK = 1 << 15 };

typedef ext_status tensor_visitor(ext_call *call, origin is, param_value *value);

/* Visits the tensors that have memory. */
static inline ext_status visit_tensors(ext_call *call, tensor_visitor *visit) {
  for (param_set left = call->op->tensors; left;) {
    int i = param_set_take(&left);
    const param *p = &call->op->params[i];
    for (int64_t k = 0; k < call->arguments[i].count; k++) {
      param_value *value = &call->arguments[i].values[k];
      if (value->tensor && value->tensor->data) EXT_TRY(visit(call, (origin){p, k}, value));
    }
  }
  return EXT_OK;
}

static ext_status make_fit_for_kernel(ext_call *call, origin is, param_value *value) {
  const ext_tensor *tensor = value->tensor;
  if (tensor_is_fit_for(tensor, is.param)) return EXT_OK;
  if (is.param->mutated && !tensor_is_aligned(tensor)) {
    return ext_fail(EXT_INVALID_ARGUMENT,
                    "%s is written in place, so it must be aligned to its element",
                    label_of(is.param, is.index).chars);
  }
  if (is.param->mutated) {
    return ext_fail(
        EXT_INVALID_ARGUMENT,
        "%s is written in place, so it must be contiguous, but its shape is %s and its strides %s",
        label_of(is.param, is.index).chars, ext_shape_text(tensor).chars,
        text_of_dims(tensor->ndim, tensor->strides).chars);
  }
  value->tensor = call_temporary(call, tensor, is.param->kind == PARAM_INPUT);
  return value->tensor ? EXT_OK : ext_last_status();
}

static ext_status begin_use(ext_call *call, origin is, param_value *value) {
  (void)call, (void)is;
  return storage_begin_use(value->tensor->storage);
}

static ext_status end_use(ext_call *call, origin is, param_value *value) {
  (void)call, (void)is;
  return storage_end_use(value->tensor->storage);
}

static ext_status run_on_cpu(ext_call *call) {
  EXT_TRY(cpu_check_isa());
  if (call->survey.any_unfit) EXT_TRY(visit_tensors(call, make_fit_for_kernel));
  if (call->op->broadcast_inputs) EXT_TRY(call_expand_broadcast_inputs(call));
  EXT_TRY(call_enter_op(call, call->op->def.cpu));
  return call->results ? call_finish_outputs(call) : EXT_OK;
}

static ext_status run_on_gpu(ext_call *call) {
  if (call->survey.any_unfit) EXT_TRY(visit_tensors(call, make_fit_for_kernel));
  if (call->op->broadcast_inputs) EXT_TRY(call_expand_broadcast_inputs(call));
  if (call->survey.any_storage) EXT_TRY(visit_tensors(call, begin_use));
  ext_status status = call_enter_op(call, call->op->def.gpu);
  const char *cuda_error = call->op->take_cuda_error ? call->op->take_cuda_error() : NULL;
  if (cuda_error && status == EXT_OK)
    status = ext_fail(EXT_RUNTIME_ERROR, "CUDA failed in its kernel: %s", cuda_error);
  /* A kernel that failed may have queued work first. */
  if (call->survey.any_storage) EXT_TRY(visit_tensors(call, end_use));
  if (status == EXT_RUNTIME_ERROR) gpu_explain_failure(call->op->library, call->place.index);
  EXT_TRY(status);
  EXT_TRY(call_finish_outputs(call));
  return gpu_check_if_asked(call->place, call->opened_sink && call->host->awaits_bad_values);
}

static ext_status run(ext_call *call) {
  ext_status status;
  if (place_is_gpu(call->place)) {
    int previous;
    EXT_TRY(gpu_enter(call->place.index, &previous));
    status = run_on_gpu(call);
    gpu_leave(call->place.index, previous);
    return status;
  }
  call->paused = call->host->pause && call->survey.elements >= LONG_WORK;
  if (call->paused) call->host->pause(call->host);
  status = run_on_cpu(call);
  if (call->paused) call->host->resume(call->host);
  return status;
}

static ext_status raise_earlier_fault(ext_call *call) {
  ext_status status = gpu_raise_fault(call->place);
  call->blames_another = status != EXT_OK;
  return status;
}

static ext_status check_and_run(ext_call *call, int arg_count, const ext_arg *args) {
  call->alike = call_bind_alike(call, arg_count, args);
  EXT_TRY(call_bind(call, arg_count, args));
  if (!call->alike) EXT_TRY(call_check_places_and_dtypes(call));
  bool on_gpu = place_is_gpu(call->place);
  if (!(on_gpu ? call->op->def.gpu : call->op->def.cpu)) {
    return ext_fail(
        EXT_INVALID_ARGUMENT, "it has no kernel for %s%s", text_of_place(call->place).chars,
        on_gpu && !call->op->take_cuda_error ? ", and its library has no CUDA code" : "");
  }
  if (on_gpu) EXT_TRY(raise_earlier_fault(call));
  if (call->op->has_dims) EXT_TRY(call_check_dims(call));
  if (call->alike) {
    EXT_TRY(call_settle_alike_output(call));
  } else {
    EXT_TRY(call_shape_outputs(call));
    EXT_TRY(call_find_outputs(call));
  }
  return run(call);
}

/* An ext_call is several kilobytes, so it is not zeroed. Each step sets the fields that
 * it needs. */
void call_start(ext_call *call, const ext_op *op, ext_host *host) {
  call->op = op;
  call->host = host;
  call->thread = &error_count;
  call->place = (ext_place){EXT_PLACE_CPU, 0};
  call->survey = (call_survey){0};
  call->inference = NULL;
  call->shaped = call->paused = call->alike = call->partial = call->blames_another = false;
  call->opened_sink = false;
  call->lacking = 0;
  call->failure = EXT_OK;
  call->results = NULL;
  call->blocks = NULL;
  call->spare = call->arena;
  call->spare_bytes = sizeof call->arena;
}

ext_status call_end(ext_call *call, ext_status status) {
  if (call->blocks) call_free_memory(call);
  if (status == EXT_OK || call->blames_another) return status;
  return ext_fail(status, "%s: %s", call->op->name, ext_last_error());
}

ext_status ext_host_call(ext_host *host, const ext_op *op, int arg_count, const ext_arg *args) {
  EXT_TRY(op_check_usable(op));
  ext_call call;
  call_start(&call, op, host);
  bool in_range = gpu_begin_range(op->library, op->name);
  ext_status status = check_and_run(&call, arg_count, args);
  if (in_range) gpu_end_range();
  if (call.results) call_hand_over_outputs(&call, status == EXT_OK);
  return call_end(&call, status);
}

/* A C caller, as a host. The destinations of all its outputs are one array. */
typedef struct c_host {
  ext_host host;
  const ext_op *op;
  ext_tensor **next;
  int64_t room;
} c_host;

static ext_tensor **next_destinations(ext_host *host, int output, int64_t count) {
  c_host *caller = (c_host *)host;
  if (output + 1 == op_output_count(caller->op) ? count != caller->room : count > caller->room) {
    return FAIL_NULL(EXT_INVALID_ARGUMENT,
                     "%s takes %" PRId64 " of the outputs, but there is room for %" PRId64 " there",
                     caller->op->params[caller->op->arg_count + output].name, count, caller->room);
  }
  caller->room -= count;
  caller->next += count;
  if (output + 1 == op_returned_count(caller->op)) host->takes_saved = caller->room > 0;
  return caller->next - count;
}

ext_status ext_op_call(const ext_op *op, int arg_count, const ext_arg *args, int output_count,
                       ext_tensor **outputs) {
  EXT_TRY(op_check_usable(op));
  ext_tensor *no_outputs[1];
  c_host caller = {{.destinations = next_destinations},
                   op,
                   outputs ? outputs : no_outputs,
                   outputs ? output_count : 0};
  if (!op->has_output_list && caller.room != op_output_count(op) &&
      caller.room != op_returned_count(op)) {
    return ext_fail(EXT_INVALID_ARGUMENT, "%s: it has %d outputs, but there is room for %" PRId64,
                    op->name, op_returned_count(op), caller.room);
  }
  return ext_host_call(&caller.host, op, arg_count, args);
}
