// RMSNorm on the CPU, for PyTorch's load_inline.
// Only its build is timed, by builds.py, which also defines THREE_FLOATS.
torch::Tensor rms_norm(torch::Tensor x, torch::Tensor weight, double eps) {
  x = x.contiguous();
  weight = weight.contiguous();
  auto y = torch::empty_like(x);
  int64_t width = weight.numel();
  AT_DISPATCH_SWITCH(x.scalar_type(), "rms_norm", THREE_FLOATS([&] {
                       const scalar_t *in = x.data_ptr<scalar_t>(),
                                      *scale = weight.data_ptr<scalar_t>();
                       scalar_t *out = y.data_ptr<scalar_t>();
                       for (int64_t row = 0; row < x.numel(); row += width) {
                         float squares = 0;
                         for (int64_t i = row; i < row + width; i++)
                           squares += float(in[i]) * float(in[i]);
                         float factor = 1 / std::sqrt(squares / width + eps);
                         for (int64_t i = 0; i < width; i++)
                           out[row + i] = float(in[row + i]) * factor * scale[i];
                       }
                     }));
  return y;
}
