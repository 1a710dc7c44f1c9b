/* Storage: a reference-counted block of memory, which handles and DLPack exports share.
 *
 * On a GPU, work is still queued when the last handle goes, so the hard part is when to free. Each
 * storage has a home stream, the one on which it was made. A use on another stream first waits for
 * the home stream, and the home stream then waits for that use. So a free that is queued on the
 * home stream comes after every use:
 *
 *   home stream    allocate --+------------+-- free
 *                             |            |
 *   other stream              +-- kernel --+
 *
 * That fails when users are out of our sight, as after an export or in a CUDA graph. Such storage
 * is "retired" instead: src/cuda/ frees it once the GPU has finished all the work queued before. */
#pragma once

#include <stdatomic.h>

#include "cuda/gpu.h"

typedef struct storage {
  gpu_retired_memory retired; /* first, so that its callback can find the rest */
  atomic_long references;
  ext_place place;
  void *stream; /* its home stream */
  void *owned;  /* NULL if borrowed */
  size_t bytes;
  void (*deleter)(void *owner);
  void *owner;
  uint64_t made_in;             /* the id of the graph capture that allocated it, or 0 */
  atomic_uint_fast64_t tied_to; /* the latest capture whose graph keeps it alive */
  bool has_proxy;               /* `stream` stands in for cudaStreamPerThread */
  bool frozen; /* its values are complete and final, so no stream has anything to wait for */
  atomic_bool has_unknown_users; /* an export or a graph, on streams that we can't know */
} storage;

storage *storage_allocate(ext_place place, size_t bytes);

/* On failure the deleter is not called. */
storage *storage_borrow(ext_place place, size_t bytes, void (*deleter)(void *), void *owner);

/* Both accept NULL. */
storage *storage_retain(storage *s);
void storage_release(storage *s);

/* Waits for the values of new storage, which any streams may then read at once, and none write. */
ext_status storage_freeze(storage *s);

/* Put these around work on the current stream, to order it after earlier uses and before later
 * ones. If the stream is being captured, the graph keeps the storage alive. Both accept NULL. */
ext_status storage_begin_use(storage *s);
ext_status storage_end_use(const storage *s);

/* As storage_begin_use, for a user who won't say when, or on which stream, its work ends. */
ext_status storage_begin_export(storage *s);
