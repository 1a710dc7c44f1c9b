// The GPU kernel of the seven gradients. Functions share a functor where they can, since each
// functor is a kernel to compile for every dtype.
#include <ext_tensor/pointwise_grad.cuh>

#include "gradient.h"

namespace {

template <class T>
__device__ __forceinline__ T term(binary_fn fn, bool for_y, T x, T y, T z_grad) {
  if constexpr (std::is_same_v<T, float>) {
    return gradient_float(fn, for_y, x, y, z_grad);
  } else if constexpr (std::is_same_v<T, double>) {
    return gradient_double(fn, for_y, x, y, z_grad);
  } else if constexpr (std::is_same_v<T, ext_complex64>) {
    return gradient_complex_float(fn, for_y, x, y, z_grad);
  } else {
    return gradient_complex_double(fn, for_y, x, y, z_grad);
  }
}

// The same, but not inlined. It is for a formula so long that a copy for each element of a pack
// would only slow the build.
template <binary_fn Fn, bool OfY, class T>
__device__ __noinline__ T term_out_of_line(T x, T y, T z_grad) {
  return term(Fn, OfY, x, y, z_grad);
}

template <binary_fn Fn>
struct gradient {
  template <class T>
  __device__ T operator()(int output, T x, T y, T z_grad) const {
    if constexpr ((Fn == FN_POW || Fn == FN_DIV) && !std::is_same_v<T, float>) {
      return output ? term_out_of_line<Fn, true>(x, y, z_grad)
                    : term_out_of_line<Fn, false>(x, y, z_grad);
    } else {
      return term(Fn, output, x, y, z_grad);
    }
  }
};

// min(x, y) chooses the same operand as max(-x, -y), so the two share a kernel. `sign` is 1 for
// max, and -1 for min.
struct min_max_gradient {
  float sign;

  template <class T>
  __device__ T operator()(int output, T x, T y, T z_grad) const {
    return term(FN_MAX, output, sign * x, sign * y, z_grad);
  }
};

// For add and sub, whose gradients read neither x nor y.
struct add_sub_gradient {
  binary_fn fn;

  template <class T>
  __device__ T operator()(int output, T z_grad) const {
    return term(fn == FN_ADD ? FN_ADD : FN_SUB, output, T{}, T{}, z_grad);
  }
};

struct power_gradient : ext::on_arrays {
  template <int N>
  __device__ void operator()(int output, float (&terms)[N], const float *x, const float *y,
                             const float *z_grad) const {
    power_gradients_float(output, N, terms, x, y, z_grad);
  }
};

template <class T>
ext_status run(ext_call *call, binary_fn fn) {
  auto launch = [&](auto functor) { return ext::pointwise_grad<2, T, T, T, T>(call, functor); };
  if constexpr (std::is_arithmetic_v<ext::computing<T>>) {
    using power = std::conditional_t<sizeof(T) == 8, gradient<FN_POW>, power_gradient>;
    if (fn == FN_POW) return launch(power{});
    if (fn == FN_MIN || fn == FN_MAX) return launch(min_max_gradient{fn == FN_MAX ? 1.F : -1.F});
  }
  if (fn == FN_DIV) return launch(gradient<FN_DIV>{});
  if (fn == FN_MUL) return launch(gradient<FN_MUL>{});
  return ext::pointwise_grad<2, T, T>(call, add_sub_gradient{fn});
}

}  // namespace

ext_status elementwise_grad_gpu(ext_call *call, binary_fn fn) {
  return ext::with_type<ext_float16, ext_bfloat16, float, double, ext_complex64, ext_complex128>(
      ext_type(call, "T"), [&](auto zero) { return run<decltype(zero)>(call, fn); });
}
