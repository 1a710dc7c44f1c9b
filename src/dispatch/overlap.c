/* Refuses a call in which a tensor that is written shares memory with another of its tensors. The
 * one exception is a pointwise op whose `out` is exactly one of its inputs. */
#include <stdlib.h>

#include "dispatch/call.h"

/* With more written tensors than this, as an optimizer has, sorting beats trying each pair. */
enum { FEW_WRITTEN = 8 };

typedef struct use {
  const ext_tensor *tensor;
  origin from;
  const char *start, *end;
} use;

static ext_status check_pair(const ext_call *call, const use *a, const use *b) {
  if (!param_is_written(a->from.param) && !param_is_written(b->from.param)) return EXT_OK;
  if (!layout_overlaps(a->tensor, b->tensor)) return EXT_OK;
  bool b_leads = param_is_written(b->from.param) &&
                 (!param_is_written(a->from.param) || b->from.param > a->from.param);
  origin written = (b_leads ? b : a)->from, other = (b_leads ? a : b)->from;
  bool in_place = op_is_pointwise(call->op) && !call->op->gives_gradients &&
                  !written.param->mutated && !param_is_written(other.param);
  if (in_place && layout_coincides(a->tensor, b->tensor)) return EXT_OK;
  if (written.param->mutated) {
    return ext_fail(EXT_INVALID_ARGUMENT, "%s is written in place, but overlaps %s",
                    label_of(written.param, written.index).chars,
                    label_of(other.param, other.index).chars);
  }
  return ext_fail(EXT_INVALID_ARGUMENT, "%s overlaps %s%s", call_out_label(call, written).chars,
                  label_of(other.param, other.index).chars,
                  in_place ? " without being exactly it" : "");
}

static int by_start(const void *a, const void *b) {
  uintptr_t first = (uintptr_t)((const use *)a)->start, second = (uintptr_t)((const use *)b)->start;
  return (first > second) - (first < second);
}

static bool has_memory(const ext_tensor *tensor) {
  return tensor && tensor->data && tensor->size > 0;
}

static use use_of(const ext_tensor *tensor, origin from) {
  int64_t low, high, size = dtype_table[tensor->dtype].size;
  layout_offset_range(tensor, &low, &high);
  return (use){tensor, from, tensor->data + low * size, tensor->data + (high + 1) * size};
}

/* Sorts the tensors by their first address, and checks only pairs whose ranges intersect. */
OUT_OF_LINE static ext_status check_neighbours(ext_call *call) {
  const ext_op *op = call->op;
  int64_t room = 0, count = 0;
  for (int i = 0; i < op->param_count; i++) room += call->arguments[i].count;
  use *uses = call_allocate(call, (size_t)room * sizeof *uses);
  if (!uses) return EXT_OUT_OF_MEMORY;
  for (param_set left = op->tensors; left;) {
    int i = param_set_take(&left);
    for (int64_t k = 0; k < call->arguments[i].count; k++) {
      const ext_tensor *tensor = call->arguments[i].values[k].tensor;
      if (has_memory(tensor)) uses[count++] = use_of(tensor, (origin){&op->params[i], k});
    }
  }
  qsort(uses, (size_t)count, sizeof *uses, by_start);
  for (const use *a = uses; a < uses + count; a++) {
    for (const use *b = a + 1; b < uses + count && (uintptr_t)b->start < (uintptr_t)a->end; b++)
      EXT_TRY(check_pair(call, a, b));
  }
  return EXT_OK;
}

/* `other == written` is true only of the tensor itself, even if the caller passed one handle twice,
 * since the call has its own copy of each written handle. */
static ext_status check_against_others(const ext_call *call, const ext_tensor *written, origin is) {
  for (param_set left = call->op->tensors; left;) {
    int i = param_set_take(&left);
    for (int64_t k = 0; k < call->arguments[i].count; k++) {
      const ext_tensor *other = call->arguments[i].values[k].tensor;
      if (other == written || !other || !layout_may_overlap(written, other) || !other->data)
        continue;
      EXT_TRY(check_pair(call, &(use){.tensor = written, .from = is},
                         &(use){.tensor = other, .from = {&call->op->params[i], k}}));
    }
  }
  return EXT_OK;
}

ext_status call_check_overlaps(ext_call *call) {
  int checked = 0;
  for (param_set left = call->op->written; left;) {
    int i = param_set_take(&left);
    for (int64_t k = 0; k < call->arguments[i].count; k++) {
      const ext_tensor *tensor = call->arguments[i].values[k].tensor;
      if (!has_memory(tensor)) continue;
      if (call->arguments[i].count > FEW_WRITTEN || ++checked > FEW_WRITTEN)
        return check_neighbours(call);
      EXT_TRY(check_against_others(call, tensor, (origin){&call->op->params[i], k}));
    }
  }
  return EXT_OK;
}
