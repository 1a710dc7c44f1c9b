/* Runs the shared loops over a pointwise call. */
#include <ext_tensor/numeric.h>

#include "dispatch/call.h"
#include "loop/gradient.h"
#include "loop/short.h"

static ext_status check_call(const ext_call *call, ext_place_kind wanted, bool has_function,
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

static void add_input(const ext_call *call, int index, loop_plan *plan) {
  const ext_tensor *input = call->arguments[index].single.tensor;
  tensor_add_to_loop(plan, input)->by_value = input->place.kind != call->place.kind;
}

static void plan_loop(const ext_call *call, const ext_tensor *output, loop_plan *plan) {
  loop_start(plan, call->broadcast->ndim, call->broadcast->shape);
  tensor_add_to_loop(plan, output);
  for (int i = 0; i < call->op->input_count; i++) add_input(call, i, plan);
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

static bool make_short_loop(const ext_call *call, const ext_tensor *output, bool takes_halves,
                            short_loop *loop) {
  if (output->size > SHORT_LOOP || !is_array(output, output->size, takes_halves)) return false;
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
  EXT_TRY(check_call(call, EXT_PLACE_CPU, bodies.computing != NULL, false));
  const ext_tensor *output = call->arguments[call->op->arg_count].single.tensor;
  if (!output) return EXT_OK;
  ext_pointwise_body *on_halves = output->dtype == EXT_FLOAT16    ? bodies.float16
                                  : output->dtype == EXT_BFLOAT16 ? bodies.bfloat16
                                                                  : NULL;
  if (on_halves && !inputs_are(call, output->dtype)) on_halves = NULL;
  ext_pointwise_body *body = on_halves ? on_halves : bodies.computing;
  short_loop loop;
  return make_short_loop(call, output, on_halves != NULL, &loop)
             ? EXT_ISA_PICK(short_loop_run)(&loop, body, context)
             : run_planned(call, output, body, on_halves != NULL, context);
}

ext_status ext_pointwise_gpu(ext_call *call, ext_loop_launcher *launch, const void *context) {
  EXT_TRY(check_call(call, EXT_PLACE_GPU, launch != NULL, false));
  const ext_tensor *output = call->arguments[call->op->arg_count].single.tensor;
  if (!output) return EXT_OK;
  loop_plan plan;
  plan_loop(call, output, &plan);
  return loop_run_gpu(&plan, call->place, launch, context);
}

/* The inputs whose values an output needs, a bit for each. */
static uint32_t inputs_read_for(const ext_call *call, int output) {
  uint32_t inputs = 0;
  for (int i = 0; i < call->op->input_count; i++) {
    const param *p = &call->op->params[i];
    bool is_read = !p->read_for || p->read_for >> (call->op->arg_count + output) & 1;
    if (is_read && !p->shape_only && call->arguments[i].single.tensor->data) inputs |= 1U << i;
  }
  return inputs;
}

/* A gradient that is wanted, and not just zeros. */
typedef struct target {
  int output;
  ext_dtype dtype; /* of its terms, were they rounded */
  ext_pointwise_term term;
  ext_tensor *gradient;
  ext_tensor *written; /* it, or a stand-in, in the shape that a shape rule gave its input */
} target;

static ext_status make_writable(ext_call *call, ext_dtype dtype, const ext_tensor *input,
                                target *t) {
  bool takes_sums = ext_computing_dtype(t->gradient->dtype) == ext_computing_dtype(dtype);
  t->written = t->gradient;
  if (takes_sums && layout_same_shape(t->gradient, input)) return EXT_OK;
  t->written = call_copy_fields(call, t->gradient);
  if (!t->written) return EXT_OUT_OF_MEMORY;
  EXT_TRY(layout_set_shape(t->written, input->ndim, input->shape));
  if (takes_sums && layout_reshape(t->gradient, t->written)) return EXT_OK;
  t->written->dtype = ext_computing_dtype(dtype);
  t->written = call_temporary(call, t->written, false);
  return t->written ? EXT_OK : ext_last_status();
}

/* Leaves `written` NULL if there is nothing to compute. */
static ext_status open_target(ext_call *call, target *t) {
  int index = call->op->arg_count + t->output;
  t->gradient = (ext_tensor *)call->arguments[index].single.tensor;
  if (!t->gradient) return EXT_OK;
  if (call->broadcast->size == 0) return ext_tensor_fill(t->gradient, 0);
  return make_writable(call, t->dtype,
                       call->arguments[call->op->params[index].gradient_of].single.tensor, t);
}

static ext_status close_target(const target *t) {
  if (!t->written || t->written->data == t->gradient->data) return EXT_OK;
  EXT_TRY(layout_set_shape(t->written, t->gradient->ndim, t->gradient->shape));
  return ext_tensor_copy_from(t->gradient, t->written);
}

/* A sum of one term also serves to store it in another dtype. */
static bool needs_sum(const ext_call *call, const target *t) {
  return t->written->size != call->broadcast->size || t->written->dtype != t->dtype;
}

static bool can_sum(ext_dtype dtype) {
  return dtype == EXT_FLOAT32 || dtype == EXT_FLOAT64 ||
         dtype_table[dtype].family == FAMILY_COMPLEX;
}

/* Computes `first`, and with it the `count` others, which need no sum. */
static ext_status run_targets(ext_call *call, gradient_job job, const target *first,
                              const target *others, int count) {
  job.place = call->place;
  job.dtype = first->dtype;
  job.sums = needs_sum(call, first);
  job.input_count = call->op->input_count;
  job.output_count = 1 + count;
  job.outputs[0] = first->output;
  job.terms[0] = first->term;
  job.summed_inputs = inputs_read_for(call, first->output);
  job.scratch = ext_scratch;
  job.call = call;
  if (job.sums && !can_sum(ext_computing_dtype(job.dtype)))
    return ext_fail(EXT_WRONG_TYPE, "a gradient in %s can't be summed", ext_dtype_name(job.dtype));

  uint32_t read = job.summed_inputs;
  for (int i = 0; i < count; i++) {
    job.outputs[1 + i] = others[i].output;
    job.terms[1 + i] = others[i].term;
    read |= inputs_read_for(call, others[i].output);
  }
  loop_plan plan;
  loop_start(&plan, call->broadcast->ndim, call->broadcast->shape);
  tensor_add_to_loop(&plan, first->written);
  for (int i = 0; i < job.input_count; i++) {
    static const ext_complex128 zero;
    if (read >> i & 1) {
      add_input(call, i, &plan);
    } else {
      loop_add(&plan, &zero, call->arguments[i].single.tensor->dtype, 0, NULL, NULL)->by_value =
          true;
    }
  }
  for (int i = 0; i < count; i++) tensor_add_to_loop(&plan, others[i].written);
  return gradient_run(&plan, &job);
}

/* There is a pass for each sum, and the first of them stores all the other gradients too. */
static ext_status run_gradients(ext_call *call, gradient_job job, target *targets, int count) {
  target summed[EXT_POINTWISE_MAX_INPUTS], stored[EXT_POINTWISE_MAX_INPUTS] = {0};
  int summed_count = 0, stored_count = 0;
  for (target *t = targets; t < targets + count; t++) {
    EXT_TRY(open_target(call, t));
    if (t->written) *(needs_sum(call, t) ? &summed[summed_count++] : &stored[stored_count++]) = *t;
  }

  if (summed_count == 0 && stored_count > 0)
    EXT_TRY(run_targets(call, job, stored, stored + 1, stored_count - 1));
  for (int i = 0; i < summed_count; i++) {
    EXT_TRY(run_targets(call, job, &summed[i], stored, i == 0 ? stored_count : 0));
    EXT_TRY(close_target(&summed[i]));
  }
  for (int i = 0; i < stored_count; i++) EXT_TRY(close_target(&stored[i]));
  return EXT_OK;
}

static target target_on_cpu(const ext_call *call, int output, ext_pointwise_term term) {
  const param *p = &call->op->params[call->op->arg_count + output];
  ext_dtype dtype = call_bound_dtype(call, p);
  if (!dtype) dtype = call->arguments[p->gradient_of].single.tensor->dtype;
  return (target){.output = output, .dtype = dtype, .term = term};
}

ext_status ext_pointwise_grad_cpu(ext_call *call, const ext_pointwise_term *terms) {
  EXT_TRY(check_call(call, EXT_PLACE_CPU, terms != NULL, true));
  target targets[EXT_POINTWISE_MAX_INPUTS];
  int count = op_output_count(call->op);
  for (int i = 0; i < count; i++) targets[i] = target_on_cpu(call, i, terms[i]);
  return run_gradients(call, (gradient_job){0}, targets, count);
}

ext_status ext_pointwise_grad_gpu(ext_call *call, ext_dtype dtype, ext_gradient_launcher *launch,
                                  const void *context) {
  EXT_TRY(check_call(call, EXT_PLACE_GPU, launch != NULL, true));
  EXT_TRY(dtype_check(dtype));
  target targets[EXT_POINTWISE_MAX_INPUTS];
  int count = op_output_count(call->op);
  for (int i = 0; i < count; i++) targets[i] = (target){.output = i, .dtype = dtype};
  return run_gradients(call, (gradient_job){.launch = launch, .context = context}, targets, count);
}
