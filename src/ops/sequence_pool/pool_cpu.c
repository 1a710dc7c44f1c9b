/* A task pools the short sequences that start in its stretch, and its share of the long ones that
 * cross it. The second pass adds the shares in order. */
#include "vectors.h"

enum { MAX_BLOCK_VECTORS = 16 }; /* across a block of rows: all of AVX2's registers */

#define real float
#define vector ext_f32v
#define REAL_DTYPE EXT_FLOAT32
#include "pool_cpu.inc"

#define real double
#define vector ext_f64v
#define REAL_DTYPE EXT_FLOAT64
#include "pool_cpu.inc"

static void pool_one_task(const pool_task *t) {
  switch (t->job->dtype) {
    case EXT_FLOAT16: pool_float(EXT_FLOAT16, t); break;
    case EXT_BFLOAT16: pool_float(EXT_BFLOAT16, t); break;
    case EXT_FLOAT32: pool_float(EXT_FLOAT32, t); break;
    default: pool_double(EXT_FLOAT64, t);
  }
}

pool_kernel EXT_ISA_NAME(pool_cpu);

ext_status EXT_ISA_NAME(pool_cpu)(ext_call *call, const pool_job *job) {
  return job->dtype == EXT_FLOAT64
             ? run_tasks(call, job, sizeof(double), pool_one_task, join_shares_double)
             : run_tasks(call, job, sizeof(float), pool_one_task, join_shares_float);
}
