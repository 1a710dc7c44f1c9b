/* The seven elementwise ops, and their quantized form. */
#include "support.h"

enum { ADD, SUB, MUL, DIV, MIN, MAX, POW, FN_COUNT };

static const struct {
  const char *name;
  ext_tensor *(*call)(const ext_tensor *, const ext_tensor *, int);
  ext_status (*into)(ext_tensor *, const ext_tensor *, const ext_tensor *, int);
} fns[FN_COUNT] = {
    {"add", ext_elementwise_add, ext_elementwise_add_into},
    {"sub", ext_elementwise_sub, ext_elementwise_sub_into},
    {"mul", ext_elementwise_mul, ext_elementwise_mul_into},
    {"div", ext_elementwise_div, ext_elementwise_div_into},
    {"min", ext_elementwise_min, ext_elementwise_min_into},
    {"max", ext_elementwise_max, ext_elementwise_max_into},
    {"pow", ext_elementwise_pow, ext_elementwise_pow_into},
};

static const ext_dtype real_dtypes[] = {EXT_INT8,    EXT_INT16,    EXT_INT32,   EXT_INT64,
                                        EXT_UINT8,   EXT_UINT16,   EXT_UINT32,  EXT_UINT64,
                                        EXT_FLOAT16, EXT_BFLOAT16, EXT_FLOAT32, EXT_FLOAT64};

static double reference(int fn, double x, double y) {
  switch (fn) {
    case ADD: return x + y;
    case SUB: return x - y;
    case MUL: return x * y;
    case DIV: return x / y;
    case MIN: return fmin(x, y);
    case MAX: return fmax(x, y);
    default: return pow(x, y);
  }
}

static ext_tensor *apply(int fn, const ext_tensor *x, const ext_tensor *y) {
  return keep(fns[fn].call(x, y, -1));
}

TEST_EACH(each_op_rounds_once_in_every_dtype, FN_COUNT *COUNT(real_dtypes)) {
  enum { SIZE = 1031 };
  int fn = _i % FN_COUNT;
  ext_dtype dtype = real_dtypes[_i / FN_COUNT];
  ext_tensor *x = noise(dtype, SHAPE(SIZE), fn == POW ? 0.5 : -9, 9),
             *y = noise(dtype, SHAPE(SIZE), 1, 5);
  const double *xs = values_of(x), *ys = values_of(y);
  double wanted[SIZE];
  for (int i = 0; i < SIZE; i++) wanted[i] = rounded(dtype, reference(fn, xs[i], ys[i]));
  ext_tensor *z = apply(fn, x, y), *out = blank(dtype, SHAPE(SIZE));
  ck_assert_int_eq(ext_tensor_dtype(z), dtype);
  EXPECT(compare_values(z, SIZE, wanted, fn == POW ? tolerance_of(dtype) : 0));
  EXPECT_OK(fns[fn].into(out, x, y, -1));
  EXPECT_SAME(out, z);
}

TEST(complex_numbers_have_the_first_four_ops) {
  ext_tensor *x = from_bytes(EXT_COMPLEX128, SHAPE(1), REALS(3, 5)),
             *y = from_bytes(EXT_COMPLEX128, SHAPE(1), REALS(1, 1));
  EXPECT(compare_bytes(apply(ADD, x, y), REALS(4, 6)));
  EXPECT(compare_bytes(apply(SUB, x, y), REALS(2, 4)));
  EXPECT(compare_bytes(apply(MUL, x, y), REALS(-2, 8)));
  EXPECT(compare_bytes(apply(DIV, x, y), REALS(4, 1)));
  EXPECT_NULL(ext_elementwise_max(x, y, -1), EXT_WRONG_TYPE, "elementwise_max: x is complex128");
}

TEST(integers_wrap_and_divide_toward_zero) {
  EXPECT_VALUES(apply(ADD, VECTOR(EXT_INT8, 127), VECTOR(EXT_INT8, 1)), -128);
  EXPECT_VALUES(apply(MUL, VECTOR(EXT_UINT16, 65535), VECTOR(EXT_UINT16, 65535)), 1);
  EXPECT_VALUES(apply(DIV, VECTOR(EXT_INT32, -7, 7, INT32_MIN), VECTOR(EXT_INT32, 2, -2, -1)), -3,
                -3, INT32_MIN);
  EXPECT_VALUES(apply(DIV, VECTOR(EXT_INT64, -0x1p63), VECTOR(EXT_INT64, -1)), -0x1p63);
}

TEST(integer_pow_is_exact_and_takes_negative_exponents) {
  ext_tensor *x = VECTOR(EXT_INT64, 3, 0, 2, 1, -1, -1),
             *y = VECTOR(EXT_INT64, 39, 0, -1, -5, -5, -4);
  EXPECT(compare_bytes(apply(POW, x, y), INTS(4052555153018976267, 1, 0, 1, -1, 1)));
}

TEST_EACH(float_pow_has_the_special_cases_of_c, COUNT(float_dtypes)) {
  ext_tensor *x = VECTOR(float_dtypes[_i], NAN, 1, -2, 0, -1, 0.5),
             *y = VECTOR(float_dtypes[_i], 0, NAN, 0.5, -1, INFINITY, INFINITY);
  EXPECT_VALUES(apply(POW, x, y), 1, 1, NAN, INFINITY, 1, 0);
}

TEST_EACH(min_and_max_give_nan_from_either_side, COUNT(float_dtypes)) {
  ext_tensor *x = VECTOR(float_dtypes[_i], NAN, 1, 2), *y = VECTOR(float_dtypes[_i], 1, NAN, 3);
  EXPECT_VALUES(apply(MIN, x, y), NAN, NAN, 2);
  EXPECT_VALUES(apply(MAX, x, y), NAN, NAN, 3);
}

TEST(only_integers_cannot_be_divided_by_zero) {
  EXPECT_VALUES(apply(DIV, VECTOR(EXT_FLOAT32, -1, 0), VECTOR(EXT_FLOAT32, 0)), -INFINITY, NAN);
  ext_tensor *x = VECTOR(EXT_INT32, 4, 5), *y = VECTOR(EXT_INT32, 2, 0);
  EXPECT_BAD_VALUE(ext_elementwise_div(x, y, -1), EXT_INVALID_ARGUMENT, "elementwise_div: y",
                   "zero");
}

TEST(both_sides_may_be_broadcast) {
  ext_tensor *z =
      apply(SUB, from_values(EXT_INT32, SHAPE(2, 1), REALS(10, 20)), VECTOR(EXT_INT32, 1, 2, 3));
  EXPECT_SHAPE(z, 2, 3);
  EXPECT_VALUES(z, 9, 8, 7, 19, 18, 17);
}

TEST(axis_places_the_operand_of_lower_rank_on_either_side) {
  ext_tensor *high = counting(EXT_FLOAT32, SHAPE(2, 2, 2)), *low = VECTOR(EXT_FLOAT32, 10, 20);
  EXPECT_VALUES(keep(ext_elementwise_add(high, low, 0)), 10, 11, 12, 13, 24, 25, 26, 27);
  EXPECT_VALUES(keep(ext_elementwise_add(high, low, 2)), 10, 21, 12, 23, 14, 25, 16, 27);
  EXPECT_VALUES(keep(ext_elementwise_sub(low, high, 1)), 10, 9, 18, 17, 6, 5, 14, 13);
  EXPECT_SHAPE(low, 2);
}

TEST(trailing_1s_may_hang_past_the_end) {
  ext_tensor *z = keep(
      ext_elementwise_add(counting(EXT_INT8, SHAPE(1, 2, 2)), counting(EXT_INT8, SHAPE(2, 1)), 2));
  EXPECT_SHAPE(z, 1, 2, 2);
  EXPECT_VALUES(z, 0, 2, 2, 4);
}

TEST(equal_shapes_ignore_axis) {
  ext_tensor *x = VECTOR(EXT_FLOAT32, 1, 2);
  EXPECT_VALUES(keep(ext_elementwise_add(x, x, 5)), 2, 4);
}

static const int64_t inner_sizes[] = {1, 3, 49, 64, 1001};

TEST_EACH(a_weight_per_channel_reaches_every_position, COUNT(inner_sizes) * COUNT(float_dtypes)) {
  enum { BATCH = 5, CHANNELS = 37 };
  int64_t inner = inner_sizes[_i / COUNT(float_dtypes)], size = inner * BATCH * CHANNELS;
  ext_dtype dtype = float_dtypes[_i % COUNT(float_dtypes)];
  ext_tensor *x = noise(dtype, SHAPE(BATCH, CHANNELS, inner), -4, 4),
             *weight = noise(dtype, SHAPE(CHANNELS), -4, 4);
  const double *xs = values_of(x), *weights = values_of(weight);
  double *wanted = zeroed(size, sizeof *wanted);
  for (int64_t i = 0; i < size; i++)
    wanted[i] = rounded(dtype, xs[i] * weights[i / inner % CHANNELS]);
  EXPECT(compare_values(keep(ext_elementwise_mul(x, weight, 1)), size, wanted, 0));
}

TEST(strides_change_no_bit_of_a_result) {
  ext_tensor *x = transposed(noise(EXT_FLOAT32, SHAPE(131, 67), 0.1, 9));
  ext_tensor *y = keep(ext_tensor_view(noise(EXT_FLOAT32, SHAPE(67, 262), -3, 3), SHAPE(67, 131),
                                       INTS(262, -2), 261));
  ext_tensor *dense = apply(POW, keep(ext_tensor_contiguous(x)), keep(ext_tensor_contiguous(y)));
  EXPECT(compare_bytes(apply(POW, x, y), bytes_of(dense)));
}

TEST(channels_last_stays_channels_last) {
  ext_tensor *x =
      keep(ext_tensor_view(counting(EXT_FLOAT32, SHAPE(8)), SHAPE(2, 2, 2), INTS(4, 1, 2), 0));
  ext_tensor *z = keep(ext_elementwise_add(x, VECTOR(EXT_FLOAT32, 10, 20), 1));
  EXPECT_STRIDES(z, 4, 1, 2);
  EXPECT_VALUES(z, 10, 12, 21, 23, 14, 16, 25, 27);
}

TEST(rank_0_and_empty_tensors_are_operands) {
  ext_tensor *two = filled(EXT_FLOAT32, 0, NULL, 2),
             *none = apply(ADD, counting(EXT_FLOAT32, SHAPE(3, 0)), two);
  EXPECT_VALUES(apply(MUL, two, two), 4);
  EXPECT_SHAPE(none, 3, 0);
}

TEST(a_scalar_on_the_cpu_goes_with_any_place) {
  ext_tensor *scalar = keep(ext_tensor_copy_to(filled(EXT_FLOAT32, 0, NULL, 12), ext_cpu()));
  ext_tensor *z = apply(DIV, scalar, VECTOR(EXT_FLOAT32, 3, 4));
  ck_assert(ext_place_equal(ext_tensor_place(z), here));
  EXPECT_VALUES(z, 4, 3);
}

static ext_tensor *times(const ext_tensor *x, ext_arg number) {
  ext_arg args[] = {ext_arg_tensor(NULL, x), number};
  ext_tensor *z = NULL;
  return ext_op_call(ext_op_find("elementwise_mul"), 2, args, 1, &z) == EXT_OK ? keep(z) : NULL;
}

TEST(a_number_takes_the_computing_type) {
  EXPECT_VALUES(times(VECTOR(EXT_FLOAT16, 0.25), ext_arg_float(NULL, 0x1p17)), 0x1p15);
  EXPECT_VALUES(times(VECTOR(EXT_INT8, 3), ext_arg_int(NULL, -2)), -6);
  EXPECT_NULL(times(VECTOR(EXT_INT8, 3), ext_arg_int(NULL, 300)), EXT_INVALID_ARGUMENT, "y is 300",
              "int8");
  EXPECT_NULL(times(VECTOR(EXT_INT32, 3), ext_arg_float(NULL, 0.5)), EXT_INVALID_ARGUMENT,
              "y is 0.5", "int32");
}

TEST(out_may_be_exactly_an_input_but_not_overlap_one) {
  ext_tensor *t = counting(EXT_FLOAT32, SHAPE(4));
  ext_tensor *head = keep(ext_tensor_view(t, SHAPE(3), INTS(1), 0)),
             *tail = keep(ext_tensor_view(t, SHAPE(3), INTS(1), 1));
  EXPECT_ERROR(ext_elementwise_add_into(tail, head, head, -1), EXT_INVALID_ARGUMENT,
               "out overlaps x");
  EXPECT_OK(ext_elementwise_mul_into(t, t, t, -1));
  EXPECT_VALUES(t, 0, 1, 4, 9);
}

TEST(the_columns_of_one_matrix_do_not_overlap) {
  ext_tensor *t = counting(EXT_FLOAT32, SHAPE(3, 2));
  ext_tensor *left = keep(ext_tensor_view(t, SHAPE(3), INTS(2), 0)),
             *right = keep(ext_tensor_view(t, SHAPE(3), INTS(2), 1));
  EXPECT_OK(ext_elementwise_add_into(left, right, right, -1));
  EXPECT_VALUES(t, 2, 1, 6, 3, 10, 5);
}

TEST(a_refusal_names_the_op_the_operands_and_their_values) {
  const ext_status invalid = EXT_INVALID_ARGUMENT;
  ext_tensor *x = counting(EXT_FLOAT32, SHAPE(2, 3)), *y = counting(EXT_FLOAT32, SHAPE(2));
  EXPECT_NULL(ext_elementwise_add(x, y, -1), invalid, "elementwise_add: ", "x has shape [2, 3]",
              "y has shape [2]");
  EXPECT_NULL(ext_elementwise_sub(x, y, 1), invalid, "elementwise_sub: ", "[2, 3]", "[2]",
              "axis is 1");
  EXPECT_NULL(ext_elementwise_add(x, y, 2), invalid, "axis is 2", "past the last dim");
  EXPECT_NULL(ext_elementwise_add(x, y, -2), invalid, "axis is -2");
  EXPECT_NULL(ext_elementwise_add(x, counting(EXT_FLOAT32, SHAPE(1, 3)), 1), invalid,
              "equal ranks");
  EXPECT_NULL(ext_elementwise_add(y, VECTOR(EXT_FLOAT64, 1, 2), -1), EXT_WRONG_TYPE, "y is float64",
              "x is float32", "cast");
  EXPECT_NULL(ext_elementwise_add(VECTOR(EXT_BOOL, 1), VECTOR(EXT_BOOL, 1), -1), EXT_WRONG_TYPE,
              "x is bool");
  EXPECT_NULL(ext_elementwise_add(x, NULL, -1), invalid, "y is NULL");
  EXPECT_ERROR(ext_elementwise_add_into(NULL, x, x, -1), invalid, "out is NULL");
}

GPU_TEST(tensors_on_two_places_are_refused) {
  ext_tensor *x = VECTOR(EXT_FLOAT32, 1, 2), *on_cpu = keep(ext_tensor_copy_to(x, ext_cpu()));
  EXPECT_NULL(ext_elementwise_add(x, on_cpu, -1), EXT_INVALID_ARGUMENT, "y is on cpu",
              "x is on cuda:0");
  EXPECT_ERROR(ext_elementwise_add_into(on_cpu, x, x, -1), EXT_INVALID_ARGUMENT, "out is on cpu");
}

TEST_EACH(a_quantized_op_is_within_1_of_its_formula, 2 * FN_COUNT) {
  enum { CHANNELS = 7, INNER = 45, SIZE = 3 * CHANNELS * INNER };
  const double x_scale = 0.02, y_scale = 0.015, out_scale = 0.03;
  int fn = _i / 2;
  ext_tensor *x = noise(EXT_INT8, SHAPE(3, CHANNELS, INNER), fn == POW ? 1 : -128, 128);
  ext_tensor *y = noise(_i % 2 ? EXT_FLOAT32 : EXT_INT8, SHAPE(CHANNELS), 1, 128);
  ext_tensor *z =
      keep(ext_quantized_elementwise(x, y, fns[fn].name, x_scale, y_scale, out_scale, 1));
  ck_assert_int_eq(ext_tensor_dtype(z), EXT_INT8);
  EXPECT_SHAPE(z, 3, CHANNELS, INNER);
  const double *xs = values_of(x), *ys = values_of(y), *zs = values_of(z);
  double worst = 0;
  for (int i = 0; i < SIZE; i++) {
    double exact = reference(fn, xs[i] * x_scale, ys[i / INNER % CHANNELS] * y_scale) / out_scale;
    worst = fmax(worst, fabs(zs[i] - fmin(fmax(rint(exact), -128), 127)));
  }
  ck_assert_double_le(worst, 1);
}

TEST(a_quantized_result_rounds_to_even_and_clamps) {
  ext_tensor *x = VECTOR(EXT_INT8, 1, 3, -5, 127, -128), *y = VECTOR(EXT_INT8, 0, 0, 0, 127, -128);
  EXPECT_OK(ext_quantized_elementwise_into(x, x, y, "ADD", 1, 2, 2, -1));
  EXPECT_VALUES(x, 0, 2, -2, 127, -128);
}

TEST(a_quantized_op_refuses_a_bad_scale_fn_or_dtype) {
  const ext_status invalid = EXT_INVALID_ARGUMENT;
  ext_tensor *x = VECTOR(EXT_INT8, 1);
  EXPECT_NULL(ext_quantized_elementwise(x, x, "add", 0, 1, 1, -1), invalid,
              "quantized_elementwise: x_scale is 0");
  EXPECT_NULL(ext_quantized_elementwise(x, x, "add", 1, -2, 1, -1), invalid, "y_scale is -2");
  EXPECT_NULL(ext_quantized_elementwise(x, x, "add", 1, 1, NAN, -1), invalid, "out_scale is nan");
  EXPECT_NULL(ext_quantized_elementwise(x, x, "mod", 1, 1, 1, -1), invalid, "fn is 'mod'", "pow");
  EXPECT_NULL(ext_quantized_elementwise(VECTOR(EXT_UINT8, 1), x, "add", 1, 1, 1, -1),
              EXT_WRONG_TYPE, "x is uint8");
}
