/* Rearranging and inspecting a plan, for the files of this folder. */
#pragma once

#include "loop/loop.h"

void loop_swap_dims(loop_plan *plan, int a, int b);

/* Sorts the dims by the size of one operand's strides, so that the loop follows its memory. Its
 * broadcast dims go last. */
void loop_sort_dims(loop_plan *plan, int operand);

/* Drops the dims of size 1, and merges two neighbouring dims wherever, in every operand, the outer
 * one carries on from where the inner one ends. */
void loop_merge_dims(loop_plan *plan);

/* Sorts the dims by the output's strides, and merges them. */
void loop_simplify(loop_plan *plan);

/* How many elements an operand has: the loop's size, with its broadcast dims left out. */
int64_t loop_distinct_elements(const loop_plan *plan, int operand);

/* One operand by itself, with its dims merged as far as its own strides allow. Flat indices mean
 * the same as in the plan, but there may be fewer dims: a contiguous operand always has one. */
typedef struct loop_view {
  char *data;
  ext_dtype dtype;
  int ndim;                                                     /* at least 1 */
  int64_t shape[LOOP_MAX_NDIM + 1], strides[LOOP_MAX_NDIM + 1]; /* cursor_open may add a dim */
} loop_view;

void loop_view_of(const loop_plan *plan, int operand, loop_view *view);
