#include <ext_tensor/pointwise.cuh>

namespace {

struct prelu_grad {
  bool of_alpha;

  template <class Real, class Alpha>
  __device__ Real operator()(Real x, Alpha alpha, Real y_grad) const {
    if (of_alpha) return x > 0 ? 0 : x * y_grad;
    return x > 0 ? y_grad : alpha * y_grad;
  }
};

template <class T, class Alpha>
ext_status run(ext_call *call) {
  EXT_TRY((ext::pointwise_grad<T, T, Alpha, T>(call, 0, prelu_grad{false})));
  return ext::pointwise_grad<T, T, Alpha, T>(call, 1, prelu_grad{true});
}

}  // namespace

extern "C" ext_status prelu_grad_gpu(ext_call *call) {
  bool float_alpha = ext_tensor_dtype(ext_input(call, "alpha")) == EXT_FLOAT32;
  return ext::with_float_type(ext_type(call, "T"), [&](auto zero) {
    using T = decltype(zero);
    return float_alpha ? run<T, float>(call) : run<T, T>(call);
  });
}
