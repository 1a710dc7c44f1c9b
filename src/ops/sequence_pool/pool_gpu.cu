// The pools on a GPU. Dense rows are walked in tiles, here; lookups go to direct_gpu.cu.
#include "finish.cuh"
#include "reduce.cuh"

namespace {

// The Reducer of a pool.
template <class T, lane_layout Layout, pool_kind Type>
struct pool_reducer {
  using Real = ext::computing<T>;
  using fragment = typename group_lane<T, Layout>::fragment;
  static constexpr int N = group_lane<T, Layout>::N, rows_in_flight = N > 1 ? 4 : 8;
  using accumulator = real_array<Real, N>;

  const walk<T, false> &w;
  const group_lane<T, Layout> &lane;
  T *y;  // this thread's first column, for the window's first sequence

  __device__ accumulator start(int) const { return accumulator::filled_with(neutral<Real>(Type)); }

  __device__ void add(accumulator &sum, accumulator later) const {
#pragma unroll
    for (int k = 0; k < N; k++) sum.at[k] = combine<Type>(sum.at[k], later.at[k]);
  }

  template <int Rows>
  __device__ void add_batch(accumulator &sum, int first, int twist, int &done) const {
    fragment rows[Rows];
#pragma unroll
    for (int r = 0; r < Rows; r++, done++)
      rows[r] = lane.load(shared_at<T>(first + (done ^ twist) * w.s.x_tiles.pitch));
#pragma unroll
    for (int k = 0; k < N; k++)
      sum.at[k] = combine<Type>(sum.at[k], combine_rows<Type, T, Rows>(rows, k));
  }

  __device__ void add_rows(accumulator &sum, const step &now, span piece) const {
    int first =
        now.x + (piece.begin - now.tile.begin) * w.s.x_tiles.pitch + lane.column * sizeof(T);
    int count = piece.count(), twist = twist_of(w.s, lane.group, count), done = 0;
#pragma unroll 1
    while (done + rows_in_flight <= count) add_batch<rows_in_flight>(sum, first, twist, done);
    if (rows_in_flight > 4 && count & 4) add_batch<4>(sum, first, twist, done);
    if (count & 2) add_batch<2>(sum, first, twist, done);
    if (count & 1) add_batch<1>(sum, first, twist, done);
  }

  __device__ void store(const accumulator &result, uint32_t i) const {
    lane.store_unaligned(y + i * w.l.y_width, fragment::from(result.at));
  }

  __device__ void finish(accumulator sum, const step &now, int i) const {
    int length = bound(i + 1) - bound(i);
    if constexpr (Type == POOL_SUM) divide(sum.at, w.s.type, static_cast<Real>(max(length, 1)));
    store(length > 0 ? sum : accumulator::filled_with(w.l.pad_value), i);
  }

  __device__ void leave_partial(const accumulator &sum, const step &, int i, bool goes_on) const {
    Real *to = partial_row<Real>(w.l, w.s, w.partition, goes_on) + w.first_column + lane.column;
#pragma unroll
    for (int k = 0; k < N; k++) {
      if (lane.has_column(k)) to[k * lane.column_step] = sum.at[k];
    }
    if (!goes_on)
      store(accumulator::filled_with(NAN), i);  // which stays if bad offsets spoil the join
  }
};

template <class T, lane_layout Layout>
struct pool_visitor {
  const walk<T, false> &w;
  group_lane<T, Layout> lane{w.s.lanes, w.s.groups, w.columns};
  T *y = nullptr;

  __device__ void start_window(int64_t sequence, int) {
    y = y_row<T>(w.l, w.s, sequence) + w.first_column + lane.column;
  }

  template <pool_kind Type>
  __device__ void take_as(const step &now) const {
    reduce_step(w, now, pool_reducer<T, Layout, Type>{w, lane, y});
  }

  __device__ void take(const step &now) const {
    w.s.type == POOL_MAX   ? take_as<POOL_MAX>(now)
    : w.s.type == POOL_MIN ? take_as<POOL_MIN>(now)
                           : take_as<POOL_SUM>(now);
  }
};

template <class T, int Capacity>
__global__ void __launch_bounds__(block_threads, blocks_per_processor)
    pool_tiles(const __grid_constant__ pool_launch<Capacity> l) {
  const assignment own = l.own_assignment();
  if (leaves_as_spare(l, own)) return;
  walk<T, false> w(l, own);
  bool is_sound;
  with_lane_layout(w.s.layout, [&](auto layout) {
    pool_visitor<T, decltype(layout)::value> visitor{w};
    is_sound = w.template run<decltype(layout)::value>(visitor);
  });
  finish_loads();
  if (!is_sound) rescue<T>(w);
  w.note_crossing();
}

template <class T, int Capacity>
ext_status pool_in_tiles(ext_call *call, const pool_job &job) {
  return for_each_launch<Capacity>(call, job, method::tiles, [&](const auto &l) {
    return launch_pool<T>(pool_tiles<T, Capacity>, l, job.stream);
  });
}

}  // namespace

ext_status pool_gpu(ext_call *call, const pool_job *job) {
  EXT_TRY(pick_gpu(call, job));
  if (job->slots[0].ids) return pool_direct_gpu(call, job);
  return ext::with_float_type(job->dtype, [&](auto zero) {
    using T = decltype(zero);
    // A launch takes longer with more room for slots.
    if (job->slot_count == 1) return pool_in_tiles<T, 1>(call, *job);
    return pool_in_tiles<T, slots_per_launch>(call, *job);
  });
}
