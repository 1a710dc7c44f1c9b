// The first kernel of runs.cuh for a concat of narrow slots. A block has one run of a bundle of
// neighbouring slots, and gathers their results in a tile, so that y is stored in whole sectors. A
// warp takes a slot at a time, with a thread for each sequence.
#include "columns.cuh"

namespace runs {
namespace {

constexpr int in_flight = 2;
constexpr int thread_rows = 48;  // a longer sequence is shared by the warp

template <class T>
__device__ void pool_slot_run(const launch_header &l, const slot &s, uint32_t number, int count,
                              T *tile) {
  using Columns = columns<T, false>;
  using total = typename Columns::total;
  int lane = threadIdx.x % 32;
  int64_t sequence = int64_t{number} * bundle_sequences + min(lane, count - 1);
  int64_t begin = offset_at(&s, sequence), end = offset_at(&s, sequence + 1);
  bool is_valid = is_valid_sequence(&s, l.sequences, sequence, begin, end);
  if (!is_valid) ext::report(l.sink, bad_offsets(&s, l.sequences, sequence, begin, end));
  int64_t run_begin = __shfl_sync(~0U, begin, 0), run_end = __shfl_sync(~0U, end, 31);
  bool is_light = is_valid && end - begin <= s.heavy_rows;
  if (__all_sync(~0U, is_valid)) {
    is_light = run_end - run_begin <= s.heavy_rows;
    if (lane == 0 && is_light) prefetch_rows<T>(s, run_begin, run_end);
    leave_notes(l, s, number, run_begin, run_end);
  }
  int length = is_light && lane < count ? end - begin : 0;
  ext::computing<T> filler = is_valid && begin == end ? l.pad_value : NAN;
  uint32_t longs = __ballot_sync(~0U, length > thread_rows);

#pragma unroll 1
  for (int column = 0; column < s.width; column += Columns::N) {
    Columns me(s, column);
    total sum =
        me.template reduce<in_flight>(me.piece_of(begin, length > thread_rows ? 0 : length));
#pragma unroll 1
    for (uint32_t left = longs; left; left &= left - 1) {
      int owner = __ffs(left) - 1, rows = __shfl_sync(~0U, length, owner);
      total all = me.template reduce<in_flight>(
          me.piece_of(__shfl_sync(~0U, begin, owner), rows, lane, 32));
#pragma unroll 1
      for (int distance = 16; distance > 0; distance /= 2) {
        total other;
#pragma unroll
        for (int k = 0; k < me.N; k++) other.at[k] = __shfl_xor_sync(~0U, all.at[k], distance);
        me.add(all, &other);
      }
      if (lane == owner) sum = all;
    }
    auto result = me.result_of(sum, max(length, 1));
    me.store_each(tile + column, length > 0 ? result : result.from(total::all(filler).at));
  }
}

template <class T>
__global__ void __launch_bounds__(block_threads, light_processor_blocks)
    pool_bundles(const __grid_constant__ concat_launch l) {
  prepare_heavy_blocks(l);
  uint32_t number = blockIdx.x / l.bundle_count, bundle = blockIdx.x - number * l.bundle_count;
  int warp = __shfl_sync(~0U, threadIdx.x / 32, 0), warps = blockDim.x / 32,
      lane = threadIdx.x % 32;
  int64_t first = int64_t{number} * bundle_sequences;
  int count = ext_min(bundle_sequences, l.sequences - first);
  int begin = l.starts[bundle], end = l.starts[bundle + 1];
  int64_t first_column = l.slots[begin].column;
#pragma unroll 1
  for (int i = begin + warp; i < end; i += warps) {
    const slot &s = l.slots[i];
    pool_slot_run(l, s, number, count,
                  shared_at<T>(lane * l.tile_pitch) + int(s.column - first_column));
  }
  __syncthreads();

  int width = l.slots[end - 1].column + l.slots[end - 1].width - first_column;
#pragma unroll 1
  for (int i = warp; i < count; i += warps) {
    T *y = static_cast<T *>(l.y) + (first + i) * l.y_width + first_column;
#pragma unroll 4
    for (int column = lane; column < width; column += 32)
      y[column] = shared_at<T>(i * l.tile_pitch)[column];
  }
}

}  // namespace

ext_status enqueue_bundles(const pool_job &job, const concat_launch &l) {
  return ext::with_float_type(job.dtype, [&](auto zero) {
    pool_bundles<decltype(zero)><<<l.blocks, block_threads, bundle_sequences * l.tile_pitch,
                                   static_cast<cudaStream_t>(job.stream)>>>(l);
    return launch_status();
  });
}

}  // namespace runs
