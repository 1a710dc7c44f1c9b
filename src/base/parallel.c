/* ext_parallel_for. It uses OpenMP, so that it shares PyTorch's worker threads rather than
 * competing with them for the cores.
 *
 * The schedule is static with work stealing. The items are cut into one share for each thread, and
 * each share into ranges. A thread does its own share first. PyTorch's loops give it the same part
 * of a tensor, so the data may still be in its cache. It then takes ranges that are left in the
 * others'.
 *
 *   items    |-------------------------------------------------|
 *   shares   | thread 0       | thread 1       | thread 2      |
 *   ranges   |    |    |   |  |    |    |   |  |    |   |   |  | */
#include <ext_tensor/numeric.h>
#include <omp.h>
#include <pthread.h>
#include <stdatomic.h>

#include "base/cpu.h"
#include "base/error.h"
#include "base/guard.h"
#include "base/team.h"

enum {
  RANGES_PER_THREAD = 16, /* so that slow items, or a busy core, barely delay the end */
  /* Stealing from a shorter share would move data between caches, and cost more than it saves. */
  MIN_RANGES_TO_STEAL = 4,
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

/* Each has a cache line to itself, so that threads don't slow each other by counting. */
typedef struct share {
  _Alignas(CACHE_LINE) atomic_int taken; /* how many of its ranges have been started */
} share;

typedef struct loop {
  ext_range_body *body;
  void *context;
  unwinder library;
  int64_t length; /* of a range, in items */
  int64_t longer; /* how many ranges, at the start, have one item more */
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
  if (each < MIN_RANGES_TO_STEAL) each = 1;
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

  team_run(threads, run_shares, &l); /* not share_count: a new size restarts OpenMP's workers */
  return l.status == EXT_OK ? EXT_OK : ext_fail(l.status, "%s", l.message);
}
