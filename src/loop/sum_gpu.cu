#include "loop/sum.h"

namespace {

constexpr int block_threads = 256;

template <class T>
__global__ void add_pieces(sum_pass pass) {
  int64_t index = int64_t{blockIdx.x} * block_threads + threadIdx.x;
  if (index >= pass.rows * pass.width) return;
  int64_t column = index % pass.width;
  const T *row = static_cast<const T *>(pass.in) + index / pass.width * pass.length;
  T sum = row[column];
#pragma unroll
  for (int k = 1; k < SUM_FAN; k++) {
    int64_t at = column + k * pass.width;
    sum += at < pass.length ? row[at] : -T{};  // adding -0 changes no bit
  }
  static_cast<T *>(pass.out)[index] = sum;
}

}  // namespace

void sum_launch(const sum_pass *pass, void *stream) {
  auto kernel = pass->dtype == EXT_FLOAT32 ? add_pieces<float> : add_pieces<double>;
  kernel<<<ext_ceil_div(pass->rows * pass->width, block_threads), block_threads, 0,
           static_cast<cudaStream_t>(stream)>>>(*pass);
}
