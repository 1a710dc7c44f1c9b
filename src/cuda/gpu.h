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

/* cudaStreamPerThread: one name that stands for a different stream on each thread. */
#define PER_THREAD_STREAM ((void *)2)

/* ---- place.c ---- */

/* Fails, and says why, unless the place exists. */
ext_status place_check(ext_place place);

/* This thread's current stream; NULL for the CPU. */
void *place_stream(ext_place place);

/* ---- device.c ---- */

/* Why ext_gpu_count() is 0. */
const char *gpu_absence(void);

/* Makes a GPU current until gpu_leave, which puts back what the caller had: another, or none. */
ext_status gpu_enter(int index, int *previous);
void gpu_leave(int index, int previous);

/* A GPU's name, and its compute capability, such as 90. */
ext_status gpu_describe(int index, ext_text *name, int *architecture);

/* The GPU for which managed memory was allocated. `*index` is left alone if that is not known. */
void gpu_find_owner(const void *managed, int *index);

/* The failure, if any, of this thread's latest launch. */
ext_status gpu_launch_status(void);

/* ---- code.c: a library is given by its name, which must lie in that library's own memory ---- */

/* The architectures that it has code for, as "sm_80, compute_90"; or "". */
ext_text gpu_code_text(const char *library);

/* Fails if it has code, but none that a GPU of this compute capability can run. */
ext_status gpu_code_check(const char *library, int architecture);

/* Rewords this thread's latest failure, if that library or our own lacks code for the GPU. */
void gpu_explain_failure(const char *library, int index);

/* ---- stream.c ---- */

/* Makes later work on `stream` wait for earlier work on `other`. */
ext_status gpu_order(int index, void *stream, void *other);

ext_status gpu_wait(int index, void *stream);

/* A stream of ours that stands in for this thread's cudaStreamPerThread, under a name that means
 * the same on every thread. It is never destroyed. */
ext_status gpu_proxy_stream(int index, void **stream);

/* ---- capture.c: CUDA graphs ---- */

/* A number for the capture that a stream is part of, or 0. */
uint64_t gpu_capture_of(int index, void *stream);

/* Whether a stream is being captured, or can't be used without spoiling a capture. */
bool gpu_stream_is_capturing(int index, void *stream);

/* The same of a place's current stream. */
static inline bool gpu_is_capturing(ext_place place) {
  return place_is_gpu(place) && gpu_stream_is_capturing(place.index, place_stream(place));
}

/* While any thread captures a graph, CUDA forbids calls such as allocation on all of them, and
 * spoils the capture. Ours don't touch the captured work, so they are made between these two. */
int gpu_relax_capture(void);
void gpu_restore_capture(int mode);

/* Calls `release` once the graph that `stream` is capturing, and every copy of it, is destroyed.
 * On failure it is not called. */
ext_status gpu_tie_to_graph(int index, void *stream, void (*release)(void *), void *object);

/* ---- copy.c ---- */

/* Copies dense bytes on the current streams, and waits if either side is the CPU. */
ext_status gpu_copy(void *to, ext_place to_place, const void *from, ext_place from_place,
                    size_t bytes);

/* ---- memory.c ---- */

/* Whether allocating and freeing are ordered on a stream. Some virtual GPUs have no pools for that.
 * There, memory must be idle when it is freed, and no graph can allocate. */
bool gpu_has_pool(int index);

/* Memory for use on `stream`. */
void *gpu_allocate(int index, void *stream, size_t bytes);
void gpu_free(int index, void *stream, void *data, size_t bytes);

/* Frees memory that no work is using. */
void gpu_free_idle(int index, void *data, size_t bytes);

/* ---- pinned.c ---- */

typedef struct pinned_block pinned_block;

/* Page-locked CPU memory, for this thread's current GPU above all. */
pinned_block *pinned_take(size_t bytes);
void *pinned_data(const pinned_block *block);

/* Lets go of a block, which that GPU may still be using. */
void pinned_retire(pinned_block *block);

/* ---- retire.c ---- */

/* Memory that its last owner has let go of, though queued work may still use it. */
typedef struct gpu_retiree {
  int index;
  size_t bytes;
  void *stream;    /* where our own work on it ends */
  bool any_stream; /* others may be using it, on streams that we don't know */
  bool is_foreign; /* `finish` calls someone else's deleter, which may take any lock */
  void (*finish)(struct gpu_retiree *);
  void *event;
  struct gpu_retiree *next;
} gpu_retiree;

/* Calls `finish` once that work is done: now, or later on any thread. Never waits. */
void gpu_retire(gpu_retiree *retiree);

/* Finishes a retiree or two, if any is ready. Whoever makes storage calls this. */
void gpu_help_collect(void);

/* Ends the collector's work for good, and waits for a deleter that it may be in. */
void gpu_stop_collecting(void);

/* ---- ranges.c ---- */

/* Opens the range "library.op" if a profiler is attached, and says whether it did. */
bool gpu_begin_range(const char *library, const char *op);
void gpu_end_range(void);

/* ---- fault.c ---- */

ext_status gpu_open_fault_sink(ext_place gpu, const char *op, ext_fault_describer *describe,
                               ext_fault_sink *sink);

/* Raises, once, a bad value that an earlier kernel on the current stream reported. */
ext_status gpu_raise_fault(ext_place gpu);

/* If asked, here or by EXT_TENSOR_SYNC=1, waits for the call just queued and raises its bad value.
 */
ext_status gpu_check_if_asked(ext_place gpu, bool is_asked);

/* Waits for the GPUs, prints each bad value that nothing has raised, and says if there was any. */
bool gpu_print_lost_faults(void);
