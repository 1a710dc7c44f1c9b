/* Implements support.h: tensors that are released when a test ends, references, comparisons. */
#include "support.h"

#include <inttypes.h>
#include <limits.h>
#include <stdarg.h>
#include <unistd.h>

ext_place here;
const ext_dtype float_dtypes[4] = {EXT_FLOAT16, EXT_BFLOAT16, EXT_FLOAT32, EXT_FLOAT64};

typedef struct deferred {
  void (*cleanup)(void *);
  void *thing;
  struct deferred *older;
} deferred;

static deferred *newest;
static uint64_t random_state;

void *defer(void (*cleanup)(void *), void *thing) {
  deferred *entry = malloc(sizeof *entry);
  ck_assert_ptr_nonnull(entry);
  *entry = (deferred){cleanup, thing, newest};
  newest = entry;
  return thing;
}

void run_deferred(void) {
  while (newest) {
    deferred entry = *newest;
    free(newest);
    newest = entry.older;
    entry.cleanup(entry.thing);
  }
  random_state = 0; /* so that a test meets the same numbers when it runs alone */
}

void *zeroed(int64_t count, size_t size) {
  void *memory = calloc((size_t)count + 1, size);
  ck_assert_ptr_nonnull(memory);
  return defer(free, memory);
}

static void release(void *tensor) { ext_tensor_release(tensor); }

ext_tensor *keep(ext_tensor *tensor) {
  ck_assert_msg(tensor != NULL, "%s", ext_last_error());
  return defer(release, tensor);
}

static int64_t product(int ndim, const int64_t *shape) {
  int64_t size = 1;
  for (int d = 0; d < ndim; d++) size *= shape[d];
  return size;
}

static ext_tensor *wrap(ext_dtype dtype, int ndim, const int64_t *shape, const void *bytes) {
  ext_memory memory = {.data = (void *)bytes, .read_only = true};
  return keep(ext_tensor_wrap(ext_cpu(), dtype, ndim, shape, memory));
}

ext_tensor *blank(ext_dtype dtype, int ndim, const int64_t *shape) {
  return keep(ext_tensor_new(here, dtype, ndim, shape));
}

ext_tensor *from_bytes(ext_dtype dtype, int ndim, const int64_t *shape, const void *bytes) {
  return keep(ext_tensor_copy_to(wrap(dtype, ndim, shape, bytes), here));
}

ext_tensor *from_values(ext_dtype dtype, int ndim, const int64_t *shape, const double *values) {
  ext_tensor *on_cpu = keep(ext_tensor_cast(wrap(EXT_FLOAT64, ndim, shape, values), dtype));
  return keep(ext_tensor_copy_to(on_cpu, here));
}

ext_tensor *filled(ext_dtype dtype, int ndim, const int64_t *shape, double value) {
  ext_tensor *tensor = blank(dtype, ndim, shape);
  EXPECT_OK(ext_tensor_fill(tensor, value));
  return tensor;
}

ext_tensor *counting(ext_dtype dtype, int ndim, const int64_t *shape) {
  int64_t size = product(ndim, shape);
  double *values = zeroed(size, sizeof *values);
  for (int64_t i = 0; i < size; i++) values[i] = (double)i;
  return from_values(dtype, ndim, shape, values);
}

ext_tensor *noise(ext_dtype dtype, int ndim, const int64_t *shape, double low, double high) {
  int64_t size = product(ndim, shape);
  double *values = zeroed(size, sizeof *values);
  for (int64_t i = 0; i < size; i++) {
    random_state = random_state * 6364136223846793005U + 1442695040888963407U;
    values[i] = low + (high - low) * (double)(random_state >> 11) * 0x1p-53;
  }
  return from_values(dtype, ndim, shape, values);
}

ext_tensor *transposed(const ext_tensor *matrix) {
  const int64_t *shape = ext_tensor_shape(matrix), *strides = ext_tensor_strides(matrix);
  return keep(ext_tensor_view(matrix, SHAPE(shape[1], shape[0]), INTS(strides[1], strides[0]), 0));
}

const void *bytes_of(const ext_tensor *tensor) {
  return ext_tensor_data(keep(ext_tensor_copy_to(tensor, ext_cpu())), ext_tensor_dtype(tensor));
}

const double *values_of(const ext_tensor *tensor) {
  ext_tensor *on_cpu = keep(ext_tensor_copy_to(tensor, ext_cpu()));
  return ext_tensor_data(keep(ext_tensor_cast(on_cpu, EXT_FLOAT64)), EXT_FLOAT64);
}

ext_tensor *call_op(const ext_op *op, int count, const ext_arg *args) {
  ext_tensor *y = NULL;
  ext_status status = ext_op_call(op, count, args, 1, &y);
  ck_assert((status == EXT_OK) == (y != NULL));
  return y ? keep(y) : NULL;
}

const char *library_path(const char *name) {
  char *path = zeroed(PATH_MAX, 2);
  ck_assert_ptr_nonnull(realpath("/proc/self/exe", path));
  snprintf(strrchr(path, '/'), PATH_MAX, "/%s.so", name);
  return path;
}

static void remove_file(void *path) { unlink(path); }

const char *temporary_path(void) {
  char *path = zeroed(64, 1);
  snprintf(path, 64, "%s/ext_tensor_XXXXXX", P_tmpdir);
  int descriptor = mkstemp(path);
  ck_assert_int_ge(descriptor, 0);
  close(descriptor);
  return defer(remove_file, path);
}

const char *copy_library(const char *name, const char *path, size_t bytes) {
  char *contents = zeroed((int64_t)bytes, 1);
  FILE *file = fopen(library_path(name), "rb");
  ck_assert_ptr_nonnull(file);
  bytes = fread(contents, 1, bytes, file);
  fclose(file);
  unlink(path);
  file = fopen(path, "wb");
  ck_assert_ptr_nonnull(file);
  fwrite(contents, 1, bytes, file);
  ck_assert_int_eq(fclose(file), 0);
  return path;
}

static void restore_threads(void *count) { EXPECT_OK(ext_set_num_threads(*(int *)count)); }

void use_threads(int count) {
  int *before = defer(restore_threads, zeroed(1, sizeof *before));
  *before = ext_num_threads();
  EXPECT_OK(ext_set_num_threads(count));
}

void count_call(void *counter) { ++*(int *)counter; }

static double round_to_bits(double value, int bits, int least_exponent) {
  if (value == 0 || !isfinite(value)) return value;
  int exponent = ilogb(value) < least_exponent ? least_exponent : ilogb(value);
  double step = ldexp(1, exponent - bits + 1);
  return rint(value / step) * step;
}

double rounded(ext_dtype dtype, double value) {
  switch (dtype) {
    case EXT_INT8: return (int8_t)(int64_t)value;
    case EXT_INT16: return (int16_t)(int64_t)value;
    case EXT_INT32: return (int32_t)(int64_t)value;
    case EXT_INT64: return (double)(int64_t)value;
    case EXT_UINT8: return (uint8_t)(int64_t)value;
    case EXT_UINT16: return (uint16_t)(int64_t)value;
    case EXT_UINT32: return (uint32_t)(int64_t)value;
    case EXT_UINT64: return (double)(uint64_t)(int64_t)value;
    case EXT_FLOAT16: return round_to_bits(value, 11, -14);
    case EXT_BFLOAT16: return round_to_bits(value, 8, -126);
    case EXT_FLOAT32: return (float)value;
    default: return value;
  }
}

double tolerance_of(ext_dtype dtype) {
  switch (dtype) {
    case EXT_FLOAT16: return 0x1p-10;
    case EXT_BFLOAT16: return 0x1p-7;
    case EXT_FLOAT32: return 2e-5;
    case EXT_FLOAT64: return 1e-12;
    default: return 0;
  }
}

__attribute__((format(printf, 1, 2))) static const char *say(const char *format, ...) {
  static char text[2048];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  return text;
}

const char *compare_dims(int ndim, const int64_t *dims, int wanted_ndim, const int64_t *wanted) {
  if (ndim != wanted_ndim) return say("the rank is %d, not %d", ndim, wanted_ndim);
  for (int d = 0; d < ndim; d++) {
    if (dims[d] != wanted[d])
      return say("dim %d has %" PRId64 ", not %" PRId64, d, dims[d], wanted[d]);
  }
  return NULL;
}

const char *compare_values(const ext_tensor *tensor, int64_t count, const double *wanted,
                           double tolerance) {
  int64_t size = ext_tensor_size(tensor);
  if (size != count) return say("there are %" PRId64 " values, not %" PRId64, size, count);
  const double *values = values_of(tensor);
  for (int64_t i = 0; i < count; i++) {
    if (values[i] == wanted[i] || (isnan(values[i]) && isnan(wanted[i]))) continue;
    if (isfinite(wanted[i]) && fabs(values[i] - wanted[i]) <= tolerance * (1 + fabs(wanted[i])))
      continue;
    return say("%s value %" PRId64 " is %.17g, not %.17g", ext_dtype_name(ext_tensor_dtype(tensor)),
               i, values[i], wanted[i]);
  }
  return NULL;
}

const char *compare_bytes(const ext_tensor *tensor, const void *wanted) {
  const char *bytes = bytes_of(tensor), *model = wanted;
  size_t size = ext_dtype_size(ext_tensor_dtype(tensor));
  for (size_t i = 0; i < (size_t)ext_tensor_size(tensor); i++) {
    if (memcmp(bytes + i * size, model + i * size, size) != 0)
      return say("element %zu has other bits", i);
  }
  return NULL;
}

const char *compare_failure(bool failed, ext_status status, const char *const *phrases) {
  if (!failed || ext_last_status() != status) {
    return say("the call did not fail with status %d; it left %d, \"%s\"", status,
               ext_last_status(), ext_last_error());
  }
  for (; *phrases; phrases++) {
    if (!strstr(ext_last_error(), *phrases))
      return say("\"%s\" lacks \"%s\"", ext_last_error(), *phrases);
  }
  return NULL;
}

ext_status await_bad_value(ext_tensor *result) {
  if (here.kind == EXT_PLACE_CPU && !result) return ext_last_status();
  keep(result);
  return ext_synchronize();
}
