/* Gathers a strided operand's elements into a dense array, and scatters them back.
 *
 * Spans may be very short, such as the 3 channels of a pixel. So the inner loops step from one span
 * to the next, and copy each with a few moves of a constant size. A span then costs little more
 * than its loads and stores. */
#include "loop/cursor.h"

/* `count` spans of `bytes` each, and the bytes from each one's start to the next one's. */
typedef struct span_list {
  char *to;
  const char *from;
  int64_t to_step, from_step, bytes, count;
} span_list;

EXT_INLINE void copy_elements(int64_t size, char *restrict to, int64_t to_step,
                              const char *restrict from, int64_t from_step, int64_t count) {
  for (; count >= 8; count -= 8, to += 8 * to_step, from += 8 * from_step) {
#pragma GCC unroll 8
    for (int64_t i = 0; i < 8; i++) memcpy(to + i * to_step, from + i * from_step, (size_t)size);
  }
  for (int64_t i = 0; i < count; i++) memcpy(to + i * to_step, from + i * from_step, (size_t)size);
}

/* Copies every `stride`-th element. With a small constant stride, the compiler makes this whole
 * vector loads and shuffles. */
EXT_INLINE void take_every(int64_t stride, int64_t size, char *restrict to,
                           const char *restrict from, int64_t count) {
  for (int64_t i = 0; i < count; i++) memcpy(to + i * size, from + i * stride * size, (size_t)size);
}

/* For spans of exactly `size` bytes. Each branch makes a step a constant for the compiler. */
EXT_INLINE void copy_sized(int64_t size, span_list spans) {
  bool shuffles = spans.to_step == size && size <= 4;
  if (shuffles && spans.from_step == 2 * size) {
    take_every(2, size, spans.to, spans.from, spans.count);
  } else if (shuffles && spans.from_step == 3 * size) {
    take_every(3, size, spans.to, spans.from, spans.count);
  } else if (shuffles && spans.from_step == 4 * size) {
    take_every(4, size, spans.to, spans.from, spans.count);
  } else if (spans.to_step == size) {
    copy_elements(size, spans.to, size, spans.from, spans.from_step, spans.count);
  } else if (spans.from_step == size) {
    copy_elements(size, spans.to, spans.to_step, spans.from, size, spans.count);
  } else {
    copy_elements(size, spans.to, spans.to_step, spans.from, spans.from_step, spans.count);
  }
}

/* Copies spans of `width` to 2 * `width` bytes, each with two moves that may overlap: one from its
 * start, and one up to its end. */
EXT_INLINE void copy_overlapping(int64_t width, span_list spans) {
  if (spans.bytes == width) {
    copy_sized(width, spans);
    return;
  }
#pragma GCC unroll 4
  for (; spans.count > 0; spans.count--, spans.to += spans.to_step, spans.from += spans.from_step) {
    memcpy(spans.to, spans.from, (size_t)width);
    memcpy(spans.to + spans.bytes - width, spans.from + spans.bytes - width, (size_t)width);
  }
}

EXT_INLINE void copy_vector(char *to, const char *from) {
  ext_u32v vector;
  memcpy(&vector, from, sizeof vector);
  memcpy(to, &vector, sizeof vector);
}

void copy_spans(char *to, const char *from, int64_t to_step, int64_t from_step, int64_t bytes,
                int64_t count) {
  span_list spans = {to, from, to_step, from_step, bytes, count};
  if (spans.bytes >= EXT_VECTOR_BYTES) {
    int64_t last = spans.bytes - EXT_VECTOR_BYTES;
    for (; spans.count > 0;
         spans.count--, spans.to += spans.to_step, spans.from += spans.from_step) {
      for (int64_t i = 0; i < last; i += EXT_VECTOR_BYTES)
        copy_vector(spans.to + i, spans.from + i);
      copy_vector(spans.to + last, spans.from + last);
    }
    return;
  }
  /* Go by the largest power of two that fits in a span. */
  switch (63 - __builtin_clzll((uint64_t)spans.bytes)) {
    case 0: copy_overlapping(1, spans); break;
    case 1: copy_overlapping(2, spans); break;
    case 2: copy_overlapping(4, spans); break;
    case 3: copy_overlapping(8, spans); break;
    case 4: copy_overlapping(16, spans); break;
    default: copy_overlapping(32, spans);
  }
}

/* A vector full of one element of `size` bytes. */
EXT_INLINE ext_u32v broadcast(int64_t size, const char *element) {
  typedef uint8_t u8v __attribute__((vector_size(EXT_VECTOR_BYTES)));
  typedef uint16_t u16v __attribute__((vector_size(EXT_VECTOR_BYTES)));
  typedef uint64_t u64v __attribute__((vector_size(EXT_VECTOR_BYTES)));
  union {
    uint8_t u8;
    uint16_t u16;
    uint32_t u32;
    uint64_t u64;
  } bits;
  memcpy(&bits, element, (size_t)size);
  return size == 1   ? (ext_u32v)((u8v){0} + bits.u8)
         : size == 2 ? (ext_u32v)((u16v){0} + bits.u16)
         : size == 4 ? (ext_u32v){0} + bits.u32
                     : (ext_u32v)((u64v){0} + bits.u64);
}

/* Fills each span with one element. Stores may overrun a span's end, which is harmless since the
 * next span is written afterwards. */
EXT_INLINE void fill_sized(int64_t size, span_list spans) {
  if (spans.bytes <= 16) { /* wider stores would more often straddle two cache lines */
#pragma GCC unroll 4
    for (; spans.count > 0;
         spans.count--, spans.to += spans.to_step, spans.from += spans.from_step) {
      ext_u32v pattern = broadcast(size, spans.from);
      memcpy(spans.to, &pattern, 16);
    }
    return;
  }
  for (; spans.count > 0; spans.count--, spans.to += spans.to_step, spans.from += spans.from_step) {
    ext_u32v pattern = broadcast(size, spans.from);
    for (int64_t i = 0; i < spans.bytes; i += 2 * (int64_t)sizeof pattern) {
      memcpy(spans.to + i, &pattern, sizeof pattern);
      memcpy(spans.to + i + sizeof pattern, &pattern, sizeof pattern);
    }
  }
}

/* For elements of up to 8 bytes. */
EXT_INLINE void fill_spans(int64_t size, span_list spans) {
  switch (size) {
    case 1: fill_sized(1, spans); break;
    case 2: fill_sized(2, spans); break;
    case 4: fill_sized(4, spans); break;
    default: fill_sized(8, spans);
  }
}

void fill_span(char *to, const char *element, int64_t size, int64_t bytes) {
  if (size <= 8) {
    fill_spans(size, (span_list){to, element, 0, 0, bytes, 1});
    return;
  }
  ext_complex128 value;
  memcpy(&value, element, sizeof value);
  for (int64_t i = 0; i < bytes; i += sizeof value) memcpy(to + i, &value, sizeof value);
}

/* A position in an operand: `at` is its index along each dim, and `data` is the element there. */
typedef struct position {
  char *data;
  int64_t at[LOOP_MAX_NDIM + 1];
} position;

/* Finds the position of a flat index. */
EXT_INLINE void seek(const operand_cursor *cursor, int64_t index, position *to) {
  const loop_view *view = &cursor->view;
  int last = view->ndim - 1;
  int64_t offset = 0;
  for (int d = 0; d < last; d++) {
    to->at[d] = 0;
    if (view->shape[d] == 1) continue;
    to->at[d] = index % view->shape[d];
    offset += to->at[d] * view->strides[d];
    index /= view->shape[d];
  }
  to->at[last] = index;
  to->data = view->data + (offset + index * view->strides[last]) * cursor->element_bytes;
}

/* Takes `steps` along `dim`, at most to its end, from where it carries into the next dim as an
 * odometer does. */
EXT_INLINE void advance(const operand_cursor *cursor, position *where, int dim, int64_t steps) {
  const loop_view *view = &cursor->view;
  for (;; dim++, steps = 1) {
    where->data += steps * view->strides[dim] * cursor->element_bytes;
    where->at[dim] += steps;
    if (where->at[dim] < view->shape[dim] || dim == view->ndim - 1) return;
    where->data -= where->at[dim] * view->strides[dim] * cursor->element_bytes;
    where->at[dim] = 0;
  }
}

char *cursor_locate(const operand_cursor *cursor, int64_t index, int64_t *left) {
  position where;
  seek(cursor, index, &where);
  *left = cursor->view.shape[0] - where.at[0];
  return where.data;
}

/* Prefetches for spans that come later than these, which are `step` bytes apart. With a
 * `group_extent`, the buffered loop does that instead. */
EXT_INLINE void prefetch_spans(const operand_cursor *cursor, const char *first, int64_t step,
                               int64_t bytes, int64_t count) {
  if (!cursor->prefetch_distance || cursor->group_extent) return;
  if (step >= 0 && step <= bytes + CACHE_LINE) {
    prefetch_by_fours(first + cursor->prefetch_distance, (count - 1) * step + bytes);
  } else if (bytes >= CACHE_LINE / 2) {
    for (int64_t i = 0; i < count; i++)
      prefetch(first + cursor->prefetch_distance + i * step, bytes + CACHE_LINE - 1);
  }
}

EXT_INLINE void transfer_spans(const operand_cursor *cursor, bool writing, char *strided,
                               int64_t step, char *dense, int64_t dense_step, int64_t bytes,
                               int64_t count) {
  prefetch_spans(cursor, strided, step, bytes, count);
  if (writing) {
    copy_spans(strided, dense, step, dense_step, bytes, count);
  } else if (cursor->view.strides[0] == 0) {
    fill_spans(cursor->element_bytes, (span_list){dense, strided, dense_step, step, bytes, count});
  } else {
    copy_spans(dense, strided, dense_step, step, bytes, count);
  }
}

static bool starts_inner_block(const operand_cursor *cursor, const position *where) {
  for (int d = 0; d < cursor->inner_ndim; d++) {
    if (where->at[d] != 0) return false;
  }
  return true;
}

void cursor_copy(const operand_cursor *cursor, bool writing, int64_t index, int64_t count,
                 char *dense) {
  const loop_view *view = &cursor->view;
  const int64_t size = cursor->element_bytes, span_length = view->shape[0];
  position where;
  seek(cursor, index, &where);
  while (count > 0) {
    int64_t copied;
    if (where.at[0] > 0 || count < span_length || view->ndim == 1) {
      /* Part of a span, or all that there is to copy of the only one. */
      copied = ext_min(count, span_length - where.at[0]);
      transfer_spans(cursor, writing, where.data, 0, dense, 0, copied * size, 1);
      advance(cursor, &where, 0, copied);
    } else {
      /* Copy as many whole inner blocks as lie along one dim, or failing that, whole spans. Each
       * turn of the loop below copies the same span of every block. */
      int dim = count >= cursor->inner_size && starts_inner_block(cursor, &where)
                    ? cursor->inner_ndim
                    : 1;
      if (dim < 1 || dim >= view->ndim) __builtin_unreachable();
      int64_t block_size = dim == 1 ? span_length : cursor->inner_size,
              step = view->strides[dim] * size;
      int64_t blocks = ext_min(count / block_size, view->shape[dim] - where.at[dim]);
      for (int64_t done = 0; done < block_size; done += span_length) {
        transfer_spans(cursor, writing, where.data, step, dense + done * size, block_size * size,
                       span_length * size, blocks);
        advance(cursor, &where, 1, 1);
      }
      advance(cursor, &where, dim, blocks - 1);
      copied = blocks * block_size;
    }
    dense += copied * size;
    count -= copied;
  }
}
