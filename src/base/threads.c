/* The parallel loop. It runs on OpenMP so as to share the workers of PyTorch, not fight them. */
#include <ext_tensor/numeric.h>
#include <omp.h>
#include <pthread.h>
#include <stdatomic.h>

#include "base/cpu.h"
#include "base/error.h"

enum {
  MAX_THREADS = 1024,
  RANGES_PER_THREAD = 16, /* so that uneven items, or a busy core, delay the end but little */
};

static atomic_int thread_count; /* our own, since OpenMP keeps one per thread */
static bool in_forked_child;    /* which has no workers, though OpenMP would wait for them */

static void note_fork(void) { in_forked_child = true; }

__attribute__((constructor)) static void set_up_threads(void) {
  thread_count = (int)ext_min(omp_get_max_threads(), MAX_THREADS);
  pthread_atfork(NULL, NULL, note_fork);
}

bool in_parallel_loop(void) { return omp_get_level() > 0; }

int ext_num_threads(void) { return in_forked_child ? 1 : thread_count; }

ext_status ext_set_num_threads(int count) {
  if (count < 1 || count > MAX_THREADS) {
    return ext_fail(EXT_INVALID_ARGUMENT, "the thread count is %d, but must be from 1 to %d", count,
                    MAX_THREADS);
  }
  thread_count = count;
  return EXT_OK;
}

ext_status ext_parallel_for(int64_t count, int64_t grain, ext_range_body *body, void *context) {
  if (!body) return error_null(__func__, "body");
  if (count <= 0) return EXT_OK;
  grain = ext_max(grain, 1);
  int threads = ext_num_threads();
  if (count / 2 < grain || threads == 1 || omp_in_parallel()) return body(0, count, context);

  int64_t ranges = ext_min(count / grain, (int64_t)threads * RANGES_PER_THREAD);
  if (ranges > threads) ranges -= ranges % threads;
  int64_t length = count / ranges, longer = count % ranges, failed_range = ranges;
  ext_status status = EXT_OK;
  char message[ERROR_CAPACITY];

  /* The team keeps its size even if there are fewer ranges: a smaller one makes OpenMP end the
   * spare workers, and start new ones for the next large loop. */
#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (int64_t range = 0; range < ranges; range++) {
    int64_t begin = range * length + ext_min(range, longer);
    ext_status result = body(begin, begin + length + (range < longer), context);
    if (result == EXT_OK) continue;
#pragma omp critical(ext_parallel_failure)
    if (range < failed_range) {
      failed_range = range;
      status = result;
      snprintf(message, sizeof message, "%s", ext_last_error());
    }
  }
  return status == EXT_OK ? EXT_OK : ext_fail(status, "%s", message);
}
