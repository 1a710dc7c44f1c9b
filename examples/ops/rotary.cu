#include <ext_tensor/cuda.cuh>

#include "rotary.h"

// One launch serves both tensors.
__global__ void rotate(rotation q, rotation k) {
  int64_t pair = blockIdx.x * int64_t{blockDim.x} + threadIdx.x;
  if (pair < q.pairs) rotate_pair(&q, pair);
  if (pair < k.pairs) rotate_pair(&k, pair);
}

extern "C" ext_status rotary_gpu(ext_call *call) {
  rotation q = rotation_of(call, "q"), k = rotation_of(call, "k");
  int64_t blocks = ext_ceil_div(ext_max(q.pairs, k.pairs), 256);
  if (blocks > 0) rotate<<<blocks, 256, 0, ext::stream_of(ext_input(call, "q"))>>>(q, k);
  return EXT_OK;
}
