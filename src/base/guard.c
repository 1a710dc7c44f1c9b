/* The guard of guard.h: setjmp and longjmp for an op in C, and try and catch for one in C++. */
#include "base/guard.h"

#include <omp.h>
#include <setjmp.h>

typedef struct guard {
  unwinder library;
  int parallel_level;
  jmp_buf way_out; /* for C. C++ throws instead, as longjmp would skip its destructors */
} guard;

static _Thread_local guard *innermost;

static ext_status run_in_c(guard *g, ext_guarded_ *run, void *context) {
  if (setjmp(g->way_out) != 0) return ext_last_status();
  return run(context);
}

ext_status guard_run(unwinder library, ext_guarded_ *run, void *context) {
  guard g, *outer = innermost;
  g.library = library;
  g.parallel_level = omp_get_level();
  innermost = &g;
  ext_status status = library.catch_exceptions ? library.catch_exceptions(run, context)
                                               : run_in_c(&g, run, context);
  innermost = outer;
  return status;
}

unwinder guard_unwinder(void) { return innermost ? innermost->library : (unwinder){0}; }

void guard_leave(void) {
  if (!innermost || innermost->parallel_level != omp_get_level()) return;
  if (innermost->library.throw_failure) innermost->library.throw_failure();
  longjmp(innermost->way_out, 1);
}
