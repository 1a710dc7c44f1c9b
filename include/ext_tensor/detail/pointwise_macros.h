/* Internal: what the macros of pointwise.h expand to. For each op, EXT_DEFINE_ writes four things:
 *
 *   EXT_FUNCTIONS_    the expressions as a function of one element, for float and for double
 *   EXT_CPU_KERNEL_   a vector loop over that function for each instruction set, and a kernel
 *                     that hands one to ext_pointwise_cpu or ext_pointwise_grad_cpu
 *   EXT_GPU_PART_     a functor, and a kernel that hands it to ext::pointwise or pointwise_grad
 *   EXT_OP            the declaration
 *
 * Throughout, `kind` is OP or GRAD, and is pasted onto names to choose between two macros. `inputs`
 * and `expressions` are lists in parentheses. An op has one expression, and a gradient has one for
 * each input. Variables start with `ext_`, so that they can't clash with the op's own names. */
#ifndef EXT_TENSOR_POINTWISE_MACROS_H
#define EXT_TENSOR_POINTWISE_MACROS_H

#include <ext_tensor/isa.h>
#include <ext_tensor/pointwise_loop.h>
#include <ext_tensor/pointwise_math.h>

#ifdef __CUDACC__
#include <ext_tensor/pointwise_grad.cuh>
#endif

/* Clang has no vector math functions, and would warn of each loop that calls one. */
#ifdef __clang__
#pragma clang diagnostic ignored "-Wpass-failed"
#endif

/* Macros over lists. EXT_EACH_(X, c, (a, b)) calls X once for each item:
 *
 *   X(c, 0, 2, a) X(c, 0 + 1, 1, b)
 *
 * X gets the context c, the item's index, a number to paste into a unique name, and the item.
 * EXT_COUNT_ counts past the limit on inputs, so that an assertion can say that a list is too
 * long. */
#define EXT_LIST_(...) __VA_ARGS__
#define EXT_COUNT_(...) \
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

/* Joins the string literals that X makes for the inputs. Each starts with ", ", so the first two
 * characters are skipped. */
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

/* ---- One element: a function that evaluates expression number `ext_which` ---- */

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
    { /* a new scope, so that an input may be named like a math function */   \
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
#define EXT_EVALUATE_(name, T) ext_evaluate_##name<T>
#define EXT_FOR_BOTH_TYPES_(name, kind, inputs, expressions) \
  template <class ext_T>                                     \
  EXT_FUNCTION_(ext_evaluate_##name, kind, inputs, expressions, ext_T, ext_real)
#else
#define EXT_ASSERT_ _Static_assert
#define EXT_EVALUATE_(name, T) ext_##T##_evaluate_##name
#define EXT_FOR_BOTH_TYPES_(name, kind, inputs, expressions)                      \
  EXT_FUNCTION_(EXT_EVALUATE_(name, double), kind, inputs, expressions, double, double) \
  EXT_WITH_FLOAT_LITERALS_                                                        \
  EXT_FUNCTION_(EXT_EVALUATE_(name, float), kind, inputs, expressions, float, float)
/* In the float function, a literal such as 0.5 should be a float too, or it would make the whole
 * expression compute in double. GCC has an option for that. Clang has none. */
#ifdef __clang__
#define EXT_WITH_FLOAT_LITERALS_
#else
#define EXT_NARROWS_LITERALS_

/* The last two options are repeated because GCC 11 would otherwise drop them here. This is an
 * attribute and not a pragma, since a pragma may change a predefined macro, and GCC then silently
 * drops the rest of the op. */
#define EXT_WITH_FLOAT_LITERALS_ \
  __attribute__((optimize("single-precision-constant", "no-math-errno", "no-trapping-math")))
#endif
#endif
/* clang-format on */

/* ---- The CPU: a loop for each type, inlined into a body for each instruction set ---- */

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
#define EXT_BODIES_(name, T, inputs, expressions)                                                  \
  static inline __attribute__((always_inline)) void ext_##T##_loop_of_##name(                      \
      int ext_which, int64_t ext_groups, void *ext_out, const void *const *ext_in) {               \
    EXT_EACH_(EXT_ARRAY_, T, inputs)                                                               \
    _Pragma("omp simd")                                                                            \
    for (int64_t ext_i = 0; ext_i < ext_groups * EXT_POINTWISE_LANES; ext_i++)                     \
      ((T *)ext_out)[ext_i] = EXT_EVALUATE_(name, T)(ext_which EXT_EACH_(EXT_ELEMENT_, , inputs)); \
  }                                                                                                \
  EXT_BODY_(name, T, expressions, baseline, )                                                      \
  EXT_WIDE_BODIES_(name, T, expressions)
/* clang-format on */

/* The context that the bodies are given. */
typedef struct ext_expression_ {
  int which; /* the expression's number; it comes first, as most bodies read only this */
  int input_count;
  ext_pointwise_body *on_doubles;
} ext_expression_;

/* A body for floats that widens them, and has the body for doubles do the work. It serves an op
 * whose constants would lose digits as floats, such as `1 - 0.99999`. */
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

/* Every output has the same body, and a context that picks its derivative. */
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

/* ---- The GPU ----
 *
 * nvcc compiles the functor and its kernel. It can't compile a C file, so the build preprocesses
 * that with EXT_LIST_POINTWISE defined, and gives nvcc only the text between the @ signs. The C
 * file itself gets just the kernel's prototype. */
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
      return ext_evaluate_##name<T>(EXT_WHICH_##kind, first, rest...);                           \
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
#undef isnan /* so that these reach nvcc by name, and not as C's expansions */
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
