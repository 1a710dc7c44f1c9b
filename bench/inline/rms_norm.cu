// RMSNorm with a warp for each row, for PyTorch's load_inline.
// Only its build is timed, by builds.py, which also defines THREE_FLOATS.
template <class T>
__global__ void normalise(const T *x, const T *weight, T *y, int64_t width, float eps) {
  x += blockIdx.x * width;
  y += blockIdx.x * width;
  float squares = 0;
  for (int64_t i = threadIdx.x; i < width; i += 32) squares += float(x[i]) * float(x[i]);
  for (int distance = 16; distance > 0; distance /= 2)
    squares += __shfl_xor_sync(~0U, squares, distance);
  float factor = rsqrtf(squares / width + eps);
  for (int64_t i = threadIdx.x; i < width; i += 32) y[i] = float(x[i]) * factor * float(weight[i]);
}

torch::Tensor rms_norm(torch::Tensor x, torch::Tensor weight, double eps) {
  auto y = torch::empty_like(x);
  AT_DISPATCH_SWITCH(x.scalar_type(), "rms_norm", THREE_FLOATS([&] {
                       normalise<<<x.numel() / weight.numel(), 32>>>(
                           x.data_ptr<scalar_t>(), weight.data_ptr<scalar_t>(),
                           y.data_ptr<scalar_t>(), weight.numel(), eps);
                     }));
  return y;
}
