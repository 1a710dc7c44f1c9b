/* Everything that the rest of the library asks of CUDA, in plain C, so that no other C file
 * includes a CUDA header.
 *
 *   place.c, fat_binary.c   call no CUDA function, and are in every build
 *   runtime/                the rest, on CUDA's runtime API
 *   absent/                 stands in for runtime/ in a build without CUDA
 *
 * `index` is a GPU's number, as in cuda:0. A `void *stream` is a cudaStream_t, where NULL is the
 * legacy default stream. A function that returns NULL for a failure has set ext_last_error. */
#pragma once

#include <ext_tensor.h>
#include <ext_tensor/fault.h>
#include <ext_tensor/shape.h>

/* So that a set of GPUs fits the bits of a uint64_t. */
enum { MAX_GPUS = 64 };

static inline bool place_is_gpu(ext_place place) { return place.kind == EXT_PLACE_GPU; }

/* ext_place_equal, inlined for paths that can't afford a call. */
static inline bool place_same(ext_place a, ext_place b) {
  return a.kind == b.kind && a.index == b.index;
}

/* cudaStreamPerThread: one handle that stands for a different stream on each thread. */
#define PER_THREAD_STREAM ((void *)2)

/* ---- place.c ---- */

/* Fails, and says why, unless the place exists. */
ext_status place_check(ext_place place);

/* This thread's current stream; NULL for the CPU. */
void *place_stream(ext_place place);

/* ---- runtime/device.c ---- */

/* Why ext_gpu_count() is 0. */
const char *gpu_absence(void);

/* Makes a GPU this thread's current one. gpu_leave, given the same `index` and `previous`, puts
 * back what the thread had: another GPU, or none. */
ext_status gpu_enter(int index, int *previous);
void gpu_leave(int index, int previous);

/* A GPU's name, and its compute capability, such as 90. */
ext_status gpu_describe(int index, ext_text *name, int *architecture);

/* The GPU for which managed memory was allocated. `*index` is left alone if that is not known. */
void gpu_find_owner(const void *managed, int *index);

/* The failure, if any, of this thread's latest launch. */
ext_status gpu_launch_status(void);

/* ---- fat_binary.c ----
 *
 * `library` is a library's name. Its address is what finds the library, so the string must lie in
 * that library's own memory. */

/* The architectures that the library has code for, as "sm_80, compute_90"; or "". */
ext_text gpu_code_text(const char *library);

/* Fails if the library has GPU code, but none that a GPU of this compute capability can run. */
ext_status gpu_code_check(const char *library, int architecture);

/* Rewords this thread's latest failure, if that library or our own lacks code for the GPU. */
void gpu_explain_failure(const char *library, int index);

/* ---- runtime/stream.c ---- */

/* Makes later work on `stream` wait for earlier work on `other`. */
ext_status gpu_order(int index, void *stream, void *other);

/* Blocks until the stream's work is done. */
ext_status gpu_wait(int index, void *stream);

/* A stream of ours that stands in for this thread's cudaStreamPerThread, but whose handle means the
 * same on every thread. A tensor needs that, as another thread may use or free it. The stream is
 * never destroyed. */
ext_status gpu_proxy_stream(int index, void **stream);

/* ---- runtime/capture.c: CUDA graphs ---- */

/* A number that identifies the graph capture which a stream is part of, or 0 if there is none. */
uint64_t gpu_capture_of(int index, void *stream);

/* Whether a stream is being captured, or can't be used without invalidating a capture. */
bool gpu_stream_is_capturing(int index, void *stream);

/* The same of a place's current stream. */
static inline bool gpu_is_capturing(ext_place place) {
  return place_is_gpu(place) && gpu_stream_is_capturing(place.index, place_stream(place));
}

/* While any thread captures a graph, CUDA forbids calls such as allocation on every thread, and
 * such a call invalidates the capture. Ours don't touch the captured work, so they are made between
 * these two, which lift the ban for this thread. Pass the result of the first to the second. */
int gpu_relax_capture(void);
void gpu_restore_capture(int mode);

/* Calls `release(object)` once the graph that `stream` is capturing, and every copy of it, is
 * destroyed. If this fails, `release` is never called. */
ext_status gpu_tie_to_graph(int index, void *stream, void (*release)(void *), void *object);

/* ---- runtime/copy.c ---- */

/* Copies dense bytes on the current streams, and waits if either side is the CPU. */
ext_status gpu_copy(void *to, ext_place to_place, const void *from, ext_place from_place,
                    size_t bytes);

/* ---- runtime/memory.c ---- */

/* Whether the GPU has a memory pool, which orders allocating and freeing on a stream. Some virtual
 * GPUs have none. There, memory must be idle when it is freed, and no graph can allocate. */
bool gpu_has_pool(int index);

/* Memory for work on `stream`. gpu_free takes the stream of its last use, and the same `bytes`. */
void *gpu_allocate(int index, void *stream, size_t bytes);
void gpu_free(int index, void *stream, void *data, size_t bytes);

/* Frees memory that no work is using. */
void gpu_free_idle(int index, void *data, size_t bytes);

/* ---- runtime/pinned.c ---- */

typedef struct pinned_block pinned_block;

/* A block of pinned (page-locked) CPU memory: a cached one, or else a new one. Any GPU can use it,
 * but pinned_retire waits only for the one that is this thread's current GPU now. */
pinned_block *pinned_take(size_t bytes);
void *pinned_data(const pinned_block *block);

/* Gives a block up. It is reused only once that GPU has finished the work that may be using it. */
void pinned_retire(pinned_block *block);

/* ---- runtime/deferred_free.c ---- */

/* "Retired" memory: its last owner has let go of it, but queued GPU work may still use it. The
 * owner embeds this struct, and fills in the fields up to `finish`. */
typedef struct gpu_retired_memory {
  int index;
  size_t bytes;
  void *stream;    /* the stream of our own last work on it */
  bool any_stream; /* others may be using it, on streams that we don't know */
  bool is_foreign; /* `finish` calls someone else's deleter, which may take any lock */
  void (*finish)(struct gpu_retired_memory *); /* frees the memory, and may free this struct */
  void *event;                                 /* a cudaEvent_t after that work, or NULL */
  struct gpu_retired_memory *next;
} gpu_retired_memory;

/* Calls `finish` once that work is done: now, or later on any thread. Never waits. */
void gpu_retire(gpu_retired_memory *retired);

/* Finishes up to two retired blocks, if they are ready. Whoever makes a tensor's storage calls
 * this. */
void gpu_help_collect(void);

/* Stops the thread that finishes retired memory, for good. If that is in a deleter, this waits for
 * it, for up to a second. */
void gpu_stop_collecting(void);

/* ---- runtime/nvtx.c ---- */

/* If a profiler is attached, opens the NVTX range "library.op" and returns true. Only then call
 * gpu_end_range. */
bool gpu_begin_range(const char *library, const char *op);
void gpu_end_range(void);

/* ---- runtime/fault.c ---- */

/* Does the work of ext_fault_sink_open. See ext_tensor/fault.h for faults. */
ext_status gpu_open_fault_sink(ext_place gpu, const char *op, ext_fault_describer *describe,
                               ext_fault_sink *sink);

/* Raises, once, a fault that an earlier kernel on the current stream reported. */
ext_status gpu_raise_fault(ext_place gpu);

/* If `is_asked`, or under EXT_TENSOR_SYNC=1, waits for the call that was just queued, and raises
 * its fault. */
ext_status gpu_check_if_asked(ext_place gpu, bool is_asked);

/* Waits for the GPUs, prints each fault that nothing has raised, and says whether there was any. */
bool gpu_print_lost_faults(void);
