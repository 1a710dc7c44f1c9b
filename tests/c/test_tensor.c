/* Handles, their storage, and the small calls around them. */
#include "support.h"

CPU_TEST(the_library_has_the_version_of_its_header) {
  ck_assert_str_eq(ext_version(), EXT_VERSION);
}

CPU_TEST(every_dtype_has_a_size_and_is_found_by_its_name) {
  const size_t sizes[] = {0, 1, 1, 2, 4, 8, 1, 2, 4, 8, 1, 1, 2, 2, 4, 8, 8, 16, 1, 1};
  ck_assert_int_eq(COUNT(sizes), EXT_DTYPE_END_);
  for (ext_dtype dtype = EXT_BOOL; dtype < EXT_DTYPE_END_; dtype++) {
    ck_assert_uint_eq(ext_dtype_size(dtype), sizes[dtype]);
    ck_assert_int_eq(ext_dtype_from_name(ext_dtype_name(dtype)), dtype);
  }
  ck_assert_int_eq(ext_dtype_from_name("BFloat16"), EXT_BFLOAT16);
}

CPU_TEST(an_unknown_dtype_has_no_size_and_the_error_lists_the_real_ones) {
  /* NOLINTNEXTLINE(*EnumCastOutOfRange): that is the test */
  ck_assert_uint_eq(ext_dtype_size((ext_dtype)99), 0);
  /* NOLINTNEXTLINE(*EnumCastOutOfRange): that is the test */
  ck_assert_str_eq(ext_dtype_name((ext_dtype)-1), "invalid");
  EXPECT_NULL(ext_dtype_from_name("double"), EXT_WRONG_TYPE, "'double'", "float64");
}

CPU_TEST(places_are_equal_in_kind_and_index) {
  ck_assert(ext_place_equal(ext_cpu(), ext_cpu()));
  ck_assert(ext_place_equal(ext_gpu(1), ext_gpu(1)));
  ck_assert(!ext_place_equal(ext_cpu(), ext_gpu(0)));
  ck_assert(!ext_place_equal(ext_gpu(0), ext_gpu(1)));
}

CPU_TEST(the_cpu_has_no_stream) {
  ck_assert_ptr_null(ext_tensor_stream(blank(EXT_FLOAT32, SHAPE(1))));
  EXPECT_ERROR(ext_set_stream(ext_cpu(), NULL), EXT_INVALID_ARGUMENT, "no streams");
}

CPU_TEST(success_leaves_the_last_error_alone) {
  ck_assert_int_eq(ext_fail(EXT_OUT_OF_RANGE, "%d is too far", 7), EXT_OUT_OF_RANGE);
  filled(EXT_FLOAT32, SHAPE(3), 1);
  ck_assert_int_eq(ext_last_status(), EXT_OUT_OF_RANGE);
  ck_assert_str_eq(ext_last_error(), "7 is too far");
}

CPU_TEST(a_failure_may_quote_the_one_before) {
  ext_fail(EXT_BAD_BUFFER, "inner");
  ext_fail(EXT_RUNTIME_ERROR, "outer: %s", ext_last_error());
  ck_assert_str_eq(ext_last_error(), "outer: inner");
}

TEST(new_records_a_shape_and_allocates_nothing) {
  ext_tensor *t = blank(EXT_INT16, SHAPE(2, 3, 4));
  ck_assert(ext_place_equal(ext_tensor_place(t), here));
  ck_assert_int_eq(ext_tensor_dtype(t), EXT_INT16);
  ck_assert_int_eq(ext_tensor_size(t), 24);
  EXPECT_SHAPE(t, 2, 3, 4);
  EXPECT_STRIDES(t, 12, 4, 1);
  EXPECT_NULL(ext_tensor_data(t, EXT_INT16), EXT_INVALID_ARGUMENT, "not allocated", "mutable_data");
}

TEST(sizes_are_64_bit) {
  ext_tensor *t = blank(EXT_UINT8, SHAPE(3, INT64_C(1) << 33));
  ck_assert_int_eq(ext_tensor_size(t), INT64_C(3) << 33);
  EXPECT_STRIDES(t, INT64_C(1) << 33, 1);
}

TEST(rank_0_holds_one_value) {
  ext_tensor *t = filled(EXT_FLOAT32, 0, NULL, 2.5);
  ck_assert_int_eq(ext_tensor_ndim(t), 0);
  EXPECT_VALUES(t, 2.5);
}

TEST(an_empty_tensor_has_a_pointer) {
  ext_tensor *t = blank(EXT_FLOAT32, SHAPE(4, 0));
  ck_assert_int_eq(ext_tensor_size(t), 0);
  ck_assert_ptr_nonnull(ext_tensor_mutable_data(t, EXT_FLOAT32));
  ck_assert_ptr_nonnull(ext_tensor_data(t, EXT_FLOAT32));
}

TEST(new_refuses_a_bad_shape_dtype_or_place) {
  const int64_t huge = INT64_C(1) << 40, dims[EXT_MAX_NDIM + 1] = {0};
  EXPECT_NULL(ext_tensor_new(here, EXT_FLOAT32, SHAPE(2, -3)), EXT_INVALID_ARGUMENT, "[2, -3]");
  EXPECT_NULL(ext_tensor_new(here, EXT_FLOAT32, SHAPE(huge, huge)), EXT_INVALID_ARGUMENT,
              "overflows");
  EXPECT_NULL(ext_tensor_new(here, EXT_FLOAT32, COUNT(dims), dims), EXT_INVALID_ARGUMENT, "33",
              "32");
  EXPECT_NULL(ext_tensor_new(here, EXT_FLOAT32, -1, dims), EXT_INVALID_ARGUMENT, "rank is -1");
  EXPECT_NULL(ext_tensor_new(here, EXT_FLOAT32, 2, NULL), EXT_INVALID_ARGUMENT, "shape is NULL");
  EXPECT_NULL(ext_tensor_new(here, EXT_NO_DTYPE, SHAPE(2)), EXT_WRONG_TYPE, "not a dtype");
  EXPECT_NULL(ext_tensor_new(ext_gpu(999), EXT_FLOAT32, SHAPE(2)), EXT_INVALID_ARGUMENT,
              "cuda:999");
}

TEST(data_refuses_the_wrong_dtype) {
  ext_tensor *t = counting(EXT_FLOAT32, SHAPE(3));
  EXPECT_NULL(ext_tensor_data(t, EXT_INT32), EXT_WRONG_TYPE, "float32", "int32");
  EXPECT_NULL(ext_tensor_strided_data(t, EXT_INT32), EXT_WRONG_TYPE, "float32", "int32");
}

TEST(mutable_data_keeps_storage_that_fits) {
  ext_tensor *t = counting(EXT_FLOAT32, SHAPE(3));
  const void *before = ext_tensor_data(t, EXT_FLOAT32);
  ck_assert_ptr_eq(ext_tensor_mutable_data(t, EXT_FLOAT32), before);
  EXPECT_VALUES(t, 0, 1, 2);
}

TEST(a_new_dtype_gets_new_storage_and_other_handles_keep_the_old) {
  ext_tensor *t = counting(EXT_INT32, SHAPE(3)), *other = keep(ext_tensor_share(t));
  ck_assert_ptr_nonnull(ext_tensor_mutable_data(t, EXT_FLOAT32));
  ck_assert_int_eq(ext_tensor_dtype(t), EXT_FLOAT32);
  EXPECT_OK(ext_tensor_fill(t, 9));
  EXPECT_VALUES(other, 0, 1, 2);
}

TEST(mutable_data_on_moves_the_handle) {
  ext_tensor *t = keep(ext_tensor_new(ext_cpu(), EXT_INT8, SHAPE(2)));
  ck_assert_ptr_nonnull(ext_tensor_mutable_data_on(t, EXT_FLOAT64, here));
  ck_assert(ext_place_equal(ext_tensor_place(t), here));
  EXPECT_OK(ext_tensor_fill(t, 0.5));
  EXPECT_VALUES(t, 0.5, 0.5);
}

/* On a GPU, compute-sanitizer would count the refused allocation as an error. */
CPU_TEST(running_out_of_memory_leaves_the_handle_usable) {
  ext_tensor *t = blank(EXT_UINT8, SHAPE(INT64_C(1) << 57));
  EXPECT_NULL(ext_tensor_mutable_data(t, EXT_UINT8), EXT_OUT_OF_MEMORY, "144115188075855872 bytes");
  EXPECT_OK(ext_tensor_reshape(t, SHAPE(2)));
  EXPECT_OK(ext_tensor_fill(t, 1));
  EXPECT_VALUES(t, 1, 1);
}

TEST(shared_storage_outlives_its_first_handle) {
  ext_tensor *first = ext_tensor_new(here, EXT_FLOAT32, SHAPE(2));
  EXPECT_OK(ext_tensor_fill(first, 1));
  ext_tensor *second = keep(ext_tensor_share(first));
  EXPECT_OK(ext_tensor_fill(first, 4));
  ext_tensor_release(first);
  EXPECT_VALUES(second, 4, 4);
}

TEST(reshape_infers_one_dim_and_changes_one_handle) {
  ext_tensor *t = counting(EXT_FLOAT32, SHAPE(2, 3)), *other = keep(ext_tensor_share(t));
  EXPECT_OK(ext_tensor_reshape(t, SHAPE(3, -1, 1)));
  EXPECT_SHAPE(t, 3, 2, 1);
  EXPECT_SHAPE(other, 2, 3);
  ck_assert_ptr_eq(ext_tensor_data(t, EXT_FLOAT32), ext_tensor_data(other, EXT_FLOAT32));
}

TEST(a_refused_reshape_changes_nothing) {
  ext_tensor *t = counting(EXT_FLOAT32, SHAPE(2, 3));
  EXPECT_ERROR(ext_tensor_reshape(t, SHAPE(-1, -1)), EXT_INVALID_ARGUMENT, "one -1");
  EXPECT_ERROR(ext_tensor_reshape(t, SHAPE(4, -1)), EXT_INVALID_ARGUMENT, "[4, -1]", "[2, 3]");
  EXPECT_ERROR(ext_tensor_reshape(t, SHAPE(0, -1)), EXT_INVALID_ARGUMENT, "[0, -1]");
  EXPECT_SHAPE(t, 2, 3);
  EXPECT_VALUES(t, 0, 1, 2, 3, 4, 5);
}

TEST(after_a_change_of_size_nothing_reads_until_mutable_data) {
  ext_tensor *t = counting(EXT_FLOAT32, SHAPE(2));
  EXPECT_OK(ext_tensor_reshape(t, SHAPE(5)));
  EXPECT_NULL(ext_tensor_data(t, EXT_FLOAT32), EXT_INVALID_ARGUMENT, "not allocated");
  EXPECT_NULL(ext_tensor_copy_to(t, here), EXT_INVALID_ARGUMENT, "not allocated");
  EXPECT_NULL(ext_tensor_cast(t, EXT_INT8), EXT_INVALID_ARGUMENT, "not allocated");
  EXPECT_NULL(ext_tensor_to_dlpack(t), EXT_INVALID_ARGUMENT, "not allocated");
  EXPECT_NULL(ext_elementwise_add(t, t, -1), EXT_INVALID_ARGUMENT, "x is not allocated");
  ck_assert_ptr_nonnull(ext_tensor_mutable_data(t, EXT_FLOAT32));
  ck_assert_ptr_nonnull(ext_tensor_data(t, EXT_FLOAT32));
}

CPU_TEST(wrapped_memory_is_written_in_place_and_never_swapped) {
  float data[2] = {0};
  ext_tensor *t = keep(ext_tensor_wrap(here, EXT_FLOAT32, SHAPE(2), (ext_memory){.data = data}));
  EXPECT_NULL(ext_tensor_mutable_data(t, EXT_FLOAT64), EXT_INVALID_ARGUMENT, "borrows", "float64");
  EXPECT_ERROR(ext_tensor_reshape(t, SHAPE(3)), EXT_INVALID_ARGUMENT, "borrows", "[2]", "[3]");
  EXPECT_OK(ext_tensor_fill(t, 6));
  ck_assert(data[0] == 6 && data[1] == 6);
}

CPU_TEST(read_only_memory_refuses_every_write) {
  float data[] = {1, 2};
  ext_memory memory = {.data = data, .read_only = true};
  ext_tensor *t = keep(ext_tensor_wrap(here, EXT_FLOAT32, SHAPE(2), memory));
  ext_tensor *x = VECTOR(EXT_FLOAT32, 7, 8), *view = keep(ext_tensor_view(t, SHAPE(1), INTS(1), 1));
  EXPECT_NULL(ext_tensor_mutable_data(t, EXT_FLOAT32), EXT_BAD_BUFFER, "read-only");
  EXPECT_NULL(ext_tensor_mutable_strided_data(t, EXT_FLOAT32), EXT_BAD_BUFFER, "read-only");
  EXPECT_ERROR(ext_tensor_fill(view, 0), EXT_BAD_BUFFER, "read-only");
  EXPECT_ERROR(ext_tensor_copy_from(t, x), EXT_BAD_BUFFER, "read-only");
  EXPECT_ERROR(ext_elementwise_add_into(t, x, x, -1), EXT_BAD_BUFFER, "out is read-only");
  EXPECT_VALUES(t, 1, 2);
}

CPU_TEST(a_deleter_runs_once_after_the_last_handle) {
  float data[4] = {0};
  int deleted = 0;
  ext_memory memory = {.data = data, .deleter = count_call, .owner = &deleted};
  ext_tensor *t = ext_tensor_wrap(here, EXT_FLOAT32, SHAPE(4), memory);
  ext_tensor *shared = ext_tensor_share(t), *view = ext_tensor_view(t, SHAPE(2), INTS(2), 0);
  ext_tensor_release(t);
  ext_tensor_release(shared);
  ck_assert_int_eq(deleted, 0);
  ext_tensor_release(view);
  ck_assert_int_eq(deleted, 1);
}

CPU_TEST(a_refused_wrap_runs_the_deleter_once) {
  int deleted = 0;
  ext_memory memory = {.deleter = count_call, .owner = &deleted};
  EXPECT_NULL(ext_tensor_wrap(here, EXT_FLOAT32, SHAPE(4), memory), EXT_BAD_BUFFER, "NULL", "[4]");
  ck_assert_int_eq(deleted, 1);
}

TEST_EACH(fill_reaches_every_element_in_any_dtype, EXT_COMPLEX128) {
  ext_dtype dtype = (ext_dtype)(EXT_BOOL + _i);
  double wanted[131];
  for (int i = 0; i < COUNT(wanted); i++) wanted[i] = dtype == EXT_BOOL ? 1 : 3;
  EXPECT(compare_values(filled(dtype, SHAPE(COUNT(wanted)), 3), COUNT(wanted), wanted, 0));
}

static void expect_printed(const ext_tensor *tensor, const char *head, const char *values) {
  char text[256] = "", wanted[256];
  FILE *file = fmemopen(text, sizeof text, "w");
  ext_status status = ext_tensor_print(tensor, file);
  fclose(file);
  EXPECT_OK(status);
  snprintf(wanted, sizeof wanted, "%s on %s: %s\n", head,
           here.kind == EXT_PLACE_CPU ? "cpu" : "cuda:0", values);
  ck_assert_str_eq(text, wanted);
}

TEST(print_gives_one_line_with_the_first_values) {
  expect_printed(VECTOR(EXT_FLOAT16, 0.5, -2), "float16[2]", "0.5 -2");
  expect_printed(from_bytes(EXT_UINT64, SHAPE(1), INTS(-1)), "uint64[1]", "18446744073709551615");
  expect_printed(from_bytes(EXT_COMPLEX128, SHAPE(1), REALS(1, -2)), "complex128[1]", "1-2i");
  expect_printed(VECTOR(EXT_BOOL, 1, 0), "bool[2]", "true false");
  expect_printed(transposed(counting(EXT_INT8, SHAPE(2, 2))), "int8[2, 2]", "0 2 1 3");
  expect_printed(counting(EXT_INT32, SHAPE(9, 7)), "int32[9, 7]",
                 "0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 ...");
  expect_printed(blank(EXT_FLOAT32, SHAPE(3)), "float32[3]", "not allocated");
}

TEST(a_null_argument_fails_the_call) {
  const ext_status invalid = EXT_INVALID_ARGUMENT;
  ext_tensor *t = counting(EXT_FLOAT32, SHAPE(2));
  ext_tensor_release(NULL);
  EXPECT_NULL(ext_dtype_from_name(NULL), invalid, "NULL");
  EXPECT_NULL(ext_tensor_share(NULL), invalid, "NULL");
  EXPECT_NULL(ext_tensor_dtype(NULL), invalid, "NULL");
  EXPECT_NULL(ext_tensor_ndim(NULL), invalid, "NULL");
  EXPECT_NULL(ext_tensor_size(NULL), invalid, "NULL");
  EXPECT_NULL(ext_tensor_shape(NULL), invalid, "NULL");
  EXPECT_NULL(ext_tensor_strides(NULL), invalid, "NULL");
  EXPECT_NULL(ext_tensor_stream(NULL), invalid, "NULL");
  EXPECT_NULL(ext_tensor_is_contiguous(NULL), invalid, "NULL");
  EXPECT_NULL(ext_tensor_data(NULL, EXT_FLOAT32), invalid, "NULL");
  EXPECT_NULL(ext_tensor_strided_data(NULL, EXT_FLOAT32), invalid, "NULL");
  EXPECT_NULL(ext_tensor_mutable_data(NULL, EXT_FLOAT32), invalid, "NULL");
  EXPECT_NULL(ext_tensor_mutable_data_on(NULL, EXT_FLOAT32, here), invalid, "NULL");
  EXPECT_NULL(ext_tensor_mutable_strided_data(NULL, EXT_FLOAT32), invalid, "NULL");
  EXPECT_NULL(ext_tensor_view(NULL, SHAPE(1), INTS(1), 0), invalid, "NULL");
  EXPECT_NULL(ext_tensor_view(t, SHAPE(1), NULL, 0), invalid, "NULL");
  EXPECT_NULL(ext_tensor_copy_to(NULL, here), invalid, "NULL");
  EXPECT_NULL(ext_tensor_contiguous(NULL), invalid, "NULL");
  EXPECT_NULL(ext_tensor_cast(NULL, EXT_INT8), invalid, "NULL");
  EXPECT_NULL(ext_tensor_from_dlpack(NULL), invalid, "NULL");
  EXPECT_NULL(ext_tensor_from_legacy_dlpack(NULL), invalid, "NULL");
  EXPECT_NULL(ext_tensor_to_dlpack(NULL), invalid, "NULL");
  EXPECT_NULL(ext_tensor_to_legacy_dlpack(NULL), invalid, "NULL");
  EXPECT_ERROR(ext_tensor_reshape(NULL, SHAPE(2)), invalid, "NULL");
  EXPECT_ERROR(ext_tensor_reshape(t, 1, NULL), invalid, "NULL");
  EXPECT_ERROR(ext_tensor_copy_from(NULL, t), invalid, "target is NULL");
  EXPECT_ERROR(ext_tensor_copy_from(t, NULL), invalid, "source is NULL");
  EXPECT_ERROR(ext_tensor_fill(NULL, 0), invalid, "NULL");
  EXPECT_ERROR(ext_tensor_print(NULL, stdout), invalid, "tensor is NULL");
  EXPECT_ERROR(ext_tensor_print(t, NULL), invalid, "file is NULL");
}
