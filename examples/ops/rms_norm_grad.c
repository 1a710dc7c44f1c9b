/* With r = 1 / sqrt(mean(x^2) + eps) for each row, and g = y_grad * weight:
 *
 *   x_grad = r * (g - x * r^2 * mean(g * x))
 *   weight_grad = the sum over the rows of y_grad * x * r
 */
#include <ext_tensor/numeric.h>
#include <math.h>

EXT_INLINE ext_status differentiate(ext_dtype dtype, ext_call *call) {
  const void *x = ext_tensor_data(ext_input(call, "x"), dtype);
  const void *weight = ext_tensor_data(ext_input(call, "weight"), dtype);
  const void *y_grad = ext_tensor_data(ext_input(call, "y_grad"), dtype);
  ext_tensor *of_x = ext_output(call, "x_grad"), *of_weight = ext_output(call, "weight_grad");
  void *x_grad = of_x ? ext_tensor_mutable_data(of_x, dtype) : NULL;
  void *weight_grad = of_weight ? ext_tensor_mutable_data(of_weight, dtype) : NULL;
  int64_t width = ext_dim(call, "H"), size = ext_tensor_size(ext_input(call, "x"));
  double eps = ext_attr_float(call, "eps");

  double *sums = ext_scratch(call, (size_t)width * sizeof *sums);
  if (!sums) return ext_last_status();
  memset(sums, 0, (size_t)width * sizeof *sums);
  for (int64_t row = 0; row < size; row += width) {
    double squares = 0, products = 0;
    for (int64_t i = 0; i < width; i++) {
      double value = ext_float_at(x, dtype, row + i);
      squares += value * value;
      products += value * ext_float_at(y_grad, dtype, row + i) * ext_float_at(weight, dtype, i);
    }
    double r = 1 / sqrt(squares / (double)width + eps), slope = r * r * products / (double)width;
    for (int64_t i = 0; i < width; i++) {
      double value = ext_float_at(x, dtype, row + i), grad = ext_float_at(y_grad, dtype, row + i);
      double g = grad * ext_float_at(weight, dtype, i);
      if (x_grad) ext_set_float_at(x_grad, dtype, row + i, (float)(r * (g - value * slope)));
      sums[i] += grad * value * r;
    }
  }
  for (int64_t i = 0; weight_grad && i < width; i++)
    ext_set_float_at(weight_grad, dtype, i, (float)sums[i]);
  return EXT_OK;
}

static ext_status rms_norm_grad_cpu(ext_call *call) {
  return EXT_DISPATCH_FLOAT(ext_type(call, "T"), differentiate, call);
}

ext_kernel rms_norm_grad_gpu;

EXT_OP(rms_norm_grad) = {
    .inputs = "x: T[..., H], weight: T[H], y_grad: T[..., H]",
    .attrs = "eps: float = 1e-6",
    .outputs = "x_grad: optional T[..., H], weight_grad: optional T[H]",
    .types = "T: float16 | bfloat16 | float32",
    .cpu = rms_norm_grad_cpu,
    .gpu = EXT_GPU(rms_norm_grad_gpu),
};
