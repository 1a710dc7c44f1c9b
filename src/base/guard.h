/* Runs an op's own code, such as a kernel, so that it can be abandoned midway.
 *
 * When a kernel asks for an input that it did not declare, returning NULL would only make it crash.
 * So the accessor records the error and jumps out of the kernel, back to guard_run. A C++ exception
 * ends there too. */
#pragma once

#include <ext_tensor.h>

/* The runtime is C, and can't throw or catch. An op library with C++ in it supplies these two
 * functions; for any other, both are NULL. */
typedef struct unwinder {
  ext_status (*catch_exceptions)(ext_guarded_ *run, void *context);
  void (*throw_failure)(void);
} unwinder;

/* Calls `run`. Gives its status, or the failure with which it was abandoned. */
ext_status guard_run(unwinder library, ext_guarded_ *run, void *context);

/* The unwinder of the op that this thread is running. A parallel loop passes it to its workers. */
unwinder guard_unwinder(void);

/* Jumps back to this thread's innermost guard_run, which gives the latest failure. It returns
 * instead where no jump is safe: on a thread that the op started itself, or within an OpenMP region
 * of the op's own. */
void guard_leave(void);
