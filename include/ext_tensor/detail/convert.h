/* Internal: casts one element from any dtype to any other, on the CPU or the GPU. When the dtypes
 * are constants, it all folds to a few instructions. A packed dtype is never passed here.
 *
 * A cast to a narrow float goes through float32, and rounding twice can be off by one step. To
 * avoid that, the first rounding is "to odd": it cuts toward zero, and sets the last bit if
 * anything was lost. Rounding that to nearest gives the same result as rounding the exact value
 * once. */
#ifndef EXT_TENSOR_DETAIL_CONVERT_H
#define EXT_TENSOR_DETAIL_CONVERT_H

#include <ext_tensor/numeric.h>
#include <math.h>

/* Bool or an integer. Those come first in the list of dtypes. */
EXT_INLINE bool ext_is_integral_(ext_dtype dtype) { return dtype <= EXT_UINT64; }

/* A float8 with a sign and a mantissa, so not float8_e8m0fnu. */
EXT_INLINE bool ext_is_float8_(ext_dtype dtype) {
  return dtype == EXT_FLOAT8_E4M3FN || dtype == EXT_FLOAT8_E5M2;
}

/* ext_dtype_size, in a form that folds to a constant and runs on the GPU. */
#define EXT_SIZE_IF_(constant, name, type, ...) dtype == (constant) ? (int)sizeof(type):
EXT_INLINE int ext_element_size_(ext_dtype dtype) { return EXT_DTYPES_(EXT_SIZE_IF_) 1; }

/* These two round to odd; see the top of the file. */
EXT_INLINE float ext_odd_float_(double value) {
  float nearest = (float)value;
  if ((double)nearest == value || value != value) return nearest;
  return ext_float_from_bits((ext_float_to_bits(nearest) - (fabs((double)nearest) > fabs(value))) |
                             1);
}

EXT_INLINE float ext_odd_float_of_integer_(int64_t value, bool is_unsigned) {
  const uint64_t lost = 0x7ff; /* the bits of 64 that a double has no room for */
  bool negative = !is_unsigned && value < 0;
  uint64_t magnitude = negative ? 0 - (uint64_t)value : (uint64_t)value;
  if (magnitude >> 53 && magnitude & lost) magnitude = (magnitude & ~lost) | (lost + 1);
  return ext_odd_float_(negative ? -(double)magnitude : (double)magnitude);
}

/* Loads a bool or an integer. A uint64 above INT64_MAX comes back negative, with its bits kept. */
EXT_INLINE int64_t ext_load_integer_(ext_dtype dtype, const void *in) {
  switch (dtype) {
    case EXT_BOOL: return *(const uint8_t *)in != 0;
    case EXT_INT8: return *(const int8_t *)in;
    case EXT_INT16: return *(const int16_t *)in;
    case EXT_INT32: return *(const int32_t *)in;
    case EXT_UINT8: return *(const uint8_t *)in;
    case EXT_UINT16: return *(const uint16_t *)in;
    case EXT_UINT32: return *(const uint32_t *)in;
    default: return *(const int64_t *)in;
  }
}

/* Stores the low bits of an integer, as C converts to an unsigned type. */
EXT_INLINE void ext_store_wrapped_(ext_dtype dtype, void *out, int64_t value) {
  switch (dtype) {
    case EXT_BOOL: *(uint8_t *)out = value != 0; break;
    case EXT_INT8:
    case EXT_UINT8: *(uint8_t *)out = (uint8_t)value; break;
    case EXT_INT16:
    case EXT_UINT16: *(uint16_t *)out = (uint16_t)value; break;
    case EXT_INT32:
    case EXT_UINT32: *(uint32_t *)out = (uint32_t)value; break;
    default: *(int64_t *)out = value;
  }
}

/* Stores a float as an integer: it rounds toward zero, clamps to the range, and turns NaN into 0.
 * `limit` is the power of two just past `high`, since a float may not hold `high` itself. */
#define EXT_STORE_SATURATED_(real, type, low, high, limit) \
  *(type *)out = value >= (real)(limit) ? (type)(high)     \
                 : value > (real)(low)  ? (type)value      \
                 : value == value       ? (type)(low)      \
                                        : 0

#define EXT_STORE_TRUNCATED_(real)                                                            \
  switch (dtype) {                                                                            \
    case EXT_BOOL: *(uint8_t *)out = value != 0; break;                                       \
    case EXT_INT8: EXT_STORE_SATURATED_(real, int8_t, INT8_MIN, INT8_MAX, 0x1p7); break;      \
    case EXT_INT16: EXT_STORE_SATURATED_(real, int16_t, INT16_MIN, INT16_MAX, 0x1p15); break; \
    case EXT_INT32: EXT_STORE_SATURATED_(real, int32_t, INT32_MIN, INT32_MAX, 0x1p31); break; \
    case EXT_INT64: EXT_STORE_SATURATED_(real, int64_t, INT64_MIN, INT64_MAX, 0x1p63); break; \
    case EXT_UINT8: EXT_STORE_SATURATED_(real, uint8_t, 0, UINT8_MAX, 0x1p8); break;          \
    case EXT_UINT16: EXT_STORE_SATURATED_(real, uint16_t, 0, UINT16_MAX, 0x1p16); break;      \
    case EXT_UINT32: EXT_STORE_SATURATED_(real, uint32_t, 0, UINT32_MAX, 0x1p32); break;      \
    default: EXT_STORE_SATURATED_(real, uint64_t, 0, UINT64_MAX, 0x1p64);                     \
  }

/* The same for integers of one or two bytes, with no branch, so that loops over it vectorise. */
EXT_INLINE void ext_store_short_integer_(ext_dtype dtype, void *out, float value) {
#ifdef __CUDA_ARCH__
  int32_t whole;
  if (dtype == EXT_INT8) asm("cvt.rzi.sat.s8.f32 %0, %1;" : "=r"(whole) : "f"(value));
  if (dtype == EXT_UINT8) asm("cvt.rzi.sat.u8.f32 %0, %1;" : "=r"(whole) : "f"(value));
  if (dtype == EXT_INT16) asm("cvt.rzi.sat.s16.f32 %0, %1;" : "=r"(whole) : "f"(value));
  if (dtype == EXT_UINT16) asm("cvt.rzi.sat.u16.f32 %0, %1;" : "=r"(whole) : "f"(value));
  ext_store_wrapped_(dtype, out, whole);
#else
  int32_t count = ext_element_size_(dtype) == 1 ? 1 << 8 : 1 << 16,
          low = dtype == EXT_INT8 || dtype == EXT_INT16 ? -count / 2 : 0;
  float lowest = (float)low, highest = (float)(low + count - 1),
        clamped = value == value ? value : 0;
  clamped = clamped > lowest ? clamped : lowest;
  ext_store_wrapped_(dtype, out, (int32_t)(clamped < highest ? clamped : highest));
#endif
}

EXT_INLINE void ext_store_float_(ext_dtype dtype, void *out, float value) {
  switch (dtype) {
    case EXT_INT8:
    case EXT_INT16:
    case EXT_UINT8:
    case EXT_UINT16: ext_store_short_integer_(dtype, out, value); break;
    case EXT_FLOAT8_E4M3FN:
    case EXT_FLOAT8_E5M2:
    case EXT_FLOAT8_E8M0FNU: *(uint8_t *)out = ext_float8_from_float(dtype, value); break;
    case EXT_FLOAT16: *(ext_float16 *)out = ext_float16_from_float(value); break;
    case EXT_BFLOAT16: *(ext_bfloat16 *)out = ext_bfloat16_from_float(value); break;
    case EXT_FLOAT32: *(float *)out = value; break;
    case EXT_FLOAT64: *(double *)out = value; break;
    case EXT_COMPLEX64: ((float *)out)[0] = value, ((float *)out)[1] = 0; break;
    case EXT_COMPLEX128: ((double *)out)[0] = value, ((double *)out)[1] = 0; break;
    default: EXT_STORE_TRUNCATED_(float)
  }
}

EXT_INLINE void ext_store_double_(ext_dtype dtype, void *out, double value, double imaginary) {
  if (dtype == EXT_COMPLEX128) {
    ((double *)out)[0] = value, ((double *)out)[1] = imaginary;
  } else if (dtype == EXT_COMPLEX64) {
    ((float *)out)[0] = (float)value, ((float *)out)[1] = (float)imaginary;
  } else if (dtype == EXT_FLOAT64) {
    *(double *)out = value;
  } else if (dtype == EXT_BOOL) {
    *(uint8_t *)out = value != 0 || imaginary != 0;
  } else if (ext_is_integral_(dtype)) {
    EXT_STORE_TRUNCATED_(double)
  } else {
    ext_store_float_(dtype, out, dtype == EXT_FLOAT32 ? (float)value : ext_odd_float_(value));
  }
}

EXT_INLINE void ext_store_integer_as_float_(ext_dtype dtype, void *out, int64_t value,
                                            bool is_unsigned) {
  if (dtype == EXT_FLOAT32 || dtype == EXT_COMPLEX64) {
    ext_store_float_(dtype, out, is_unsigned ? (float)(uint64_t)value : (float)value);
  } else if (dtype == EXT_FLOAT64 || dtype == EXT_COMPLEX128) {
    ext_store_double_(dtype, out, is_unsigned ? (double)(uint64_t)value : (double)value, 0);
  } else {
    ext_store_float_(dtype, out, ext_odd_float_of_integer_(value, is_unsigned));
  }
}

EXT_INLINE void ext_cast_element_(ext_dtype to, void *out, ext_dtype from, const void *in) {
  if (ext_is_integral_(from) && ext_is_integral_(to)) {
    ext_store_wrapped_(to, out, ext_load_integer_(from, in));
  } else if (from == EXT_INT32 && to == EXT_FLOAT32) {
    *(float *)out = (float)*(const int32_t *)in;
  } else if (from == EXT_INT32 || from == EXT_INT64 || from == EXT_UINT32 || from == EXT_UINT64) {
    ext_store_integer_as_float_(to, out, ext_load_integer_(from, in), from == EXT_UINT64);
  } else if (from == EXT_FLOAT64 || from == EXT_COMPLEX128) {
    ext_store_double_(to, out, ((const double *)in)[0],
                      from == EXT_FLOAT64 ? 0 : ((const double *)in)[1]);
  } else if (from == EXT_COMPLEX64) {
    ext_store_double_(to, out, ((const float *)in)[0], ((const float *)in)[1]);
  } else { /* what is left fits a float32 exactly */
    ext_store_float_(to, out,
                     ext_is_integral_(from) ? (float)(int32_t)ext_load_integer_(from, in)
                     : from == EXT_FLOAT32  ? *(const float *)in
                     : from == EXT_FLOAT16  ? ext_float16_to_float(*(const ext_float16 *)in)
                     : from == EXT_BFLOAT16 ? ext_bfloat16_to_float(*(const ext_bfloat16 *)in)
                                            : ext_float8_to_float(from, *(const uint8_t *)in));
  }
}

#ifdef __CUDACC__
/* ext_cast_element_ for values in registers. To and From only carry the bits, so they may be any
 * types of the right sizes. */
template <class To, class From>
__device__ To ext_cast_bits_(ext_dtype to, ext_dtype from, From element) {
  alignas(From) char before[sizeof(From)];
  alignas(To) char after[sizeof(To)];
  memcpy(before, &element, sizeof element);
  ext_cast_element_(to, after, from, before);
  To result;
  memcpy(&result, after, sizeof result);
  return result;
}
#endif

#endif
