/* What every C suite uses. Each file is a suite of the Check framework, and a test registers itself
 * by a constructor, so none can be left out. */
#pragma once

#include <check.h>
#include <ext_tensor.h>
#include <ext_tensor/ops.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

/* The place under test, from the command line. */
extern ext_place here;

enum { ON_CPU = 1 << EXT_PLACE_CPU, ON_GPU = 1 << EXT_PLACE_GPU };

void add_test(const TTest *test, int places, int count);

#define TEST_ON(places, name, count)                                                           \
  static const TTest *name;                                                                    \
  __attribute__((constructor)) static void add_##name(void) { add_test(name, places, count); } \
  START_TEST(name)

#define TEST(name) TEST_ON(ON_CPU | ON_GPU, name, 1)
#define TEST_EACH(name, count) TEST_ON(ON_CPU | ON_GPU, name, count) /* for each _i below count */
#define CPU_TEST(name) TEST_ON(ON_CPU, name, 1)
#define GPU_TEST(name) TEST_ON(ON_GPU, name, 1)

#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))
#define INTS(...) ((int64_t[]){__VA_ARGS__})
#define REALS(...) ((double[]){__VA_ARGS__})
#define TENSORS(...) ((ext_tensor *[]){__VA_ARGS__})
#define STRINGS(...) ((const char *[]){__VA_ARGS__})
#define SHAPE(...) COUNT(INTS(__VA_ARGS__)), INTS(__VA_ARGS__) /* a rank, then the dims */
#define ARGS(...) COUNT(((ext_arg[]){__VA_ARGS__})), ((ext_arg[]){__VA_ARGS__})

/* ---- Things that are released when the test ends, newest first ------------------------------- */

void *defer(void (*cleanup)(void *), void *thing);
void run_deferred(void);
void *zeroed(int64_t count, size_t size);

/* Fails the test, with the library's message, if `tensor` is NULL. */
ext_tensor *keep(ext_tensor *tensor);

/* Tensors on the place under test. */
ext_tensor *blank(ext_dtype dtype, int ndim, const int64_t *shape); /* not allocated */
ext_tensor *from_bytes(ext_dtype dtype, int ndim, const int64_t *shape, const void *bytes);
ext_tensor *from_values(ext_dtype dtype, int ndim, const int64_t *shape, const double *values);
ext_tensor *filled(ext_dtype dtype, int ndim, const int64_t *shape, double value);
ext_tensor *counting(ext_dtype dtype, int ndim, const int64_t *shape); /* 0, 1, 2, ... */
ext_tensor *noise(ext_dtype dtype, int ndim, const int64_t *shape, double low, double high);
ext_tensor *transposed(const ext_tensor *matrix); /* a view */

#define VECTOR(dtype, ...) from_values(dtype, SHAPE(COUNT(REALS(__VA_ARGS__))), REALS(__VA_ARGS__))

/* The one result of an op, which lasts until the test ends, or NULL if the call fails. */
ext_tensor *call_op(const ext_op *op, int count, const ext_arg *args);

/* The elements on the CPU, in row-major order. */
const void *bytes_of(const ext_tensor *tensor);
const double *values_of(const ext_tensor *tensor);

/* The file of an op library that CMakeLists.txt builds beside this program. */
const char *library_path(const char *name);

const char *temporary_path(void);

/* Makes `path` a new file, as a linker does, with at most `bytes` of such a library. */
const char *copy_library(const char *name, const char *path, size_t bytes);
enum { WHOLE = 1 << 20 };

void use_threads(int count);

/* A deleter that counts its calls in the int at `counter`. */
void count_call(void *counter);

/* ---- References ---------------------------------------------------------------------------- */

extern const ext_dtype float_dtypes[4];

/* The nearest value of one of float_dtypes. For an integer dtype, it truncates and wraps. */
double rounded(ext_dtype dtype, double value);

/* The error allowed to a result that is summed in any order, and then rounded to `dtype`. */
double tolerance_of(ext_dtype dtype);

/* ---- Expectations. Each function gives NULL, or words for what is wrong ---------------------- */

const char *compare_dims(int ndim, const int64_t *dims, int wanted_ndim, const int64_t *wanted);
const char *compare_values(const ext_tensor *tensor, int64_t count, const double *wanted,
                           double tolerance);
const char *compare_bytes(const ext_tensor *tensor, const void *wanted);
const char *compare_failure(bool failed, ext_status status, const char *const *phrases);
ext_status await_bad_value(ext_tensor *result);

#define EXPECT(comparison)                    \
  do {                                        \
    const char *problem_ = (comparison);      \
    ck_assert_msg(!problem_, "%s", problem_); \
  } while (0)

#define EXPECT_OK(...) EXPECT((__VA_ARGS__) == EXT_OK ? NULL : ext_last_error())
#define EXPECT_SHAPE(tensor, ...) \
  EXPECT(compare_dims(ext_tensor_ndim(tensor), ext_tensor_shape(tensor), SHAPE(__VA_ARGS__)))
#define EXPECT_STRIDES(tensor, ...) \
  EXPECT(compare_dims(ext_tensor_ndim(tensor), ext_tensor_strides(tensor), SHAPE(__VA_ARGS__)))
#define EXPECT_VALUES(tensor, ...) \
  EXPECT(compare_values(tensor, COUNT(REALS(__VA_ARGS__)), REALS(__VA_ARGS__), 0))
#define EXPECT_SAME(tensor, model) \
  EXPECT(compare_values(tensor, ext_tensor_size(model), values_of(model), 0))

/* Success does not clear the last error, so an old one could pass for a new one. */
#define EXPECT_FAILURE(failed, status, ...) \
  EXPECT((ext_fail(EXT_OK, "nothing"), compare_failure(failed, status, STRINGS(__VA_ARGS__, NULL))))

/* The call gives NULL, or `status`, and the message has each of the phrases that follow. */
#define EXPECT_NULL(call, status, ...) EXPECT_FAILURE(!(call), status, __VA_ARGS__)
#define EXPECT_ERROR(call, status, ...) EXPECT_FAILURE((call) == (status), status, __VA_ARGS__)

/* The same for what only a kernel can see: the CPU fails at once, and a GPU when it is awaited. */
#define EXPECT_BAD_VALUE(call, status, ...) EXPECT_ERROR(await_bad_value(call), status, __VA_ARGS__)
