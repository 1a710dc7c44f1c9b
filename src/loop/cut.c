#include "loop/cut.h"

#include <ext_tensor/numeric.h>

#include "base/dtype.h"

enum {
  THREADS = EXT_GRADIENT_THREADS,
  LINE_PACKS = 8,     /* a cache line, which is the least that neighbouring threads should read */
  ROW_LANES = 16,     /* threads along a long row: enough for memory, and the rest go down it */
  TILE_LANES = 4,     /* so a warp takes 8 rows, and a transposed operand gets whole sectors */
  CHUNK_ROWS = 128,   /* or more, which keeps the partial sums to about 1% of the terms */
  MIN_ROWS = 64,      /* for which wide accesses are worth the partial sums that they leave */
  SHORT_SEGMENT = 16, /* elements; less would leave packs mostly empty */

  /* Rows for one thread. More spread the cost of adding up the threads' sums, but a small loop
   * would then leave most of a GPU idle. */
  MANY_STEPS = 16,
  FEW_STEPS = 4,
  LARGE_LOOP = 512 * THREADS * MANY_STEPS, /* packs */
};

static int64_t pack_length(ext_dtype dtype) { return EXT_GRADIENT_PACK / dtype_table[dtype].size; }

static int64_t size_of_dims(const loop_plan *plan, int first, int end) {
  int64_t size = 1;
  for (int d = first; d < end; d++) size *= plan->shape[d];
  return size;
}

ext_loop_cut cut_for_storing(const loop_plan *plan, ext_dtype dtype) {
  int64_t tiled_row = loop_tiled_row(plan);
  ext_loop_cut cut = {.segments = 1, .length = plan->size};
  cut.width = tiled_row ? tiled_row : THREADS * pack_length(dtype);
  cut.rows = ext_ceil_div(cut.length, cut.width);
  cut.depth = tiled_row ? ext_min(cut.rows, THREADS / TILE_LANES) : 1;
  cut.chunk_rows = cut.depth * EXT_GRADIENT_ROWS_AT_ONCE;
  cut.chunks = ext_ceil_div(cut.rows, cut.chunk_rows);
  return cut;
}

/* Passes the dims of one kind that start at `first`. */
static int end_of_run(const loop_plan *plan, int first, bool summed) {
  while (first < plan->ndim && dim_is_summed(plan, first) == summed) first++;
  return first;
}

/* Brings the later dims of one kind together at `first`, in their order, and gives their end. */
static int gather_dims(loop_plan *plan, int first, bool summed) {
  for (int d = first; d < plan->ndim; d++) {
    if (dim_is_summed(plan, d) != summed) continue;
    for (int at = d; at > first; at--) loop_swap_dims(plan, at, at - 1);
    first++;
  }
  return first;
}

/* Orders the dims as those along a row, those that are summed, and those that tell segments apart.
 */
static summed_dims arrange_dims(loop_plan *plan, int64_t pack) {
  int64_t terms = plan->size / loop_reach(plan, 0);

  /* A short or ragged innermost run, such as a 7x7 image, would break up every pack. If the other
   * summed dims shrink the data enough, it stays in the row, for the next pass to sum. */
  int first = end_of_run(plan, 0, true);
  int64_t run = size_of_dims(plan, 0, first);
  bool stays = (run % pack != 0 || run < LINE_PACKS * pack) && terms / run >= MIN_ROWS;
  first = end_of_run(plan, stays ? first : 0, false);

  if (size_of_dims(plan, 0, first) * terms < SHORT_SEGMENT) first = gather_dims(plan, first, false);
  return (summed_dims){.first = first, .end = gather_dims(plan, first, true)};
}

static int64_t choose_depth(int64_t rows, int64_t row_packs, int64_t steps) {
  int64_t depth = 1, most = THREADS / ext_min(row_packs, ROW_LANES);
  while (2 * depth <= most && depth < rows &&
         (depth * steps < rows || depth * row_packs < LINE_PACKS))
    depth *= 2;
  return depth;
}

ext_loop_cut cut_for_summing(loop_plan *plan, ext_dtype dtype, summed_dims *dims) {
  int64_t pack = pack_length(dtype);
  *dims = arrange_dims(plan, pack);
  int64_t period = size_of_dims(plan, 0, dims->first);
  int64_t terms = size_of_dims(plan, dims->first, dims->end);

  /* A row takes as many periods as make it whole packs. */
  int64_t periods = pack / ext_min(pack, period & -period);
  if (period > 1 && terms / periods < MIN_ROWS) periods = 1;
  ext_loop_cut cut = {.segments = size_of_dims(plan, dims->end, plan->ndim),
                      .length = period * terms,
                      .width = period * periods,
                      .rows = ext_ceil_div(terms, periods),
                      .sums_rows = period == 1};

  int64_t steps = plan->size / pack >= LARGE_LOOP ? MANY_STEPS : FEW_STEPS;
  cut.depth = choose_depth(cut.rows, ext_ceil_div(cut.width, pack), steps);
  int64_t even_chunks = ext_ceil_div(cut.rows, ext_max(cut.depth * steps, CHUNK_ROWS));
  cut.chunk_rows = ext_ceil_div(cut.rows, even_chunks * cut.depth) * cut.depth;
  cut.chunks = ext_ceil_div(cut.rows, cut.chunk_rows);
  dims->parts = cut.chunks * (cut.sums_rows ? 1 : periods);
  return cut;
}
