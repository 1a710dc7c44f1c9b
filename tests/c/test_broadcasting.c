/* What kernels are given for `broadcast` inputs, `float32 | float64` outputs, and pointwise ops
 * with several outputs or a `mut` input. Each host's Python tests have such ops too. */
#include <ext_tensor/pointwise_loop.h>

#include "support.h"

static ext_status do_nothing(ext_call *call) { return (void)call, EXT_OK; }

static struct {
  const void *data;
  int ndim;
  int64_t shape[EXT_MAX_NDIM], strides[EXT_MAX_NDIM];
} seen;

static ext_status look_at_gate(ext_call *call) {
  const ext_tensor *gate = ext_input(call, "gate");
  seen.data = ext_tensor_strided_data(gate, EXT_FLOAT32);
  seen.ndim = ext_tensor_ndim(gate);
  memcpy(seen.shape, ext_tensor_shape(gate), (size_t)seen.ndim * sizeof *seen.shape);
  memcpy(seen.strides, ext_tensor_strides(gate), (size_t)seen.ndim * sizeof *seen.strides);
  return EXT_OK;
}

EXT_OP(look) = {.inputs = "gate: broadcast float32[..., H, k], x: float32[..., H]",
                .attrs = "k: int = 5",
                .outputs = "gate_grad: broadcast float32[..., H, k]",
                .cpu = look_at_gate,
                .gpu = look_at_gate};

static ext_tensor *ones(ext_dtype dtype, int ndim, const int64_t *shape) {
  return filled(dtype, ndim, shape, 1);
}

static ext_tensor *call_look(const ext_tensor *gate) {
  ext_tensor *x = ones(EXT_FLOAT32, SHAPE(2, 3, 4)), *gradient = NULL;
  ext_status status =
      ext_op_call(look_op, ARGS(ext_arg_tensor(NULL, gate), ext_arg_tensor(NULL, x)), 1, &gradient);
  return status == EXT_OK ? keep(gradient) : NULL;
}

TEST(a_broadcast_input_is_a_view_of_the_declared_shape_and_its_gradient_is_dense_as_given) {
  ext_tensor *gate =
      keep(ext_tensor_view(ones(EXT_FLOAT32, SHAPE(15)), SHAPE(3, 1, 5), INTS(1, 1, 3), 0));
  ext_tensor *gradient = call_look(gate);
  EXPECT(compare_dims(seen.ndim, seen.shape, SHAPE(2, 3, 4, 5)));
  EXPECT(compare_dims(seen.ndim, seen.strides, SHAPE(0, 1, 0, 3)));
  ck_assert_ptr_eq(seen.data, ext_tensor_strided_data(gate, EXT_FLOAT32));
  EXPECT_SHAPE(gradient, 3, 1, 5);
  EXPECT_STRIDES(gradient, 5, 5, 1);
}

TEST(a_shape_that_does_not_broadcast_to_the_declared_one_is_refused) {
  EXPECT_NULL(call_look(ones(EXT_FLOAT32, SHAPE(3, 5))), EXT_INVALID_ARGUMENT,
              "gate has shape [3, 5], but must broadcast to [..., H, k], which is [2, 3, 4, 5]");
  EXPECT_NULL(call_look(ones(EXT_FLOAT32, SHAPE(1, 2, 3, 4, 5))), EXT_INVALID_ARGUMENT,
              "must broadcast");
}

EXT_OP(measure) = {.inputs = "x: any[], extra: list(N) optional any[]",
                   .attrs = "dtype: O = float16",
                   .outputs = "y: float32 | float64[]",
                   .types = "O: float16 | float64",
                   .cpu = do_nothing};
EXT_OP(measure_twice) = {.outputs = "y: float32 | float64[], z: float64[]", .cpu = do_nothing};

static ext_dtype measured(ext_dtype x, ext_arg other) {
  ext_tensor *y = NULL;
  EXPECT_OK(ext_op_call(measure_op, ARGS(ext_arg_tensor("x", ones(x, 0, NULL)), other), 1, &y));
  return ext_tensor_dtype(keep(y));
}

CPU_TEST(an_output_of_either_float_is_float64_if_anything_in_the_call_is) {
  ext_arg half = ext_arg_string("dtype", "float16");
  ext_tensor *extra[] = {ones(EXT_INT64, 0, NULL), ones(EXT_FLOAT64, 0, NULL)}, *both[2] = {0};
  ck_assert_int_eq(measured(EXT_BFLOAT16, half), EXT_FLOAT32);
  ck_assert_int_eq(measured(EXT_INT64, half), EXT_FLOAT32);
  ck_assert_int_eq(measured(EXT_FLOAT64, half), EXT_FLOAT64);
  ck_assert_int_eq(measured(EXT_INT8, ext_arg_string("dtype", "float64")), EXT_FLOAT64);
  ck_assert_int_eq(measured(EXT_INT8, ext_arg_list("extra", EXT_ARG_TENSOR, 2, extra)),
                   EXT_FLOAT64);
  EXPECT_OK(ext_op_call(measure_twice_op, 0, NULL, 2, both));
  keep(both[1]);
  ck_assert_int_eq(ext_tensor_dtype(keep(both[0])), EXT_FLOAT64);
}

EXT_OP(spread) = {
    .inputs = "bias: optional T[*], x: strided T[*], p: optional strided mut T[*], seed: int64[]",
    .outputs = "y: T[*], z: nograd int8[*]",
    .types = "T: float16 | float32",
    .cpu = do_nothing,
    .gpu = do_nothing,
    .flags = EXT_OP_POINTWISE | EXT_OP_ROWWISE | EXT_OP_POSITIONAL};

static ext_status call_spread(const ext_tensor *x, ext_arg other, ext_tensor **outputs) {
  return ext_op_call(spread_op, ARGS(ext_arg_tensor("x", x), ext_arg_int("seed", 3), other), 2,
                     outputs);
}

TEST(each_pointwise_output_has_the_broadcast_shape_and_the_layout_of_the_inputs) {
  ext_tensor *x = transposed(ones(EXT_FLOAT16, SHAPE(2, 3)));
  for (int has_bias = 0; has_bias < 2; has_bias++) {
    ext_tensor *bias = has_bias ? ones(EXT_FLOAT16, SHAPE(2)) : NULL, *outputs[2] = {0};
    EXPECT_OK(call_spread(x, ext_arg_tensor("bias", bias), outputs));
    for (int i = 0; i < 2; i++) {
      keep(outputs[i]);
      EXPECT_SHAPE(outputs[i], 3, 2);
      EXPECT_STRIDES(outputs[i], 1, 3);
      ck_assert_int_eq(ext_tensor_dtype(outputs[i]), i ? EXT_INT8 : EXT_FLOAT16);
    }
  }
}

TEST(a_pointwise_mut_input_is_whole_and_of_its_own_dtype_and_shares_no_memory) {
  ext_tensor *x = ones(EXT_FLOAT16, SHAPE(2, 3)), *p = ones(EXT_FLOAT16, SHAPE(2, 3));
  ext_tensor *none[2] = {0}, *z = ones(EXT_INT8, SHAPE(2, 3));
  EXPECT_OK(call_spread(x, ext_arg_tensor("p", p), TENSORS(x, z)));
  EXPECT_ERROR(call_spread(x, ext_arg_tensor("p", ones(EXT_FLOAT16, SHAPE(1, 3))), none),
               EXT_INVALID_ARGUMENT, "p is written in place", "the shape [2, 3]", "has [1, 3]");
  EXPECT_ERROR(call_spread(ones(EXT_FLOAT16, 0, NULL),
                           ext_arg_tensor("p", ones(EXT_FLOAT32, 0, NULL)), none),
               EXT_WRONG_TYPE, "p is float32, but must be float16");
  EXPECT_ERROR(call_spread(x, ext_arg_float("p", 1), none), EXT_WRONG_TYPE, "must be a tensor");
  EXPECT_ERROR(call_spread(x, ext_arg_tensor("p", x), none), EXT_INVALID_ARGUMENT,
               "p is written in place, but overlaps x");
  EXPECT_ERROR(call_spread(x, ext_arg_tensor("p", p), TENSORS(p, z)), EXT_INVALID_ARGUMENT,
               "out for y overlaps p");
}

static ext_status use_shared_loop(ext_call *call) {
  return ext_pointwise_cpu(call, (ext_pointwise_bodies){0}, NULL);
}

EXT_OP(pair) = {.inputs = "x: float32[*]",
                .outputs = "y: float32[*], z: float32[*]",
                .cpu = use_shared_loop,
                .flags = EXT_OP_POINTWISE};

CPU_TEST(two_pointwise_outputs_are_not_one_tensor_and_are_beyond_the_shared_loops) {
  ext_tensor *x = ones(EXT_FLOAT32, SHAPE(3)), *y = ones(EXT_FLOAT32, SHAPE(3));
  EXPECT_ERROR(ext_op_call(pair_op, ARGS(ext_arg_tensor(NULL, x)), 2, TENSORS(y, y)),
               EXT_INVALID_ARGUMENT, "out for z overlaps y");
  EXPECT_ERROR(ext_op_call(pair_op, ARGS(ext_arg_tensor(NULL, x)), 2, TENSORS(x, y)),
               EXT_RUNTIME_ERROR, "up to 9 inputs", "a loop of its own");
}
