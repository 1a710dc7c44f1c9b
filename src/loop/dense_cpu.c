/* Runs a body straight over small dense arrays: the whole groups where they lie, and then the last
 * few elements through buffers that pad them to a group. */
#include <ext_tensor/numeric.h>

#include "base/cpu.h"
#include "loop/dense.h"

enum { GROUP_LENGTH = EXT_POINTWISE_LANES, GROUP_BYTES = GROUP_LENGTH * sizeof(ext_complex128) };

EXT_INLINE void fill_group(size_t bytes, char *restrict group, const char *restrict element) {
  for (size_t i = 0; i < GROUP_LENGTH; i++) memcpy(group + i * bytes, element, bytes);
}

/* Fills a group with the `count` elements of a tail, and the rest of it with copies of the first.
 * Padding with real values means that a body meets no bad value, such as a zero divisor, that the
 * tensor lacks. */
static void pad_tail(char *restrict group, const char *restrict tail, int64_t count, int bytes) {
  switch (bytes) {
    case 1: fill_group(1, group, tail); break;
    case 2: fill_group(2, group, tail); break;
    case 4: fill_group(4, group, tail); break;
    case 8: fill_group(8, group, tail); break;
    default: fill_group(16, group, tail);
  }
  memcpy(group, tail, (size_t)(count * bytes));
}

ext_status EXT_ISA_NAME(dense_loop_run)(dense_loop *loop, ext_pointwise_body *body,
                                        const void *context) {
  int64_t count = loop->size & (GROUP_LENGTH - 1), done = loop->size - count;
  if (done > 0) EXT_TRY(body(done / GROUP_LENGTH, loop->output, loop->inputs, context));
  if (count == 0) return EXT_OK;

  _Alignas(CACHE_LINE) char results[GROUP_BYTES], groups[EXT_POINTWISE_MAX_INPUTS][GROUP_BYTES];
  for (int i = 0; i < loop->input_count; i++) {
    int bytes = loop->input_bytes[i];
    pad_tail(groups[i], (const char *)loop->inputs[i] + done * bytes, count, bytes);
    loop->inputs[i] = groups[i];
  }
  EXT_TRY(body(1, results, loop->inputs, context));
  memcpy(loop->output + done * loop->output_bytes, results, (size_t)(count * loop->output_bytes));
  return EXT_OK;
}
