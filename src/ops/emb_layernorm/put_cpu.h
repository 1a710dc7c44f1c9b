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

/* Copies, or clears if `from` is NULL. The thread must call ext_finish_streaming after its last. */
EXT_INLINE void put_bytes(char *to, const void *from, int64_t bytes, bool bypass_cache) {
  int64_t head = (int64_t)(-(uintptr_t)to % LINE_BYTES), done = 0;
  if (bypass_cache && head <= bytes) {
    put_plainly(to, from, 0, head);
    for (done = head; done < bytes - (bytes - head) % LINE_BYTES; done += EXT_VECTOR_BYTES) {
      ext_u32v vector = {0};
      if (from) memcpy(&vector, (const char *)from + done, sizeof vector);
      ext_vector_stream(to + done, vector);
    }
  }
  put_plainly(to, from, done, bytes);
}
