/* Builds a plan, and sorts and merges its dims. loop.h shows an example. */
#include "loop/plan.h"

#include <stdlib.h>

void loop_start(loop_plan *plan, int ndim, const int64_t *shape) {
  plan->ndim = ndim;
  plan->operand_count = 0;
  plan->size = 1;
  for (int d = 0; d < ndim; d++) {
    plan->shape[d] = shape[ndim - 1 - d];
    plan->size *= plan->shape[d];
  }
}

loop_operand *loop_add(loop_plan *plan, const void *data, ext_dtype dtype, int ndim,
                       const int64_t *shape, const int64_t *strides) {
  loop_operand *operand = &plan->operands[plan->operand_count++];
  operand->data = (char *)data;
  operand->dtype = dtype;
  operand->by_value = false;
  /* Broadcasting lines shapes up at their innermost dims. `own` is the operand's number for dim
   * d. */
  for (int d = 0, own = ndim - 1; d < plan->ndim; d++, own--) {
    operand->strides[d] = own >= 0 && shape[own] != 1 ? strides[own] : 0;
  }
  return operand;
}

static void swap(int64_t *values, int a, int b) {
  int64_t held = values[a];
  values[a] = values[b];
  values[b] = held;
}

void loop_swap_dims(loop_plan *plan, int a, int b) {
  swap(plan->shape, a, b);
  for (int i = 0; i < plan->operand_count; i++) swap(plan->operands[i].strides, a, b);
}

static bool can_merge(const loop_plan *plan, int inner, int outer) {
  for (int i = 0; i < plan->operand_count; i++) {
    const int64_t *strides = plan->operands[i].strides;
    if (strides[outer] != strides[inner] * plan->shape[inner]) return false;
  }
  return true;
}

/* A stride of 0 wraps round to the largest key, which puts broadcast dims last. */
static uint64_t sort_key(int64_t stride) { return (uint64_t)llabs(stride) - 1; }

void loop_sort_dims(loop_plan *plan, int operand) {
  const int64_t *strides = plan->operands[operand].strides;
  /* An insertion sort, so that dims with equal strides keep their order. */
  for (int d = 1; d < plan->ndim; d++) {
    for (int at = d; at > 0 && sort_key(strides[at]) < sort_key(strides[at - 1]); at--)
      loop_swap_dims(plan, at, at - 1);
  }
}

void loop_merge_dims(loop_plan *plan) {
  int kept = 0;
  for (int d = 0; d < plan->ndim; d++) {
    if (plan->shape[d] == 1) continue;
    if (kept > 0 && can_merge(plan, kept - 1, d)) {
      plan->shape[kept - 1] *= plan->shape[d];
    } else {
      loop_swap_dims(plan, kept++, d);
    }
  }
  plan->ndim = kept;
}

void loop_simplify(loop_plan *plan) {
  loop_sort_dims(plan, 0);
  loop_merge_dims(plan);
}

int64_t loop_distinct_elements(const loop_plan *plan, int operand) {
  int64_t count = 1;
  for (int d = 0; d < plan->ndim; d++)
    count *= plan->operands[operand].strides[d] ? plan->shape[d] : 1;
  return count;
}

void loop_view_of(const loop_plan *plan, int operand, loop_view *view) {
  const loop_operand *from = &plan->operands[operand];
  view->data = from->data;
  view->dtype = from->dtype;
  view->shape[0] = plan->ndim ? plan->shape[0] : 1;
  view->strides[0] = plan->ndim ? from->strides[0] : 1;
  int last = 0;
  for (int d = 1; d < plan->ndim; d++) {
    if (from->strides[d] == view->strides[last] * view->shape[last]) {
      view->shape[last] *= plan->shape[d];
    } else {
      last++;
      view->shape[last] = plan->shape[d];
      view->strides[last] = from->strides[d];
    }
  }
  view->ndim = last + 1;
}
