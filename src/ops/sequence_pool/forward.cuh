// What the two forward kernels, of pool_gpu.cu and direct_gpu.cu, share: their slow path for bad
// offsets, their second pass, and the launch of both passes.
#pragma once

#include "combine_partials.cuh"
#include "partition.cuh"

// The largest sequence that the slow path pools. One thread reads it in some milliseconds.
constexpr int max_slow_path_elements = 1 << 16;

// Stores one column of y, divided if the pool type asks for that.
template <class T>
__device__ void store_result(T *to, double sum, pool_kind type, int64_t length) {
  ext::computing<T> result[] = {static_cast<ext::computing<T>>(sum)};
  divide(result, type, static_cast<ext::computing<T>>(length));
  *to = ext::narrow<T>(result[0]);
}

// Returns whether the block has no partition, as can happen in the last rounds of a concat. If so,
// it tells the second pass that there is nothing to combine.
__device__ inline bool skip_idle_block(const common_params &params, const block_work &work) {
  if (work.partition < work.slot.partitions) return false;
  if (threadIdx.x == 0 && params.crossings) params.crossings[blockIdx.x] = {};
  return true;
}

// The slow path, for a block that met bad offsets. It reports them, and pools each sequence whose
// own two offsets are valid, with one thread for each. The other sequences, and any that are too
// large, get NaN.
template <class T>
__device__ void pool_among_bad_offsets(const block_partition &path) {
  const common_params &params = path.params;
  const planned_slot &slot = path.slot;
  path.report_bad_offsets();
  for (int c = threadIdx.x; c < path.columns && slot.partitions > 1; c += block_threads) {
    for (int goes_on = 0; goes_on < 2; goes_on++)
      partial_row<ext::computing<T>>(params, slot, path.partition, goes_on)[path.first_column + c] =
          NAN;
  }
#pragma unroll 1
  for (int64_t i = threadIdx.x; i < path.ending_sequences; i += block_threads) {
    int64_t sequence = path.first_sequence + i;
    int64_t begin = offset_at(&slot, sequence), end = offset_at(&slot, sequence + 1);
    bool is_pooled = is_valid_sequence(&slot, params.sequences, sequence, begin, end) &&
                     end - begin <= max_slow_path_elements / ext_max(path.columns, 1);
    int length = is_pooled ? end - begin : 0;
#pragma unroll 1
    for (int64_t c = path.first_column; c < path.first_column + path.columns; c++) {
      double sum = length > 0 ? neutral<double>(slot.type) : is_pooled ? params.pad_value : NAN;
#pragma unroll 1
      for (int64_t row = begin; row < begin + length; row++) {
        const T *x = row_of<T>(slot, row);
        sum = combine<double>(slot.type, sum, x ? ext::widen(x[c]) * weight_of<T>(slot, row) : NAN);
      }
      store_result(y_row<T>(params, slot, sequence) + c, sum, slot.type, max(length, 1));
    }
  }
}

// The Combiner of a pool; see combine_partials.cuh. It works in double, since there is no limit to
// the number of partial results.
template <class T>
struct pool_combiner {
  using partial = ext::computing<T>;
  using accumulator = double;
  const common_params &params;
  const planned_slot &slot;

  __device__ accumulator neutral() const { return ::neutral<accumulator>(slot.type); }
  __device__ accumulator from_partial(partial value, uint32_t) const { return value; }
  __device__ void add(accumulator &sum, accumulator other) const {
    sum = combine(slot.type, sum, other);
  }
  __device__ void finish(const crossing_sequence &crossing, int64_t column, accumulator sum) const {
    store_result(y_row<T>(params, slot, crossing.sequence) + column, sum, slot.type,
                 crossing.length);
  }
};

template <class T, int Capacity>
__global__ void __launch_bounds__(block_threads)
    combine_pool_partials(const __grid_constant__ pool_params<Capacity> params) {
  wait_for_previous_kernel();
  const crossing_sequence crossing = params.crossings[blockIdx.x];
  if (crossing.first_partition == crossing.last_partition) return;
  const block_work work = params.find_work();
  combine_partials(params, work, crossing, pool_combiner<T>{params, work.slot});
}

// Launches a pool's first pass, and then its second if there can be partial results.
template <class T, int Capacity>
ext_status launch_pool(void (*kernel)(pool_params<Capacity>), const pool_params<Capacity> &params,
                       void *stream) {
  EXT_TRY(launch_kernel(/*is_early=*/false, kernel,
                        {params.blocks, block_threads, size_t(params.shared_bytes), stream},
                        params));
  if (!params.crossings) return EXT_OK;
  return launch_kernel(/*is_early=*/true, combine_pool_partials<T, Capacity>,
                       {params.blocks, block_threads, 0, stream}, params);
}
