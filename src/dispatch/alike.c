/* A fast path for the commonest small call: a pointwise op whose inputs are all *alike*, that is,
 * contiguous arrays of one place, dtype and shape. No check can fail on those, and the output is
 * like them too, so most steps of a call are skipped. Nothing is refused here: any other call takes
 * the general path, which words the errors. */
#include "dispatch/call.h"

static inline bool is_array(const ext_tensor *tensor) {
  return tensor->data && tensor->contiguous && tensor_is_aligned(tensor);
}

static inline bool is_alike(const ext_tensor *tensor, const ext_tensor *first) {
  return tensor->dtype == first->dtype && place_same(tensor->place, first->place) &&
         layout_identical_shape(tensor, first) && is_array(tensor);
}

static inline const ext_tensor *positional_tensor(const ext_arg *arg) {
  return !arg->name && arg->kind == EXT_ARG_TENSOR && !arg->is_list ? arg->as.tensor : NULL;
}

bool call_bind_alike(ext_call *call, int arg_count, const ext_arg *args) {
  const ext_op *op = call->op;
  int count = op->input_count;
  if (!op->alike_dtypes || arg_count < count || !args) return false;
  const ext_tensor *first = positional_tensor(args);
  if (!first || first->ndim == 0 || !(op->alike_dtypes & dtype_bit(first->dtype))) return false;
  if (!is_array(first)) return false;

  bool any_storage = false;
  for (int i = 0; i < count; i++) {
    const ext_tensor *input = positional_tensor(&args[i]);
    if (input != first && !(input && is_alike(input, first))) return false;
    any_storage |= input->storage != NULL;
    call->arguments[i] = (argument){1, &call->arguments[i].single, {input}};
  }
  call->place = first->place;
  call->types[0].from = (origin){op->params, 0};
  call->types[0].dtype = first->dtype;
  call->survey.elements = (uint64_t)count * (uint64_t)first->size;
  call->survey.any_storage = any_storage;
  return true;
}

/* Whether `out` is alike too, and either is exactly an input or overlaps none. */
static bool can_take_result(const ext_call *call, const ext_tensor *out) {
  if (!out || out == EXT_UNWANTED || out->read_only) return false;
  if (!is_alike(out, call->arguments[0].single.tensor)) return false;
  uintptr_t bytes = tensor_bytes(out);
  for (int i = 0; i < call->op->input_count; i++) {
    uintptr_t gap = (uintptr_t)out->data - (uintptr_t)call->arguments[i].single.tensor->data;
    if (gap != 0 && (gap < bytes || -gap < bytes)) return false;
  }
  return true;
}

ext_status call_settle_alike_output(ext_call *call) {
  const ext_op *op = call->op;
  argument *output = &call->arguments[op->arg_count];
  *output = (argument){.count = 1, .values = &output->single};
  if (op->def.shape) EXT_TRY(call_enter_op(call, op->def.shape));
  call->shaped = true;

  ext_tensor **destination = call->host->destinations(call->host, 0, 1);
  if (!destination) return ext_last_status();
  if (!call->alike || !can_take_result(call, *destination)) {
    EXT_TRY(call_shape_pointwise(call, NULL));
    EXT_TRY(call_find_memory(call, (origin){&op->params[op->arg_count], 0}, &output->single,
                             destination));
    return *destination ? call_check_overlaps(call) : EXT_OK;
  }
  ext_tensor *own = call_allocate(call, sizeof *own);
  if (!own) return EXT_OUT_OF_MEMORY;
  tensor_assign(own, *destination);
  own->borrowed = true;
  call->broadcast = output->single.tensor = own;
  call->survey.elements += (uint64_t)own->size;
  call->survey.any_storage |= own->storage != NULL;
  return EXT_OK;
}
