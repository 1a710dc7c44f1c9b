/* What a declaration does for a call: checks of arguments, dims, dtypes, outputs, shape rules and
 * scratch. The ops here have only CPU kernels, as a user's first ones do. */
#include <ext_tensor/pointwise_loop.h>
#include <ext_tensor/shape.h>

#include "support.h"

static ext_arg in(const ext_tensor *tensor) { return ext_arg_tensor(NULL, tensor); }
static ext_arg floats(int ndim, const int64_t *shape) {
  return in(counting(EXT_FLOAT32, ndim, shape));
}

static ext_status write_zeros(ext_call *call) { return ext_tensor_fill(ext_output(call, "y"), 0); }

/* ---- Arguments and outputs ------------------------------------------------------------------- */

/* It knows nothing of strides. */
static ext_status scale_rows_cpu(ext_call *call) {
  const ext_tensor *input = ext_input(call, "x");
  const float *x = ext_tensor_data(input, EXT_FLOAT32),
              *weight = ext_tensor_data(ext_input(call, "weight"), EXT_FLOAT32);
  float *y = ext_tensor_mutable_data(ext_output(call, "y"), EXT_FLOAT32);
  if (!x || !weight || !y) return ext_last_status();
  if ((uintptr_t)x % sizeof *x) return ext_fail(EXT_RUNTIME_ERROR, "x is misaligned");
  int64_t width = ext_dim(call, "H");
  for (int64_t i = 0; i < ext_tensor_size(input); i++)
    y[i] = x[i] * weight[i % width] + (float)ext_attr_float(call, "shift");
  return EXT_OK;
}

EXT_OP(scale_rows) = {
    .inputs = "x: float32[..., H], weight: float32[H]",
    .attrs = "shift: float = 0.5",
    .outputs = "y: float32[..., H]",
    .cpu = scale_rows_cpu,
};

CPU_TEST(a_kernel_gets_its_arguments_dims_defaults_and_output) {
  ext_tensor *y = call_op(ext_op_find("main.scale_rows"),
                          ARGS(floats(SHAPE(2, 1, 2)), in(VECTOR(EXT_FLOAT32, 1, 10))));
  EXPECT_SHAPE(y, 2, 1, 2);
  EXPECT_VALUES(y, 0.5, 10.5, 2.5, 30.5);
}

CPU_TEST(named_arguments_come_in_any_order) {
  ext_arg x = ext_arg_tensor("x", VECTOR(EXT_FLOAT32, 3)),
          weight = ext_arg_tensor("weight", VECTOR(EXT_FLOAT32, 2));
  EXPECT_VALUES(call_op(scale_rows_op, ARGS(ext_arg_int("shift", 1), weight, x)), 7);
}

CPU_TEST(a_missing_extra_repeated_or_unknown_argument_is_named) {
  const ext_op *op = scale_rows_op;
  ext_arg x = floats(SHAPE(2)), number = ext_arg_float(NULL, 1);
  EXPECT_NULL(call_op(op, ARGS(x)), EXT_WRONG_TYPE, "scale_rows: ", "weight is missing");
  EXPECT_NULL(call_op(op, ARGS(x, x, number, number)), EXT_WRONG_TYPE, "4 arguments", "takes 3");
  EXPECT_NULL(call_op(op, ARGS(x, ext_arg_tensor("x", x.as.tensor))), EXT_WRONG_TYPE,
              "x is given twice");
  EXPECT_NULL(call_op(op, ARGS(x, x, ext_arg_float("shfit", 1))), EXT_WRONG_TYPE, "'shfit'",
              "x, weight, shift");
}

CPU_TEST(an_argument_of_the_wrong_kind_is_named) {
  const ext_op *op = scale_rows_op;
  ext_arg x = floats(SHAPE(2)), list = ext_arg_list(NULL, EXT_ARG_TENSOR, 1, &x.as.tensor);
  EXPECT_NULL(call_op(op, ARGS(x, ext_arg_float(NULL, 1))), EXT_WRONG_TYPE,
              "weight is a float, but must be a tensor");
  EXPECT_NULL(call_op(op, ARGS(x, x, ext_arg_string(NULL, "1"))), EXT_WRONG_TYPE,
              "shift is a string, but must be a float");
  EXPECT_NULL(call_op(op, ARGS(list, x)), EXT_WRONG_TYPE, "x must not be a list");
  /* NOLINTNEXTLINE(*EnumCastOutOfRange): that is the test */
  EXPECT_NULL(call_op(op, ARGS(x, {.kind = EXT_ARG_STRING + 1})), EXT_WRONG_TYPE, "unknown kind");
}

CPU_TEST(a_call_refuses_null) {
  ext_arg x = floats(SHAPE(2));
  EXPECT_NULL(call_op(NULL, ARGS(x, x)), EXT_INVALID_ARGUMENT, "op is NULL");
  EXPECT_NULL(call_op(scale_rows_op, 2, NULL), EXT_INVALID_ARGUMENT, "args is NULL");
  EXPECT_NULL(call_op(scale_rows_op, ARGS(x, in(NULL))), EXT_INVALID_ARGUMENT, "weight is NULL");
  EXPECT_ERROR(ext_op_call(scale_rows_op, ARGS(x, x), 1, NULL), EXT_INVALID_ARGUMENT, "room for 0");
}

CPU_TEST(a_naive_kernel_is_right_on_strided_and_misaligned_tensors) {
  char *bytes = zeroed(5, sizeof(float));
  ext_memory odd = {.data = memcpy(bytes + 1, (float[]){1, 2, 3, 4}, 4 * sizeof(float))};
  ext_tensor *x = keep(ext_tensor_wrap(here, EXT_FLOAT32, SHAPE(2, 2), odd));
  ext_tensor *weight = keep(ext_tensor_view(VECTOR(EXT_FLOAT32, 10, 1), SHAPE(2), INTS(-1), 1));
  ext_tensor *whole = filled(EXT_FLOAT32, SHAPE(2, 2), 0), *out = transposed(whole);
  EXPECT_OK(ext_op_call(scale_rows_op, ARGS(in(x), in(weight)), 1, &out));
  EXPECT_VALUES(whole, 1.5, 3.5, 20.5, 40.5);
}

CPU_TEST(a_given_output_must_fit_and_stand_apart) {
  ext_tensor *x = counting(EXT_FLOAT32, SHAPE(2)), *longer = blank(EXT_FLOAT32, SHAPE(3)),
             *wider = blank(EXT_FLOAT64, SHAPE(2));
  ext_arg args[] = {in(x), floats(SHAPE(2))};
  EXPECT_ERROR(ext_op_call(scale_rows_op, 2, args, 1, &longer), EXT_INVALID_ARGUMENT,
               "out has shape [3]", "[2]");
  EXPECT_ERROR(ext_op_call(scale_rows_op, 2, args, 1, &wider), EXT_WRONG_TYPE, "out is float64",
               "float32");
  EXPECT_ERROR(ext_op_call(scale_rows_op, 2, args, 1, &x), EXT_INVALID_ARGUMENT, "out overlaps x");
}

GPU_TEST(an_op_with_no_gpu_kernel_says_so) {
  ext_arg x = floats(SHAPE(2));
  EXPECT_NULL(call_op(scale_rows_op, ARGS(x, x)), EXT_INVALID_ARGUMENT,
              "scale_rows: ", "no kernel for cuda:0");
}

static ext_status two_outputs_cpu(ext_call *call) {
  if (ext_attr_bool(call, "fail")) return ext_fail(EXT_OUT_OF_RANGE, "%d is too far", 42);
  EXT_TRY(ext_tensor_fill(ext_output(call, "first"), 1));
  return ext_tensor_fill(ext_output(call, "second"), 2);
}

EXT_OP(two_outputs) = {
    .attrs = "fail: bool = false",
    .outputs = "first: int8[1], second: float64[2]",
    .cpu = two_outputs_cpu,
};

CPU_TEST(outputs_are_made_or_given_one_by_one) {
  ext_tensor *given = blank(EXT_FLOAT64, SHAPE(2)), *outputs[] = {NULL, given};
  EXPECT_ERROR(ext_op_call(two_outputs_op, 0, NULL, 1, outputs), EXT_INVALID_ARGUMENT, "2 outputs",
               "room for 1");
  EXPECT_OK(ext_op_call(two_outputs_op, 0, NULL, 2, outputs));
  EXPECT_VALUES(keep(outputs[0]), 1);
  EXPECT_VALUES(given, 2, 2);
}

CPU_TEST(a_kernel_that_fails_is_named_and_gives_no_output) {
  ext_tensor *outputs[] = {NULL, NULL};
  EXPECT_ERROR(ext_op_call(two_outputs_op, ARGS(ext_arg_int("fail", true)), 2, outputs),
               EXT_OUT_OF_RANGE, "two_outputs: 42 is too far");
  ck_assert(!outputs[0] && !outputs[1]);
}

static const void *seen_data;

static ext_status peek_cpu(ext_call *call) {
  seen_data = ext_tensor_strided_data(ext_input(call, "x"), EXT_FLOAT32);
  return EXT_OK;
}

EXT_OP(peek) = {.inputs = "x: strided float32[_, _]", .cpu = peek_cpu};

CPU_TEST(a_strided_input_is_not_copied_and_an_op_needs_no_output) {
  ext_tensor *x = counting(EXT_FLOAT32, SHAPE(2, 3));
  EXPECT_OK(ext_op_call(peek_op, ARGS(in(transposed(x))), 0, NULL));
  ck_assert_ptr_eq(seen_data, ext_tensor_data(x, EXT_FLOAT32));
}

/* ---- Dims and dtypes ------------------------------------------------------------------------- */

CPU_TEST(dims_that_disagree_are_traced_to_their_source) {
  EXPECT_NULL(call_op(scale_rows_op, ARGS(floats(SHAPE(2, 3)), floats(SHAPE(4)))),
              EXT_INVALID_ARGUMENT,
              "scale_rows: weight has shape [4], but must be [H], and H is 3 in x");
  EXPECT_NULL(call_op(scale_rows_op, ARGS(floats(0, NULL), floats(SHAPE(1)))), EXT_INVALID_ARGUMENT,
              "x has shape [], but must be [..., H]");
  EXPECT_NULL(call_op(scale_rows_op, ARGS(floats(SHAPE(3)), floats(SHAPE(3, 1)))),
              EXT_INVALID_ARGUMENT, "weight has shape [3, 1]");
}

EXT_OP(arithmetic) = {
    .inputs = "x: float32[2 * D], ends: float32[B + 1]",
    .attrs = "k: int = 2",
    .outputs = "y: float32[D, k * B, D - B + 1]",
    .cpu = write_zeros,
};

CPU_TEST(a_dim_is_solved_for_its_unknown_and_may_use_an_attribute) {
  ext_tensor *y =
      call_op(arithmetic_op, ARGS(floats(SHAPE(10)), floats(SHAPE(3)), ext_arg_int("k", 7)));
  EXPECT_SHAPE(y, 5, 14, 4);
}

CPU_TEST(a_dim_with_no_whole_solution_is_refused) {
  EXPECT_NULL(call_op(arithmetic_op, ARGS(floats(SHAPE(9)), floats(SHAPE(3)))),
              EXT_INVALID_ARGUMENT, "x has shape [9], but must be [2 * D]");
  EXPECT_NULL(call_op(arithmetic_op, ARGS(floats(SHAPE(8)), floats(SHAPE(0)))),
              EXT_INVALID_ARGUMENT, "ends has shape [0], but must be [B + 1]");
}

CPU_TEST(an_output_dim_that_is_negative_or_overflows_is_refused) {
  ext_arg x = floats(SHAPE(2));
  EXPECT_NULL(call_op(arithmetic_op, ARGS(x, floats(SHAPE(5)))), EXT_INVALID_ARGUMENT, "output y",
              "negative");
  EXPECT_NULL(call_op(arithmetic_op, ARGS(x, floats(SHAPE(3)), ext_arg_int("k", INT64_MAX))),
              EXT_INVALID_ARGUMENT, "output y", "overflows");
}

EXT_OP(typed) = {
    .inputs = "a: T[...], b: T | float32[...]",
    .attrs = "dtype: O = int8",
    .outputs = "y: O[...]",
    .types = "T: float16 | float64; O: int8 | int32",
    .cpu = write_zeros,
};

CPU_TEST(the_dots_are_the_same_dims_in_every_input) {
  EXPECT_NULL(call_op(typed_op, ARGS(in(counting(EXT_FLOAT16, SHAPE(2, 3))), floats(SHAPE(3, 2)))),
              EXT_INVALID_ARGUMENT, "b has shape [3, 2]", "... is [2, 3] in a");
}

CPU_TEST(a_type_variable_takes_one_of_its_dtypes_per_call) {
  ext_arg half = in(VECTOR(EXT_FLOAT16, 1)), single = in(VECTOR(EXT_FLOAT32, 1)),
          wide = in(VECTOR(EXT_FLOAT64, 1));
  ck_assert_ptr_nonnull(call_op(typed_op, ARGS(wide, wide)));
  ck_assert_ptr_nonnull(call_op(typed_op, ARGS(half, single)));
  EXPECT_NULL(call_op(typed_op, ARGS(single, single)), EXT_WRONG_TYPE,
              "a is float32, but must be float16 or float64");
  EXPECT_NULL(call_op(typed_op, ARGS(half, wide)), EXT_WRONG_TYPE,
              "b is float64, but must be float16 or float32, since a is float16");
}

CPU_TEST(an_attribute_may_give_the_dtype_of_an_output) {
  ext_arg x = in(VECTOR(EXT_FLOAT16, 1));
  ck_assert_int_eq(ext_tensor_dtype(call_op(typed_op, ARGS(x, x))), EXT_INT8);
  ck_assert_int_eq(ext_tensor_dtype(call_op(typed_op, ARGS(x, x, ext_arg_int("dtype", EXT_INT32)))),
                   EXT_INT32);
  ck_assert_int_eq(
      ext_tensor_dtype(call_op(typed_op, ARGS(x, x, ext_arg_string("dtype", "INT32")))), EXT_INT32);
  EXPECT_NULL(call_op(typed_op, ARGS(x, x, ext_arg_int("dtype", EXT_BOOL))), EXT_WRONG_TYPE,
              "dtype is bool", "int8 or int32");
  EXPECT_NULL(call_op(typed_op, ARGS(x, x, ext_arg_int("dtype", 99))), EXT_WRONG_TYPE,
              "dtype is 99");
}

/* ---- Attributes and lists -------------------------------------------------------------------- */

static char report[128];

static ext_status describe_cpu(ext_call *call) {
  snprintf(report, sizeof report, "%d %d %g %s %s %d:%s", ext_attr_bool(call, "flag"),
           (int)ext_attr_int(call, "n"), ext_attr_float(call, "eps"),
           ext_attr_string(call, "label"), ext_dtype_name(ext_attr_dtype(call, "dtype")),
           (int)ext_attr_int(call, "mode"), ext_attr_string(call, "mode"));
  return EXT_OK;
}

EXT_OP(describe) = {
    .attrs =
        "flag: bool = true, n: int = -3, eps: float = 1e-6, label: string = 'a, b', dtype: O = "
        "bfloat16, mode: up | down/under | flat = flat",
    .types = "O: any",
    .cpu = describe_cpu,
};

CPU_TEST(every_kind_of_attribute_may_have_a_default) {
  EXPECT_OK(ext_op_call(describe_op, 0, NULL, 0, NULL));
  ck_assert_str_eq(report, "1 -3 1e-06 a, b bfloat16 2:flat");
}

CPU_TEST(attributes_are_taken_in_order_and_a_choice_in_any_spelling) {
  ext_arg args[] = {ext_arg_int(NULL, false),     ext_arg_int(NULL, 8),
                    ext_arg_float(NULL, 0.25),    ext_arg_string(NULL, "Hi"),
                    ext_arg_int(NULL, EXT_UINT8), ext_arg_string(NULL, "UNDER")};
  EXPECT_OK(ext_op_call(describe_op, COUNT(args), args, 0, NULL));
  ck_assert_str_eq(report, "0 8 0.25 Hi uint8 1:down");
}

CPU_TEST(a_bad_attribute_is_told_what_it_may_be) {
  EXPECT_ERROR(ext_op_call(describe_op, ARGS(ext_arg_string("mode", "left")), 0, NULL),
               EXT_INVALID_ARGUMENT,
               "describe: mode is 'left', but must be up, down, under or flat");
  EXPECT_ERROR(ext_op_call(describe_op, ARGS(ext_arg_float("n", 1.5)), 0, NULL), EXT_WRONG_TYPE,
               "n is a float, but must be an int");
  EXPECT_ERROR(ext_op_call(describe_op, ARGS(ext_arg_string("label", NULL)), 0, NULL),
               EXT_INVALID_ARGUMENT, "label is NULL");
}

static ext_status weighted_sum_cpu(ext_call *call) {
  const ext_tensor *const *xs = ext_inputs(call, "xs");
  const double *weights = ext_attr_floats(call, "weights");
  double *y = ext_tensor_mutable_data(ext_output(call, "y"), EXT_FLOAT64);
  for (int64_t i = 0; i < ext_dim(call, "H"); i++) {
    y[i] = 0;
    for (int64_t k = 0; k < ext_dim(call, "N"); k++)
      y[i] += weights[k] * ((const float *)ext_tensor_data(xs[k], EXT_FLOAT32))[i];
  }
  return EXT_OK;
}

EXT_OP(weighted_sum) = {
    .inputs = "xs: list(N <= 3) float32[H]",
    .attrs = "weights: list(N) float",
    .outputs = "y: float64[H]",
    .cpu = weighted_sum_cpu,
};

static ext_tensor *weighted_sum(int count, ext_tensor *const *xs, int weight_count) {
  return call_op(weighted_sum_op,
                 ARGS(ext_arg_list(NULL, EXT_ARG_TENSOR, count, xs),
                      ext_arg_list(NULL, EXT_ARG_INT, weight_count, INTS(1, 10, 100, 1000))));
}

CPU_TEST(a_kernel_reads_lists_and_their_length) {
  ext_tensor *reversed = keep(ext_tensor_view(VECTOR(EXT_FLOAT32, 4, 3), SHAPE(2), INTS(-1), 1));
  EXPECT_VALUES(weighted_sum(2, TENSORS(VECTOR(EXT_FLOAT32, 1, 2), reversed), 2), 31, 42);
}

CPU_TEST(the_length_of_a_list_is_checked) {
  ext_tensor *x = VECTOR(EXT_FLOAT32, 1), *xs[] = {x, x, x, x};
  EXPECT_NULL(weighted_sum(2, xs, 3), EXT_INVALID_ARGUMENT,
              "weights has length 3, but xs has length 2");
  EXPECT_NULL(weighted_sum(4, xs, 4), EXT_INVALID_ARGUMENT, "xs has 4 entries", "from 1 to 3");
  EXPECT_NULL(weighted_sum(0, xs, 0), EXT_INVALID_ARGUMENT, "xs has 0 entries");
  EXPECT_NULL(weighted_sum(2, NULL, 2), EXT_INVALID_ARGUMENT, "xs is NULL");
  EXPECT_NULL(call_op(weighted_sum_op, ARGS(in(x))), EXT_WRONG_TYPE, "xs must be a list");
}

CPU_TEST(a_bad_entry_of_a_list_is_named_by_its_index) {
  ext_tensor *x = VECTOR(EXT_FLOAT32, 1);
  EXPECT_NULL(weighted_sum(2, TENSORS(x, NULL), 2), EXT_INVALID_ARGUMENT, "xs[1] is NULL");
  EXPECT_NULL(weighted_sum(2, TENSORS(x, VECTOR(EXT_INT8, 1)), 2), EXT_WRONG_TYPE, "xs[1] is int8");
  EXPECT_NULL(weighted_sum(3, TENSORS(x, x, VECTOR(EXT_FLOAT32, 1, 2)), 3), EXT_INVALID_ARGUMENT,
              "xs[2] has shape [2]", "H is 1 in xs[0]");
}

/* ---- Shape rules and pointwise ops ----------------------------------------------------------- */

static ext_status zeros_of_shape(ext_call *call) {
  ext_extent dims[4];
  int rank = (int)ext_dim(call, "R");
  for (int d = 0; d < rank; d++) dims[d] = ext_extent_of(ext_attr_ints(call, "sizes")[d]);
  return rank == 4 ? EXT_OK : ext_set_output_shape(call, "y", rank, dims); /* forgets rank 4 */
}

EXT_OP(zeros_of) = {
    .attrs = "sizes: list(R <= 4) int",
    .outputs = "y: float32[*]",
    .cpu = write_zeros,
    .shape = zeros_of_shape,
};

static ext_tensor *zeros_of(int rank, const int64_t *sizes) {
  return call_op(zeros_of_op, ARGS(ext_arg_list(NULL, EXT_ARG_INT, rank, sizes)));
}

CPU_TEST(a_shape_rule_gives_the_shape_of_an_output) {
  ext_tensor *y = zeros_of(SHAPE(2, 5));
  EXPECT_SHAPE(y, 2, 5);
  EXPECT_VALUES(zeros_of(0, NULL), 0);
}

CPU_TEST(a_shape_rule_that_gives_a_bad_shape_or_none_fails_the_call) {
  EXPECT_NULL(zeros_of(SHAPE(2, -5)), EXT_INVALID_ARGUMENT, "zeros_of: ", "[2, -5]");
  EXPECT_NULL(zeros_of(SHAPE(1, 1, 1, 1)), EXT_RUNTIME_ERROR, "no shape to the output y");
}

static ext_status hundreds_body(int64_t groups, void *out, const void *const *inputs,
                                const void *context) {
  const float *x = inputs[0], *y = inputs[1], *z = inputs[2], base = *(const float *)context;
  for (int64_t i = 0; i < groups * EXT_POINTWISE_LANES; i++)
    ((float *)out)[i] = (x[i] * base + y[i]) * base + z[i];
  return EXT_OK;
}

static ext_status hundreds_cpu(ext_call *call) {
  return ext_pointwise_cpu(call, (ext_pointwise_bodies){.computing = hundreds_body}, &(float){10});
}

EXT_OP(hundreds) = {
    .inputs = "x: strided T[*], y: strided T[*], z: strided T[*]",
    .outputs = "w: T[*]",
    .types = "T: float16 | float32",
    .cpu = hundreds_cpu,
    .flags = EXT_OP_POINTWISE,
};

CPU_TEST(a_float32_body_is_given_broadcasting_halves_and_plain_numbers) {
  ext_tensor *column = from_values(EXT_FLOAT16, SHAPE(2, 1), REALS(1, 2));
  ext_tensor *w =
      call_op(hundreds_op, ARGS(in(column), in(VECTOR(EXT_FLOAT16, 3, 4)), ext_arg_float(NULL, 5)));
  ck_assert_int_eq(ext_tensor_dtype(w), EXT_FLOAT16);
  EXPECT_SHAPE(w, 2, 2);
  EXPECT_VALUES(w, 135, 145, 235, 245);
}

/* ---- What a kernel asks of its call ---------------------------------------------------------- */

static ext_status scratch_cpu(ext_call *call) {
  size_t bytes = (size_t)ext_attr_int(call, "bytes");
  char *first = ext_scratch(call, bytes), *second = ext_scratch(call, bytes);
  if (!first || !second) return EXT_OK; /* careless, and the call must fail all the same */
  memset(first, 1, bytes);
  memset(second, 2, bytes);
  bool sound =
      (uintptr_t)first % 64 == 0 && (uintptr_t)second % 64 == 0 && !memchr(first, 2, bytes);
  return ext_tensor_fill(ext_output(call, "sound"), sound);
}

EXT_OP(scratch) = {.attrs = "bytes: int", .outputs = "sound: bool[]", .cpu = scratch_cpu};

CPU_TEST(scratch_is_aligned_and_each_block_is_its_own) {
  EXPECT_VALUES(call_op(scratch_op, ARGS(ext_arg_int(NULL, 0))), true);
  EXPECT_VALUES(call_op(scratch_op, ARGS(ext_arg_int(NULL, 3))), true);
  EXPECT_VALUES(call_op(scratch_op, ARGS(ext_arg_int(NULL, 5000000))), true);
}

CPU_TEST(scratch_that_cannot_be_had_fails_the_call) {
  EXPECT_NULL(call_op(scratch_op, ARGS(ext_arg_int(NULL, -1))), EXT_OUT_OF_MEMORY,
              "scratch: ", "out of memory");
}

static const char *const slips[][2] = {
    {"ext_input", "'z'"},        {"ext_inputs", "'x'"},         {"ext_output", "'x'"},
    {"ext_dim", "'M'"},          {"ext_attr_float", "'slip'"},  {"ext_attr_int", "'slop'"},
    {"ext_attr_ints", "'slip'"}, {"ext_attr_string", "'NULL'"},
};

static bool went_on;

static ext_status careless_cpu(ext_call *call) {
  switch (ext_attr_int(call, "slip")) {
    case 0: ext_input(call, "z"); break;
    case 1: ext_inputs(call, "x"); break;
    case 2: ext_output(call, "x"); break;
    case 3: ext_dim(call, "M"); break;
    case 4: ext_attr_float(call, "slip"); break;
    case 5: ext_attr_int(call, "slop"); break;
    case 6: ext_attr_ints(call, "slip"); break;
    default: ext_attr_string(call, NULL);
  }
  went_on = true;
  return write_zeros(call);
}

EXT_OP(careless) = {.inputs = "x: float32[N]",
                    .attrs = "slip: int",
                    .outputs = "y: float32[N]",
                    .cpu = careless_cpu};

TEST_ON(ON_CPU, a_misspelt_accessor_leaves_the_kernel_and_fails_the_call, COUNT(slips)) {
  went_on = false;
  EXPECT_NULL(call_op(careless_op, ARGS(floats(SHAPE(2)), ext_arg_int(NULL, _i))),
              EXT_RUNTIME_ERROR, "careless: ", slips[_i][0], slips[_i][1]);
  ck_assert(!went_on);
}

static ext_status swapper_cpu(ext_call *call) {
  return ext_tensor_mutable_data(ext_output(call, "y"), EXT_FLOAT64) ? EXT_OK : ext_last_status();
}

EXT_OP(swapper) = {.outputs = "y: float32[2]", .cpu = swapper_cpu};

CPU_TEST(a_kernel_cannot_swap_its_output_for_other_memory) {
  EXPECT_NULL(call_op(swapper_op, 0, NULL), EXT_INVALID_ARGUMENT, "swapper: ", "float32",
              "float64");
}
