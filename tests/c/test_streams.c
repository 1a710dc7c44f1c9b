/* The order of work across streams, and bad values that are raised late.
 *
 * Loading a kernel may wait for the device and so hide a race. Each test of order runs twice. */
#include <dlpack/dlpack.h>
#include <pthread.h>

#include "gpu_support.h"

GPU_TEST(a_thread_starts_on_the_default_stream_and_sets_its_own) {
  cudaStream_t stream = new_stream();
  ext_tensor *t = blank(EXT_FLOAT32, SHAPE(1));
  ck_assert_ptr_null(ext_tensor_stream(t));
  use_stream(stream);
  ck_assert_ptr_eq(ext_tensor_stream(t), stream);
  EXPECT_ERROR(ext_set_stream(ext_gpu(999), stream), EXT_INVALID_ARGUMENT, "cuda:999");
}

static void *stream_of(void *tensor) { return ext_tensor_stream(tensor); }

GPU_TEST(another_thread_does_not_inherit_the_stream) {
  void *theirs = use_stream(new_stream());
  pthread_t thread;
  ck_assert_int_eq(pthread_create(&thread, NULL, stream_of, blank(EXT_FLOAT32, SHAPE(1))), 0);
  ck_assert_int_eq(pthread_join(thread, &theirs), 0);
  ck_assert_ptr_null(theirs);
}

TEST_ON(ON_GPU, a_use_on_another_stream_waits_for_the_stream_that_made_the_storage, 2) {
  cudaStream_t reader = new_stream(), maker = use_stream(new_stream());
  ext_tensor *x = VECTOR(EXT_FLOAT32, 0, 0);
  delay(maker);
  EXPECT_OK(ext_tensor_fill(x, 3));
  use_stream(reader);
  EXPECT_VALUES(keep(ext_elementwise_add(x, x, -1)), 6, 6);
}

TEST_ON(ON_GPU, the_stream_that_made_the_storage_waits_for_a_write_on_another, 2) {
  cudaStream_t writer = new_stream(), maker = use_stream(new_stream());
  ext_tensor *x = VECTOR(EXT_FLOAT32, 1, 2);
  delay(use_stream(writer));
  EXPECT_OK(ext_elementwise_add_into(x, x, x, -1));
  use_stream(maker);
  EXPECT_VALUES(x, 2, 4);
}

TEST_ON(ON_GPU, storage_is_not_reused_while_another_of_our_streams_reads_it, 2) {
  cudaStream_t reader = new_stream(), maker = use_stream(new_stream());
  ext_tensor *x = ext_tensor_new(here, EXT_FLOAT32, SHAPE(2));
  EXPECT_OK(ext_tensor_fill(x, 3));
  delay(use_stream(reader));
  ext_tensor *sum = keep(ext_elementwise_add(x, x, -1));
  ext_tensor_release(x);
  use_stream(maker);
  for (int i = 0; i < 8; i++) filled(EXT_FLOAT32, SHAPE(2), -1);
  EXPECT_VALUES(sum, 6, 6);
}

TEST_ON(ON_GPU, exported_storage_is_not_reused_while_a_foreign_stream_reads_it, 2) {
  cudaStream_t foreign = new_stream();
  use_stream(new_stream());
  ext_tensor *x = ext_tensor_new(here, EXT_FLOAT32, SHAPE(2)), *seen = VECTOR(EXT_FLOAT32, 0, 0);
  EXPECT_OK(ext_tensor_fill(x, 3));
  DLManagedTensorVersioned *managed = ext_tensor_to_dlpack(x);
  ext_tensor_release(x);
  EXPECT_OK(ext_synchronize());

  delay(foreign);
  EXPECT_CUDA(cudaMemcpyAsync(ext_tensor_mutable_data(seen, EXT_FLOAT32), managed->dl_tensor.data,
                              2 * sizeof(float), cudaMemcpyDeviceToDevice, foreign));
  managed->deleter(managed);
  for (int i = 0; i < 8; i++) filled(EXT_FLOAT32, SHAPE(2), -1);
  EXPECT_CUDA(cudaStreamSynchronize(foreign));
  EXPECT_VALUES(seen, 3, 3);
}

/* On its own per-thread stream, a thread reads `x` into `sum`, frees it, and makes others. */
typedef struct handover {
  ext_tensor *x, *sum, *later[8];
} handover;

static void *take_over(void *given) {
  handover *h = given;
  if (ext_set_stream(here, cudaStreamPerThread) != EXT_OK) return NULL;
  h->sum = ext_elementwise_add(h->x, h->x, -1);
  ext_tensor_release(h->x);
  for (int i = 0; i < COUNT(h->later); i++) h->later[i] = ext_elementwise_mul(h->sum, h->sum, -1);
  return NULL;
}

TEST_ON(ON_GPU, the_per_thread_streams_of_two_threads_are_ordered, 2) {
  handover h = {.x = ext_tensor_new(here, EXT_FLOAT32, SHAPE(2))};
  new_stream(); /* whose end restores the default one */
  use_stream(cudaStreamPerThread);
  EXPECT_OK(ext_tensor_fill(h.x, 0));
  delay(cudaStreamPerThread);
  EXPECT_OK(ext_tensor_fill(h.x, 3));
  ext_tensor *ours = keep(ext_elementwise_mul(h.x, h.x, -1));
  pthread_t thread;
  ck_assert_int_eq(pthread_create(&thread, NULL, take_over, &h), 0);
  ck_assert_int_eq(pthread_join(thread, NULL), 0);
  for (int i = 0; i < COUNT(h.later); i++) EXPECT_VALUES(keep(h.later[i]), 36, 36);
  EXPECT_VALUES(keep(h.sum), 6, 6);
  EXPECT_VALUES(ours, 9, 9);
}

static void free_pinned(void *memory) { EXPECT_CUDA(cudaFreeHost(memory)); }

/* CUDA itself waits for pageable memory, so only pinned memory can show the fault. */
TEST_ON(ON_GPU, a_copy_has_finished_with_pinned_memory_when_it_returns, 2) {
  cudaStream_t stream = use_stream(new_stream());
  void *memory = NULL;
  EXPECT_CUDA(cudaMallocHost(&memory, sizeof(float)));
  float *pinned = defer(free_pinned, memory);
  ext_tensor *host =
      keep(ext_tensor_wrap(ext_cpu(), EXT_FLOAT32, SHAPE(1), (ext_memory){.data = pinned}));

  *pinned = 5;
  delay(stream);
  ext_tensor *device = keep(ext_tensor_copy_to(host, here));
  *pinned = -1;
  delay(stream);
  EXPECT_OK(ext_tensor_copy_from(host, device));
  ck_assert_float_eq(*pinned, 5);
}

/* Queues a lookup whose middle token is out of range. The other two give -1 and 1. */
static ext_tensor *look_up_a_bad_id(void) {
  ext_tensor *ids = VECTOR(EXT_INT32, 0, 7, 0),
             *table = from_values(EXT_FLOAT32, SHAPE(1, 2), REALS(0, 2));
  return keep(
      ext_emb_layernorm(1, &ids, &table, VECTOR(EXT_FLOAT32, 1, 1), VECTOR(EXT_FLOAT32, 0, 0), 0));
}

GPU_TEST(a_bad_id_gives_a_row_of_nan_is_raised_once_and_work_goes_on) {
  ext_tensor *y = look_up_a_bad_id();
  EXPECT_ERROR(ext_synchronize(), EXT_OUT_OF_RANGE, "emb_layernorm: ids[0] holds 7 at 1",
               "earlier call");
  EXPECT_OK(ext_synchronize());
  EXPECT(
      compare_values(keep(ext_elementwise_add(y, y, -1)), 6, REALS(-2, 2, NAN, NAN, -2, 2), 1e-6));
}

GPU_TEST(a_copy_to_the_cpu_raises_a_bad_value) {
  EXPECT_NULL(ext_tensor_copy_to(look_up_a_bad_id(), ext_cpu()), EXT_OUT_OF_RANGE, "holds 7",
              "earlier call");
  EXPECT_OK(ext_synchronize());
}

GPU_TEST(the_next_op_after_the_kernel_ran_raises_a_bad_value) {
  ext_tensor *y = look_up_a_bad_id();
  EXPECT_CUDA(cudaDeviceSynchronize());
  EXPECT_NULL(ext_elementwise_add(y, y, -1), EXT_OUT_OF_RANGE, "holds 7", "earlier call");
  EXPECT_OK(ext_synchronize());
}

GPU_TEST(a_zero_divisor_gives_0_and_leaves_the_other_quotients) {
  ext_tensor *z = keep(ext_elementwise_div(VECTOR(EXT_INT32, 8, 9), VECTOR(EXT_INT32, 2, 0), -1));
  EXPECT_ERROR(ext_synchronize(), EXT_INVALID_ARGUMENT, "elementwise_div", "zero");
  EXPECT_VALUES(z, 4, 0);
}

GPU_TEST(bad_offsets_give_nan_to_their_sequences_alone) {
  ext_tensor *y =
      keep(ext_sequence_pool(VECTOR(EXT_FLOAT32, 1, 2, 3), VECTOR(EXT_INT32, 0, 2, 1e9), "sum", 0));
  EXPECT_ERROR(ext_synchronize(), EXT_INVALID_ARGUMENT, "sequence_pool", "1000000000");
  EXPECT_VALUES(y, 3, NAN);
}
