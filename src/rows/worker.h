/* The state of one CPU thread as it goes through its items (see schedule.h). worker_cpu.c steps
 * through the rows and their stages, and pass_cpu.c runs one pass. */
#pragma once

#include <ext_tensor/detail/convert.h>

#include "rows/schedule.h"

#define row_choose_use EXT_ISA_NAME(row_choose_use)
#define row_preload EXT_ISA_NAME(row_preload)
#define row_run_pass EXT_ISA_NAME(row_run_pass)

/* Where a thread is in one value's tensor, and the memory that it keeps for that value. */
typedef struct cursor {
  const ext_row_value *value;
  const ext_row_operand *operand;
  ext_dtype stage_dtype;    /* in which stages see it */
  int64_t stage_size, size; /* of an element of that dtype, and of the tensor */
  int64_t offset;           /* of the tile's first row in the tensor */
  bool can_be_in_place;     /* whether a stage can work on the tensor's own memory */
  bool is_preloaded;        /* whether it is a weight that `buffer` holds whole */
  ext_row_use use;          /* how a stage would treat the tensor's own memory */
  char *buffer;             /* room for a tile, in stage_dtype */
  int64_t held_offset;      /* where `buffer` was filled from, for a later pass to reuse */
  int held_count;           /* 0 if it holds nothing */
  row_partial *results;     /* for a reduction: one for each of the tile's rows */
  char *sums;               /* for a summed output: the item's partial sums */
} cursor;

typedef struct worker {
  ext_row_tile tile; /* first, so that its callbacks can find the rest */
  const row_schedule *schedule;
  int value_count;
  bool has_whole_rows;    /* whether a row is always one tile */
  int64_t elements_after; /* in the segment's rows that follow the tile */
  int pitch;              /* of the buffers: the tile's columns, with their padding */
  ext_row_arrays *arrays; /* one for each value, as is the next */
  cursor *cursors;
  ext_status status;
} worker;

/* An element of the tensor, in row `row` of the tile. */
static inline char *address_of(const cursor *c, int64_t row, int64_t column) {
  const ext_row_operand *operand = c->operand;
  if (!operand->data) return (char *)&operand->bits;
  return (char *)operand->data +
         (c->offset + row * operand->strides[0] + column * operand->step) * c->size;
}

static inline uint64_t seed_of(const ext_row_operand *operand) {
  return (uint64_t)ext_load_integer_(operand->dtype,
                                     operand->data ? operand->data : &operand->bits);
}

/* The tile's rows in the tensor, from `column` on. */
static inline row_matrix tensor_of(const cursor *c, int64_t column) {
  return (row_matrix){address_of(c, 0, column), c->operand->dtype, c->operand->strides[0], false};
}

/* The width of the next tile. A pass takes ROW_LANES columns in each step, and a tile that ends
 * within a step needs buffers. So the few columns past the last whole step get a tile of their own,
 * except in a narrow row, where that would cost more than it saves. */
static inline int tile_columns(const row_schedule *schedule, int64_t columns_left) {
  enum { NARROW_ROW = 96 };
  const int columns = (int)ext_min(columns_left, schedule->tile_width);
  return columns < NARROW_ROW ? columns : columns & -ROW_LANES;
}

/* ---- pass_cpu.c ---- */

/* Sets a new cursor's `use` and `can_be_in_place`. */
void row_choose_use(cursor *c);

/* Converts a weight into its buffer once and for all, if it fits and that saves work. */
void row_preload(const worker *w, cursor *c);

/* Runs a pass on columns `begin` to `end` of the current rows, tile by tile. */
void row_run_pass(worker *w, int pass, int64_t begin, int64_t end);
