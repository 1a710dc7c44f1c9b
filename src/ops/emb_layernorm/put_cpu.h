/* Writes rows of a result, past the cache if it is large. That saves reading each line first. */
#pragma once

#include <ext_tensor/simd.h>

enum {
  LINE_BYTES = 64,
  BYPASS_BYTES = 1 << 23, /* a larger result would leave the cache before it is read */
};

EXT_INLINE void put_plainly(char *to, const char *from, int64_t begin, int64_t end) {
  if (begin == end) return;
  if (from) {
    memcpy(to + begin, from + begin, (size_t)(end - begin));
  } else {
    memset(to + begin, 0, (size_t)(end - begin));
  }
}

/* Copies, or clears if `from` is NULL. The thread must call finish_puts after its last. */
EXT_INLINE void put_bytes(char *to, const void *from, int64_t bytes, bool bypass_cache) {
  int64_t done = 0;
#ifdef __x86_64__
  int64_t head = (int64_t)(-(uintptr_t)to % LINE_BYTES);
  if (bypass_cache && head <= bytes) {
    put_plainly(to, from, 0, head);
    for (done = head; done + LINE_BYTES <= bytes; done += LINE_BYTES) {
      __m128i parts[LINE_BYTES / sizeof(__m128i)] = {{0}};
      for (size_t i = 0; i < LINE_BYTES / sizeof(__m128i); i++) {
        if (from) parts[i] = _mm_loadu_si128((const __m128i *)((const char *)from + done) + i);
        _mm_stream_si128((__m128i *)(to + done) + i, parts[i]);
      }
    }
  }
#endif
  (void)bypass_cache;
  put_plainly(to, from, done, bytes);
}

static inline void finish_puts(void) {
#ifdef __x86_64__
  _mm_sfence();
#endif
}
