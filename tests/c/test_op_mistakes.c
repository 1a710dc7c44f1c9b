/* An op whose shape rule or kernel misuses the SDK fails the call, and says how. */
#include <ext_tensor/fault.h>
#include <ext_tensor/pointwise_loop.h>
#include <ext_tensor/shape.h>

#include "support.h"

typedef ext_status step(ext_call *call);

static step *rule, *kernel;

static ext_status run_rule(ext_call *call) {
  EXT_TRY(rule ? rule(call) : EXT_OK);
  return ext_set_output_shape(call, "y", 0, NULL);
}

static ext_status run_kernel(ext_call *call) {
  EXT_TRY(kernel ? kernel(call) : EXT_OK);
  return ext_tensor_fill(ext_output(call, "y"), 1);
}

EXT_OP(fickle) = {.inputs = "x: T[_, _], state: mut strided T[_, _]",
                  .outputs = "y: T[*]",
                  .types = "T: float32",
                  .shape = run_rule,
                  .cpu = run_kernel};

static ext_tensor *call_with(step *given_rule, step *given_kernel) {
  rule = given_rule;
  kernel = given_kernel;
  ext_tensor *x = counting(EXT_FLOAT32, SHAPE(2, 3)), *y = NULL;
  ext_tensor *state = transposed(counting(EXT_FLOAT32, SHAPE(2, 3)));
  ext_status status =
      ext_op_call(fickle_op, ARGS(ext_arg_tensor("x", x), ext_arg_tensor("state", state)), 1, &y);
  return status == EXT_OK ? keep(y) : NULL;
}

static ext_status gives_too_many_dims(ext_call *call) {
  const ext_extent dims[EXT_MAX_NDIM + 1] = {{0}};
  return ext_set_output_shape(call, "y", COUNT(dims), dims);
}

static ext_status flatten(ext_call *call, const char *name, int64_t size) {
  return ext_reshape_input(call, name, 1, (ext_extent[]){ext_extent_of(size)});
}

static ext_status loses_an_element(ext_call *call) { return flatten(call, "x", 5); }
static ext_status flattens_the_state(ext_call *call) { return flatten(call, "state", 6); }

CPU_TEST(a_shape_rule_is_told_what_it_may_not_do) {
  EXPECT_NULL(call_with(gives_too_many_dims, NULL), EXT_INVALID_ARGUMENT, "rank 33", "limit is 32");
  EXPECT_NULL(call_with(loses_an_element, NULL), EXT_RUNTIME_ERROR, "reshape x from [2, 3] to [5]");
  EXPECT_NULL(call_with(flattens_the_state, NULL), EXT_INVALID_ARGUMENT,
              "state is written in place, so it must be contiguous");
  EXPECT_VALUES(call_with(NULL, NULL), 1);
}

static ext_status asks_for_an_unknown_type(ext_call *call) {
  ck_assert_int_eq(ext_type(call, "U"), EXT_NO_DTYPE);
  return EXT_OK;
}

static ext_status opens_a_sink(ext_call *call) { return ext_fault_sink_open(call, NULL, NULL); }

static ext_status runs_a_pointwise_loop(ext_call *call) {
  return ext_pointwise_cpu(call, (ext_pointwise_bodies){0}, NULL);
}

CPU_TEST(a_kernel_is_told_what_it_may_not_do) {
  EXPECT_NULL(call_with(NULL, asks_for_an_unknown_type), EXT_RUNTIME_ERROR, "ext_type", "U");
  EXPECT_NULL(call_with(NULL, opens_a_sink), EXT_RUNTIME_ERROR, "needs a call on a GPU");
  EXPECT_NULL(call_with(NULL, runs_a_pointwise_loop), EXT_RUNTIME_ERROR, "EXT_OP_POINTWISE");
}

static ext_status shapes_a_gradient(ext_call *call) {
  return ext_set_output_shape(call, "x_grad", 0, NULL);
}

EXT_OP(meddling) = {.inputs = "x: float32[_]",
                    .outputs = "x_grad: float32[*]",
                    .shape = shapes_a_gradient,
                    .cpu = run_kernel};

CPU_TEST(a_gradient_keeps_the_shape_of_its_input) {
  ext_tensor *y = NULL;
  EXPECT_ERROR(ext_op_call(meddling_op, ARGS(ext_arg_tensor("x", VECTOR(EXT_FLOAT32, 1))), 1, &y),
               EXT_RUNTIME_ERROR, "can't give a shape to x_grad");
}

EXT_OP(deepening) = {.inputs = "x: int8[...]", .outputs = "y: int8[..., 2]", .cpu = run_kernel};

CPU_TEST(an_output_may_not_pass_the_limit_of_the_rank) {
  int64_t ones[EXT_MAX_NDIM];
  for (int d = 0; d < COUNT(ones); d++) ones[d] = 1;
  ext_tensor *x = filled(EXT_INT8, COUNT(ones), ones, 0), *y = NULL;
  EXPECT_ERROR(ext_op_call(deepening_op, ARGS(ext_arg_tensor("x", x)), 1, &y), EXT_INVALID_ARGUMENT,
               "y would have more than 32 dims");
}
