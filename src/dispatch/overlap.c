/* Refuses a call in which a tensor that is written shares memory with another. */
#include <stdlib.h>

#include "dispatch/call.h"

/* With more written tensors than this, as an optimizer has, sorting beats trying each pair. */
enum { FEW_WRITTEN = 8 };

typedef struct use {
  const ext_tensor *tensor;
  origin from;
  const char *start, *end;
} use;

static bool is_written(const param *p) { return p->mutated || p->kind == PARAM_OUTPUT; }

static ext_status check_pair(const ext_call *call, const use *a, const use *b) {
  if (!is_written(a->from.param) && !is_written(b->from.param)) return EXT_OK;
  if (!layout_overlaps(a->tensor, b->tensor)) return EXT_OK;
  bool in_place =
      op_is_pointwise(call->op) && call->op->params[call->op->arg_count].gradient_of == NONE;
  if (in_place && layout_coincides(a->tensor, b->tensor)) return EXT_OK;

  bool b_leads =
      is_written(b->from.param) && (!is_written(a->from.param) || b->from.param > a->from.param);
  origin written = (b_leads ? b : a)->from, other = (b_leads ? a : b)->from;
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

static ext_status check_neighbours(const ext_call *call, use *uses, int64_t count) {
  for (use *u = uses; u < uses + count; u++) {
    int64_t low, high, size = dtype_table[u->tensor->dtype].size;
    layout_span(u->tensor, &low, &high);
    u->start = u->tensor->data + low * size;
    u->end = u->tensor->data + (high + 1) * size;
  }
  qsort(uses, (size_t)count, sizeof *uses, by_start);
  for (const use *a = uses; a < uses + count; a++) {
    for (const use *b = a + 1; b < uses + count && (uintptr_t)b->start < (uintptr_t)a->end; b++)
      EXT_TRY(check_pair(call, a, b));
  }
  return EXT_OK;
}

ext_status call_check_overlaps(ext_call *call) {
  const ext_op *op = call->op;
  int64_t room = 0, count = 0, written = 0;
  for (int i = 0; i < op->param_count; i++) room += call->arguments[i].count;
  use *uses = call_allocate(call, (size_t)room * sizeof *uses);
  if (!uses) return EXT_OUT_OF_MEMORY;
  for (int i = 0; i < op->param_count; i++) {
    const param *p = &op->params[i];
    for (int64_t k = 0; param_is_tensor(p) && k < call->arguments[i].count; k++) {
      const ext_tensor *tensor = call->arguments[i].values[k].tensor;
      if (!tensor || !tensor->data || tensor->size == 0) continue;
      uses[count++] = (use){.tensor = tensor, .from = {p, k}};
      written += is_written(p);
    }
  }
  if (written > FEW_WRITTEN) return check_neighbours(call, uses, count);

  for (const use *a = uses; a < uses + count; a++) {
    for (const use *b = uses; is_written(a->from.param) && b < uses + count; b++) {
      if (a != b) EXT_TRY(check_pair(call, a, b));
    }
  }
  return EXT_OK;
}
