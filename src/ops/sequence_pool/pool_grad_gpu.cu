// The pools' gradients on a GPU. A block builds each tile of x_grad in shared memory, and then
// stores it; see tile_loop.cuh.
//
// For max and min, each column's gradient goes to the row that held the extreme. That row is called
// the *argmax*, for min too. The block loads a tile of x to find it, and overwrites the tile with
// x_grad as it goes.
//
// A second kernel writes the gradients of max and min for the sequences that cross partitions. If
// any block met bad offsets, it instead fills that slot's whole x_grad with NaN.
#include "combine_partials.cuh"
#include "tile_reduce.cuh"

namespace {

// One column's greatest value so far, and its row. A min is found as the max of the negated values.
template <class Value, class Row = int>
struct alignas(8) argmax {
  Value value;
  Row row;

  // Takes in a later row. Of equal values the first counts, and so does the first NaN.
  __device__ void update(argmax next) {
    if (!(next.value <= value) && value == value) *this = next;
  }
};

// A partial result. Its `row` is an item of the merge path, counted from the partition's first.
template <class T>
using partial_argmax = argmax<ext::computing<T>>;

template <class T>
__device__ T *x_grad_row(const planned_slot &slot, int64_t row) {
  return static_cast<T *>(slot.x_grad) + row * slot.width;
}

// The Visitor of a gradient (see tile_loop.cuh), and for max and min also its Reducer (see
// tile_reduce.cuh).
template <class T, bool LooksUp, lane_layout Layout>
struct gradient_writer {
  using Real = ext::computing<T>;
  using fragment = typename group_lane<T, Layout>::fragment;
  static constexpr int N = group_lane<T, Layout>::N, rows_in_flight = N * sizeof(Real) > 16 ? 2 : 4;
  struct alignas(N > 1 ? 16 : 8) accumulator {
    argmax<Real> at[N];
  };

  const tile_loop<T, LooksUp> &loop;
  const planned_slot &slot = loop.slot;
  group_lane<T, Layout> lane{slot.lanes, slot.groups, loop.columns};
  int tile = 0, y_grad = 0;  // where the tiles of x_grad and y_grad are in shared memory

  __device__ global_tile x_grad_tile(index_range rows) const {
    return {x_grad_row<T>(slot, loop.first_row + rows.begin) + loop.first_column, slot.width,
            rows.count(), loop.columns};
  }

  __device__ global_tile y_grad_tile(int64_t sequence, int count) const {
    return {y_row<T>(loop.params, slot, sequence) + loop.first_column, loop.params.y_width, count,
            loop.columns};
  }

  // Starts to load the rows of y_grad for the window's sequences.
  __device__ void start_window(int64_t sequence, int count) {
    bool is_at_edge =
        sequence < PACK_BYTES || sequence + count > loop.params.sequences - PACK_BYTES;
    y_grad = load_tile<T>(loop.y_buffer(), slot.y_layout, y_grad_tile(sequence, count), is_at_edge);
  }

  __device__ void visit(const tile_cursor &cursor) {
    tile =
        is_max_or_min(slot.type) ? cursor.x : tile_start(tiles_at, x_grad_tile(cursor.tile).first);
    if (is_max_or_min(slot.type)) {
      reduce_sequences(loop, cursor, *this);
    } else if (lane.is_active()) {
      broadcast(cursor);
    }
    // The tile is stored once all its rows are written, which may take several windows.
    if (cursor.rows.end < cursor.tile.end) return;
    __syncthreads();
    store_tile<T>(tile, slot.x_layout, x_grad_tile(cursor.tile));
  }

  // Where this lane's first column of a row is in shared memory.
  __device__ int shared_offset_of(const tile_cursor &cursor, int row) const {
    return tile + (row - cursor.tile.begin) * slot.x_layout.pitch + lane.column * sizeof(T);
  }
  // This lane's columns of y_grad, for the window's sequence `i`.
  __device__ fragment y_grad_of(int i) const {
    return lane.load_unaligned(shared_at<T>(y_grad + i * slot.y_layout.pitch) + lane.column);
  }

  // ---- Every pool but max and min ----

  __device__ void broadcast(const tile_cursor &cursor) const {
    int i;
    if (cursor.is_split) {
      index_range piece = cursor.piece_at_share(slot, lane.group, i);
      broadcast_to_piece(cursor, i, piece);
    }
    index_range others;
#pragma unroll 1
    for (i = cursor.first + lane.group; i < cursor.end; i += slot.groups)
      broadcast_to_piece(cursor, i, cursor.first_piece(slot, i, others));
  }

  __device__ void broadcast_to_piece(const tile_cursor &cursor, int i, index_range piece) const {
    if (piece.count() <= 0) return;
    fragment gradient = y_grad_of(i);
    int begin = window_offset(i), end = window_offset(i + 1);
    if (slot.type == POOL_AVERAGE || slot.type == POOL_SQRT) {
      // The window's offsets are clamped to the block's rows, so the length of a sequence that
      // reaches beyond those comes from global memory.
      Real length = end - begin, values[N];
      if (begin < 0 || end > loop.rows)
        length = offset_at(&slot, cursor.base + i + 1) - offset_at(&slot, cursor.base + i);
#pragma unroll
      for (int k = 0; k < N; k++) values[k] = gradient.get(k);
      divide(values, slot.type, length);
      gradient = fragment::from(values);
    }
    if (slot.type < POOL_FIRST) return fill(cursor, piece, gradient);
    fill(cursor, piece, fragment{});
    int chosen = slot.type == POOL_FIRST ? begin : end - 1;
    if (piece.begin <= chosen && chosen < piece.end)
      lane.store(shared_at<T>(shared_offset_of(cursor, chosen)), gradient);
  }

  // Writes `value` to every row of a piece.
  __device__ void fill(const tile_cursor &cursor, index_range piece, const fragment &value) const {
    int first = shared_offset_of(cursor, piece.begin), count = piece.count(),
        swizzle = swizzle_for(slot, lane.group, count), done = 0;
    auto put = [&](int rows) {
#pragma unroll
      for (int r = 0; r < rows; r++, done++)
        lane.store(shared_at<T>(first + (done ^ swizzle) * slot.x_layout.pitch), value);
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
    for (int k = 0; k < N; k++) best.at[k].update(later.at[k]);
  }

  template <int Rows>
  __device__ void add_batch(accumulator &best, int &row, int &at) const {
    Real sign = slot.type == POOL_MIN ? -1 : 1;
    fragment rows[Rows];
#pragma unroll
    for (int r = 0; r < Rows; r++) rows[r] = lane.load(shared_at<T>(at + r * slot.x_layout.pitch));
#pragma unroll
    for (int r = 0; r < Rows; r++, row++, at += slot.x_layout.pitch) {
      lane.store(shared_at<T>(at), fragment{});
      const Real factor =
          LooksUp && slot.weights ? sign * weight_of<T>(slot, loop.first_row + row) : sign;
#pragma unroll
      for (int k = 0; k < N; k++) best.at[k].update({rows[r].get(k) * factor, row});
    }
  }

  // Compares the piece's rows with the best so far, and leaves zeros in their place.
  __device__ void add_rows(accumulator &best, const tile_cursor &cursor, index_range piece) const {
    int row = piece.begin, at = shared_offset_of(cursor, row);
#pragma unroll 1
    while (row + rows_in_flight <= piece.end) add_batch<rows_in_flight>(best, row, at);
#pragma unroll 1
    while (row < piece.end) add_batch<1>(best, row, at);
  }

  // Writes the gradient of sequence `i` to each column's argmax. That row is in this tile, or else
  // in an earlier one, which is already in global memory.
  __device__ void finish(const accumulator &best, const tile_cursor &cursor, int i) const {
    if (window_offset(i) == window_offset(i + 1)) return;
    fragment gradient = y_grad_of(i);
#pragma unroll
    for (int k = 0; k < N; k++) {
      if (lane.has_column(k) && best.at[k].row >= cursor.tile.begin)
        shared_at<T>(shared_offset_of(cursor, best.at[k].row))[k * lane.column_step] =
            gradient.raw(k);
    }
    if (window_offset(i) >= cursor.tile.begin) return;
    T *stored = x_grad_row<T>(slot, loop.first_row) + loop.first_column + lane.column;
#pragma unroll
    for (int k = 0; k < N; k++) {
      if (lane.has_column(k) && best.at[k].row < cursor.tile.begin)
        stored[best.at[k].row * slot.width + k * lane.column_step] = gradient.raw(k);
    }
  }

  __device__ void leave_partial(const accumulator &best, const tile_cursor &cursor, int i,
                                bool goes_on) const {
    auto *to = partial_row<partial_argmax<T>>(loop.params, slot, loop.partition, goes_on) +
               loop.first_column + lane.column;
#pragma unroll
    for (int k = 0; k < N; k++) {
      const int position = best.at[k].row + (cursor.base + i - loop.first_sequence);
      if (lane.has_column(k)) to[k * lane.column_step] = {best.at[k].value, position};
    }
  }
};

// The first pass.
template <class T, int Capacity, bool LooksUp>
__global__ void __launch_bounds__(block_threads, blocks_per_multiprocessor)
    write_partitions(const __grid_constant__ pool_params<Capacity> params) {
  block_work work = params.find_work();
  if (work.partition >= work.slot.partitions) return;
  tile_loop<T, LooksUp> loop(params, work);
  bool are_offsets_valid;
  with_lane_layout(loop.slot.layout, [&](auto layout) {
    gradient_writer<T, LooksUp, decltype(layout)::value> visitor{loop};
    are_offsets_valid = loop.template run<decltype(layout)::value>(visitor);
  });
  finish_loads();
  if (!are_offsets_valid) loop.report_bad_offsets();
  if (is_max_or_min(loop.slot.type)) loop.note_crossing();
  if (threadIdx.x == 0 && loop.first_column == 0)
    params.met_bad_offsets[loop.slot.first_partition + loop.partition] = !are_offsets_valid;
}

// The Combiner of max and min; see combine_partials.cuh.
template <class T>
struct argmax_combiner {
  using partial = partial_argmax<T>;
  using accumulator = argmax<ext::computing<T>, int64_t>;  // its `row` is an item of the merge path
  const common_params &params;
  const planned_slot &slot;

  __device__ accumulator neutral() const { return {-INFINITY, INT64_MAX}; }
  __device__ accumulator from_partial(partial left, uint32_t partition) const {
    return {left.value, int64_t{partition} * slot.partition_items + left.row};
  }
  __device__ void add(accumulator &best, accumulator other) const {
    accumulator later = other.row < best.row ? best : other;
    if (other.row < best.row) best = other;
    best.update(later);
  }
  __device__ void finish(const crossing_sequence &crossing, int64_t column,
                         accumulator best) const {
    x_grad_row<T>(slot, best.row - crossing.sequence)[column] =
        y_row<T>(params, slot, crossing.sequence)[column];
  }
};

// The second pass.
template <class T, int Capacity>
__global__ void __launch_bounds__(block_threads)
    combine_or_fill_with_nan(const __grid_constant__ pool_params<Capacity> params) {
  block_work work = params.find_work();
  const planned_slot &slot = work.slot;
  wait_for_previous_kernel();
  if (work.partition >= slot.partitions) return;
  crossing_sequence crossing =
      is_max_or_min(slot.type) ? params.crossings[blockIdx.x] : crossing_sequence{};
  bool has_bad_offsets = false;
#pragma unroll 8
  for (uint32_t i = threadIdx.x; i < slot.partitions; i += block_threads)
    has_bad_offsets |= params.met_bad_offsets[slot.first_partition + i];
  if (!__syncthreads_or(has_bad_offsets))
    return combine_partials(params, work, crossing, argmax_combiner<T>{params, slot});

#pragma unroll 1
  for (int64_t row = work.partition; row < slot.rows; row += slot.partitions) {
    for (int c = threadIdx.x; c < work.columns; c += block_threads)
      x_grad_row<T>(slot, row)[work.first_column + c] = ext::narrow<T>(NAN);
  }
}

template <class T, int Capacity, bool LooksUp>
ext_status launch_passes(ext_call *call, const pool_job &job) {
  return for_each_launch<Capacity>(call, job, pool_method::gradient, [&](const auto &params) {
    EXT_TRY(launch_kernel(/*is_early=*/false, write_partitions<T, Capacity, LooksUp>,
                          {params.blocks, block_threads, size_t(params.shared_bytes), job.stream},
                          params));
    return launch_kernel(/*is_early=*/true, combine_or_fill_with_nan<T, Capacity>,
                         {params.blocks, block_threads, 0, job.stream}, params);
  });
}

}  // namespace

// A launch takes longer the larger its params are, so one slot of dense rows gets a kernel of its
// own.
ext_status pool_grad_gpu(ext_call *call, const pool_job *job) {
  return ext::with_float_type(job->dtype, [&](auto zero) {
    using T = decltype(zero);
    if (job->slots[0].ids) return launch_passes<T, slots_per_launch, true>(call, *job);
    return (job->slot_count > 1 ? launch_passes<T, slots_per_launch, false>
                                : launch_passes<T, 1, false>)(call, *job);
  });
}
