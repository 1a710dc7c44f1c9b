#include <ext_tensor/numeric.h>
#include <math.h>

typedef struct job {
  ext_dtype dtype;
  const void *x, *weight;
  void *y;
  int64_t width;
  double eps;
} job;

EXT_INLINE ext_status normalise(ext_dtype dtype, job j, int64_t begin, int64_t end) {
  for (int64_t row = begin * j.width; row < end * j.width; row += j.width) {
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (int64_t i = 0; i < j.width; i++) squares += powf(ext_float_at(j.x, dtype, row + i), 2);
    float factor = (float)(1 / sqrt(squares / (double)j.width + j.eps));
    for (int64_t i = 0; i < j.width; i++) {
      float value = ext_float_at(j.x, dtype, row + i) * factor * ext_float_at(j.weight, dtype, i);
      ext_set_float_at(j.y, dtype, row + i, value);
    }
  }
  return EXT_OK;
}

static ext_status normalise_rows(int64_t begin, int64_t end, void *context) {
  const job *j = context;
  return EXT_DISPATCH_FLOAT(j->dtype, normalise, *j, begin, end);
}

static ext_status rms_norm_cpu(ext_call *call) {
  const ext_tensor *x = ext_input(call, "x");
  if (ext_tensor_size(x) == 0) return EXT_OK;
  ext_dtype dtype = ext_type(call, "T");
  job j = {.dtype = dtype,
           .x = ext_tensor_data(x, dtype),
           .weight = ext_tensor_data(ext_input(call, "weight"), dtype),
           .y = ext_tensor_mutable_data(ext_output(call, "y"), dtype),
           .width = ext_dim(call, "H"),
           .eps = ext_attr_float(call, "eps")};
  int64_t rows = ext_tensor_size(x) / j.width, rows_worth_a_thread = 16384 / j.width;
  return ext_parallel_for(rows, rows_worth_a_thread, normalise_rows, &j);
}

ext_kernel rms_norm_gpu;

EXT_OP(rms_norm) = {
    .doc = "Divides each row by its root mean square.",
    .inputs = "x: T[..., H], weight: T[H]",
    .attrs = "eps: float = 1e-6",
    .outputs = "y: T[..., H]",
    .types = "T: float16 | bfloat16 | float32",
    .cpu = rms_norm_cpu,
    .gpu = EXT_GPU(rms_norm_gpu),
};
