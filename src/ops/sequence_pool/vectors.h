/* What the CPU's pools and their gradients share of vectors. */
#pragma once

#include "../generic_cpu.h"
#include "tasks.h"

enum {
  SHORT_BYTES = 64,  /* the widest vector */
  MAX_DOUBLINGS = 4, /* of one element, to fill it */
};

/* Each word's place in a vector. */
EXT_INLINE ext_u32v word_numbers(void) {
  static const uint32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  ext_u32v words;
  memcpy(&words, numbers, sizeof words);
  return words;
}

/* Word i of the result is word from[i], counted round the vector. */
EXT_INLINE ext_u32v permute(ext_u32v words, ext_u32v from) {
#if defined(__AVX512F__)
  return (ext_u32v)_mm512_permutexvar_epi32((__m512i)from, (__m512i)words);
#elif defined(__AVX2__)
  return (ext_u32v)_mm256_permutevar8x32_epi32((__m256i)words, (__m256i)from);
#else
  from %= 4;
  return (ext_u32v){words[from[0]], words[from[1]], words[from[2]], words[from[3]]};
#endif
}

/* Rows of x so narrow that a vector holds some whole. It takes 2^`doublings` at a time, and halving
 * that many times leaves their result in the first. */
typedef struct folding {
  int doublings;
  int64_t row_words;
  int64_t roomy_rows; /* from any of these a whole vector may be read; none if wide or looked up */
  ext_u32v halves[MAX_DOUBLINGS]; /* each brings down the rows 2^i further on */
} folding;

EXT_INLINE folding folding_of(const pool_task *t, int64_t lanes) {
  int64_t stride = t->slot->ids ? lanes + 1 : t->slot->stride; /* looked-up rows lie apart */
  folding f = {.row_words = stride * (EXT_F32_LANES / lanes)};
  if (stride <= lanes) f.roomy_rows = t->slot->rows - ext_ceil_div(lanes, stride);
  while (stride << (f.doublings + 1) <= lanes && 1 << f.doublings < t->longest) f.doublings++;
  for (int i = 0; i < MAX_DOUBLINGS; i++)
    f.halves[i] = word_numbers() + ((uint32_t)f.row_words << i);
  return f;
}

/* All ones in the first `rows` of a vector, and zeros after. */
EXT_INLINE ext_u32v first_rows(const folding *f, int64_t rows) {
  typedef int32_t signed_words __attribute__((vector_size(EXT_VECTOR_BYTES))); /* AVX2's compare */
  return (ext_u32v)((signed_words)word_numbers() < (int32_t)(rows * f->row_words));
}

/* Copies from `unit` to twice as many bytes, in two moves that may overlap. */
EXT_INLINE void copy_ends(char *to, const char *from, size_t bytes, size_t unit) {
  memcpy(to, from, unit);
  memcpy(to + bytes - unit, from + bytes - unit, unit);
}

/* Copies 2 to SHORT_BYTES, for which a call or a masked store would cost more than the copy. */
EXT_INLINE void copy_short(char *to, const char *from, size_t bytes) {
  if (bytes < 8) {
    bytes < 4 ? copy_ends(to, from, 2, 2) : copy_ends(to, from, bytes, 4);
  } else if (bytes < 32) {
    bytes < 16 ? copy_ends(to, from, bytes, 8) : copy_ends(to, from, bytes, 16);
  } else {
    copy_ends(to, from, bytes, 32);
  }
}
