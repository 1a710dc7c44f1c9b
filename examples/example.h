/* Helpers that the C examples share, to make a tensor and to print and check one. They are not
 * part of ext_tensor. With them, an example reads like this:
 *
 *     ext_tensor *x = tensor_of(EXT_FLOAT32, SHAPE(2, 2), VALUES(1, 2, 3, 4));
 *     show_and_check("x", x, VALUES(1, 2, 3, 4));
 */
#ifndef EXAMPLE_H
#define EXAMPLE_H

#include <ext_tensor.h>
#include <math.h>
#include <stdlib.h>

#define COUNT(array) (int)(sizeof(array) / sizeof *(array))
#define ARRAY(type, ...) ((type[]){__VA_ARGS__})

/* Each expands to two arguments, a count and an array: SHAPE(4, 5) is `2, (int64_t[]){4, 5}`. */
#define SHAPE(...) COUNT(ARRAY(int64_t, __VA_ARGS__)), ARRAY(int64_t, __VA_ARGS__)
#define VALUES(...) COUNT(ARRAY(double, __VA_ARGS__)), ARRAY(double, __VA_ARGS__)

static inline ext_place best_place(void) { return ext_gpu_count() > 0 ? ext_gpu(0) : ext_cpu(); }

/* Exits with the library's latest error message, unless a call has succeeded. */
static inline void require(bool succeeded) {
  if (succeeded) return;
  fprintf(stderr, "error: %s\n", ext_last_error());
  exit(1);
}

/* A new tensor of these values, cast to `dtype`. It is on the GPU if there is one. */
static inline ext_tensor *tensor_of(ext_dtype dtype, int ndim, const int64_t *shape, int count,
                                    double *values) {
  ext_tensor *source =
      ext_tensor_wrap(ext_cpu(), EXT_FLOAT64, SHAPE(count), (ext_memory){.data = values});
  ext_tensor *tensor = ext_tensor_new(best_place(), dtype, ndim, shape);
  require(source && tensor && ext_tensor_reshape(source, ndim, shape) == EXT_OK);
  require(ext_tensor_copy_from(tensor, source) == EXT_OK);
  ext_tensor_release(source);
  return tensor;
}

/* Prints a tensor, and exits with 1 unless it holds these values. */
static inline void show_and_check(const char *label, const ext_tensor *tensor, int count,
                                  const double *wanted) {
  require(tensor != NULL);
  printf("%-12s", label);
  require(ext_tensor_print(tensor, stdout) == EXT_OK);

  /* A float64 copy on the CPU can be read in one way, whatever the tensor's dtype and place. */
  ext_tensor *copy =
      ext_tensor_new(ext_cpu(), EXT_FLOAT64, ext_tensor_ndim(tensor), ext_tensor_shape(tensor));
  require(ext_tensor_copy_from(copy, tensor) == EXT_OK);
  const double *values = ext_tensor_data(copy, EXT_FLOAT64);
  bool matches = ext_tensor_size(copy) == count;
  for (int i = 0; matches && i < count; i++) matches = fabs(values[i] - wanted[i]) <= 1e-4;
  ext_tensor_release(copy);
  if (matches) return;
  fprintf(stderr, "error: '%s' does not hold the values that it should\n", label);
  exit(1);
}

/* Prints why a call was refused, and exits with 1 if it was not. */
static inline void show_refusal(bool refused) {
  printf("%-12s%s\n", "refused", refused ? ext_last_error() : "nothing, which is wrong");
  if (!refused) exit(1);
}

#endif
