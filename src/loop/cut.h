/* Chooses how the loop of a gradient is cut up, which may reorder the plan's dims. */
#pragma once

#include "loop/loop.h"

static inline bool dim_is_summed(const loop_plan *plan, int dim) {
  return plan->operands[0].strides[dim] == 0;
}

/* The pass sums the dims from `first` to before `end`, and leaves `parts` sums in their place. */
typedef struct summed_dims {
  int first, end;
  int64_t parts;
} summed_dims;

/* For a plan whose dims are in the order of its inputs' memory. */
ext_loop_cut cut_for_summing(loop_plan *plan, ext_dtype dtype, ext_place place, summed_dims *dims);
