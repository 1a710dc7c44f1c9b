// The kernel of column_sums.h.
#include <ext_tensor/detail/convert.h>

#include <ext_tensor/cuda.cuh>

#include "rows/column_sums.h"

namespace {

constexpr int threads = 1024;
constexpr int in_flight = 8;  // loads that a thread issues together; most have no more to make

// Threads along x take neighbouring columns, and those along y share the rows. Their sums then meet
// in a tree reduction, in shared memory. The grid's y is the target.
template <class T>
__global__ void __launch_bounds__(threads)
    add_up_columns(const __grid_constant__ column_sums_params params) {
  __shared__ T thread_sums[threads];
  const auto &target = params.targets[blockIdx.y];
  const int64_t column = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  const T *partial = static_cast<const T *>(target.partial) + column;
  T sum = 0;
  for (int64_t row = threadIdx.y; column < params.columns && row < params.rows;
       row += in_flight * blockDim.y) {
    T batch_sum = 0;
#pragma unroll
    for (int i = 0; i < in_flight; i++) {
      const int64_t at = row + i * blockDim.y;
      batch_sum += at < params.rows ? partial[at * params.columns] : 0;
    }
    sum += batch_sum;
  }
  T *own = thread_sums + threadIdx.y * blockDim.x + threadIdx.x;
  *own = sum;
  for (int distance = blockDim.y / 2; distance > 0; distance /= 2) {
    __syncthreads();
    if (threadIdx.y < distance) *own = sum += own[distance * blockDim.x];
  }
  if (threadIdx.y != 0 || column >= params.columns) return;
  char *to = static_cast<char *>(target.sums) + column * ext_element_size_(target.dtype);
  ext_cast_element_(target.dtype, to, ext::dtype_of<T>, &sum);
}

}  // namespace

void launch_column_sums(const column_sums_params *params, void *stream) {
  constexpr int max_depth = threads / 16;  // leaves 16 columns: two 32-byte sectors of floats
  int depth = 1;
  while (depth < max_depth && depth * in_flight < params->rows) depth *= 2;
  const dim3 block(threads / ext_max(depth, 4), depth);
  const dim3 grid(ext_ceil_div(params->columns, block.x), params->count);
  const auto kernel =
      params->computing == EXT_FLOAT32 ? add_up_columns<float> : add_up_columns<double>;
  kernel<<<grid, block, 0, static_cast<cudaStream_t>(stream)>>>(*params);
}
