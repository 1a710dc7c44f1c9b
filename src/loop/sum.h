/* Sums a dense array over some of its dims, as a tree: the order is fixed, and the same on both
 * devices, and the error does not grow with the length. */
#pragma once

#include <ext_tensor/numeric.h>

EXT_BEGIN_C

/* Terms in one sum. More make fewer passes, but leave a GPU fewer threads. */
enum { SUM_FAN = 16 };

/* One level of the tree. Each row of `length` is cut into pieces of `width`, which are added. */
typedef struct sum_pass {
  const void *in;
  void *out;
  int64_t rows, length, width;
  ext_dtype dtype; /* float32 or float64 */
} sum_pass;

void sum_launch(const sum_pass *pass, void *stream);

/* Elements of `spare` that a sum of `size` elements needs. */
static inline size_t sum_spare(int64_t size) { return (size_t)size / 2; }

/* Sums `*data`, which is not empty, along the dims in which `kept` is 1. Both it and `spare` are
 * written, and `*data` is left pointing at the one that holds the result. */
ext_status sum_dims(ext_place place, ext_dtype dtype, int ndim, const int64_t *shape,
                    const int64_t *kept, char **data, char *spare);

EXT_END_C
