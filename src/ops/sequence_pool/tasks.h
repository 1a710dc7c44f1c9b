/* How the pools and their gradients share their work among a CPU's threads. */
#pragma once

#include "pool.h"

enum {
  MAX_COLUMNS = 1024,     /* of a task, so that a row of results stays in the L1 cache */
  BLOCK_ROWS = 16,        /* are reduced in registers before they meet those results */
  LOOKUP_BLOCK_ROWS = 64, /* the same for lookups, which a mispredicted end of a block costs more */
  WHOLE_FRACTION = 4,     /* see is_long */
  Y_ROWS_AHEAD = 8,       /* are prefetched, since a concat's lie too far apart to be foreseen */
};

/* A partition of a slot's path, and a strip of its columns. */
typedef struct pool_task {
  const pool_job *job;
  const pool_slot *slot;
  int64_t partition;   /* in steps */
  int64_t first, last; /* sequences, both included */
  int64_t start, stop; /* rows */
  int64_t columns;
  int64_t size;    /* of an element */
  int64_t longest; /* of the job's sequences */

  /* These point at the task's first column. Steps are the bytes from one row to the next. */
  const char *x;
  char *x_grad, *y;
  char *partials; /* NULL if no sequence is long */
  int64_t x_step, x_grad_step, y_step, partial_step;
  int64_t rows_ahead; /* how far ahead to prefetch x */
} pool_task;

typedef void task_worker(const pool_task *t);

/* Finishes the task's last sequence, which starts in it, from its `count` partials. */
typedef void task_joiner(const pool_task *t, int64_t count);

/* Checks the offsets and ids, and runs both passes. A partial takes `partial_bytes` for each
 * column. */
ext_status run_tasks(ext_call *call, const pool_job *job, int64_t partial_bytes, task_worker *work,
                     task_joiner *join);

/* A partition has two rows of partials: for a sequence that it continues, and for one that it
 * starts.
 */
EXT_INLINE void *partial_to_join(const pool_task *t, int64_t i) {
  return t->partials + (i ? 2 * i : 1) * t->partial_step;
}

/* The task's first column of one of the slot's rows. `looks_up` says whether the slot has ids. */
EXT_INLINE const char *row_at(bool looks_up, const pool_slot *slot, const pool_task *t,
                              int64_t row) {
  return t->x + (looks_up ? id_at(slot, row) : row) * t->x_step;
}

/* The row to prefetch while that one is read. */
EXT_INLINE const char *row_ahead(bool looks_up, const pool_slot *slot, const pool_task *t,
                                 int64_t row) {
  row += t->rows_ahead;
  return row_at(looks_up, slot, t, looks_up ? ext_min(row, slot->rows - 1) : row);
}

/* Fetches the start of a later sequence's row of y. */
EXT_INLINE void prefetch_y(const pool_task *t, int64_t sequence) {
  enum { START_BYTES = 256 };
  for (int64_t byte = 0; byte < ext_min(t->columns * t->size, START_BYTES); byte += 64)
    __builtin_prefetch(t->y + (sequence + Y_ROWS_AHEAD) * t->y_step + byte);
}

/* Whether tasks share a sequence. One of up to a quarter of a partition unbalances them but little.
 */
EXT_INLINE bool is_long(const pool_slot *slot, int64_t partition, int64_t length) {
  return leaves_partials(slot) && length > partition / WHOLE_FRACTION;
}

/* Gives whether the task reduces any of sequence `s`, and narrows its rows to those. `partial` is
 * where their result goes, or NULL if they are the whole sequence. */
EXT_INLINE bool take_rows(const pool_task *t, int64_t s, int64_t *begin, int64_t *end,
                          void **partial) {
  *partial = NULL;
  if (s > t->first && s < t->last) return true;
  bool starts_here = *begin >= t->start, crosses = !starts_here || *end > t->stop;
  if (!crosses || !t->partials || !is_long(t->slot, t->partition, *end - *begin))
    return starts_here;
  if (*end == t->start) return false;
  *partial = t->partials + starts_here * t->partial_step;
  *begin = ext_max(*begin, t->start);
  *end = ext_min(*end, t->stop);
  return true;
}
