// SwiGLU with a thread for each element, for PyTorch's load_inline.
// Only its build is timed, by builds.py, which also defines THREE_FLOATS.
template <class T>
__global__ void apply(const T *gate, const T *up, T *y, int64_t size) {
  int64_t i = blockIdx.x * int64_t{blockDim.x} + threadIdx.x;
  if (i < size) y[i] = float(gate[i]) / (1 + expf(-float(gate[i]))) * float(up[i]);
}

torch::Tensor swiglu(torch::Tensor gate, torch::Tensor up) {
  auto y = torch::empty_like(gate);
  AT_DISPATCH_SWITCH(gate.scalar_type(), "swiglu", THREE_FLOATS([&] {
                       apply<<<(y.numel() + 255) / 256, 256>>>(gate.data_ptr<scalar_t>(),
                                                               up.data_ptr<scalar_t>(),
                                                               y.data_ptr<scalar_t>(), y.numel());
                     }));
  return y;
}
