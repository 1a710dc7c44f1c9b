#include <ext_tensor/pointwise_grad.cuh>

namespace {

struct prelu_grad {
  template <class Real, class Alpha>
  __device__ Real operator()(int output, Real x, Alpha alpha, Real y_grad) const {
    if (output == 0) return x > 0 ? y_grad : alpha * y_grad;
    return x > 0 ? 0 : x * y_grad;
  }
};

}  // namespace

extern "C" ext_status prelu_grad_gpu(ext_call *call) {
  bool float_alpha = ext_tensor_dtype(ext_input(call, "alpha")) == EXT_FLOAT32;
  return ext::with_float_type(ext_type(call, "T"), [&](auto zero) {
    using T = decltype(zero);
    return float_alpha ? ext::pointwise_grad<2, T, T, float, T>(call, prelu_grad{})
                       : ext::pointwise_grad<2, T, T, T, T>(call, prelu_grad{});
  });
}
