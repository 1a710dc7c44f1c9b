/* Chooses the order in which one pass of a gradient adds up its terms. ext_loop_cut, in
 * ext_tensor/pointwise_loop.h, describes that order and draws it. */
#pragma once

#include "loop/plan.h"

/* The gradient is operand 0, and is summed along its broadcast dims. */
static inline bool dim_is_summed(const loop_plan *plan, int dim) {
  return plan->operands[0].strides[dim] == 0;
}

/* A pass sums the dims [first, end). It shrinks them to `parts` partial sums for each index of the
 * other dims. */
typedef struct summed_dims {
  int first, end;
  int64_t parts;
} summed_dims;

/* The plan's dims must be sorted by an input's strides, and this may reorder them. `dtype` is that
 * of the terms. The place changes only how tiny sums are arranged, and not their result. */
ext_loop_cut choose_sum_order(loop_plan *plan, ext_dtype dtype, ext_place place, summed_dims *dims);
