// prelu on the GPU.
#include <ext_tensor/pointwise.cuh>

namespace {

// One element. Real is float or double: a 16-bit float arrives as a float.
struct prelu {
  template <class Real, class Alpha>
  __device__ Real operator()(Real x, Alpha alpha) const {
    return x > 0 ? x : alpha * x;
  }
};

}  // namespace

extern "C" ext_status prelu_gpu(ext_call *call) {
  bool alpha_is_float = ext_tensor_dtype(ext_input(call, "alpha")) == EXT_FLOAT32;
  // with_float_type turns the dtype into a C++ type, by calling the lambda with a zero of that
  // type.
  return ext::with_float_type(ext_tensor_dtype(ext_output(call, "y")), [&](auto zero) {
    using T = decltype(zero);
    // The template arguments are the element types of y, x and alpha.
    return alpha_is_float ? ext::pointwise<T, T, float>(call, prelu{})
                          : ext::pointwise<T, T, T>(call, prelu{});
  });
}
