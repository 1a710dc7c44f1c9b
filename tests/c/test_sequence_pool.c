/* sequence_pool and sequence_pool_concat from C, against a plain reference, and their refusals. */
#include "support.h"

enum { SUM, AVERAGE, SQRT, MAX, MIN, FIRST, LAST, TYPE_COUNT };
static const char *const types[TYPE_COUNT] = {"sum", "average", "sqrt", "max",
                                              "min", "first",   "last"};
static const double pad = -2.5;

static double pool_column(int type, const double *column, int64_t length, int64_t width) {
  if (length == 0) return pad;
  double sum = 0, most = -INFINITY, least = INFINITY;
  for (int64_t i = 0; i < length; i++) {
    sum += column[i * width];
    most = fmax(most, column[i * width]);
    least = fmin(least, column[i * width]);
  }
  double n = (double)length;
  return REALS(sum, sum / n, sum / sqrt(n), most, least, column[0],
               column[(length - 1) * width])[type];
}

/* Pools a matrix into rows of `out` that are `out_width` apart. */
static void reference(const ext_tensor *x, const ext_tensor *offsets, int type, double *out,
                      int64_t out_width) {
  const double *xs = values_of(x), *ends = values_of(offsets);
  int64_t width = ext_tensor_shape(x)[1];
  for (int64_t b = 0; b + 1 < ext_tensor_size(offsets); b++) {
    int64_t begin = (int64_t)ends[b], length = (int64_t)ends[b + 1] - begin;
    for (int64_t c = 0; c < width; c++)
      out[b * out_width + c] = pool_column(type, xs + begin * width + c, length, width);
  }
}

static void expect_every_type(const ext_tensor *x, const ext_tensor *offsets) {
  int64_t sequences = ext_tensor_size(offsets) - 1, width = ext_tensor_shape(x)[1];
  double *wanted = zeroed(sequences * width, sizeof *wanted);
  for (int type = 0; type < TYPE_COUNT; type++) {
    reference(x, offsets, type, wanted, width);
    ext_tensor *y = keep(ext_sequence_pool(x, offsets, types[type], pad));
    EXPECT_SHAPE(y, sequences, width);
    ck_assert_int_eq(ext_tensor_dtype(y), ext_tensor_dtype(x));
    EXPECT(compare_values(y, sequences * width, wanted,
                          type <= SQRT ? tolerance_of(ext_tensor_dtype(x)) : 0));
  }
}

static const int64_t widths[] = {1, 3, 16, 67, 384, 1030};

TEST_EACH(every_type_matches_the_reference_at_any_width, COUNT(widths) * COUNT(float_dtypes)) {
  ext_tensor *x =
      noise(float_dtypes[_i / COUNT(widths)], SHAPE(150, widths[_i % COUNT(widths)]), -1, 1);
  expect_every_type(x, VECTOR(_i % 2 ? EXT_INT32 : EXT_INT64, 0, 0, 1, 4, 4, 21, 150, 150));
}

TEST_EACH(long_sequences_may_stand_among_short_ones, COUNT(float_dtypes)) {
  ext_tensor *x = noise(float_dtypes[_i], SHAPE(20000, _i % 2 ? 24 : 5), -0.5, 1);
  expect_every_type(x, VECTOR(EXT_INT64, 0, 2, 12001, 12001, 12004, 19999, 20000));
}

TEST(strided_rows_and_offsets_are_pooled) {
  ext_tensor *offsets = keep(ext_tensor_view(VECTOR(EXT_INT32, 9, 4, 0), SHAPE(3), INTS(-1), 2));
  expect_every_type(transposed(noise(EXT_FLOAT32, SHAPE(6, 9), -1, 1)), offsets);
}

TEST(the_error_of_a_sum_does_not_grow_with_its_length) {
  enum { ROWS = 1 << 21 }; /* added one by one in float32, these tenths are out by about 2% */
  ext_tensor *y = keep(ext_sequence_pool(filled(EXT_FLOAT32, SHAPE(ROWS), 0.1),
                                         VECTOR(EXT_INT32, 0, ROWS), "sum", 0));
  EXPECT(compare_values(y, 1, REALS(ROWS * (double)0.1F), 1e-5));
}

TEST(halves_are_summed_in_float32) {
  ext_tensor *x = filled(EXT_FLOAT16, SHAPE(4096), 64);
  EXPECT_VALUES(keep(ext_sequence_pool(x, VECTOR(EXT_INT32, 0, 4096), "MEAN", 0)), 64);
}

TEST(the_same_call_gives_the_same_bits) {
  ext_tensor *x = noise(EXT_FLOAT32, SHAPE(30000, 16), -1, 1),
             *offsets = VECTOR(EXT_INT32, 0, 29000, 30000);
  const void *first = bytes_of(keep(ext_sequence_pool(x, offsets, "sum", 0)));
  for (int again = 0; again < 5; again++)
    EXPECT(compare_bytes(keep(ext_sequence_pool(x, offsets, "sum", 0)), first));
}

TEST_EACH(max_and_min_give_nan_from_any_row, COUNT(float_dtypes)) {
  ext_tensor *x = VECTOR(float_dtypes[_i], NAN, 1, 1, NAN, 2, -INFINITY, INFINITY),
             *offsets = VECTOR(EXT_INT32, 0, 2, 5, 6, 7);
  EXPECT_VALUES(keep(ext_sequence_pool(x, offsets, "max", 0)), NAN, NAN, -INFINITY, INFINITY);
  EXPECT_VALUES(keep(ext_sequence_pool(x, offsets, "min", 0)), NAN, NAN, -INFINITY, INFINITY);
}

TEST(trailing_dims_are_kept) {
  ext_tensor *out = blank(EXT_FLOAT32, SHAPE(2, 1, 2));
  EXPECT_OK(ext_sequence_pool_into(out, counting(EXT_FLOAT32, SHAPE(3, 1, 2)),
                                   VECTOR(EXT_INT32, 0, 2, 3), "sum", 0));
  EXPECT_VALUES(out, 2, 4, 4, 5);
}

TEST(there_may_be_no_rows_no_sequences_or_no_columns) {
  ext_tensor *no_rows = counting(EXT_FLOAT32, SHAPE(0, 2));
  EXPECT_VALUES(keep(ext_sequence_pool(no_rows, VECTOR(EXT_INT32, 0, 0), "sum", 7)), 7, 7);
  ext_tensor *y = keep(ext_sequence_pool(no_rows, VECTOR(EXT_INT32, 0), "sum", 7));
  EXPECT_SHAPE(y, 0, 2);
  y = keep(
      ext_sequence_pool(counting(EXT_FLOAT32, SHAPE(2, 0)), VECTOR(EXT_INT32, 0, 2), "sum", 7));
  EXPECT_SHAPE(y, 1, 0);
}

/* A GPU reports whichever bad entry it meets first, so the words are those that all would give. */
static const struct {
  int count;
  double offsets[4];
  const char *words;
} bad_offsets[] = {
    {3, {2, 3, 1}, "lengths"},
    {3, {0, 2, 5}, "last entry missing"},
    {4, {0, 4, 2, 6}, "falls from 4 to 2"},
    {3, {0, 2, 7}, "holds 7 at 2, but x has 6 rows"},
    {4, {0, 1e15, 2, 6}, "1000000000000000"},
    {4, {0, -9, 2, 6}, "-9"},
    {1, {0}, "x has 6 rows"},
};

TEST_EACH(bad_offsets_are_explained_even_where_no_row_is_read, COUNT(bad_offsets)) {
  ext_tensor *offsets =
      from_values(EXT_INT64, SHAPE(bad_offsets[_i].count), bad_offsets[_i].offsets);
  for (int64_t width = 0; width <= 4; width += 4) {
    ext_tensor *x = counting(EXT_FLOAT32, SHAPE(6, width));
    for (int type = 0; type < TYPE_COUNT; type++) {
      EXPECT_BAD_VALUE(ext_sequence_pool(x, offsets, types[type], 0), EXT_INVALID_ARGUMENT,
                       "sequence_pool: offsets", bad_offsets[_i].words);
    }
  }
}

TEST(a_refusal_names_the_argument_and_its_value) {
  const ext_status invalid = EXT_INVALID_ARGUMENT;
  ext_tensor *x = counting(EXT_FLOAT32, SHAPE(2)), *offsets = VECTOR(EXT_INT32, 0, 2);
  EXPECT_NULL(ext_sequence_pool(x, offsets, "median", 0), invalid,
              "sequence_pool: pool_type is 'median'", "sqrt");
  EXPECT_NULL(ext_sequence_pool(x, counting(EXT_INT32, SHAPE(0)), "sum", 0), invalid,
              "offsets has shape [0]");
  EXPECT_NULL(ext_sequence_pool(x, counting(EXT_INT32, SHAPE(1, 2)), "sum", 0), invalid,
              "offsets has shape [1, 2]");
  EXPECT_NULL(ext_sequence_pool(counting(EXT_FLOAT32, 0, NULL), offsets, "sum", 0), invalid,
              "x has shape []");
  EXPECT_NULL(ext_sequence_pool(x, NULL, "sum", 0), invalid, "offsets is NULL");
  EXPECT_NULL(ext_sequence_pool(x, x, "sum", 0), EXT_WRONG_TYPE, "offsets is float32",
              "int32 or int64");
  EXPECT_NULL(ext_sequence_pool(offsets, offsets, "sum", 0), EXT_WRONG_TYPE, "x is int32");
}

static const int input_counts[] = {1, 9, 700};

TEST_EACH(concat_joins_inputs_of_their_own_rows_width_and_type, 2 * COUNT(input_counts)) {
  enum { SEQUENCES = 3 };
  int count = input_counts[_i / 2];
  ext_dtype dtype = _i % 2 ? EXT_FLOAT16 : EXT_FLOAT32;
  ext_tensor **xs = zeroed(count, sizeof(ext_tensor *)),
             **offsets = zeroed(count, sizeof(ext_tensor *));
  const char **names = zeroed(count, sizeof *names);
  int64_t total = 0;
  for (int k = 0; k < count; k++) {
    int rows = k == 1 ? 6000 : 4 + k % 13, width = 8 - k % 9;
    xs[k] = noise(dtype, SHAPE(rows, width), -0.5, 1);
    offsets[k] = VECTOR(k % 2 ? EXT_INT32 : EXT_INT64, 0, k % 4, 3, rows);
    names[k] = types[k % TYPE_COUNT];
    total += width;
  }
  double *wanted = zeroed(SEQUENCES * total, sizeof *wanted), *column = wanted;
  for (int k = 0; k < count; k++) {
    reference(xs[k], offsets[k], k % TYPE_COUNT, column, total);
    column += ext_tensor_shape(xs[k])[1];
  }
  ext_tensor *y = keep(ext_sequence_pool_concat(count, xs, offsets, names, pad));
  EXPECT_SHAPE(y, SEQUENCES, total);
  EXPECT(compare_values(y, SEQUENCES * total, wanted, tolerance_of(dtype)));
}

TEST(concat_flattens_trailing_dims) {
  ext_tensor *xs[] = {counting(EXT_FLOAT32, SHAPE(2, 2, 2)), VECTOR(EXT_FLOAT32, 8, 9)};
  ext_tensor *offsets = VECTOR(EXT_INT32, 0, 2), *out = blank(EXT_FLOAT32, SHAPE(1, 5));
  EXPECT_OK(ext_sequence_pool_concat_into(out, 2, xs, TENSORS(offsets, offsets),
                                          STRINGS("last", "first"), 0));
  EXPECT_VALUES(out, 4, 5, 6, 7, 8);
}

TEST(concat_takes_up_to_4096_inputs) {
  enum { LIMIT = 4096 };
  static ext_tensor *xs[LIMIT + 1], *offsets[LIMIT + 1];
  static const char *names[LIMIT + 1];
  ext_tensor *x = VECTOR(EXT_FLOAT32, 1, 2), *both = VECTOR(EXT_INT32, 0, 2),
             *threes = filled(EXT_FLOAT32, SHAPE(LIMIT), 3);
  for (int k = 0; k <= LIMIT; k++) {
    xs[k] = x;
    offsets[k] = both;
    names[k] = "sum";
  }
  EXPECT_SAME(keep(ext_sequence_pool_concat(LIMIT, xs, offsets, names, 0)), threes);
  EXPECT_NULL(ext_sequence_pool_concat(LIMIT + 1, xs, offsets, names, 0), EXT_INVALID_ARGUMENT,
              "4097", "4096");
}

TEST(concat_names_the_input_at_fault) {
  const ext_status invalid = EXT_INVALID_ARGUMENT;
  ext_tensor *x = VECTOR(EXT_FLOAT32, 1, 2), *good = VECTOR(EXT_INT32, 0, 2), *xs[] = {x, x},
             *offsets[] = {good, good};
  const char *sums[] = {"sum", "sum"};
  EXPECT_BAD_VALUE(ext_sequence_pool_concat(2, xs, TENSORS(good, VECTOR(EXT_INT32, 0, 3)), sums, 0),
                   invalid, "sequence_pool_concat: offsets[1] holds 3", "xs[1] has 2 rows");
  EXPECT_NULL(ext_sequence_pool_concat(2, xs, TENSORS(good, VECTOR(EXT_INT32, 0, 1, 2)), sums, 0),
              invalid, "offsets[1] has shape [3]", "offsets[0]");
  EXPECT_NULL(ext_sequence_pool_concat(2, TENSORS(x, VECTOR(EXT_FLOAT16, 1, 2)), offsets, sums, 0),
              EXT_WRONG_TYPE, "xs[1] is float16", "xs[0] is float32");
  EXPECT_NULL(ext_sequence_pool_concat(2, xs, offsets, STRINGS("sum", "top"), 0), invalid,
              "pool_types[1] is 'top'");
  EXPECT_NULL(ext_sequence_pool_concat(2, xs, offsets, NULL, 0), invalid, "pool_types is NULL");
}
