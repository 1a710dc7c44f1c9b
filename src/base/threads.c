/* The parallel loop. It runs on OpenMP so as to share the workers of PyTorch, not fight them.
 *
 * OpenMP ends and restarts workers whenever a team's size changes. So the two libraries also share
 * one thread count: OpenMP's own, of which each calling thread has a copy. */
#include <dlfcn.h>
#include <ext_tensor/numeric.h>
#include <omp.h>
#include <pthread.h>
#include <stdatomic.h>

#include "base/cpu.h"
#include "base/error.h"

enum {
  MAX_THREADS = 1024,
  RANGES_PER_THREAD = 16, /* so that uneven items, or a busy core, delay the end but little */
  MIN_RANGES_TO_HELP =
      4, /* in a shorter share, moving data between caches costs more than it saves */
};

static atomic_int requested, requests; /* ext_set_num_threads' latest count, and how many came */
static atomic_bool torch_was_told;     /* of that count */
static bool in_forked_child;           /* which has no workers, though OpenMP would wait for them */

static void note_fork(void) { in_forked_child = true; }

__attribute__((constructor)) static void watch_forks(void) {
  pthread_atfork(NULL, NULL, note_fork);
}

bool in_parallel_loop(void) { return omp_get_level() > 0; }

/* Stores a function of PyTorch's in `pointer`, or NULL if PyTorch is not loaded. */
static void find_in_torch(const char *name, void *pointer) {
  void *torch = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
  void *function = torch ? dlsym(torch, name) : NULL;
  if (torch) dlclose(torch);
  memcpy(pointer, &function, sizeof function);
}

/* PyTorch gives a thread its count when it first meets it. True if that is the latest setting. */
static bool introduce_to_torch(void) {
  int (*get_num_threads)(void), before = omp_get_max_threads();
  find_in_torch("_ZN2at15get_num_threadsEv", (void *)&get_num_threads);
  return get_num_threads && (get_num_threads() != before || torch_was_told);
}

static _Thread_local int seen_count, seen_requests; /* at this thread's last look */

int ext_num_threads(void) {
  if (in_forked_child) return 1;
  if (in_parallel_loop()) return (int)ext_min(omp_get_max_threads(), MAX_THREADS);
  int now = requests;
  if (!seen_count || seen_requests != now) {
    bool has_its_own = seen_count ? omp_get_max_threads() != seen_count : introduce_to_torch();
    if (!has_its_own && now > 0) omp_set_num_threads(requested);
  }
  seen_requests = now;
  seen_count = omp_get_max_threads();
  return (int)ext_min(seen_count, MAX_THREADS);
}

ext_status ext_set_num_threads(int count) {
  if (count < 1 || count > MAX_THREADS) {
    return ext_fail(EXT_INVALID_ARGUMENT, "the thread count is %d, but must be from 1 to %d", count,
                    MAX_THREADS);
  }
  void (*set_num_threads)(int);
  find_in_torch("_ZN2at15set_num_threadsEi", (void *)&set_num_threads);
  if (set_num_threads) set_num_threads(count);
  torch_was_told = set_num_threads != NULL;
  omp_set_num_threads(count);
  requested = seen_count = count;
  seen_requests = ++requests;
  return EXT_OK;
}

/* A thread starts on a share of its own. That is the part of a tensor which PyTorch's loops give it
 * too, so it may be in its cache. Then it helps with what is left of the others. */
typedef struct share {
  _Alignas(CACHE_LINE) atomic_int taken; /* ranges */
} share;

typedef struct loop {
  ext_range_body *body;
  void *context;
  int64_t length, longer; /* of a range, and how many ranges have one item more */
  int ranges_per_share;
  share *shares;

  pthread_mutex_t failing;
  int64_t failed_at;
  ext_status status;
  char message[ERROR_CAPACITY];
} loop;

static void run_range(loop *l, int64_t range) {
  int64_t begin = range * l->length + ext_min(range, l->longer);
  ext_status status = l->body(begin, begin + l->length + (range < l->longer), l->context);
  if (status == EXT_OK) return;
  pthread_mutex_lock(&l->failing);
  if (begin < l->failed_at) {
    l->failed_at = begin;
    l->status = status;
    snprintf(l->message, sizeof l->message, "%s", ext_last_error());
  }
  pthread_mutex_unlock(&l->failing);
}

static void run_shares(loop *l, int count) {
  int own = omp_get_thread_num(), each = l->ranges_per_share;
  if (each == 1) {
    for (int range = own; range < count; range += omp_get_num_threads()) run_range(l, range);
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
  if (threads == 1) return body(0, count, context);

  int share_count = (int)ext_min(count / grain, threads);
  int each = (int)ext_min(count / grain / share_count, RANGES_PER_THREAD);
  if (each < MIN_RANGES_TO_HELP) each = 1;
  int ranges = share_count * each;
  share shares[share_count];
  for (int i = 0; i < share_count; i++) atomic_init(&shares[i].taken, 0);
  loop l = {.body = body,
            .context = context,
            .length = count / ranges,
            .longer = count % ranges,
            .ranges_per_share = each,
            .shares = shares,
            .failing = PTHREAD_MUTEX_INITIALIZER,
            .failed_at = count};

#pragma omp parallel num_threads(threads) /* all of them, even if there are fewer shares */
  run_shares(&l, share_count);
  return l.status == EXT_OK ? EXT_OK : ext_fail(l.status, "%s", l.message);
}
