/* Chooses the sizes of a call's tiles and items (see schedule.h), and runs the parallel loops. */
#include <ext_tensor/numeric.h>

#include "base/dtype.h"
#include "rows/schedule.h"

enum {
  TILE_BYTES = 96 << 10,     /* of all buffers, if every value had one; a pass uses only some */
  MAX_TILE_ELEMENTS = 4096,  /* a longer sum in floats would lose digits */
  ITEM_ELEMENTS = 1 << 14,   /* a few microseconds' work */
  THREAD_ELEMENTS = 1 << 15, /* less is not worth waking a thread */

  /* For calls that sum over rows, where each chunk leaves a row of partial sums. */
  ENOUGH_ITEMS = 64,    /* to balance the threads of a large machine */
  MIN_CHUNK_ROWS = 32,  /* so that those rows are a small share of the traffic */
  MAX_CHUNK_ROWS = 512, /* which bounds the terms, and so the error, of each sum */

  FEW_ITEMS = 16,     /* with fewer, rows that have reductions are cut into parts, */
  WIDE_ROW = 1 << 16, /* if they are at least this wide */
};

static int64_t round_up(int64_t count, int64_t unit) { return ext_ceil_div(count, unit) * unit; }

/* A row is cut into tiles of about equal width. If it fits in one, a tile has several rows. */
static void choose_tile(row_schedule *schedule) {
  const row_loop *loop = schedule->loop;
  int64_t bytes = 0;
  for (int k = 0; k < loop->program.value_count; k++) bytes += (int64_t)buffered_size(loop, k);
  int64_t elements = ext_min(ext_max(TILE_BYTES / ext_max(bytes, 1), 256), MAX_TILE_ELEMENTS);
  int64_t width = ext_max(loop->plan.width, 1), tiles = ext_ceil_div(width, elements);
  schedule->tile_width = (int)round_up(ext_ceil_div(width, tiles), tiles > 1 ? 64 : ROW_LANES);
  schedule->tile_rows =
      (int)ext_min(ext_min(elements / schedule->tile_width, MAX_TILE_ROWS), loop->plan.shape[0]);
  if (tiles > 1 || schedule->tile_rows == 0) schedule->tile_rows = 1;
}

static void choose_items(row_schedule *schedule, bool has_sums, bool has_reductions) {
  const ext_row_plan *plan = &schedule->loop->plan;
  int64_t width = ext_max(plan->width, 1), rows = ext_ceil_div(ITEM_ELEMENTS, width);
  if (has_sums) {
    int64_t even_share = ext_ceil_div(plan->segments * plan->shape[0], ENOUGH_ITEMS);
    rows = ext_min(ext_max(ext_max(rows, even_share), MIN_CHUNK_ROWS), MAX_CHUNK_ROWS);
  }
  schedule->chunk_rows = ext_min(round_up(rows, schedule->tile_rows), plan->shape[0]);
  if (schedule->chunk_rows < 1) __builtin_unreachable(); /* a plan has at least one row */
  schedule->chunks = ext_ceil_div(plan->shape[0], schedule->chunk_rows);
  bool splits =
      (!has_reductions && schedule->passes > 0) ||
      (has_reductions && plan->segments * schedule->chunks < FEW_ITEMS && width >= WIDE_ROW);
  schedule->part_width = splits ? round_up(ITEM_ELEMENTS, schedule->tile_width) : width;
  schedule->parts = ext_ceil_div(width, schedule->part_width);
}

row_runner EXT_ISA_NAME(row_run_on_cpu);

ext_status EXT_ISA_NAME(row_run_on_cpu)(const row_loop *loop, ext_row_stage *const *const *stages) {
  const ext_row_plan *plan = &loop->plan;
  const int count = loop->program.value_count;
  row_schedule schedule;
  uint32_t passes = 0, reducing_passes = 0;
  bool has_sums = false;
  for (int k = 0; k < count; k++) {
    const ext_row_value *value = &loop->program.values[k];
    passes |= value->passes;
    reducing_passes |= role_is_reduction(value->role) ? value->passes : 0;
    has_sums |= plan->operands[k].sums;
  }
  schedule.loop = loop;
  schedule.passes = passes ? 32 - __builtin_clz(passes) : 0;
  if (schedule.passes > EXT_ROW_MAX_PASSES)
    return ext_fail(EXT_RUNTIME_ERROR, "a row program has at most %d passes", EXT_ROW_MAX_PASSES);
  for (int i = 0; i <= 2 * schedule.passes; i++) schedule.stages[i] = stages[i][ext_cpu_isa()];
  choose_tile(&schedule);
  choose_items(&schedule, has_sums, reducing_passes != 0);
  for (int k = 0; k < count; k++) {
    if (!plan->operands[k].sums) continue;
    int64_t columns = plan->operands[k].step ? plan->width : schedule.parts;
    schedule.partial_sums[k] = plan->partial_sums(plan, k, schedule.chunks, columns);
    if (!schedule.partial_sums[k]) return ext_last_status();
  }

  int64_t items = plan->segments * schedule.chunks * schedule.parts;
  int64_t item_elements =
      schedule.chunk_rows * ext_min(schedule.part_width, ext_max(plan->width, 1));
  int64_t grain = ext_ceil_div(THREAD_ELEMENTS, item_elements);
  schedule.part_results = NULL;
  if (schedule.parts == 1 || !reducing_passes)
    return ext_parallel_for(items, grain, row_run_items, &schedule);

  size_t result_count = (size_t)(plan->segments * plan->shape[0] * schedule.parts * count);
  schedule.part_results = ext_scratch(plan->call, result_count * sizeof(row_partial));
  if (!schedule.part_results) return ext_last_status();
  /* If the last pass has reductions, one more loop merges them and runs the last row stage. */
  int last = schedule.passes - !(reducing_passes >> (schedule.passes - 1));
  for (schedule.only_pass = 0; schedule.only_pass <= last; schedule.only_pass++)
    EXT_TRY(ext_parallel_for(items, grain, row_run_items, &schedule));
  return EXT_OK;
}
