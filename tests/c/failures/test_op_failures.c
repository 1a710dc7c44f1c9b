/* Each step fails in turn in calls of ops, and in all that a kernel may ask for. */
#include <pthread.h>

#include "attempts.h"
#include "dispatch/host.h"

static ext_status call(const void *c, ext_tensor **results) { return run_case(c, results); }

TEST_EACH(each_step_of_a_built_in_op_may_fail, OP_CASES) {
  op_case c = op_case_at(_i);
  use_threads(2);
  fail_each_step(call, &c);
}

CPU_TEST(every_built_in_op_has_its_cases) {
  int count = 0;
  for (const ext_op *op = ext_host_newest_op(ext_host_library("ext_tensor")); op; op = op->older)
    count++;
  ck_assert_int_eq(count, BUILT_IN_OPS);
}

static ext_status call_into_a_strided_output(const void *x, ext_tensor **results) {
  ext_tensor *whole = ext_tensor_new(here, EXT_FLOAT32, SHAPE(6));
  ext_status status = whole ? ext_tensor_fill(whole, 0) : ext_last_status();
  ext_tensor *out = status ? NULL : ext_tensor_view(whole, SHAPE(3, 1), INTS(2, 1), 0);
  ext_tensor *const *pair = x;
  status = out ? ext_sequence_pool_into(out, pair[0], pair[1], "sum", 0) : ext_last_status();
  ext_tensor_release(out);
  return give_if(status, results, whole);
}

TEST(each_step_of_a_call_with_out_may_fail) {
  fail_each_step(
      call_into_a_strided_output,
      (const void *)TENSORS(counting(EXT_FLOAT32, SHAPE(5, 1)), VECTOR(EXT_INT64, 0, 1, 3, 5)));
}

enum { SLOTS = 300 }; /* so many that the call's own memory must grow at each of its steps */

static ext_status call_for_one_gradient(const void *context, ext_tensor **results) {
  const op_case *c = context;
  ext_tensor *gradients[SLOTS] = {NULL};
  for (int i = 1; i < SLOTS; i++) gradients[i] = EXT_UNWANTED;
  ext_status status = ext_op_call(c->op, c->arg_count, c->args, SLOTS, gradients);
  *results = *gradients;
  return status;
}

TEST_EACH(each_step_of_a_call_with_long_lists_may_fail, 2) {
  const ext_tensor *xs[SLOTS], *offsets[SLOTS];
  const char *types[SLOTS];
  xs[0] = transposed(counting(EXT_FLOAT32, SHAPE(2, 3)));
  offsets[0] = VECTOR(EXT_INT32, 0, 3);
  for (int i = 0; i < SLOTS; i++) {
    xs[i] = i % 100 ? counting(EXT_FLOAT32, SHAPE(3, 2)) : xs[0];
    offsets[i] = offsets[0];
    types[i] = i % 2 ? "sum" : "max";
  }
  op_case c = {ext_op_find(_i ? "sequence_pool_concat_grad" : "sequence_pool_concat"),
               3 + _i,
               0,
               1,
               {ext_arg_list("xs", EXT_ARG_TENSOR, SLOTS, (const void *)xs),
                ext_arg_list("offsets", EXT_ARG_TENSOR, SLOTS, (const void *)offsets),
                ext_arg_list("pool_types", EXT_ARG_STRING, SLOTS, (const void *)types),
                ext_arg_tensor("y_grad", counting(EXT_FLOAT32, SHAPE(1, INT64_C(2) * SLOTS)))}};
  fail_each_step(_i ? call_for_one_gradient : call, &c);
}

static void *make_state(ext_call *call) {
  (void)call;
  ext_memory loan = lend(NULL);
  return loan.owner;
}

static ext_status asks_for_all(ext_call *call) {
  ext_tensor *y = ext_output(call, "y");
  if (!ext_state(call, make_state, count_call) || !ext_scratch(call, 100)) return ext_last_status();
  EXT_TRY(ext_tensor_reshape(y, SHAPE(3)));
  return ext_tensor_mutable_data(y, EXT_INT8) ? ext_tensor_fill(y, 7) : ext_last_status();
}

EXT_OP(demanding) = {
    .inputs = "x: int8[_]", .outputs = "y: int8[?]", .cpu = asks_for_all, .gpu = asks_for_all};

typedef struct errand {
  const ext_tensor *x;
  ext_tensor **results;
  ext_status status;
  char message[1024];
} errand;

static void *run_errand(void *argument) {
  errand *e = argument;
  e->status = ext_op_call(demanding_op, ARGS(ext_arg_tensor("x", e->x)), 1, e->results);
  snprintf(e->message, sizeof e->message, "%s", ext_last_error());
  return NULL;
}

/* State is made once for each thread, and destroyed with it. */
static ext_status call_on_a_new_thread(const void *x, ext_tensor **results) {
  pthread_t thread;
  errand e = {.x = x, .results = results};
  ck_assert_int_eq(pthread_create(&thread, NULL, run_errand, &e), 0);
  pthread_join(thread, NULL);
  return e.status ? ext_fail(e.status, "%s", e.message) : EXT_OK;
}

TEST(state_scratch_and_an_output_of_open_size_may_each_fail) {
  fail_each_step(call_on_a_new_thread, VECTOR(EXT_INT8, 1));
}
