/* The ops' declarations, and their CPU kernels. */
#include <ext_tensor/numeric.h>
#include <ext_tensor/pointwise.h>
#include <math.h>

/* A whole op: it broadcasts, takes four dtypes, and runs on the CPU and the GPU. */
EXT_POINTWISE(swiglu, (gate, up), gate / (1 + exp(-gate)) * up)

/* Arguments arrive checked and contiguous, and outputs allocated. */
EXT_INLINE ext_status normalize_rows(ext_dtype dtype, ext_call *call) {
  const void *x = ext_tensor_data(ext_input(call, "x"), dtype);
  void *y = ext_tensor_mutable_data(ext_output(call, "y"), dtype);
  int64_t size = ext_tensor_size(ext_input(call, "x")), width = ext_dim(call, "H");
  float eps = (float)ext_attr_float(call, "eps");

  for (int64_t row = 0; row < size; row += width) {
    float squares = 0;
    for (int64_t i = row; i < row + width; i++) {
      float value = ext_float_at(x, dtype, i);
      squares += value * value;
    }
    float scale = 1 / sqrtf(squares + eps);
    for (int64_t i = row; i < row + width; i++)
      ext_set_float_at(y, dtype, i, ext_float_at(x, dtype, i) * scale);
  }
  return EXT_OK;
}

static ext_status normalize_cpu(ext_call *call) {
  return EXT_DISPATCH_FLOAT(ext_type(call, "T"), normalize_rows, call);
}

ext_kernel normalize_gpu; /* in normalize.cu */

EXT_OP(normalize) = {
    .doc = "Scales each row to a length of one.",
    .inputs = "x: T[..., H]",
    .attrs = "eps: float = 1e-12",
    .outputs = "y: T[..., H]",
    .types = "T: float16 | bfloat16 | float32",
    .cpu = normalize_cpu,
    .gpu = EXT_GPU(normalize_gpu),
};
