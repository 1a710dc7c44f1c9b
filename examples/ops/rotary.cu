// The GPU kernel of rotary.c.
#include <ext_tensor/cuda.cuh>

#include "rotary.h"

// A block takes a token. Along x its threads take N pairs each, and along y they take the heads.
template <class T, int N>
__global__ void rotate(rotation r) {
  using pack = ext::pack<T, N>;
  const int64_t token = blockIdx.x;
  for (int64_t d = threadIdx.x * N; d < r.pairs; d += blockDim.x * N) {
    const auto cos = ext::pack<float, N>::load(r.cos + token * r.pairs + d);
    const auto sin = ext::pack<float, N>::load(r.sin + token * r.pairs + d);
    for (int64_t i = threadIdx.y; i < r.q.count + r.k.count; i += blockDim.y) {
      const heads h = i < r.q.count ? r.q : r.k;
      const int64_t head = i < r.q.count ? i : i - r.q.count;
      T *first = (T *)h.data + token * h.token_stride + head * h.head_stride + d * h.step;
      T *second = first + r.pairs * h.step;
      const pack a = pack::load(first), b = pack::load(second);
      float new_a[N], new_b[N];
#pragma unroll
      for (int j = 0; j < N; j++) {
        new_a[j] = a.get(j) * cos.get(j) - b.get(j) * sin.get(j);
        new_b[j] = b.get(j) * cos.get(j) + a.get(j) * sin.get(j);
      }
      pack::from(new_a).store(first);
      pack::from(new_b).store(second);
    }
  }
}

// Whether every pack of n values would start at a multiple of 16 bytes.
static bool fits_packs(rotation r, heads h, int n) {
  return h.step == 1 && r.pairs % n == 0 && h.token_stride % n == 0 && h.head_stride % n == 0 &&
         ((uintptr_t)h.data | (uintptr_t)r.cos | (uintptr_t)r.sin) % 16 == 0;
}

extern "C" ext_status rotary_gpu(ext_call *call) {
  const rotation r = rotation_of(call);
  const int64_t block_size = 256, head_count = r.q.count + r.k.count;
  if (r.tokens == 0 || r.pairs == 0 || head_count == 0) return EXT_OK;
  if (r.tokens > INT32_MAX) return ext_fail(EXT_INVALID_ARGUMENT, "q has 2^31 tokens or more");
  return ext::with_type<ext_float16, ext_bfloat16, float>(r.dtype, [&](auto zero) {
    using T = decltype(zero);
    constexpr int N = 16 / sizeof(T);
    const bool packed = fits_packs(r, r.q, N) && fits_packs(r, r.k, N);
    const auto kernel = packed ? rotate<T, N> : rotate<T, 1>;
    const int64_t threads_per_head = ext_min(packed ? r.pairs / N : r.pairs, block_size);
    const dim3 block(threads_per_head, ext_min(block_size / threads_per_head, head_count));
    kernel<<<r.tokens, block, 0, ext::stream_of(ext_input(call, "q"))>>>(r);
    return EXT_OK;
  });
}
