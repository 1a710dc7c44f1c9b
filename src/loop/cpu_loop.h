/* Running a plan on the CPU, for the files of this folder.
 *
 * An op's body takes only dense arrays, in groups of 64 elements (see ext_pointwise_body). There
 * are three loops that get a plan's operands into that form, and cpu_loop.c takes the first that
 * suits:
 *
 *   row by row   rows are dense and of moderate length, so the body takes them where they lie
 *   tiled        an input is transposed, so each tile of it is first transposed into a buffer
 *   buffered     any layout: what is not dense goes through buffers in the L1 cache
 *
 * The buffered loop is the general one, and also serves contiguous tensors. The tiled loop runs it
 * on each tile. */
#pragma once

#include <ext_tensor/isa.h>

#include "loop/plan.h"

/* A loop gets one thread for each this many elements, until all threads are in use. Less work takes
 * no longer than waking a thread. PyTorch has the same rule, so a thread finds in its cache the
 * data that it had in the op before. */
enum { THREAD_GRAIN = 32768 };

/* What to compute over a plan, and how to treat the cache while doing so. */
typedef struct cpu_work {
  const ext_pointwise_term *terms; /* the body and context for each output */
  int output_count;
  bool bypasses_cache;     /* the outputs are so large that they get non-temporal stores */
  uint32_t large_operands; /* a bit for each operand that is large enough to prefetch */
} cpu_work;

/* ---- cpu_loop.c ---- */

cpu_work cpu_work_for(const loop_plan *plan, const ext_pointwise_term *terms, int output_count);

/* Like loop_run_cpu, for a plan with several outputs, and a term for each. */
ext_status loop_run_terms_cpu(loop_plan *plan, const ext_pointwise_term *terms, int output_count);

/* ext_parallel_for over `items` equal parts of the plan's work, on as many threads as THREAD_GRAIN
 * allows. */
ext_status loop_parallel_for(const loop_plan *plan, int64_t items, ext_range_body *body,
                             void *context);

/* ---- row_by_row_cpu.c ---- */

typedef bool loop_row_by_row_test(const loop_plan *plan, const cpu_work *work);
typedef ext_status loop_row_by_row_runner(const loop_plan *plan, const cpu_work *work);
loop_row_by_row_test EXT_ISA_VARIANTS(loop_suits_row_by_row);
loop_row_by_row_runner EXT_ISA_VARIANTS(loop_run_row_by_row);

/* ---- cpu_tiles.c ---- */

/* The dim that tiles should have as their second, beside dim 0; or 0 if tiling would not pay. */
int loop_dim_for_tiles(const loop_plan *plan, const cpu_work *work);

/* Runs a plan in tiles of its dims 0 and 1. */
ext_status loop_run_tiles(const loop_plan *plan, const cpu_work *work);

/* ---- transpose_cpu.c ---- */

/* Copies `rows` by `columns` elements, from dims 1 and 0 of an input, into dense rows that start
 * `pitch` elements apart. */
typedef void loop_transposer(char *to, int64_t pitch, const loop_operand *in, int64_t columns,
                             int64_t rows);
loop_transposer EXT_ISA_VARIANTS(loop_transpose);

/* ---- buffered_cpu.c ---- */

/* Runs the flat indices [begin, end) on this thread. */
typedef ext_status loop_buffered_runner(const loop_plan *plan, const cpu_work *work, int64_t begin,
                                        int64_t end);
loop_buffered_runner EXT_ISA_VARIANTS(loop_run_buffered);
