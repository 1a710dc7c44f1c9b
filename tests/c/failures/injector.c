/* The countdown to a failure, and the wrappers of the allocator. */
#include "injector.h"

#include <errno.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/prctl.h>

static atomic_bool is_armed;
static fault_kind armed_kind;
static atomic_long calls_left, held;
static _Atomic(const char *) failed_function;
_Thread_local int current_gpu;

void ext_injector_arm(fault_kind kind, long skipped) {
  armed_kind = kind;
  calls_left = skipped;
  failed_function = NULL;
  is_armed = true;
}

const char *ext_injector_disarm(void) {
  is_armed = false;
  return failed_function;
}

int ext_injector_current_gpu(void) { return current_gpu; }
void ext_injector_select_gpu(int gpu) { current_gpu = gpu; }
long ext_injector_held(void) { return held; }
void note_held(long change) { held += change; }

/* Whether this is the library's collector thread. It runs at unpredictable times, so counting its
 * calls would make the number of steps vary. */
static bool is_collector(void) {
  char name[16] = "";
  prctl(PR_GET_NAME, name);
  return strcmp(name, "ext_collector") == 0;
}

bool is_to_fail(bool is_cuda, const char *function) {
  if (!is_armed || is_cuda != (armed_kind == ONE_CUDA_CALL) || is_collector()) return false;
  long left = calls_left--;
  if (left == 0) failed_function = function;
  return left == 0 || (left < 0 && armed_kind == EVERY_LATER_ALLOCATION);
}

static void *hold(void *memory) {
  held += memory != NULL;
  return memory;
}

#define ALLOCATE(name, ...) (is_to_fail(false, #name) ? NULL : hold(__real_##name(__VA_ARGS__)))

WRAP(void *, malloc, size_t bytes) { return ALLOCATE(malloc, bytes); }
WRAP(void *, calloc, size_t count, size_t size) { return ALLOCATE(calloc, count, size); }
WRAP(char *, strdup, const char *text) { return ALLOCATE(strdup, text); }

WRAP(void *, aligned_alloc, size_t alignment, size_t bytes) {
  return ALLOCATE(aligned_alloc, alignment, bytes);
}

WRAP(void *, realloc, void *old, size_t bytes) {
  void *grown = ALLOCATE(realloc, old, bytes);
  held -= grown && old;
  return grown;
}

WRAP(int, posix_memalign, void **memory, size_t alignment, size_t bytes) {
  int error = is_to_fail(false, "posix_memalign") ? ENOMEM
                                                  : __real_posix_memalign(memory, alignment, bytes);
  held += error == 0;
  return error;
}

WRAP(void, free, void *memory) {
  held -= memory != NULL;
  __real_free(memory);
}
