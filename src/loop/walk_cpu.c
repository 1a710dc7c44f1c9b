/* One thread's walk through a loop.
 *
 * A body sees only dense arrays of computing types. For each block of the loop, an operand that is
 * not dense is gathered into a buffer. The block is then run in short chunks, each widened,
 * computed, narrowed and stored before the next, so that this work overlaps the waits for memory.
 */
#include <ext_tensor/simd.h>

#include "base/cpu.h"
#include "base/dtype.h"
#include "loop/loop.h"

enum {
  LANES = EXT_POINTWISE_LANES,
  BLOCK_BYTES = 4096, /* of the widest operand, so that the buffers stay in the L1 cache */
  CHUNK_BYTES = 1024, /* at least LANES of the widest dtype */

  LONG_RUN = 4 * LANES,  /* elements, from which a block ends where the run does */
  PREFETCH_BYTES = 4096, /* the hardware's own prefetching stops at each page's end */
};

typedef struct operand {
  _Alignas(CACHE_LINE) char chunk[CHUNK_BYTES];
  char buffer[BLOCK_BYTES + CHUNK_BYTES + CACHE_LINE]; /* a fill writes whole vectors */

  /* Where the current block is. With a period, `buffer` holds computing values that repeat. */
  char *block;
  int64_t period, phase;

  loop_view view;
  int64_t size, computing_size; /* of an element, in bytes */
  bool repeats;                 /* with a period short enough to be staged once for all blocks */
} operand;

typedef struct cursor {
  int64_t offset, at[LOOP_MAX_NDIM];
} cursor;

static void seek(const loop_view *view, int64_t index, cursor *to) {
  int last = view->ndim - 1;
  index -= view->origin;
  to->offset = 0;
  for (int d = 0; d < last; d++) {
    to->at[d] = index % view->shape[d];
    to->offset += to->at[d] * view->strides[d];
    index /= view->shape[d];
  }
  to->at[last] = index;
  to->offset += index * view->strides[last];
}

EXT_INLINE void next_run(const loop_view *view, cursor *c) {
  c->offset -= c->at[0] * view->strides[0];
  c->at[0] = 0;
  for (int d = 1; d < view->ndim; d++) {
    c->offset += view->strides[d];
    if (++c->at[d] < view->shape[d]) return;
    c->offset -= c->at[d] * view->strides[d];
    c->at[d] = 0;
  }
}

EXT_INLINE void fill(int64_t size, char *to, const char *element, int64_t count) {
  typedef uint64_t words __attribute__((vector_size(EXT_VECTOR_BYTES)));
  uint64_t bits = 0;
  memcpy(&bits, element, (size_t)size);
  for (int64_t width = size; width < 8; width *= 2) bits |= bits << (8 * width);
  words pattern = (words){0} + bits;
  for (int64_t i = 0; i < count * size; i += EXT_VECTOR_BYTES)
    memcpy(to + i, &pattern, sizeof pattern);
}

/* Moves `count` elements between an operand and a dense buffer, in either direction. */
EXT_INLINE void move_sized(int64_t size, bool writing, const loop_view *view, cursor *c,
                           char *dense, int64_t count) {
  int64_t stride = view->strides[0];
  while (count > 0) {
    int64_t run = ext_min(count, view->shape[0] - c->at[0]);
    char *strided = view->data + c->offset * size;
    if (stride == 0 && !writing && size <= 8) {
      fill(size, dense, strided, run);
    } else if (stride == 1 && run >= 8) {
      memcpy(writing ? strided : dense, writing ? dense : strided, (size_t)(run * size));
    } else {
      for (int64_t i = 0; i < run; i++) {
        char *there = strided + i * stride * size, *here = dense + i * size;
        memcpy(writing ? there : here, writing ? here : there, (size_t)size);
      }
    }
    dense += run * size;
    count -= run;
    next_run(view, c);
  }
}

EXT_INLINE void move(bool writing, const operand *o, cursor *c, char *dense, int64_t count) {
  switch (o->size) {
    case 1: move_sized(1, writing, &o->view, c, dense, count); break;
    case 2: move_sized(2, writing, &o->view, c, dense, count); break;
    case 4: move_sized(4, writing, &o->view, c, dense, count); break;
    case 8: move_sized(8, writing, &o->view, c, dense, count); break;
    default: move_sized(16, writing, &o->view, c, dense, count);
  }
}

static void gather(const operand *in, cursor *c, char *dense, int64_t count) {
  move(false, in, c, dense, count);
}

static bool is_half(const operand *o) { return o->size != o->computing_size; }

EXT_INLINE void widen_as(ext_dtype dtype, void *to, const void *from, int64_t count) {
  for (int64_t group = 0; group < count; group += LANES) {
#pragma GCC unroll 8
    for (int64_t i = group; i < group + LANES; i += EXT_F32_LANES) {
      ext_f32v_store(EXT_FLOAT32, to, i, EXT_F32_LANES,
                     ext_f32v_load(dtype, from, i, EXT_F32_LANES));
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

/* Bypassing the cache saves reading each line before it is written: a third of the traffic. */
EXT_INLINE void put(bool bypass_cache, char *to, const void *from, int64_t bytes) {
#ifdef __x86_64__
#ifdef __AVX2__
  if (bypass_cache && bytes % 32 == 0) {
    for (int64_t i = 0; i < bytes; i += 32)
      _mm256_stream_si256((__m256i *)(to + i),
                          _mm256_loadu_si256((const __m256i *)((const char *)from + i)));
    return;
  }
#endif
  if (bypass_cache && bytes % 16 == 0) {
    for (int64_t i = 0; i < bytes; i += 16)
      _mm_stream_si128((__m128i *)(to + i),
                       _mm_loadu_si128((const __m128i *)((const char *)from + i)));
    return;
  }
#endif
  (void)bypass_cache;
  memcpy(to, from, (size_t)bytes);
}

static void finish_bypassing(void) {
#ifdef __x86_64__
  _mm_sfence();
#endif
}

/* `dtype` is a half, or anything else for values that need no narrowing. */
EXT_INLINE void store_as(ext_dtype dtype, bool bypass_cache, char *to, const char *from,
                         int64_t bytes) {
  for (const char *end = to + bytes; to < end; to += CACHE_LINE) {
    if (dtype != EXT_FLOAT16 && dtype != EXT_BFLOAT16) {
      put(bypass_cache, to, from, CACHE_LINE);
      from += CACHE_LINE;
      continue;
    }
#pragma GCC unroll 8
    for (size_t i = 0; i < CACHE_LINE; i += sizeof(ext_halfv), from += sizeof(ext_f32v)) {
      ext_halfv halves = ext_f32v_narrow(dtype, ext_f32v_load(EXT_FLOAT32, from, 0, EXT_F32_LANES));
      put(bypass_cache, to + i, &halves, sizeof halves);
    }
  }
}

EXT_INLINE void store(ext_dtype dtype, bool bypass_cache, char *to, const char *from,
                      int64_t bytes) {
  switch (dtype) {
    case EXT_FLOAT16: store_as(EXT_FLOAT16, bypass_cache, to, from, bytes); break;
    case EXT_BFLOAT16: store_as(EXT_BFLOAT16, bypass_cache, to, from, bytes); break;
    default: store_as(EXT_UINT8, bypass_cache, to, from, bytes);
  }
}

static int64_t pad(int64_t count) { return ext_ceil_div(count, LANES) * LANES; }

/* Repeats the first `have` elements until there are `want`. */
static void repeat(const operand *in, char *elements, int64_t have, int64_t want) {
  if (have == 1 && in->size <= 8) {
    switch (in->size) {
      case 1: fill(1, elements, elements, want); break;
      case 2: fill(2, elements, elements, want); break;
      case 4: fill(4, elements, elements, want); break;
      default: fill(8, elements, elements, want);
    }
    return;
  }
  for (; have < want; have *= 2)
    memcpy(elements + have * in->size, elements, (size_t)(ext_min(have, want - have) * in->size));
}

/* Stages the `period` elements at the cursor, repeated so that a chunk may start at any of them. */
static void stage_period(operand *in, cursor *c, int64_t period, int64_t chunk) {
  _Alignas(CACHE_LINE) char halves[sizeof in->buffer];
  char *raw = is_half(in) ? halves : in->buffer;
  int64_t count = pad(period - 1 + chunk);
  gather(in, c, raw, period);
  repeat(in, raw, period, count);
  if (is_half(in)) widen(in->view.dtype, in->buffer, raw, count);
  in->period = period;
}

/* The elements at the cursor, if they are dense and need no padding. */
static char *in_place(const operand *o, const cursor *c, int64_t count) {
  bool dense = o->view.strides[0] == 1 && c->at[0] + count <= o->view.shape[0];
  return dense && count % LANES == 0 ? o->view.data + c->offset * o->size : NULL;
}

static void find_block(operand *in, cursor *c, int64_t count, int64_t chunk) {
  if (in->view.strides[0] == 0 && c->at[0] + count <= in->view.shape[0]) {
    char *element = in->view.data + c->offset * in->size;
    if (in->period != 1 || in->block != element) stage_period(in, c, 1, chunk);
    in->block = element;
    return;
  }
  in->period = 0;
  in->block = in_place(in, c, count);
  if (in->block) return;
  in->block = in->buffer;
  gather(in, c, in->buffer, count);
  repeat(in, in->buffer + (count - 1) * in->size, 1, pad(count) - count + 1);
}

EXT_INLINE const void *read_chunk(operand *in, int64_t start, int64_t count) {
  if (in->period) {
    const char *values = in->buffer + in->phase * in->computing_size;
    if (in->period > 1) in->phase = (uint32_t)(in->phase + count) % (uint32_t)in->period;
    return values;
  }
  const char *raw = in->block + start * in->size;
  if (in->block != in->buffer) {
#pragma GCC unroll 4
    for (int64_t i = 0; i < count * in->size; i += CACHE_LINE)
      __builtin_prefetch(raw + PREFETCH_BYTES + i);
  }
  if (!is_half(in)) return raw;
  widen(in->view.dtype, in->chunk, raw, count);
  return in->chunk;
}

EXT_INLINE ext_status run_block(operand *operands, int operand_count, const loop_work *work,
                                bool bypass_cache, int64_t padded, int64_t chunk) {
  operand *out = &operands[0];
  const void *inputs[EXT_POINTWISE_MAX_INPUTS] = {0};
  bool direct = !bypass_cache && !is_half(out);
  for (int64_t start = 0; start < padded; start += chunk) {
    int64_t count = ext_min(chunk, padded - start);
    for (int i = 1; i < operand_count; i++) inputs[i - 1] = read_chunk(&operands[i], start, count);
    char *target = out->block + start * out->size;
    const char *result = inputs[0];
    if (work->body) {
      char *computed = direct ? target : out->chunk;
      EXT_TRY(work->body(count / LANES, computed, inputs, work->context));
      result = computed;
    }
    if (result != target) store(out->view.dtype, bypass_cache, target, result, count * out->size);
  }
  return EXT_OK;
}

/* Shortens a block so that a long run is read where it lies, and only its seam is gathered. */
static int64_t fit_to_run(const operand *o, const cursor *c, int64_t count) {
  int64_t left = o->view.shape[0] - c->at[0];
  if (o->view.shape[0] < LONG_RUN || left >= count) return count;
  return ext_min(count, ext_max(left - left % LANES, LANES));
}

static ext_status walk(operand *operands, int operand_count, const loop_work *work, int64_t index,
                       int64_t end, int64_t block, int64_t chunk) {
  cursor cursors[LOOP_MAX_OPERANDS];
  operand *out = &operands[0];
  while (index < end) {
    int64_t count = ext_min(block, end - index);
    seek(&out->view, index, &cursors[0]);
    count = fit_to_run(out, &cursors[0], count);
    for (int i = 1; i < operand_count; i++) {
      if (operands[i].repeats) continue;
      seek(&operands[i].view, index, &cursors[i]);
      count = fit_to_run(&operands[i], &cursors[i], count);
    }
    for (int i = 1; i < operand_count; i++) {
      if (!operands[i].repeats) find_block(&operands[i], &cursors[i], count, chunk);
    }
    char *target = in_place(out, &cursors[0], count);
    out->block = target ? target : out->buffer;
    if (work->bypass_cache && target && (uintptr_t)target % 32 == 0) {
      EXT_TRY(run_block(operands, operand_count, work, true, count, chunk));
    } else {
      EXT_TRY(run_block(operands, operand_count, work, false, pad(count), chunk));
    }
    if (!target) move(true, out, &cursors[0], out->buffer, count);
    index += count;
  }
  return EXT_OK;
}

/* A scalar, or a short row that is broadcast, is staged once. */
static void stage_if_repeating(operand *in, int64_t index, int64_t total, int64_t block,
                               int64_t chunk) {
  const loop_view *view = &in->view;
  if (view->strides[view->ndim - 1] != 0 || total < block) return;
  int64_t period = total / view->shape[view->ndim - 1];
  if (period > block) return;
  cursor start;
  seek(view, 0, &start);
  stage_period(in, &start, period, chunk);
  in->phase = index % period;
  in->repeats = true;
}

loop_walker EXT_ISA_NAME(loop_walk);

ext_status EXT_ISA_NAME(loop_walk)(const loop_plan *plan, const loop_work *work, int64_t begin,
                                   int64_t end) {
  if (plan->operand_count < 2) __builtin_unreachable(); /* there is an output, and an input */
  operand operands[LOOP_MAX_OPERANDS];
  int64_t widest = 1;
  for (int i = 0; i < plan->operand_count; i++) {
    operand *o = &operands[i];
    loop_view_of(plan, i, &o->view);
    o->size = dtype_table[o->view.dtype].size;
    o->computing_size = dtype_table[ext_computing_dtype(o->view.dtype)].size;
    o->repeats = false;
    o->period = o->phase = 0;
    widest = ext_max(widest, o->computing_size);
  }
  int64_t block = BLOCK_BYTES / widest, chunk = ext_min(CHUNK_BYTES / widest, pad(plan->size));
  for (int i = 1; i < plan->operand_count; i++)
    stage_if_repeating(&operands[i], begin, plan->size, block, chunk);
  ext_status status = walk(operands, plan->operand_count, work, begin, end, block, chunk);
  if (work->bypass_cache) finish_bypassing();
  return status;
}

loop_adder EXT_ISA_NAME(loop_add_reals);

void EXT_ISA_NAME(loop_add_reals)(bool in_doubles, void *restrict to, const void *restrict from,
                                  int64_t bytes) {
  if (in_doubles) {
#pragma omp simd
    for (size_t i = 0; i < (size_t)bytes / sizeof(double); i++)
      ((double *)to)[i] += ((const double *)from)[i];
    return;
  }
#pragma omp simd
  for (size_t i = 0; i < (size_t)bytes / sizeof(float); i++)
    ((float *)to)[i] += ((const float *)from)[i];
}
