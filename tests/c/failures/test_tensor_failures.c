/* Each step fails in turn in the calls that make, share and copy tensors. */
#include <dlpack/dlpack.h>

#include "attempts.h"

/* In each of these, the context is an int32 matrix on the place under test. */
#define DIMS_OF(x) 2, ext_tensor_shape(x)

static ext_status make_and_fill(const void *x, ext_tensor **results) {
  ext_tensor *made = ext_tensor_new(here, EXT_FLOAT16, DIMS_OF(x));
  return made ? give_if(ext_tensor_fill(made, 3), results, made) : ext_last_status();
}

static ext_status share(const void *x, ext_tensor **results) {
  return give(results, ext_tensor_share(x));
}

static ext_status view(const void *x, ext_tensor **results) {
  return give(results, ext_tensor_view(x, SHAPE(2), ext_tensor_strides(x), 0));
}

static ext_status make_contiguous(const void *x, ext_tensor **results) {
  return give(results, ext_tensor_contiguous(x));
}

static ext_status cast(const void *x, ext_tensor **results) {
  return give(results, ext_tensor_cast(x, EXT_BFLOAT16));
}

static ext_status copy_to_cpu_and_back(const void *x, ext_tensor **results) {
  ext_tensor *on_cpu = ext_tensor_copy_to(x, ext_cpu());
  ext_status status = give(results, on_cpu ? ext_tensor_copy_to(on_cpu, here) : NULL);
  ext_tensor_release(on_cpu);
  return status;
}

static ext_status copy_into(ext_tensor *target, const ext_tensor *x, ext_tensor **results) {
  return target ? give_if(ext_tensor_copy_from(target, x), results, target) : ext_last_status();
}

static ext_status copy_to_another_dtype_on_the_cpu(const void *x, ext_tensor **results) {
  return copy_into(ext_tensor_new(ext_cpu(), EXT_FLOAT64, DIMS_OF(x)), x, results);
}

static ext_status copy_over_itself(const void *x, ext_tensor **results) {
  ext_tensor *own = ext_tensor_copy_to(x, here);
  ext_tensor *reversed = own ? ext_tensor_view(own, DIMS_OF(x), INTS(-ext_tensor_shape(x)[1], -1),
                                               ext_tensor_size(x) - 1)
                             : NULL;
  ext_status status = reversed ? ext_tensor_copy_from(own, reversed) : ext_last_status();
  ext_tensor_release(reversed);
  return give_if(status, results, own);
}

static ext_status fill_misaligned(const void *x, ext_tensor **results) {
  ext_tensor *own = ext_tensor_copy_to(x, here);
  if (!own) return ext_last_status();
  ext_memory memory = lend((char *)ext_tensor_mutable_data(own, EXT_INT32) + 1);
  ext_tensor *shifted = ext_tensor_wrap(here, EXT_INT32, SHAPE(3), memory);
  ext_status status = shifted ? ext_tensor_fill(shifted, -1) : ext_last_status();
  ext_tensor_release(shifted);
  return give_if(status, results, own);
}

/* If that fails, the handle is as it was. */
static ext_status reallocate(const void *x, ext_tensor **results) {
  ext_tensor *own = ext_tensor_copy_to(x, here);
  if (!own) return ext_last_status();
  const void *before = ext_tensor_data(own, EXT_INT32);
  if (ext_tensor_mutable_data_on(own, EXT_INT64, here)) return copy_into(own, x, results);
  ck_assert_ptr_eq(ext_tensor_data(own, EXT_INT32), before);
  return give_if(ext_last_status(), results, own);
}

static ext_status export_and_import(const void *x, ext_tensor **results) {
  DLManagedTensorVersioned *managed = ext_tensor_to_dlpack(x);
  return give(results, managed ? ext_tensor_from_dlpack(managed) : NULL);
}

static ext_status export_and_import_legacy(const void *x, ext_tensor **results) {
  DLManagedTensor *managed = ext_tensor_to_legacy_dlpack(x);
  return give(results, managed ? ext_tensor_from_legacy_dlpack(managed) : NULL);
}

static ext_status wrap_use_and_release(const void *x, ext_tensor **results) {
  ext_memory memory = lend(ext_tensor_strided_data(x, EXT_INT32));
  memory.strides = ext_tensor_strides(x);
  ext_tensor *wrapped = ext_tensor_wrap(here, EXT_INT32, DIMS_OF(x), memory);
  ext_status status = give(results, wrapped ? ext_elementwise_add(wrapped, x, -1) : NULL);
  ext_tensor_release(wrapped);
  return status;
}

static ext_status print(const void *x, ext_tensor **results) {
  (void)results;
  FILE *nowhere = fopen("/dev/null", "w");
  ck_assert_ptr_nonnull(nowhere);
  ext_status status = ext_tensor_print(x, nowhere);
  fclose(nowhere);
  return status;
}

static attempt *const attempts[] = {
    make_and_fill,
    share,
    view,
    make_contiguous,
    cast,
    copy_to_cpu_and_back,
    copy_to_another_dtype_on_the_cpu,
    copy_over_itself,
    fill_misaligned,
    reallocate,
    export_and_import,
    export_and_import_legacy,
    wrap_use_and_release,
    print,
};

TEST_EACH(each_step_of_a_tensor_call_may_fail, 2 * COUNT(attempts)) {
  ext_tensor *x = counting(EXT_INT32, SHAPE(300, 400));
  use_threads(2);
  fail_each_step(attempts[_i / 2], _i % 2 ? transposed(x) : x);
}
