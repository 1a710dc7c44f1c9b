/* Holds on to memory until the GPU has finished with it, without making its owner wait.
 *
 * A retiree whose work is on one known stream gets an event there, and waits in a queue. One that
 * any stream may be using waits for a fence over the whole GPU. A thread of ours, the collector,
 * sees to both, so memory comes back even if the program never calls us again.
 *
 *   one stream:  gpu_retire -> queue    -> its event has passed -> finish
 *   any stream:  gpu_retire -> unfenced -> a fence -> the queue, if it is foreign -> finish
 */
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "cuda/runtime/runtime.h"

/* A fence holds up other threads' launches until the GPU is idle, so it must be worth that. A
 * little memory of ours waits for more, as it would be kept for reuse anyway. More, or any that is
 * someone else's, waits only a moment. A great deal is fenced at once. */
enum { LITTLE_BYTES = 64 << 20, MANY_BYTES = 1 << 30, LEAST_COUNTED_BYTES = 64 << 10 };
enum { FENCE_DELAY_MS = 100, POLL_MICROSECONDS = 1000 };

typedef struct list {
  gpu_retiree *first, *last;
  int64_t count;
} list;

/* No CUDA call is made, and no retiree finished, under this lock. */
static pthread_mutex_t lists_lock = PTHREAD_MUTEX_INITIALIZER;
static list queue;
static atomic_bool has_queue; /* to look at with no lock */
static struct unfenced {
  list retirees;
  size_t bytes;
  int64_t due; /* when to fence, in milliseconds; 0 while that is not worth it */
} unfenced[MAX_GPUS];

/* The collector holds one of these while it has retirees in hand, so that a drain can wait for
 * them. A foreign deleter may need Python's lock, or call us, so it runs under only the second. */
static pthread_mutex_t fencing = PTHREAD_MUTEX_INITIALIZER;
static pthread_mutex_t finishing = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;

static sem_t has_work;
static atomic_bool is_started, is_stopped;

static void push(list *l, gpu_retiree *retiree) {
  retiree->next = NULL;
  *(l->first ? &l->last->next : &l->first) = retiree;
  l->last = retiree;
  l->count++;
}

static gpu_retiree *pop(list *l) {
  gpu_retiree *retiree = l->first;
  if (retiree) l->first = retiree->next, l->count--;
  return retiree;
}

static int64_t milliseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

/* ---- The queue ---- */

static void enqueue(gpu_retiree *retiree) {
  pthread_mutex_lock(&lists_lock);
  push(&queue, retiree);
  has_queue = true;
  pthread_mutex_unlock(&lists_lock);
}

static gpu_retiree *dequeue(void) {
  pthread_mutex_lock(&lists_lock);
  gpu_retiree *retiree = pop(&queue);
  has_queue = queue.count > 0;
  pthread_mutex_unlock(&lists_lock);
  return retiree;
}

static int64_t queue_length(void) {
  pthread_mutex_lock(&lists_lock);
  int64_t length = queue.count;
  pthread_mutex_unlock(&lists_lock);
  return length;
}

/* Forgets the event if it has passed. */
static bool is_done(gpu_retiree *retiree) {
  int previous;
  if (!retiree->event) return true;
  if (gpu_enter(retiree->index, &previous) != EXT_OK) return false;
  int mode = gpu_relax_capture();
  if (cudaEventQuery(retiree->event) == cudaSuccess) {
    cudaEventDestroy(retiree->event);
    retiree->event = NULL;
  } else {
    cudaGetLastError(); /* "not ready" is no failure */
  }
  gpu_restore_capture(mode);
  gpu_leave(retiree->index, previous);
  return !retiree->event;
}

/* Finishes the first in the queue, or sends it to the back. */
static void look_at_next(void) {
  gpu_retiree *retiree = dequeue();
  if (retiree) (is_done(retiree) ? retiree->finish : enqueue)(retiree);
}

/* The collector alone could not keep up with a busy Python, whose lock each deleter may wait for.
 * Looking at two for each one that is made keeps the queue short, at a fixed cost. */
void gpu_help_collect(void) {
  for (int i = 0; i < 2 && has_queue && !is_stopped; i++) look_at_next();
}

/* ---- Fences ---- */

static void await_fence(gpu_retiree *retiree) {
  pthread_mutex_lock(&lists_lock);
  struct unfenced *u = &unfenced[retiree->index];
  push(&u->retirees, retiree);
  u->bytes += retiree->bytes > LEAST_COUNTED_BYTES ? retiree->bytes : LEAST_COUNTED_BYTES;
  if (!u->due && (retiree->is_foreign || u->bytes >= LITTLE_BYTES))
    u->due = milliseconds() + FENCE_DELAY_MS;
  if (u->bytes >= MANY_BYTES) u->due = 1;
  pthread_mutex_unlock(&lists_lock);
}

static int64_t time_of_fence(int index) {
  pthread_mutex_lock(&lists_lock);
  int64_t due = unfenced[index].due;
  pthread_mutex_unlock(&lists_lock);
  return due;
}

/* `wait` must wait for all of the current GPU's work. */
static ext_status fence_with(int index, ext_status (*wait)(void)) {
  pthread_mutex_lock(&lists_lock);
  list taken = unfenced[index].retirees;
  unfenced[index] = (struct unfenced){0};
  pthread_mutex_unlock(&lists_lock);
  ext_status status = wait();
  for (gpu_retiree *retiree; (retiree = pop(&taken));)
    (status != EXT_OK ? await_fence : retiree->is_foreign ? enqueue : retiree->finish)(retiree);
  return status;
}

static ext_status synchronize(void) { return cuda_status(cudaDeviceSynchronize(), "synchronize"); }

ext_status retirees_drain(int index) {
  pthread_mutex_lock(&fencing);
  ext_status status = fence_with(index, synchronize);
  pthread_mutex_unlock(&fencing);
  pthread_mutex_lock(&finishing);
  for (int64_t left = queue_length(); left > 0; left--) look_at_next();
  pthread_mutex_unlock(&finishing);
  return status;
}

ext_status retirees_free_ours(int index) {
  pthread_mutex_lock(&fencing);
  ext_status status = fence_with(index, gpu_fence);
  pthread_mutex_unlock(&fencing);
  sem_post(&has_work); /* for the foreign ones */
  return status;
}

/* ---- The collector ---- */

/* True if a fence is still to come. */
static bool fence_if_due(int index) {
  int64_t due = time_of_fence(index);
  if (!due || due > milliseconds()) return due != 0;
  int previous;
  pthread_mutex_lock(&fencing);
  if (!is_stopped && gpu_enter(index, &previous) == EXT_OK) {
    if (fence_with(index, gpu_fence) == EXT_OK) pool_trim_excess(index);
    gpu_leave(index, previous);
  }
  pthread_mutex_unlock(&fencing);
  return time_of_fence(index) != 0;
}

/* True if anything is still waiting. */
static bool collect(void) {
  bool is_waiting = false;
  for (uint64_t left = gpus_in_use(); left; left &= left - 1)
    is_waiting |= fence_if_due(__builtin_ctzll(left));
  pthread_mutex_lock(&finishing);
  for (int64_t left = queue_length(); left > 0 && !is_stopped; left--) look_at_next();
  pthread_mutex_unlock(&finishing);
  return is_waiting || has_queue;
}

static void *run_collector(void *unused) {
  pthread_setname_np(pthread_self(), "ext_collector");
  while (!is_stopped) {
    sem_wait(&has_work);
    do {
      usleep(POLL_MICROSECONDS);
      while (sem_trywait(&has_work) == 0) { /* one round serves them all */
      }
    } while (!is_stopped && collect());
  }
  return unused;
}

void gpu_stop_collecting(void) {
  if (atomic_exchange(&is_stopped, true) || !is_started) return;
  struct timespec deadline; /* as a deleter may be waiting for a lock that our caller holds */
  clock_gettime(CLOCK_REALTIME, &deadline);
  deadline.tv_sec++;
  if (pthread_mutex_timedlock(&fencing, &deadline) == 0) pthread_mutex_unlock(&fencing);
  if (pthread_mutex_timedlock(&finishing, &deadline) == 0) pthread_mutex_unlock(&finishing);
}

static void wake_collector(void) {
  sem_post(&has_work);
  if (is_stopped || !gpus_in_use() || atomic_exchange(&is_started, true)) return;
  sigset_t all, usual; /* signals are the program's own business */
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &usual);
  pthread_t thread;
  if (pthread_create(&thread, NULL, run_collector, NULL) == 0) {
    pthread_detach(thread);
    atexit(gpu_stop_collecting); /* which so runs before CUDA's own end */
  } else {
    is_started = false;
  }
  pthread_sigmask(SIG_SETMASK, &usual, NULL);
}

/* A child has no collector, which may have held a lock, and can't free what its parent left. */
static void start_afresh(void) {
  lists_lock = fencing = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
  finishing = (pthread_mutex_t)PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
  queue = (list){0};
  memset(unfenced, 0, sizeof unfenced);
  has_queue = is_started = false;
  sem_init(&has_work, 0, 0);
}

__attribute__((constructor)) static void watch_forks(void) {
  sem_init(&has_work, 0, 0);
  pthread_atfork(NULL, NULL, start_afresh);
}

/* ---- Retiring ---- */

void retiree_is_ready(gpu_retiree *retiree) {
  enqueue(retiree);
  wake_collector();
}

typedef enum progress { IDLE, MARKED, UNKNOWN } progress;

/* Marks the end of the work on the retiree's stream with an event, if any work is left. */
static progress mark(gpu_retiree *retiree) {
  if (retiree->any_stream || gpu_stream_is_capturing(retiree->index, retiree->stream))
    return UNKNOWN;
  int mode = gpu_relax_capture();
  cudaEvent_t event = NULL;
  progress found = cudaStreamQuery(retiree->stream) == cudaSuccess ? IDLE : UNKNOWN;
  if (found != IDLE && cudaEventCreateWithFlags(&event, cudaEventDisableTiming) == cudaSuccess &&
      cudaEventRecord(event, retiree->stream) == cudaSuccess) {
    found = MARKED;
    retiree->event = event;
  } else if (event) {
    cudaEventDestroy(event);
  }
  cudaGetLastError();
  gpu_restore_capture(mode);
  return found;
}

void gpu_retire(gpu_retiree *retiree) {
  int index = retiree->index, previous;
  progress found = UNKNOWN;
  if (gpu_enter(index, &previous) == EXT_OK) {
    found = mark(retiree);
    gpu_leave(index, previous);
  }
  (found == IDLE ? retiree->finish : found == MARKED ? enqueue : await_fence)(retiree);
  if (found != IDLE) wake_collector();
}
