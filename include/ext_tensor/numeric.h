/* The element types that C lacks (16-bit and 8-bit floats, and complex numbers), and their
 * conversions to and from float. It compiles as C, C++ and CUDA, and gives the same bits on both
 * devices. A "frozen" struct keeps its layout in every later release. */
#ifndef EXT_TENSOR_NUMERIC_H
#define EXT_TENSOR_NUMERIC_H

#include <ext_tensor.h>
#include <string.h>

/* Always inlined, so that a constant dtype argument leaves only its own branch. */
#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#define EXT_INLINE static __host__ __device__ __forceinline__
#elif defined(__NO_INLINE__) /* -O0 or -fno-inline, where forced copies would take minutes */
#define EXT_INLINE static inline
#else
#define EXT_INLINE static inline __attribute__((always_inline))
#endif

#define EXT_PASTE_(a, b) a##_##b
#define EXT_JOIN(a, b) EXT_PASTE_(a, b) /* a_b, after expanding both */

/* IEEE's binary16. Frozen. */
typedef struct ext_float16 {
  uint16_t bits;
} ext_float16;

/* The upper 16 bits of a float. Frozen. */
typedef struct ext_bfloat16 {
  uint16_t bits;
} ext_bfloat16;

/* Four exponent bits and three of mantissa. It has no infinity, and ends at 448. Frozen. */
typedef struct ext_float8_e4m3fn {
  uint8_t bits;
} ext_float8_e4m3fn;

/* The upper 8 bits of a float16. Frozen. */
typedef struct ext_float8_e5m2 {
  uint8_t bits;
} ext_float8_e5m2;

/* The power of two 2^(bits - 127), or NaN if `bits` is 255. It is the scale that a block of values
 * shares in the microscaling (MX) formats. Frozen. */
typedef struct ext_float8_e8m0fnu {
  uint8_t bits;
} ext_float8_e8m0fnu;

/* Two 4-bit floats, the first in the low bits. Each is a sign bit, and then three bits that select
 * 0, 0.5, 1, 1.5, 2, 3, 4 or 6. Frozen. */
typedef struct ext_float4_e2m1fn_x2 {
  uint8_t bits;
} ext_float4_e2m1fn_x2;

/* Frozen. */
typedef struct ext_complex64 {
  float re, im;
} ext_complex64;

/* Frozen. */
typedef struct ext_complex128 {
  double re, im;
} ext_complex128;

EXT_INLINE int64_t ext_min(int64_t a, int64_t b) { return a < b ? a : b; }
EXT_INLINE int64_t ext_max(int64_t a, int64_t b) { return a > b ? a : b; }

/* For a >= 0 and b > 0. */
EXT_INLINE int64_t ext_ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

/* The dtype in which kernels compute on `dtype`: float32 for a 16-bit float, and else itself. */
EXT_INLINE ext_dtype ext_computing_dtype(ext_dtype dtype) {
  return dtype == EXT_FLOAT16 || dtype == EXT_BFLOAT16 ? EXT_FLOAT32 : dtype;
}

/* An entry of an int32 or int64 array. */
EXT_INLINE int64_t ext_index_at(const void *array, ext_dtype dtype, int64_t position) {
  return dtype == EXT_INT64 ? ((const int64_t *)array)[position]
                            : ((const int32_t *)array)[position];
}

EXT_INLINE uint32_t ext_float_to_bits(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

EXT_INLINE float ext_float_from_bits(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

/* A binary float format with a narrower exponent than float32's. A "code" is a value's bits in
 * that format; the two below leave out the sign bit. */
typedef struct ext_minifloat_ {
  int sign_bit, mantissa_bits, bias;
  uint32_t overflow; /* the code after the largest finite one: infinity, unless it is `nan` */
  uint32_t nan;
} ext_minifloat_;

/* Rounds to nearest, ties to even. Neither direction branches, so loops over them vectorise. */
EXT_INLINE uint32_t ext_minifloat_encode_(ext_minifloat_ format, float value) {
  int dropped = 23 - format.mantissa_bits;
  int32_t rebias = (127 - format.bias) << 23;
  uint32_t bits = ext_float_to_bits(value);
  int32_t magnitude = (int32_t)(bits & 0x7fffffff);

  int32_t limit = (int32_t)(format.overflow << dropped) + rebias, smallest = rebias + (1 << 23);
  int32_t clamped = magnitude < limit ? magnitude : limit, exponent = clamped & 0x7f800000;
  exponent = exponent > smallest ? exponent : smallest;

  /* Rounding by adding a magic number: `anchor` is so large that its last bit is worth one step of
   * the narrow format, so the addition itself rounds the value to a whole number of steps. That
   * number lands in the sum's low bits. The anchor's own low bits were loaded with the exponent and
   * the sign, so those of the sum are the finished code. */
  int32_t rest =
      (exponent >> dropped) - (smallest >> dropped) + (int32_t)(bits >> 31 << format.sign_bit);
  rest += magnitude > 0x7f800000 ? (int32_t)(format.nan - format.overflow) : 0;
  float anchor = ext_float_from_bits((uint32_t)(exponent + (dropped << 23) + rest));
  return ext_float_to_bits(ext_float_from_bits((uint32_t)clamped) + anchor) &
         ((2U << format.sign_bit) - 1);
}

EXT_INLINE float ext_minifloat_decode_(ext_minifloat_ format, uint32_t code) {
  uint32_t magnitude = code & ((1U << format.sign_bit) - 1);
  uint32_t rebias = (uint32_t)(127 - format.bias) << 23;
  float smallest = ext_float_from_bits(rebias + (1 << 23));

  /* Read the code both as a normal and as a subnormal number. The wrong reading is always the
   * larger, so taking the smaller needs no branch. */
  float normal = ext_float_from_bits((magnitude << (23 - format.mantissa_bits)) + rebias);
  float subnormal = normal + (normal - smallest);
  uint32_t bits = ext_float_to_bits(subnormal < normal ? subnormal : normal);
  uint32_t special = (int32_t)magnitude > (int32_t)format.overflow || format.overflow == format.nan
                         ? 0x7fc00000
                         : 0x7f800000;
  bits = (int32_t)magnitude >= (int32_t)format.overflow ? special : bits;
  return ext_float_from_bits(bits | (code >> format.sign_bit << 31));
}

EXT_INLINE ext_minifloat_ ext_float16_format_(void) {
  ext_minifloat_ format = {15, 10, 15, 0x7c00, 0x7e00};
  return format;
}

EXT_INLINE float ext_float16_to_float(ext_float16 value) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(value.bits));
#else
  return ext_minifloat_decode_(ext_float16_format_(), value.bits);
#endif
}

EXT_INLINE ext_float16 ext_float16_from_float(float value) {
#ifdef __CUDA_ARCH__
  ext_float16 result = {__half_as_ushort(__float2half_rn(value))};
#else
  ext_float16 result = {(uint16_t)ext_minifloat_encode_(ext_float16_format_(), value)};
#endif
  return result;
}

EXT_INLINE float ext_bfloat16_to_float(ext_bfloat16 value) {
  return ext_float_from_bits((uint32_t)value.bits << 16);
}

EXT_INLINE ext_bfloat16 ext_bfloat16_from_float(float value) {
#ifdef __CUDA_ARCH__
  ext_bfloat16 result = {__bfloat16_as_ushort(__float2bfloat16_rn(value))};
#else
  uint32_t bits = ext_float_to_bits(value);
  uint32_t rounded = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  ext_bfloat16 result = {(uint16_t)(value != value ? 0x7fff : rounded)};
#endif
  return result;
}

EXT_INLINE ext_minifloat_ ext_float8_format_(ext_dtype dtype) {
  ext_minifloat_ e4m3fn = {7, 3, 7, 0x7f, 0x7f}, e5m2 = {7, 2, 15, 0x7c, 0x7f};
  return dtype == EXT_FLOAT8_E4M3FN ? e4m3fn : e5m2;
}

EXT_INLINE bool ext_overflows_float8_(ext_dtype dtype, float value) {
  float size = __builtin_fabsf(value);
  return dtype == EXT_FLOAT8_E4M3FN ? size > 464 : size >= 61440;
}

/* The e4m3fn or e5m2 codes of two values, with `low`'s in the low byte. A value that overflows
 * gives the largest finite code, as the instruction for this on newer GPUs does. */
EXT_INLINE uint16_t ext_saturated_float8s_(ext_dtype dtype, float low, float high) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
  uint16_t codes;
  if (dtype == EXT_FLOAT8_E4M3FN) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(codes) : "f"(low), "f"(high));
  } else {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %2, %1;" : "=h"(codes) : "f"(low), "f"(high));
  }
  return codes;
#else
  ext_minifloat_ format = ext_float8_format_(dtype);
  return (uint16_t)((ext_minifloat_encode_(format, low) - ext_overflows_float8_(dtype, low)) |
                    (ext_minifloat_encode_(format, high) - ext_overflows_float8_(dtype, high))
                        << 8);
#endif
}

/* The nearest power of two, as in PyTorch: the sign is dropped, and a tie rounds up. */
EXT_INLINE uint8_t ext_e8m0_encode_(float value) {
  const int32_t magnitude = (int32_t)(ext_float_to_bits(value) & 0x7fffffff);
  const int32_t infinity = 0x7f800000, first_tie = 0x00600000; /* 1.5 * 2^-127, a subnormal */
  const int32_t rounded = ((magnitude < infinity ? magnitude : infinity) + 0x00400000) >> 23;
  return (uint8_t)(magnitude < first_tie ? 0 : rounded);
}

/* The bits are a float's exponent field, but for the two ends: 2^-127 is subnormal, and 255 is NaN
 * rather than infinity. Both of those need the first bit of the mantissa. */
EXT_INLINE float ext_e8m0_decode_(uint8_t bits) {
  return ext_float_from_bits((uint32_t)bits << 23 | (bits == 0 || bits == 255 ? 0x00400000 : 0));
}

/* The bits of a value in any of the three float8 dtypes. A value past the range gives infinity, or
 * NaN in a dtype that has no infinity. */
EXT_INLINE uint8_t ext_float8_from_float(ext_dtype dtype, float value) {
  if (dtype == EXT_FLOAT8_E8M0FNU) return ext_e8m0_encode_(value);
#ifdef __CUDA_ARCH__
  return ext_saturated_float8s_(dtype, value, 0) + ext_overflows_float8_(dtype, value);
#else
  return (uint8_t)ext_minifloat_encode_(ext_float8_format_(dtype), value);
#endif
}

EXT_INLINE float ext_float8_to_float(ext_dtype dtype, uint8_t bits) {
  if (dtype == EXT_FLOAT8_E8M0FNU) return ext_e8m0_decode_(bits);
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
  uint32_t halves = (uint32_t)bits << 8;
  if (dtype == EXT_FLOAT8_E4M3FN)
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"((uint16_t)bits));
  return __half2float(__ushort_as_half((uint16_t)halves));
#else
  return ext_minifloat_decode_(ext_float8_format_(dtype), bits);
#endif
}

/* An entry of a float16, bfloat16 or float32 array. Storing rounds to nearest. */
EXT_INLINE float ext_float_at(const void *array, ext_dtype dtype, int64_t position) {
  if (dtype == EXT_FLOAT16) return ext_float16_to_float(((const ext_float16 *)array)[position]);
  if (dtype == EXT_BFLOAT16) return ext_bfloat16_to_float(((const ext_bfloat16 *)array)[position]);
  return ((const float *)array)[position];
}

EXT_INLINE void ext_set_float_at(void *array, ext_dtype dtype, int64_t position, float value) {
  if (dtype == EXT_FLOAT16) {
    ((ext_float16 *)array)[position] = ext_float16_from_float(value);
  } else if (dtype == EXT_BFLOAT16) {
    ((ext_bfloat16 *)array)[position] = ext_bfloat16_from_float(value);
  } else {
    ((float *)array)[position] = value;
  }
}

/* Calls `function(dtype, ...)` with float16, bfloat16 or float32 as a constant, and gives its
 * status. An EXT_INLINE function is then compiled once for each, so its loops don't branch on the
 * dtype. */
#define EXT_DISPATCH_FLOAT(dtype, function, ...)                 \
  ((dtype) == EXT_FLOAT32   ? function(EXT_FLOAT32, __VA_ARGS__) \
   : (dtype) == EXT_FLOAT16 ? function(EXT_FLOAT16, __VA_ARGS__) \
   : (dtype) == EXT_BFLOAT16                                     \
       ? function(EXT_BFLOAT16, __VA_ARGS__)                     \
       : ext_fail(EXT_RUNTIME_ERROR, "it has no kernel for %s", ext_dtype_name(dtype)))

#endif
