// Internal: the end of a kernel that sums over rows, as for a weight's gradient.
//
// Each thread has summed its own columns over all its rows, in registers. Here the groups of a
// block add theirs together through shared memory, and the block writes one row of partial sums.
// The library then adds up the blocks' rows, in src/rows/operands.c.
#ifndef EXT_TENSOR_DETAIL_ROWS_COLUMN_SUMS_CUH
#define EXT_TENSOR_DETAIL_ROWS_COLUMN_SUMS_CUH

#include <ext_tensor/detail/rows_thread.cuh>

namespace ext::rows {

// Writes the block's partial sums of one output. Shared memory holds a row of sums for each group,
// and then each group's shift.
template <class Thread, class Value>
__device__ __forceinline__ void write_column_sums(Thread &self, Value value) {
  using real = typename Thread::real;
  constexpr int N = Thread::N, K = Thread::K;
  const operand &tensor = self.params.operands[Value::index];
  const int id = threadIdx.y * blockDim.x + threadIdx.x, threads = blockDim.x * blockDim.y;
  const int group_columns = K * N * blockDim.x;
  real *staged = reinterpret_cast<real *>(self.shared);
  int *shifts = reinterpret_cast<int *>(staged + group_columns * blockDim.y);
  __syncthreads();
#pragma unroll
  for (int j = 0; j < K; j++) {
    const uint32_t mask = self.column_of(j) < self.part_end ? self.mask_of(self.column_of(j)) : 0;
    real sums[N];
#pragma unroll
    for (int i = 0; i < N; i++) sums[i] = mask >> i & 1 ? self.state_of(value).sums[j][i] : 0;
    pack<real, N>::from(sums).store(staged + threadIdx.y * group_columns + threadIdx.x * N +
                                    self.column_of(j));
  }
  if (threadIdx.x == 0) shifts[threadIdx.y] = self.shift;
  __syncthreads();

  const int64_t block_row = int64_t{self.segment} * self.params.chunks + self.chunk;
  real *to = static_cast<real *>(tensor.data);
  if (tensor.step == 0) {  // all columns add to one sum
    real sum = 0;
    for (int at = id; at < group_columns * blockDim.y; at += threads) sum += staged[at];
    __syncthreads();
    staged[id] = sum;
    __syncthreads();
    if (id >= 32) return;
    for (int at = id + 32; at < threads; at += 32) sum += staged[at];
    sum = lane_sum(sum);
    if (id == 0) to[block_row * self.params.parts + self.part] = sum;
    return;
  }
  // Where a row has several parts, a block has just one group, whose shift moves the part's ends.
  const int64_t start = int64_t{self.part} * self.params.part_length;
  const int own_end =
      ext_max(ext_min(self.params.width - start, self.params.part_length - shifts[0]), -N);
  for (int column = id - (self.part ? shifts[0] : 0); column < own_end; column += threads) {
    real sum = 0;
    for (int group = 0; group < blockDim.y; group++)
      sum += staged[group * group_columns + column + (Thread::shifts_packs ? shifts[group] : 0)];
    to[block_row * self.params.width + start + column] = sum;
  }
}

}  // namespace ext::rows

#endif
