/* A cursor gives one thread dense access to one operand of the buffered loop.
 *
 * It has a "window": a range of flat indices whose elements are ready as a dense array. Where the
 * window lies depends on the operand's spans:
 *
 *   long spans    [########--------]   [----------------]   in the operand's own memory
 *   short spans   [###]  [###]  [##-]  ->  [########]       copied to a buffer in the L1 cache
 *   broadcast     [abc]                ->  [abcabcabcabc]   repeated in the buffer, and reused
 *
 * Here a span is as long as this operand's own strides allow (see loop_view). Only *_cpu.c files
 * include this, so each instruction set has its own copy. */
#pragma once

#include "loop/array_io.h"
#include "loop/cpu_loop.h"

enum {
  /* What a body takes in one call, of the widest operand. Loads, arithmetic and stores must take
   * turns this often to overlap. */
  STRIP_BYTES = 1024,

  WINDOW_BYTES = 2048,    /* in the widest computing type, so that all buffers fit the L1 cache */
  LONG_SPAN_BYTES = 1024, /* shorter spans cost less to copy than to find one by one */
  PREFETCH_BYTES = 4096,  /* how far ahead; the hardware's prefetcher stops at each page's end */

  /* Beside a window, a buffer may hold a period or the ends of two inner blocks (see below), and
   * padding to whole groups and vectors. */
  BUFFER_BYTES = 2 * WINDOW_BYTES + 4 * CACHE_LINE,
};

/* The lengths of a strip and of a buffered window, in elements. All cursors of a loop have the
 * same. */
typedef struct step_lengths {
  int64_t strip, window;
} step_lengths;

typedef struct operand_cursor {
  char *base;          /* the element at `begin` */
  int64_t begin, end;  /* the window, in flat indices */
  int64_t step;        /* bytes between the window's elements; 0 if it is one repeated value */
  bool is_buffered;    /* the window is in `buffer`, and for 16-bit floats also in `widened` */
  bool bypasses_cache; /* this is an output that gets non-temporal stores */
  int64_t element_bytes;
  ext_dtype half_dtype; /* the dtype if it is a 16-bit float, or else 0 */
  step_lengths lengths;

  int64_t prefetch_distance; /* bytes from an element to the one to prefetch, or 0 for none */
  int64_t span_gap;          /* bytes from the end of a span to the start of the next */
  int64_t group_extent;      /* bytes that a group covers, if short spans lie close; or else 0 */

  /* Dim 0 of the view is a span, with a stride of 1 or 0. The first `inner_ndim` dims make an
   * "inner block" of `inner_size` elements. That is one span, or a few tiny ones that are copied as
   * a unit. */
  loop_view view;
  int inner_ndim;
  int64_t inner_size;

  /* Along a broadcast dim, the same `period` elements repeat for `repeat_length` flat indices. That
   * is 0 if the operand has no such dim that is worth using. */
  int64_t period, repeat_length;
  int64_t repeat_begin; /* the flat index at which the current repetition starts */
  const char *repeated; /* the memory from which `buffer` got its period, or NULL */

  _Alignas(CACHE_LINE) char buffer[BUFFER_BYTES];
  _Alignas(CACHE_LINE) char widened[BUFFER_BYTES];
} operand_cursor;

#define cursor_open EXT_ISA_NAME(cursor_open)
#define cursor_seek_span EXT_ISA_NAME(cursor_seek_span)
#define cursor_fetch EXT_ISA_NAME(cursor_fetch)
#define cursor_fetch_tail EXT_ISA_NAME(cursor_fetch_tail)
#define cursor_write EXT_ISA_NAME(cursor_write)
#define copy_spans EXT_ISA_NAME(copy_spans)
#define fill_span EXT_ISA_NAME(fill_span)
#define cursor_copy EXT_ISA_NAME(cursor_copy)
#define cursor_locate EXT_ISA_NAME(cursor_locate)

/* Sets up a cursor with an empty window. */
void cursor_open(operand_cursor *cursor, const loop_plan *plan, int operand, step_lengths lengths,
                 bool prefetches);

/* Points the window at the operand's own memory, from `index` to the end of its span. The window is
 * empty if the span is one repeated value. */
void cursor_seek_span(operand_cursor *cursor, int64_t index);

/* Makes an input's window hold at least a group from `index` on. The caller needs no elements from
 * `limit` on. */
void cursor_fetch(operand_cursor *cursor, int64_t index, int64_t limit);

/* The same for a last `count` elements, which it pads to a group by repeating the final one. */
void cursor_fetch_tail(operand_cursor *cursor, int64_t index, int64_t count);

/* Stores at most a window of `values`, an array that is padded to whole groups. For a 16-bit float
 * output they are float32, unless `are_narrowed`. */
void cursor_write(operand_cursor *cursor, int64_t index, int64_t count, const char *values,
                  bool are_narrowed);

/* ---- strided_copy_cpu.c ---- */

/* Copies `count` spans of `bytes` each; steps are in bytes too. The arguments are not a struct,
 * because that would be passed in memory, and reading it back would wait for all earlier stores,
 * even those that missed the cache. */
void copy_spans(char *to, const char *from, int64_t to_step, int64_t from_step, int64_t bytes,
                int64_t count);

/* Fills `bytes` with copies of one element of `size` bytes. It may write up to two vectors past
 * their end. */
void fill_span(char *to, const char *element, int64_t size, int64_t bytes);

/* The address of the element at `index`. `*left` gets how many its span has from there on. */
char *cursor_locate(const operand_cursor *cursor, int64_t index, int64_t *left);

/* Copies `count` elements from the operand to the array `dense`, or the other way if `writing`.
 * Reading may write up to two vectors past the array's end. */
void cursor_copy(const operand_cursor *cursor, bool writing, int64_t index, int64_t count,
                 char *dense);

static inline int64_t pad_to_groups(int64_t count) {
  return (count + GROUP_LENGTH - 1) & -GROUP_LENGTH;
}

/* The elements in a strip, given the bytes of the widest element. Several large inputs make it half
 * as long, or their prefetches would come in bursts of more cache lines than a core can have in
 * flight. */
static inline int64_t strip_length(const cpu_work *work, int input_count, int64_t widest) {
  uint32_t large_inputs = work->large_operands >> 1 & ((1U << input_count) - 1);
  int64_t bytes = __builtin_popcount(large_inputs) > 1 ? STRIP_BYTES / 2 : STRIP_BYTES;
  return ext_max(GROUP_LENGTH, bytes / widest);
}

/* Whether spans are read and written where they lie, and not through the buffer. */
static inline bool cursor_has_long_spans(const operand_cursor *cursor) {
  return cursor->view.strides[0] == 1 &&
         cursor->view.shape[0] * cursor->element_bytes >= LONG_SPAN_BYTES;
}

static inline bool cursor_holds(const operand_cursor *cursor, int64_t index, int64_t count) {
  return index >= cursor->begin && index + count <= cursor->end;
}

/* The address of an element that the window holds. */
static inline char *cursor_address(const operand_cursor *cursor, int64_t index) {
  return cursor->base + (index - cursor->begin) * cursor->step;
}
