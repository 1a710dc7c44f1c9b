/* For CPU code that is written once, in an .inc file, and included for each computing type with
 * `real`, `vector` and `REAL_DTYPE` defined. */
#pragma once

#include <ext_tensor/simd.h>

enum { LINE_BYTES = 64 }; /* of the caches */

/* a * b + c, in one step where the instruction set has that. */
EXT_INLINE ext_f32v multiply_add_float(ext_f32v a, ext_f32v b, ext_f32v c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#else
  return a * b + c;
#endif
}

EXT_INLINE ext_f64v multiply_add_double(ext_f64v a, ext_f64v b, ext_f64v c) { return a * b + c; }

#define NAME(name) EXT_JOIN(name, real)
#define LANES ((int64_t)(sizeof(vector) / sizeof(real)))
#define SIZE_OF(dtype) ((dtype) == REAL_DTYPE ? (int64_t)sizeof(real) : 2)
#define load EXT_JOIN(vector, load)
#define store EXT_JOIN(vector, store)
#define multiply_add NAME(multiply_add)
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
