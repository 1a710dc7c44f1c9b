/* Runs an op's code in such a way that it can be left early, by a mistake or by a C++ exception. */
#pragma once

#include <ext_tensor.h>

/* The runtime is C, so an op library that has C++ in it lends these. In any other, both are NULL.
 */
typedef struct unwinder {
  ext_status (*catch_exceptions)(ext_guarded_ *run, void *context);
  void (*throw_failure)(void);
} unwinder;

/* Gives the status of `run`, or else the failure with which it was left. */
ext_status guard_run(unwinder library, ext_guarded_ *run, void *context);

/* That of the code which this thread is running, to guard its parallel loops with. */
unwinder guard_unwinder(void);

/* Leaves this thread's innermost guard_run, with its latest failure. It returns if there is no way
 * out: on a thread that the op started itself, or within an OpenMP region of the op's own. */
void guard_leave(void);
