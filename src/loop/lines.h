/* Passes over dense arrays on the CPU, in whole cache lines: prefetching, widening and storing. */
#pragma once

#include <ext_tensor/pointwise_loop.h>
#include <ext_tensor/simd.h>

#include "base/cpu.h"

enum { LANES = EXT_POINTWISE_LANES };

EXT_INLINE void prefetch(const char *from, int64_t bytes) {
  for (const char *end = from + bytes; from < end; from += CACHE_LINE) __builtin_prefetch(from);
}

/* In fewer instructions, but up to three lines more. */
EXT_INLINE void prefetch_by_fours(const char *from, int64_t bytes) {
  const char *end = from + bytes;
  do {
    for (int64_t i = 0; i < 4; i++) __builtin_prefetch(from + i * CACHE_LINE);
    from += 4 * (int64_t)CACHE_LINE;
  } while (from < end);
}

EXT_INLINE void widen_as(ext_dtype dtype, void *to, const void *from, int64_t count) {
  for (int64_t group = 0; group < count; group += LANES) {
#pragma GCC unroll 8
    for (int64_t i = 0; i < LANES; i += EXT_F32_LANES) {
      ext_f32v_store(to, EXT_FLOAT32, group + i, EXT_F32_LANES,
                     ext_f32v_load(from, dtype, group + i, EXT_F32_LANES));
    }
  }
}

EXT_INLINE void widen(ext_dtype dtype, void *to, const void *from, int64_t count) {
  if (dtype == EXT_FLOAT16) {
    widen_as(EXT_FLOAT16, to, from, count);
  } else {
    widen_as(EXT_BFLOAT16, to, from, count);
  }
}

EXT_INLINE void put(bool streams, char *to, ext_u32v vector) {
  if (streams) {
    ext_vector_stream(to, vector);
  } else {
    memcpy(to, &vector, sizeof vector);
  }
}

EXT_INLINE void store_lines(ext_dtype half, bool streams, char *to, const char *from, int lines) {
  const int64_t lanes = EXT_F32_LANES;
#pragma GCC unroll 16
  for (int64_t i = 0; i < lines * CACHE_LINE / EXT_VECTOR_BYTES; i++) {
    ext_f32v first = ext_f32v_load(from, EXT_FLOAT32, (half ? 2 * i : i) * lanes, lanes);
    put(streams, to + i * EXT_VECTOR_BYTES,
        half ? ext_f32v_narrow_pair(half, first,
                                    ext_f32v_load(from, EXT_FLOAT32, (2 * i + 1) * lanes, lanes))
             : (ext_u32v)first);
  }
}

EXT_INLINE void store_as(ext_dtype half, bool streams, char *to, const char *from, int64_t bytes) {
  const int64_t line = CACHE_LINE, lines = half ? 2 : 4, widening = half ? 2 : 1;
  for (; bytes >= lines * line;
       bytes -= lines * line, to += lines * line, from += widening * lines * line)
    store_lines(half, streams, to, from, (int)lines);
#pragma GCC unroll 1
  for (; bytes > 0; bytes -= line, to += line, from += widening * line)
    store_lines(half, streams, to, from, 1);
}

EXT_INLINE void store_narrowed(ext_dtype half, bool streams, char *to, const char *from,
                               int64_t bytes) {
  if (!half) {
    store_as(EXT_NO_DTYPE, streams, to, from, bytes);
  } else if (half == EXT_FLOAT16) {
    store_as(EXT_FLOAT16, streams, to, from, bytes);
  } else {
    store_as(EXT_BFLOAT16, streams, to, from, bytes);
  }
}

/* Stores the cache lines that hold `bytes`. Unless `half` is 0, it narrows floats to that. */
EXT_INLINE void store(ext_dtype half, bool streams, char *to, const char *from, int64_t bytes) {
  if (streams) {
    store_narrowed(half, true, to, from, bytes);
  } else {
    store_narrowed(half, false, to, from, bytes);
  }
}
