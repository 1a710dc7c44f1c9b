/* A bound op's weights on a GPU. */
#include "bound_support.h"
#include "gpu_support.h"

enum { WEIGHT_BYTES = 512 << 20 };

static ext_bound *times(const ext_tensor *weight) {
  return ext_bind(ext_op_find("elementwise_mul"), ARGS(ext_arg_tensor("y", weight)));
}

/* The GPU's free memory would count other processes too. */
static long weights_beside(const ext_tensor *tensor) {
  EXPECT_OK(ext_synchronize());
  return lround((double)pool_attribute(tensor, cudaMemPoolAttrUsedMemCurrent) / WEIGHT_BYTES);
}

GPU_TEST(weights_are_copied_to_a_place_once_and_go_with_their_last_user) {
  ext_tensor *weight = keep(ext_tensor_new(ext_cpu(), EXT_UINT8, SHAPE(WEIGHT_BYTES)));
  EXPECT_OK(ext_tensor_fill(weight, 3));
  ext_tensor *nothing = filled(EXT_UINT8, SHAPE(0, 1), 0), *probe = VECTOR(EXT_UINT8, 1);
  ext_bound *layer = times(weight), *clone = ext_bound_clone(layer);
  ck_assert_int_eq(weights_beside(probe), 0);
  result_of(layer, nothing);
  result_of(clone, nothing);
  ck_assert_int_eq(weights_beside(probe), 1);
  ext_bound_release(layer);
  ck_assert_int_eq(weights_beside(probe), 1);
  ext_bound_release(clone);
  ck_assert_int_eq(weights_beside(probe), 0);
}

GPU_TEST(a_moved_op_runs_on_either_place) {
  ext_bound *on_cpu =
      keep_bound(ext_bound_to(keep_bound(times(VECTOR(EXT_INT32, 2, 3))), ext_cpu()));
  ext_bound *back = keep_bound(ext_bound_to(on_cpu, here));
  ck_assert(ext_place_equal(ext_bound_place(on_cpu), ext_cpu()));
  ck_assert(ext_place_equal(ext_bound_place(back), here));
  ext_tensor *x = VECTOR(EXT_INT32, 5, 7);
  EXPECT_VALUES(result_of(on_cpu, x), 10, 21);
  EXPECT_VALUES(result_of(back, keep(ext_tensor_copy_to(x, ext_cpu()))), 10, 21);
}

TEST_ON(ON_GPU, binding_waits_for_the_weights_values, 2) {
  cudaStream_t reader = new_stream(), writer = use_stream(new_stream());
  ext_tensor *weight = VECTOR(EXT_FLOAT32, 0, 0);
  delay(writer);
  EXPECT_OK(ext_tensor_fill(weight, 3));
  ext_bound *layer = keep_bound(times(weight));
  use_stream(reader);
  EXPECT_VALUES(result_of(layer, VECTOR(EXT_FLOAT32, 1, 2)), 3, 6);
}

TEST_ON(ON_GPU, weights_are_not_reused_while_a_queued_call_reads_them, 2) {
  cudaStream_t reader = new_stream(), maker = use_stream(new_stream());
  ext_bound *layer = times(VECTOR(EXT_FLOAT32, 2, 3));
  use_stream(reader);
  ext_tensor *x = VECTOR(EXT_FLOAT32, 1, 1);
  delay(reader);
  ext_tensor *product = result_of(layer, x);
  use_stream(maker);
  ext_bound_release(layer);
  for (int i = 0; i < 8; i++) filled(EXT_FLOAT32, SHAPE(2), -1);
  EXPECT_VALUES(product, 2, 3);
}
