// first and last on a GPU. They read one row of each sequence, so blocks share out the sequences.
#include "blocks.cuh"

namespace {

// A slot with no columns, or no sequences, still has its offsets and ids checked.
template <class T>
__global__ void __launch_bounds__(block_threads)
    pick_rows(const __grid_constant__ pool_launch<slots_per_launch> l) {
  assignment own = l.own_assignment();
  const planned_slot &s = own.s;
  if (own.partition >= s.partitions) return;
  int64_t first_column = own.first_column, first = int64_t{own.partition} * s.partition;
  int count = ext_max(ext_min(s.partition, l.sequences - first), 0);

  // Each sequence's row, or one of these.
  constexpr int64_t empty = -1, bad = -2;
  __shared__ int64_t chosen[picks_in_flight * block_threads];
  if (l.sequences == 0 && threadIdx.x == 0) check_sequence(l.sink, s, 0, 0);
  for (int64_t row = int64_t{own.partition} * block_threads + threadIdx.x;
       s.ids && first_column == 0 && row < s.rows; row += int64_t{s.partitions} * block_threads)
    check_id(l.sink, s, row);
  for (int i = threadIdx.x; i < count; i += block_threads) {
    int64_t begin = offset_at(&s, first + i), end = offset_at(&s, first + i + 1);
    chosen[i] = !check_sequence(l.sink, s, l.sequences, first + i) ? bad
                : begin == end                                     ? empty
                : s.type == POOL_FIRST                             ? begin
                                                                   : end - 1;
  }
  __syncthreads();
  with_lane_layout(s.layout, [&](auto layout) {
    group_lane<T, decltype(layout)::value> lane(s.lanes, s.groups, own.columns);
    using fragment = typename decltype(lane)::fragment;
    if (!lane.is_active()) return;
    T *y = y_row<T>(l, s, first) + first_column + lane.column;
    fragment rows[picks_in_flight];
#pragma unroll
    for (int k = 0, i = lane.group; k < picks_in_flight; k++, i += s.groups) {
      int64_t row = i < count ? chosen[i] : empty;
      const T *x = row >= 0 ? row_of<T>(s, row) : nullptr;
      rows[k] = x ? lane.load(x + first_column + lane.column)
                  : lane.filled_with(row == empty ? l.pad_value : NAN);
      if (!x || !s.weights) continue;
      ext::computing<T> scaled[lane.N];
#pragma unroll
      for (int c = 0; c < lane.N; c++) scaled[c] = rows[k].get(c) * weight_of<T>(s, row);
      rows[k] = fragment::from(scaled);
    }
#pragma unroll
    for (int k = 0, i = lane.group; k < picks_in_flight; k++, i += s.groups) {
      if (i < count) lane.store_unaligned(y + i * l.y_width, rows[k]);
    }
  });
}

}  // namespace

ext_status pick_gpu(ext_call *call, const pool_job *job) {
  return ext::with_float_type(job->dtype, [&](auto zero) {
    using T = decltype(zero);
    return for_each_launch<slots_per_launch>(call, *job, method::picks, [&](const auto &l) {
      return launch_kernel(/*is_early=*/false, pick_rows<T>,
                           {l.blocks, block_threads, 0, job->stream}, l);
    });
  });
}
