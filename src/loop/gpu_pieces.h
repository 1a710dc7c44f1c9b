/* Running a plan on the GPU, for the files of this folder.
 *
 * The kernels index in 32 bits, which a GPU does much faster than 64, and take up to EXT_LOOP_DIMS
 * dims. A plan that does not fit is split in two, again and again, and each "piece" gets a
 * launch. */
#pragma once

#include "loop/plan.h"

/* The dim to split so that the plan comes closer to fitting one launch, or -1 if it fits. That is
 * `preferred` if there are too many elements or dims. If an operand's offsets are too large, it is
 * the dim that adds most to them. */
int loop_dim_to_split(const loop_plan *plan, int preferred);

/* Splits a dim near its middle. `head` gets the first part, and `plan` keeps the second. */
void loop_split_in_two(loop_plan *plan, int dim, loop_plan *head);

/* An operand of a plan that fits, in the form that the kernels take. */
ext_loop_view loop_gpu_view(const loop_plan *plan, int operand);

/* The sizes of a plan that fits. If `may_tile`, it also decides whether the kernel goes in tiles,
 * for the largest input that would gain by them. */
ext_loop_extent loop_gpu_extent(const loop_plan *plan, bool may_tile);
