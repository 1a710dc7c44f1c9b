/* Three passes over a token's row, of which only the first leaves the L1 cache. */
#include "token_cpu.h"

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
