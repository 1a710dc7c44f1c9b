#include "rotary.h"

static ext_status rotate_pairs(int64_t begin, int64_t end, void *context) {
  for (int64_t pair = begin; pair < end; pair++) rotate_pair(context, pair);
  return EXT_OK;
}

static ext_status rotary_cpu(ext_call *call) {
  const int64_t pairs_worth_a_thread = 4096;
  rotation q = rotation_of(call, "q"), k = rotation_of(call, "k");
  EXT_TRY(ext_parallel_for(q.pairs, pairs_worth_a_thread, rotate_pairs, &q));
  return ext_parallel_for(k.pairs, pairs_worth_a_thread, rotate_pairs, &k);
}

ext_kernel rotary_gpu;

EXT_OP(rotary) = {
    .doc = "Rotates values d and D + d of each head of q and k by their token's angle, in place.",
    .inputs =
        "q: mut strided T[N, _, 2 * D], k: mut strided T[N, _, 2 * D], "
        "cos: float32[N, D], sin: float32[N, D]",
    .types = "T: float16 | bfloat16 | float32",
    .cpu = rotary_cpu,
    .gpu = EXT_GPU(rotary_gpu),
};
