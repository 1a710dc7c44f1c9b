/* The pools on the CPU. This file compiles the loops of pool_cpu.inc for each dtype and pool type,
 * and hands the right one to the tasks of cpu_tasks.h. */
#include "narrow_rows.h"

/* The most vectors across a block of rows. Their accumulators take all of AVX2's registers. */
enum { MAX_BLOCK_VECTORS = 16 };

/* a > b ? a : b and a < b ? a : b, each one instruction on x86. */
#ifdef __x86_64__
#if EXT_VECTOR_BYTES == 64
#define X86(name) _mm512_##name
#elif EXT_VECTOR_BYTES == 32
#define X86(name) _mm256_##name
#else
#define X86(name) _mm_##name
#endif
#define larger_float X86(max_ps)
#define larger_double X86(max_pd)
#define smaller_float X86(min_ps)
#define smaller_double X86(min_pd)
#else
#define larger_float(a, b) EXT_VECTOR_SELECT((a) > (b), a, b)
#define smaller_float(a, b) EXT_VECTOR_SELECT((a) < (b), a, b)
#define larger_double larger_float
#define smaller_double smaller_float
#endif

#define real float
#define vector ext_f32v
#define REAL_DTYPE EXT_FLOAT32
#include "pool_cpu.inc"

#define real double
#define vector ext_f64v
#define REAL_DTYPE EXT_FLOAT64
#include "pool_cpu.inc"

/* Defines a function for each reduction (sum, max or min), with and without ids, and a table of the
 * six. Average, sqrt, first and last use the one for sum. One function that held them all would
 * take minutes to compile. */
#define VARIANT(name, pool, ...) \
  static void name(const pool_task *task) { pool(__VA_ARGS__, task); }
#define VARIANTS(name, pool, dtype)                                             \
  VARIANT(name##_sum, pool, dtype, POOL_SUM, false)                             \
  VARIANT(name##_max, pool, dtype, POOL_MAX, false)                             \
  VARIANT(name##_min, pool, dtype, POOL_MIN, false)                             \
  VARIANT(name##_sum_ids, pool, dtype, POOL_SUM, true)                          \
  VARIANT(name##_max_ids, pool, dtype, POOL_MAX, true)                          \
  VARIANT(name##_min_ids, pool, dtype, POOL_MIN, true)                          \
  static task_worker *const name[2][3] = {{name##_sum, name##_max, name##_min}, \
                                          {name##_sum_ids, name##_max_ids, name##_min_ids}};

VARIANTS(on_float16, pool_float, EXT_FLOAT16)
VARIANTS(on_bfloat16, pool_float, EXT_BFLOAT16)
VARIANTS(on_float32, pool_float, EXT_FLOAT32)
VARIANTS(on_float64, pool_double, EXT_FLOAT64)

/* Runs the variant for the task's dtype, ids and reduction. */
static void pool_one_task(const pool_task *task) {
  const ext_dtype dtype = task->job->dtype;
  const pool_kind type = task->slot->type;
  task_worker *const(*variants)[3] = dtype == EXT_FLOAT16    ? on_float16
                                     : dtype == EXT_BFLOAT16 ? on_bfloat16
                                     : dtype == EXT_FLOAT32  ? on_float32
                                                             : on_float64;
  const int reduction = type == POOL_MAX ? 1 : type == POOL_MIN ? 2 : 0;
  variants[task->slot->ids != NULL][reduction](task);
}

pool_kernel EXT_ISA_NAME(pool_cpu);

ext_status EXT_ISA_NAME(pool_cpu)(ext_call *call, const pool_job *job) {
  return job->dtype == EXT_FLOAT64
             ? run_tasks(call, job, sizeof(double), pool_one_task, combine_partials_double)
             : run_tasks(call, job, sizeof(float), pool_one_task, combine_partials_float);
}
