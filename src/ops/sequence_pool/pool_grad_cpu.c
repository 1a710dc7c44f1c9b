/* The pools' gradients on the CPU. A task writes its partition of x_grad's rows.
 *
 * For max and min, each column's gradient goes to its *winner*, the row that held the extreme, and
 * finding that takes a whole sequence. A short one goes to the task in which it starts. Of a long
 * one each task zeroes its part, and leaves each column's best value and row as a partial result.
 * The second pass gives the gradient to the best of those. */
#include "vectors.h"

enum { BLOCK_VECTORS = 4 }; /* across a block of rows: independent, and whole cache lines */

EXT_INLINE const char *gradient_of(const pool_task *t, int64_t sequence) {
  return t->y + sequence * t->y_step;
}

EXT_INLINE void zero_rows(const pool_task *t, int64_t begin, int64_t end) {
  if (t->columns == t->slot->width) {
    memset(t->x_grad + begin * t->x_grad_step, 0, (size_t)((end - begin) * t->x_grad_step));
    return;
  }
  for (int64_t row = begin; row < end; row++)
    memset(t->x_grad + row * t->x_grad_step, 0, (size_t)(t->columns * t->size));
}

/* Copies a row to `count` rows that start `step` bytes apart. */
EXT_INLINE void repeat_row(char *to, int64_t step, int64_t count, const char *from, size_t bytes) {
  if (bytes <= SHORT_BYTES) {
    for (; count > 0; count--, to += step) copy_short(to, from, bytes);
    return;
  }
  const size_t last = bytes - SHORT_BYTES;
  for (; count > 0; count--, to += step) {
    for (size_t done = 0; done < last; done += SHORT_BYTES)
      memcpy(to + done, from + done, SHORT_BYTES);
    memcpy(to + last, from + last, SHORT_BYTES);
  }
}

static void first_or_last_task(const pool_task *t) {
  zero_rows(t, t->start, t->stop);
  for (int64_t s = t->first; s <= t->last; s++) {
    int64_t begin = offset_at(t->slot, s), end = offset_at(t->slot, s + 1);
    int64_t row = t->slot->type == POOL_FIRST ? begin : end - 1;
    if (begin < end && t->start <= row && row < t->stop)
      memcpy(t->x_grad + row * t->x_grad_step, gradient_of(t, s), (size_t)(t->columns * t->size));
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

static void write_task(const pool_task *t) {
  if (t->slot->type >= POOL_FIRST) {
    first_or_last_task(t);
    return;
  }
  FOR_DTYPE(t->job->dtype, write_task, t);
}

pool_kernel EXT_ISA_NAME(pool_grad_cpu);

ext_status EXT_ISA_NAME(pool_grad_cpu)(ext_call *call, const pool_job *job) {
  return job->dtype == EXT_FLOAT64
             ? run_tasks(call, job, sizeof(candidate_double), write_task, join_partials_double)
             : run_tasks(call, job, sizeof(candidate_float), write_task, join_partials_float);
}
