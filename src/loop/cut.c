#include "loop/cut.h"

#include <ext_tensor/numeric.h>

#include "base/dtype.h"
#include "cuda/gpu.h"

enum {
  THREADS = EXT_GRADIENT_THREADS,
  WARP = 32,
  LINE_PACKS = 8,       /* a cache line, which is the least that neighbouring threads should read */
  ROW_LANES = 16,       /* threads along a long row: enough for memory, and the rest go down it */
  CHUNK_ROWS = 128,     /* or more, which keeps the partial sums to about 1% of the terms */
  MIN_ROWS = 64,        /* for which a quicker pass is worth the partial sums that it leaves */
  ENOUGH_ROWS = 256,    /* for which those are too few to matter */
  SMALL_LOOP = 1 << 16, /* elements; another pass would cost more than it saves */
  TINY_SEGMENT = 16,    /* elements; a CPU's vectors would be mostly empty */
  SHORT_STEPS = 4,      /* packs of a short segment for one thread, to pay for finding its sum */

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

/* Brings the later dims of one kind together at `first`, in their order, and gives their end. */
static int gather_dims(loop_plan *plan, int first, bool summed) {
  for (int d = first; d < plan->ndim; d++) {
    if (dim_is_summed(plan, d) != summed) continue;
    for (int at = d; at > first; at--) loop_swap_dims(plan, at, at - 1);
    first++;
  }
  return first;
}

/* A pass is quickest if it sums one dim, and leaves the order of memory alone. That takes a dim
 * which shrinks the data enough; the next pass then sums the others. */
static summed_dims choose_dims(loop_plan *plan) {
  int first = plan->ndim, largest = -1; /* or else the innermost that is large enough */
  for (int d = plan->ndim - 1; d >= 0; d--) {
    if (!dim_is_summed(plan, d)) continue;
    first = d;
    if (largest < 0 || plan->shape[d] >= ext_min(plan->shape[largest], ENOUGH_ROWS)) largest = d;
  }
  if (largest >= 0 && plan->shape[largest] >= MIN_ROWS && plan->size > SMALL_LOOP)
    return (summed_dims){.first = largest, .end = largest + 1};
  return (summed_dims){.first = first, .end = gather_dims(plan, first, true)};
}

static int64_t choose_depth(int64_t rows, int64_t row_packs, int64_t steps,
                            int64_t fewest_threads) {
  int64_t depth = 1, most = THREADS / ext_min(row_packs, ROW_LANES);
  while (2 * depth <= most && depth < rows &&
         (depth * steps < rows || depth * row_packs < fewest_threads))
    depth *= 2;
  return depth;
}

/* Rows are one period each. */
static ext_loop_cut one_chunk(const loop_plan *plan, summed_dims dims) {
  int64_t period = size_of_dims(plan, 0, dims.first);
  int64_t terms = size_of_dims(plan, dims.first, dims.end);
  return (ext_loop_cut){.segments = size_of_dims(plan, dims.end, plan->ndim),
                        .length = period * terms,
                        .rows = terms,
                        .width = period,
                        .chunks = 1,
                        .chunk_rows = terms,
                        .depth = 1,
                        .sums_one_dim = dims.end - dims.first == 1};
}

ext_loop_cut cut_for_summing(loop_plan *plan, ext_dtype dtype, ext_place place, summed_dims *dims) {
  *dims = choose_dims(plan);
  dims->parts = 1;
  ext_loop_cut cut = one_chunk(plan, *dims);
  cut.is_short = cut.segments > 1 && cut.length <= THREADS;
  if (cut.length < TINY_SEGMENT) {
    if (place_is_gpu(place)) return cut;
    /* The terms are added in order either way, and a CPU does that for many sums at once. */
    dims->first = gather_dims(plan, dims->first, false);
    dims->end = plan->ndim;
    return one_chunk(plan, *dims);
  }

  int64_t pack = pack_length(dtype), period = cut.width, terms = cut.rows;
  if (cut.is_short) {
    while (cut.depth * SHORT_STEPS * pack < terms && cut.depth < WARP) cut.depth *= 2;
    return cut;
  }

  /* A row takes as many periods as make it whole packs. */
  int64_t periods = pack / ext_min(pack, period & -period);
  if (period > 1 && terms / periods < MIN_ROWS) periods = 1;
  cut.width = period * periods;
  cut.rows = ext_ceil_div(terms, periods);
  cut.sums_rows = period == 1;

  int64_t steps = plan->size / pack >= LARGE_LOOP ? MANY_STEPS : FEW_STEPS;
  bool is_ragged = cut.length % pack != 0; /* so that what threads read straddles lines */
  cut.depth = choose_depth(cut.rows, ext_ceil_div(cut.width, pack), steps,
                           (is_ragged ? 2 : 1) * (int64_t)LINE_PACKS);
  int64_t even_chunks = ext_ceil_div(cut.rows, ext_max(cut.depth * steps, CHUNK_ROWS));
  cut.chunk_rows = ext_ceil_div(cut.rows, even_chunks * cut.depth) * cut.depth;
  cut.chunks = ext_ceil_div(cut.rows, cut.chunk_rows);
  dims->parts = cut.chunks * (cut.sums_rows ? 1 : periods);
  return cut;
}
