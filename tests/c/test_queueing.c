/* Calls that must return while the GPU is held up. A tool that makes each launch wait, as
 * compute-sanitizer may, needs CK_EXCLUDE_TAGS=test_queueing.c. */
#include <stdatomic.h>
#include <unistd.h>

#include "bound_support.h"
#include "gpu_support.h"

static atomic_bool gate_open, gate_passed;

/* It gives up in the end, so that a call which does wait fails its test and does not hang. */
static void wait_at_gate(void *unused) {
  (void)unused;
  for (int tries = 0; tries < 10000 && !gate_open; tries++) usleep(1000);
  gate_passed = true;
}

static void close_gate(cudaStream_t stream) {
  EXPECT_OK(ext_synchronize());
  gate_open = gate_passed = false;
  EXPECT_CUDA(cudaLaunchHostFunc(stream, wait_at_gate, NULL));
}

GPU_TEST(ops_casts_and_releases_do_not_wait) {
  cudaStream_t stream = use_stream(new_stream());
  ext_tensor *ids = filled(EXT_INT32, SHAPE(8192), 0),
             *table = from_values(EXT_FLOAT32, SHAPE(1, 2), REALS(0, 2));
  ext_tensor *twos = VECTOR(EXT_FLOAT32, 2, 2), *offsets = VECTOR(EXT_INT32, 0, 8192),
             *out = blank(EXT_INT8, SHAPE(1, 2));
  for (int round = 0; round < 2; round++) {
    if (round == 1)
      close_gate(stream); /* the first round loads the kernels, for which CUDA waits */
    ext_tensor *steps[6];
    steps[0] = ext_emb_layernorm(1, &ids, &table, twos, twos, 0);
    steps[1] = ext_elementwise_sub(steps[0], twos, -1);
    steps[2] = ext_prelu(steps[1], twos, "channel", "NCHW");
    steps[3] = ext_sequence_pool(steps[2], offsets, "average", 0);
    steps[4] = ext_tensor_cast(steps[3], EXT_FLOAT16);
    steps[5] = ext_tensor_copy_to(steps[4], here);
    EXPECT_OK(ext_tensor_fill(out, 0));
    EXPECT_OK(ext_tensor_copy_from(out, steps[5]));
    for (int i = 0; i < COUNT(steps); i++) ext_tensor_release(steps[i]);
  }
  ck_assert(!gate_passed);
  gate_open = true;
  EXPECT_VALUES(out, -4, 2);
}

/* Round 0 learns that the work is done from ext_synchronize, and round 1 by itself. */
TEST_ON(ON_GPU, the_deleter_of_an_import_runs_once_after_our_queued_work, 2) {
  cudaStream_t stream = use_stream(new_stream());
  static int deleted;
  deleted = 0;
  ext_tensor *theirs = VECTOR(EXT_FLOAT32, 1, 2), *out = blank(EXT_FLOAT32, SHAPE(2));
  EXPECT_OK(ext_elementwise_add_into(out, theirs, theirs, -1));
  EXPECT_OK(ext_tensor_fill(out, 0));
  ext_memory memory = {.data = ext_tensor_mutable_data(theirs, EXT_FLOAT32),
                       .deleter = count_call,
                       .owner = &deleted};
  ext_tensor *imported = ext_tensor_wrap(here, EXT_FLOAT32, SHAPE(2), memory);

  close_gate(stream);
  EXPECT_OK(ext_elementwise_add_into(out, imported, imported, -1));
  ext_tensor_release(imported);
  filled(EXT_FLOAT32, SHAPE(2), 0);
  ck_assert(!gate_passed);
  ck_assert_int_eq(deleted, 0);

  gate_open = true;
  if (_i == 0) {
    EXPECT_OK(ext_synchronize());
  } else {
    await_count(&deleted);
  }
  ck_assert_int_eq(deleted, 1);
  EXPECT_VALUES(out, 2, 4);
  EXPECT_OK(ext_synchronize());
  ck_assert_int_eq(deleted, 1);
}

GPU_TEST(a_bound_call_does_not_wait_for_one_on_another_stream) {
  cudaStream_t quick = new_stream(), stuck = use_stream(new_stream());
  ext_arg weight = ext_arg_tensor("y", VECTOR(EXT_FLOAT32, 2, 3));
  ext_bound *layer = keep_bound(ext_bind(ext_op_find("elementwise_mul"), 1, &weight));
  ext_tensor *x = VECTOR(EXT_FLOAT32, 1, 1);
  result_of(layer, x); /* loading a kernel may wait for every stream */
  use_stream(quick);
  ext_tensor *y = VECTOR(EXT_FLOAT32, 2, 2);

  close_gate(use_stream(stuck));
  EXPECT_OK(ext_bound_call(layer, ARGS(ext_arg_tensor("x", x)), 1, &x));
  use_stream(quick);
  EXPECT_OK(ext_bound_call(layer, ARGS(ext_arg_tensor("x", y)), 1, &y));
  EXPECT_CUDA(cudaStreamSynchronize(quick));
  ck_assert(!gate_passed);
  gate_open = true;
  EXPECT_VALUES(x, 2, 3);
  EXPECT_VALUES(y, 4, 6);
}
