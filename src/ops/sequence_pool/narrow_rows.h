/* SIMD helpers for rows that are narrower than a vector, in the CPU's pools and their gradients.
 *
 * One such row would leave most lanes idle, so several are loaded at once. When a sequence ends,
 * the vector is *folded*: its upper rows are moved down and combined with the lower ones, until the
 * first holds the result. With rows of two columns in eight lanes:
 *
 *   loaded     a0 a1  b0 b1  c0 c1  d0 d1
 *   fold 1     a+c    b+d
 *   fold 2     a+b+c+d
 *
 * A *word* here is 32 bits of a vector, so a double takes two. */
#pragma once

#include "../generic_cpu.h"
#include "cpu_tasks.h"

enum {
  MAX_VECTOR_BYTES = 64, /* the size of the widest vector, AVX-512's */
  MAX_FOLDS = 4,         /* a vector holds at most 2^4 rows, of one float each */
};

/* The vector 0, 1, 2, and so on. */
EXT_INLINE ext_u32v word_indices(void) {
  static const uint32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  ext_u32v words;
  memcpy(&words, numbers, sizeof words);
  return words;
}

/* Word i of the result is word from[i] of `words`. Indices wrap round at the end of the vector. */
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

/* How a task's rows lie in a vector, which holds 2^`folds` of them. */
typedef struct folding {
  int folds;
  int64_t row_words; /* from the start of one row to that of the next */
  /* A whole vector can be read from any row before this one without passing the end of x. It is 0
   * if rows are wider than a vector or are looked up, and then nothing is folded. */
  int64_t vector_safe_rows;
  ext_u32v moves_down[MAX_FOLDS]; /* permutation i moves each row down by 2^i rows */
} folding;

/* Plans the folding for vectors of `lanes` elements. A vector takes no more rows than the longest
 * sequence needs. */
EXT_INLINE folding plan_folding(const pool_task *task, int64_t lanes) {
  /* Looked-up rows are not adjacent in memory, so they count as too wide. */
  int64_t stride = task->slot->ids ? lanes + 1 : task->slot->stride;
  folding fold = {.row_words = stride * (EXT_F32_LANES / lanes)};
  if (stride <= lanes) fold.vector_safe_rows = task->slot->rows - ext_ceil_div(lanes, stride);
  while (stride << (fold.folds + 1) <= lanes && 1 << fold.folds < task->longest) fold.folds++;
  for (int i = 0; i < MAX_FOLDS; i++)
    fold.moves_down[i] = word_indices() + ((uint32_t)fold.row_words << i);
  return fold;
}

/* A mask that selects the first `rows` rows of a vector. */
EXT_INLINE ext_u32v mask_of_first_rows(const folding *fold, int64_t rows) {
  /* AVX2 compares only signed integers. */
  typedef int32_t signed_words __attribute__((vector_size(EXT_VECTOR_BYTES)));
  return (ext_u32v)((signed_words)word_indices() < (int32_t)(rows * fold->row_words));
}

/* Copies `bytes`, which is from `unit` to twice that, in two moves that may overlap. */
EXT_INLINE void copy_ends(char *to, const char *from, size_t bytes, size_t unit) {
  memcpy(to, from, unit);
  memcpy(to + bytes - unit, from + bytes - unit, unit);
}

/* Copies from 2 to MAX_VECTOR_BYTES bytes. A call of memcpy or a masked store would cost more than
 * the copy itself. */
EXT_INLINE void copy_short(char *to, const char *from, size_t bytes) {
  if (bytes < 8) {
    bytes < 4 ? copy_ends(to, from, 2, 2) : copy_ends(to, from, bytes, 4);
  } else if (bytes < 32) {
    bytes < 16 ? copy_ends(to, from, bytes, 8) : copy_ends(to, from, bytes, 16);
  } else {
    copy_ends(to, from, bytes, 32);
  }
}
