/* The dtypes of the microscaling formats, in the calls that only C has. */
#include "support.h"

static void expect_printed(const ext_tensor *tensor, const char *ending) {
  char *text = NULL;
  size_t length = 0;
  FILE *file = open_memstream(&text, &length);
  ck_assert_int_eq(ext_tensor_print(tensor, file), EXT_OK);
  fclose(file);
  defer(free, text);
  ck_assert_str_eq(strrchr(text, ':'), ending);
}

TEST(a_scale_is_filled_and_printed_as_a_power_of_two) {
  expect_printed(filled(EXT_FLOAT8_E8M0FNU, SHAPE(2), 0.3), ": 0.25 0.25\n");
}

TEST(packed_pairs_are_printed_as_bytes) {
  expect_printed(from_bytes(EXT_FLOAT4_E2M1FN_X2, SHAPE(2), "\x21\xf0"), ": 0x21 0xf0\n");
}

TEST(packed_pairs_are_filled_with_zero_and_nothing_else) {
  ext_tensor *pairs = from_bytes(EXT_FLOAT4_E2M1FN_X2, SHAPE(2), "\x21\xf0");
  EXPECT_ERROR(ext_tensor_fill(pairs, 1), EXT_WRONG_TYPE, "float4_e2m1fn_x2", "packs two values");
  ck_assert_mem_eq(bytes_of(pairs), "\x21\xf0", 2);
  ck_assert_int_eq(ext_tensor_fill(pairs, 0), EXT_OK);
  ck_assert_mem_eq(bytes_of(pairs), "\0\0", 2);
}

TEST(a_refused_copy_into_packed_pairs_leaves_them_alone) {
  ext_tensor *pairs = from_bytes(EXT_FLOAT4_E2M1FN_X2, SHAPE(2), "\x21\xf0");
  EXPECT_ERROR(ext_tensor_copy_from(pairs, VECTOR(EXT_UINT8, 1, 2)), EXT_WRONG_TYPE, "packs two");
  ck_assert_mem_eq(bytes_of(pairs), "\x21\xf0", 2);
}
