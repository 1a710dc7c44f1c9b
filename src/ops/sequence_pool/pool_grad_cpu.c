/* A task writes a fixed stretch of x_grad's rows, so skewed lengths still share evenly.
 *
 * A max or min needs a whole sequence to find its winners. A short one goes to the task in which it
 * starts. Of a long one each task zeroes its part and leaves its best rows as a share, and a second
 * pass gives the gradient to the best of those. */
#include <ext_tensor/simd.h>

#include "pool.h"

enum {
  BLOCK_ROWS = 16,         /* compared in registers before they meet the best so far */
  STRIP_VECTORS = 4,       /* independent, and whole cache lines */
  TILE_COLUMNS = 1024,     /* so that the best so far stay in the L1 cache */
  MAX_STRETCH = 1 << 14,   /* so that a float32 holds a row's number exactly */
  STRETCH_BYTES = 1 << 16, /* enough to be worth a search, and a thread */
  MIN_COLUMN_BYTES = 2048, /* of a max or min's stretch: keeps the shares under 1% of x */
  JOIN_GRAIN = 100,        /* so joining reads a hundredth of what the first pass did, or less */
  PREFETCH_BYTES = 4096,   /* as far ahead as the forward op looks */
};

typedef struct slot_plan {
  int64_t stretch, tiles;
  int64_t first_task; /* a slot has a task for each stretch and tile of columns */
  /* Each task has two shares: for a sequence that it continues, and for one that it starts. A share
   * is each column's best value, and then the row that holds it. */
  int64_t first_share;
} slot_plan;

typedef struct grad_plan {
  const pool_grad_job *job;
  slot_plan *slots; /* and one more, which holds the totals */
  void *shares;
} grad_plan;

typedef struct task {
  const pool_grad_job *job;
  const pool_slot *slot;
  int64_t stretch, start, stop, columns;
  int64_t size, row_bytes;
  const char *x, *y_grad; /* these three point at the task's first column */
  char *x_grad;
  void *shares;
  int64_t share; /* index of this task's first share */
} task;

static int64_t sequence_at(const task *t, int64_t row) {
  int64_t low = 0, high = t->job->sequences;
  while (high - low > 1) {
    int64_t middle = low + (high - low) / 2;
    *(offset_at(t->slot, middle) <= row ? &low : &high) = middle;
  }
  return low;
}

static const char *gradient_of(const task *t, int64_t sequence) {
  return t->y_grad + sequence * t->job->y_width * t->size;
}

static void zero_rows(const task *t, int64_t begin, int64_t end) {
  if (t->columns == t->slot->width) {
    memset(t->x_grad + begin * t->row_bytes, 0, (size_t)((end - begin) * t->row_bytes));
    return;
  }
  for (int64_t row = begin; row < end; row++)
    memset(t->x_grad + row * t->row_bytes, 0, (size_t)(t->columns * t->size));
}

/* Copies `pattern`, which is at least a vector long, to each of the rows. */
EXT_INLINE void repeat_row(const task *t, const char *pattern, int64_t begin, int64_t end) {
  const int64_t bytes = t->columns * t->size, step = t->row_bytes, tail = bytes - EXT_VECTOR_BYTES;
  char *x_grad = t->x_grad;
  int64_t at = begin * step;
  if (tail > 0) {
    for (; at < end * step; at += step) {
      for (int64_t byte = 0; byte < tail; byte += EXT_VECTOR_BYTES)
        memcpy(x_grad + at + byte, pattern + byte, EXT_VECTOR_BYTES);
      memcpy(x_grad + at + tail, pattern + tail, EXT_VECTOR_BYTES);
    }
    return;
  }
  /* A whole vector is far cheaper than a part, and may spill into rows that this task has yet to
   * write. */
  int64_t roomy = bytes == step ? ext_min(end * step, t->stop * step - EXT_VECTOR_BYTES + 1) : 0;
  ext_u32v row;
  memcpy(&row, pattern, sizeof row);
#pragma GCC unroll 4
  for (; at < roomy; at += step) memcpy(x_grad + at, &row, sizeof row);
  for (; at < end * step; at += step) memcpy(x_grad + at, pattern, (size_t)bytes);
}

static void first_or_last_task(const task *t) {
  zero_rows(t, t->start, t->stop);
  for (int64_t s = sequence_at(t, t->start); offset_at(t->slot, s) < t->stop; s++) {
    int64_t begin = offset_at(t->slot, s), end = offset_at(t->slot, s + 1);
    int64_t row = t->slot->type == POOL_FIRST ? begin : end - 1;
    if (begin < end && t->start <= row && row < t->stop)
      memcpy(t->x_grad + row * t->row_bytes, gradient_of(t, s), (size_t)(t->columns * t->size));
  }
}

#define real float
#define vector ext_f32v
#define REAL_DTYPE EXT_FLOAT32
#include "pool_grad_cpu.inc"

#define real double
#define vector ext_f64v
#define REAL_DTYPE EXT_FLOAT64
#include "pool_grad_cpu.inc"

static task task_of(const grad_plan *plan, int64_t number, int64_t *slot) {
  while (plan->slots[*slot + 1].first_task <= number) ++*slot;
  const slot_plan *p = &plan->slots[*slot];
  const pool_grad_slot *given = &plan->job->slots[*slot];
  const pool_slot *s = &given->forward;
  int64_t stretch_number = (number - p->first_task) / p->tiles;
  int64_t column = (number - p->first_task) % p->tiles * TILE_COLUMNS;
  int64_t size = (int64_t)ext_dtype_size(plan->job->dtype);
  return (task){.job = plan->job,
                .slot = s,
                .stretch = p->stretch,
                .start = stretch_number * p->stretch,
                .stop = ext_min((stretch_number + 1) * p->stretch, s->rows),
                .columns = ext_min(TILE_COLUMNS, s->width - column),
                .size = size,
                .row_bytes = s->width * size,
                .x = s->x ? (const char *)s->x + column * size : NULL,
                .y_grad = (const char *)plan->job->y_grad + (s->column + column) * size,
                .x_grad = (char *)given->x_grad + column * size,
                .shares = plan->shares,
                .share = p->first_share + 4 * (stretch_number * s->width + column)};
}

static ext_status write_tasks(int64_t begin, int64_t end, void *context) {
  for (int64_t number = begin, slot = 0; number < end; number++) {
    task t = task_of(context, number, &slot);
    if (t.slot->type >= POOL_FIRST) {
      first_or_last_task(&t);
      continue;
    }
    switch (t.job->dtype) {
      case EXT_FLOAT16: write_task_float(EXT_FLOAT16, &t); break;
      case EXT_BFLOAT16: write_task_float(EXT_BFLOAT16, &t); break;
      case EXT_FLOAT32: write_task_float(EXT_FLOAT32, &t); break;
      default: write_task_double(EXT_FLOAT64, &t);
    }
  }
  return EXT_OK;
}

static ext_status join_tasks(int64_t begin, int64_t end, void *context) {
  for (int64_t number = begin, slot = 0; number < end; number++) {
    task t = task_of(context, number, &slot);
    if (has_winners(t.slot->type))
      (t.job->dtype == EXT_FLOAT64 ? join_shares_double : join_shares_float)(&t);
  }
  return EXT_OK;
}

pool_grad_kernel EXT_ISA_NAME(pool_grad_cpu);

ext_status EXT_ISA_NAME(pool_grad_cpu)(ext_call *call, const pool_grad_job *job) {
  grad_plan plan = {job, ext_scratch(call, (size_t)(job->slot_count + 1) * sizeof(slot_plan)),
                    NULL};
  if (!plan.slots) return EXT_OUT_OF_MEMORY;
  int64_t tasks = 0, shares = 0, bytes = 0, size = (int64_t)ext_dtype_size(job->dtype);
  for (int64_t i = 0; i < job->slot_count; i++) {
    const pool_slot *slot = &job->slots[i].forward;
    int64_t longest, tile_bytes = ext_max(ext_min(slot->width, TILE_COLUMNS), 1) * size;
    EXT_TRY(check_offsets(slot, job->slots[i].number, job->sequences, &longest));
    int64_t stretch = ext_min(STRETCH_BYTES / tile_bytes, MAX_STRETCH);
    if (has_winners(slot->type)) stretch = ext_max(stretch, MIN_COLUMN_BYTES / size);
    int64_t stretches = ext_ceil_div(slot->rows, stretch);
    plan.slots[i] = (slot_plan){stretch, ext_ceil_div(slot->width, TILE_COLUMNS), tasks, shares};
    tasks += stretches * plan.slots[i].tiles;
    if (has_winners(slot->type) && longest > stretch) shares += 4 * stretches * slot->width;
    bytes += slot->rows * slot->width * size;
  }
  if (tasks == 0) return EXT_OK;
  plan.slots[job->slot_count].first_task = tasks;
  if (shares > 0) {
    plan.shares =
        ext_scratch(call, (size_t)shares * ext_dtype_size(ext_computing_dtype(job->dtype)));
    if (!plan.shares) return EXT_OUT_OF_MEMORY;
  }
  int64_t grain = ext_ceil_div(tasks, ext_max(bytes / STRETCH_BYTES, 1));
  EXT_TRY(ext_parallel_for(tasks, grain, write_tasks, &plan));
  return shares > 0 ? ext_parallel_for(tasks, grain * JOIN_GRAIN, join_tasks, &plan) : EXT_OK;
}
