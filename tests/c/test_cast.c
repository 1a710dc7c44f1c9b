/* Casts between every pair of dtypes: rounding, overflow, saturation and layouts. */
#include "support.h"

static ext_tensor *cast(const ext_tensor *tensor, ext_dtype dtype) {
  return keep(ext_tensor_cast(tensor, dtype));
}

TEST_EACH(small_integers_survive_every_pair_of_dtypes, EXT_COMPLEX128) {
  enum { SIZE = 203 }; /* whole vectors and a tail */
  ext_dtype from = (ext_dtype)(EXT_BOOL + _i);
  double given[SIZE], wanted[SIZE];
  for (int i = 0; i < SIZE; i++) given[i] = i % 9; /* float8_e5m2 counts no further */
  ext_tensor *source = from_values(from, SHAPE(SIZE), given);
  for (ext_dtype to = EXT_BOOL; to <= EXT_COMPLEX128; to++) {
    for (int i = 0; i < SIZE; i++)
      wanted[i] = from == EXT_BOOL || to == EXT_BOOL ? given[i] != 0 : given[i];
    ext_tensor *result = cast(source, to);
    ck_assert_int_eq(ext_tensor_dtype(result), to);
    EXPECT(compare_values(result, SIZE, wanted, 0));
  }
}

typedef struct small_float {
  ext_dtype dtype;
  int bits, fraction_bits, bias, largest_code;
} small_float;

static const small_float small_floats[] = {
    {EXT_FLOAT8_E4M3FN, 8, 3, 7, 0x7e},
    {EXT_FLOAT8_E5M2, 8, 2, 15, 0x7b},
    {EXT_FLOAT16, 16, 10, 15, 0x7bff},
    {EXT_BFLOAT16, 16, 7, 127, 0x7f7f},
};

/* The value of a positive code, as if the format had no infinity or NaN. */
static double magnitude(small_float f, int code) {
  int exponent = code >> f.fraction_bits, one = 1 << f.fraction_bits, fraction = code % one;
  return ldexp(exponent ? one + fraction : 2 * fraction, exponent - f.bias - f.fraction_bits);
}

static double decode(small_float f, int code) {
  if (code <= f.largest_code) return magnitude(f, code);
  return code == f.largest_code + 1 && f.dtype != EXT_FLOAT8_E4M3FN ? INFINITY : NAN;
}

TEST_EACH(every_code_of_a_small_float_widens_exactly, COUNT(small_floats)) {
  small_float f = small_floats[_i];
  int count = 1 << f.bits, sign = count / 2;
  double *wanted = zeroed(count, sizeof *wanted);
  for (int code = 0; code < count; code++)
    wanted[code] = (code < sign ? 1 : -1) * decode(f, code % sign);
  ext_tensor *integers = counting(f.bits == 8 ? EXT_UINT8 : EXT_UINT16, SHAPE(count));
  ext_tensor *codes = from_bytes(f.dtype, SHAPE(count), bytes_of(integers));
  EXPECT(compare_values(cast(codes, EXT_FLOAT32), count, wanted, 0));
  EXPECT(compare_values(cast(codes, EXT_FLOAT64), count, wanted, 0));
}

/* From float64, a step from a midpoint is lost by a cast that goes by way of float32. */
TEST_EACH(a_small_float_is_rounded_once_with_ties_to_even, 2 * COUNT(small_floats)) {
  small_float f = small_floats[_i / 2];
  ext_dtype from = _i % 2 ? EXT_FLOAT64 : EXT_FLOAT32;
  int count = 0, room = 6 * (f.largest_code + 1);
  double *given = zeroed(room, sizeof *given), *wanted = zeroed(room, sizeof *wanted);
  for (int code = 0; code <= f.largest_code; code++) {
    double middle = (magnitude(f, code) + magnitude(f, code + 1)) / 2;
    double step = from == EXT_FLOAT64 ? nextafter(middle, INFINITY) - middle
                                      : nextafterf((float)middle, INFINITY) - middle;
    for (int side = -1; side <= 1; side++) {
      for (int sign = -1; sign <= 1; sign += 2) {
        given[count] = sign * (middle + side * step);
        wanted[count++] = sign * decode(f, code + (side == 0 ? code % 2 : side > 0));
      }
    }
  }
  EXPECT(compare_values(cast(from_values(from, SHAPE(count), given), f.dtype), count, wanted, 0));
}

TEST(overflow_gives_infinity_or_nan_where_there_is_none) {
  ext_tensor *x = VECTOR(EXT_FLOAT64, 1e300, -1e300, INFINITY, NAN);
  EXPECT_VALUES(cast(x, EXT_FLOAT32), INFINITY, -INFINITY, INFINITY, NAN);
  EXPECT_VALUES(cast(x, EXT_BFLOAT16), INFINITY, -INFINITY, INFINITY, NAN);
  EXPECT_VALUES(cast(x, EXT_FLOAT16), INFINITY, -INFINITY, INFINITY, NAN);
  EXPECT_VALUES(cast(x, EXT_FLOAT8_E5M2), INFINITY, -INFINITY, INFINITY, NAN);
  EXPECT_VALUES(cast(x, EXT_FLOAT8_E4M3FN), NAN, NAN, NAN, NAN);
}

TEST(a_zero_keeps_its_sign) {
  ext_tensor *x = VECTOR(EXT_FLOAT32, -0.0, 0.0, -1e-30);
  EXPECT(compare_bytes(cast(x, EXT_FLOAT16), (uint16_t[]){0x8000, 0, 0x8000}));
  EXPECT(compare_bytes(cast(x, EXT_FLOAT8_E4M3FN), (uint8_t[]){0x80, 0, 0x80}));
}

TEST(a_large_integer_is_rounded_once) {
  const int64_t base = INT64_C(1) << 62; /* each is 1 past a midpoint, which float64 can't tell */
  ext_tensor *x =
      from_bytes(EXT_INT64, SHAPE(2), INTS(base + (base >> 8) + 1, base + (base >> 24) + 1));
  EXPECT_VALUES(cast(x, EXT_BFLOAT16), 0x1p62 + 0x1p55, 0x1p62);
  EXPECT_VALUES(cast(x, EXT_FLOAT32), 0x1p62 + 0x1p54, 0x1p62 + 0x1p39);
  EXPECT_VALUES(cast(VECTOR(EXT_INT32, 0x1p30 + 0x1p22 + 1), EXT_BFLOAT16), 0x1p30 + 0x1p23);
}

TEST_EACH(a_float_truncates_and_saturates_as_an_integer, COUNT(float_dtypes)) {
  ext_tensor *x = VECTOR(float_dtypes[_i], 2.75, -2.75, 512, NAN, 1e30, -INFINITY);
  EXPECT_VALUES(cast(x, EXT_INT8), 2, -2, 127, 0, 127, -128);
  EXPECT_VALUES(cast(x, EXT_UINT8), 2, 0, 255, 0, 255, 0);
  EXPECT_VALUES(cast(x, EXT_INT16), 2, -2, 512, 0, INT16_MAX, INT16_MIN);
  EXPECT_VALUES(cast(x, EXT_INT32), 2, -2, 512, 0, INT32_MAX, INT32_MIN);
  EXPECT_VALUES(cast(x, EXT_UINT32), 2, 0, 512, 0, UINT32_MAX, 0);
  EXPECT(compare_bytes(cast(x, EXT_INT64), INTS(2, -2, 512, 0, INT64_MAX, INT64_MIN)));
  EXPECT(compare_bytes(cast(x, EXT_UINT64), (uint64_t[]){2, 0, 512, 0, UINT64_MAX, 0}));
}

TEST(the_first_float_past_a_range_saturates) {
  EXPECT_VALUES(cast(VECTOR(EXT_FLOAT32, 0x1p31), EXT_INT32), INT32_MAX);
  EXPECT(compare_bytes(cast(VECTOR(EXT_FLOAT64, 0x1p63), EXT_INT64), INTS(INT64_MAX)));
}

TEST(an_integer_wraps_as_another) {
  ext_tensor *x = VECTOR(EXT_INT32, 300, -1, 128);
  EXPECT_VALUES(cast(x, EXT_INT8), 44, -1, -128);
  EXPECT_VALUES(cast(x, EXT_UINT8), 44, 255, 128);
  EXPECT(compare_bytes(cast(x, EXT_UINT64), (uint64_t[]){300, UINT64_MAX, 128}));
}

TEST(whatever_is_not_zero_is_true) {
  EXPECT(
      compare_bytes(cast(VECTOR(EXT_FLOAT64, -0.0, 1e-300, NAN), EXT_BOOL), (uint8_t[]){0, 1, 1}));
  EXPECT(compare_bytes(cast(VECTOR(EXT_INT64, 0, 256, 0x1p40), EXT_BOOL), (uint8_t[]){0, 1, 1}));
  EXPECT_VALUES(cast(from_bytes(EXT_BOOL, SHAPE(3), (uint8_t[]){0, 2, 255}), EXT_INT32), 0, 1, 1);
}

TEST(the_imaginary_part_is_dropped_except_for_bool) {
  ext_tensor *x = from_bytes(EXT_COMPLEX64, SHAPE(3), (float[]){1.5F, 2, 0, 3, 0, 0});
  EXPECT_VALUES(cast(x, EXT_FLOAT32), 1.5, 0, 0);
  EXPECT_VALUES(cast(x, EXT_BOOL), 1, 1, 0);
  EXPECT(compare_bytes(cast(x, EXT_COMPLEX128), REALS(1.5, 2, 0, 3, 0, 0)));
}

TEST(a_cast_to_the_same_dtype_is_still_new_storage) {
  ext_tensor *x = VECTOR(EXT_FLOAT32, 1, 2), *y = cast(x, EXT_FLOAT32);
  EXPECT_OK(ext_tensor_fill(x, 0));
  EXPECT_VALUES(y, 1, 2);
}

TEST(a_cast_keeps_a_dense_layout_and_packs_any_other) {
  ext_tensor *x = counting(EXT_FLOAT32, SHAPE(2, 3)), *dense = cast(transposed(x), EXT_INT8);
  EXPECT_STRIDES(dense, 1, 3);
  EXPECT_VALUES(dense, 0, 3, 1, 4, 2, 5);
  ext_tensor *packed = cast(keep(ext_tensor_view(x, SHAPE(3), INTS(2), 0)), EXT_INT8);
  EXPECT_STRIDES(packed, 1);
  EXPECT_VALUES(packed, 0, 2, 4);
}

TEST(cast_is_an_op_too) {
  ext_arg args[] = {ext_arg_tensor(NULL, VECTOR(EXT_FLOAT32, 1.5, -300)),
                    ext_arg_string("dtype", "int8")};
  ext_tensor *y = NULL;
  EXPECT_OK(ext_op_call(ext_op_find("cast"), COUNT(args), args, 1, &y));
  EXPECT_VALUES(keep(y), 1, -128);
}

TEST(a_cast_refuses_what_is_not_a_dtype) {
  /* NOLINTNEXTLINE(*EnumCastOutOfRange): that is the test */
  EXPECT_NULL(ext_tensor_cast(VECTOR(EXT_FLOAT32, 1), (ext_dtype)99), EXT_WRONG_TYPE, "cast", "99");
}
