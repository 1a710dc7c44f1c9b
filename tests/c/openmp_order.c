/* Tells the thread sanitizer what it can't see within libgomp: a parallel region follows all that
 * came before it, and ends before all that comes after. This stands in front of libgomp's entry. */
#include <dlfcn.h>
#include <sanitizer/tsan_interface.h>
#include <string.h>

typedef void region_runner(void (*body)(void *), void *context, unsigned threads, unsigned flags);

typedef struct region {
  void (*body)(void *);
  void *context;
  char began, ended; /* only their addresses are used */
} region;

static void run_share(void *argument) {
  region *r = argument;
  __tsan_acquire(&r->began);
  r->body(r->context);
  __tsan_release(&r->ended);
}

__attribute__((visibility("default"))) region_runner GOMP_parallel;

void GOMP_parallel(void (*body)(void *), void *context, unsigned threads, unsigned flags) {
  region_runner *real;
  void *symbol = dlsym(RTLD_NEXT, __func__);
  memcpy((void *)&real, (void *)&symbol, sizeof real);
  region r = {body, context, 0, 0};
  __tsan_release(&r.began);
  real(run_share, &r, threads, flags);
  __tsan_acquire(&r.ended);
}
