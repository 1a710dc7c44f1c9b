// The pools on a GPU. pool_partitions reduces, as walk.cuh tells, and join_sums finishes the
// sequences that cross partitions.
#include "join.cuh"
#include "reduce.cuh"

namespace {

constexpr int max_rescued_elements = 1 << 16;  // which one thread reads in some milliseconds

// The Reducer of a pool.
template <class T, bool LooksUp, lane_kind Kind, pool_kind Type>
struct pool_reducer {
  using Real = ext::computing<T>;
  using part = typename lane<T, Kind>::part;
  static constexpr int N = lane<T, Kind>::N, rows_in_flight = N > 1 ? 4 : 8;
  using total = values<Real, N>;

  const walk<T, LooksUp> &w;
  const lane<T, Kind> &me;
  T *y;  // this thread's first column, for the window's first sequence

  __device__ total start(int) const { return total::all(neutral<Real>(Type)); }

  __device__ void add(total &sum, total later) const {
#pragma unroll
    for (int k = 0; k < N; k++) sum.at[k] = combine<Type>(sum.at[k], later.at[k]);
  }

  template <int Rows>
  __device__ void add_batch(total &sum, int first, int twist, int &done) const {
    part rows[Rows];
#pragma unroll
    for (int r = 0; r < Rows; r++, done++)
      rows[r] = me.load(shared_at<T>(first + (done ^ twist) * w.s.x_tiles.pitch));
#pragma unroll
    for (int k = 0; k < N; k++)
      sum.at[k] = combine<Type>(sum.at[k], combine_rows<Type, T, Rows>(rows, k));
  }

  __device__ void add_weighted_rows(total &sum, int at, span piece) const {
#pragma unroll 2
    for (int row = piece.begin; row < piece.end; row++, at += w.s.x_tiles.pitch) {
      const Real weight = ext::widen(static_cast<const T *>(w.s.weights)[w.first_row + row]);
      const part next = me.load(shared_at<T>(at));
#pragma unroll
      for (int k = 0; k < N; k++) sum.at[k] = combine<Type>(sum.at[k], next.get(k) * weight);
    }
  }

  __device__ void add_rows(total &sum, const step &now, span piece) const {
    int first = now.x + (piece.begin - now.tile.begin) * w.s.x_tiles.pitch + me.column * sizeof(T);
    if (LooksUp && w.s.weights) return add_weighted_rows(sum, first, piece);
    int count = piece.count(), twist = twist_of(w.s, me.group, count), done = 0;
#pragma unroll 1
    while (done + rows_in_flight <= count) add_batch<rows_in_flight>(sum, first, twist, done);
    if (rows_in_flight > 4 && count & 4) add_batch<4>(sum, first, twist, done);
    if (count & 2) add_batch<2>(sum, first, twist, done);
    if (count & 1) add_batch<1>(sum, first, twist, done);
  }

  __device__ void store(const total &result, uint32_t i) const {
    part values = part::from(result.at);
    if (w.s.y_tiles.rows == 0) return me.store_anywhere(y + i * w.l.y_width, values);
    me.store(shared_at<T>(w.y_buffer() + i * w.s.y_tiles.pitch) + me.column, values);
  }

  __device__ void finish(total sum, const step &now, int i) const {
    int length = bound(i + 1) - bound(i);
    if constexpr (Type == POOL_SUM) divide(sum.at, w.s.type, static_cast<Real>(max(length, 1)));
    store(length > 0 ? sum : total::all(w.l.pad_value), i);
  }

  __device__ void leave_partial(const total &sum, const step &, int i, bool goes_on) const {
    Real *to = partial_row<Real>(w.l, w.s, w.partition, goes_on) + w.first_column + me.column;
#pragma unroll
    for (int k = 0; k < N; k++) {
      if (me.has(k)) to[k * me.gap] = sum.at[k];
    }
    if (!goes_on) store(total::all(NAN), i);  // which stays if bad offsets spoil the join
  }
};

template <class T, bool LooksUp, lane_kind Kind>
struct pool_visitor {
  const walk<T, LooksUp> &w;
  lane<T, Kind> me{w.s.lanes, w.s.groups, w.columns};
  T *y = nullptr;

  __device__ void start_window(int64_t sequence, int) {
    y = y_row<T>(w.l, w.s, sequence) + w.first_column + me.column;
  }

  template <pool_kind Type>
  __device__ void take_as(const step &now) const {
    reduce_step(w, now, totals_at, pool_reducer<T, LooksUp, Kind, Type>{w, me, y});
  }

  __device__ void take(const step &now) const {
    w.s.type == POOL_MAX   ? take_as<POOL_MAX>(now)
    : w.s.type == POOL_MIN ? take_as<POOL_MIN>(now)
                           : take_as<POOL_SUM>(now);
    if (Kind != lane_kind::single && w.s.y_tiles.rows > 0) store_results(now);
  }

  // From the tile of y, with neighbouring threads on neighbouring elements.
  __device__ void store_results(const step &now) const {
    __syncthreads();
    float inverse = inverse_of(static_cast<float>(w.columns));
#pragma unroll 2
    for (int at = now.first * w.columns + threadIdx.x; at < now.done * w.columns;
         at += block_threads) {
      int i = (at + 0.5F) * inverse, c = at - i * w.columns;
      y[i * w.l.y_width + (c - me.column)] = shared_at<T>(w.y_buffer() + i * w.s.y_tiles.pitch)[c];
    }
  }
};

template <class T>
__device__ void store_result(T *to, double total, pool_kind type, int64_t length) {
  ext::computing<T> result[] = {static_cast<ext::computing<T>>(total)};
  divide(result, type, static_cast<ext::computing<T>>(length));
  *to = ext::narrow<T>(result[0]);
}

// Among bad offsets, slowly pools the sequences whose own are valid. The others get NaN.
template <class T, bool LooksUp>
__device__ void rescue(const walk<T, LooksUp> &w) {
  const launch_header &l = w.l;
  const planned_slot &s = w.s;
  finish_loads();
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
      double total = length > 0 ? neutral<double>(s.type) : is_rescued ? l.pad_value : NAN;
#pragma unroll 1
      for (int64_t row = begin; row < begin + length; row++) {
        const T *x = row_of<T>(s, row);
        total = combine<double>(s.type, total, x ? ext::widen(x[c]) * weight_of<T>(s, row) : NAN);
      }
      store_result(y_row<T>(l, s, sequence) + c, total, s.type, max(length, 1));
    }
  }
}

template <class T, int Capacity, bool LooksUp>
__global__ void __launch_bounds__(block_threads, blocks_per_processor)
    pool_partitions(const __grid_constant__ pool_launch<Capacity> l) {
  assignment own = l.own_assignment();
  if (own.partition >= own.s.partitions) return;
  walk<T, LooksUp> w(l, own);
  bool is_sound;
  with_lane_kind(w.s.kind, [&](auto kind) {
    pool_visitor<T, LooksUp, decltype(kind)::value> visitor{w};
    is_sound = w.template run<decltype(kind)::value>(visitor);
  });
  if (!is_sound) rescue(w);
  w.note_crossing();
}

// In double, since the count of partials has no bound.
template <class T>
struct sum_joiner {
  using partial = ext::computing<T>;
  using total = double;
  const launch_header &l;
  const planned_slot &s;

  __device__ total neutral() const { return ::neutral<total>(s.type); }
  __device__ total total_of(partial value, uint32_t) const { return value; }
  __device__ void add(total &sum, total other) const { sum = combine(s.type, sum, other); }
  __device__ void finish(const crossing &n, int64_t column, total sum) const {
    store_result(y_row<T>(l, s, n.sequence) + column, sum, s.type, n.length);
  }
};

template <class T, int Capacity>
__global__ void __launch_bounds__(block_threads)
    join_sums(const __grid_constant__ pool_launch<Capacity> l) {
  assignment own = l.own_assignment();
  wait_for_previous_kernel();
  if (own.partition >= own.s.partitions) return;
  crossing n = l.crossings[blockIdx.x];
  join_partials(l, own, n, sum_joiner<T>{l, own.s});
}

}  // namespace

ext_status pool_gpu(ext_call *call, const pool_job *job) {
  return ext::with_float_type(job->dtype, [&](auto zero) {
    using T = decltype(zero);
    EXT_TRY(
        for_each_launch(call, *job, sizeof(ext::computing<T>), [&](const auto &l, auto looks_up) {
          EXT_TRY(launch_kernel(false, pool_partitions<T, capacity_of<decltype(l)>, looks_up()>,
                                {l.blocks, block_threads, size_t(l.shared_bytes), job->stream}, l));
          if (!l.crossings) return EXT_OK;
          return launch_kernel(true, join_sums<T, capacity_of<decltype(l)>>,
                               {l.blocks, block_threads, 0, job->stream}, l);
        }));
    return pick_gpu(call, job);
  });
}
