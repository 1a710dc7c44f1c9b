/* The kernel of lanes.c. It gives the number of floats in a vector of its instruction set. */
#include <ext_tensor/simd.h>

ext_status EXT_ISA_NAME(lanes_cpu)(ext_call *call) {
  *(int64_t *)ext_tensor_mutable_data(ext_output(call, "y"), EXT_INT64) = EXT_F32_LANES;
  return EXT_OK;
}
