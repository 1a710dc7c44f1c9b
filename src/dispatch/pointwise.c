/* Connects a pointwise kernel to the loops of src/loop/. The kernel brings the arithmetic, and
 * calls ext_pointwise_cpu or ext_pointwise_gpu, which describe the call's tensors to the loop. */
#include <ext_tensor/numeric.h>

#include "dispatch/call.h"
#include "loop/dense.h"

ext_status call_check_pointwise(const ext_call *call, ext_place_kind wanted, bool has_function,
                                bool of_gradients) {
  if (call && has_function && call->shaped && call->op->suits_shared_loops &&
      call->place.kind == wanted && call->op->gives_gradients == of_gradients)
    return EXT_OK;
  if (call && op_is_pointwise(call->op) && !call->op->suits_shared_loops) {
    ext_fail(EXT_RUNTIME_ERROR,
             "the loops of pointwise_loop.h take up to %d inputs, none 'optional' or 'mut', and "
             "give one output, or gradients; this op needs a loop of its own",
             EXT_POINTWISE_MAX_INPUTS);
  } else {
    ext_fail(EXT_RUNTIME_ERROR,
             "a pointwise loop needs a function, and the call of an EXT_OP_POINTWISE kernel "
             "on its own device%s",
             of_gradients ? ", whose outputs are gradients" : "");
  }
  return EXT_RUNTIME_ERROR; /* spelt out for the static analyzer */
}

void call_add_input_to_loop(const ext_call *call, int index, loop_plan *plan) {
  const ext_tensor *input = call->arguments[index].single.tensor;
  tensor_add_to_loop(plan, input)->by_value = input->place.kind != call->place.kind;
}

static void plan_loop(const ext_call *call, const ext_tensor *output, loop_plan *plan) {
  loop_start(plan, call->broadcast->ndim, call->broadcast->shape);
  tensor_add_to_loop(plan, output);
  for (int i = 0; i < call->op->input_count; i++) call_add_input_to_loop(call, i, plan);
}

static bool inputs_are(const ext_call *call, ext_dtype dtype) {
  for (int i = 0; i < call->op->input_count; i++) {
    if (call->arguments[i].single.tensor->dtype != dtype) return false;
  }
  return true;
}

/* Whether a body can take a tensor's memory as it is, in a loop of `size` elements. */
static bool is_array(const ext_tensor *tensor, int64_t size, bool takes_halves) {
  return tensor->contiguous && tensor->size == size &&
         (takes_halves || ext_computing_dtype(tensor->dtype) == tensor->dtype);
}

static bool make_dense_loop(const ext_call *call, const ext_tensor *output, bool takes_halves,
                            dense_loop *loop) {
  if (output->size > DENSE_LOOP_MAX || !is_array(output, output->size, takes_halves)) return false;
  loop->size = output->size;
  loop->output = output->data;
  loop->output_bytes = dtype_table[output->dtype].size;
  loop->input_count = call->op->input_count;
  for (int i = 0; i < loop->input_count; i++) {
    const ext_tensor *input = call->arguments[i].single.tensor;
    if (!call->alike && !is_array(input, output->size, takes_halves)) return false;
    loop->inputs[i] = input->data;
    loop->input_bytes[i] = dtype_table[input->dtype].size;
  }
  return true;
}

OUT_OF_LINE static ext_status run_planned(const ext_call *call, const ext_tensor *output,
                                          ext_pointwise_body *body, bool on_halves,
                                          const void *context) {
  loop_plan plan;
  plan_loop(call, output, &plan);
  for (int i = 0; on_halves && i < plan.operand_count; i++)
    plan.operands[i].dtype = EXT_UINT16; /* bits to move */
  return loop_run_cpu(&plan, body, context);
}

ext_status ext_pointwise_cpu(ext_call *call, ext_pointwise_bodies bodies, const void *context) {
  EXT_TRY(call_check_pointwise(call, EXT_PLACE_CPU, bodies.computing != NULL, false));
  const ext_tensor *output = call->arguments[call->op->arg_count].single.tensor;
  if (!output) return EXT_OK;
  ext_pointwise_body *on_halves = output->dtype == EXT_FLOAT16    ? bodies.float16
                                  : output->dtype == EXT_BFLOAT16 ? bodies.bfloat16
                                                                  : NULL;
  if (on_halves && !inputs_are(call, output->dtype)) on_halves = NULL;
  ext_pointwise_body *body = on_halves ? on_halves : bodies.computing;
  dense_loop loop;
  return make_dense_loop(call, output, on_halves != NULL, &loop)
             ? EXT_ISA_PICK(dense_loop_run)(&loop, body, context)
             : run_planned(call, output, body, on_halves != NULL, context);
}

ext_status ext_pointwise_gpu(ext_call *call, ext_loop_launcher *launch, const void *context) {
  EXT_TRY(call_check_pointwise(call, EXT_PLACE_GPU, launch != NULL, false));
  const ext_tensor *output = call->arguments[call->op->arg_count].single.tensor;
  if (!output) return EXT_OK;
  loop_plan plan;
  plan_loop(call, output, &plan);
  return loop_run_gpu(&plan, call->place, launch, context);
}

bool ext_needs_float64_(const ext_call *call) { return call && call->op->needs_float64; }
