/* A short cut for casts between floats and integers with AVX2.
 *
 * AVX2 converts floats to and from no integer but int32, and doesn't saturate as it does so. The
 * exact casts are therefore scalar, or full of comparisons. But nearly all values fit an int32, so
 * these loops convert through one, and stop at the first block with a value that does not. */
#pragma once

#include <ext_tensor/detail/convert.h>
#include <ext_tensor/simd.h>

#ifdef __AVX2__

enum {
  INT32_LANES = 8,
  BLOCK_VECTORS = 4, /* of int32, which pack into one vector of bytes */
  BLOCK = BLOCK_VECTORS * INT32_LANES,
};

/* AVX2's shuffles and packing instructions work on each 128 bits by itself, so they leave the four
 * 64-bit parts of a result in the order 0, 2, 1, 3. This sorts them. */
EXT_INLINE __m256i in_order(__m256i parts) { return _mm256_permute4x64_epi64(parts, 0xd8); }

/* Eight values, truncated. Each that doesn't fit, and NaN, gives INT32_MIN. */
EXT_INLINE __m256i load_as_int32(ext_dtype from, const void *in) {
  const __m256i misfit = _mm256_set1_epi32(INT32_MIN);
  const float *floats = in;
  const double *doubles = in;
  if (from == EXT_FLOAT32) return _mm256_cvttps_epi32(_mm256_loadu_ps(floats));
  if (from == EXT_FLOAT64) {
    return _mm256_set_m128i(_mm256_cvttpd_epi32(_mm256_loadu_pd(doubles + 4)),
                            _mm256_cvttpd_epi32(_mm256_loadu_pd(doubles)));
  }
  if (from == EXT_INT32) return _mm256_loadu_si256(in);
  if (from == EXT_UINT32) return _mm256_min_epu32(_mm256_loadu_si256(in), misfit);
  __m256 first = _mm256_loadu_ps(floats), second = _mm256_loadu_ps(floats + 8);
  __m256i low = (__m256i)_mm256_shuffle_ps(first, second, 0x88),
          high = (__m256i)_mm256_shuffle_ps(first, second, 0xdd);
  if (from == EXT_UINT64) low = _mm256_min_epu32(low, misfit);
  __m256i fits = _mm256_cmpeq_epi32(high, _mm256_srai_epi32(low, 31));
  return in_order(_mm256_blendv_epi8(misfit, low, fits));
}

/* Whether every value fitted an int32. On the way to a 16-bit float it must also fit a float32
 * exactly, or it would be rounded twice. */
EXT_INLINE bool block_fits(ext_dtype to, const __m256i *block) {
  const int32_t excess_bits = to == EXT_FLOAT16 ? -(1 << 24) : INT32_MIN;
  __m256i sizes = _mm256_setzero_si256();
  for (int i = 0; i < BLOCK_VECTORS; i++) sizes |= _mm256_abs_epi32(block[i]);
  return _mm256_testz_si256(sizes, _mm256_set1_epi32(excess_bits));
}

/* The packing instructions saturate. */
EXT_INLINE void store_packed(ext_dtype to, __m256i *out, const __m256i *block) {
  __m256i shorts[2];
  for (int64_t i = 0; i < 2; i++) {
    shorts[i] = to == EXT_UINT16 ? _mm256_packus_epi32(block[2 * i], block[2 * i + 1])
                                 : _mm256_packs_epi32(block[2 * i], block[2 * i + 1]);
    if (ext_element_size_(to) == 2) _mm256_storeu_si256(out + i, in_order(shorts[i]));
  }
  if (ext_element_size_(to) == 2) return;
  __m256i bytes = to == EXT_UINT8 ? _mm256_packus_epi16(shorts[0], shorts[1])
                                  : _mm256_packs_epi16(shorts[0], shorts[1]);
  _mm256_storeu_si256(
      out, _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
}

EXT_INLINE __m256i widened(ext_dtype to, __m128i four) {
  return to == EXT_FLOAT64 ? (__m256i)_mm256_cvtepi32_pd(four) : _mm256_cvtepi32_epi64(four);
}

EXT_INLINE void store_block(ext_dtype to, __m256i *out, const __m256i *block) {
  const int size = ext_element_size_(ext_computing_dtype(to));
  if (size <= 2) {
    store_packed(to, out, block);
    return;
  }
  for (int64_t i = 0; i < BLOCK_VECTORS; i++) {
    __m256i eight = block[i];
    if (to == EXT_UINT32 || to == EXT_UINT64) eight = _mm256_max_epi32(eight, (__m256i){0});
    if (size == 4) {
      _mm256_storeu_si256(out + i,
                          ext_is_integral_(to) ? eight : (__m256i)_mm256_cvtepi32_ps(eight));
    } else {
      _mm256_storeu_si256(out + 2 * i, widened(to, _mm256_castsi256_si128(eight)));
      _mm256_storeu_si256(out + 2 * i + 1, widened(to, _mm256_extracti128_si256(eight, 1)));
    }
  }
}

EXT_INLINE bool gains_through_int32(ext_dtype to, ext_dtype from) {
  if (from == EXT_FLOAT32 || from == EXT_FLOAT64) return ext_is_integral_(to) && to != EXT_BOOL;
  if (to == EXT_FLOAT16) return true;
  /* AVX-512 converts these integers itself. */
  return EXT_VECTOR_BYTES == 32 && (to == EXT_FLOAT32 || to == EXT_FLOAT64) &&
         (from == EXT_UINT32 || from == EXT_INT64 || from == EXT_UINT64);
}

/* Casts the first of `count` elements, a multiple of BLOCK, and returns how many it did. */
EXT_INLINE int64_t cast_through_int32(ext_dtype to, char *out, ext_dtype from, const char *in,
                                      int64_t count) {
  if (!gains_through_int32(to, from)) return 0;
  for (int64_t done = 0; done < count; done += BLOCK) {
    __m256i block[BLOCK_VECTORS];
    for (int64_t i = 0; i < BLOCK_VECTORS; i++)
      block[i] = load_as_int32(from, in + (done + i * INT32_LANES) * ext_element_size_(from));
    if (!block_fits(to, block)) return done;
    store_block(to, (__m256i *)(out + done * ext_element_size_(ext_computing_dtype(to))), block);
  }
  return count;
}

#else
#define cast_through_int32(to, out, from, in, count) 0
#endif
