/* Three passes over a token's row, of which only the first leaves the L1 cache. */
#include "token_cpu.h"

enum { WRITE_AHEAD = 1024 }; /* bytes; a line of the result is read before it can be written */

EXT_INLINE void store_step_float(ext_dtype dtype, char *out, int64_t column, const ext_f32v *y) {
  for (int64_t i = 0; i < STEP_VECTORS; i += 2, column += 2 * (int64_t)EXT_F32_LANES) {
    if (dtype == EXT_BFLOAT16) {
      ext_u32v pair = ext_f32v_narrow_pair(dtype, y[i], y[i + 1]);
      memcpy(out + 2 * column, &pair, sizeof pair);
    } else {
      ext_f32v_store(out, dtype, column, EXT_F32_LANES, y[i]);
      ext_f32v_store(out, dtype, column + EXT_F32_LANES, EXT_F32_LANES, y[i + 1]);
    }
  }
}

EXT_INLINE void store_step_double(ext_dtype dtype, char *out, int64_t column, const ext_f64v *y) {
  for (int64_t i = 0; i < STEP_VECTORS; i++)
    ext_f64v_store(out, dtype, column + i * EXT_F64_LANES, EXT_F64_LANES, y[i]);
}

typedef struct work {
  const embedding_job *job;
  const lookup *lookups;
} work;

#define real float
#define vector ext_f32v
#include "emb_layernorm_cpu.inc"

#define real double
#define vector ext_f64v
#include "emb_layernorm_cpu.inc"

static ext_status embed_tokens(int64_t begin, int64_t end, void *context) {
  const work *w = context;
  switch (w->job->dtype) {
    case EXT_FLOAT16: return embed_float(EXT_FLOAT16, w, begin, end);
    case EXT_BFLOAT16: return embed_float(EXT_BFLOAT16, w, begin, end);
    case EXT_FLOAT32: return embed_float(EXT_FLOAT32, w, begin, end);
    default: return embed_double(EXT_FLOAT64, w, begin, end);
  }
}

embedding_kernel EXT_ISA_NAME(emb_layernorm_cpu);

ext_status EXT_ISA_NAME(emb_layernorm_cpu)(ext_call *call, const embedding_job *job,
                                           const lookup *lookups) {
  (void)call;
  return ext_parallel_for(job->tokens, GRAIN / job->hidden, embed_tokens, &(work){job, lookups});
}
