/* prelu from C: each mode and data format, layouts, special values, and its refusals. */
#include "support.h"

enum { N = 3, C = 5, H = 7, W = 11, SIZE = N * C * H * W };

/* Element i of x takes alpha number i / span % alphas. */
static const struct {
  const char *mode, *format;
  int alphas, span;
} modes[] = {
    {"all", "NCHW", 1, 1},
    {"channel", "NCHW", C, H * W},
    {"Channel", "nhwc", W, 1},
    {"element", "NCHW", C * H * W, 1},
};

TEST_EACH(each_mode_is_exact_with_alpha_in_the_dtype_of_x_or_float32,
          COUNT(modes) * COUNT(float_dtypes)) {
  int m = _i % COUNT(modes);
  ext_dtype dtype = float_dtypes[_i / COUNT(modes)],
            computing = dtype == EXT_FLOAT64 ? dtype : EXT_FLOAT32;
  ext_tensor *x = noise(dtype, SHAPE(N, C, H, W), -4, 4);
  for (int single = 0; single < 2; single++) {
    ext_tensor *alpha = noise(single ? EXT_FLOAT32 : dtype, SHAPE(modes[m].alphas), -1, 1);
    const double *xs = values_of(x), *alphas = values_of(alpha);
    double wanted[SIZE];
    for (int i = 0; i < SIZE; i++) {
      double product = rounded(computing, xs[i] * alphas[i / modes[m].span % modes[m].alphas]);
      wanted[i] = xs[i] > 0 ? xs[i] : rounded(dtype, product);
    }
    ext_tensor *y = keep(ext_prelu(x, alpha, modes[m].mode, modes[m].format));
    ck_assert_int_eq(ext_tensor_dtype(y), dtype);
    EXPECT_SHAPE(y, N, C, H, W);
    EXPECT(compare_values(y, SIZE, wanted, 0));
  }
}

TEST(the_channel_is_a_dim_of_the_shape_whatever_the_strides) {
  ext_tensor *x = transposed(from_values(EXT_FLOAT32, SHAPE(2, 3), REALS(-1, -2, 3, -4, 5, -6)));
  ext_tensor *y = keep(ext_prelu(x, VECTOR(EXT_FLOAT32, 10, 100), "channel", "NCHW"));
  EXPECT_STRIDES(y, 1, 3);
  EXPECT_VALUES(y, -10, -400, -20, 5, 3, -600);
}

TEST(alpha_may_have_any_shape_and_strides) {
  ext_tensor *x = filled(EXT_FLOAT32, SHAPE(1, 4, 1), -1),
             *alpha = transposed(counting(EXT_FLOAT32, SHAPE(2, 2)));
  EXPECT_VALUES(keep(ext_prelu(x, alpha, "channel", "NCHW")), 0, -2, -1, -3);
}

TEST(zero_and_nan_take_the_branch_of_alpha) {
  ext_tensor *x = VECTOR(EXT_FLOAT32, 0, NAN, 1, -1);
  EXPECT_VALUES(keep(ext_prelu(x, VECTOR(EXT_FLOAT32, INFINITY), "all", "NCHW")), NAN, NAN, 1,
                -INFINITY);
}

TEST(prelu_runs_in_place) {
  ext_tensor *x = VECTOR(EXT_BFLOAT16, -8, 8);
  EXPECT_OK(ext_prelu_into(x, x, VECTOR(EXT_FLOAT32, 0.25), "all", "NCHW"));
  EXPECT_VALUES(x, -2, 8);
}

TEST(prelu_takes_rank_0_and_an_empty_batch) {
  EXPECT_VALUES(
      keep(ext_prelu(filled(EXT_FLOAT32, 0, NULL, -3), VECTOR(EXT_FLOAT32, 2), "all", "NCHW")), -6);
  ext_tensor *y = keep(
      ext_prelu(counting(EXT_FLOAT32, SHAPE(0, 2)), VECTOR(EXT_FLOAT32, 1, 2), "channel", "NCHW"));
  EXPECT_SHAPE(y, 0, 2);
}

TEST(a_refusal_names_the_argument_and_its_value) {
  const ext_status invalid = EXT_INVALID_ARGUMENT;
  ext_tensor *x = counting(EXT_FLOAT32, SHAPE(2, 3, 4)), *alpha = counting(EXT_FLOAT32, SHAPE(3));
  EXPECT_NULL(ext_prelu(x, alpha, "all", "NCHW"), invalid, "prelu: alpha has shape [3]",
              "must be 1 ");
  EXPECT_NULL(ext_prelu(x, alpha, "channel", "NHWC"), invalid, "must be 4 ", "[2, 3, 4]", "NHWC");
  EXPECT_NULL(ext_prelu(x, alpha, "element", "NCHW"), invalid, "must be 12 ", "'element'");
  EXPECT_NULL(ext_prelu(alpha, alpha, "channel", "NCHW"), invalid, "x has shape [3]", "rank of 2");
  EXPECT_NULL(ext_prelu(x, alpha, "row", "NCHW"), invalid, "mode is 'row'",
              "all, channel or element");
  EXPECT_NULL(ext_prelu(x, alpha, "channel", "CHWN"), invalid, "data_format is 'CHWN'");
  EXPECT_NULL(ext_prelu(x, alpha, NULL, "NCHW"), invalid, "mode is NULL");
  EXPECT_NULL(ext_prelu(x, NULL, "all", "NCHW"), invalid, "alpha is NULL");
  EXPECT_NULL(ext_prelu(x, VECTOR(EXT_FLOAT64, 1), "all", "NCHW"), EXT_WRONG_TYPE,
              "alpha is float64");
  EXPECT_NULL(ext_prelu(VECTOR(EXT_INT32, 1), alpha, "all", "NCHW"), EXT_WRONG_TYPE, "x is int32");
}
