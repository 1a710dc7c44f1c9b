/* The CPU kernel of quantized_elementwise. */
#include <ext_tensor/pointwise_cpu.h>

#include "arithmetic.h"

/* Compilers don't find the instructions that widen, round and saturate, so AVX2 and AVX-512 get
 * intrinsics. The portable version is below. */
#ifdef __AVX2__

/* Loads a vector of floats, from float32 or from int8. */
EXT_INLINE ext_f32v load(bool is_float, const void *array, int64_t index) {
  if (is_float) return ext_f32v_load(array, EXT_FLOAT32, index, EXT_F32_LANES);
  const __m128i *bytes = (const __m128i *)((const int8_t *)array + index);
#ifdef __AVX512F__
  return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(bytes)));
#else
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(bytes)));
#endif
}

/* Rounds and clamps four vectors of floats to one of int8. A value that no int32 holds would
 * convert to the most negative, so NaN is first made 0, and large values 127. The saturating packs
 * work within each 16 bytes, so a permute puts the results back in order. */
EXT_INLINE void store(int8_t *to, const ext_f32v *values) {
#ifdef __AVX512F__
  __m512i whole[4];
  for (int i = 0; i < 4; i++) {
    whole[i] = _mm512_maskz_cvtps_epi32(_mm512_cmp_ps_mask(values[i], values[i], _CMP_ORD_Q),
                                        _mm512_min_ps(values[i], _mm512_set1_ps(127)));
  }
  __m512i bytes = _mm512_packs_epi16(_mm512_packs_epi32(whole[0], whole[1]),
                                     _mm512_packs_epi32(whole[2], whole[3]));
  __m512i order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
  _mm512_storeu_si512(to, _mm512_permutexvar_epi32(order, bytes));
#else
  __m256i whole[4];
  for (int i = 0; i < 4; i++) {
    whole[i] = _mm256_cvtps_epi32(_mm256_and_ps(_mm256_cmp_ps(values[i], values[i], _CMP_ORD_Q),
                                                _mm256_min_ps(values[i], _mm256_set1_ps(127))));
  }
  __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32(whole[0], whole[1]),
                                     _mm256_packs_epi32(whole[2], whole[3]));
  __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
  _mm256_storeu_si256((__m256i *)to, _mm256_permutevar8x32_epi32(bytes, order));
#endif
}

EXT_INLINE void apply(binary_fn fn, bool y_is_float, quantized_scales scales, int64_t count,
                      int8_t *out, const int8_t *x, const void *y) {
  for (int64_t start = 0; start < count; start += EXT_VECTOR_BYTES) {
    ext_f32v results[4];
#pragma GCC unroll 4
    for (int64_t k = 0; k < 4; k++) {
      int64_t index = start + k * EXT_F32_LANES;
      ext_f32v a = load(false, x, index) * scales.x, b = load(y_is_float, y, index) * scales.y;
      float as[EXT_F32_LANES], bs[EXT_F32_LANES];
      memcpy(as, &a, sizeof a);
      memcpy(bs, &b, sizeof b);
#pragma omp simd
      for (int i = 0; i < EXT_F32_LANES; i++) as[i] = apply_float(fn, as[i], bs[i]);
      results[k] = load(true, as, 0) * scales.inverse_out;
    }
    store(out + start, results);
  }
}

#else

EXT_INLINE void apply(binary_fn fn, bool y_is_float, quantized_scales scales, int64_t count,
                      int8_t *out, const int8_t *x, const void *y) {
#pragma omp simd
  for (int64_t i = 0; i < count; i++) {
    out[i] = apply_quantized(fn, scales, x[i],
                             y_is_float ? ((const float *)y)[i] : (float)((const int8_t *)y)[i]);
  }
}

#endif

#define BODY(fn, name, y_is_float)                                                              \
  static ext_status fn##_##name(int64_t groups, void *out, const void *const *in,               \
                                const void *scales) {                                           \
    apply(fn, y_is_float, *(const quantized_scales *)scales, groups * EXT_POINTWISE_LANES, out, \
          in[0], in[1]);                                                                        \
    return EXT_OK;                                                                              \
  }
#define BODY_NAME(fn, name) [fn] = {.computing = fn##_##name},

/* clang-format off */
ALL_FNS(BODY, int8_y, false)
ALL_FNS(BODY, float_y, true)
/* clang-format on */

ext_status EXT_ISA_NAME(quantized_cpu)(ext_call *call, binary_fn fn, quantized_scales scales) {
  static const ext_pointwise_bodies int8_y[] = {ALL_FNS(BODY_NAME, int8_y)};
  static const ext_pointwise_bodies float_y[] = {ALL_FNS(BODY_NAME, float_y)};
  bool y_is_float = ext_tensor_dtype(ext_input(call, "y")) == EXT_FLOAT32;
  return ext_pointwise_cpu(call, (y_is_float ? float_y : int8_y)[fn], &scales);
}
