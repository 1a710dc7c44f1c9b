/* Large copies to and from the GPU, pinned tensors, and the memory that is kept for reuse. */

#include "gpu_support.h"

static const int64_t MB = 1 << 20;

static ext_tensor *bytes_on(ext_place place, int64_t count) {
  ext_tensor *tensor = ext_tensor_new(place, EXT_UINT8, 1, &count);
  ck_assert_ptr_nonnull(ext_tensor_mutable_data(tensor, EXT_UINT8));
  return tensor;
}

static void *data_of(ext_tensor *tensor) {
  return ext_tensor_mutable_data(tensor, ext_tensor_dtype(tensor));
}

static bool is_pinned(const void *address) {
  struct cudaPointerAttributes attributes;
  EXPECT_CUDA(cudaPointerGetAttributes(&attributes, address));
  return attributes.type == cudaMemoryTypeHost;
}

static void restore_threads(void *count) { EXPECT_OK(ext_set_num_threads(*(int *)count)); }

/* Sizes that end within a chunk, and that leave some threads with none or with many. */
TEST_ON(ON_GPU, a_large_pageable_copy_keeps_every_byte_both_ways, 9) {
  static int threads;
  threads = ext_num_threads();
  defer(restore_threads, &threads);
  EXPECT_OK(ext_set_num_threads((int[]){1, 3, 20}[_i % 3]));
  int64_t count = INTS(8 * MB, 9 * MB + 1, 70 * MB - 3)[_i / 3];
  uint8_t *sent = zeroed(count + 1, 1), *back = zeroed(count + 2, 1);
  for (int64_t i = 0; i <= count; i++) sent[i] = (uint8_t)(i % 251 + 1);
  ext_tensor *source =
      ext_tensor_wrap(ext_cpu(), EXT_UINT8, 1, &count, (ext_memory){.data = sent + 1});
  ext_tensor *target =
      ext_tensor_wrap(ext_cpu(), EXT_UINT8, 1, &count, (ext_memory){.data = back + 1});

  ext_tensor *there = keep(ext_tensor_copy_to(keep(source), here));
  EXPECT_CUDA(cudaMemcpy(back + 1, data_of(there), (size_t)count, cudaMemcpyDeviceToHost));
  ck_assert(memcmp(back + 1, sent + 1, (size_t)count) == 0);

  memset(back, 0, (size_t)count + 2);
  EXPECT_OK(ext_tensor_copy_from(keep(target), there));
  ck_assert(memcmp(back + 1, sent + 1, (size_t)count) == 0);
  ck_assert(back[0] == 0 && back[count + 1] == 0);
}

TEST_ON(ON_GPU, a_large_copy_follows_the_work_on_its_stream, 2) {
  cudaStream_t stream = use_stream(_i ? cudaStreamPerThread : new_stream());
  ext_tensor *there = filled(EXT_UINT8, SHAPE(40 * MB), 1);
  ext_tensor *back = keep(ext_tensor_copy_to(there, ext_cpu()));
  delay(stream);
  EXPECT_OK(ext_tensor_fill(there, 2));
  EXPECT_OK(ext_tensor_copy_from(back, there));
  ck_assert_ptr_null(memchr(data_of(back), 1, (size_t)(40 * MB)));
}

GPU_TEST(a_pinned_tensor_is_page_locked_and_stays_so) {
  ext_tensor *pinned = keep(ext_tensor_new_pinned(EXT_FLOAT32, SHAPE(3)));
  ck_assert(ext_place_equal(ext_tensor_place(pinned), ext_cpu()));
  ck_assert(is_pinned(data_of(pinned)));
  EXPECT_OK(ext_tensor_copy_from(pinned, VECTOR(EXT_FLOAT32, 1, 2, 3)));
  EXPECT_VALUES(keep(ext_tensor_copy_to(pinned, here)), 1, 2, 3);
  EXPECT_NULL(ext_tensor_mutable_data(pinned, EXT_FLOAT64), EXT_INVALID_ARGUMENT, "borrows");
  EXPECT_SHAPE(keep(ext_tensor_new_pinned(EXT_INT8, SHAPE(0, 2))), 0, 2);
  EXPECT_NULL(ext_tensor_new_pinned(EXT_INT8, SHAPE(-1)), EXT_INVALID_ARGUMENT, "-1");
}

GPU_TEST(pinned_memory_is_reused_until_it_is_released) {
  EXPECT_OK(ext_release_cached_memory());
  ext_tensor *first = ext_tensor_new_pinned(EXT_UINT8, SHAPE(MB));
  void *address = data_of(first);
  ext_tensor_release(first);
  EXPECT_OK(ext_synchronize());
  ck_assert(is_pinned(address));
  ext_tensor *second = ext_tensor_new_pinned(EXT_UINT8, SHAPE(MB - 5000));
  ck_assert_ptr_eq(data_of(second), address);
  ext_tensor_release(second);
  EXPECT_OK(ext_release_cached_memory());
  ck_assert(!is_pinned(address));
}

GPU_TEST(pinned_memory_is_not_reused_while_a_gpu_may_read_it) {
  EXPECT_OK(ext_release_cached_memory());
  ext_tensor *there = filled(EXT_UINT8, SHAPE(4), 0);
  ext_tensor *spare = ext_tensor_new_pinned(EXT_UINT8, SHAPE(4)); /* so that no pinning waits */
  ext_tensor *first = ext_tensor_new_pinned(EXT_UINT8, SHAPE(4));
  ext_tensor_release(spare);
  EXPECT_OK(ext_tensor_fill(first, 1));
  EXPECT_OK(ext_synchronize());

  cudaStream_t theirs = new_stream();
  delay(theirs);
  EXPECT_CUDA(cudaMemcpyAsync(data_of(there), data_of(first), 4, cudaMemcpyDefault, theirs));
  ext_tensor_release(first);
  EXPECT_OK(ext_tensor_fill(keep(ext_tensor_new_pinned(EXT_UINT8, SHAPE(4))), 2));
  EXPECT_OK(ext_synchronize());
  EXPECT_VALUES(there, 1, 1, 1, 1);
}

GPU_TEST(the_pinned_memory_that_is_kept_is_bounded) {
  ext_tensor *tensors[2];
  void *addresses[2];
  for (int i = 0; i < 2; i++) {
    tensors[i] = ext_tensor_new_pinned(EXT_UINT8, SHAPE(513 * MB));
    addresses[i] = data_of(tensors[i]);
  }
  for (int i = 0; i < 2; i++) {
    ext_tensor_release(tensors[i]);
    EXPECT_OK(ext_synchronize());
  }
  ck_assert(!is_pinned(addresses[0]) && is_pinned(addresses[1]));
  EXPECT_OK(ext_release_cached_memory());
}

GPU_TEST(a_loop_that_never_waits_locks_a_bounded_amount) {
  void *addresses[200];
  int distinct = 0;
  EXPECT_OK(ext_release_cached_memory());
  delay(new_stream());
  for (int i = 0; i < COUNT(addresses); i++) {
    ext_tensor *batch = ext_tensor_new_pinned(EXT_UINT8, SHAPE(16 * MB));
    int seen = 0;
    while (seen < distinct && addresses[seen] != data_of(batch)) seen++;
    if (seen == distinct) addresses[distinct++] = data_of(batch);
    ext_tensor_release(batch);
  }
  ck_assert_int_le(distinct, 32);
  EXPECT_OK(ext_release_cached_memory());
}

/* The bytes that the pool behind `tensor` holds, once the GPU is idle. */
static int64_t pool_bytes(ext_tensor *tensor) {
  EXPECT_OK(ext_synchronize());
  return pool_attribute(tensor, cudaMemPoolAttrReservedMemCurrent);
}

GPU_TEST(the_pool_keeps_a_share_of_the_gpu_beyond_what_is_in_use) {
  size_t unused, total;
  EXPECT_CUDA(cudaMemGetInfo(&unused, &total));
  const int64_t share = (int64_t)total / 16, slack = 128 * MB;
  ext_tensor *weights = keep(bytes_on(here, share));
  EXPECT_OK(ext_release_cached_memory());
  int64_t in_use = pool_bytes(weights);

  ext_tensor_release(bytes_on(here, share / 2));
  ck_assert_int_ge(pool_bytes(weights), in_use + share / 2 - slack);
  ext_tensor_release(bytes_on(here, share + share / 2));
  ck_assert_int_le(pool_bytes(weights), in_use + share + slack);
  EXPECT_OK(ext_release_cached_memory());
  ck_assert_int_le(pool_bytes(weights), in_use + slack);
}

GPU_TEST(once_the_gpu_is_full_a_call_fails_and_the_next_small_one_works) {
  ext_tensor *small = VECTOR(EXT_UINT8, 1, 2), *hoard[1024];
  ext_tensor *wide = keep(ext_tensor_view(small, SHAPE(1 << 30, 2), INTS(0, 1), 0));
  int count = 0;
  for (; count < COUNT(hoard); count++) {
    hoard[count] = ext_elementwise_add(wide, small, -1);
    if (!hoard[count]) break;
  }
  const char *problem =
      compare_failure(count < COUNT(hoard), EXT_OUT_OF_MEMORY,
                      STRINGS("elementwise_add", "2147483648 bytes on cuda:0", NULL));
  ext_tensor *sum = ext_elementwise_add(small, small, -1);
  while (count > 0) ext_tensor_release(hoard[--count]);
  EXPECT(problem);
  EXPECT_VALUES(keep(sum), 2, 4);
  keep(ext_elementwise_add(wide, small, -1));
}
