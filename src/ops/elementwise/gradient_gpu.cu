#include <ext_tensor/pointwise_grad.cuh>

#include "gradient.h"
#include "power.cuh"

namespace {

template <class T>
__device__ __forceinline__ T term(binary_fn fn, bool of_y, T x, T y, T z_grad) {
  if constexpr (std::is_same_v<T, float>) {
    if (fn == FN_POW) return power_gradient_float(of_y, x, y, z_grad, power(x, of_y ? y : y - 1));
    return gradient_float(fn, of_y, x, y, z_grad);
  } else if constexpr (std::is_same_v<T, double>) {
    return gradient_double(fn, of_y, x, y, z_grad);
  } else if constexpr (std::is_same_v<T, ext_complex64>) {
    return gradient_complex_float(fn, of_y, x, y, z_grad);
  } else {
    return gradient_complex_double(fn, of_y, x, y, z_grad);
  }
}

// For a formula so long that a copy for each element of a pack would only slow the build.
template <binary_fn Fn, bool OfY, class T>
__device__ __noinline__ T long_term(T x, T y, T z_grad) {
  return term(Fn, OfY, x, y, z_grad);
}

// Two functions that differ by a sign or a comparison share one kernel.
template <binary_fn Fn, binary_fn Twin = Fn>
struct gradient {
  binary_fn fn;

  template <class T>
  __device__ T operator()(int output, T x, T y, T z_grad) const {
    if constexpr ((Fn == FN_POW || Fn == FN_DIV) && !std::is_same_v<T, float>) {
      return output ? long_term<Fn, true>(x, y, z_grad) : long_term<Fn, false>(x, y, z_grad);
    } else {
      return term(fn == Fn ? Fn : Twin, output, x, y, z_grad);
    }
  }
};

template <class T>
ext_status run(ext_call *call, binary_fn fn) {
  auto launch = [&](auto functor) { return ext::pointwise_grad<2, T, T, T, T>(call, functor); };
  if constexpr (std::is_arithmetic_v<ext::computing<T>>) {
    if (fn == FN_POW) return launch(gradient<FN_POW>{fn});
    if (fn == FN_MIN || fn == FN_MAX) return launch(gradient<FN_MIN, FN_MAX>{fn});
  }
  if (fn == FN_DIV) return launch(gradient<FN_DIV>{fn});
  if (fn == FN_MUL) return launch(gradient<FN_MUL>{fn});
  return launch(gradient<FN_ADD, FN_SUB>{fn});
}

}  // namespace

ext_status gradient_gpu(ext_call *call, binary_fn fn) {
  return ext::with_type<ext_float16, ext_bfloat16, float, double, ext_complex64, ext_complex128>(
      ext_type(call, "T"), [&](auto zero) { return run<decltype(zero)>(call, fn); });
}
