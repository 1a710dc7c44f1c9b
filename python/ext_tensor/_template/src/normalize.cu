// The GPU kernel of normalize. A block takes a row at a time.
#include <ext_tensor/cuda.cuh>

namespace {

constexpr int block_size = 256;
constexpr int64_t max_blocks = 1 << 16;  // enough to fill any GPU

template <class T>
__global__ void normalize_rows(const T *x, T *y, int64_t size, int64_t width, float eps) {
  for (int64_t row = blockIdx.x * width; row < size; row += gridDim.x * width) {
    float squares = 0;
    for (int64_t i = row + threadIdx.x; i < row + width; i += block_size) {
      float value = ext::widen(x[i]);
      squares += value * value;
    }
    float scale = 1 / sqrtf(ext::block_sum(squares) + eps);
    for (int64_t i = row + threadIdx.x; i < row + width; i += block_size)
      y[i] = ext::narrow<T>(ext::widen(x[i]) * scale);
  }
}

}  // namespace

extern "C" ext_status normalize_gpu(ext_call *call) {
  const ext_tensor *x = ext_input(call, "x");
  ext_tensor *y = ext_output(call, "y");
  int64_t size = ext_tensor_size(x), width = ext_dim(call, "H");
  float eps = ext_attr_float(call, "eps");
  if (size == 0) return EXT_OK;  // CUDA refuses a launch of no blocks

  int blocks = ext_min(size / width, max_blocks);
  return ext::with_type<ext_float16, ext_bfloat16, float>(ext_type(call, "T"), [&](auto zero) {
    using T = decltype(zero);
    normalize_rows<<<blocks, block_size, 0, ext::stream_of(x)>>>(
        ext::data<T>(x), ext::mutable_data<T>(y), size, width, eps);
    return EXT_OK;
  });
}
