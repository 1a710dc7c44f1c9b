/* The rules that choose a sum's order. They are tuned for the GPU, and the CPU follows them so that
 * both give the same bits. A change to any constant here may change the last bits of gradients.
 *
 * A pass sums a range of neighbouring dims, which sorts the plan's dims into three kinds:
 *
 *   innermost  [ kept: `period` sums ][ summed: `terms` for each sum ][ outer: segments ]
 *
 * Outer dims that need summing too are left to the next pass. */
#include "loop/sum_order.h"

#include <ext_tensor/numeric.h>

#include "base/dtype.h"
#include "cuda/gpu.h"

enum {
  THREADS = EXT_GRADIENT_THREADS,
  WARP = 32,

  /* The shape of a block: threads along a row, by `depth` threads down the rows. */
  LINE_PACKS = 8,  /* a cache line, which is the least that neighbouring threads should read */
  ROW_LANES = 16,  /* threads along a long row; enough for memory, and the rest go down the rows */
  SHORT_STEPS = 4, /* packs of a short segment for each thread, to pay for finding its sum */

  CHUNK_ROWS = 128, /* about the fewest in a chunk, so partial sums are about 1% of the terms */
  MIN_ROWS = 64, /* the fewest terms per sum for which a quicker pass is worth its partial sums */
  ENOUGH_ROWS = 256,    /* from this many terms per sum, partial sums are too few to matter */
  SMALL_LOOP = 1 << 16, /* elements; up to this, another pass would cost more than it saves */
  TINY_SEGMENT = 16,    /* elements; below this, a CPU's vectors would be mostly empty */

  /* The rows that one thread adds. More of them spread the cost of combining the threads' sums, but
   * a small loop would then leave most of a GPU idle. */
  MANY_STEPS = 16,
  FEW_STEPS = 4,
  LARGE_LOOP = 512 * THREADS * MANY_STEPS, /* packs that fill 512 blocks at MANY_STEPS */
};

static int64_t pack_length(ext_dtype dtype) { return EXT_GRADIENT_PACK / dtype_table[dtype].size; }

static int64_t size_of_dims(const loop_plan *plan, int first, int end) {
  int64_t size = 1;
  for (int d = first; d < end; d++) size *= plan->shape[d];
  return size;
}

/* Moves the summed dims (or the kept ones) from `first` on together, to start at `first`. They keep
 * their order. Returns the end of their range. */
static int group_dims(loop_plan *plan, int first, bool summed) {
  for (int d = first; d < plan->ndim; d++) {
    if (dim_is_summed(plan, d) != summed) continue;
    for (int at = d; at > first; at--) loop_swap_dims(plan, at, at - 1);
    first++;
  }
  return first;
}

/* A pass is quickest if it sums only one dim, and so reads memory in order. That needs a dim which
 * shrinks the data enough: the innermost with ENOUGH_ROWS, or else the largest. Without one, or in
 * a small loop, the pass sums all the dims at once. */
static summed_dims choose_dims(loop_plan *plan) {
  int first = plan->ndim, largest = -1;
  for (int d = plan->ndim - 1; d >= 0; d--) {
    if (!dim_is_summed(plan, d)) continue;
    first = d;
    if (largest < 0 || plan->shape[d] >= ext_min(plan->shape[largest], ENOUGH_ROWS)) largest = d;
  }
  if (largest >= 0 && plan->shape[largest] >= MIN_ROWS && plan->size > SMALL_LOOP)
    return (summed_dims){.first = largest, .end = largest + 1};
  return (summed_dims){.first = first, .end = group_dims(plan, first, true)};
}

/* How many threads go down a chunk's rows: a power of two. It grows until a thread has at most
 * `steps` rows and there are `fewest_threads` in all, as far as the rows and a block's size
 * allow. */
static int64_t choose_depth(int64_t rows, int64_t row_packs, int64_t steps,
                            int64_t fewest_threads) {
  int64_t depth = 1, most = THREADS / ext_min(row_packs, ROW_LANES);
  while (2 * depth <= most && depth < rows &&
         (depth * steps < rows || depth * row_packs < fewest_threads))
    depth *= 2;
  return depth;
}

/* The simplest order: a row is one period, and a segment's rows are added one after another. */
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

ext_loop_cut choose_sum_order(loop_plan *plan, ext_dtype dtype, ext_place place,
                              summed_dims *dims) {
  *dims = choose_dims(plan);
  dims->parts = 1;
  ext_loop_cut order = one_chunk(plan, *dims);
  order.is_short = order.segments > 1 && order.length <= THREADS;
  if (order.length < TINY_SEGMENT) {
    if (place_is_gpu(place)) return order;
    /* The terms are added one after another either way. With the summed dims outermost, a CPU can
     * do that for a whole vector of sums at once. */
    dims->first = group_dims(plan, dims->first, false);
    dims->end = plan->ndim;
    return one_chunk(plan, *dims);
  }

  int64_t pack = pack_length(dtype), period = order.width, terms = order.rows;
  if (order.is_short) {
    while (order.depth * SHORT_STEPS * pack < terms && order.depth < WARP) order.depth *= 2;
    return order;
  }

  /* A row takes as many periods as make it whole packs, unless that leaves too few rows. `period &
   * -period` is the largest power of two that divides the period. */
  int64_t periods = pack / ext_min(pack, period & -period);
  if (period > 1 && terms / periods < MIN_ROWS) periods = 1;
  order.width = period * periods;
  order.rows = ext_ceil_div(terms, periods);
  order.sums_rows = period == 1;

  int64_t steps = plan->size / pack >= LARGE_LOOP ? MANY_STEPS : FEW_STEPS;
  bool is_ragged = order.length % pack != 0; /* so that what threads read straddles lines */
  order.depth = choose_depth(order.rows, ext_ceil_div(order.width, pack), steps,
                             (is_ragged ? 2 : 1) * (int64_t)LINE_PACKS);
  int64_t even_chunks = ext_ceil_div(order.rows, ext_max(order.depth * steps, CHUNK_ROWS));
  order.chunk_rows = ext_ceil_div(order.rows, even_chunks * order.depth) * order.depth;
  order.chunks = ext_ceil_div(order.rows, order.chunk_rows);
  dims->parts = order.chunks * (order.sums_rows ? 1 : periods);
  return order;
}
