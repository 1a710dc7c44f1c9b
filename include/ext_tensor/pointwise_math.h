/* The math of EXT_POINTWISE: each name, and each literal, takes the type that is being computed in.
 *
 * Including this lets GCC vectorise these functions in any loop of the file. Vector and scalar
 * versions may differ in the last bit.
 */
#ifndef EXT_TENSOR_POINTWISE_MATH_H
#define EXT_TENSOR_POINTWISE_MATH_H

#include <ext_tensor/numeric.h>
#include <math.h>

/* Each applies X to names and their numbers of arguments. glibc has vector versions of the first
 * group, and from 2.35 on of the second. The compiler does what it can with the third. */
#define EXT_MATH_VECTOR_(X) X(exp, 1) X(log, 1) X(sin, 1) X(cos, 1) X(pow, 2)
#define EXT_MATH_VECTOR_2_35_(X)                                                                 \
  X(tanh, 1)                                                                                     \
  X(erf, 1) X(erfc, 1) X(expm1, 1) X(log1p, 1) X(exp2, 1) X(log2, 1) X(log10, 1) X(tan, 1)       \
      X(asin, 1) X(acos, 1) X(atan, 1) X(sinh, 1) X(cosh, 1) X(asinh, 1) X(acosh, 1) X(atanh, 1) \
          X(cbrt, 1) X(atan2, 2) X(hypot, 2)
#define EXT_MATH_PLAIN_(X)                                                                       \
  X(sqrt, 1)                                                                                     \
  X(fabs, 1) X(floor, 1) X(ceil, 1) X(trunc, 1) X(round, 1) X(rint, 1) X(lgamma, 1) X(tgamma, 1) \
      X(copysign, 2) X(fmod, 2) X(fma, 3)
#define EXT_MATH_(X) EXT_MATH_VECTOR_(X) EXT_MATH_VECTOR_2_35_(X) EXT_MATH_PLAIN_(X)

#define EXT_PARAMS_1_(T) (T a)
#define EXT_PARAMS_2_(T) (T a, T b)
#define EXT_PARAMS_3_(T) (T a, T b, T c)

/* They are within 4 ULP, but glibc declares them only under -ffast-math. */
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) && !defined(__CUDA_ARCH__) && \
    !defined(__FAST_MATH__)
#ifdef __cplusplus
#define EXT_NOTHROW_ noexcept
#else
#define EXT_NOTHROW_
#endif
#define EXT_DECLARE_VECTOR_(name, count)                                              \
  _Pragma("omp declare simd notinbranch") float(name##f) EXT_PARAMS_##count##_(float) \
      EXT_NOTHROW_;                                                                   \
  _Pragma("omp declare simd notinbranch") double(name) EXT_PARAMS_##count##_(double) EXT_NOTHROW_;
EXT_BEGIN_C
EXT_MATH_VECTOR_(EXT_DECLARE_VECTOR_)
#if __GLIBC_PREREQ(2, 35)
EXT_MATH_VECTOR_2_35_(EXT_DECLARE_VECTOR_)
#endif
EXT_END_C
#endif

/* Unlike libm's, these vectorise. As there, a NaN on one side gives the other. */
#define EXT_FMAX_(a, b) ((a) > (b) || (b) != (b) ? (a) : (b))
#define EXT_FMIN_(a, b) ((a) < (b) || (b) != (b) ? (a) : (b))

#ifndef __cplusplus

static inline float ext_fmax_float_(float a, float b) { return EXT_FMAX_(a, b); }
static inline float ext_fmin_float_(float a, float b) { return EXT_FMIN_(a, b); }
static inline double ext_fmax_double_(double a, double b) { return EXT_FMAX_(a, b); }
static inline double ext_fmin_double_(double a, double b) { return EXT_FMIN_(a, b); }

/* Within a block, these hide each name behind the function for one type. <tgmath.h> would not do:
 * it makes pow(x, 2) a call on doubles. */
#define EXT_ALIAS_(T, name, count, function) \
  __attribute__((unused)) T(*const name) EXT_PARAMS_##count##_(T) = function;
#define EXT_FLOAT_ALIAS_(name, count) EXT_ALIAS_(float, name, count, name##f)
#define EXT_DOUBLE_ALIAS_(name, count) EXT_ALIAS_(double, name##f, count, name)
#define EXT_MATH_IN_(T, ALIAS)                                                     \
  EXT_MATH_(ALIAS)                                                                 \
  EXT_ALIAS_(T, abs, 1, fabs)                                                      \
  EXT_ALIAS_(T, fmax, 2, ext_fmax_##T##_)                                          \
  EXT_ALIAS_(T, fmaxf, 2, ext_fmax_##T##_) EXT_ALIAS_(T, fmin, 2, ext_fmin_##T##_) \
      EXT_ALIAS_(T, fminf, 2, ext_fmin_##T##_)

#else

#include <type_traits>

#ifdef __CUDACC__
#define EXT_MEMBER_ __host__ __device__ __forceinline__
#else
#define EXT_MEMBER_ inline __attribute__((always_inline))
#endif

namespace ext {

// A float or a double that any other number gives way to, so that `0.5 * x` stays a float.
template <class T>
struct real {
  T value;

  template <class U, std::enable_if_t<std::is_arithmetic_v<U>, int> = 0>
  EXT_MEMBER_ real(U number)
      : value(static_cast<T>(+number)) {}  // GCC can't vectorise a bool's cast
  template <class U, std::enable_if_t<std::is_arithmetic_v<U>, int> = 0>
  EXT_MEMBER_ explicit operator U() const {
    return static_cast<U>(value);
  }

#define EXT_OPERATOR_(result, sign) \
  friend EXT_MEMBER_ result operator sign(real a, real b) { return a.value sign b.value; }
#define EXT_VALUES_1_ (a.value)
#define EXT_VALUES_2_ (a.value, b.value)
#define EXT_VALUES_3_ (a.value, b.value, c.value)
#define EXT_FUNCTION_(name, count)                           \
  friend EXT_MEMBER_ real name EXT_PARAMS_##count##_(real) { \
    if constexpr (std::is_same_v<T, float>)                  \
      return ::name##f EXT_VALUES_##count##_;                \
    else                                                     \
      return ::name EXT_VALUES_##count##_;                   \
  }                                                          \
  friend EXT_MEMBER_ real name##f EXT_PARAMS_##count##_(real) { return name EXT_NAMES_##count##_; }
#define EXT_NAMES_1_ (a)
#define EXT_NAMES_2_ (a, b)
#define EXT_NAMES_3_ (a, b, c)

  // clang-format off
  EXT_OPERATOR_(real, +) EXT_OPERATOR_(real, -) EXT_OPERATOR_(real, *) EXT_OPERATOR_(real, /)
  EXT_OPERATOR_(bool, <) EXT_OPERATOR_(bool, <=) EXT_OPERATOR_(bool, ==)
  EXT_OPERATOR_(bool, >) EXT_OPERATOR_(bool, >=) EXT_OPERATOR_(bool, !=)
  EXT_MATH_(EXT_FUNCTION_)
      // clang-format on
      friend EXT_MEMBER_ real operator+(real a) {
    return a;
  }
  friend EXT_MEMBER_ real operator-(real a) { return -a.value; }
  friend EXT_MEMBER_ real abs(real a) { return fabs(a); }
  friend EXT_MEMBER_ real fmax(real a, real b) { return EXT_FMAX_(a.value, b.value); }
  friend EXT_MEMBER_ real fmin(real a, real b) { return EXT_FMIN_(a.value, b.value); }
  friend EXT_MEMBER_ real fmaxf(real a, real b) { return fmax(a, b); }
  friend EXT_MEMBER_ real fminf(real a, real b) { return fmin(a, b); }
  friend EXT_MEMBER_ bool isnan(real a) { return a.value != a.value; }
  friend EXT_MEMBER_ bool isinf(real a) { return fabs(a) == INFINITY; }
  friend EXT_MEMBER_ bool isfinite(real a) { return fabs(a) < INFINITY; }
  friend EXT_MEMBER_ bool signbit(real a) { return copysign(real(1), a) < 0; }
};

}  // namespace ext

#endif
#endif
