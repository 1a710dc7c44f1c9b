/* A thin SIMD layer for CPU kernels. A vector is as wide as the instruction set that the file is
 * compiled for (see isa.h), and its types take C's operators. This doubles a float16 array:
 *
 *   for (int64_t i = 0; i < size; i += EXT_F32_LANES) {
 *     int64_t count = ext_min(size - i, EXT_F32_LANES);
 *     ext_f32v_store(y, EXT_FLOAT16, i, count, 2 * ext_f32v_load(x, EXT_FLOAT16, i, count));
 *   }
 *
 * Loads and stores convert from and to the array's dtype, and need no more than an element's
 * alignment. They touch exactly `count` elements, from `index` on, and the other lanes load as 0.
 * For speed, pass `dtype` as a constant, and `count` too in a loop over whole vectors. Names that
 * end in `_` are internal. */
#ifndef EXT_TENSOR_SIMD_H
#define EXT_TENSOR_SIMD_H

#include <ext_tensor/isa.h>
#include <ext_tensor/numeric.h>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#if defined(__AVX512F__)
#define EXT_VECTOR_BYTES 64
#elif defined(__AVX2__)
#define EXT_VECTOR_BYTES 32
#else
#define EXT_VECTOR_BYTES 16
#endif

enum { EXT_F32_LANES = EXT_VECTOR_BYTES / 4, EXT_F64_LANES = EXT_VECTOR_BYTES / 8 };

typedef float ext_f32v __attribute__((vector_size(EXT_VECTOR_BYTES)));
typedef double ext_f64v __attribute__((vector_size(EXT_VECTOR_BYTES)));
typedef uint32_t ext_u32v __attribute__((vector_size(EXT_VECTOR_BYTES)));

/* As many 16-bit floats as an ext_f32v has lanes. */
typedef uint16_t ext_halfv_ __attribute__((vector_size(EXT_VECTOR_BYTES / 2)));

EXT_INLINE ext_f32v ext_f32v_widen_(ext_dtype dtype, ext_halfv_ half) {
#if defined(__AVX512F__)
  if (dtype == EXT_FLOAT16) return _mm512_cvtph_ps((__m256i)half);
  return (ext_f32v)_mm512_slli_epi32(_mm512_cvtepu16_epi32((__m256i)half), 16);
#elif defined(__AVX2__)
  if (dtype == EXT_FLOAT16) return _mm256_cvtph_ps((__m128i)half);
  return (ext_f32v)_mm256_slli_epi32(_mm256_cvtepu16_epi32((__m128i)half), 16);
#else
  ext_u32v codes = __builtin_convertvector(half, ext_u32v);
  if (dtype == EXT_BFLOAT16) return (ext_f32v)(codes << 16);
  ext_f32v wide;
#pragma omp simd
  for (int i = 0; i < EXT_F32_LANES; i++)
    wide[i] = ext_minifloat_decode_(ext_float16_format_(), codes[i]);
  return wide;
#endif
}

/* Rounds to bfloat16, to nearest with ties to even, and leaves it in the top 16 bits of each lane.
 * A NaN becomes all ones, which is still a NaN. */
EXT_INLINE ext_u32v ext_f32v_round_to_top_(ext_f32v wide) {
  ext_u32v bits = (ext_u32v)wide;
  return (bits + 0x7fff + ((bits >> 16) & 1)) | (ext_u32v)(wide != wide);
}

EXT_INLINE ext_halfv_ ext_f32v_narrow_(ext_dtype dtype, ext_f32v wide) {
  ext_u32v codes;
  if (dtype == EXT_BFLOAT16) {
    codes = ext_f32v_round_to_top_(wide) >> 16;
  } else {
#if defined(__AVX512F__)
    return (ext_halfv_)_mm512_cvtps_ph(wide, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
    return (ext_halfv_)_mm256_cvtps_ph(wide, _MM_FROUND_TO_NEAREST_INT);
#else
#pragma omp simd
    for (int i = 0; i < EXT_F32_LANES; i++)
      codes[i] = ext_minifloat_encode_(ext_float16_format_(), wide[i]);
#endif
  }
#if EXT_VECTOR_BYTES == 32
  return (ext_halfv_)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)codes),
                                      _mm256_extracti128_si256((__m256i)codes, 1));
#else
  return __builtin_convertvector(codes, ext_halfv_);
#endif
}

/* Rounds two vectors to float16 or bfloat16. The result holds `first` and then `second`, ready to
 * be stored as one vector. */
EXT_INLINE ext_u32v ext_f32v_narrow_pair(ext_dtype dtype, ext_f32v first, ext_f32v second) {
#if defined(__AVX2__)
  if (dtype == EXT_BFLOAT16) {
    ext_u32v a = ext_f32v_round_to_top_(first) >> 16, b = ext_f32v_round_to_top_(second) >> 16;
#if defined(__AVX512F__)
    return (ext_u32v)_mm512_permutexvar_epi64(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7),
                                              _mm512_packus_epi32((__m512i)a, (__m512i)b));
#else
    return (ext_u32v)_mm256_permute4x64_epi64(_mm256_packus_epi32((__m256i)a, (__m256i)b), 0xd8);
#endif
  }
#endif
  ext_halfv_ low = ext_f32v_narrow_(dtype, first), high = ext_f32v_narrow_(dtype, second);
#if defined(__AVX512F__)
  return (ext_u32v)_mm512_inserti64x4(_mm512_castsi256_si512((__m256i)low), (__m256i)high, 1);
#elif defined(__AVX2__)
  return (ext_u32v)_mm256_set_m128i((__m128i)high, (__m128i)low);
#else
  ext_u32v both;
  memcpy(&both, &low, sizeof low);
  memcpy((char *)&both + sizeof low, &high, sizeof high);
  return both;
#endif
}

/* These two load and store the first `bytes` of a vector, which must be less than all of it. */
EXT_INLINE ext_u32v ext_vector_load_part_(const void *from, int64_t bytes) {
#if defined(__AVX512F__)
  return (ext_u32v)_mm512_maskz_loadu_epi8((UINT64_C(1) << bytes) - 1, from);
#else
#if defined(__AVX2__)
  if (bytes % 4 == 0) {
    ext_u32v wanted = (ext_u32v)((ext_u32v){0, 4, 8, 12, 16, 20, 24, 28} < (uint32_t)bytes);
    return (ext_u32v)_mm256_maskload_epi32((const int *)from, (__m256i)wanted);
  }
#endif
  ext_u32v vector = {0};
  memcpy(&vector, from, (size_t)bytes);
  return vector;
#endif
}

EXT_INLINE void ext_vector_store_part_(void *to, int64_t bytes, ext_u32v vector) {
#if defined(__AVX512F__)
  _mm512_mask_storeu_epi8(to, (UINT64_C(1) << bytes) - 1, (__m512i)vector);
#else
  memcpy(to, &vector, (size_t)bytes);
#endif
}

/* A non-temporal store. It bypasses the cache, which saves reading a line that is overwritten
 * whole. `to` must be aligned to a vector, and the thread must call ext_finish_streaming after its
 * last. */
EXT_INLINE void ext_vector_stream(void *to, ext_u32v vector) {
#if defined(__AVX512F__)
  _mm512_stream_si512((__m512i *)to, (__m512i)vector);
#elif defined(__AVX2__)
  _mm256_stream_si256((__m256i *)to, (__m256i)vector);
#elif defined(__x86_64__)
  _mm_stream_si128((__m128i *)to, (__m128i)vector);
#else
  memcpy(to, &vector, sizeof vector);
#endif
}

/* Orders this thread's non-temporal stores before any stores that follow. */
EXT_INLINE void ext_finish_streaming(void) {
#ifdef __x86_64__
  _mm_sfence();
#endif
}

/* For float32, float16 and bfloat16 arrays. */
EXT_INLINE ext_f32v ext_f32v_load(const void *array, ext_dtype dtype, int64_t index,
                                  int64_t count) {
  int64_t size = dtype == EXT_FLOAT32 ? 4 : 2;
  const void *from = (const char *)array + index * size;
  ext_u32v part;
  if (count < EXT_F32_LANES) {
    part = ext_vector_load_part_(from, count * size);
    from = &part;
  }
  if (dtype == EXT_FLOAT32) {
    ext_f32v wide;
    memcpy(&wide, from, sizeof wide);
    return wide;
  }
  ext_halfv_ half;
  memcpy(&half, from, sizeof half);
  return ext_f32v_widen_(dtype, half);
}

EXT_INLINE void ext_f32v_store(void *array, ext_dtype dtype, int64_t index, int64_t count,
                               ext_f32v value) {
  if (dtype == EXT_FLOAT32) {
    float *to = (float *)array + index;
    if (count < EXT_F32_LANES) {
      ext_vector_store_part_(to, count * 4, (ext_u32v)value);
    } else {
      memcpy(to, &value, sizeof value);
    }
    return;
  }
  uint16_t *to = (uint16_t *)array + index;
  ext_halfv_ half = ext_f32v_narrow_(dtype, value);
  if (count < EXT_F32_LANES) {
    ext_u32v part = {0};
    memcpy(&part, &half, sizeof half);
    ext_vector_store_part_(to, count * 2, part);
  } else {
    memcpy(to, &half, sizeof half);
  }
}

/* For float64 arrays, and for loading float32 ones. */
EXT_INLINE ext_f64v ext_f64v_load(const void *array, ext_dtype dtype, int64_t index,
                                  int64_t count) {
  ext_f64v value = {0};
  if (dtype == EXT_FLOAT32) {
    for (int i = 0; i < EXT_F64_LANES && i < count; i++)
      value[i] = ((const float *)array)[index + i];
  } else if (count < EXT_F64_LANES) {
    value = (ext_f64v)ext_vector_load_part_((const double *)array + index, count * 8);
  } else {
    memcpy(&value, (const double *)array + index, sizeof value);
  }
  return value;
}

EXT_INLINE void ext_f64v_store(void *array, ext_dtype dtype, int64_t index, int64_t count,
                               ext_f64v value) {
  (void)dtype; /* there so that generic code can call either store */
  if (count < EXT_F64_LANES) {
    ext_vector_store_part_((double *)array + index, count * 8, (ext_u32v)value);
  } else {
    memcpy((double *)array + index, &value, sizeof value);
  }
}

/* `mask ? a : b` for each lane, where `mask` is a comparison of vectors. For any of the vector
 * types. */
#define EXT_VECTOR_SELECT(mask, a, b) \
  ((__typeof__(a))(((ext_u32v)(mask) & (ext_u32v)(a)) | (~(ext_u32v)(mask) & (ext_u32v)(b))))

#endif
