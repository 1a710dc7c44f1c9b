/* For CPU code that is written once, in an .inc file, and included for each computing type with
 * `real`, `vector` and `REAL_DTYPE` defined. */
#pragma once

#include <ext_tensor/simd.h>

#define NAME(name) EXT_JOIN(name, real)
#define LANES ((int64_t)(sizeof(vector) / sizeof(real)))
#define SIZE_OF(dtype) ((dtype) == REAL_DTYPE ? (int64_t)sizeof(real) : 2)
#define load EXT_JOIN(vector, load)
#define store EXT_JOIN(vector, store)
#define splat(value) ((real)(value) - (vector){0})

/* One element of an array, in the computing type. */
#define REAL_AT(array, dtype, i) \
  ((dtype) == REAL_DTYPE ? ((const real *)(array))[i] : (real)ext_float_at(array, dtype, i))

/* Calls the float or double version of a function, with `dtype` as a constant first argument. */
#define FOR_DTYPE(dtype, function, ...)                                   \
  ((dtype) == EXT_FLOAT64   ? function##_double(EXT_FLOAT64, __VA_ARGS__) \
   : (dtype) == EXT_FLOAT32 ? function##_float(EXT_FLOAT32, __VA_ARGS__)  \
   : (dtype) == EXT_FLOAT16 ? function##_float(EXT_FLOAT16, __VA_ARGS__)  \
                            : function##_float(EXT_BFLOAT16, __VA_ARGS__))
