/* Connects a pointwise op's gradient to the loops of src/loop/.
 *
 * The kernel gives each gradient's term at one element. Where an input was broadcast, its gradient
 * is the sum of those terms over the broadcast dims. One pass over the data computes one such sum,
 * and can store any gradients that need none. So `x * w` with w broadcast takes one pass
 * for both. */
#include <ext_tensor/numeric.h>

#include "dispatch/call.h"
#include "loop/gradient.h"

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

/* One `<input>_grad` to compute. Where its input was broadcast, it is a sum of terms. */
typedef struct target {
  int output;
  ext_dtype dtype; /* the op's dtype, in which a term would be stored */
  ext_pointwise_term term;
  ext_tensor *gradient;
  ext_tensor *written; /* `gradient`, or a temporary if that has the wrong dtype or strides */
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

/* A gradient in another dtype is treated as a sum of one term, since the summing loop converts. */
static bool needs_sum(const ext_call *call, const target *t) {
  return t->written->size != call->broadcast->size || t->written->dtype != t->dtype;
}

static bool can_sum(ext_dtype dtype) {
  return dtype == EXT_FLOAT32 || dtype == EXT_FLOAT64 ||
         dtype_table[dtype].family == FAMILY_COMPLEX;
}

/* Computes `first`, and with it the `count` others, which need no sum. */
static ext_status run_targets(ext_call *call, gradient_request request, const target *first,
                              const target *others, int count) {
  request.place = call->place;
  request.dtype = first->dtype;
  request.sums = needs_sum(call, first);
  request.input_count = call->op->input_count;
  request.output_count = 1 + count;
  request.outputs[0] = first->output;
  request.terms[0] = first->term;
  request.summed_inputs = inputs_read_for(call, first->output);
  request.scratch = ext_scratch;
  request.call = call;
  if (request.sums && !can_sum(ext_computing_dtype(request.dtype)))
    return ext_fail(EXT_WRONG_TYPE, "a gradient in %s can't be summed",
                    ext_dtype_name(request.dtype));

  uint32_t read = request.summed_inputs;
  for (int i = 0; i < count; i++) {
    request.outputs[1 + i] = others[i].output;
    request.terms[1 + i] = others[i].term;
    read |= inputs_read_for(call, others[i].output);
  }
  loop_plan plan;
  loop_start(&plan, call->broadcast->ndim, call->broadcast->shape);
  tensor_add_to_loop(&plan, first->written);
  for (int i = 0; i < request.input_count; i++) {
    static const ext_complex128 zero;
    if (read >> i & 1) {
      call_add_input_to_loop(call, i, &plan);
    } else {
      loop_add(&plan, &zero, call->arguments[i].single.tensor->dtype, 0, NULL, NULL)->by_value =
          true;
    }
  }
  for (int i = 0; i < count; i++) tensor_add_to_loop(&plan, others[i].written);
  return gradient_run(&plan, &request);
}

/* There is a pass for each sum, and the first of them stores all the other gradients too. */
static ext_status run_gradients(ext_call *call, gradient_request request, target *targets,
                                int count) {
  target summed[EXT_POINTWISE_MAX_INPUTS], stored[EXT_POINTWISE_MAX_INPUTS] = {0};
  int summed_count = 0, stored_count = 0;
  for (target *t = targets; t < targets + count; t++) {
    EXT_TRY(open_target(call, t));
    if (t->written) *(needs_sum(call, t) ? &summed[summed_count++] : &stored[stored_count++]) = *t;
  }

  if (summed_count == 0 && stored_count > 0)
    EXT_TRY(run_targets(call, request, stored, stored + 1, stored_count - 1));
  for (int i = 0; i < summed_count; i++) {
    EXT_TRY(run_targets(call, request, &summed[i], stored, i == 0 ? stored_count : 0));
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
  EXT_TRY(call_check_pointwise(call, EXT_PLACE_CPU, terms != NULL, true));
  target targets[EXT_POINTWISE_MAX_INPUTS];
  int count = op_output_count(call->op);
  for (int i = 0; i < count; i++) targets[i] = target_on_cpu(call, i, terms[i]);
  return run_gradients(call, (gradient_request){0}, targets, count);
}

ext_status ext_pointwise_grad_gpu(ext_call *call, ext_dtype dtype, ext_gradient_launcher *launch,
                                  const void *context) {
  EXT_TRY(call_check_pointwise(call, EXT_PLACE_GPU, launch != NULL, true));
  EXT_TRY(dtype_check(dtype));
  target targets[EXT_POINTWISE_MAX_INPUTS];
  int count = op_output_count(call->op);
  for (int i = 0; i < count; i++) targets[i] = (target){.output = i, .dtype = dtype};
  return run_gradients(call, (gradient_request){.launch = launch, .context = context}, targets,
                       count);
}
