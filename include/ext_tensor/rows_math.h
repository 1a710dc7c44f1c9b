/* Mathematics for the stages of rows.h, on both devices. In a stage, C's own functions take the
 * type of their arguments, as with <tgmath.h>. The macros below compute in `real`.
 *
 *   ext_exp(x), ext_rsqrt(x)      exp(x) and 1 / sqrt(x), but quicker
 *   ext_multiply_add(a, b, c)     a * b + c, in one instruction where there is one
 *   ext_select(c, a, b)           c ? a : b with no branch, as one could stop vectorisation
 *   ext_maximum(a, b), ext_minimum(a, b)   NaN if either is
 *   ext_divide_by_row(a, b)       a / b, quicker if b is the same along the row
 *   ext_times(a, b)               a * b, but 0 if a is 0, even where b has overflowed
 *   ext_round_to(x, dtype)        x as a float dtype holds it
 *   ext_truncate_to(x, dtype)     x as an integer dtype holds it, as an int64_t
 *   ext_wrap_to(n, dtype)         the same for an integer
 *   ext_scalar(f)(x)              C's f, never in its vector form, whose last bit may differ
 *
 * The next three may be off by a few units in the last place of a float, but only in a GPU kernel
 * whose `[..., H]` tensors have 16 bits or fewer. Elsewhere they are the ordinary functions.
 *
 *   ext_quick_exp(x), ext_quick_tanh(x), ext_quick_divide(a, b)
 *
 * The file has three parts: what the devices share, the GPU's versions, and the CPU's. */
#ifndef EXT_TENSOR_ROWS_MATH_H
#define EXT_TENSOR_ROWS_MATH_H

#include <ext_tensor/detail/convert.h>

#define ext_times(a, b) ext_select((a) == 0, 0, (a) * (b))

EXT_INLINE int64_t ext_wrap_to(int64_t value, int64_t dtype) {
  return dtype == EXT_BOOL     ? value != 0
         : dtype == EXT_INT8   ? (int8_t)value
         : dtype == EXT_INT16  ? (int16_t)value
         : dtype == EXT_INT32  ? (int32_t)value
         : dtype == EXT_UINT8  ? (uint8_t)value
         : dtype == EXT_UINT16 ? (uint16_t)value
         : dtype == EXT_UINT32 ? (uint32_t)value
                               : value;
}

/* It rounds towards 0, and clamps to the dtype's range. NaN gives 0. */
EXT_INLINE int64_t ext_truncate_to(double value, int64_t dtype) {
  if (dtype == EXT_BOOL) return value != 0;
  const int bits = 8 * ext_element_size_((ext_dtype)dtype);
  const bool is_signed = dtype <= EXT_INT64;
  const int64_t highest = (int64_t)(UINT64_MAX >> (64 - bits + is_signed));
  const int64_t lowest = is_signed ? -highest - 1 : 0;
  return value >= (double)highest ? highest
         : value > (double)lowest ? (int64_t)value
         : value == value         ? lowest
                                  : 0;
}

/* Integer arithmetic that is defined for all operands: it wraps, and n % 0 is 0. */
EXT_INLINE int64_t ext_add(int64_t a, int64_t b) { return (int64_t)((uint64_t)a + (uint64_t)b); }
EXT_INLINE int64_t ext_sub(int64_t a, int64_t b) { return (int64_t)((uint64_t)a - (uint64_t)b); }
EXT_INLINE int64_t ext_mul(int64_t a, int64_t b) { return (int64_t)((uint64_t)a * (uint64_t)b); }
EXT_INLINE int64_t ext_mod(int64_t a, int64_t b) { return b == 0 || b == -1 ? 0 : a % b; }
EXT_INLINE int64_t ext_shift_left(int64_t a, int64_t b) {
  return (uint64_t)b < 64 ? (int64_t)((uint64_t)a << b) : 0;
}
EXT_INLINE int64_t ext_shift_right(int64_t a, int64_t b) {
  return a >> ((uint64_t)b < 64 ? b : 63);
}

/* Internal: `to - from`, clamped to fit an int. The bound is far beyond any tile's length, so
 * comparing a column of the tile with the result still gives the right answer. */
EXT_INLINE int ext_distance_(int64_t from, int64_t to) {
  return (int)(ext_min(ext_max(to, from - (1 << 30)), from + (1 << 30)) - from);
}

#ifdef __CUDACC__

#include <ext_tensor/cuda.cuh>

#define ext_select(c, a, b) ((c) ? (real)(a) : (real)(b))
#define ext_multiply_add(a, b, c) fma((real)(a), (real)(b), (real)(c))
#define ext_exp(x) exp((real)(x))
#define ext_rsqrt(x) rsqrt((real)(x))
#define ext_maximum(a, b) ext::maximum<real>(a, b)
#define ext_minimum(a, b) ext::minimum<real>(a, b)
#define ext_divide_by_row(a, b) ext::rows::divide_by_row((real)(a), (real)(b))
#define ext_round_to(x, dtype) ext::rows::round_to((real)(x), (ext_dtype)(dtype))
#define ext_scalar(f) f
#define ext_quick_exp(x) ext::rows::quick_exp<ext_Values_::allows_quick_math>((real)(x))
#define ext_quick_tanh(x) ext::rows::quick_tanh<ext_Values_::allows_quick_math>((real)(x))
#define ext_quick_divide(a, b) \
  ext::rows::quick_divide<ext_Values_::allows_quick_math>((real)(a), (real)(b))

namespace ext::rows {  // internal

constexpr float log2_e = 1.44269504F;

/* The hardware's 2^x, which is within 2 units in the last place, and gives 0 below 2^-126. */
__device__ __forceinline__ float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

/* A division is some ten instructions, and most of them go to finding 1 / b. Written out like this,
 * the compiler works that out once for the row. One correction of a * (1 / b) by its remainder then
 * rounds as the division would. */
__device__ __forceinline__ float divide_by_row(float a, float b) {
  const float scale = fabsf(b) < 0x1p-100F ? 0x1p24F : fabsf(b) > 0x1p100F ? 0x1p-24F : 1;
  a *= scale, b *= scale;  // so that 1 / b is a normal number
  const float inverse = __frcp_rn(b), rough = a * inverse;
  const float corrected = fmaf(fmaf(-rough, b, a), inverse, rough);
  return fabsf(corrected) > 0 ? corrected : rough;  // else it is 0, infinite or NaN, and right
}

__device__ __forceinline__ double divide_by_row(double a, double b) { return a / b; }

template <class Real>
__device__ __forceinline__ Real round_to(Real x, ext_dtype dtype) {
  if (dtype == EXT_FLOAT64) return x;
  if (dtype == EXT_FLOAT32) return static_cast<float>(x);
  const float near = sizeof(Real) == 4 ? static_cast<float>(x) : ext_odd_float_(x);
  if (dtype == EXT_BFLOAT16) return pack<ext_bfloat16, 2>::from({0, near}).get(1);
  if (dtype == EXT_FLOAT16) return pack<ext_float16, 2>::from({0, near}).get(1);
  return ext_float8_to_float(dtype, ext_float8_from_float(dtype, near));
}

template <bool Quick, class Real>
__device__ __forceinline__ Real quick_exp(Real x) {
  if constexpr (!Quick) {
    return exp(x);
  } else {
    const float root = power_of_two(x * (log2_e / 2));  // squared, it reaches the subnormals too
    return root * root;
  }
}

template <bool Quick, class Real>
__device__ __forceinline__ Real quick_divide(Real a, Real b) {
  if constexpr (Quick) {
    asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  } else {
    return a / b;
  }
}

/* It computes 1 - 2 / (1 + exp(2x)), or a Taylor series near 0, where that would cancel. The
 * hardware's own tanh has only 11 bits, of which 1 + tanh(x) or 1 - tanh(x)^2 would keep few. */
template <bool Quick, class Real>
__device__ __forceinline__ Real quick_tanh(Real x) {
  if constexpr (!Quick) {
    return tanh(x);
  } else {
    float inverse = 1 + power_of_two(x * (2 * log2_e));
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(inverse));
    const float square = x * x;
    return square < 0x1p-6F ? x * fmaf(square, fmaf(square, 2.0F / 15, -1.0F / 3), 1)
                            : fmaf(-2, inverse, 1);
  }
}

}  // namespace ext::rows

#else

#include <ext_tensor/pointwise_math.h> /* which lets GCC vectorise C's functions */
#include <tgmath.h>
#undef I /* <complex.h> would take this name */

#define ext_select(c, a, b) EXT_FOR_TYPE_(ext_select, real)(c, a, b)
#define ext_multiply_add(a, b, c)                                                              \
  (sizeof(real) == 4 ? (real)ext_multiply_add_((float)(a), (float)(b), (float)(c), ext_fuses_) \
                     : (a) * (b) + (c))
#define ext_exp(x) EXT_FOR_TYPE_(ext_exp_of, real)(x, ext_fuses_)
#define ext_rsqrt(x) (1 / sqrt((real)(x)))
#define ext_maximum(a, b) EXT_FOR_TYPE_(ext_maximum_of, real)(a, b)
#define ext_minimum(a, b) EXT_FOR_TYPE_(ext_minimum_of, real)(a, b)
#define ext_divide_by_row(a, b) ((real)(a) / (b))
#define ext_round_to(x, dtype) EXT_FOR_TYPE_(ext_rounded, real)(x, &ext_float_formats_[dtype])
#define ext_scalar(name)                               \
  _Generic((real)0,                                    \
      float: (__typeof__(&name##f) volatile){name##f}, \
      double: (__typeof__(&name) volatile){name})
#define ext_quick_exp(x) ext_exp(x)
#define ext_quick_tanh(x) tanh((real)(x))
#define ext_quick_divide(a, b) ((real)(a) / (b))

/* The rest is internal. `fuses` says whether the stage's instruction set has a fused multiply-add.
 * It is a constant once a function is inlined. */

#define EXT_FOR_TYPE_(name, type) EXT_JOIN(EXT_JOIN(name, type), )

/* GCC would join the sin and cos of one value into a call of sincos, which it leaves scalar. Giving
 * cosf another name prevents that. */
#ifdef EXT_DECLARE_VECTOR_
#pragma omp declare simd notinbranch
__attribute__((const)) float ext_cosf_(float x) __asm__("cosf");
#undef cos
#define cos(x) _Generic((x), float: ext_cosf_, default: cos)(x)
#endif

EXT_INLINE float ext_multiply_add_(float a, float b, float c, bool fuses) {
  return fuses ? __builtin_fmaf(a, b, c) : a * b + c;
}

#define EXT_SELECT_FUNCTION_(type, word)                                 \
  EXT_INLINE type ext_select_##type##_(bool condition, type a, type b) { \
    word of_a, of_b;                                                     \
    memcpy(&of_a, &a, sizeof a);                                         \
    memcpy(&of_b, &b, sizeof b);                                         \
    of_a = (of_a & -(word)condition) | (of_b & ~-(word)condition);       \
    memcpy(&a, &of_a, sizeof a);                                         \
    return a;                                                            \
  }
EXT_SELECT_FUNCTION_(float, uint32_t)
EXT_SELECT_FUNCTION_(double, uint64_t)

/* exp(x) is (1 + rest) * 2^n, where the low bits of `exponent` hold n + 2 * 127. */
typedef struct ext_exp_parts_ {
  float rest;
  uint32_t exponent;
} ext_exp_parts_;

/* Range reduction: x = n ln 2 + r, where n is an integer and r is small. exp(r) comes from a
 * minimax polynomial, which is summed in pairs (Estrin's scheme), so that fewer steps wait on each
 * other. Adding `rounder` rounds n to an integer, and leaves it in the sum's low bits. n is taken
 * from `bounded`, so an x above that gives a large r, and the result overflows as it should. */
EXT_INLINE ext_exp_parts_ ext_split_exp_(float x, float bounded, bool fuses) {
  const float rounder = 0x1.8p23F + 2 * 127, ln2_high = 0x1.62e4p-1F, ln2_low = 0x1.7f7d1cp-20F;
  const float shifted = ext_multiply_add_(bounded, 1.44269504F, rounder, fuses);
  const float n = shifted - rounder;
  const float r = ext_multiply_add_(n, -ln2_low, ext_multiply_add_(n, -ln2_high, x, fuses), fuses);
  const float square = r * r, low = ext_multiply_add_(r, 0.166665211F, 0.49999994F, fuses);
  const float high = ext_multiply_add_(
      square, 0.00138145604F, ext_multiply_add_(r, 0.0083687352F, 0.041668389F, fuses), fuses);
  ext_exp_parts_ parts = {
      ext_multiply_add_(square, ext_multiply_add_(square, high, low, fuses), r, fuses),
      ext_float_to_bits(shifted)};
  return parts;
}

/* exp(x), within 2 units in the last place. Unlike a call of libm, it vectorises anywhere, and does
 * not make the loop spill its registers. 2^n comes in two factors, each of which a float can hold.
 * Below the range the first is set to 0, as a product that is subnormal would be slow. */
EXT_INLINE float ext_exp_of_float_(float x, bool fuses) {
  /* Positive floats sort as their bits do, and a minimum of integers is one instruction. */
  const int32_t bits = (int32_t)ext_float_to_bits(x), most = (int32_t)ext_float_to_bits(89);
  const float bounded = ext_float_from_bits((uint32_t)(bits < most ? bits : most));
  const ext_exp_parts_ parts = ext_split_exp_(x, bounded, fuses);
  const uint32_t first_exponent = parts.exponent >> 1;
  const bool is_zero = x < -104;
  const float first = ext_select_float_(is_zero, 0, ext_float_from_bits(first_exponent << 23));
  const float second = ext_float_from_bits((parts.exponent - first_exponent) << 23);
  return ext_select_float_(is_zero, 0, ext_multiply_add_(parts.rest, first, first, fuses) * second);
}

EXT_INLINE double ext_exp_of_double_(double x, bool fuses) {
  (void)fuses;
  return exp(x);
}

/* What ext_round_to needs to know of a float dtype. Frozen. */
typedef struct ext_float_format_ {
  int mantissa_bits;
  double smallest_normal, smallest, largest, overflow; /* the last is what a larger value becomes */
} ext_float_format_;

static const ext_float_format_ ext_float_formats_[] = {
    [EXT_FLOAT8_E4M3FN] = {3, 0x1p-6, 0x1p-9, 448, NAN},
    [EXT_FLOAT8_E5M2] = {2, 0x1p-14, 0x1p-16, 57344, INFINITY},
    [EXT_FLOAT16] = {10, 0x1p-14, 0x1p-24, 65504, INFINITY},
    [EXT_BFLOAT16] = {7, 0x1p-126, 0x1p-133, 0x1.fep127, INFINITY},
    [EXT_FLOAT32] = {23, 0x1p-126, 0x1p-149, 0x1.fffffep127, INFINITY},
    [EXT_FLOAT64] = {52, 0, 0, INFINITY, INFINITY},
};

/* Rounding takes no branch on the format, so that one vector loop serves them all. A normal number
 * is rounded to nearest even, in its bits. A subnormal one is rounded by adding and subtracting
 * `anchor`, whose last bit is worth the format's smallest number. */
#define EXT_REAL_FUNCTIONS_(type, word, digits)                                                  \
  EXT_INLINE type ext_maximum_of_##type##_(type a, type b) {                                     \
    return ext_select_##type##_((b == b) & !(a <= b), a, b);                                     \
  }                                                                                              \
  EXT_INLINE type ext_minimum_of_##type##_(type a, type b) {                                     \
    return ext_select_##type##_((b == b) & !(a >= b), a, b);                                     \
  }                                                                                              \
  EXT_INLINE type ext_rounded_##type##_(type x, const ext_float_format_ *format) {               \
    const int spare = digits - format->mantissa_bits, dropped = spare < 0 ? 0 : spare;           \
    const word low = ((word)1 << dropped) - 1;                                                   \
    const type anchor = (type)(format->smallest * 0x1p##digits), size = fabs(x);                 \
    const type smallest_normal = (type)format->smallest_normal, largest = (type)format->largest; \
    const type overflow = (type)format->overflow, subnormal = (size + anchor) - anchor;          \
    type rounded;                                                                                \
    word bits;                                                                                   \
    memcpy(&bits, &size, sizeof bits);                                                           \
    bits = (bits + (low >> 1) + ((bits >> dropped) & (low & 1))) & ~low;                         \
    memcpy(&rounded, &bits, sizeof bits);                                                        \
    rounded = size >= smallest_normal ? rounded : subnormal;                                     \
    return copysign(rounded > largest ? overflow : rounded, x);                                  \
  }
EXT_REAL_FUNCTIONS_(float, uint32_t, 23)
EXT_REAL_FUNCTIONS_(double, uint64_t, 52)

#endif
#endif
