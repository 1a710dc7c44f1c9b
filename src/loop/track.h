/* How one thread reaches one operand of a CPU loop, a chunk at a time.
 *
 * A track has a window of flat indices that are ready as a dense array: the operand's own memory
 * where a run is long enough, or else a buffer in the L1 cache. Like its users, this is compiled
 * for each instruction set. */
#pragma once

#include "loop/lines.h"
#include "loop/loop.h"

enum {
  /* Of the widest operand. Loads, arithmetic and stores must take turns this often to overlap. */
  CHUNK_BYTES = 1024,

  WINDOW_BYTES = 2048,   /* of the widest computing type: a few of each fit the L1 cache */
  LONG_RUN_BYTES = 1024, /* shorter runs cost less to stage than to find one by one */
  PREFETCH_BYTES = 4096, /* ahead, since the hardware's own prefetching stops at each page's end */

  /* A window and a period, or the overhang of slabs, and room for whole groups and vectors. */
  BUFFER_BYTES = 2 * WINDOW_BYTES + 4 * CACHE_LINE,
};

/* The elements that a body takes at once, and that are staged at once. */
typedef struct loop_pace {
  int64_t chunk, window;
} loop_pace;

typedef struct track {
  char *base;         /* the element at `begin` */
  int64_t begin, end; /* of the window */
  int64_t step;       /* `size`, or 0 if the window holds one value */
  bool staged;        /* the window is `raw`, and for halves also `wide` */
  bool streams;       /* an output whose stores bypass the cache */
  int64_t size;       /* of an element, in bytes */
  ext_dtype half;     /* the dtype if it is one, or else 0 */
  loop_pace pace;

  /* The bytes from an element to the one to prefetch, or 0, and the gap after a run. */
  int64_t ahead, gap;
  int64_t group_span; /* the bytes that LANES elements cover, if short runs lie close together */

  /* Dim 0 is a run, which is dense or of one value. The dims below `slab_dim` make a slab. */
  loop_view view;
  int slab_dim;
  int64_t slab;

  /* `period` elements repeat for `span`, or never if that is 0. `raw` holds those at `repeated`. */
  int64_t period, span, span_begin;
  const char *repeated;

  _Alignas(CACHE_LINE) char raw[BUFFER_BYTES];
  _Alignas(CACHE_LINE) char wide[BUFFER_BYTES];
} track;

#define track_open EXT_ISA_NAME(track_open)
#define track_find_run EXT_ISA_NAME(track_find_run)
#define track_fetch EXT_ISA_NAME(track_fetch)
#define track_fetch_tail EXT_ISA_NAME(track_fetch_tail)
#define track_write EXT_ISA_NAME(track_write)
#define copy_runs EXT_ISA_NAME(copy_runs)
#define fill_run EXT_ISA_NAME(fill_run)
#define track_move EXT_ISA_NAME(track_move)
#define track_locate EXT_ISA_NAME(track_locate)

void track_open(track *t, const loop_plan *plan, int operand, loop_pace pace, bool prefetches);

/* Makes the window the rest of the dense run at `index`, which may be one element or none. */
void track_find_run(track *t, int64_t index);

/* Makes an input's window hold LANES elements from `index`, or more. Those from `limit` on
 * are of no use. */
void track_fetch(track *t, int64_t index, int64_t limit);

/* The same for the last elements of a walk, which it pads by repeating one. */
void track_fetch_tail(track *t, int64_t index, int64_t count);

/* Stores at most a window of values, from an array that is padded. Halves come as floats, unless
 * `are_raw`. */
void track_write(track *t, int64_t index, int64_t count, const char *values, bool are_raw);

/* ---- move_cpu.c ---- */

/* Copies `count` runs of `bytes` each. The arguments are not a struct, which would be passed in
 * memory: reading it back there waits for all earlier stores, even those that missed the cache. */
void copy_runs(char *to, const char *from, int64_t to_step, int64_t from_step, int64_t bytes,
               int64_t count);

/* Fills `bytes` with copies of one element. It may spill two vectors past their end. */
void fill_run(char *to, const char *element, int64_t size, int64_t bytes);

/* The address of an element, and through `left` how many its run has from there on. */
char *track_locate(const track *t, int64_t index, int64_t *left);

/* Moves elements between the operand and a dense array. A read may spill two vectors past its end.
 */
void track_move(const track *t, bool writing, int64_t index, int64_t count, char *dense);

static inline int64_t pad_to_lanes(int64_t count) { return (count + LANES - 1) & -LANES; }

/* The elements of a chunk. Several large inputs halve it, or their prefetches would come in bursts
 * of more lines than a core can have on the way. */
static inline int64_t chunk_length(const loop_work *work, int input_count, int64_t widest) {
  uint32_t large_inputs = work->prefetched >> 1 & ((1U << input_count) - 1);
  int64_t bytes = __builtin_popcount(large_inputs) > 1 ? CHUNK_BYTES / 2 : CHUNK_BYTES;
  return ext_max(LANES, bytes / widest);
}

/* Whether runs are read and written where they lie. */
static inline bool track_has_long_runs(const track *t) {
  return t->view.strides[0] == 1 && t->view.shape[0] * t->size >= LONG_RUN_BYTES;
}

static inline bool track_holds(const track *t, int64_t index, int64_t count) {
  return index >= t->begin && index + count <= t->end;
}

static inline char *track_at(const track *t, int64_t index) {
  return t->base + (index - t->begin) * t->step;
}
