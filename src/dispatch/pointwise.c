/* Runs the shared loops over a pointwise call. */
#include <ext_tensor/numeric.h>

#include "dispatch/call.h"
#include "loop/sum.h"

static ext_status check_call(const ext_call *call, ext_place_kind wanted, bool has_function,
                             bool of_gradients) {
  if (call && has_function && call->shaped && op_is_pointwise(call->op) &&
      call->place.kind == wanted &&
      (call->op->params[call->op->arg_count].gradient_of != NONE) == of_gradients)
    return EXT_OK;
  return ext_fail(EXT_RUNTIME_ERROR,
                  "a pointwise loop needs a function, and the call of an EXT_OP_POINTWISE kernel "
                  "on its own device%s",
                  of_gradients ? ", whose outputs are gradients" : "");
}

static void add_input(const ext_call *call, int index, loop_plan *plan) {
  const ext_tensor *input = call->arguments[index].single.tensor;
  tensor_add_to_loop(plan, input)->by_value = input->place.kind != call->place.kind;
}

static void plan_loop(const ext_call *call, const ext_tensor *output, loop_plan *plan) {
  loop_start(plan, call->broadcast->ndim, call->broadcast->shape);
  tensor_add_to_loop(plan, output);
  for (int i = 0; i < call->op->input_count; i++) add_input(call, i, plan);
}

static bool all_are(const loop_plan *plan, ext_dtype dtype) {
  for (int i = 0; i < plan->operand_count; i++) {
    if (plan->operands[i].dtype != dtype) return false;
  }
  return true;
}

ext_status ext_pointwise_cpu(ext_call *call, ext_pointwise_bodies bodies, const void *context) {
  EXT_TRY(check_call(call, EXT_PLACE_CPU, bodies.computing != NULL, false));
  const ext_tensor *output = call->arguments[call->op->arg_count].single.tensor;
  if (!output) return EXT_OK;
  loop_plan plan;
  plan_loop(call, output, &plan);
  ext_pointwise_body *on_halves = all_are(&plan, EXT_FLOAT16)    ? bodies.float16
                                  : all_are(&plan, EXT_BFLOAT16) ? bodies.bfloat16
                                                                 : NULL;
  if (!on_halves) return loop_run_cpu(&plan, bodies.computing, context);
  for (int i = 0; i < plan.operand_count; i++)
    plan.operands[i].dtype = EXT_UINT16; /* bits to move */
  return loop_run_cpu(&plan, on_halves, context);
}

ext_status ext_pointwise_gpu(ext_call *call, ext_loop_launcher *launch, const void *context) {
  EXT_TRY(check_call(call, EXT_PLACE_GPU, launch != NULL, false));
  const ext_tensor *output = call->arguments[call->op->arg_count].single.tensor;
  if (!output) return EXT_OK;
  loop_plan plan;
  plan_loop(call, output, &plan);
  return loop_run_gpu(&plan, call->place, launch, context);
}

/* One partial derivative: a body on the CPU, or launchers on the GPU. */
typedef struct partial {
  ext_pointwise_body *body;
  ext_loop_launcher *launch, *launch_unrounded;
  const void *context;
  int output;
} partial;

static ext_status run_partial(const ext_call *call, const partial *f, bool unrounded,
                              const ext_tensor *to) {
  loop_plan plan;
  loop_start(&plan, call->broadcast->ndim, call->broadcast->shape);
  tensor_add_to_loop(&plan, to);
  for (int i = 0; i < call->op->input_count; i++) {
    static const ext_complex128 zero;
    const param *p = &call->op->params[i];
    if (!p->shape_only && call->arguments[i].single.tensor->data &&
        (!p->read_for || p->read_for >> (call->op->arg_count + f->output) & 1)) {
      add_input(call, i, &plan);
    } else {
      loop_add(&plan, &zero, call->arguments[i].single.tensor->dtype, 0, NULL, NULL)->by_value =
          true;
    }
  }
  if (f->body) return loop_run_cpu(&plan, f->body, f->context);
  return loop_run_gpu(&plan, call->place, unrounded ? f->launch_unrounded : f->launch, f->context);
}

static ext_status sum_partial(ext_call *call, const partial *f, ext_dtype dtype,
                              const ext_tensor *input, ext_tensor *gradient) {
  ext_tensor layout;
  tensor_assign(&layout, call->broadcast);
  layout.dtype = dtype;
  ext_tensor *terms = call_temporary(call, &layout, false);
  void *spare = terms ? ext_scratch(call, sum_spare(terms->size) * ext_dtype_size(dtype)) : NULL;
  if (!spare) return ext_last_status();
  EXT_TRY(run_partial(call, f, true, terms));

  int64_t kept[EXT_MAX_NDIM];
  for (int d = 0, own = input->ndim - terms->ndim; d < terms->ndim; d++, own++)
    kept[d] = own < 0 ? 1 : input->shape[own];
  EXT_TRY(sum_dims(call->place, dtype, terms->ndim, terms->shape, kept, &terms->data, spare));
  EXT_TRY(layout_set_shape(terms, gradient->ndim, gradient->shape));
  return ext_tensor_copy_from(gradient, terms);
}

static ext_status run_gradient(ext_call *call, int output, const partial *f) {
  if (output < 0 || output >= op_output_count(call->op))
    return ext_fail(EXT_RUNTIME_ERROR, "it has no output number %d", output);
  const param *p = &call->op->params[call->op->arg_count + output];
  ext_tensor *gradient = (ext_tensor *)call->arguments[call->op->arg_count + output].single.tensor;
  if (!gradient) return EXT_OK;
  if (call->broadcast->size == 0) return ext_tensor_fill(gradient, 0);

  /* As a shape rule left it. */
  const ext_tensor *input = call->arguments[p->gradient_of].single.tensor;
  ext_dtype dtype = call_bound_dtype(call, p) ? call_bound_dtype(call, p) : gradient->dtype;
  if (gradient->size == call->broadcast->size && gradient->dtype == dtype &&
      layout_same_shape(gradient, input))
    return run_partial(call, f, false, gradient);
  return sum_partial(call, f, ext_computing_dtype(dtype), input, gradient);
}

ext_status ext_pointwise_grad_cpu(ext_call *call, int output, ext_pointwise_body *body,
                                  const void *context) {
  EXT_TRY(check_call(call, EXT_PLACE_CPU, body != NULL, true));
  return run_gradient(call, output, &(partial){.body = body, .context = context, .output = output});
}

ext_status ext_pointwise_grad_gpu(ext_call *call, int output, ext_loop_launcher *launch,
                                  ext_loop_launcher *launch_unrounded, const void *context) {
  EXT_TRY(check_call(call, EXT_PLACE_GPU, launch && launch_unrounded, true));
  return run_gradient(call, output, &(partial){NULL, launch, launch_unrounded, context, output});
}
