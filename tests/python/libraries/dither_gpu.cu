// The GPU kernel of dither.c.
#include <ext_tensor/random.h>

#include <ext_tensor/cuda.cuh>

// A block of three warps takes a row, so that block_max has only 3 of its 32 partial results.
template <class F>
__global__ void dither(const float *x, uint64_t seed, F *codes, float *decoded, float *of_row,
                       float *of_eight) {
  const int64_t i = blockIdx.x * int64_t{96} + threadIdx.x;
  codes[i] = ext::narrow<F>(x[i] + ext_uniform(seed, i, 1));
  decoded[i] = ext::widen(codes[i]);
  const float row = ext::block_max(x[i]), eight = ext::lane_max(x[i], 8);
  if (threadIdx.x == blockIdx.x % 96) of_row[blockIdx.x] = row;  // any thread must have it
  if (threadIdx.x % 8 == blockIdx.x % 8) of_eight[i / 8] = eight;
}

extern "C" ext_status dither_gpu(ext_call *call) {
  const ext_tensor *x = ext_input(call, "x");
  if (ext_tensor_size(x) == 0) return EXT_OK;
  auto floats = [&](const char *name) { return ext::mutable_data<float>(ext_output(call, name)); };
  return ext::with_type<ext_float8_e4m3fn, ext_float8_e5m2>(ext_type(call, "F"), [&](auto zero) {
    dither<<<ext_dim(call, "N"), 96, 0, ext::stream_of(x)>>>(
        ext::data<float>(x), ext_attr_int(call, "seed"),
        ext::mutable_data<decltype(zero)>(ext_output(call, "codes")), floats("decoded"),
        floats("row_max"), floats("eight_max"));
    return EXT_OK;
  });
}
