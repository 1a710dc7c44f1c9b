/* Cuts a pool_job into tasks, and runs their two passes on the CPU's threads. See cpu_tasks.h. */
#include "cpu_tasks.h"

/* The sizes of tasks. */
enum {
  TASK_BYTES = 1 << 16,          /* the least data that pays for a search and for waking a thread */
  MAX_PARTITION_ITEMS = 1 << 16, /* a float32 holds any row's index within it exactly */
  MAX_SUM_ITEMS = 1 << 12,       /* bounds the length, and so the error, of a float32 sum */
  WANTED_TASKS = 128,            /* enough for many threads to end at about the same time */
  MIN_TILE_BYTES = 512,          /* a column tile this wide still streams well from memory */
  SECOND_PASS_GRAIN = 32,        /* a thread takes this many times more tasks in the second pass */
};

/* How far ahead x is prefetched. */
enum {
  PREFETCH_BYTES = 4096,            /* covers the latency of memory */
  LOOKUP_PREFETCH_BYTES = 12 << 10, /* more for looked-up rows, which also miss the TLB */
  MAX_LOOKUPS_AHEAD = 64,           /* more rows than this gain nothing, however narrow they are */
};

/* With many slots, the tasks are ordered in *rounds*. A round has a share of every slot's
 * partitions, and so covers about the same rows of y in each:
 *
 *   round 0: slot 0, slot 1, slot 2    round 1: slot 0, slot 1, slot 2    ...
 *
 * A thread then writes all slots' columns of some rows of y while their cache lines are its own. */
enum {
  ROUND_BYTES = 1 << 18, /* this much of y stays in the L2 cache for a whole round */
  WANTED_ROUNDS = 16,    /* so that each of many threads has rows of y to itself */
  ROUND_SEQUENCES = 8,   /* the fewest in a round; fewer would not pay for a search */
};

/* How one slot is cut into tasks. */
typedef struct slot_plan {
  int64_t partition_items, partitions, column_tiles, tile_columns;
  int64_t first_task, tasks; /* its tasks within each round */
  int64_t first_partial;     /* where its partial results start among the job's */
} slot_plan;

/* How a job is cut into tasks, and what to run on each. */
typedef struct job_plan {
  const pool_job *job;
  slot_plan *slots;
  int64_t bytes;   /* of all items of all slots, as a measure of the work */
  int64_t longest; /* the length of the longest sequence */
  int64_t rounds, tasks_per_round;
  char *partials;
  int64_t partial_bytes;
  task_worker *work;
  task_combiner *combine;
  bool is_second_pass;
} job_plan;

/* The merge-path search: which sequence, of those from `low` to `high`, holds item `position`. */
static int64_t sequence_at(const pool_slot *slot, int64_t position, int64_t low, int64_t high) {
  while (high > low) {
    int64_t middle = high - (high - low) / 2;
    if (offset_at(slot, middle) + middle <= position) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return low;
}

/* Finds the rows, sequences and columns of a slot's task number `number`. */
static pool_task find_task(const job_plan *plan, int64_t slot_index, int64_t number) {
  const pool_job *job = plan->job;
  const slot_plan *tiling = &plan->slots[slot_index];
  const pool_slot *slot = &job->slots[slot_index];
  int64_t partition = number / tiling->column_tiles, start = partition * tiling->partition_items;
  int64_t column = number % tiling->column_tiles * tiling->tile_columns;
  int64_t size = (int64_t)ext_dtype_size(job->dtype), final = job->sequences - 1;
  int64_t first = sequence_at(slot, start, ext_max(start - slot->rows, 0), ext_min(start, final));
  int64_t last = sequence_at(slot, start + tiling->partition_items - 1, first,
                             ext_min(first + tiling->partition_items, final));
  int64_t columns = ext_min(tiling->tile_columns, slot->width - column);
  int64_t partial = tiling->first_partial + 2 * partition * slot->width + column;
  return (pool_task){
      .job = job,
      .slot = slot,
      .partition_items = tiling->partition_items,
      .first_sequence = first,
      .last_sequence = last,
      .start_row = start - first,
      .stop_row = ext_min(start + tiling->partition_items - last, offset_at(slot, last + 1)),
      .columns = columns,
      .element_bytes = size,
      .longest = plan->longest,
      .x = slot->x ? (const char *)slot->x + column * size : NULL,
      .x_grad = slot->x_grad ? (char *)slot->x_grad + column * size : NULL,
      .y = (char *)job->y + (slot->column + column) * size,
      .partials = plan->partials ? plan->partials + partial * plan->partial_bytes : NULL,
      .x_stride = slot->stride * size,
      .x_grad_stride = slot->width * size,
      .y_stride = job->y_width * size,
      .partial_stride = slot->width * plan->partial_bytes,
      .rows_ahead = slot->ids
                        ? ext_min(ext_max(LOOKUP_PREFETCH_BYTES / (columns * size), BLOCK_ROWS),
                                  MAX_LOOKUPS_AHEAD)
                        : ext_max(PREFETCH_BYTES / (columns * size), BLOCK_ROWS)};
}

/* The second pass. A sequence that was split is finished by the task in which it starts. */
static void combine_if_split(const job_plan *plan, const pool_task *task) {
  int64_t begin = offset_at(task->slot, task->last_sequence),
          end = offset_at(task->slot, task->last_sequence + 1);
  if (begin >= task->start_row && end > task->stop_row &&
      is_long(task->slot, task->partition_items, end - begin))
    plan->combine(task, 1 + ext_ceil_div(end - task->stop_row, task->partition_items));
}

/* Runs the current pass on a range of the job's tasks, which are numbered round by round. */
static ext_status run_pass(int64_t begin, int64_t end, void *context) {
  const job_plan *plan = context;
  for (int64_t index = begin, slot = 0; index < end; index++) {
    int64_t round = index / plan->tasks_per_round, in_round = index % plan->tasks_per_round;
    if (in_round == 0) slot = 0;
    while (in_round >= plan->slots[slot].first_task + plan->slots[slot].tasks) slot++;
    const slot_plan *tiling = &plan->slots[slot];
    int64_t number = round * tiling->tasks + in_round - tiling->first_task;
    if (number >= tiling->partitions * tiling->column_tiles) continue;
    pool_task task = find_task(plan, slot, number);
    plan->is_second_pass ? combine_if_split(plan, &task) : plan->work(&task);
  }
  return EXT_OK;
}

/* Enough rounds for each one's rows of y to stay in the cache, unless the job is too small. */
static int64_t count_rounds(const pool_job *job, int64_t bytes) {
  if (job->slot_count == 1) return 1;
  int64_t y_bytes = job->sequences * job->y_width * (int64_t)ext_dtype_size(job->dtype);
  int64_t max_rounds = ext_min(job->sequences / ROUND_SEQUENCES, bytes / TASK_BYTES);
  return ext_max(ext_min(ext_max(y_bytes / ROUND_BYTES, WANTED_ROUNDS), max_rounds), 1);
}

/* Chooses the width of a slot's column tiles and the length of its partitions. */
static slot_plan plan_slot(const job_plan *plan, const pool_slot *slot) {
  int64_t size = (int64_t)ext_dtype_size(plan->job->dtype), line_columns = CACHE_LINE_BYTES / size;
  int64_t items = slot->rows + plan->job->sequences;
  /* A partition must be long enough to pay for its partial results, or so long that every sequence
   * is short and leaves none. */
  int64_t min_items = min_partition_items(slot, plan->partial_bytes, size);
  min_items = ext_min(min_items, SHORT_FRACTION * ext_max(plan->longest, 1));
  /* Column tiles are narrowed only if there would be too few tasks otherwise. */
  int64_t tile_bytes = ext_max(plan->bytes / WANTED_TASKS / min_items, MIN_TILE_BYTES);
  int64_t widest = ext_min(tile_bytes / size / line_columns * line_columns, MAX_COLUMNS);
  slot_plan tiling = {.column_tiles = ext_ceil_div(slot->width, widest)};
  tiling.tile_columns =
      tiling.column_tiles > 1
          ? ext_ceil_div(slot->width, tiling.column_tiles * line_columns) * line_columns
          : slot->width;
  /* A large job has longer tasks, and so fewer partial results. */
  int64_t task_bytes = ext_max(plan->bytes / WANTED_TASKS / (slot->ids ? 1 : 4), TASK_BYTES);
  int64_t max_items =
      slot->x_grad || is_max_or_min(slot->type) ? MAX_PARTITION_ITEMS : MAX_SUM_ITEMS;
  int64_t wanted_items = ext_min(task_bytes / ext_max(tiling.tile_columns * size, 1), max_items);
  int64_t per_round = ext_max(ext_ceil_div(items, wanted_items * plan->rounds), 1);
  tiling.partition_items = ext_max(ext_ceil_div(items, per_round * plan->rounds), min_items);
  tiling.partitions = ext_ceil_div(items, tiling.partition_items);
  tiling.tasks = ext_ceil_div(tiling.partitions, plan->rounds) * tiling.column_tiles;
  return tiling;
}

ext_status run_tasks(ext_call *call, const pool_job *job, int64_t partial_bytes, task_worker *work,
                     task_combiner *combine) {
  slot_plan single_slot;
  job_plan plan = {.job = job,
                   .slots = &single_slot,
                   .partial_bytes = partial_bytes,
                   .work = work,
                   .combine = combine};
  EXT_TRY(check_slots(job, &plan.longest));
  if (job->sequences == 0) return EXT_OK;
  if (job->slot_count > 1)
    plan.slots = ext_scratch(call, (size_t)job->slot_count * sizeof single_slot);
  if (!plan.slots) return ext_last_status();

  for (int64_t i = 0; i < job->slot_count; i++) {
    const pool_slot *slot = &job->slots[i];
    plan.bytes += (slot->rows + job->sequences) * slot->width * (int64_t)ext_dtype_size(job->dtype);
  }
  plan.rounds = count_rounds(job, plan.bytes);
  int64_t partials = 0;
  for (int64_t i = 0; i < job->slot_count; i++) {
    slot_plan tiling = plan_slot(&plan, &job->slots[i]);
    tiling.first_task = plan.tasks_per_round;
    tiling.first_partial = partials;
    plan.slots[i] = tiling;
    plan.tasks_per_round += tiling.tasks;
    if (tiling.partitions > 1 && is_long(&job->slots[i], tiling.partition_items, plan.longest))
      partials += 2 * tiling.partitions * job->slots[i].width;
  }
  if (partials > 0) {
    plan.partials = ext_scratch(call, (size_t)(partials * partial_bytes));
    if (!plan.partials) return ext_last_status();
  }
  int64_t tasks = plan.rounds * plan.tasks_per_round;
  int64_t grain = ext_ceil_div(tasks, ext_max(plan.bytes / TASK_BYTES, 1));
  EXT_TRY(ext_parallel_for(tasks, grain, run_pass, &plan));
  plan.is_second_pass = true;
  return partials > 0 ? ext_parallel_for(tasks, grain * SECOND_PASS_GRAIN, run_pass, &plan)
                      : EXT_OK;
}
