/* A task writes its stretch of x_grad's rows.
 *
 * A max or min needs a whole sequence to find its winners. A short one goes to the task in which it
 * starts. Of a long one each task zeroes its part, and leaves as a share each column's best value
 * and row. The second pass gives the gradient to the best of those. */
#include <ext_tensor/simd.h>

#include "tasks.h"

enum { BLOCK_VECTORS = 4 }; /* across a block of rows: independent, and whole cache lines */

static const char *gradient_of(const pool_task *t, int64_t sequence) {
  return t->y + sequence * t->y_step;
}

static void zero_rows(const pool_task *t, int64_t begin, int64_t end) {
  if (t->columns == t->slot->width) {
    memset(t->x_grad + begin * t->x_grad_step, 0, (size_t)((end - begin) * t->x_grad_step));
    return;
  }
  for (int64_t row = begin; row < end; row++)
    memset(t->x_grad + row * t->x_grad_step, 0, (size_t)(t->columns * t->size));
}

/* Copies `pattern`, which is at least a vector long, to each of the rows. */
EXT_INLINE void repeat_row(const pool_task *t, const char *pattern, int64_t begin, int64_t end) {
  const int64_t bytes = t->columns * t->size, step = t->x_grad_step,
                tail = bytes - EXT_VECTOR_BYTES;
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
  switch (t->job->dtype) {
    case EXT_FLOAT16: write_task_float(EXT_FLOAT16, t); break;
    case EXT_BFLOAT16: write_task_float(EXT_BFLOAT16, t); break;
    case EXT_FLOAT32: write_task_float(EXT_FLOAT32, t); break;
    default: write_task_double(EXT_FLOAT64, t);
  }
}

pool_kernel EXT_ISA_NAME(pool_grad_cpu);

ext_status EXT_ISA_NAME(pool_grad_cpu)(ext_call *call, const pool_job *job) {
  return job->dtype == EXT_FLOAT64
             ? run_tasks(call, job, sizeof(bid_double), write_task, join_shares_double)
             : run_tasks(call, job, sizeof(bid_float), write_task, join_shares_float);
}
