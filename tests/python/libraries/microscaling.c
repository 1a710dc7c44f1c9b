/* An op that reads weights in the MXFP4 format: 4-bit floats, of which each 32 share a scale. */
#include "microscaling.h"

static ext_status dequantize_cpu(ext_call *call) {
  const ext_float4_e2m1fn_x2 *pairs = ext_tensor_data(ext_input(call, "q"), EXT_FLOAT4_E2M1FN_X2);
  const ext_float8_e8m0fnu *scales = ext_tensor_data(ext_input(call, "scale"), EXT_FLOAT8_E8M0FNU);
  float *y = ext_tensor_mutable_data(ext_output(call, "y"), EXT_FLOAT32);
  for (int64_t i = 0; i < ext_tensor_size(ext_output(call, "y")); i++)
    y[i] = value_at(pairs, i) * ext_float8_to_float(EXT_FLOAT8_E8M0FNU, scales[i / 32].bits);
  return EXT_OK;
}

ext_kernel dequantize_gpu;

EXT_OP(dequantize) = {
    .inputs = "q: float4_e2m1fn_x2[..., 16 * B], scale: float8_e8m0fnu[..., B]",
    .outputs = "y: float32[..., 32 * B]",
    .cpu = dequantize_cpu,
    .gpu = EXT_GPU(dequantize_gpu),
};
