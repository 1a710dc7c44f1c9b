/* Starts a team of OpenMP threads, and works around two ways in which that goes wrong.
 *
 * After a fork. GCC's OpenMP keeps a pool of workers for each thread that has started a team. A
 * forked child inherits the record of that pool, but not the workers, and would wait for them for
 * ever. We can't tell whether there is such a record, as any library may have used OpenMP before
 * the fork. So in a child, the thread that forked has a new thread, its "deputy", start the teams
 * instead.
 *
 * Under a limit on threads. See size_within_limits. */
#include "base/team.h"

#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <unistd.h>

typedef struct job {
  int size;
  void (*work)(void *);
  void *context;
} job;

static struct {
  bool is_running;
  sem_t asked, done;
  job job;
} deputy;

static atomic_bool has_run;
static bool is_forked, ran_before_fork;

static void note_fork(void) {
  is_forked = true;
  ran_before_fork = has_run;
  deputy.is_running = false;
}

/* If the process forked before this library was loaded, note_fork never ran. But glibc counts
 * forks, and while a pthread_once runs, it keeps that count in the control word, above two bits of
 * state. So we read it there. (/proc also marks a fork, but not in sandboxes such as gVisor.) */
static pthread_once_t fork_count_probe = PTHREAD_ONCE_INIT;
static void read_fork_count(void) { is_forked = *(volatile int *)&fork_count_probe >> 2 != 0; }

__attribute__((constructor)) static void watch_forks(void) {
  pthread_once(&fork_count_probe, read_fork_count);
  pthread_atfork(NULL, NULL, note_fork);
}

bool team_ran_before_fork(void) { return ran_before_fork; }

static void *pass_gate(void *gate) {
  pthread_mutex_lock(gate);
  pthread_mutex_unlock(gate);
  return NULL;
}

/* OpenMP ends the process if it can't start a worker, as under a container's limit on threads. So a
 * new size of team is tried first with threads of our own, whose failure we survive. */
static int size_within_limits(int wanted) {
  static _Thread_local int asked, granted;
  if (wanted == asked) return granted;
  pthread_t trials[wanted];
  pthread_mutex_t gate = PTHREAD_MUTEX_INITIALIZER;
  pthread_mutex_lock(&gate);
  int started = 0;
  while (started < wanted - 1 && pthread_create(&trials[started], NULL, pass_gate, &gate) == 0)
    started++;
  pthread_mutex_unlock(&gate);
  for (int i = 0; i < started; i++) pthread_join(trials[i], NULL);
  asked = wanted;
  granted = started == wanted - 1 ? wanted : 1 + started / 2; /* leaves some for the host */
  return granted;
}

static void run_here(job j) {
  j.size = size_within_limits(j.size);
#pragma omp parallel num_threads(j.size)
  j.work(j.context);
}

static void wait_for(sem_t *signal) {
  while (sem_wait(signal) != 0) { /* it was interrupted */
  }
}

static void *serve_as_deputy(void *unused) {
  for (;;) {
    wait_for(&deputy.asked);
    run_here(deputy.job);
    sem_post(&deputy.done);
  }
  return unused;
}

static bool start_deputy(void) {
  pthread_t thread;
  sem_init(&deputy.asked, 0, 0);
  sem_init(&deputy.done, 0, 0);
  deputy.is_running = pthread_create(&thread, NULL, serve_as_deputy, NULL) == 0;
  if (deputy.is_running) pthread_detach(thread);
  return deputy.is_running;
}

void team_run(int size, void (*work)(void *), void *context) {
  job j = {size, work, context};
  if (!has_run) has_run = true;
  bool is_the_thread_that_forked = is_forked && syscall(SYS_gettid) == getpid();
  if (!is_the_thread_that_forked) {
    run_here(j);
  } else if (deputy.is_running || start_deputy()) {
    deputy.job = j;
    sem_post(&deputy.asked);
    wait_for(&deputy.done);
  } else {
    run_here((job){1, work, context}); /* a team of one needs no workers */
  }
}
