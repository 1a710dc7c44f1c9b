// What finishes the sequences that a pool's first kernel can't: those among bad offsets, and those
// that cross partitions.
#pragma once

#include "join.cuh"
#include "partition.cuh"

constexpr int max_rescued_elements = 1 << 16;  // which one thread reads in some milliseconds

template <class T>
__device__ void store_result(T *to, double accumulator, pool_kind type, int64_t length) {
  ext::computing<T> result[] = {static_cast<ext::computing<T>>(accumulator)};
  divide(result, type, static_cast<ext::computing<T>>(length));
  *to = ext::narrow<T>(result[0]);
}

// True if the block has no partition, as in a concat's last rounds. It then leaves nothing to join.
__device__ inline bool leaves_as_spare(const launch_header &l, const assignment &own) {
  if (own.partition < own.s.partitions) return false;
  if (threadIdx.x == 0 && l.crossings) l.crossings[blockIdx.x] = {};
  return true;
}

// Among bad offsets, slowly pools the sequences whose own are valid. The others get NaN.
template <class T>
__device__ void rescue(const partition_of_path &w) {
  const launch_header &l = w.l;
  const planned_slot &s = w.s;
  w.report_bad_offsets();
  for (int c = threadIdx.x; c < w.columns && s.partitions > 1; c += block_threads) {
    for (int goes_on = 0; goes_on < 2; goes_on++)
      partial_row<ext::computing<T>>(l, s, w.partition, goes_on)[w.first_column + c] = NAN;
  }
#pragma unroll 1
  for (int64_t i = threadIdx.x; i < w.finished; i += block_threads) {
    int64_t sequence = w.first_sequence + i;
    int64_t begin = offset_at(&s, sequence), end = offset_at(&s, sequence + 1);
    bool is_rescued = is_valid_sequence(&s, l.sequences, sequence, begin, end) &&
                      end - begin <= max_rescued_elements / ext_max(w.columns, 1);
    int length = is_rescued ? end - begin : 0;
#pragma unroll 1
    for (int64_t c = w.first_column; c < w.first_column + w.columns; c++) {
      double accumulator = length > 0 ? neutral<double>(s.type) : is_rescued ? l.pad_value : NAN;
#pragma unroll 1
      for (int64_t row = begin; row < begin + length; row++) {
        const T *x = row_of<T>(s, row);
        accumulator =
            combine<double>(s.type, accumulator, x ? ext::widen(x[c]) * weight_of<T>(s, row) : NAN);
      }
      store_result(y_row<T>(l, s, sequence) + c, accumulator, s.type, max(length, 1));
    }
  }
}

// In double, since the count of partials has no bound.
template <class T>
struct sum_joiner {
  using partial = ext::computing<T>;
  using accumulator = double;
  const launch_header &l;
  const planned_slot &s;

  __device__ accumulator neutral() const { return ::neutral<accumulator>(s.type); }
  __device__ accumulator total_of(partial value, uint32_t) const { return value; }
  __device__ void add(accumulator &sum, accumulator other) const {
    sum = combine(s.type, sum, other);
  }
  __device__ void finish(const crossing &n, int64_t column, accumulator sum) const {
    store_result(y_row<T>(l, s, n.sequence) + column, sum, s.type, n.length);
  }
};

template <class T, int Capacity>
__global__ void __launch_bounds__(block_threads)
    join_sums(const __grid_constant__ pool_launch<Capacity> l) {
  wait_for_previous_kernel();
  const crossing n = l.crossings[blockIdx.x];
  if (n.first == n.last) return;
  const assignment own = l.own_assignment();
  join_partials(l, own, n, sum_joiner<T>{l, own.s});
}

// Launches a pool's first kernel, and then the join.
template <class T, int Capacity>
ext_status launch_pool(void (*kernel)(pool_launch<Capacity>), const pool_launch<Capacity> &l,
                       void *stream) {
  EXT_TRY(launch_kernel(/*is_early=*/false, kernel,
                        {l.blocks, block_threads, size_t(l.shared_bytes), stream}, l));
  if (!l.crossings) return EXT_OK;
  return launch_kernel(/*is_early=*/true, join_sums<T, Capacity>,
                       {l.blocks, block_threads, 0, stream}, l);
}
