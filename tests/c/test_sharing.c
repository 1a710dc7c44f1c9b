/* Tensors, ops and bound ops that several threads use at once. These tests are above all for the
 * thread sanitizer. */
#include <pthread.h>

#include "bound_support.h"
#include "op_cases.h"

enum { USERS = 4 };

/* Check's own assertions are for the main thread, so each user says whether all was right. */
typedef struct user {
  pthread_t thread;
  bool (*work)(const void *context);
  const void *context;
  bool was_right;
} user;

static void *start(void *argument) {
  user *self = argument;
  self->was_right = self->work(self->context);
  return NULL;
}

static void run_at_once(bool (*work)(const void *), const void *context) {
  user users[USERS];
  for (user *each = users; each < users + USERS; each++) {
    *each = (user){.work = work, .context = context};
    ck_assert_int_eq(pthread_create(&each->thread, NULL, start, each), 0);
  }
  for (int i = 0; i < USERS; i++) pthread_join(users[i].thread, NULL);
  for (int i = 0; i < USERS; i++) ck_assert_msg(users[i].was_right, "thread %d went wrong", i);
}

static bool share_export_and_add(const void *tensor) {
  bool right = true;
  for (int i = 0; i < 200 && right; i++) {
    ext_tensor *shared = ext_tensor_share(tensor);
    ext_tensor *imported = ext_tensor_from_dlpack(ext_tensor_to_dlpack(tensor));
    ext_tensor *sum = ext_elementwise_add(shared, imported, -1);
    ext_tensor *on_cpu = ext_tensor_copy_to(sum, ext_cpu());
    right = on_cpu && ((const float *)ext_tensor_data(on_cpu, EXT_FLOAT32))[3] == 6;
    ext_tensor_release(on_cpu);
    ext_tensor_release(sum);
    ext_tensor_release(imported);
    ext_tensor_release(shared);
  }
  return right;
}

TEST(threads_may_read_one_handle_at_once) {
  run_at_once(share_export_and_add, counting(EXT_FLOAT32, SHAPE(4)));
}

typedef struct last_users {
  int taken;
  ext_tensor *handles[USERS];
  ext_bound *clones[USERS];
} last_users;

static bool use_and_release(const void *context) {
  last_users *all = (last_users *)context;
  int own = __atomic_fetch_add(&all->taken, 1, __ATOMIC_RELAXED);
  ext_tensor *square = NULL;
  ext_status status =
      ext_bound_call(all->clones[own], ARGS(ext_arg_tensor(NULL, all->handles[own])), 1, &square);
  ext_tensor_release(square);
  ext_tensor_release(all->handles[own]);
  ext_bound_release(all->clones[own]);
  return status == EXT_OK;
}

TEST_EACH(whichever_thread_is_last_frees_what_was_shared_once, 20) {
  int deleted = 0;
  ext_memory memory = {.data = ext_tensor_mutable_data(VECTOR(EXT_INT32, 2, 3), EXT_INT32),
                       .deleter = count_call,
                       .owner = &deleted};
  last_users all = {.handles = {ext_tensor_wrap(here, EXT_INT32, SHAPE(2), memory)}};
  all.clones[0] =
      ext_bind(ext_op_find("elementwise_mul"), ARGS(ext_arg_tensor("y", all.handles[0])));
  for (int i = 1; i < USERS; i++) {
    all.handles[i] = ext_tensor_share(all.handles[0]);
    all.clones[i] = ext_bound_clone(all.clones[0]);
  }
  run_at_once(use_and_release, &all);
  EXPECT_OK(ext_synchronize());
  ck_assert_int_eq(deleted, 1);
}

typedef struct shared_call {
  op_case call;
  ext_bound *bound; /* its attributes */
  ext_tensor *wanted[MAX_CASE_OUTPUTS];
} shared_call;

static bool call_bound_op(const void *context) {
  const shared_call *shared = context;
  const op_case *c = &shared->call;
  ext_tensor *results[MAX_CASE_OUTPUTS] = {NULL};
  bool right = !ext_bound_call(shared->bound, c->input_count, c->args, c->output_count, results);
  for (int i = 0; i < c->output_count; i++) {
    right = right && same_bits(results[i], shared->wanted[i]);
    ext_tensor_release(results[i]);
  }
  return right;
}

TEST_EACH(each_op_gives_every_caller_the_bits_of_one_thread, OP_CASES) {
  shared_call shared = {op_case_at(_i), NULL, {NULL}};
  const op_case *c = &shared.call;
  use_threads(1);
  EXPECT_OK(run_case(c, shared.wanted));
  for (int i = 0; i < c->output_count; i++) keep(shared.wanted[i]);
  shared.bound =
      keep_bound(ext_bind(c->op, c->arg_count - c->input_count, c->args + c->input_count));
  use_threads(3);
  run_at_once(call_bound_op, &shared);
}

static bool save_restore_and_call(const void *bound) {
  char bytes[256];
  ext_tensor *y = NULL;
  ext_bound *own = ext_bound_save(bound, bytes, sizeof bytes) == EXT_OK
                       ? ext_bound_restore(bytes, ext_bound_saved_size(bound), here)
                       : NULL;
  bool right = ext_bound_takes(bound, "x", EXT_INT32) &&
               ext_bound_call(own, ARGS(ext_arg_int(NULL, 5)), 1, &y) == EXT_OK;
  ext_tensor_release(y);
  ext_bound_release(own);
  return right;
}

TEST(threads_may_save_and_ask_one_bound_op_at_once) {
  ext_arg weight = ext_arg_tensor("y", VECTOR(EXT_INT32, 2, 3));
  run_at_once(save_restore_and_call,
              keep_bound(ext_bind(ext_op_find("elementwise_mul"), 1, &weight)));
}
