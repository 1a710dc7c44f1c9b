/* The library's side of the row layer (ext_tensor/rows.h). A call goes through these files:
 *
 *   call.c            checks the program, sets its constants, and drives the rest
 *   layout.c          finds each value's tensor, and turns their dims into rows
 *   operands.c        copies what a kernel can't take as it is
 *     on the CPU      schedule_cpu.c, and from there worker_cpu.c and pass_cpu.c
 *     on a GPU        the kernel that the op compiled from ext_tensor/detail/rows_*.cuh
 *   operands.c        copies outputs back, and adds up partial sums */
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
  loop_operand given; /* its data is NULL if it is absent. A uniform has its index's strides */

  /* For an output that kernels do not write directly: the dense array in scratch that they write
   * instead. Its dims, innermost first, are `columns`, `chunks`, and the loop's from `first_dim`
   * on. */
  char *temporary;
  ext_dtype temporary_dtype;
  int64_t columns, chunks;
  int first_dim;
} row_tensor;

/* One call of a row program. Dim 0 runs along a row, and dim 1 through a segment (see
 * ext_row_plan). The others follow, innermost first. */
typedef struct row_loop {
  ext_row_plan plan; /* first, so that its callback can find the rest */
  ext_row_program program;
  ext_place place;
  ext_dtype computing;
  int ndim;
  int64_t shape[LOOP_MAX_NDIM];
  bool copies_all;           /* it has over EXT_ROW_DIMS dims of rows, which copies make into one */
  row_tensor *tensors;       /* one for each value */
  ext_row_operand *operands; /* the same, as kernels see them */
} row_loop;

/* The dtype in which stages see a value. */
static inline ext_dtype row_stage_dtype(const row_loop *loop, int value) {
  if (loop->program.values[value].is_integer) return EXT_INT64;
  return loop->computing;
}

/* ---- layout.c ---- */

/* Finds each value's tensor, and orders and merges the dims. */
ext_status row_lay_out(row_loop *loop);

/* Whether an output is broadcast along some dim of the loop, and so gets sums. */
bool row_output_is_summed(const row_loop *loop, int value);

/* ---- operands.c ---- */

/* Fills in the plan, with a copy of each tensor that a kernel can't take as it is. `dtypes` has
 * those that a GPU's kernel was compiled for, or is NULL. */
ext_status row_open_operands(row_loop *loop, const ext_dtype *dtypes);

/* Copies or sums what the kernels left in temporaries into the outputs. */
ext_status row_close_operands(const row_loop *loop);

/* ---- schedule_cpu.c ---- */

/* The type of row_run_on_cpu, which exists once for each instruction set. */
typedef ext_status row_runner(const row_loop *loop, ext_row_stage *const *const *stages);

/* ---- call.c ---- */

/* The error of EXT_CHECK_INDEX. The fault holds the index's name, the index and the width. */
ext_fault_describer row_describe_bad_index;

/* ---- gather.c ---- */

/* The error for a fault that ext_gather_bad_id_ made. */
ext_fault_describer row_describe_bad_id;
