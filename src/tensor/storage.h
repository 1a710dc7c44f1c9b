/* Counted memory that handles and exports share. */
#pragma once

#include <stdatomic.h>

#include "cuda/gpu.h"

typedef struct storage {
  gpu_retiree retiree; /* first, so that its callback can find the rest */
  atomic_long references;
  ext_place place;
  void *stream; /* on which it was made or imported; each use ends up ordered on this one */
  void *owned;  /* NULL if borrowed */
  size_t bytes;
  void (*deleter)(void *owner);
  void *owner;
  uint64_t made_in;             /* the capture whose graph allocates it, or 0 */
  atomic_uint_fast64_t tied_to; /* the latest capture whose graph keeps it alive */
  bool has_proxy;               /* `stream` stands in for a thread's own default stream */
  bool frozen; /* its values are complete and final, so no stream has anything to wait for */
  atomic_bool has_unknown_users; /* an export or a graph, on streams that we can't know */
} storage;

storage *storage_allocate(ext_place place, size_t bytes);

/* On failure the deleter is not called. */
storage *storage_borrow(ext_place place, size_t bytes, void (*deleter)(void *), void *owner);

/* Each takes NULL. */
storage *storage_retain(storage *s);
void storage_release(storage *s);

/* Waits for the values of new storage, which any streams may then read at once, and none write. */
ext_status storage_freeze(storage *s);

/* Bracket work on the current stream: it then follows earlier uses, and precedes later ones. If the
 * stream is being captured, the graph keeps the storage alive. Each takes NULL. */
ext_status storage_begin_use(storage *s);
ext_status storage_end_use(const storage *s);

/* As storage_begin_use, for a user who won't say when, or on which stream, its work ends. */
ext_status storage_begin_export(storage *s);
