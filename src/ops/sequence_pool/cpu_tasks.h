/* Shares the work of a pool or its gradient among the CPU's threads. pool.h explains the merge path
 * and its partitions.
 *
 * A *task* is one column tile of one partition. Only a long sequence is split between the tasks
 * that it crosses. A short one is reduced whole by the task in which it starts, and so needs no
 * partial results. */
#pragma once

#include "../alignment.h"
#include "pool.h"

enum {
  /* The widest column tile. A row of results this wide stays in the L1 cache. */
  MAX_COLUMNS = 1024,
  /* A block of this many rows is reduced in registers, and then added to that row of results. */
  BLOCK_ROWS = 16,
  /* The same for looked-up rows, where the mispredicted branch that ends a block costs more. */
  LOOKUP_BLOCK_ROWS = 64,
  /* A sequence of up to a quarter of a partition is short: it unbalances the tasks very little. */
  SHORT_FRACTION = 4,
  /* How far ahead y is prefetched. A concat's rows are too far apart for the CPU to do it. */
  Y_ROWS_AHEAD = 8,
};

/* One column tile of one partition of a slot. */
typedef struct pool_task {
  const pool_job *job;
  const pool_slot *slot;
  int64_t partition_items;               /* the length of each of the slot's partitions */
  int64_t first_sequence, last_sequence; /* the sequences that it touches, both included */
  int64_t start_row, stop_row;           /* its rows, from the first to one past the last */
  int64_t columns;
  int64_t element_bytes;
  int64_t longest; /* the length of the job's longest sequence */

  /* These point at the task's first column: of row 0 of x, x_grad and y, and of the partition's
   * first row of partial results. The strides are the bytes from one row to the next. */
  const char *x;
  char *x_grad, *y;
  char *partials; /* NULL if no sequence is long */
  int64_t x_stride, x_grad_stride, y_stride, partial_stride;
  int64_t rows_ahead; /* how far ahead to prefetch x */
} pool_task;

/* The first pass, for one task. */
typedef void task_worker(const pool_task *task);

/* The second pass. It finishes the task's last sequence, which starts in the task and goes on past
 * it, from that sequence's `count` partial results. */
typedef void task_combiner(const pool_task *task, int64_t count);

/* Checks the offsets and ids, plans the tasks, and runs both passes. A partial result takes
 * `partial_bytes` for each column. */
ext_status run_tasks(ext_call *call, const pool_job *job, int64_t partial_bytes, task_worker *work,
                     task_combiner *combine);

/* Partial result number `i` of the task's last sequence. Each partition has two rows of them: first
 * for the sequence that came from an earlier partition, and then for the one that starts here and
 * goes on. So the sequence has row 1 of this partition, and row 0 of each later one. */
EXT_INLINE void *nth_partial_result(const pool_task *task, int64_t i) {
  return task->partials + (i ? 2 * i : 1) * task->partial_stride;
}

/* The address of one of the slot's rows, at the task's first column. `looks_up` says whether the
 * slot has ids. It is an argument so that callers can make it a constant. */
EXT_INLINE const char *row_at(bool looks_up, const pool_slot *slot, const pool_task *task,
                              int64_t row) {
  return task->x + (looks_up ? id_at(slot, row) : row) * task->x_stride;
}

/* The row to prefetch while `row` is read. */
EXT_INLINE const char *row_ahead(bool looks_up, const pool_slot *slot, const pool_task *task,
                                 int64_t row) {
  row += task->rows_ahead;
  return row_at(looks_up, slot, task, looks_up ? ext_min(row, slot->rows - 1) : row);
}

/* Prefetches the start of a later sequence's row of y. */
EXT_INLINE void prefetch_y(const pool_task *task, int64_t sequence) {
  enum { START_BYTES = 256 };
  for (int64_t byte = 0; byte < ext_min(task->columns * task->element_bytes, START_BYTES);
       byte += CACHE_LINE_BYTES)
    __builtin_prefetch(task->y + (sequence + Y_ROWS_AHEAD) * task->y_stride + byte);
}

/* Whether a sequence of `length` rows is split between the tasks that it crosses. */
EXT_INLINE bool is_long(const pool_slot *slot, int64_t partition_items, int64_t length) {
  return leaves_partials(slot) && length > partition_items / SHORT_FRACTION;
}

/* Returns whether the task reduces any rows of a sequence, and narrows `begin` and `end`, which
 * come in as its offsets, to those rows. Sets `partial` to where their partial result goes, or to
 * NULL if they are the whole sequence. */
EXT_INLINE bool claim_rows(const pool_task *task, int64_t sequence, int64_t *begin, int64_t *end,
                           void **partial) {
  *partial = NULL;
  if (sequence > task->first_sequence && sequence < task->last_sequence) return true;
  bool starts_here = *begin >= task->start_row, crosses = !starts_here || *end > task->stop_row;
  if (!crosses || !task->partials || !is_long(task->slot, task->partition_items, *end - *begin))
    return starts_here;
  if (*end == task->start_row) return false;
  *partial = task->partials + starts_here * task->partial_stride;
  *begin = ext_max(*begin, task->start_row);
  *end = ext_min(*end, task->stop_row);
  return true;
}
