/* Step 5 of a call: finds memory for each output. It is the caller's `out` if one was given, or
 * else from the host's allocator if there is one, or else new storage of ours. */
#include "base/cpu.h"
#include "dispatch/call.h"

/* An output as the caller will have it, while the kernel may be writing a temporary. */
struct call_result {
  tensor_lender lender; /* first, so that its callback can find the rest */
  ext_call *call;
  origin is;
  ext_tensor *tensor;
  ext_tensor **destination; /* NULL if the caller does not get it */
  ext_tensor *made;         /* a new handle, if the caller gave none and no host allocates */
  call_result *next;
};

ext_text call_out_label(const ext_call *call, origin output) {
  ext_text label = {"out"};
  if (op_output_count(call->op) > 1 || output.param->is_list)
    text_append(&label, " for %s", label_of(output.param, output.index).chars);
  return label;
}

/* Fails unless `out` can take the result. It is called only in doubt, since merely formatting the
 * label takes longer than a small op. */
COLD static ext_status check_given(const call_result *r, const ext_tensor *out) {
  const ext_tensor *wanted = r->tensor;
  ext_text label = call_out_label(r->call, r->is);
  if (r->is.param->is_open) {
    return ext_fail(EXT_INVALID_ARGUMENT, "%s can't be given, as only the kernel knows its size",
                    label.chars);
  }
  if (out->dtype != wanted->dtype) {
    return ext_fail(EXT_WRONG_TYPE, "%s is %s, but the result is %s", label.chars,
                    ext_dtype_name(out->dtype), ext_dtype_name(wanted->dtype));
  }
  if (!layout_same_shape(out, wanted)) {
    return ext_fail(EXT_INVALID_ARGUMENT, "%s has shape %s, but the result has %s", label.chars,
                    ext_shape_text(out).chars, ext_shape_text(wanted).chars);
  }
  if (!ext_place_equal(out->place, wanted->place)) {
    return ext_fail(EXT_INVALID_ARGUMENT, "%s is on %s, but the inputs are on %s", label.chars,
                    text_of_place(out->place).chars, text_of_place(wanted->place).chars);
  }
  return tensor_check_writable(out, label.chars);
}

static ext_status adopt_given(call_result *r, ext_tensor *out) {
  const ext_tensor *wanted = r->tensor;
  bool plainly_fits = !r->is.param->is_open && out->dtype == wanted->dtype &&
                      layout_identical_shape(out, wanted) &&
                      place_same(out->place, wanted->place) && out->contiguous && !out->read_only;
  if (!plainly_fits) EXT_TRY(check_given(r, out));
  if (!out->data) EXT_TRY(tensor_allocate(out));
  tensor_assign(r->tensor, out);
  r->tensor->borrowed = true;
  return EXT_OK;
}

static ext_status allocate(call_result *r) {
  ext_call *call = r->call;
  if (!r->destination) {
    void *scratch = ext_scratch(call, tensor_bytes(r->tensor));
    return scratch ? tensor_point_at(r->tensor, scratch, NULL) : ext_last_status();
  }
  if (call->host->allocate) {
    void *data = NULL;
    int output = (int)(r->is.param - call->op->params) - call->op->arg_count;
    EXT_TRY(call_ask_host(call, r->tensor, output, r->is.index, &data));
    if (!place_is_gpu(call->place)) cpu_ask_huge_pages(data, tensor_bytes(r->tensor));
    return tensor_point_at(r->tensor, data, NULL);
  }
  r->made = tensor_new_handle(r->tensor);
  if (!r->made) return EXT_OUT_OF_MEMORY;
  EXT_TRY(tensor_allocate(r->made));
  r->tensor->data = r->made->data;
  r->tensor->storage = r->made->storage;
  r->tensor->borrowed = true; /* so that a kernel can't swap it for memory that nobody will see */
  return EXT_OK;
}

static ext_status check_open_shape(const call_result *r) {
  if (call_check_shape(r->call, r->is, r->tensor) == EXT_OK) return EXT_OK;
  return ext_fail(EXT_RUNTIME_ERROR, "as its kernel left it, %s", ext_last_error());
}

static ext_status lend(tensor_lender *lender) {
  call_result *r = (call_result *)lender;
  if (call_check_thread(r->call) != EXT_OK || check_open_shape(r) != EXT_OK)
    return call_abandon(r->call);
  if (allocate(r) == EXT_OK) return EXT_OK;
  call_note_failure(r->call);
  return ext_last_status();
}

static ext_status leave_open(call_result *r) {
  if (gpu_is_capturing(r->call->place)) {
    return ext_fail(EXT_RUNTIME_ERROR,
                    "the size of %s depends on the data, so a CUDA graph can't capture it",
                    r->is.param->name);
  }
  r->lender.lend = lend;
  r->tensor->lender = &r->lender;
  return EXT_OK;
}

static ext_status add_result(ext_call *call, origin is, const param_value *value,
                             ext_tensor **destination) {
  call_result *r = call_allocate(call, sizeof *r);
  if (!r) return EXT_OUT_OF_MEMORY;
  *r = (call_result){.call = call,
                     .is = is,
                     .tensor = (ext_tensor *)value->tensor,
                     .destination = destination,
                     .next = call->results};
  call->results = r;
  EXT_TRY(destination && *destination ? adopt_given(r, *destination)
          : is.param->is_open         ? leave_open(r)
                                      : allocate(r));
  call_note_tensor(call, is.param, r->tensor);
  return EXT_OK;
}

ext_status call_find_memory(ext_call *call, origin is, param_value *value,
                            ext_tensor **destination) {
  if (*destination == EXT_UNWANTED) {
    value->tensor = NULL;
    return is.param->optional
               ? EXT_OK
               : ext_fail(EXT_INVALID_ARGUMENT, "%s is not optional, so it can't be skipped",
                          label_of(is.param, is.index).chars);
  }
  if (!value->tensor) {
    return *destination ? ext_fail(EXT_INVALID_ARGUMENT, "%s is given, but its input is not",
                                   call_out_label(call, is).chars)
                        : EXT_OK;
  }
  return add_result(call, is, value, destination);
}

/* Asks the host where each output goes. That stays NULL for a `saved` one that it leaves out. */
static ext_status ask_for_destinations(ext_call *call, ext_tensor **destinations[MAX_PARAMS]) {
  const ext_op *op = call->op;
  for (int i = op->arg_count; i < op->param_count; i++) {
    destinations[i] = NULL;
    if (op->params[i].saved && !call->host->takes_saved) continue;
    destinations[i] =
        call->host->destinations(call->host, i - op->arg_count, call->arguments[i].count);
    if (!destinations[i]) return ext_last_status();
  }
  return EXT_OK;
}

/* With `b_grad: ... = a_grad`, a caller who wants b_grad needs a_grad computed, wanted or not. */
static param_set sources_of_copies(const ext_call *call,
                                   ext_tensor **const destinations[MAX_PARAMS]) {
  param_set sources = 0;
  for (param_set left = call->op->copies; left;) {
    int i = param_set_take(&left);
    if (destinations[i] && *destinations[i] != EXT_UNWANTED && call->arguments[i].single.tensor)
      sources |= 1U << call->op->params[i].same_as;
  }
  return sources;
}

ext_status call_find_outputs(ext_call *call) {
  const ext_op *op = call->op;
  ext_tensor **destinations[MAX_PARAMS];
  EXT_TRY(ask_for_destinations(call, destinations));
  param_set sources = sources_of_copies(call, destinations);
  bool may_overlap = op->mutates;
  for (int i = op->arg_count; i < op->param_count; i++) {
    const param *p = &op->params[i];
    for (int64_t k = 0; k < call->arguments[i].count; k++) {
      param_value *value = &call->arguments[i].values[k];
      ext_tensor *unwanted = EXT_UNWANTED,
                 **destination = destinations[i] ? &destinations[i][k] : &unwanted;
      bool kernel_needs_it = (p->saved && !p->optional) || (sources >> i & 1 && p->optional);
      may_overlap |= *destination && *destination != EXT_UNWANTED;
      EXT_TRY(*destination == EXT_UNWANTED && kernel_needs_it
                  ? add_result(call, (origin){p, k}, value, NULL)
                  : call_find_memory(call, (origin){p, k}, value, destination));
    }
  }
  if (op->reads_at_times) EXT_TRY(call_drop_unread(call));
  return may_overlap ? call_check_overlaps(call) : EXT_OK;
}

static ext_status fill_in_copies(const ext_call *call) {
  for (param_set left = call->op->copies; left;) {
    int i = param_set_take(&left), source = call->op->params[i].same_as;
    ext_tensor *copy = (ext_tensor *)call->arguments[i].single.tensor;
    if (copy && ext_tensor_copy_from(copy, call->arguments[source].single.tensor) != EXT_OK)
      return error_prefix(call->op->params[i].name);
  }
  return EXT_OK;
}

ext_status call_finish_outputs(ext_call *call) {
  EXT_TRY(fill_in_copies(call));
  for (call_result *r = call->results; r; r = r->next) {
    argument *a = &call->arguments[r->is.param - call->op->params];
    ext_tensor *written = (ext_tensor *)a->values[r->is.index].tensor;
    if (written != r->tensor) {
      /* The kernel may have seen it in another shape. */
      EXT_TRY(layout_set_shape(written, r->tensor->ndim, r->tensor->shape));
      EXT_TRY(tensor_copy(r->tensor, written));
    } else if (!written->data && written->size > 0) {
      return ext_fail(
          EXT_RUNTIME_ERROR,
          "its kernel gave %s the shape %s, but never called ext_tensor_mutable_data on it",
          label_of(r->is.param, r->is.index).chars, ext_shape_text(written).chars);
    } else if (!written->data) {
      EXT_TRY(check_open_shape(r));
      EXT_TRY(allocate(r));
    }
  }
  return EXT_OK;
}

void call_hand_over_outputs(ext_call *call, bool succeeded) {
  for (call_result *r = call->results; r; r = r->next) {
    if (!succeeded) ext_tensor_release(r->made);
    if (succeeded && r->made) *r->destination = r->made;
  }
}
