/* The gradient ops from C. An input that is not read need not be allocated. */
#include <ext_tensor/pointwise_loop.h>

#include "support.h"

CPU_TEST(an_operand_is_needed_only_for_the_gradient_that_reads_it) {
  const ext_op *op = ext_op_find("elementwise_mul_grad");
  ext_arg args[] = {ext_arg_tensor("x", blank(EXT_FLOAT32, SHAPE(2))),
                    ext_arg_tensor("y", counting(EXT_FLOAT32, SHAPE(3, 2))),
                    ext_arg_tensor("z_grad", filled(EXT_FLOAT32, SHAPE(3, 2), 2))};
  ext_tensor *only_x[] = {NULL, EXT_UNWANTED}, *both[] = {NULL, NULL};
  EXPECT_OK(ext_op_call(op, COUNT(args), args, 2, only_x));
  EXPECT_VALUES(keep(only_x[0]), 12, 18);

  EXPECT_FAILURE(ext_op_call(op, COUNT(args), args, 2, both) != EXT_OK, EXT_INVALID_ARGUMENT,
                 "elementwise_mul_grad: x", "not allocated");
  ck_assert(!both[0] && !both[1]);
}

static ext_status scale_last_input(int64_t groups, void *out, const void *const *in,
                                   const void *factor) {
  for (int64_t i = 0; i < groups * EXT_POINTWISE_LANES; i++)
    ((float *)out)[i] = *(const float *)factor * ((const float *)in[2])[i];
  return EXT_OK;
}

static ext_status weighted_sum_grad_cpu(ext_call *call) {
  ext_pointwise_term terms[] = {{scale_last_input, &(float){2}}, {scale_last_input, &(float){3}}};
  return ext_pointwise_grad_cpu(call, terms);
}

EXT_OP(weighted_sum_grad) = {
    .inputs = "x: shape float32[*], y: shape float32[*], z_grad: strided float32[*]",
    .outputs = "x_grad: optional float32[*], y_grad: optional float32[*]",
    .cpu = weighted_sum_grad_cpu,
    .flags = EXT_OP_POINTWISE,
};

CPU_TEST(each_term_of_a_gradient_has_its_own_context) {
  ext_tensor *z_grad = counting(EXT_FLOAT32, SHAPE(2, 2)), *gradients[] = {NULL, NULL};
  EXPECT_OK(ext_op_call(
      weighted_sum_grad_op,
      ARGS(ext_arg_tensor("x", z_grad), ext_arg_tensor("y", blank(EXT_FLOAT32, SHAPE(2))),
           ext_arg_tensor("z_grad", z_grad)),
      2, gradients));
  EXPECT_VALUES(keep(gradients[0]), 0, 2, 4, 6);
  EXPECT_VALUES(keep(gradients[1]), 6, 12);
}

static ext_status pool_gradient(const char *type, ext_tensor **x_grad) {
  return ext_op_call(
      ext_op_find("sequence_pool_grad"),
      ARGS(ext_arg_tensor("x", blank(EXT_FLOAT32, SHAPE(3))),
           ext_arg_tensor("offsets", VECTOR(EXT_INT64, 0, 2, 3)),
           ext_arg_tensor("y_grad", VECTOR(EXT_FLOAT32, 4, 5)), ext_arg_string("pool_type", type)),
      1, x_grad);
}

CPU_TEST(a_pool_needs_its_input_only_to_find_the_extreme) {
  ext_tensor *of_mean = NULL, *of_max = NULL;
  EXPECT_OK(pool_gradient("mean", &of_mean));
  EXPECT_VALUES(keep(of_mean), 2, 2, 5);
  EXPECT_FAILURE(pool_gradient("max", &of_max) != EXT_OK, EXT_INVALID_ARGUMENT,
                 "sequence_pool_grad: x", "not allocated");
}

static ext_status number_the_outputs(ext_call *call) {
  ext_tensor *kept = ext_output(call, "kept");
  EXT_TRY(ext_tensor_fill(ext_output(call, "y"), 1));
  return kept ? ext_tensor_fill(kept, 2) : EXT_OK;
}

EXT_OP(keeps) = {.outputs = "kept: saved int8[], y: int8[]", .cpu = number_the_outputs};
EXT_OP(may_keep) = {.outputs = "y: int8[], kept: saved optional int8[]", .cpu = number_the_outputs};

TEST_ON(ON_CPU, saved_outputs_come_last_and_may_be_left_out, 2) {
  ext_tensor *y = NULL, *both[] = {NULL, NULL};
  EXPECT_OK(ext_op_call(_i ? may_keep_op : keeps_op, 0, NULL, 1, &y));
  EXPECT_OK(ext_op_call(_i ? may_keep_op : keeps_op, 0, NULL, 2, both));
  EXPECT_VALUES(keep(y), 1);
  EXPECT_VALUES(keep(both[0]), 1);
  EXPECT_VALUES(keep(both[1]), 2);
}

static ext_status double_the_gradient(ext_call *call) {
  const ext_tensor *given = ext_input(call, "y_grad");
  return ext_elementwise_add_into(ext_output(call, "a_grad"), given, given, -1);
}

EXT_OP(joined_grad) = {
    .inputs = "y_grad: float32[N]",
    .outputs =
        "a_grad: optional float32[N], b_grad: optional float32[N] = a_grad,"
        "c_grad: optional float32[N] = y_grad",
    .cpu = double_the_gradient,
    .gpu = double_the_gradient,
};

TEST_EACH(a_gradient_that_equals_another_is_copied_even_if_that_one_is_unwanted, 2) {
  ext_tensor *gradients[] = {_i ? EXT_UNWANTED : NULL, NULL, NULL};
  EXPECT_OK(ext_op_call(joined_grad_op, ARGS(ext_arg_tensor("y_grad", VECTOR(EXT_FLOAT32, 1, 3))),
                        3, gradients));
  if (!_i) EXPECT_VALUES(keep(gradients[0]), 2, 6);
  EXPECT_VALUES(keep(gradients[1]), 2, 6);
  EXPECT_VALUES(keep(gradients[2]), 1, 3);
}
