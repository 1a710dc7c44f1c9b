/* The parallel loop. It runs on OpenMP so as to share the workers of PyTorch, not fight them. */
#include <ext_tensor/numeric.h>
#include <omp.h>
#include <pthread.h>
#include <stdatomic.h>

#include "base/cpu.h"
#include "base/error.h"
#include "base/guard.h"
#include "base/team.h"

enum {
  RANGES_PER_THREAD = 16, /* so that uneven items, or a busy core, delay the end but little */
  MIN_RANGES_TO_HELP =
      4, /* in a shorter share, moving data between caches costs more than it saves */
};

typedef struct range {
  ext_range_body *body;
  void *context;
  int64_t begin, end;
} range;

static ext_status call_body(void *given) {
  const range *r = given;
  return r->body(r->begin, r->end, r->context);
}

/* A thread starts on a share of its own. That is the part of a tensor which PyTorch's loops give it
 * too, so it may be in its cache. Then it helps with what is left of the others. */
typedef struct share {
  _Alignas(CACHE_LINE) atomic_int taken; /* ranges */
} share;

typedef struct loop {
  ext_range_body *body;
  void *context;
  unwinder library;
  int64_t length, longer; /* of a range, and how many ranges have one item more */
  int share_count, ranges_per_share;
  share *shares;

  pthread_mutex_t failing;
  int64_t failed_at;
  ext_status status;
  char message[ERROR_CAPACITY];
} loop;

static void run_range(loop *l, int64_t number) {
  int64_t begin = number * l->length + ext_min(number, l->longer);
  range r = {l->body, l->context, begin, begin + l->length + (number < l->longer)};
  ext_status status = guard_run(l->library, call_body, &r);
  if (status == EXT_OK) return;
  pthread_mutex_lock(&l->failing);
  if (begin < l->failed_at) {
    l->failed_at = begin;
    l->status = status;
    snprintf(l->message, sizeof l->message, "%s", ext_last_error());
  }
  pthread_mutex_unlock(&l->failing);
}

static void run_shares(void *context) {
  loop *l = context;
  int own = omp_get_thread_num(), count = l->share_count, each = l->ranges_per_share;
  if (each == 1) {
    for (int i = own; i < count; i += omp_get_num_threads()) run_range(l, i);
    return;
  }
  for (int i = 0; i < count; i++) {
    int index = (own + i) % count;
    atomic_int *taken = &l->shares[index].taken;
    while (*taken < each) {
      int next = (*taken)++;
      if (next < each) run_range(l, (int64_t)index * each + next);
    }
  }
}

ext_status ext_parallel_for(int64_t count, int64_t grain, ext_range_body *body, void *context) {
  if (!body) return error_null(__func__, "body");
  if (count <= 0) return EXT_OK;
  grain = ext_max(grain, 1);
  int threads = count / 2 < grain || omp_in_parallel() ? 1 : ext_num_threads();
  if (threads == 1)
    return guard_run(guard_unwinder(), call_body, &(range){body, context, 0, count});

  int share_count = (int)ext_min(count / grain, threads);
  int each = (int)ext_min(count / grain / share_count, RANGES_PER_THREAD);
  if (each < MIN_RANGES_TO_HELP) each = 1;
  int ranges = share_count * each;
  share shares[share_count];
  for (int i = 0; i < share_count; i++) atomic_init(&shares[i].taken, 0);
  loop l = {.body = body,
            .context = context,
            .library = guard_unwinder(),
            .length = count / ranges,
            .longer = count % ranges,
            .share_count = share_count,
            .ranges_per_share = each,
            .shares = shares,
            .failing = PTHREAD_MUTEX_INITIALIZER,
            .failed_at = count};

  team_run(threads, run_shares, &l); /* all of them, even if there are fewer shares */
  return l.status == EXT_OK ? EXT_OK : ext_fail(l.status, "%s", l.message);
}
