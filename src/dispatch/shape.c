/* Step 4 of a call: works out each output's dtype, shape and layout, with no memory yet. The shape
 * comes from the declaration, from the op's shape rule, from broadcasting in a pointwise op, or for
 * `x_grad` from the input x. */
#include <ext_tensor/numeric.h>
#include <inttypes.h>

#include "dispatch/call.h"

/* Checks that a shape rule is running and gave a shape, and reads its extents. */
static ext_status read_shape(const ext_call *call, const char *function, int ndim,
                             const ext_extent *extents, int64_t *numbers) {
  if (call->shaped)
    return ext_fail(EXT_RUNTIME_ERROR, "%s is for shape rules, not kernels", function);
  if (ndim < 0 || ndim > EXT_MAX_NDIM || (ndim > 0 && !extents)) {
    return ext_fail(EXT_INVALID_ARGUMENT, "its shape rule gave rank %d or no dims; the limit is %d",
                    ndim, EXT_MAX_NDIM);
  }
  for (int d = 0; d < ndim; d++) numbers[d] = extents[d].opaque;
  return EXT_OK;
}

/* Whether an input, a dtype attribute or an output is float64. Of the outputs it looks only at
 * those that are declared float64, as a type variable gets its dtype from an argument. */
OUT_OF_LINE static bool has_float64(const ext_call *call) {
  for (int i = 0; i < call->op->param_count; i++) {
    const param *p = &call->op->params[i];
    if (p->kind == PARAM_OUTPUT && p->gradient_of == NONE && p->dtypes == dtype_bit(EXT_FLOAT64))
      return true;
    for (int64_t k = 0; call->op->typed_args >> i & 1 && k < call->arguments[i].count; k++) {
      param_value value = call->arguments[i].values[k];
      if ((p->kind == PARAM_INPUT ? value.tensor->dtype : value.integer) == EXT_FLOAT64)
        return true;
    }
  }
  return false;
}

static inline ext_dtype declared_dtype(const ext_call *call, const param *output) {
  if (output->type_variable != NONE) return call_bound_dtype(call, output);
  if (param_follows_precision(output)) return has_float64(call) ? EXT_FLOAT64 : EXT_FLOAT32;
  return (ext_dtype)__builtin_ctzll(output->dtypes);
}

static ext_tensor *describe(ext_call *call, int index, int64_t entry, ext_dtype dtype, int ndim,
                            const int64_t *shape) {
  ext_tensor *output = call_allocate(call, sizeof *output);
  if (!output) return NULL;
  if (tensor_init(output, (ext_place){EXT_PLACE_CPU, 0}, dtype, ndim, shape) != EXT_OK) {
    return FAIL_NULL(ext_last_status(), "for the output %s, %s",
                     label_of(&call->op->params[index], entry).chars, ext_last_error());
  }
  output->place = call->place; /* which an inference may name though this machine lacks it */
  call->arguments[index].values[entry].tensor = output;
  return output;
}

static ext_status set_shape(ext_call *call, const char *function, const char *name, bool is_list,
                            int64_t entry, int ndim, const ext_extent *shape) {
  int64_t numbers[EXT_MAX_NDIM];
  int index = call_find(call, name, 1U << PARAM_OUTPUT, is_list, function);
  if (index == NONE) return ext_last_status();
  EXT_TRY(read_shape(call, function, ndim, shape, numbers));
  const param *p = &call->op->params[index];
  if (p->gradient_of != NONE || entry < 0 || entry >= call->arguments[index].count)
    return ext_fail(EXT_RUNTIME_ERROR, "its shape rule can't give a shape to %s",
                    label_of(p, entry).chars);
  const ext_tensor *output = describe(call, index, entry, declared_dtype(call, p), ndim, numbers);
  if (!output) return ext_last_status();
  if (call_check_shape(call, (origin){p, entry}, output) == EXT_OK) return EXT_OK;
  return ext_fail(EXT_RUNTIME_ERROR, "as its shape rule left it, %s", ext_last_error());
}

ext_status ext_set_output_shape(ext_call *call, const char *name, int ndim,
                                const ext_extent *shape) {
  return set_shape(call, __func__, name, false, 0, ndim, shape);
}

ext_status ext_set_entry_shape(ext_call *call, const char *name, int64_t entry, int ndim,
                               const ext_extent *shape) {
  return set_shape(call, __func__, name, true, entry, ndim, shape);
}

ext_status ext_reshape_input(ext_call *call, const char *name, int ndim, const ext_extent *shape) {
  int64_t numbers[EXT_MAX_NDIM];
  int index = call_find(call, name, 1U << PARAM_INPUT, false, __func__);
  if (index == NONE) return ext_last_status();
  EXT_TRY(read_shape(call, __func__, ndim, shape, numbers));

  const ext_tensor *input = call->arguments[index].single.tensor;
  if (call->op->params[index].broadcast)
    return ext_fail(EXT_RUNTIME_ERROR, "its shape rule can't reshape %s, which is 'broadcast'",
                    name);
  if (!input) return EXT_OK;
  ext_tensor *view = call_copy_fields(call, input);
  if (!view) return EXT_OUT_OF_MEMORY;
  EXT_TRY(layout_set_shape(view, ndim, numbers));
  if (!size_match(view->size, input->size)) {
    return ext_fail(EXT_RUNTIME_ERROR, "its shape rule can't reshape %s from %s to %s", name,
                    ext_shape_text(input).chars, ext_shape_text(view).chars);
  }
  if (input->data && !layout_reshape(input, view)) {
    if (call->op->params[index].mutated)
      return ext_fail(EXT_INVALID_ARGUMENT, "%s is written in place, so it must be contiguous",
                      name);
    view = call_temporary(call, input, true);
    if (!view) return ext_last_status();
    EXT_TRY(layout_set_shape(view, ndim, numbers));
  }
  call->arguments[index].single.tensor = view;
  call->alike = false;
  return EXT_OK;
}

static ext_status broadcast_inputs(ext_call *call, int *ndim, int64_t *shape) {
  const ext_op *op = call->op;
  *ndim = 0;
  for (int i = 0; i < op->input_count; i++) {
    const ext_tensor *input = call->arguments[i].single.tensor;
    if (input) *ndim = (int)ext_max(*ndim, input->ndim);
  }
  for (int d = 0; d < *ndim; d++) {
    ext_extent size = ext_extent_of(1);
    for (int i = 0, giver = 0; i < op->input_count; i++) {
      const ext_tensor *input = call->arguments[i].single.tensor;
      int own = input ? d - (*ndim - input->ndim) : -1;
      if (own < 0) continue;
      if (size.opaque == 1) giver = i;
      if (ext_extent_broadcast(call, size, ext_extent_at(call, input, own), &size)) continue;
      return ext_fail(
          EXT_INVALID_ARGUMENT, "%s has shape %s and %s has shape %s, which don't broadcast",
          op->params[giver].name, ext_shape_text(call->arguments[giver].single.tensor).chars,
          op->params[i].name, ext_shape_text(input).chars);
    }
    shape[d] = size.opaque;
  }
  return EXT_OK;
}

/* A pointwise output takes the layout of the first input, from `first` on, that it can follow. It
 * looks at the inputs as the caller gave them, since the strides of one that a shape rule has
 * reshaped can't be worked out when sizes are symbolic. */
static void follow_inputs(const ext_op *op, const ext_tensor *const *given, int first,
                          ext_tensor *output) {
  for (int n = 0; n < op->input_count; n++) {
    int i = first + n < op->input_count ? first + n : first + n - op->input_count;
    /* NOLINTNEXTLINE(clang-analyzer-core.uninitialized.Branch): it has one for each input */
    if (given[i] && !op->params[i].shape_only && layout_follow(output, given[i])) return;
  }
}

/* The first input, if every other that is present has its shape; or NULL. */
static const ext_tensor *input_of_common_shape(const ext_call *call) {
  const ext_tensor *first = call->arguments[0].single.tensor;
  for (int i = 1; first && i < call->op->input_count; i++) {
    const ext_tensor *other = call->arguments[i].single.tensor;
    if (other && !layout_identical_shape(first, other)) return NULL;
  }
  return first;
}

/* A broadcast `mut` input would have each of its elements written several times. */
OUT_OF_LINE static ext_status check_mutated_inputs(const ext_call *call, int ndim,
                                                   const int64_t *shape) {
  for (int i = 0; i < call->op->input_count; i++) {
    const ext_tensor *input = call->arguments[i].single.tensor;
    if (!input || !call->op->params[i].mutated) continue;
    bool is_whole = input->ndim == ndim;
    /* NOLINTNEXTLINE(clang-analyzer-core.CallAndMessage): broadcast_inputs has set `ndim` sizes */
    for (int d = 0; is_whole && d < ndim; d++) is_whole = size_match(input->shape[d], shape[d]);
    if (is_whole) continue;
    return ext_fail(EXT_INVALID_ARGUMENT,
                    "%s is written in place, so it must have the shape %s that the inputs "
                    "broadcast to, but has %s",
                    call->op->params[i].name, text_of_dims(ndim, shape).chars,
                    ext_shape_text(input).chars);
  }
  return EXT_OK;
}

/* A gradient, or an op that only writes in place, has no output of the broadcast shape. So a tensor
 * with no memory records that shape. */
static ext_status describe_loop(ext_call *call, int ndim, const int64_t *shape) {
  ext_tensor *loop = call_allocate(call, sizeof *loop);
  if (!loop) return EXT_OUT_OF_MEMORY;
  EXT_TRY(tensor_init(loop, ext_cpu(), EXT_FLOAT64, ndim, shape));
  loop->place = call->place;
  call->broadcast = loop;
  return EXT_OK;
}

ext_status call_shape_pointwise(ext_call *call, const ext_tensor *const *given) {
  const ext_op *op = call->op;
  const ext_tensor *common = input_of_common_shape(call);
  int64_t joined[EXT_MAX_NDIM];
  int ndim = common ? common->ndim : 0;
  const int64_t *shape = common ? common->shape : joined;
  if (!common) {
    EXT_TRY(broadcast_inputs(call, &ndim, joined));
    if (op->mutates) EXT_TRY(check_mutated_inputs(call, ndim, joined));
  }
  if (op->gives_gradients || op_output_count(op) == 0) return describe_loop(call, ndim, shape);
  for (int i = op->arg_count; i < op->param_count; i++) {
    const param *p = &op->params[i];
    ext_tensor *output = describe(call, i, 0, declared_dtype(call, p), ndim, shape);
    if (!output) return ext_last_status();
    if (op->has_dims && call_check_shape(call, (origin){p, 0}, output) != EXT_OK)
      return ext_fail(EXT_INVALID_ARGUMENT, "as its inputs broadcast, %s", ext_last_error());
    if (given) follow_inputs(op, given, 0, output);
    call->broadcast = output;
  }
  return EXT_OK;
}

static ext_status shape_as_declared(ext_call *call, int index, int64_t entry) {
  const param *p = &call->op->params[index];
  int ndim = 0;
  int64_t shape[EXT_MAX_NDIM];
  if (p->variadic != NONE && p->rules[p->variadic].kind == DIM_REST) {
    return ext_fail(EXT_RUNTIME_ERROR, "its shape rule gave no shape to the output %s",
                    label_of(p, entry).chars);
  }
  EXT_TRY(call_declared_shape(call, p, &ndim, shape));
  return describe(call, index, entry, declared_dtype(call, p), ndim, shape) ? EXT_OK
                                                                            : ext_last_status();
}

/* A gradient is shaped as its input was given, before a shape rule can reshape that. */
static ext_status shape_gradient(ext_call *call, const param *p, const ext_tensor *const *given) {
  int index = (int)(p - call->op->params);
  const argument *inputs = &call->arguments[p->gradient_of];
  for (int64_t k = 0; k < inputs->count; k++) {
    const ext_tensor *input = inputs->values[k].tensor;
    ext_tensor *gradient = describe(call, index, k, input->dtype, input->ndim, input->shape);
    if (!gradient) return ext_last_status();
    if (!p->broadcast) EXT_TRY(call_check_shape(call, (origin){p, k}, gradient));
    if (op_is_pointwise(call->op)) follow_inputs(call->op, given, p->gradient_of, gradient);
  }
  return EXT_OK;
}

static ext_status make_entries(ext_call *call, int index) {
  const param *p = &call->op->params[index];
  argument *a = &call->arguments[index];
  *a = (argument){.count = 1, .values = &a->single};
  if (!p->is_list) return EXT_OK;
  a->count = p->gradient_of != NONE ? call->arguments[p->gradient_of].count
             : p->named_dim != NONE ? size_pin(call->named_dims[p->named_dim].value)
                                    : p->max_length;
  if (a->count < 0 || a->count > p->max_length) {
    return ext_fail(EXT_INVALID_ARGUMENT,
                    "the output %s would have %" PRId64 " entries, but may have from 0 to %" PRId64,
                    p->name, a->count, p->max_length);
  }
  a->values = call_allocate(call, (size_t)a->count * sizeof *a->values);
  if (!a->values) return EXT_OUT_OF_MEMORY;
  memset(a->values, 0, (size_t)a->count * sizeof *a->values);
  return EXT_OK;
}

ext_status call_shape_outputs(ext_call *call) {
  const ext_op *op = call->op;
  const ext_tensor *given[MAX_PARAMS]; /* only for a pointwise op */
  for (int i = 0; op_is_pointwise(op) && i < op->input_count; i++)
    given[i] = call->arguments[i].single.tensor;
  for (int i = op->arg_count; i < op->param_count; i++) {
    EXT_TRY(make_entries(call, i));
    if (op->params[i].gradient_of != NONE) EXT_TRY(shape_gradient(call, &op->params[i], given));
  }
  if (op->def.shape) EXT_TRY(call_enter_op(call, op->def.shape));
  call->shaped = true;
  if (op_is_pointwise(op)) return call_shape_pointwise(call, given);
  for (int i = op->arg_count; i < op->param_count; i++) {
    for (int64_t k = 0; op->params[i].gradient_of == NONE && k < call->arguments[i].count; k++) {
      if (!call->arguments[i].values[k].tensor) EXT_TRY(shape_as_declared(call, i, k));
    }
  }
  return EXT_OK;
}
