/* Vector loops over the dense arrays of the CPU's loops: prefetching, widening 16-bit floats, and
 * storing.
 *
 * A function named `_as` is inlined with its dtype and flags as constants. The one after it chooses
 * among those copies, so that no inner loop tests them. */
#pragma once

#include <ext_tensor/pointwise_loop.h>
#include <ext_tensor/simd.h>

#include "base/cpu.h"

/* A body takes elements in groups of this many. */
enum { GROUP_LENGTH = EXT_POINTWISE_LANES };

EXT_INLINE void prefetch(const char *from, int64_t bytes) {
  for (const char *end = from + bytes; from < end; from += CACHE_LINE) __builtin_prefetch(from);
}

/* Like prefetch, in fewer instructions, but it may ask for up to three cache lines more. */
EXT_INLINE void prefetch_by_fours(const char *from, int64_t bytes) {
  const char *end = from + bytes;
  do {
    for (int64_t i = 0; i < 4; i++) __builtin_prefetch(from + i * CACHE_LINE);
    from += 4 * (int64_t)CACHE_LINE;
  } while (from < end);
}

EXT_INLINE void widen_as(ext_dtype dtype, void *to, const void *from, int64_t count) {
  for (int64_t group = 0; group < count; group += GROUP_LENGTH) {
#pragma GCC unroll 8
    for (int64_t i = 0; i < GROUP_LENGTH; i += EXT_F32_LANES) {
      ext_f32v_store(to, EXT_FLOAT32, group + i, EXT_F32_LANES,
                     ext_f32v_load(from, dtype, group + i, EXT_F32_LANES));
    }
  }
}

/* Converts `count` 16-bit floats to float32, rounding the count up to whole groups. */
EXT_INLINE void widen_array(ext_dtype dtype, void *to, const void *from, int64_t count) {
  if (dtype == EXT_FLOAT16) {
    widen_as(EXT_FLOAT16, to, from, count);
  } else {
    widen_as(EXT_BFLOAT16, to, from, count);
  }
}

EXT_INLINE void store_vector(bool bypasses_cache, char *to, ext_u32v vector) {
  if (bypasses_cache) {
    ext_vector_stream(to, vector);
  } else {
    memcpy(to, &vector, sizeof vector);
  }
}

/* Stores `lines` cache lines. When it narrows, each vector that is stored comes from two of
 * floats. */
EXT_INLINE void store_lines(ext_dtype half_dtype, bool bypasses_cache, char *to, const char *from,
                            int lines) {
  const int64_t lanes = EXT_F32_LANES;
#pragma GCC unroll 16
  for (int64_t i = 0; i < lines * CACHE_LINE / EXT_VECTOR_BYTES; i++) {
    ext_f32v first = ext_f32v_load(from, EXT_FLOAT32, (half_dtype ? 2 * i : i) * lanes, lanes);
    store_vector(bypasses_cache, to + i * EXT_VECTOR_BYTES,
                 half_dtype ? ext_f32v_narrow_pair(
                                  half_dtype, first,
                                  ext_f32v_load(from, EXT_FLOAT32, (2 * i + 1) * lanes, lanes))
                            : (ext_u32v)first);
  }
}

EXT_INLINE void store_as(ext_dtype half_dtype, bool bypasses_cache, char *to, const char *from,
                         int64_t bytes) {
  const int64_t line = CACHE_LINE, lines = half_dtype ? 2 : 4, widening = half_dtype ? 2 : 1;
  for (; bytes >= lines * line;
       bytes -= lines * line, to += lines * line, from += widening * lines * line)
    store_lines(half_dtype, bypasses_cache, to, from, (int)lines);
#pragma GCC unroll 1
  for (; bytes > 0; bytes -= line, to += line, from += widening * line)
    store_lines(half_dtype, bypasses_cache, to, from, 1);
}

EXT_INLINE void store_narrowed(ext_dtype half_dtype, bool bypasses_cache, char *to,
                               const char *from, int64_t bytes) {
  if (!half_dtype) {
    store_as(EXT_NO_DTYPE, bypasses_cache, to, from, bytes);
  } else if (half_dtype == EXT_FLOAT16) {
    store_as(EXT_FLOAT16, bypasses_cache, to, from, bytes);
  } else {
    store_as(EXT_BFLOAT16, bypasses_cache, to, from, bytes);
  }
}

/* Stores `bytes` at `to`, rounded up to whole cache lines. Unless `half_dtype` is 0, `from` holds
 * float32, which is narrowed to that dtype. With `bypasses_cache`, `to` must be aligned to a
 * line. */
EXT_INLINE void store_array(ext_dtype half_dtype, bool bypasses_cache, char *to, const char *from,
                            int64_t bytes) {
  if (bypasses_cache) {
    store_narrowed(half_dtype, true, to, from, bytes);
  } else {
    store_narrowed(half_dtype, false, to, from, bytes);
  }
}
