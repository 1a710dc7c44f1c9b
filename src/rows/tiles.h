/* How the CPU goes through a call. It is cut into items, by its shape alone, so that sums come out
 * the same on any number of threads. An item is a chunk of a segment's rows, and a part of their
 * columns. A thread takes an item in tiles that stay in its caches from pass to pass. */
#pragma once

#include "rows/arrays.h"

#define row_run_items EXT_ISA_NAME(row_run_items)

enum { MAX_TILE_ROWS = 64 };

typedef struct row_job {
  const row_loop *loop;
  ext_row_stage *stages[2 * EXT_ROW_MAX_PASSES + 1];
  int passes;
  int64_t chunks, chunk_rows, parts, part_width;
  int tile_rows, tile_width;
  char *partial_sums[EXT_ROW_MAX_VALUES];

  /* Where threads share rows that have reductions, each pass is a parallel loop of its own. It
   * leaves a total for each [row, part, value], which the later loops merge. */
  row_total *shared_totals;
  int only_pass;
} row_job;

ext_status row_run_items(int64_t begin, int64_t end, void *job);

/* A stage adds up such a value's terms by itself, so it has no array of elements. */
static inline bool is_summed_by_stage(const ext_row_value *value) {
  return value->role == EXT_ROW_SUM && !value->is_integer;
}

/* The bytes that value `k` may need for each element of a tile. */
static inline size_t buffered_size(const row_loop *loop, int k) {
  const ext_row_value *value = &loop->program.values[k];
  return value->passes && !is_summed_by_stage(value) ? ext_dtype_size(row_carrier(loop, k)) : 0;
}
