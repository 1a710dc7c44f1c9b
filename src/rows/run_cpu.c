/* Cuts a call into items for the CPU's threads; see tiles.h. */
#include <ext_tensor/numeric.h>

#include "base/dtype.h"
#include "rows/tiles.h"

enum {
  TILE_BYTES = 96 << 10,     /* if every value had a buffer; few do, and a pass uses only some */
  MAX_TILE = 4096,           /* elements; a longer sum in floats would lose digits */
  ITEM_ELEMENTS = 1 << 14,   /* a few microseconds' work */
  THREAD_ELEMENTS = 1 << 15, /* less is not worth waking a thread */

  /* With sums, each chunk leaves a row of them. */
  ENOUGH_ITEMS = 64,    /* to keep a large machine's threads even */
  MIN_CHUNK_ROWS = 32,  /* so that those rows are a small share of the traffic */
  MAX_CHUNK_ROWS = 512, /* so that no sum adds more terms in a row */

  FEW_ITEMS = 16,     /* fewer, and rows are shared between threads */
  WIDE_ROW = 1 << 16, /* if they are at least this wide */
};

static int64_t round_up(int64_t count, int64_t unit) { return ext_ceil_div(count, unit) * unit; }

static void choose_tile(row_job *job) {
  const row_loop *loop = job->loop;
  int64_t bytes = 0;
  for (int k = 0; k < loop->program.value_count; k++) bytes += (int64_t)buffered_size(loop, k);
  int64_t elements = ext_min(ext_max(TILE_BYTES / ext_max(bytes, 1), 256), MAX_TILE);
  int64_t width = ext_max(loop->plan.width, 1), tiles = ext_ceil_div(width, elements);
  job->tile_width = (int)round_up(ext_ceil_div(width, tiles), tiles > 1 ? 64 : ROW_LANES);
  job->tile_rows =
      (int)ext_min(ext_min(elements / job->tile_width, MAX_TILE_ROWS), loop->plan.shape[0]);
  if (tiles > 1 || job->tile_rows == 0) job->tile_rows = 1;
}

static void choose_items(row_job *job, bool has_sums, bool has_reductions) {
  const ext_row_plan *plan = &job->loop->plan;
  int64_t width = ext_max(plan->width, 1), rows = ext_ceil_div(ITEM_ELEMENTS, width);
  if (has_sums) {
    int64_t even_share = ext_ceil_div(plan->segments * plan->shape[0], ENOUGH_ITEMS);
    rows = ext_min(ext_max(ext_max(rows, even_share), MIN_CHUNK_ROWS), MAX_CHUNK_ROWS);
  }
  job->chunk_rows = ext_min(round_up(rows, job->tile_rows), plan->shape[0]);
  if (job->chunk_rows < 1) __builtin_unreachable(); /* a plan has at least one row */
  job->chunks = ext_ceil_div(plan->shape[0], job->chunk_rows);
  bool splits = (!has_reductions && job->passes > 0) ||
                (has_reductions && plan->segments * job->chunks < FEW_ITEMS && width >= WIDE_ROW);
  job->part_width = splits ? round_up(ITEM_ELEMENTS, job->tile_width) : width;
  job->parts = ext_ceil_div(width, job->part_width);
}

row_runner EXT_ISA_NAME(row_run_on_cpu);

ext_status EXT_ISA_NAME(row_run_on_cpu)(const row_loop *loop, ext_row_stage *const *const *stages) {
  const ext_row_plan *plan = &loop->plan;
  const int count = loop->program.value_count;
  row_job job;
  uint32_t passes = 0, reducing_passes = 0;
  bool has_sums = false;
  for (int k = 0; k < count; k++) {
    const ext_row_value *value = &loop->program.values[k];
    passes |= value->passes;
    reducing_passes |= role_is_reduction(value->role) ? value->passes : 0;
    has_sums |= plan->operands[k].sums;
  }
  job.loop = loop;
  job.passes = passes ? 32 - __builtin_clz(passes) : 0;
  if (job.passes > EXT_ROW_MAX_PASSES)
    return ext_fail(EXT_RUNTIME_ERROR, "a row program has at most %d passes", EXT_ROW_MAX_PASSES);
  for (int i = 0; i <= 2 * job.passes; i++) job.stages[i] = stages[i][ext_cpu_isa()];
  choose_tile(&job);
  choose_items(&job, has_sums, reducing_passes != 0);
  for (int k = 0; k < count; k++) {
    if (!plan->operands[k].sums) continue;
    int64_t columns = plan->operands[k].step ? plan->width : job.parts;
    job.partial_sums[k] = plan->partial_sums(plan, k, job.chunks, columns);
    if (!job.partial_sums[k]) return ext_last_status();
  }

  int64_t items = plan->segments * job.chunks * job.parts;
  int64_t item_elements = job.chunk_rows * ext_min(job.part_width, ext_max(plan->width, 1));
  int64_t grain = ext_ceil_div(THREAD_ELEMENTS, item_elements);
  job.shared_totals = NULL;
  if (job.parts == 1 || !reducing_passes)
    return ext_parallel_for(items, grain, row_run_items, &job);

  size_t totals = (size_t)(plan->segments * plan->shape[0] * job.parts * count);
  job.shared_totals = ext_scratch(plan->call, totals * sizeof(row_total));
  if (!job.shared_totals) return ext_last_status();
  int last = job.passes - !(reducing_passes >> (job.passes - 1)); /* the one that ends a row */
  for (job.only_pass = 0; job.only_pass <= last; job.only_pass++)
    EXT_TRY(ext_parallel_for(items, grain, row_run_items, &job));
  return EXT_OK;
}
