/* The thread count, ext_parallel_for, each thread's last error, and fork. */
#include <pthread.h>
#include <stdatomic.h>
#include <sys/wait.h>
#include <unistd.h>

#include "support.h"

CPU_TEST(the_thread_count_is_from_1_to_1024) {
  use_threads(3);
  EXPECT_ERROR(ext_set_num_threads(0), EXT_INVALID_ARGUMENT, "is 0", "1 to 1024");
  EXPECT_ERROR(ext_set_num_threads(1025), EXT_INVALID_ARGUMENT, "is 1025");
  ck_assert_int_eq(ext_num_threads(), 3);
}

static ext_status visit(int64_t begin, int64_t end, void *visits) {
  for (int64_t i = begin; i < end; i++) ((atomic_int *)visits)[i]++;
  return EXT_OK;
}

static const int counts[] = {0, 1, 7, 64, 1001};

TEST_ON(ON_CPU, parallel_for_visits_each_item_once, COUNT(counts)) {
  use_threads(3);
  int count = counts[_i];
  atomic_int *visits = zeroed(count + 1, sizeof *visits);
  EXPECT_OK(ext_parallel_for(count, 2, visit, visits));
  for (int i = 0; i <= count; i++) ck_assert_int_eq(visits[i], i < count);
}

static ext_status count_ranges_of_100(int64_t begin, int64_t end, void *ranges) {
  ++*(atomic_int *)ranges;
  return end - begin >= 100 ? EXT_OK : ext_fail(EXT_RUNTIME_ERROR, "a range is too short");
}

CPU_TEST(parallel_for_splits_no_finer_than_the_grain) {
  use_threads(4);
  atomic_int ranges = 0;
  EXPECT_OK(ext_parallel_for(199, 100, count_ranges_of_100, &ranges));
  ck_assert_int_eq(ranges, 1);
  EXPECT_OK(ext_parallel_for(1050, 100, count_ranges_of_100, &ranges));
  ck_assert_int_gt(ranges, 2);
}

static ext_status fail_from_500(int64_t begin, int64_t end, void *context) {
  (void)context;
  return end <= 500 ? EXT_OK
                    : ext_fail(EXT_OUT_OF_RANGE, "item %d failed", begin > 500 ? (int)begin : 500);
}

CPU_TEST(parallel_for_brings_back_the_lowest_failure) {
  use_threads(4);
  EXPECT_ERROR(ext_parallel_for(1000, 1, fail_from_500, NULL), EXT_OUT_OF_RANGE, "item 500 failed");
  EXPECT_ERROR(ext_parallel_for(1000, 1, NULL, NULL), EXT_INVALID_ARGUMENT, "body is NULL");
}

static ext_status visit_rows(int64_t begin, int64_t end, void *visits) {
  for (int64_t row = begin; row < end; row++)
    EXT_TRY(ext_parallel_for(8, 1, visit, (atomic_int *)visits + 8 * row));
  return EXT_OK;
}

CPU_TEST(parallel_for_nests) {
  use_threads(2);
  atomic_int visits[64] = {0};
  EXPECT_OK(ext_parallel_for(8, 1, visit_rows, visits));
  for (int i = 0; i < COUNT(visits); i++) ck_assert_int_eq(visits[i], 1);
}

CPU_TEST(a_forked_child_runs_its_loops_on_one_thread) {
  use_threads(2);
  atomic_int visits[64] = {0};
  EXPECT_OK(ext_parallel_for(COUNT(visits), 1, visit, visits));
  pid_t child = fork();
  if (child == 0) {
    alarm(60); /* the failure is a hang */
    bool ran = ext_parallel_for(COUNT(visits), 1, visit, visits) == EXT_OK && visits[63] == 2;
    _exit(ran && ext_num_threads() == 1 ? 0 : 1);
  }
  int status = -1;
  ck_assert_int_eq(waitpid(child, &status, 0), child);
  ck_assert_int_eq(status, 0);
}

static void *fail_alone(void *first_status) {
  *(ext_status *)first_status = ext_last_status();
  ext_fail(EXT_BAD_BUFFER, "theirs");
  return NULL;
}

CPU_TEST(each_thread_has_its_own_last_error) {
  pthread_t thread;
  ext_status theirs = ext_fail(EXT_OUT_OF_RANGE, "ours");
  ck_assert_int_eq(pthread_create(&thread, NULL, fail_alone, &theirs), 0);
  ck_assert_int_eq(pthread_join(thread, NULL), 0);
  ck_assert_int_eq(theirs, EXT_OK);
  ck_assert_str_eq(ext_last_error(), "ours");
}

GPU_TEST(a_forked_child_is_told_that_it_has_no_gpu) {
  ext_tensor *x = VECTOR(EXT_INT32, 1, 2);
  pid_t child = fork();
  if (child == 0) {
    alarm(60);
    bool was_told = !ext_tensor_cast(x, EXT_INT8) && strstr(ext_last_error(), "forked child");
    ext_tensor_release(x);
    _exit(was_told && ext_synchronize() == EXT_OK ? 0 : 1);
  }
  int status = -1;
  ck_assert_int_eq(waitpid(child, &status, 0), child);
  ck_assert_int_eq(status, 0);
}
