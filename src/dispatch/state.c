/* ext_state: what an op keeps between calls, such as a cuBLAS handle. Each thread has a list of its
 * own, with an entry for each place and `make` function, so no lock is needed. */
#include <pthread.h>
#include <stdlib.h>

#include "dispatch/call.h"

typedef struct kept_state {
  struct kept_state *older;
  void *(*make)(ext_call *);
  void (*destroy)(void *);
  ext_place place;
  void *value;
} kept_state;

static pthread_key_t newest_state;

static void destroy_state(const kept_state *state) {
  int previous;
  if (!place_is_gpu(state->place)) {
    state->destroy(state->value);
  } else if (gpu_enter(state->place.index, &previous) == EXT_OK) {
    state->destroy(state->value);
    gpu_leave(state->place.index, previous);
  }
}

static void end_thread(void *newest) {
  for (kept_state *state = newest, *older; state; state = older) {
    older = state->older;
    if (state->destroy) destroy_state(state);
    free(state);
  }
}

__attribute__((constructor)) static void make_key(void) {
  pthread_key_create(&newest_state, end_thread);
}

typedef struct making {
  ext_call *call;
  void *(*make)(ext_call *);
  void *value;
} making;

static ext_status run_make(void *given) {
  making *m = given;
  m->value = m->make(m->call);
  return EXT_OK;
}

/* `make` may call cudaMalloc and the like, which a graph capture would else forbid. */
static void *make_guarded(ext_call *call, void *(*make)(ext_call *)) {
  making m = {call, make, NULL};
  int mode = place_is_gpu(call->place) ? gpu_relax_capture() : 0;
  guard_run(call->op->unwinder, run_make, &m);
  if (place_is_gpu(call->place)) gpu_restore_capture(mode);
  return m.value;
}

static void *make_state(ext_call *call, void *(*make)(ext_call *), void (*destroy)(void *)) {
  unsigned failures = error_count;
  void *value = make_guarded(call, make);
  if (!value) {
    if (error_count == failures) ext_fail(EXT_RUNTIME_ERROR, "its state could not be made");
    return NULL;
  }
  kept_state *state = malloc(sizeof *state);
  if (state)
    *state = (kept_state){pthread_getspecific(newest_state), make, destroy, call->place, value};
  if (state && pthread_setspecific(newest_state, state) == 0) return value;
  free(state);
  if (destroy) destroy(value);
  error_no_memory(sizeof *state);
  return NULL;
}

void *ext_state(ext_call *call, void *(*make)(ext_call *), void (*destroy)(void *)) {
  if (!call || !make) return FAIL_NULL(EXT_INVALID_ARGUMENT, "%s: an argument is NULL", __func__);
  for (kept_state *state = pthread_getspecific(newest_state); state; state = state->older) {
    if (state->make == make && ext_place_equal(state->place, call->place)) return state->value;
  }
  void *value = make_state(call, make, destroy);
  if (!value) call_note_failure(call);
  return value;
}
