/* Helpers for CPU kernels that are written once and compiled for both computing types.
 *
 * C has no templates, so such a kernel lives in an .inc file, which a .c file includes twice:
 *
 *   #define real float
 *   #define vector ext_f32v
 *   #define REAL_DTYPE EXT_FLOAT32
 *   #include "sum_cpu.inc"
 *
 * and then again with double, ext_f64v and EXT_FLOAT64. The .inc file undefines the three at its
 * end. Its functions take the dtype of the data as an argument, since the float version also serves
 * the 16-bit floats. They are inlined into callers that pass a constant, so tests of the dtype cost
 * nothing. */
#pragma once

#include <ext_tensor/simd.h>

#include "alignment.h"

/* a * b + c. It is one fused instruction with AVX2 or AVX-512. The double version is never
 * fused. */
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

#define NAME(name) EXT_JOIN(name, real) /* NAME(f) is f_float or f_double */
#define LANES ((int64_t)(sizeof(vector) / sizeof(real)))
/* The bytes of an element, whose dtype is the computing type or else a 16-bit float. */
#define SIZE_OF(dtype) ((dtype) == REAL_DTYPE ? (int64_t)sizeof(real) : 2)
#define load EXT_JOIN(vector, load)
#define store EXT_JOIN(vector, store)
#define multiply_add NAME(multiply_add)
#define splat(value) ((real)(value) - (vector){0}) /* a vector with `value` in every lane */

/* Element `i` of an array of `dtype`, converted to the computing type. */
#define REAL_AT(array, dtype, i) \
  ((dtype) == REAL_DTYPE ? ((const real *)(array))[i] : (real)ext_float_at(array, dtype, i))

/* Calls the float or double version of a function, with `dtype` as a constant first argument. */
#define FOR_DTYPE(dtype, function, ...)                                   \
  ((dtype) == EXT_FLOAT64   ? function##_double(EXT_FLOAT64, __VA_ARGS__) \
   : (dtype) == EXT_FLOAT32 ? function##_float(EXT_FLOAT32, __VA_ARGS__)  \
   : (dtype) == EXT_FLOAT16 ? function##_float(EXT_FLOAT16, __VA_ARGS__)  \
                            : function##_float(EXT_BFLOAT16, __VA_ARGS__))
