/* An op that uses the kernels' helpers for float8, random numbers and maxima. */
#include <ext_tensor/random.h>
#include <math.h>

static float largest_of(const float *values, int count) {
  float largest = values[0];
  for (int i = 1; i < count; i++)
    largest = values[i] > largest || isnan(values[i]) ? values[i] : largest;
  return largest;
}

static ext_status dither_cpu(ext_call *call) {
  ext_dtype dtype = ext_type(call, "F");
  const float *x = ext_tensor_data(ext_input(call, "x"), EXT_FLOAT32);
  uint8_t *codes = ext_tensor_mutable_data(ext_output(call, "codes"), dtype);
  float *decoded = ext_tensor_mutable_data(ext_output(call, "decoded"), EXT_FLOAT32);
  float *of_row = ext_tensor_mutable_data(ext_output(call, "row_max"), EXT_FLOAT32);
  float *of_eight = ext_tensor_mutable_data(ext_output(call, "eight_max"), EXT_FLOAT32);
  int64_t seed = ext_attr_int(call, "seed"), size = ext_tensor_size(ext_input(call, "x"));
  for (int64_t i = 0; i < size; i++) {
    codes[i] = ext_float8_from_float(dtype, x[i] + ext_uniform(seed, i, 1));
    decoded[i] = ext_float8_to_float(dtype, codes[i]);
    if (i % 96 == 0) of_row[i / 96] = largest_of(&x[i], 96);
    if (i % 8 == 0) of_eight[i / 8] = largest_of(&x[i], 8);
  }
  return EXT_OK;
}

ext_kernel dither_gpu;

EXT_OP(dither) = {
    .doc = "Rounds x plus noise to float8. Also gives the largest of each row, and of each eight.",
    .inputs = "x: float32[N, 96]",
    .attrs = "seed: int, dtype: F",
    .outputs =
        "codes: F[N, 96], decoded: float32[N, 96], row_max: float32[N], eight_max: float32[N, 12]",
    .types = "F: float8_e4m3fn | float8_e5m2",
    .cpu = dither_cpu,
    .gpu = EXT_GPU(dither_gpu),
};
