// The GPU kernel of quantized_elementwise.
#include <ext_tensor/pointwise.cuh>

#include "arithmetic.h"
#include "with_fn.cuh"

namespace {

__device__ float to_float(int8_t value) { return int16_to_float(value); }
__device__ float to_float(float value) { return value; }

template <binary_fn Fn>
struct apply {
  quantized_scales scales;

  template <class Y>
  __device__ int8_t operator()(int8_t x, Y y) const {
    return apply_quantized(Fn, scales, to_float(x), to_float(y));
  }
};

}  // namespace

ext_status quantized_gpu(ext_call *call, binary_fn fn, quantized_scales scales) {
  bool y_is_float = ext_tensor_dtype(ext_input(call, "y")) == EXT_FLOAT32;
  return with_fn(fn, [&](auto constant) {
    apply<constant()> functor{scales};
    return y_is_float ? ext::pointwise<int8_t, int8_t, float>(call, functor)
                      : ext::pointwise<int8_t, int8_t, int8_t>(call, functor);
  });
}
