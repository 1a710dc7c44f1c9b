// The GPU's kernel for microscaling.c.
#include <ext_tensor/cuda.cuh>

#include "microscaling.h"

// A block takes the 32 values that share a scale.
__global__ void dequantize(const ext_float4_e2m1fn_x2 *pairs, const ext_float8_e8m0fnu *scales,
                           float *y) {
  const int64_t i = blockIdx.x * int64_t{32} + threadIdx.x;
  y[i] = value_at(pairs, i) * ext::widen(scales[blockIdx.x]);
}

extern "C" ext_status dequantize_gpu(ext_call *call) {
  const ext_tensor *scale = ext_input(call, "scale");
  if (ext_tensor_size(scale) == 0) return EXT_OK;
  dequantize<<<ext_tensor_size(scale), 32, 0, ext::stream_of(scale)>>>(
      ext::data<ext_float4_e2m1fn_x2>(ext_input(call, "q")), ext::data<ext_float8_e8m0fnu>(scale),
      ext::mutable_data<float>(ext_output(call, "y")));
  return EXT_OK;
}
