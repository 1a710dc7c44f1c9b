/* What the fuzzers share. */
#pragma once

#include <ext_tensor.h>
#include <stdlib.h>
#include <string.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

/* An input may ask for any size. Past this one it is out of memory, which is a fair answer. */
EXT_API const char *__asan_default_options(void);
const char *__asan_default_options(void) {
  return "allocator_may_return_null=1:max_allocation_size_mb=32";
}

#define REQUIRE(condition)                                                                     \
  do {                                                                                         \
    if (condition) break;                                                                      \
    fprintf(stderr, "%s:%d: not %s (%s)\n", __FILE__, __LINE__, #condition, ext_last_error()); \
    abort();                                                                                   \
  } while (0)

/* The rest of an input, which goes on as zeros. */
typedef struct stream {
  const uint8_t *at, *end;
} stream;

static inline int next_byte(stream *s) { return s->at < s->end ? *s->at++ : 0; }

/* Mostly from -7 to 119, but at times any number. */
static inline int64_t next_number(stream *s) {
  int first = next_byte(s);
  if (first < 120) return first;
  if (first < 128) return 120 - first;
  if (first < 192) return (int64_t)((UINT64_C(1) << (first - 128)) - (uint64_t)(next_byte(s) % 3));
  uint64_t bits = 0;
  for (int i = 0; i < 8; i++) bits = bits << 8 | (uint64_t)next_byte(s);
  return (int64_t)bits;
}
