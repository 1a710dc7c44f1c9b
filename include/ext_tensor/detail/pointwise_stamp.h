/* Internal, all of it: how the macros of pointwise.h stamp out an op. A `kind` is OP or
 * GRAD, and `inputs` and `expressions` are lists in parentheses. */
#ifndef EXT_TENSOR_POINTWISE_STAMP_H
#define EXT_TENSOR_POINTWISE_STAMP_H

#include <ext_tensor/isa.h>
#include <ext_tensor/pointwise_loop.h>
#include <ext_tensor/pointwise_math.h>

#ifdef __CUDACC__
#include <ext_tensor/pointwise_grad.cuh>
#endif

#ifdef __clang__ /* which has no vector math, and would warn of each loop that calls some */
#pragma clang diagnostic ignored "-Wpass-failed"
#endif

/* EXT_EACH_(X, c, (a, b)) is X(c, 0, 2, a) X(c, 0 + 1, 1, b): an index, and a name to paste. */
#define EXT_LIST_(...) __VA_ARGS__
#define EXT_COUNT_(...) /* past the limit, so that a list that is too long is called so */ \
  EXT_17TH_(__VA_ARGS__, 16, 15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0)
#define EXT_17TH_(a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, count, ...) count
#define EXT_EACH_(X, c, list) \
  EXT_EACH_OF_(EXT_JOIN(EXT_EACH, EXT_COUNT_ list), X, c, EXT_LIST_ list)
#define EXT_EACH_OF_(EACH, X, c, ...) EACH(X, c, 0, __VA_ARGS__)
#define EXT_EACH_1(X, c, i, a) X(c, i, 1, a)
#define EXT_EACH_2(X, c, i, a, ...) X(c, i, 2, a) EXT_EACH_1(X, c, i + 1, __VA_ARGS__)
#define EXT_EACH_3(X, c, i, a, ...) X(c, i, 3, a) EXT_EACH_2(X, c, i + 1, __VA_ARGS__)
#define EXT_EACH_4(X, c, i, a, ...) X(c, i, 4, a) EXT_EACH_3(X, c, i + 1, __VA_ARGS__)
#define EXT_EACH_5(X, c, i, a, ...) X(c, i, 5, a) EXT_EACH_4(X, c, i + 1, __VA_ARGS__)
#define EXT_EACH_6(X, c, i, a, ...) X(c, i, 6, a) EXT_EACH_5(X, c, i + 1, __VA_ARGS__)
#define EXT_EACH_7(X, c, i, a, ...) X(c, i, 7, a) EXT_EACH_6(X, c, i + 1, __VA_ARGS__)
#define EXT_EACH_8(X, c, i, a, ...) X(c, i, 8, a) EXT_EACH_7(X, c, i + 1, __VA_ARGS__)
#define EXT_EACH_9(X, c, i, a, ...) X(c, i, 9, a) EXT_EACH_8(X, c, i + 1, __VA_ARGS__)

/* The declaration. Its text starts past the first ", ". */
#define EXT_JOINED_(X, inputs) &(EXT_EACH_(X, , inputs))[2]
#define EXT_INPUT_TEXT_(c, i, n, input) ", " #input ": strided T[*]"
#define EXT_GRADIENT_TEXT_(c, i, n, input) ", " #input "_grad: optional T[*]"
#define EXT_DEFINE_(name, kind, inputs, expressions, doc, outputs) \
  EXT_FUNCTIONS_(name, kind, inputs, expressions)                  \
  EXT_CPU_KERNEL_(name, kind, inputs, expressions)                 \
  EXT_GPU_PART_(name, kind, inputs, expressions)                   \
  EXT_OP(name) = {doc,                                             \
                  EXT_JOINED_(EXT_INPUT_TEXT_, inputs),            \
                  NULL,                                            \
                  outputs,                                         \
                  "T: float16 | bfloat16 | float32 | float64",     \
                  ext_cpu_of_##name,                               \
                  EXT_GPU(ext_gpu_of_##name),                      \
                  NULL,                                            \
                  EXT_OP_POINTWISE,                                \
                  #expressions};

/* For each type, a function that gives expression number `ext_which` of one element's inputs. */
#define EXT_PARAMETER_(T, i, n, input) , T ext_in##n
#define EXT_NAMED_(T, i, n, input) __attribute__((unused)) const T input = ext_in##n;
#define EXT_RETURN_OP(T, i, n, expression) return (T)(expression);
/* A derivative of zero gives zero, even under an infinite gradient, where the product is NaN. */
#define EXT_RETURN_GRAD(T, i, n, expression)                                    \
  if (n == 1 || ext_which == i) {                                               \
    const T ext_slope = (T)(expression), ext_term = (T)result_grad * ext_slope; \
    return ((ext_slope == 0) & (ext_term != ext_term)) ? 0 : ext_term;          \
  }

/* clang-format off */
#define EXT_FUNCTION_(function, kind, inputs, expressions, T, input_type)     \
  EXT_INLINE T function(int ext_which EXT_EACH_(EXT_PARAMETER_, T, inputs)) { \
    (void)ext_which;                                                          \
    EXT_MATH_IN_(T)                                                           \
    { /* in which an input may hide a function */                             \
      EXT_EACH_(EXT_NAMED_, input_type, inputs)                               \
      EXT_EACH_(EXT_RETURN_##kind, T, expressions)                            \
    }                                                                         \
  }
#define EXT_FUNCTIONS_(name, kind, inputs, expressions) \
  _Pragma("GCC diagnostic push")                        \
  _Pragma("GCC diagnostic ignored \"-Wshadow\"")        \
  EXT_FOR_BOTH_TYPES_(name, kind, inputs, expressions)  \
  _Pragma("GCC diagnostic pop")

#ifdef __cplusplus
#define EXT_ASSERT_ static_assert
#define EXT_AT_(name, T) ext_at_##name<T>
#define EXT_FOR_BOTH_TYPES_(name, kind, inputs, expressions) \
  template <class ext_T>                                     \
  EXT_FUNCTION_(ext_at_##name, kind, inputs, expressions, ext_T, ext_real)
#else
#define EXT_ASSERT_ _Static_assert
#define EXT_AT_(name, T) ext_##T##_at_##name
#define EXT_FOR_BOTH_TYPES_(name, kind, inputs, expressions)                      \
  EXT_FUNCTION_(EXT_AT_(name, double), kind, inputs, expressions, double, double) \
  EXT_WITH_FLOAT_LITERALS_                                                        \
  EXT_FUNCTION_(EXT_AT_(name, float), kind, inputs, expressions, float, float)
#ifdef __clang__ /* which can't narrow literals: an expression that has one computes in double */
#define EXT_WITH_FLOAT_LITERALS_
#else
#define EXT_NARROWS_LITERALS_
/* GCC 11 would forget the last two. This is no pragma, since one of those may change a predefined
 * macro, and GCC then silently drops the rest of the op. */
#define EXT_WITH_FLOAT_LITERALS_ \
  __attribute__((optimize("single-precision-constant", "no-math-errno", "no-trapping-math")))
#endif
#endif
/* clang-format on */

/* The CPU: a loop for each type, inlined into a body for each instruction set. */
#define EXT_ARRAY_(T, i, n, input) const T *ext_array##n = (const T *)ext_in[i];
#define EXT_ELEMENT_(c, i, n, input) , ext_array##n[ext_i]
#define EXT_CASE_(loop, i, n, expression) \
  if (*(const int *)ext_which == i) loop(i, ext_groups, ext_out, ext_in);
#define EXT_BODY_(name, T, expressions, isa, target)                                         \
  target static ext_status ext_##T##_body_of_##name##_##isa(                                 \
      int64_t ext_groups, void *ext_out, const void *const *ext_in, const void *ext_which) { \
    EXT_EACH_(EXT_CASE_, ext_##T##_loop_of_##name, expressions)                              \
    return EXT_OK;                                                                           \
  }
#ifdef __x86_64__
#ifdef __clang__
#define EXT_AVX512_ "avx512f,avx512bw,avx512dq,avx512vl,fma"
#else
#define EXT_AVX512_ "avx512f,avx512bw,avx512dq,avx512vl,fma,prefer-vector-width=512"
#endif
#define EXT_WIDE_BODIES_(name, T, expressions)                               \
  EXT_BODY_(name, T, expressions, avx2, __attribute__((target("avx2,fma")))) \
  EXT_BODY_(name, T, expressions, avx512, __attribute__((target(EXT_AVX512_))))
#else
#define EXT_WIDE_BODIES_(name, T, expressions)
#endif
/* clang-format off */
#define EXT_BODIES_(name, T, inputs, expressions)                                            \
  static inline __attribute__((always_inline)) void ext_##T##_loop_of_##name(                \
      int ext_which, int64_t ext_groups, void *ext_out, const void *const *ext_in) {         \
    EXT_EACH_(EXT_ARRAY_, T, inputs)                                                         \
    _Pragma("omp simd")                                                                      \
    for (int64_t ext_i = 0; ext_i < ext_groups * EXT_POINTWISE_LANES; ext_i++)               \
      ((T *)ext_out)[ext_i] = EXT_AT_(name, T)(ext_which EXT_EACH_(EXT_ELEMENT_, , inputs)); \
  }                                                                                          \
  EXT_BODY_(name, T, expressions, baseline, )                                                \
  EXT_WIDE_BODIES_(name, T, expressions)
/* clang-format on */

/* A body's context. */
typedef struct ext_expression_ {
  int which; /* first, as the bodies read only this */
  int input_count;
  ext_pointwise_body *on_doubles;
} ext_expression_;

/* A body for floats that widens them, and has the body for doubles do the work. */
static inline ext_status ext_through_doubles_(int64_t groups, void *out, const void *const *in,
                                              const void *context) {
  const ext_expression_ *expression = (const ext_expression_ *)context;
  double wide[EXT_POINTWISE_MAX_INPUTS][EXT_POINTWISE_LANES], results[EXT_POINTWISE_LANES];
  const void *arrays[EXT_POINTWISE_MAX_INPUTS];
  for (int64_t at = 0; at < groups * EXT_POINTWISE_LANES; at += EXT_POINTWISE_LANES) {
    for (int k = 0; k < expression->input_count; k++) {
      for (int i = 0; i < EXT_POINTWISE_LANES; i++) wide[k][i] = ((const float *)in[k])[at + i];
      arrays[k] = wide[k];
    }
    EXT_TRY(expression->on_doubles(1, results, arrays, context));
    for (int i = 0; i < EXT_POINTWISE_LANES; i++) ((float *)out)[at + i] = (float)results[i];
  }
  return EXT_OK;
}

static inline ext_pointwise_body *ext_body_for_(ext_call *call, ext_pointwise_body *on_floats,
                                                ext_pointwise_body *on_doubles) {
  if (ext_type(call, "T") == EXT_FLOAT64) return on_doubles;
#ifdef EXT_NARROWS_LITERALS_
  if (ext_needs_float64_(call)) return ext_through_doubles_;
#endif
  return on_floats;
}

static inline ext_status ext_run_OP_(ext_call *call, ext_pointwise_body *body,
                                     ext_expression_ expression) {
  ext_pointwise_bodies bodies = {body, NULL, NULL};
  return ext_pointwise_cpu(call, bodies, &expression);
}
static inline ext_status ext_run_GRAD_(ext_call *call, ext_pointwise_body *body,
                                       ext_expression_ first) {
  ext_expression_ expressions[EXT_POINTWISE_MAX_INPUTS];
  ext_pointwise_term terms[EXT_POINTWISE_MAX_INPUTS];
  for (int i = 0; i < EXT_POINTWISE_MAX_INPUTS; i++) {
    expressions[i] = first;
    expressions[i].which = i;
    terms[i].body = body;
    terms[i].context = &expressions[i];
  }
  return ext_pointwise_grad_cpu(call, terms);
}

#define EXT_CPU_KERNEL_(name, kind, inputs, expressions)                                     \
  EXT_BODIES_(name, float, inputs, expressions)                                              \
  EXT_BODIES_(name, double, inputs, expressions)                                             \
  static ext_status ext_cpu_of_##name(ext_call *call) {                                      \
    ext_pointwise_body *on_floats = EXT_ISA_PICK(ext_float_body_of_##name);                  \
    ext_expression_ first = {0, EXT_COUNT_ inputs, EXT_ISA_PICK(ext_double_body_of_##name)}; \
    return ext_run_##kind##_(call, ext_body_for_(call, on_floats, first.on_doubles), first); \
  }

/* The GPU. For a C file, the build finds the text between the @ signs, and gives it to nvcc. */
#if defined(__CUDACC__)
#define EXT_INPUT_TYPE_(T, i, n, input) , T
#define EXT_LAUNCH_OP(count, ...) ext::pointwise<__VA_ARGS__>
#define EXT_LAUNCH_GRAD(count, ...) ext::pointwise_grad<count, __VA_ARGS__>
#define EXT_WHICH_PARAMETER_OP
#define EXT_WHICH_PARAMETER_GRAD int which,
#define EXT_WHICH_OP 0
#define EXT_WHICH_GRAD which
#define EXT_GPU_PART_(name, kind, inputs, expressions)                                           \
  struct ext_functor_of_##name {                                                                 \
    template <class T, class... Rest>                                                            \
    __device__ T operator()(EXT_WHICH_PARAMETER_##kind T first, Rest... rest) const {            \
      return ext_at_##name<T>(EXT_WHICH_##kind, first, rest...);                                 \
    }                                                                                            \
  };                                                                                             \
  extern "C" EXT_HIDDEN ext_status ext_gpu_of_##name(ext_call *call) {                           \
    return ext::with_float_type(ext_type(call, "T"), [&](auto zero) {                            \
      using T = decltype(zero);                                                                  \
      return EXT_LAUNCH_##kind(EXT_COUNT_ expressions, T EXT_EACH_(EXT_INPUT_TYPE_, T, inputs))( \
          call, ext_functor_of_##name{});                                                        \
    });                                                                                          \
  }
#define EXT_POINTWISE_FROM_C_(name, kind, inputs, expressions) \
  EXT_FUNCTIONS_(name, kind, inputs, expressions)              \
  EXT_GPU_PART_(name, kind, inputs, expressions)
#elif defined(EXT_LIST_POINTWISE)
#undef isnan /* so that the names reach nvcc */
#undef isinf
#undef isfinite
#undef signbit
#define EXT_GPU_PART_(name, kind, inputs, expressions) \
  @ext_pointwise __LINE__ __FILE__ EXT_POINTWISE_FROM_C_(name, kind, inputs, expressions) @
#else
#define EXT_GPU_PART_(name, kind, inputs, expressions) \
  EXT_BEGIN_C                                          \
  EXT_HIDDEN ext_kernel ext_gpu_of_##name;             \
  EXT_END_C
#endif

#endif
