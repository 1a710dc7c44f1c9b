/* Importing and exporting DLPack tensors: what is accepted, and when deleters run. */
#include <dlpack/dlpack.h>

#include "support.h"

/* Another framework's float32 [2, 3] on the CPU, which holds 0 to 5. */
typedef struct producer {
  DLManagedTensorVersioned managed;
  float data[6];
  int64_t shape[2], strides[2];
  int deleted;
} producer;

static void delete_versioned(DLManagedTensorVersioned *managed) {
  count_call(managed->manager_ctx);
}
static void delete_legacy(DLManagedTensor *managed) { count_call(managed->manager_ctx); }

static producer *produce(void) {
  producer *p = zeroed(1, sizeof *p);
  *p = (producer){.data = {0, 1, 2, 3, 4, 5}, .shape = {2, 3}, .strides = {3, 1}};
  p->managed = (DLManagedTensorVersioned){
      .version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION},
      .manager_ctx = &p->deleted,
      .deleter = delete_versioned,
      .dl_tensor = {p->data, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, p->shape, p->strides, 0},
  };
  return p;
}

static void end_export(void *managed) { ((DLManagedTensorVersioned *)managed)->deleter(managed); }

static DLManagedTensorVersioned *exported(const ext_tensor *tensor) {
  DLManagedTensorVersioned *managed = ext_tensor_to_dlpack(tensor);
  ck_assert_msg(managed != NULL, "%s", ext_last_error());
  return defer(end_export, managed);
}

CPU_TEST(an_import_shares_the_data_and_copies_the_shape) {
  producer *p = produce();
  ext_tensor *t = keep(ext_tensor_from_dlpack(&p->managed));
  p->shape[0] = p->strides[0] = 99;
  ck_assert_ptr_eq(ext_tensor_data(t, EXT_FLOAT32), p->data);
  EXPECT_SHAPE(t, 2, 3);
  EXPECT_STRIDES(t, 3, 1);
}

CPU_TEST(an_import_is_deleted_once_after_its_last_export) {
  producer *p = produce();
  ext_tensor *t = ext_tensor_from_dlpack(&p->managed);
  DLManagedTensorVersioned *again = ext_tensor_to_dlpack(t);
  ext_tensor_release(t);
  ck_assert_int_eq(p->deleted, 0);
  again->deleter(again);
  ck_assert_int_eq(p->deleted, 1);
}

CPU_TEST(a_legacy_import_is_deleted_once_whether_or_not_it_is_taken) {
  producer *p = produce();
  DLManagedTensor legacy = {p->managed.dl_tensor, &p->deleted, delete_legacy};
  ext_tensor *t = ext_tensor_from_legacy_dlpack(&legacy);
  EXPECT_VALUES(t, 0, 1, 2, 3, 4, 5);
  ck_assert_int_eq(p->deleted, 0);
  ext_tensor_release(t);
  ck_assert_int_eq(p->deleted, 1);
  legacy.dl_tensor.dtype.lanes = 2;
  EXPECT_NULL(ext_tensor_from_legacy_dlpack(&legacy), EXT_BAD_BUFFER, "2 lanes");
  ck_assert_int_eq(p->deleted, 2);
}

CPU_TEST(an_import_may_lack_strides_and_a_deleter) {
  producer *p = produce();
  p->managed.dl_tensor.strides = NULL;
  p->managed.deleter = NULL;
  EXPECT_VALUES(keep(ext_tensor_from_dlpack(&p->managed)), 0, 1, 2, 3, 4, 5);
}

CPU_TEST(an_import_follows_its_byte_offset_and_any_strides) {
  producer *p = produce();
  p->managed.dl_tensor.byte_offset = 5 * sizeof(float);
  p->strides[0] = 0;
  p->strides[1] = -2;
  EXPECT_VALUES(keep(ext_tensor_from_dlpack(&p->managed)), 5, 3, 1, 5, 3, 1);
}

CPU_TEST(an_empty_import_may_have_no_data) {
  producer *p = produce();
  p->managed.dl_tensor.data = NULL;
  p->shape[0] = 0;
  ck_assert_ptr_nonnull(ext_tensor_data(keep(ext_tensor_from_dlpack(&p->managed)), EXT_FLOAT32));
}

CPU_TEST(pinned_memory_is_on_the_cpu) {
  producer *p = produce();
  p->managed.dl_tensor.device.device_type = kDLCUDAHost;
  ck_assert(
      ext_place_equal(ext_tensor_place(keep(ext_tensor_from_dlpack(&p->managed))), ext_cpu()));
}

CPU_TEST(a_newer_minor_version_is_read) {
  producer *p = produce();
  p->managed.version.minor += 10;
  EXPECT_VALUES(keep(ext_tensor_from_dlpack(&p->managed)), 0, 1, 2, 3, 4, 5);
}

/* Spoils one field, and gives words that the refusal must have. */
static const char *spoil(producer *p, int way) {
  DLTensor *t = &p->managed.dl_tensor;
  switch (way) {
    case 0: p->managed.version.major = 7; return "version is 7";
    case 1: t->device.device_type = kDLOpenCL; return "device type 4";
    case 2: t->device = (DLDevice){kDLCUDA, 999}; return "cuda:999";
    case 3: t->dtype.lanes = 4; return "4 lanes";
    case 4: t->dtype.bits = 24; return "24 bits";
    case 5: t->dtype.code = kDLOpaqueHandle; return "code 3";
    case 6: t->ndim = 33; return "rank is 33";
    case 7: t->shape = NULL; return "shape is NULL";
    case 8: t->data = NULL; return "data is NULL";
    case 9: t->byte_offset = UINT64_MAX; return "byte offset";
    case 10: p->shape[1] = -3; return "[2, -3]";
    case 11: p->shape[1] = INT64_MAX; return "overflow";
    case 12: p->strides[1] = -(INT64_C(1) << 54); return "below address 0";
    case 13: t->byte_offset = INT64_MAX / 2; return "byte offset";
    default: p->strides[1] = INT64_MIN; return "overflow";
  }
}

TEST_ON(ON_CPU, a_bad_import_is_refused_and_deleted_once, 15) {
  producer *p = produce();
  const char *words = spoil(p, _i);
  EXPECT_NULL(ext_tensor_from_dlpack(&p->managed), EXT_BAD_BUFFER, "from_dlpack", words);
  ck_assert_int_eq(p->deleted, 1);
}

CPU_TEST(the_read_only_flag_travels_in_and_out) {
  producer *p = produce();
  p->managed.flags = DLPACK_FLAG_BITMASK_READ_ONLY;
  ext_tensor *t = keep(ext_tensor_from_dlpack(&p->managed));
  EXPECT_NULL(ext_tensor_mutable_data(t, EXT_FLOAT32), EXT_BAD_BUFFER, "read-only");
  ck_assert_uint_eq(exported(t)->flags, DLPACK_FLAG_BITMASK_READ_ONLY);
  EXPECT_NULL(ext_tensor_to_legacy_dlpack(t), EXT_BAD_BUFFER, "read-only", "legacy");
}

TEST(an_export_describes_the_tensor_as_it_was) {
  ext_tensor *t = counting(EXT_INT16, SHAPE(2, 3));
  DLManagedTensorVersioned *managed = exported(t);
  EXPECT_OK(ext_tensor_reshape(t, SHAPE(6)));
  DLTensor seen = managed->dl_tensor;
  ck_assert_uint_eq(managed->version.major, DLPACK_MAJOR_VERSION);
  ck_assert_uint_eq(managed->flags, 0);
  ck_assert_int_eq(seen.device.device_type, here.kind == EXT_PLACE_GPU ? kDLCUDA : kDLCPU);
  ck_assert_ptr_eq((char *)seen.data + seen.byte_offset, ext_tensor_data(t, EXT_INT16));
  EXPECT(compare_dims(seen.ndim, seen.shape, SHAPE(2, 3)));
  EXPECT(compare_dims(seen.ndim, seen.strides, SHAPE(3, 1)));
}

TEST_EACH(every_dtype_makes_the_round_trip_under_its_dlpack_code, EXT_COMPLEX128) {
  const int codes[] = {kDLBool,   kDLInt,   kDLInt,   kDLInt,           kDLInt,         kDLUInt,
                       kDLUInt,   kDLUInt,  kDLUInt,  kDLFloat8_e4m3fn, kDLFloat8_e5m2, kDLFloat,
                       kDLBfloat, kDLFloat, kDLFloat, kDLComplex,       kDLComplex};
  ext_dtype dtype = (ext_dtype)(EXT_BOOL + _i);
  DLManagedTensorVersioned *managed = ext_tensor_to_dlpack(VECTOR(dtype, 1, 0));
  ext_tensor *back = keep(ext_tensor_from_dlpack(managed));
  ck_assert_int_eq(managed->dl_tensor.dtype.code, codes[_i]);
  ck_assert_uint_eq(managed->dl_tensor.dtype.bits, 8 * ext_dtype_size(dtype));
  ck_assert_int_eq(ext_tensor_dtype(back), dtype);
  EXPECT_VALUES(back, 1, 0);
}

TEST(a_view_makes_the_legacy_round_trip_with_no_copy) {
  ext_tensor *t = counting(EXT_FLOAT32, SHAPE(2, 3));
  ext_tensor *back =
      keep(ext_tensor_from_legacy_dlpack(ext_tensor_to_legacy_dlpack(transposed(t))));
  ck_assert_ptr_eq(ext_tensor_strided_data(back, EXT_FLOAT32), ext_tensor_data(t, EXT_FLOAT32));
  EXPECT_VALUES(back, 0, 3, 1, 4, 2, 5);
}

TEST(an_export_keeps_the_storage_that_its_tensor_lets_go) {
  ext_tensor *t = counting(EXT_FLOAT32, SHAPE(4));
  ext_tensor *back = keep(ext_tensor_from_dlpack(ext_tensor_to_dlpack(t)));
  EXPECT_OK(ext_tensor_reshape(t, SHAPE(3)));
  EXPECT_OK(ext_tensor_fill(t, 9));
  EXPECT_VALUES(back, 0, 1, 2, 3);
}
