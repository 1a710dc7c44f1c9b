/* The library's side of ext_tensor/rows.h: it lays a call out as rows, for either device. */
#pragma once

#include <ext_tensor/rows.h>

#include "loop/loop.h"

static inline bool role_is_reduction(ext_row_role role) {
  return role >= EXT_ROW_SUM && role <= EXT_ROW_LOGSUMEXP;
}

static inline bool role_is_per_element(ext_row_role role) { return role >= EXT_ELEMENT_INPUT; }

static inline bool role_is_input(ext_row_role role) {
  return role == EXT_ROW_INPUT || role == EXT_ELEMENT_INPUT || role == EXT_COLUMN_INPUT;
}

static inline bool role_is_output(ext_row_role role) {
  return role == EXT_ROW_OUTPUT || role >= EXT_ELEMENT_OUTPUT;
}

/* A value's tensor, with its strides along the loop's dims. */
typedef struct row_tensor {
  loop_operand given; /* with no data if there is none. A uniform has the strides of its index */

  /* For an output that kernels do not write directly: the dense array that they write instead. It
   * has `columns`, then `chunks`, and then the loop's dims from `first_dim` on. */
  char *stand_in;
  ext_dtype stand_in_dtype;
  int64_t columns, chunks;
  int first_dim;
} row_tensor;

/* Dim 0 runs along a row. The others follow, innermost first. */
typedef struct row_loop {
  ext_row_plan plan; /* first, so that its callback can find the rest */
  ext_row_program program;
  ext_place place;
  ext_dtype computing;
  int ndim;
  int64_t shape[LOOP_MAX_NDIM];
  bool is_dense;       /* it has too many dims for a kernel, so every tensor gets a dense copy */
  row_tensor *tensors; /* one for each value */
  ext_row_operand *operands;
} row_loop;

/* The dtype in which stages see a value. */
static inline ext_dtype row_carrier(const row_loop *loop, int value) {
  if (loop->program.values[value].is_integer) return EXT_INT64;
  return loop->computing;
}

/* ---- layout.c ---- */

/* Finds each value's tensor, and orders and merges the dims. */
ext_status row_lay_out(row_loop *loop);

/* Whether an output is smaller than the loop, and so takes sums. */
bool row_output_is_summed(const row_loop *loop, int value);

/* ---- operands.c ---- */

/* Fills in the plan, with a copy of each tensor that a kernel can't take as it is. `dtypes` has
 * those that a GPU's kernel was compiled for, or is NULL. */
ext_status row_open_operands(row_loop *loop, const ext_dtype *dtypes);

/* Brings what the kernels left in stand-ins to the outputs. */
ext_status row_close_operands(const row_loop *loop);

/* ---- run_cpu.c ---- */

typedef ext_status row_runner(const row_loop *loop, ext_row_stage *const *const *stages);

/* ---- call.c ---- */

/* Its values are the index's name, the index and the width. */
ext_fault_describer row_describe_bad_index;

/* ---- gather.c ---- */

ext_fault_describer row_describe_bad_id;
