/* Deferred freeing: holds on to memory until the GPU has finished with it, without making its owner
 * wait. Such memory is "retired" (see gpu_retired_memory), and is "finished" when its callback
 * frees it.
 *
 * If its work is on one known stream, it gets an event there, and waits in a queue. If any stream
 * may be using it, it waits for a fence over the whole GPU (see gpu_fence):
 *
 *   one stream:  gpu_retire -> queue    -> its event has passed -> finish
 *   any stream:  gpu_retire -> unfenced -> a fence -> the queue, if it is foreign -> finish
 *
 * "Foreign" memory is someone else's, such as a DLPack tensor's, and its deleter may take any lock.
 * A thread of ours, the "collector", polls the queue and makes the fences. So memory comes back
 * even if the program never calls the library again. */
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "cuda/runtime/runtime.h"

/* A fence holds up other threads' launches until the GPU is idle, so it must free enough to be
 * worth that. It depends on the bytes that are waiting, where a small block counts as
 * MIN_COUNTED_BYTES:
 *
 *   under FENCE_SOON_BYTES, and all ours   no fence, as they would be cached anyway
 *   more, or any that are foreign          a fence after FENCE_DELAY_MS
 *   FENCE_NOW_BYTES or more                a fence at once */
enum { FENCE_SOON_BYTES = 64 << 20, FENCE_NOW_BYTES = 1 << 30, MIN_COUNTED_BYTES = 64 << 10 };
enum { FENCE_DELAY_MS = 100, POLL_MICROSECONDS = 1000 };

typedef struct retired_list {
  gpu_retired_memory *first, *last;
  int64_t count;
} retired_list;

/* Guards `queue` and `unfenced`. No CUDA call is made under it, and nothing is finished. */
static pthread_mutex_t lists_lock = PTHREAD_MUTEX_INITIALIZER;
static retired_list queue;
static atomic_bool has_queue; /* so that an empty queue can be seen with no lock */
static struct unfenced {
  retired_list list;
  size_t bytes;
  int64_t due; /* when to fence, in milliseconds; 0 while that is not worth it */
} unfenced[MAX_GPUS];

/* The collector holds one of these while it has taken memory off the lists, so that
 * retired_finish_all can wait until it is through. A foreign deleter may need Python's lock, or
 * call this library, so it runs under only the second, which is recursive. */
static pthread_mutex_t fence_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_mutex_t finish_lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;

static sem_t has_work;
static atomic_bool is_started, is_stopped;

static void push(retired_list *list, gpu_retired_memory *retired) {
  retired->next = NULL;
  *(list->first ? &list->last->next : &list->first) = retired;
  list->last = retired;
  list->count++;
}

static gpu_retired_memory *pop(retired_list *list) {
  gpu_retired_memory *retired = list->first;
  if (retired) list->first = retired->next, list->count--;
  return retired;
}

static int64_t milliseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

/* ---- The queue ---- */

static void enqueue(gpu_retired_memory *retired) {
  pthread_mutex_lock(&lists_lock);
  push(&queue, retired);
  has_queue = true;
  pthread_mutex_unlock(&lists_lock);
}

static gpu_retired_memory *dequeue(void) {
  pthread_mutex_lock(&lists_lock);
  gpu_retired_memory *retired = pop(&queue);
  has_queue = queue.count > 0;
  pthread_mutex_unlock(&lists_lock);
  return retired;
}

static int64_t queue_length(void) {
  pthread_mutex_lock(&lists_lock);
  int64_t length = queue.count;
  pthread_mutex_unlock(&lists_lock);
  return length;
}

/* Whether the work on this memory is done. If so, this destroys the event. */
static bool is_done(gpu_retired_memory *retired) {
  int previous;
  if (!retired->event) return true;
  if (gpu_enter(retired->index, &previous) != EXT_OK) return false;
  int mode = gpu_relax_capture();
  if (cudaEventQuery(retired->event) == cudaSuccess) {
    cudaEventDestroy(retired->event);
    retired->event = NULL;
  } else {
    cudaGetLastError(); /* "not ready" is no failure */
  }
  gpu_restore_capture(mode);
  gpu_leave(retired->index, previous);
  return !retired->event;
}

/* Finishes the first in the queue if its work is done, or else sends it to the back. */
static void poll_next(void) {
  gpu_retired_memory *retired = dequeue();
  if (!retired) return;
  if (is_done(retired)) {
    retired->finish(retired);
  } else {
    enqueue(retired);
  }
}

/* The collector alone could not keep up with a busy Python, whose lock each deleter may wait for.
 * Polling two entries for each storage that is made keeps the queue short, at a fixed cost. */
void gpu_help_collect(void) {
  for (int i = 0; i < 2 && has_queue && !is_stopped; i++) poll_next();
}

/* ---- Fences ---- */

/* Puts memory on its GPU's `unfenced` list, and schedules a fence if that is now worth it. */
static void await_fence(gpu_retired_memory *retired) {
  pthread_mutex_lock(&lists_lock);
  struct unfenced *waiting = &unfenced[retired->index];
  push(&waiting->list, retired);
  waiting->bytes += retired->bytes > MIN_COUNTED_BYTES ? retired->bytes : MIN_COUNTED_BYTES;
  if (!waiting->due && (retired->is_foreign || waiting->bytes >= FENCE_SOON_BYTES))
    waiting->due = milliseconds() + FENCE_DELAY_MS;
  if (waiting->bytes >= FENCE_NOW_BYTES) waiting->due = 1; /* long past */
  pthread_mutex_unlock(&lists_lock);
}

static int64_t time_of_fence(int index) {
  pthread_mutex_lock(&lists_lock);
  int64_t due = unfenced[index].due;
  pthread_mutex_unlock(&lists_lock);
  return due;
}

/* Takes a GPU's `unfenced` list, calls `wait`, which must wait for all of the current GPU's work,
 * and then finishes what is ours. Foreign memory goes to the queue, to be finished outside
 * `fence_lock`. */
static ext_status fence_with(int index, ext_status (*wait)(void)) {
  pthread_mutex_lock(&lists_lock);
  retired_list taken = unfenced[index].list;
  unfenced[index] = (struct unfenced){0};
  pthread_mutex_unlock(&lists_lock);
  ext_status status = wait();
  for (gpu_retired_memory *retired; (retired = pop(&taken));) {
    if (status != EXT_OK) {
      await_fence(retired);
    } else if (retired->is_foreign) {
      enqueue(retired);
    } else {
      retired->finish(retired);
    }
  }
  return status;
}

static ext_status synchronize(void) { return cuda_status(cudaDeviceSynchronize(), "synchronize"); }

ext_status retired_finish_all(int index) {
  pthread_mutex_lock(&fence_lock);
  ext_status status = fence_with(index, synchronize);
  pthread_mutex_unlock(&fence_lock);
  pthread_mutex_lock(&finish_lock);
  for (int64_t left = queue_length(); left > 0; left--) poll_next();
  pthread_mutex_unlock(&finish_lock);
  return status;
}

ext_status retired_finish_ours(int index) {
  pthread_mutex_lock(&fence_lock);
  ext_status status = fence_with(index, gpu_fence);
  pthread_mutex_unlock(&fence_lock);
  sem_post(&has_work); /* for the foreign ones */
  return status;
}

/* ---- The collector ---- */

/* True if a fence is still to come. */
static bool fence_if_due(int index) {
  int64_t due = time_of_fence(index);
  if (!due || due > milliseconds()) return due != 0;
  int previous;
  pthread_mutex_lock(&fence_lock);
  if (!is_stopped && gpu_enter(index, &previous) == EXT_OK) {
    if (fence_with(index, gpu_fence) == EXT_OK) pool_trim_excess(index);
    gpu_leave(index, previous);
  }
  pthread_mutex_unlock(&fence_lock);
  return time_of_fence(index) != 0;
}

/* One round of the collector. True if anything is still waiting. */
static bool collect(void) {
  bool is_waiting = false;
  for (uint64_t left = gpus_in_use(); left; left &= left - 1)
    is_waiting |= fence_if_due(__builtin_ctzll(left));
  pthread_mutex_lock(&finish_lock);
  for (int64_t left = queue_length(); left > 0 && !is_stopped; left--) poll_next();
  pthread_mutex_unlock(&finish_lock);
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
  if (pthread_mutex_timedlock(&fence_lock, &deadline) == 0) pthread_mutex_unlock(&fence_lock);
  if (pthread_mutex_timedlock(&finish_lock, &deadline) == 0) pthread_mutex_unlock(&finish_lock);
}

/* Starts the collector if this is its first work. */
static void wake_collector(void) {
  sem_post(&has_work);
  if (is_stopped || !gpus_in_use() || atomic_exchange(&is_started, true)) return;
  sigset_t all, usual; /* the new thread blocks all signals, which are the program's to handle */
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &usual);
  pthread_t thread;
  if (pthread_create(&thread, NULL, run_collector, NULL) == 0) {
    pthread_detach(thread);
    atexit(gpu_stop_collecting); /* registered after CUDA's own exit handler, so it runs first */
  } else {
    is_started = false;
  }
  pthread_sigmask(SIG_SETMASK, &usual, NULL);
}

/* Resets everything in a forked child. The collector, which may have held a lock, is not there, and
 * the child can't free what its parent left. */
static void reset_after_fork(void) {
  lists_lock = fence_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
  finish_lock = (pthread_mutex_t)PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
  queue = (retired_list){0};
  memset(unfenced, 0, sizeof unfenced);
  has_queue = is_started = false;
  sem_init(&has_work, 0, 0);
}

__attribute__((constructor)) static void watch_forks(void) {
  sem_init(&has_work, 0, 0);
  pthread_atfork(NULL, NULL, reset_after_fork);
}

/* ---- Retiring ---- */

void retired_mark_ready(gpu_retired_memory *retired) {
  enqueue(retired);
  wake_collector();
}

/* What is known of the work on retired memory: it is done, an event marks its end, or neither. */
typedef enum work_state { WORK_DONE, WORK_HAS_EVENT, WORK_UNKNOWN } work_state;

/* Records an event after the work on the memory's stream, if any work is left and an event can
 * tell. */
static work_state mark_end_of_work(gpu_retired_memory *retired) {
  if (retired->any_stream || gpu_stream_is_capturing(retired->index, retired->stream))
    return WORK_UNKNOWN;
  int mode = gpu_relax_capture();
  cudaEvent_t event = NULL;
  work_state state = cudaStreamQuery(retired->stream) == cudaSuccess ? WORK_DONE : WORK_UNKNOWN;
  if (state != WORK_DONE &&
      cudaEventCreateWithFlags(&event, cudaEventDisableTiming) == cudaSuccess &&
      cudaEventRecord(event, retired->stream) == cudaSuccess) {
    state = WORK_HAS_EVENT;
    retired->event = event;
  } else if (event) {
    cudaEventDestroy(event);
  }
  cudaGetLastError();
  gpu_restore_capture(mode);
  return state;
}

void gpu_retire(gpu_retired_memory *retired) {
  int index = retired->index, previous;
  work_state state = WORK_UNKNOWN;
  if (gpu_enter(index, &previous) == EXT_OK) {
    state = mark_end_of_work(retired);
    gpu_leave(index, previous);
  }
  switch (state) {
    case WORK_DONE: retired->finish(retired); return;
    case WORK_HAS_EVENT: enqueue(retired); break;
    case WORK_UNKNOWN: await_fence(retired); break;
  }
  wake_collector();
}
