/* The CPU kernel of rotary.c. This file is compiled once for each instruction set. */
#include <ext_tensor/simd.h>

#include "rotary.h"

/* Rotates `count` pairs of one head, from pair d on. */
EXT_INLINE void rotate_pairs(ext_dtype dtype, rotation r, heads h, int64_t token, int64_t head,
                             int64_t d, int64_t count) {
  int64_t first = token * h.token_stride + head * h.head_stride + d * h.step;
  int64_t second = first + r.pairs * h.step;
  ext_f32v a = ext_f32v_load(h.data, dtype, first, count);
  ext_f32v b = ext_f32v_load(h.data, dtype, second, count);
  ext_f32v cos = ext_f32v_load(r.cos, EXT_FLOAT32, token * r.pairs + d, count);
  ext_f32v sin = ext_f32v_load(r.sin, EXT_FLOAT32, token * r.pairs + d, count);
  ext_f32v_store(h.data, dtype, first, count, a * cos - b * sin);
  ext_f32v_store(h.data, dtype, second, count, b * cos + a * sin);
}

/* Takes whole vectors where a head's values are neighbours, and the rest one by one. */
EXT_INLINE ext_status rotate_heads(ext_dtype dtype, rotation r, heads h, int64_t token) {
  for (int64_t head = 0; head < h.count; head++) {
    int64_t d = 0;
    for (; h.step == 1 && d + EXT_F32_LANES <= r.pairs; d += EXT_F32_LANES)
      rotate_pairs(dtype, r, h, token, head, d, EXT_F32_LANES);
    for (; d < r.pairs; d++) rotate_pairs(dtype, r, h, token, head, d, 1);
  }
  return EXT_OK;
}

static ext_status rotate_tokens(int64_t begin, int64_t end, void *context) {
  const rotation *r = context;
  for (int64_t token = begin; token < end; token++) {
    EXT_TRY(EXT_DISPATCH_FLOAT(r->dtype, rotate_heads, *r, r->q, token));
    EXT_TRY(EXT_DISPATCH_FLOAT(r->dtype, rotate_heads, *r, r->k, token));
  }
  return EXT_OK;
}

ext_status EXT_ISA_NAME(rotary_cpu)(ext_call *call) {
  rotation r = rotation_of(call);
  const int64_t pairs_worth_a_thread = 16384, pairs_per_token = (r.q.count + r.k.count) * r.pairs;
  if (pairs_per_token == 0) return EXT_OK;
  const int64_t tokens_worth_a_thread = ext_ceil_div(pairs_worth_a_thread, pairs_per_token);
  return ext_parallel_for(r.tokens, tokens_worth_a_thread, rotate_tokens, &r);
}
