/* A task pools the short sequences that start in its stretch, and its share of the long ones that
 * cross it. The second pass adds the shares in order. */
#include <ext_tensor/simd.h>

#include "tasks.h"

enum { MAX_BLOCK_VECTORS = 16 }; /* across a block of rows: all of AVX2's registers */

/* Each word's place in a vector. */
EXT_INLINE ext_u32v word_numbers(void) {
  static const uint32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  ext_u32v words;
  memcpy(&words, numbers, sizeof words);
  return words;
}

/* Moves each lane `bytes` down. What comes in at the top is of no use. */
EXT_INLINE ext_u32v shift_down(ext_u32v words, int64_t bytes) {
#if defined(__AVX512F__)
  return (ext_u32v)_mm512_permutexvar_epi32((__m512i)(word_numbers() + (uint32_t)bytes / 4),
                                            (__m512i)words);
#elif defined(__AVX2__)
  return (ext_u32v)_mm256_permutevar8x32_epi32((__m256i)words,
                                               (__m256i)(word_numbers() + (uint32_t)bytes / 4));
#else
  return bytes == 4 ? (ext_u32v){words[1], words[2], words[3]} : (ext_u32v){words[2], words[3]};
#endif
}

/* All ones in the first `bytes` of a vector, and zeros after. */
EXT_INLINE ext_u32v first_bytes(int64_t bytes) {
  return (ext_u32v)(word_numbers() < (uint32_t)bytes / 4);
}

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
