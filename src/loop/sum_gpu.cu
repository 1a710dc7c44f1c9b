// The later passes of a gradient's sum on the GPU: the gradient kernel, with partial sums as terms.
#include <ext_tensor/pointwise_grad.cuh>

namespace {

struct identity {
  template <class T>
  __device__ T operator()(int, T partial_sum) const {
    return partial_sum;
  }
};

template <class T>
void sum_as(const ext_gradient_piece *piece) {
  identity functor;
  ext::loop::launch_gradient<identity, 1, T, T>(piece, &functor);
}

}  // namespace

extern "C" void launch_partial_sums(const ext_gradient_piece *piece, const void *dtype) {
  switch (*static_cast<const ext_dtype *>(dtype)) {
    case EXT_FLOAT32: return sum_as<float>(piece);
    case EXT_FLOAT64: return sum_as<double>(piece);
    case EXT_COMPLEX64: return sum_as<ext_complex64>(piece);
    default: return sum_as<ext_complex128>(piece);
  }
}
