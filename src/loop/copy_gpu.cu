// The GPU side of loop_copy: the pointwise kernel with an identity functor, for each element size.
#include <ext_tensor/pointwise.cuh>

namespace {

struct identity {
  template <class T>
  __device__ T operator()(T value) const {
    return value;
  }
};

template <class T>
void copy_as(const ext_loop_piece *piece) {
  identity functor;
  ext::loop::launch<identity, T, T>(piece, &functor);
}

}  // namespace

extern "C" void launch_copy(const ext_loop_piece *piece, const void *element_size) {
  switch (*static_cast<const int *>(element_size)) {
    case 1: return copy_as<uint8_t>(piece);
    case 2: return copy_as<uint16_t>(piece);
    case 4: return copy_as<uint32_t>(piece);
    case 8: return copy_as<uint64_t>(piece);
    default: return copy_as<ext_complex128>(piece);
  }
}
