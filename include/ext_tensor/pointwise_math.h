/* The math functions that an expression of EXT_POINTWISE may call: those in the three lists below,
 * and fmax, fmin, abs, isnan, isinf, isfinite and signbit.
 *
 * One expression serves float and double, so each function and each literal takes the type that is
 * being computed in. `exp(x)` calls expf for a float, and `expf(x)` calls exp for a double.
 *
 * Including this header also lets GCC vectorise these functions in any loop of the file. Vector and
 * scalar versions may differ in the last bit. A loop with both the sin and the cos of one value
 * stays scalar, because GCC joins the two into one scalar call.
 *
 * Of the names that are defined here, only ext::real is not internal. */
#ifndef EXT_TENSOR_POINTWISE_MATH_H
#define EXT_TENSOR_POINTWISE_MATH_H

#include <ext_tensor/numeric.h>
#include <math.h>

/* Each list applies X to a function's name and its number of arguments. glibc has vector versions
 * of those in the first list, and from glibc 2.35 on, of those in the second. The compiler turns
 * some of the third into instructions, and calls the rest one element at a time. */
/* clang-format off */
#define EXT_MATH_VECTOR_(X) \
  X(exp, 1)   X(log, 1)   X(sin, 1)   X(cos, 1)   X(pow, 2)
#define EXT_MATH_VECTOR_2_35_(X)                                          \
  X(exp2, 1)  X(expm1, 1) X(log2, 1)  X(log10, 1) X(log1p, 1)             \
  X(tan, 1)   X(asin, 1)  X(acos, 1)  X(atan, 1)  X(atan2, 2)             \
  X(sinh, 1)  X(cosh, 1)  X(tanh, 1)  X(asinh, 1) X(acosh, 1) X(atanh, 1) \
  X(erf, 1)   X(erfc, 1)  X(cbrt, 1)  X(hypot, 2)
#define EXT_MATH_PLAIN_(X)                                               \
  X(floor, 1) X(ceil, 1)  X(trunc, 1) X(round, 1) X(rint, 1)  X(fmod, 2) \
  X(sqrt, 1)  X(fabs, 1)  X(fma, 3)   X(copysign, 2) X(lgamma, 1) X(tgamma, 1)
/* clang-format on */
#define EXT_MATH_(X) EXT_MATH_VECTOR_(X) EXT_MATH_VECTOR_2_35_(X) EXT_MATH_PLAIN_(X)

#define EXT_PARAMS_1_(T) (T a)
#define EXT_PARAMS_2_(T) (T a, T b)
#define EXT_PARAMS_3_(T) (T a, T b, T c)

/* glibc's vector versions are within 4 ULP, but it declares them only under -ffast-math. So they
 * are declared here. */
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) && !defined(__CUDA_ARCH__) && \
    !defined(__FAST_MATH__)
#ifdef __cplusplus
#define EXT_NOTHROW_ noexcept
#else
#define EXT_NOTHROW_
#endif
/* clang-format off */
#define EXT_DECLARE_VECTOR_IN_(T, name, count) \
  _Pragma("omp declare simd notinbranch")      \
  T (name) EXT_PARAMS_##count##_(T) EXT_NOTHROW_;
#define EXT_DECLARE_VECTOR_(name, count)        \
  EXT_DECLARE_VECTOR_IN_(float, name##f, count) \
  EXT_DECLARE_VECTOR_IN_(double, name, count)
/* clang-format on */
EXT_BEGIN_C
EXT_MATH_VECTOR_(EXT_DECLARE_VECTOR_)
#if __GLIBC_PREREQ(2, 35)
EXT_MATH_VECTOR_2_35_(EXT_DECLARE_VECTOR_)
#endif
EXT_END_C
#endif

/* Unlike libm's fmax and fmin, these vectorise. Like those, they give the other operand for a
 * NaN. */
#define EXT_FMAX_(a, b) ((a) > (b) || (b) != (b) ? (a) : (b))
#define EXT_FMIN_(a, b) ((a) < (b) || (b) != (b) ? (a) : (b))

/* EXT_MATH_IN_(T) goes at the start of a block. It declares a local for each function's name, which
 * hides libm's, and is the version for T. In C that is a constant function pointer, which the
 * compiler sees through. In C++ it is a function object that takes ext::real<T>. */
#ifndef __cplusplus

static inline float ext_fmax_float_(float a, float b) { return EXT_FMAX_(a, b); }
static inline float ext_fmin_float_(float a, float b) { return EXT_FMIN_(a, b); }
static inline double ext_fmax_double_(double a, double b) { return EXT_FMAX_(a, b); }
static inline double ext_fmin_double_(double a, double b) { return EXT_FMIN_(a, b); }

/* For true, C lets these two give any nonzero number. Here they give 1, as they do on the GPU. */
#undef isinf
#undef signbit
#define isinf(x) (__builtin_isinf(x) != 0)
#define signbit(x) (__builtin_copysign(1, x) < 0)

/* <tgmath.h> would not do: it makes pow(x, 2) a call on doubles. */
/* clang-format off */
#define EXT_ALIAS_(T, name, count, function) \
  __attribute__((unused)) T (*const name) EXT_PARAMS_##count##_(T) = function;
#define EXT_ALIAS_IN_float_(name, count) EXT_ALIAS_(float, name, count, name##f)
#define EXT_ALIAS_IN_double_(name, count) EXT_ALIAS_(double, name##f, count, name)
#define EXT_MATH_IN_(T)                    \
  EXT_MATH_(EXT_ALIAS_IN_##T##_)           \
  EXT_ALIAS_(T, abs, 1, fabs)              \
  EXT_ALIAS_(T, fmax, 2, ext_fmax_##T##_)  \
  EXT_ALIAS_(T, fmaxf, 2, ext_fmax_##T##_) \
  EXT_ALIAS_(T, fmin, 2, ext_fmin_##T##_)  \
  EXT_ALIAS_(T, fminf, 2, ext_fmin_##T##_)
/* clang-format on */

#else

#include <limits>
#include <type_traits>

#ifdef __CUDACC__
#define EXT_MEMBER_ __host__ __device__ __forceinline__
#else
#define EXT_MEMBER_ inline __attribute__((always_inline))
#endif

// clang-format off
#define EXT_NAMES_1_ (a)
#define EXT_NAMES_2_ (a, b)
#define EXT_NAMES_3_ (a, b, c)
#define EXT_VALUES_1_ (a.value)
#define EXT_VALUES_2_ (a.value, b.value)
#define EXT_VALUES_3_ (a.value, b.value, c.value)

#define EXT_ARITHMETIC_(sign)                                                            \
  friend EXT_MEMBER_ real operator sign(real a, real b) { return a.value sign b.value; } \
  friend EXT_MEMBER_ real &operator sign##=(real &a, real b) { return a = a sign b; }
#define EXT_COMPARISON_(sign) \
  friend EXT_MEMBER_ bool operator sign(real a, real b) { return a.value sign b.value; }

// Each function comes in two forms. A helper template finds the friend by argument-dependent
// lookup. EXT_MATH_IN_ uses the function object, which also takes literals alone, as in sqrt(2).
#define EXT_FRIEND_(name, count, function) \
  friend EXT_MEMBER_ real name EXT_PARAMS_##count##_(real) { return function EXT_NAMES_##count##_; }
#define EXT_REAL_FUNCTION_(name, count, in_float, in_double)        \
  struct name##_ {                                                  \
    EXT_MEMBER_ real operator() EXT_PARAMS_##count##_(real) const { \
      if constexpr (std::is_same_v<T, float>) return in_float;      \
      else return in_double;                                        \
    }                                                               \
  };                                                                \
  EXT_FRIEND_(name, count, name##_{})                               \
  EXT_FRIEND_(name##f, count, name##_{})
#define EXT_FROM_LIBM_(name, count) \
  EXT_REAL_FUNCTION_(name, count, ::name##f EXT_VALUES_##count##_, ::name EXT_VALUES_##count##_)

#define EXT_ALIAS_(name, count) [[maybe_unused]] const typename ext_real::name##_ name{}, name##f{};
#define EXT_MATH_IN_(T)          \
  using ext_real = ext::real<T>; \
  EXT_MATH_(EXT_ALIAS_)          \
  EXT_ALIAS_(fmax, 2)            \
  EXT_ALIAS_(fmin, 2)            \
  [[maybe_unused]] const typename ext_real::fabs_ abs{};

namespace ext {

// A float or a double whose arithmetic converts the other operand to its own type. So `0.5 * x`
// stays a float, where C++ would promote x to double.
template <class T>
struct real {
  T value;

  real() = default;
  template <class U, std::enable_if_t<std::is_arithmetic_v<U> || std::is_enum_v<U>, int> = 0>
  EXT_MEMBER_ real(U number) {
    // GCC can't vectorise the cast of a bool.
    if constexpr (std::is_same_v<U, bool>) value = number ? T(1) : T(0);
    else value = static_cast<T>(number);
  }
  template <class U, std::enable_if_t<std::is_arithmetic_v<U>, int> = 0>
  EXT_MEMBER_ explicit operator U() const { return static_cast<U>(value); }

  EXT_ARITHMETIC_(+) EXT_ARITHMETIC_(-)  EXT_ARITHMETIC_(*) EXT_ARITHMETIC_(/)
  EXT_COMPARISON_(<) EXT_COMPARISON_(<=) EXT_COMPARISON_(==)
  EXT_COMPARISON_(>) EXT_COMPARISON_(>=) EXT_COMPARISON_(!=)
  friend EXT_MEMBER_ real operator+(real a) { return a; }
  friend EXT_MEMBER_ real operator-(real a) { return -a.value; }

  EXT_MATH_(EXT_FROM_LIBM_)
  EXT_REAL_FUNCTION_(fmax, 2, EXT_FMAX_(a.value, b.value), EXT_FMAX_(a.value, b.value))
  EXT_REAL_FUNCTION_(fmin, 2, EXT_FMIN_(a.value, b.value), EXT_FMIN_(a.value, b.value))
  friend EXT_MEMBER_ real abs(real a) { return fabs(a); }
  friend EXT_MEMBER_ bool isnan(real a) { return a != a; }
  friend EXT_MEMBER_ bool isinf(real a) { return fabs(a) == INFINITY; }
  friend EXT_MEMBER_ bool isfinite(real a) { return fabs(a) < INFINITY; }
  friend EXT_MEMBER_ bool signbit(real a) { return copysign(real(1), a) < 0; }
};

}  // namespace ext

// Without this, a template that asks for the largest value of an input's type would get 0.
template <class T>
struct std::numeric_limits<ext::real<T>> : std::numeric_limits<T> {};
// clang-format on

#endif
#endif
