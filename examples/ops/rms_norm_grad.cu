// rms_norm_grad.c has the formulas.
#include <ext_tensor/cuda.cuh>

using ext::widen;

// A block takes a row, and leaves its r for the next kernel.
template <class T>
__global__ void along_rows(const T *x, const T *weight, const T *y_grad, T *x_grad, float *rs,
                           int64_t width, float eps) {
  int64_t row = blockIdx.x * width;
  float squares = 0, products = 0;
  for (int64_t i = threadIdx.x; i < width; i += blockDim.x) {
    squares += widen(x[row + i]) * widen(x[row + i]);
    products += widen(x[row + i]) * widen(y_grad[row + i]) * widen(weight[i]);
  }
  float r = rsqrtf(ext::block_sum(squares) / width + eps);
  float slope = r * r * ext::block_sum(products) / width;
  if (threadIdx.x == 0) rs[blockIdx.x] = r;
  for (int64_t i = threadIdx.x; x_grad && i < width; i += blockDim.x) {
    float g = widen(y_grad[row + i]) * widen(weight[i]);
    x_grad[row + i] = ext::narrow<T>(r * (g - widen(x[row + i]) * slope));
  }
}

// A block takes 32 columns, and each warp every 32nd row. Atomics would add in a varying order.
template <class T>
__global__ void down_columns(const T *x, const T *y_grad, const float *rs, T *weight_grad,
                             int64_t rows, int64_t width) {
  __shared__ float sums[32][32];
  int64_t column = blockIdx.x * int64_t{32} + threadIdx.x;
  float sum = 0;
  for (int64_t row = threadIdx.y; column < width && row < rows; row += 32)
    sum += widen(y_grad[row * width + column]) * widen(x[row * width + column]) * rs[row];
  sums[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y != 0 || column >= width) return;
  for (int warp = 1; warp < 32; warp++) sum += sums[warp][threadIdx.x];
  weight_grad[column] = ext::narrow<T>(sum);
}

extern "C" ext_status rms_norm_grad_gpu(ext_call *call) {
  const ext_tensor *x = ext_input(call, "x"), *y_grad = ext_input(call, "y_grad");
  int64_t width = ext_dim(call, "H");
  if (width == 0) return EXT_OK;
  int64_t rows = ext_tensor_size(x) / width;
  if (rows > INT32_MAX) return ext_fail(EXT_INVALID_ARGUMENT, "x has 2^31 rows or more");
  auto *rs = static_cast<float *>(ext_scratch(call, rows * sizeof(float)));
  if (!rs) return ext_last_status();

  return ext::with_type<ext_float16, ext_bfloat16, float>(ext_type(call, "T"), [&](auto zero) {
    using T = decltype(zero);
    if (rows > 0) {
      along_rows<<<rows, 256, 0, ext::stream_of(x)>>>(
          ext::data<T>(x), ext::data<T>(ext_input(call, "weight")), ext::data<T>(y_grad),
          ext::mutable_data<T>(ext_output(call, "x_grad")), rs, width, ext_attr_float(call, "eps"));
    }
    if (T *weight_grad = ext::mutable_data<T>(ext_output(call, "weight_grad"))) {
      down_columns<<<ext_ceil_div(width, 32), dim3(32, 32), 0, ext::stream_of(x)>>>(
          ext::data<T>(x), ext::data<T>(y_grad), rs, weight_grad, rows, width);
    }
    return EXT_OK;
  });
}
