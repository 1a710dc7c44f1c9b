#include <ext_tensor/pointwise.cuh>

#include "gradient.h"
#include "with_fn.cuh"

namespace {

template <binary_fn Fn>
struct gradient {
  bool of_y;

  template <class T>
  __device__ T operator()(T x, T y, T z_grad) const {
    if constexpr (std::is_same_v<T, float>) {
      return gradient_float(Fn, of_y, x, y, z_grad);
    } else if constexpr (std::is_same_v<T, double>) {
      return gradient_double(Fn, of_y, x, y, z_grad);
    } else if constexpr (std::is_same_v<T, ext_complex64>) {
      return gradient_complex_float(Fn, of_y, x, y, z_grad);
    } else {
      return gradient_complex_double(Fn, of_y, x, y, z_grad);
    }
  }
};

template <class T, binary_fn Last>
ext_status run(ext_call *call, binary_fn fn) {
  return with_fn<Last>(fn, [&](auto constant) {
    EXT_TRY((ext::pointwise_grad<T, T, T, T>(call, 0, gradient<constant()>{false})));
    return ext::pointwise_grad<T, T, T, T>(call, 1, gradient<constant()>{true});
  });
}

}  // namespace

ext_status gradient_gpu(ext_call *call, binary_fn fn) {
  ext_dtype dtype = ext_type(call, "T");
  if (dtype == EXT_COMPLEX64) return run<ext_complex64, FN_DIV>(call, fn);
  if (dtype == EXT_COMPLEX128) return run<ext_complex128, FN_DIV>(call, fn);
  return ext::with_float_type(dtype,
                              [&](auto zero) { return run<decltype(zero), FN_POW>(call, fn); });
}
