// prelu's gradients on the GPU.
#include <ext_tensor/pointwise_grad.cuh>

namespace {

// One element's term of x_grad (output 0) or of alpha_grad (output 1). The kernel sums alpha's
// terms over the elements that share an alpha.
struct prelu_grad {
  template <class Real, class Alpha>
  __device__ Real operator()(int output, Real x, Alpha alpha, Real y_grad) const {
    if (output == 0) return x > 0 ? y_grad : alpha * y_grad;
    return x > 0 ? 0 : x * y_grad;
  }
};

}  // namespace

extern "C" ext_status prelu_grad_gpu(ext_call *call) {
  bool alpha_is_float = ext_tensor_dtype(ext_input(call, "alpha")) == EXT_FLOAT32;
  return ext::with_float_type(ext_type(call, "T"), [&](auto zero) {
    using T = decltype(zero);
    // The template arguments: two outputs, with terms of type T, from x, alpha and y_grad.
    return alpha_is_float ? ext::pointwise_grad<2, T, T, float, T>(call, prelu_grad{})
                          : ext::pointwise_grad<2, T, T, T, T>(call, prelu_grad{});
  });
}
