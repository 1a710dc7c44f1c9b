#include <ext_tensor/cuda.cuh>

// A block takes a row.
template <class T>
__global__ void normalise(const T *x, const T *weight, T *y, int64_t width, float eps) {
  x += blockIdx.x * width;
  y += blockIdx.x * width;
  float squares = 0;
  for (int64_t i = threadIdx.x; i < width; i += blockDim.x)
    squares += ext::widen(x[i]) * ext::widen(x[i]);
  float factor = rsqrtf(ext::block_sum(squares) / width + eps);
  for (int64_t i = threadIdx.x; i < width; i += blockDim.x)
    y[i] = ext::narrow<T>(ext::widen(x[i]) * factor * ext::widen(weight[i]));
}

extern "C" ext_status rms_norm_gpu(ext_call *call) {
  const ext_tensor *x = ext_input(call, "x");
  if (ext_tensor_size(x) == 0) return EXT_OK;
  int64_t width = ext_dim(call, "H"), rows = ext_tensor_size(x) / width;
  if (rows > INT32_MAX) return ext_fail(EXT_INVALID_ARGUMENT, "x has 2^31 rows or more");
  return ext::with_type<ext_float16, ext_bfloat16, float>(ext_type(call, "T"), [&](auto zero) {
    using T = decltype(zero);
    normalise<<<rows, 256, 0, ext::stream_of(x)>>>(
        ext::data<T>(x), ext::data<T>(ext_input(call, "weight")),
        ext::mutable_data<T>(ext_output(call, "y")), width, ext_attr_float(call, "eps"));
    return EXT_OK;
  });
}
