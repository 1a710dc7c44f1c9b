/* The pools' gradients on the CPU. Each task of cpu_tasks.h writes its partition's rows of x_grad:
 *
 *   sum, average, sqrt   every row of a sequence gets its row of y_grad, over the divisor
 *   first, last          one row gets it, and the others get zeros
 *   max, min             in each column the row that held the extreme gets it
 *
 * That row is called the *argmax*, for min too. Finding it takes the whole sequence. So each task
 * zeroes its part of a long sequence, and leaves the argmax of that part as a partial result. The
 * second pass compares those, and writes the gradient. */
#include "narrow_rows.h"

/* The vectors across a block of rows. Their comparisons overlap, and they fill whole cache
 * lines. */
enum { BLOCK_VECTORS = 4 };

EXT_INLINE const char *y_grad_row(const pool_task *task, int64_t sequence) {
  return task->y + sequence * task->y_stride;
}

EXT_INLINE void zero_rows(const pool_task *task, int64_t begin, int64_t end) {
  if (task->columns == task->slot->width) {
    memset(task->x_grad + begin * task->x_grad_stride, 0,
           (size_t)((end - begin) * task->x_grad_stride));
    return;
  }
  for (int64_t row = begin; row < end; row++)
    memset(task->x_grad + row * task->x_grad_stride, 0,
           (size_t)(task->columns * task->element_bytes));
}

/* Copies a row to `count` rows that start `step` bytes apart. */
EXT_INLINE void repeat_row(char *to, int64_t step, int64_t count, const char *from, size_t bytes) {
  if (bytes <= MAX_VECTOR_BYTES) {
    for (; count > 0; count--, to += step) copy_short(to, from, bytes);
    return;
  }
  const size_t last = bytes - MAX_VECTOR_BYTES;
  for (; count > 0; count--, to += step) {
    for (size_t done = 0; done < last; done += MAX_VECTOR_BYTES)
      memcpy(to + done, from + done, MAX_VECTOR_BYTES);
    memcpy(to + last, from + last, MAX_VECTOR_BYTES);
  }
}

static void first_or_last_task(const pool_task *task) {
  zero_rows(task, task->start_row, task->stop_row);
  for (int64_t sequence = task->first_sequence; sequence <= task->last_sequence; sequence++) {
    int64_t begin = offset_at(task->slot, sequence), end = offset_at(task->slot, sequence + 1);
    int64_t row = task->slot->type == POOL_FIRST ? begin : end - 1;
    if (begin < end && task->start_row <= row && row < task->stop_row)
      memcpy(task->x_grad + row * task->x_grad_stride, y_grad_row(task, sequence),
             (size_t)(task->columns * task->element_bytes));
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

static void write_task(const pool_task *task) {
  if (task->slot->type >= POOL_FIRST) {
    first_or_last_task(task);
    return;
  }
  FOR_DTYPE(task->job->dtype, write_task, task);
}

pool_kernel EXT_ISA_NAME(pool_grad_cpu);

ext_status EXT_ISA_NAME(pool_grad_cpu)(ext_call *call, const pool_job *job) {
  return job->dtype == EXT_FLOAT64 ? run_tasks(call, job, sizeof(partial_argmax_double), write_task,
                                               combine_partials_double)
                                   : run_tasks(call, job, sizeof(partial_argmax_float), write_task,
                                               combine_partials_float);
}
