// The GPU kernel of the seven ops, with a functor for each function. Integers are in
// integer_gpu.cu.
#include <ext_tensor/pointwise.cuh>

#include "arithmetic.h"
#include "power.cuh"
#include "with_fn.cuh"

namespace {

template <binary_fn Fn>
struct apply {
  __device__ float operator()(float x, float y) const { return apply_float(Fn, x, y); }
  __device__ double operator()(double x, double y) const { return apply_double(Fn, x, y); }
  __device__ ext_complex64 operator()(ext_complex64 x, ext_complex64 y) const {
    return apply_complex_float(Fn, x, y);
  }
  __device__ ext_complex128 operator()(ext_complex128 x, ext_complex128 y) const {
    return apply_complex_double(Fn, x, y);
  }
};

// T has the functions up to Last.
template <class T, binary_fn Last>
ext_status run(ext_call *call, binary_fn fn) {
  return with_fn<Last>(fn, [&](auto constant) {
    using F =
        std::conditional_t<constant() == FN_POW && sizeof(T) < 8, power<T>, apply<constant()>>;
    return ext::pointwise<T, T, T>(call, F{});
  });
}

}  // namespace

ext_status elementwise_gpu(ext_call *call, binary_fn fn) {
  ext_dtype dtype = ext_tensor_dtype(ext_output(call, "z"));
  if (dtype <= EXT_UINT64) return elementwise_integer_gpu(call, fn);
  if (dtype == EXT_COMPLEX64) return run<ext_complex64, FN_DIV>(call, fn);
  if (dtype == EXT_COMPLEX128) return run<ext_complex128, FN_DIV>(call, fn);
  return ext::with_float_type(dtype,
                              [&](auto zero) { return run<decltype(zero), FN_POW>(call, fn); });
}
