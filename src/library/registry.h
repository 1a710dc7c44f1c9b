/* The registry of op libraries in this process, each with its ops. None is ever removed.
 *
 * Ops register themselves from their library's constructors, while dlopen runs. A library may be
 * rebuilt and loaded again, so several can have one name, and the one of highest *rank* is found. A
 * library that is being loaded is "on hold", with a rank below all others, until its declarations
 * have passed their checks. So a faulty build never displaces a working one. */
#pragma once

#include <stdatomic.h>

#include "declaration/op.h"

enum { RANK_REFUSED = -1, RANK_ON_HOLD };

struct ext_library {
  const char *name;
  const void *object; /* the dynamic linker's record of the file that holds it, or NULL */
  _Atomic(const ext_op *) newest_op;
  atomic_long rank; /* of the libraries of one name, the highest is the one that is found */
  struct ext_library *older;
};

/* While set, what this thread registers takes the place of no other library. */
extern _Thread_local bool registry_on_hold;

/* Follow `older` for the rest. */
ext_library *registry_newest_library(void);

/* Fails if an op of a file could not be registered. */
ext_status registry_check_complete(const void *object);

/* Checks every declaration of a library, and then makes it the latest of its name. */
ext_status registry_promote(ext_library *library);

/* Hides what a file registered while on hold, so that no op of a failed load can be found. */
void registry_refuse(const void *object);

/* detach.c: lets a library keep running if its file is overwritten. No other thread may be running
 * its code meanwhile. */
void detach_from_file(const void *object);

/* ---- Exported for hosts; see dispatch/host.h ---- */

/* The latest library of a name, or NULL. */
EXT_API const ext_library *ext_host_library(const char *name);

/* Walks the latest library of each name, from NULL to NULL. */
EXT_API const ext_library *ext_host_next_library(const ext_library *library);

/* The head of a library's list of ops. Follow `older` for the rest. */
EXT_API const ext_op *ext_host_newest_op(const ext_library *library);
