/* Moves elements between a strided operand and a dense array.
 *
 * The inner loop goes from one run to the next, and not along a run, so a run of 1 or 3 elements
 * costs little more than its loads and stores. */
#include "loop/track.h"

/* `count` runs of `bytes` each. */
typedef struct runs {
  char *to;
  const char *from;
  int64_t to_step, from_step, bytes, count;
} runs;

EXT_INLINE void copy_elements(int64_t size, char *restrict to, int64_t to_step,
                              const char *restrict from, int64_t from_step, int64_t count) {
  for (; count >= 8; count -= 8, to += 8 * to_step, from += 8 * from_step) {
#pragma GCC unroll 8
    for (int64_t i = 0; i < 8; i++) memcpy(to + i * to_step, from + i * from_step, (size_t)size);
  }
  for (int64_t i = 0; i < count; i++) memcpy(to + i * to_step, from + i * from_step, (size_t)size);
}

/* With a small constant stride this becomes whole loads and shuffles. */
EXT_INLINE void take_every(int64_t stride, int64_t size, char *restrict to,
                           const char *restrict from, int64_t count) {
  for (int64_t i = 0; i < count; i++) memcpy(to + i * size, from + i * stride * size, (size_t)size);
}

EXT_INLINE void copy_sized(int64_t size, runs r) {
  bool shuffles = r.to_step == size && size <= 4;
  if (shuffles && r.from_step == 2 * size) {
    take_every(2, size, r.to, r.from, r.count);
  } else if (shuffles && r.from_step == 3 * size) {
    take_every(3, size, r.to, r.from, r.count);
  } else if (shuffles && r.from_step == 4 * size) {
    take_every(4, size, r.to, r.from, r.count);
  } else if (r.to_step == size) {
    copy_elements(size, r.to, size, r.from, r.from_step, r.count);
  } else if (r.from_step == size) {
    copy_elements(size, r.to, r.to_step, r.from, size, r.count);
  } else {
    copy_elements(size, r.to, r.to_step, r.from, r.from_step, r.count);
  }
}

/* A run of `width` to twice that is two copies that overlap. */
EXT_INLINE void copy_short(int64_t width, runs r) {
  if (r.bytes == width) {
    copy_sized(width, r);
    return;
  }
#pragma GCC unroll 4
  for (; r.count > 0; r.count--, r.to += r.to_step, r.from += r.from_step) {
    memcpy(r.to, r.from, (size_t)width);
    memcpy(r.to + r.bytes - width, r.from + r.bytes - width, (size_t)width);
  }
}

EXT_INLINE void copy_vector(char *to, const char *from) {
  ext_u32v vector;
  memcpy(&vector, from, sizeof vector);
  memcpy(to, &vector, sizeof vector);
}

void copy_runs(char *to, const char *from, int64_t to_step, int64_t from_step, int64_t bytes,
               int64_t count) {
  runs r = {to, from, to_step, from_step, bytes, count};
  if (r.bytes >= EXT_VECTOR_BYTES) {
    int64_t last = r.bytes - EXT_VECTOR_BYTES;
    for (; r.count > 0; r.count--, r.to += r.to_step, r.from += r.from_step) {
      for (int64_t i = 0; i < last; i += EXT_VECTOR_BYTES) copy_vector(r.to + i, r.from + i);
      copy_vector(r.to + last, r.from + last);
    }
    return;
  }
  switch (63 - __builtin_clzll((uint64_t)r.bytes)) {
    case 0: copy_short(1, r); break;
    case 1: copy_short(2, r); break;
    case 2: copy_short(4, r); break;
    case 3: copy_short(8, r); break;
    case 4: copy_short(16, r); break;
    default: copy_short(32, r);
  }
}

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

/* Each run spills into the next, which is written after it. */
EXT_INLINE void fill_sized(int64_t size, runs r) {
  if (r.bytes <= 16) { /* wider stores would more often straddle two cache lines */
#pragma GCC unroll 4
    for (; r.count > 0; r.count--, r.to += r.to_step, r.from += r.from_step) {
      ext_u32v pattern = broadcast(size, r.from);
      memcpy(r.to, &pattern, 16);
    }
    return;
  }
  for (; r.count > 0; r.count--, r.to += r.to_step, r.from += r.from_step) {
    ext_u32v pattern = broadcast(size, r.from);
    for (int64_t i = 0; i < r.bytes; i += 2 * (int64_t)sizeof pattern) {
      memcpy(r.to + i, &pattern, sizeof pattern);
      memcpy(r.to + i + sizeof pattern, &pattern, sizeof pattern);
    }
  }
}

EXT_INLINE void fill_runs(int64_t size, runs r) {
  switch (size) {
    case 1: fill_sized(1, r); break;
    case 2: fill_sized(2, r); break;
    case 4: fill_sized(4, r); break;
    default: fill_sized(8, r);
  }
}

void fill_run(char *to, const char *element, int64_t size, int64_t bytes) {
  if (size <= 8) {
    fill_runs(size, (runs){to, element, 0, 0, bytes, 1});
    return;
  }
  ext_complex128 value;
  memcpy(&value, element, sizeof value);
  for (int64_t i = 0; i < bytes; i += sizeof value) memcpy(to + i, &value, sizeof value);
}

/* `at` counts along each dim, and `data` is the element there. */
typedef struct cursor {
  char *data;
  int64_t at[LOOP_MAX_NDIM + 1];
} cursor;

EXT_INLINE void seek(const track *t, int64_t index, cursor *to) {
  const loop_view *view = &t->view;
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
  to->data = view->data + (offset + index * view->strides[last]) * t->size;
}

EXT_INLINE void advance(const track *t, cursor *c, int dim, int64_t steps) {
  const loop_view *view = &t->view;
  for (;; dim++, steps = 1) {
    c->data += steps * view->strides[dim] * t->size;
    c->at[dim] += steps;
    if (c->at[dim] < view->shape[dim] || dim == view->ndim - 1) return;
    c->data -= c->at[dim] * view->strides[dim] * t->size;
    c->at[dim] = 0;
  }
}

char *track_locate(const track *t, int64_t index, int64_t *left) {
  cursor c;
  seek(t, index, &c);
  *left = t->view.shape[0] - c.at[0];
  return c.data;
}

/* Asks for the memory of later runs than these, which are `step` bytes apart. */
EXT_INLINE void prefetch_runs(const track *t, const char *first, int64_t step, int64_t bytes,
                              int64_t count) {
  if (!t->ahead || t->group_span) return;
  if (step >= 0 && step <= bytes + CACHE_LINE) {
    prefetch_by_fours(first + t->ahead, (count - 1) * step + bytes);
  } else if (bytes >= CACHE_LINE / 2) {
    for (int64_t i = 0; i < count; i++)
      prefetch(first + t->ahead + i * step, bytes + CACHE_LINE - 1);
  }
}

EXT_INLINE void move_runs(const track *t, bool writing, char *strided, int64_t step, char *dense,
                          int64_t dense_step, int64_t bytes, int64_t count) {
  prefetch_runs(t, strided, step, bytes, count);
  if (writing) {
    copy_runs(strided, dense, step, dense_step, bytes, count);
  } else if (t->view.strides[0] == 0) {
    fill_runs(t->size, (runs){dense, strided, dense_step, step, bytes, count});
  } else {
    copy_runs(dense, strided, dense_step, step, bytes, count);
  }
}

static bool starts_slab(const track *t, const cursor *c) {
  for (int d = 0; d < t->slab_dim; d++) {
    if (c->at[d] != 0) return false;
  }
  return true;
}

void track_move(const track *t, bool writing, int64_t index, int64_t count, char *dense) {
  const loop_view *view = &t->view;
  const int64_t size = t->size, run = view->shape[0];
  cursor c;
  seek(t, index, &c);
  while (count > 0) {
    int64_t moved;
    if (c.at[0] > 0 || count < run || view->ndim == 1) {
      moved = ext_min(count, run - c.at[0]);
      move_runs(t, writing, c.data, 0, dense, 0, moved * size, 1);
      advance(t, &c, 0, moved);
    } else {
      /* As many whole slabs as lie along one dim, or else runs. Each pass takes a run of each. */
      int dim = count >= t->slab && starts_slab(t, &c) ? t->slab_dim : 1;
      if (dim < 1 || dim >= view->ndim) __builtin_unreachable();
      int64_t slab = dim == 1 ? run : t->slab, step = view->strides[dim] * size;
      int64_t slabs = ext_min(count / slab, view->shape[dim] - c.at[dim]);
      for (int64_t done = 0; done < slab; done += run) {
        move_runs(t, writing, c.data, step, dense + done * size, slab * size, run * size, slabs);
        advance(t, &c, 1, 1);
      }
      advance(t, &c, dim, slabs - 1);
      moved = slabs * slab;
    }
    dense += moved * size;
    count -= moved;
  }
}
