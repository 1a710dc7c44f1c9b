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
  size_t owned_bytes;
  void (*deleter)(void *owner);
  void *owner;
  bool made_in_capture;
  bool frozen; /* its values are complete and final, so no stream has anything to wait for */
  atomic_bool exported;
} storage;

storage *storage_allocate(ext_place place, size_t bytes);
storage *storage_borrow(ext_place place, void (*deleter)(void *), void *owner);

/* Each takes NULL. */
storage *storage_retain(storage *s);
void storage_release(storage *s);

/* Waits for the values of new storage, which any streams may then read at once, and none write. */
ext_status storage_freeze(storage *s);

/* Bracket work on the current stream: it then follows earlier uses, and precedes later ones. */
ext_status storage_begin_use(const storage *s);
ext_status storage_end_use(const storage *s);
