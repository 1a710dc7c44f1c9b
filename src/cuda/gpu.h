/* All that the library asks of CUDA, in plain C. absent.c stands in for builds without it. */
#pragma once

#include <ext_tensor.h>
#include <ext_tensor/fault.h>
#include <ext_tensor/shape.h>

enum { MAX_GPUS = 64 };

static inline bool place_is_gpu(ext_place place) { return place.kind == EXT_PLACE_GPU; }
/* ext_place_equal, for paths that can't afford a call. */
static inline bool place_same(ext_place a, ext_place b) {
  return a.kind == b.kind && a.index == b.index;
}

/* ---- place.c ---- */

/* Fails, and says why, unless the place exists. */
ext_status place_check(ext_place place);

/* This thread's current stream; NULL for the CPU. */
void *place_stream(ext_place place);

/* ---- device.c ---- */

/* Why ext_gpu_count() is 0. */
const char *gpu_absence(void);

/* Makes a GPU current until gpu_leave, which restores the caller's. */
ext_status gpu_enter(int index, int *previous);
void gpu_leave(int index, int previous);

bool gpu_is_capturing(void *stream);

/* Calls `make` such that what CUDA forbids during a capture, allocation for one, is allowed. */
void *gpu_outside_capture(void *(*make)(ext_call *), ext_call *call);

/* A GPU's name, and its compute capability, such as 90. */
ext_status gpu_describe(int index, ext_text *name, int *architecture);

/* Makes later work on `stream` wait for earlier work on `other`. */
ext_status gpu_order(int index, void *stream, void *other);

ext_status gpu_wait(int index, void *stream);

/* The failure, if any, of this thread's latest launch. */
ext_status gpu_launch_status(void);

/* ---- copy.c ---- */

/* Copies dense bytes on the current streams, and waits if either side is the CPU. */
ext_status gpu_copy(void *to, ext_place to_place, const void *from, ext_place from_place,
                    size_t bytes);

/* ---- memory.c ---- */

/* Memory from our stream-ordered pool, for use on `stream`. */
void *gpu_allocate(int index, void *stream, size_t bytes);
void gpu_free(int index, void *stream, void *data, size_t bytes);

/* ---- pinned.c ---- */

typedef struct pinned_block pinned_block;

/* Page-locked CPU memory, for this thread's current GPU above all. */
pinned_block *pinned_take(size_t bytes);
void *pinned_data(const pinned_block *block);

/* Lets go of a block, which that GPU may still be using. It makes no CUDA call. */
void pinned_retire(pinned_block *block);

/* ---- retire.c ---- */

/* Memory that its last owner has let go of, though queued work may still use it. */
typedef struct gpu_retiree {
  int index;
  void *stream;    /* where our own work on it ends */
  bool any_stream; /* others may be using it, on streams that we don't know */
  void (*finish)(struct gpu_retiree *);
  void *event;
  struct gpu_retiree *next;
} gpu_retiree;

/* Calls `finish` once that work is done: now, or within a later call. Never waits. */
void gpu_retire(gpu_retiree *retiree);

/* ---- ranges.c ---- */

/* Opens the range "library.op" if a profiler is attached, and says whether it did. */
bool gpu_begin_range(const char *library, const char *op);
void gpu_end_range(void);

/* ---- fault.c ---- */

ext_status gpu_open_fault_sink(int index, const char *op, ext_fault_describer *describe,
                               ext_fault_sink *sink);

/* Raises a bad value that an earlier kernel reported, once. It costs a load if there is none. */
ext_status gpu_raise_fault(void);

/* Under EXT_TENSOR_SYNC=1, waits for the call just queued and raises its bad value. */
ext_status gpu_check_if_asked(int index);
