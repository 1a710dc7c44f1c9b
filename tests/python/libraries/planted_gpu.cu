// Ops whose CPU kernel is right, and whose GPU kernel has one bug for `ext-tensor check` to find.
#include <ext_tensor/cuda.cuh>

namespace {

ext_status double_cpu(ext_call *call) {
  const float *x = ext::data<float>(ext_input(call, "x"));
  float *y = ext::mutable_data<float>(ext_output(call, "y"));
  for (int64_t i = 0; i < ext_dim(call, "N"); i++) y[i] = 2 * x[i];
  return EXT_OK;
}

enum bug { NONE, NO_GUARD, WRONG_FACTOR, ONE_BLOCK, ASSUMES_ALIGNMENT, EMPTY_LAUNCH, NO_STREAM };

__global__ void double_values(bug b, const float *x, float *y, int64_t n) {
  int64_t i = blockIdx.x * blockDim.x + threadIdx.x;
  if (b == ASSUMES_ALIGNMENT && i / 4 < n / 4) {
    float4 four = reinterpret_cast<const float4 *>(x)[i / 4];
    if (i % 4 == 0)
      reinterpret_cast<float4 *>(y)[i / 4] = {2 * four.x, 2 * four.y, 2 * four.z, 2 * four.w};
  } else if (i < n || b == NO_GUARD) {
    y[i] = (b == WRONG_FACTOR ? 2.01F : 2) * x[i];
  }
}

template <bug B>
ext_status double_gpu(ext_call *call) {
  const ext_tensor *x = ext_input(call, "x");
  int64_t n = ext_dim(call, "N");
  if (n == 0 && B != EMPTY_LAUNCH) return EXT_OK;
  double_values<<<B == ONE_BLOCK ? 1 : ext_ceil_div(n, 64), 64, 0,
                  B == NO_STREAM ? nullptr : ext::stream_of(x)>>>(
      B, ext::data<float>(x), ext::mutable_data<float>(ext_output(call, "y")), n);
  return EXT_OK;
}

}  // namespace

#define PLANT(name, bug)                      \
  EXT_OP(name) = {.inputs = "x: float32[N]",  \
                  .outputs = "y: float32[N]", \
                  .cpu = double_cpu,          \
                  .gpu = double_gpu<bug>}

PLANT(fine, NONE);
PLANT(has_no_guard, NO_GUARD);
PLANT(has_a_wrong_factor, WRONG_FACTOR);
PLANT(launches_one_block, ONE_BLOCK);
PLANT(assumes_alignment, ASSUMES_ALIGNMENT);
PLANT(launches_no_blocks, EMPTY_LAUNCH);
PLANT(ignores_the_stream, NO_STREAM);
