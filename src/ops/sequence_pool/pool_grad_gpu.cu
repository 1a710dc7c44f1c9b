// The pools' gradients on a GPU. A block makes each tile of x_grad in shared memory, and then
// stores it. For max and min that tile takes the place of x's, and each column's gradient goes to
// its *winner*, the row that held the extreme. A second kernel does the same for the sequences that
// cross partitions, or else fills a slot with NaN if any block met bad offsets.
#include "join.cuh"
#include "reduce.cuh"

namespace {

// A row that may be its column's winner. A min is the max of the negated values.
template <class Value, class Row = int>
struct alignas(8) candidate {
  Value value;
  Row row;

  // The first of equals wins, and so does the first NaN.
  __device__ void meet_later(candidate next) {
    if (!(next.value <= value) && value == value) *this = next;
  }
};

// Its row is a position on the path, within the partition.
template <class T>
using partial_winner = candidate<ext::computing<T>>;

template <class T>
__device__ T *x_grad_row(const planned_slot &s, int64_t row) {
  return static_cast<T *>(s.x_grad) + row * s.width;
}

// The Visitor of a gradient, and for a max or min also its Reducer.
template <class T, bool LooksUp, lane_layout Layout>
struct writer {
  using Real = ext::computing<T>;
  using fragment = typename group_lane<T, Layout>::fragment;
  static constexpr int N = group_lane<T, Layout>::N, rows_in_flight = N * sizeof(Real) > 16 ? 2 : 4;
  struct alignas(N > 1 ? 16 : 8) accumulator {
    candidate<Real> at[N];
  };

  const walk<T, LooksUp> &w;
  const planned_slot &s = w.s;
  group_lane<T, Layout> lane{s.lanes, s.groups, w.columns};
  int tile = 0, y_grad = 0;  // in shared memory

  __device__ patch x_grad_patch(span rows) const {
    return {x_grad_row<T>(s, w.first_row + rows.begin) + w.first_column, s.width, rows.count(),
            w.columns};
  }

  __device__ patch y_patch(int64_t sequence, int count) const {
    return {y_row<T>(w.l, s, sequence) + w.first_column, w.l.y_width, count, w.columns};
  }

  __device__ void start_window(int64_t sequence, int count) {
    bool is_at_edge = sequence < PACK_BYTES || sequence + count > w.l.sequences - PACK_BYTES;
    y_grad = load_tile<T>(w.y_buffer(), s.y_tiles, y_patch(sequence, count), is_at_edge);
  }

  __device__ void take(const step &now) {
    tile = has_winners(s.type) ? now.x : tile_in(tiles_at, x_grad_patch(now.tile).first);
    if (has_winners(s.type)) {
      reduce_step(w, now, *this);
    } else if (lane.is_active()) {
      spread(now);
    }
    if (now.rows.end < now.tile.end) return;
    __syncthreads();
    store_tile<T>(tile, s.x_tiles, x_grad_patch(now.tile));
  }

  // This thread's first column, of a row of the tile and of a sequence of the window.
  __device__ int place_of(const step &now, int row) const {
    return tile + (row - now.tile.begin) * s.x_tiles.pitch + lane.column * sizeof(T);
  }
  __device__ fragment gradient_of(int i) const {
    return lane.load_unaligned(shared_at<T>(y_grad + i * s.y_tiles.pitch) + lane.column);
  }

  // ---- Every pool but max and min ----

  __device__ void spread(const step &now) const {
    int i;
    if (now.is_cut) {
      span piece = now.piece_at_cut(s, lane.group, i);
      spread_piece(now, i, piece);
    }
    span others;
#pragma unroll 1
    for (i = now.first + lane.group; i < now.end; i += s.groups)
      spread_piece(now, i, now.first_piece(s, i, others));
  }

  __device__ void spread_piece(const step &now, int i, span piece) const {
    if (piece.count() <= 0) return;
    fragment gradient = gradient_of(i);
    int begin = bound(i), end = bound(i + 1);
    if (s.type == POOL_AVERAGE || s.type == POOL_SQRT) {
      Real length = end - begin, values[N];
      if (begin < 0 || end > w.rows)
        length = offset_at(&s, now.base + i + 1) - offset_at(&s, now.base + i);
#pragma unroll
      for (int k = 0; k < N; k++) values[k] = gradient.get(k);
      divide(values, s.type, length);
      gradient = fragment::from(values);
    }
    if (s.type < POOL_FIRST) return fill(now, piece, gradient);
    fill(now, piece, fragment{});
    int chosen = s.type == POOL_FIRST ? begin : end - 1;
    if (piece.begin <= chosen && chosen < piece.end)
      lane.store(shared_at<T>(place_of(now, chosen)), gradient);
  }

  __device__ void fill(const step &now, span piece, const fragment &value) const {
    int first = place_of(now, piece.begin), count = piece.count(),
        twist = twist_of(s, lane.group, count), done = 0;
    auto put = [&](int rows) {
#pragma unroll
      for (int r = 0; r < rows; r++, done++)
        lane.store(shared_at<T>(first + (done ^ twist) * s.x_tiles.pitch), value);
    };
#pragma unroll 1
    while (done + 4 <= count) put(4);
    if (count & 2) put(2);
    if (count & 1) put(1);
  }

  // ---- max and min ----

  __device__ accumulator start(int row) const {
    accumulator best;
#pragma unroll
    for (int k = 0; k < N; k++) best.at[k] = {-INFINITY, row};
    return best;
  }

  __device__ void add(accumulator &best, accumulator later) const {
#pragma unroll
    for (int k = 0; k < N; k++) best.at[k].meet_later(later.at[k]);
  }

  template <int Rows>
  __device__ void add_batch(accumulator &best, int &row, int &at) const {
    Real sign = s.type == POOL_MIN ? -1 : 1;
    fragment rows[Rows];
#pragma unroll
    for (int r = 0; r < Rows; r++) rows[r] = lane.load(shared_at<T>(at + r * s.x_tiles.pitch));
#pragma unroll
    for (int r = 0; r < Rows; r++, row++, at += s.x_tiles.pitch) {
      lane.store(shared_at<T>(at), fragment{});
      const Real factor = LooksUp && s.weights ? sign * weight_of<T>(s, w.first_row + row) : sign;
#pragma unroll
      for (int k = 0; k < N; k++) best.at[k].meet_later({rows[r].get(k) * factor, row});
    }
  }

  // Compares the piece's rows with the best so far, and leaves zeros in their place.
  __device__ void add_rows(accumulator &best, const step &now, span piece) const {
    int row = piece.begin, at = place_of(now, row);
#pragma unroll 1
    while (row + rows_in_flight <= piece.end) add_batch<rows_in_flight>(best, row, at);
#pragma unroll 1
    while (row < piece.end) add_batch<1>(best, row, at);
  }

  __device__ void finish(const accumulator &best, const step &now, int i) const {
    if (bound(i) == bound(i + 1)) return;
    fragment gradient = gradient_of(i);
#pragma unroll
    for (int k = 0; k < N; k++) {
      if (lane.has_column(k) && best.at[k].row >= now.tile.begin)
        shared_at<T>(place_of(now, best.at[k].row))[k * lane.column_step] = gradient.raw(k);
    }
    if (bound(i) >= now.tile.begin) return;
    T *stored = x_grad_row<T>(s, w.first_row) + w.first_column + lane.column;
#pragma unroll
    for (int k = 0; k < N; k++) {
      if (lane.has_column(k) && best.at[k].row < now.tile.begin)
        stored[best.at[k].row * s.width + k * lane.column_step] = gradient.raw(k);
    }
  }

  __device__ void leave_partial(const accumulator &best, const step &now, int i,
                                bool goes_on) const {
    auto *to =
        partial_row<partial_winner<T>>(w.l, s, w.partition, goes_on) + w.first_column + lane.column;
#pragma unroll
    for (int k = 0; k < N; k++) {
      const int position = best.at[k].row + (now.base + i - w.first_sequence);
      if (lane.has_column(k)) to[k * lane.column_step] = {best.at[k].value, position};
    }
  }
};

template <class T, int Capacity, bool LooksUp>
__global__ void __launch_bounds__(block_threads, blocks_per_processor)
    write_partitions(const __grid_constant__ pool_launch<Capacity> l) {
  assignment own = l.own_assignment();
  if (own.partition >= own.s.partitions) return;
  walk<T, LooksUp> w(l, own);
  bool is_sound;
  with_lane_layout(w.s.layout, [&](auto layout) {
    writer<T, LooksUp, decltype(layout)::value> visitor{w};
    is_sound = w.template run<decltype(layout)::value>(visitor);
  });
  finish_loads();
  if (!is_sound) w.report_bad_offsets();
  if (has_winners(w.s.type)) w.note_crossing();
  if (threadIdx.x == 0 && w.first_column == 0)
    l.gave_up[w.s.first_partition + w.partition] = !is_sound;
}

template <class T>
struct winner_joiner {
  using partial = partial_winner<T>;
  using accumulator = candidate<ext::computing<T>, int64_t>;  // whose row is a position on the path
  const launch_header &l;
  const planned_slot &s;

  __device__ accumulator neutral() const { return {-INFINITY, INT64_MAX}; }
  __device__ accumulator total_of(partial left, uint32_t partition) const {
    return {left.value, int64_t{partition} * s.partition + left.row};
  }
  __device__ void add(accumulator &best, accumulator other) const {
    accumulator later = other.row < best.row ? best : other;
    if (other.row < best.row) best = other;
    best.meet_later(later);
  }
  __device__ void finish(const crossing &n, int64_t column, accumulator best) const {
    x_grad_row<T>(s, best.row - n.sequence)[column] = y_row<T>(l, s, n.sequence)[column];
  }
};

template <class T, int Capacity>
__global__ void __launch_bounds__(block_threads)
    join_or_spoil(const __grid_constant__ pool_launch<Capacity> l) {
  assignment own = l.own_assignment();
  const planned_slot &s = own.s;
  wait_for_previous_kernel();
  if (own.partition >= s.partitions) return;
  crossing n = has_winners(s.type) ? l.crossings[blockIdx.x] : crossing{};
  bool is_spoilt = false;
#pragma unroll 8
  for (uint32_t i = threadIdx.x; i < s.partitions; i += block_threads)
    is_spoilt |= l.gave_up[s.first_partition + i];
  if (!__syncthreads_or(is_spoilt)) return join_partials(l, own, n, winner_joiner<T>{l, s});

#pragma unroll 1
  for (int64_t row = own.partition; row < s.rows; row += s.partitions) {
    for (int c = threadIdx.x; c < own.columns; c += block_threads)
      x_grad_row<T>(s, row)[own.first_column + c] = ext::narrow<T>(NAN);
  }
}

template <class T, int Capacity, bool LooksUp>
ext_status launch(ext_call *call, const pool_job &job) {
  return for_each_launch<Capacity>(call, job, method::gradient, [&](const auto &l) {
    EXT_TRY(launch_kernel(/*is_early=*/false, write_partitions<T, Capacity, LooksUp>,
                          {l.blocks, block_threads, size_t(l.shared_bytes), job.stream}, l));
    return launch_kernel(/*is_early=*/true, join_or_spoil<T, Capacity>,
                         {l.blocks, block_threads, 0, job.stream}, l);
  });
}

}  // namespace

// One slot of dense rows has a kernel of its own, which starts sooner.
ext_status pool_grad_gpu(ext_call *call, const pool_job *job) {
  return ext::with_float_type(job->dtype, [&](auto zero) {
    using T = decltype(zero);
    if (job->slots[0].ids) return launch<T, slots_per_launch, true>(call, *job);
    return (job->slot_count > 1 ? launch<T, slots_per_launch, false> : launch<T, 1, false>)(call,
                                                                                            *job);
  });
}
