#include <ext_tensor/detail/convert.h>

#include <ext_tensor/cuda.cuh>

#include "rows/add_up.h"

namespace {

constexpr int threads = 1024;
constexpr int in_flight = 8;  // loads of one thread, which is about all that it has to make

// Threads along x take neighbouring columns, and those along y share the rows.
template <class T>
__global__ void __launch_bounds__(threads) add_up(const __grid_constant__ add_up_job job) {
  __shared__ T shares[threads];
  const auto &target = job.targets[blockIdx.y];
  const int64_t column = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  const T *partial = static_cast<const T *>(target.partial) + column;
  T sum = 0;
  for (int64_t row = threadIdx.y; column < job.columns && row < job.rows;
       row += in_flight * blockDim.y) {
    T some = 0;
#pragma unroll
    for (int i = 0; i < in_flight; i++) {
      const int64_t at = row + i * blockDim.y;
      some += at < job.rows ? partial[at * job.columns] : 0;
    }
    sum += some;
  }
  T *own = shares + threadIdx.y * blockDim.x + threadIdx.x;
  *own = sum;
  for (int half = blockDim.y / 2; half > 0; half /= 2) {
    __syncthreads();
    if (threadIdx.y < half) *own = sum += own[half * blockDim.x];
  }
  if (threadIdx.y != 0 || column >= job.columns) return;
  char *to = static_cast<char *>(target.sums) + column * ext_element_size_(target.dtype);
  ext_cast_element_(target.dtype, to, ext::dtype_of<T>, &sum);
}

}  // namespace

void launch_add_up(const add_up_job *job, void *stream) {
  constexpr int deepest = threads / 16;  // which leaves two sectors of each row
  int depth = 1;
  while (depth < deepest && depth * in_flight < job->rows) depth *= 2;
  const dim3 block(threads / ext_max(depth, 4), depth);
  const dim3 grid(ext_ceil_div(job->columns, block.x), job->count);
  const auto kernel = job->computing == EXT_FLOAT32 ? add_up<float> : add_up<double>;
  kernel<<<grid, block, 0, static_cast<cudaStream_t>(stream)>>>(*job);
}
