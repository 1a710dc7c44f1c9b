/* How many threads a parallel loop has.
 *
 * We share OpenMP's workers with PyTorch, and OpenMP ends and restarts them whenever a team's size
 * changes. So the two libraries also share one thread count: OpenMP's own, of which each calling
 * thread has a copy. */
#include <dlfcn.h>
#include <ext_tensor/numeric.h>
#include <omp.h>
#include <stdatomic.h>

#include "base/error.h"
#include "base/team.h"

enum { MAX_THREADS = 1024 };

static atomic_int requested, requests; /* ext_set_num_threads' latest count, and its calls */
static atomic_bool torch_was_told;     /* of that count */

/* Stores a function of PyTorch's in `pointer`, or NULL if PyTorch is not loaded. */
static void find_in_torch(const char *name, void *pointer) {
  void *torch = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
  void *function = torch ? dlsym(torch, name) : NULL;
  if (torch) dlclose(torch);
  memcpy(pointer, &function, sizeof function);
}

/* PyTorch sets a thread's OpenMP count the first time that thread calls it, which could undo ours.
 * So we make that happen now. True if the count that it set is the latest setting. */
static bool introduce_to_torch(void) {
  int (*get_num_threads)(void), before = omp_get_max_threads();
  find_in_torch("_ZN2at15get_num_threadsEv", (void *)&get_num_threads);
  return get_num_threads && (get_num_threads() != before || torch_was_told);
}

static _Thread_local int seen_count, seen_requests; /* when this thread last asked */

int ext_num_threads(void) {
  if (team_ran_before_fork()) return 1;
  if (omp_get_level() > 0) return (int)ext_min(omp_get_max_threads(), MAX_THREADS);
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
