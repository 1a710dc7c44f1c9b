/* Each step fails in turn in what only a GPU has: a second stream, a second GPU, pinned memory and
 * staged copies. */
#include <cuda_runtime_api.h>
#include <dlpack/dlpack.h>

#include "attempts.h"

static ext_status call(const void *c, ext_tensor **results) { return run_case(c, results); }

static void end_stream(void *stream) {
  EXPECT_OK(ext_set_stream(here, NULL));
  EXPECT_OK(ext_synchronize());
  cudaStreamDestroy(stream);
}

/* Its tensors were made on the default stream, so each use is ordered by events. */
static void use_another_stream(void) {
  cudaStream_t stream;
  ck_assert(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking) == cudaSuccess);
  EXPECT_OK(ext_set_stream(here, defer(end_stream, stream)));
}

TEST_ON(ON_GPU, each_step_of_a_call_on_another_stream_may_fail, BUILT_IN_OPS) {
  op_case c = op_case_at(_i * OP_FORMS + _i % OP_FORMS);
  use_another_stream();
  fail_each_step(call, &c);
}

static void return_to_first_gpu(void *unused) {
  (void)unused;
  here = ext_gpu(0);
}

static void use_second_gpu(void) {
  defer(return_to_first_gpu, NULL);
  here = ext_gpu(1);
}

static ext_status copy_to_here(const void *x, ext_tensor **results) {
  return give(results, ext_tensor_copy_to(x, here));
}

static ext_status copy_to_cpu(const void *x, ext_tensor **results) {
  return give(results, ext_tensor_copy_to(x, ext_cpu()));
}

/* It comes before any other use of the second GPU, which has no pool yet. */
GPU_TEST(each_step_of_the_first_use_of_a_gpu_may_fail) {
  ext_tensor *x = keep(ext_tensor_copy_to(VECTOR(EXT_INT32, 1, 2), ext_cpu()));
  use_second_gpu();
  fail_each_step(copy_to_here, x);
}

TEST_ON(ON_GPU, a_call_runs_on_its_tensors_gpu_and_restores_the_current_one, OP_CASES) {
  long on_first = ext_injector_launches(0), on_second = ext_injector_launches(1);
  use_second_gpu();
  op_case c = op_case_at(_i);
  fail_each_step(call, &c);
  ck_assert_int_eq(ext_injector_launches(0), on_first);
  ck_assert_int_gt(ext_injector_launches(1), on_second);
}

static void select_first_gpu(void *unused) {
  (void)unused;
  ext_injector_select_gpu(0);
}

TEST_ON(ON_GPU, a_thread_that_uses_only_the_second_gpu_leaves_the_first_alone, BUILT_IN_OPS) {
  use_second_gpu();
  defer(select_first_gpu, NULL);
  ext_injector_select_gpu(-1);
  long before = ext_injector_uses_of_first_gpu();
  op_case c = op_case_at(_i * OP_FORMS);
  ext_tensor *results[MAX_CASE_OUTPUTS] = {NULL};
  EXPECT_OK(run_case(&c, results));
  keep(ext_tensor_copy_to(results[0], ext_cpu()));
  for (int i = 0; i < MAX_CASE_OUTPUTS; i++) ext_tensor_release(results[i]);
  ck_assert_int_eq(ext_injector_uses_of_first_gpu(), before);
  ck_assert_int_eq(ext_injector_current_gpu(), -1);
}

TEST_ON(ON_GPU, a_gpu_without_memory_pools_works, 2) {
  defer(return_to_first_gpu, NULL);
  here = ext_gpu(2);
  if (_i) use_another_stream();
  ext_tensor *x = transposed(counting(EXT_INT32, SHAPE(2, 2)));
  EXPECT_VALUES(keep(ext_elementwise_add(x, x, -1)), 0, 4, 2, 6);
  fail_each_step(copy_to_here, x);
}

static void free_managed(void *data) { ck_assert(cudaFree(data) == cudaSuccess); }

GPU_TEST(managed_memory_is_on_its_own_gpu_though_dlpack_says_0) {
  void *data = NULL;
  ck_assert(cudaMallocManaged(&data, sizeof(float), cudaMemAttachGlobal) == cudaSuccess);
  DLManagedTensorVersioned managed = {
      .version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION},
      .dl_tensor = {.data = defer(free_managed, data),
                    .device = {kDLCUDAManaged, 0},
                    .dtype = {kDLFloat, 32, 1}},
  };
  ext_tensor *imported = ext_tensor_from_dlpack(&managed);
  ck_assert(ext_place_equal(ext_tensor_place(imported), ext_gpu(1)));
  ext_tensor_release(imported);
  EXPECT_OK(ext_synchronize());
}

TEST_ON(ON_GPU, each_step_of_a_copy_between_gpus_may_fail, 2) {
  ext_tensor *x = transposed(counting(EXT_INT32, SHAPE(30, 40)));
  use_second_gpu();
  if (_i) use_another_stream();
  EXPECT_SAME(keep(ext_tensor_copy_to(x, here)), x);
  fail_each_step(copy_to_here, x);
}

TEST_ON(ON_GPU, each_step_of_a_staged_copy_may_fail, 4) {
  if (_i / 2) use_second_gpu();
  ext_tensor *x = counting(EXT_INT64, SHAPE(1200000));
  use_threads(3);
  use_another_stream();
  fail_each_step(_i % 2 ? copy_to_cpu : copy_to_here,
                 _i % 2 ? x : keep(ext_tensor_copy_to(x, ext_cpu())));
}

static ext_status copy_to_pinned(const void *x, ext_tensor **results) {
  ext_tensor *pinned = ext_tensor_new_pinned(EXT_INT32, 1, ext_tensor_shape(x));
  return pinned ? give_if(ext_tensor_copy_from(pinned, x), results, pinned) : ext_last_status();
}

GPU_TEST(each_step_of_pinning_may_fail) { fail_each_step(copy_to_pinned, VECTOR(EXT_INT32, 1, 2)); }

static ext_status cast_and_wait(const void *x, ext_tensor **results) {
  ext_tensor *y = ext_tensor_cast(x, EXT_INT8);
  if (!y) return ext_last_status();
  ext_status status = ext_synchronize();
  return give_if(status ? status : ext_release_cached_memory(), results, y);
}

GPU_TEST(each_step_of_waiting_may_fail) { fail_each_step(cast_and_wait, VECTOR(EXT_INT32, 1, 2)); }

GPU_TEST(each_step_of_clearing_the_gradients_of_no_tokens_may_fail) {
  const ext_tensor *ids = filled(EXT_INT32, SHAPE(0), 0), *ones = VECTOR(EXT_FLOAT32, 1, 1);
  const ext_tensor *table = counting(EXT_FLOAT32, SHAPE(3, 2));
  op_case c = {ext_op_find("emb_layernorm_grad"),
               5,
               5,
               3,
               {ext_arg_list("ids", EXT_ARG_TENSOR, 1, (const void *)&ids),
                ext_arg_list("tables", EXT_ARG_TENSOR, 1, (const void *)&table),
                ext_arg_tensor("scale", ones), ext_arg_tensor("bias", ones),
                ext_arg_tensor("y_grad", filled(EXT_FLOAT32, SHAPE(0, 2), 0))}};
  fail_each_step(call, &c);
}

/* It is large enough to change how much the pool keeps. */
static ext_status allocate_much(const void *bytes, ext_tensor **results) {
  (void)results;
  ext_tensor *large = ext_tensor_new(here, EXT_INT8, 1, bytes);
  ext_status status =
      large && ext_tensor_mutable_data(large, EXT_INT8) ? EXT_OK : ext_last_status();
  ext_tensor_release(large);
  return status;
}

GPU_TEST(each_step_of_a_large_allocation_may_fail) {
  size_t unused, total;
  ck_assert(cudaMemGetInfo(&unused, &total) == cudaSuccess);
  fail_each_step(allocate_much, INTS((int64_t)total / 20));
}
