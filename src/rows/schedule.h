/* How the CPU divides a call among threads.
 *
 * A call is cut into *items*, by its shape alone, so that sums come out the same on any number of
 * threads. An item is one *chunk* of a segment's rows, and one *part* of their columns:
 *
 *                part 0     part 1
 *              +----------+----------+
 *   chunk 0    |  item 0  |  item 1  |      Rows that have reductions are one part, unless
 *              +----------+----------+      they are few and very wide.
 *   chunk 1    |  item 2  |  item 3  |
 *              +----------+----------+
 *
 * A thread goes through an item in tiles, each a few narrow rows or some columns of a wide one,
 * that are small enough to stay in its caches. */
#pragma once

#include "rows/arrays.h"

#define row_run_items EXT_ISA_NAME(row_run_items)

/* Arrays with an entry for each of a tile's rows are on the stack, with this size. */
enum { MAX_TILE_ROWS = 64 };

/* What all the threads of a call share. */
typedef struct row_schedule {
  const row_loop *loop;
  ext_row_stage *stages[2 * EXT_ROW_MAX_PASSES + 1]; /* in the order in which they run */
  int passes;
  int64_t chunks, chunk_rows, parts, part_width; /* `chunks` counts those of one segment */
  int tile_rows, tile_width;
  char *partial_sums[EXT_ROW_MAX_VALUES]; /* by value, for the outputs that are summed */

  /* Usually NULL. Where rows that have reductions are cut into parts, each pass is a parallel loop
   * of its own, which runs `only_pass`. It leaves partial results here, as [row, value, part], for
   * the later loops to merge. */
  row_partial *part_results;
  int only_pass;
} row_schedule;

/* The body of the parallel loop, in worker_cpu.c. `schedule` is a row_schedule. */
ext_status row_run_items(int64_t begin, int64_t end, void *schedule);

/* A sum of reals is added up inside the pass's own loop, so it has no array of terms. */
static inline bool is_summed_by_stage(const ext_row_value *value) {
  return value->role == EXT_ROW_SUM && !value->is_integer;
}

/* The bytes of buffer that value `k` may need for each element of a tile. */
static inline size_t buffered_size(const row_loop *loop, int k) {
  const ext_row_value *value = &loop->program.values[k];
  return value->passes && !is_summed_by_stage(value) ? ext_dtype_size(row_stage_dtype(loop, k)) : 0;
}
