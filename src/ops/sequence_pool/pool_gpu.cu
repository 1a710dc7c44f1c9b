// The entry to the pools on a GPU, and the kernel for dense rows, which goes through them in tiles.
// gpu_plan.cuh lists the other kernels and the parts.
#include "forward.cuh"
#include "tile_reduce.cuh"

namespace {

// The Reducer of a pool; see tile_reduce.cuh. `Type` is POOL_SUM, POOL_MAX or POOL_MIN.
template <class T, lane_layout Layout, pool_kind Type>
struct pool_reducer {
  using Real = ext::computing<T>;
  using fragment = typename group_lane<T, Layout>::fragment;
  static constexpr int N = group_lane<T, Layout>::N, rows_in_flight = N > 1 ? 4 : 8;
  using accumulator = real_array<Real, N>;

  const tile_loop<T, false> &loop;
  const group_lane<T, Layout> &lane;
  T *y;  // this thread's first column, for the window's first sequence

  __device__ accumulator start(int) const { return accumulator::filled_with(neutral<Real>(Type)); }

  __device__ void add(accumulator &sum, accumulator later) const {
#pragma unroll
    for (int k = 0; k < N; k++) sum.at[k] = combine<Type>(sum.at[k], later.at[k]);
  }

  // Adds the next `Rows` rows of a piece that starts at `first` in shared memory. All are loaded
  // before any is added, so that the loads overlap.
  template <int Rows>
  __device__ void add_batch(accumulator &sum, int first, int swizzle, int &done) const {
    fragment rows[Rows];
#pragma unroll
    for (int r = 0; r < Rows; r++, done++)
      rows[r] = lane.load(shared_at<T>(first + (done ^ swizzle) * loop.slot.x_layout.pitch));
#pragma unroll
    for (int k = 0; k < N; k++)
      sum.at[k] = combine<Type>(sum.at[k], combine_rows<Type, T, Rows>(rows, k));
  }

  __device__ void add_rows(accumulator &sum, const tile_cursor &cursor, index_range piece) const {
    int first = cursor.x + (piece.begin - cursor.tile.begin) * loop.slot.x_layout.pitch +
                lane.column * sizeof(T);
    int count = piece.count(), swizzle = swizzle_for(loop.slot, lane.group, count), done = 0;
#pragma unroll 1
    while (done + rows_in_flight <= count) add_batch<rows_in_flight>(sum, first, swizzle, done);
    if (rows_in_flight > 4 && count & 4) add_batch<4>(sum, first, swizzle, done);
    if (count & 2) add_batch<2>(sum, first, swizzle, done);
    if (count & 1) add_batch<1>(sum, first, swizzle, done);
  }

  __device__ void store(const accumulator &result, uint32_t i) const {
    lane.store_unaligned(y + i * loop.params.y_width, fragment::from(result.at));
  }

  __device__ void finish(accumulator sum, const tile_cursor &cursor, int i) const {
    int length = window_offset(i + 1) - window_offset(i);
    if constexpr (Type == POOL_SUM)
      divide(sum.at, loop.slot.type, static_cast<Real>(max(length, 1)));
    store(length > 0 ? sum : accumulator::filled_with(loop.params.pad_value), i);
  }

  __device__ void leave_partial(const accumulator &sum, const tile_cursor &, int i,
                                bool goes_on) const {
    Real *to = partial_row<Real>(loop.params, loop.slot, loop.partition, goes_on) +
               loop.first_column + lane.column;
#pragma unroll
    for (int k = 0; k < N; k++) {
      if (lane.has_column(k)) to[k * lane.column_step] = sum.at[k];
    }
    // The second pass overwrites this NaN, unless bad offsets keep it from finding the sequence.
    if (!goes_on) store(accumulator::filled_with(NAN), i);
  }
};

// The Visitor of a pool; see tile_loop.cuh.
template <class T, lane_layout Layout>
struct pool_visitor {
  const tile_loop<T, false> &loop;
  group_lane<T, Layout> lane{loop.slot.lanes, loop.slot.groups, loop.columns};
  T *y = nullptr;

  __device__ void start_window(int64_t sequence, int) {
    y = y_row<T>(loop.params, loop.slot, sequence) + loop.first_column + lane.column;
  }

  template <pool_kind Type>
  __device__ void reduce_as(const tile_cursor &cursor) const {
    reduce_sequences(loop, cursor, pool_reducer<T, Layout, Type>{loop, lane, y});
  }

  __device__ void visit(const tile_cursor &cursor) const {
    loop.slot.type == POOL_MAX   ? reduce_as<POOL_MAX>(cursor)
    : loop.slot.type == POOL_MIN ? reduce_as<POOL_MIN>(cursor)
                                 : reduce_as<POOL_SUM>(cursor);
  }
};

// The first pass.
template <class T, int Capacity>
__global__ void __launch_bounds__(block_threads, blocks_per_multiprocessor)
    pool_tiles(const __grid_constant__ pool_params<Capacity> params) {
  const block_work work = params.find_work();
  if (skip_idle_block(params, work)) return;
  tile_loop<T, false> loop(params, work);
  bool are_offsets_valid;
  with_lane_layout(loop.slot.layout, [&](auto layout) {
    pool_visitor<T, decltype(layout)::value> visitor{loop};
    are_offsets_valid = loop.template run<decltype(layout)::value>(visitor);
  });
  finish_loads();
  if (!are_offsets_valid) pool_among_bad_offsets<T>(loop);
  loop.note_crossing();
}

template <class T, int Capacity>
ext_status pool_in_tiles(ext_call *call, const pool_job &job) {
  return for_each_launch<Capacity>(call, job, pool_method::tiles, [&](const auto &params) {
    return launch_pool<T>(pool_tiles<T, Capacity>, params, job.stream);
  });
}

}  // namespace

ext_status pool_gpu(ext_call *call, const pool_job *job) {
  EXT_TRY(pool_first_last_gpu(call, job));
  if (job->slots[0].ids) return pool_direct_gpu(call, job);
  return ext::with_float_type(job->dtype, [&](auto zero) {
    using T = decltype(zero);
    // A launch takes longer the larger its params are, so one slot gets a kernel of its own.
    if (job->slot_count == 1) return pool_in_tiles<T, 1>(call, *job);
    return pool_in_tiles<T, slots_per_launch>(call, *job);
  });
}
