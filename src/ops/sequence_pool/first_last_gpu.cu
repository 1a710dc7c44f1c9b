// The pool types first and last on a GPU. They copy one row of each sequence, so the work does not
// depend on the lengths, and each block simply takes an equal number of sequences.
#include "gpu_plan.cuh"

namespace {

// Slots with no columns also come here, whatever their pool type, to have their offsets and ids
// checked.
template <class T>
__global__ void __launch_bounds__(block_threads)
    copy_first_or_last(const __grid_constant__ pool_params<slots_per_launch> params) {
  block_work work = params.find_work();
  const planned_slot &slot = work.slot;
  if (work.partition >= slot.partitions) return;
  int64_t first_column = work.first_column, first = int64_t{work.partition} * slot.partition_items;
  int count = ext_max(ext_min(slot.partition_items, params.sequences - first), 0);

  // `chosen` holds the row to copy for each sequence, or one of these two marks.
  constexpr int64_t empty = -1, bad = -2;
  __shared__ int64_t chosen[first_last_rows * block_threads];
  if (params.sequences == 0 && threadIdx.x == 0) check_sequence(params.sink, slot, 0, 0);
  // All ids are checked, even those whose rows are not read.
  for (int64_t row = int64_t{work.partition} * block_threads + threadIdx.x;
       slot.ids && first_column == 0 && row < slot.rows;
       row += int64_t{slot.partitions} * block_threads)
    check_id(params.sink, slot, row);
  for (int i = threadIdx.x; i < count; i += block_threads) {
    int64_t begin = offset_at(&slot, first + i), end = offset_at(&slot, first + i + 1);
    chosen[i] = !check_sequence(params.sink, slot, params.sequences, first + i) ? bad
                : begin == end                                                  ? empty
                : slot.type == POOL_FIRST                                       ? begin
                                                                                : end - 1;
  }
  __syncthreads();
  with_lane_layout(slot.layout, [&](auto layout) {
    group_lane<T, decltype(layout)::value> lane(slot.lanes, slot.groups, work.columns);
    using fragment = typename decltype(lane)::fragment;
    if (!lane.is_active()) return;
    T *y = y_row<T>(params, slot, first) + first_column + lane.column;
    fragment rows[first_last_rows];
#pragma unroll
    for (int k = 0, i = lane.group; k < first_last_rows; k++, i += slot.groups) {
      int64_t row = i < count ? chosen[i] : empty;
      const T *x = row >= 0 ? row_of<T>(slot, row) : nullptr;
      rows[k] = x ? lane.load(x + first_column + lane.column)
                  : lane.filled_with(row == empty ? params.pad_value : NAN);
      if (!x || !slot.weights) continue;
      ext::computing<T> scaled[lane.N];
#pragma unroll
      for (int c = 0; c < lane.N; c++) scaled[c] = rows[k].get(c) * weight_of<T>(slot, row);
      rows[k] = fragment::from(scaled);
    }
#pragma unroll
    for (int k = 0, i = lane.group; k < first_last_rows; k++, i += slot.groups) {
      if (i < count) lane.store_unaligned(y + i * params.y_width, rows[k]);
    }
  });
}

}  // namespace

ext_status pool_first_last_gpu(ext_call *call, const pool_job *job) {
  return ext::with_float_type(job->dtype, [&](auto zero) {
    using T = decltype(zero);
    return for_each_launch<slots_per_launch>(
        call, *job, pool_method::first_last, [&](const auto &params) {
          return launch_kernel(/*is_early=*/false, copy_first_or_last<T>,
                               {params.blocks, block_threads, 0, job->stream}, params);
        });
  });
}
