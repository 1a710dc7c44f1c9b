// The step "sum" of table_grad.h on a GPU, for any kind of term. lanes.cuh explains groups, lanes
// and column tiles.
//
// A block takes one column tile of one chunk, and each of its groups an equal share of the chunk's
// keys. A group stores the segments that lie within its share. Those that cross shares are combined
// in shared memory from heads and tails, just as those that cross chunks are in global memory.
// Blocks are ordered by column tile first, so that what one table's terms read of those columns may
// still be in the L2 cache for the next table's.
//
// The op describes its terms with a struct, `Terms`. See row_terms in sum_gpu.cu for an example.
//
//   element                      the type of the data that it reads
//   extra_count                  how many extra sums it makes
//   in_flight                    how many terms a thread loads before it adds any
//   blocks_per_multiprocessor    the occupancy to compile for
//   packed_lanes                 the most lanes in a group, if rows are aligned packs
//   stage(table, entry, first_column)
//                                returns a `staged`: the addresses and factors of an entry's term,
//                                which are found once and kept in shared memory
//   reader<Lane>(terms, lane, first_column), which has:
//     prefetch(staged)           is called two iterations before the load
//     load(staged)               returns this lane's part of the data
//     add(staged, loaded, sum, extras, has_extras)
//                                adds the term to `sum`, and updates the extra sums
#pragma once

#include "../lanes.cuh"
#include "../launch.cuh"
#include "table_grad.h"

constexpr int sum_threads = 128;

// How a table's rows are cut into even column tiles: `count` of them, each `columns` wide and
// covered by `lanes` lanes. `size` is the bytes of an element.
struct column_tiling {
  int64_t count;
  int columns, lanes;

  __host__ __device__ column_tiling(const summed_table &table, int size, int packed_lanes) {
    constexpr int strided_lanes = 32;  // the most in a group; they cover whole cache lines of a row
    const int per_lane =
        columns_per_lane(table.is_packed ? lane_layout::packed : lane_layout::strided, size);
    const int64_t all_lanes = ext_max(ext_ceil_div(table.width, per_lane), 1);
    lanes = ext_ceil_div(all_lanes,
                         ext_ceil_div(all_lanes, table.is_packed ? packed_lanes : strided_lanes));
    columns = lanes * per_lane;
    count = ext_ceil_div(table.width, columns);
  }
};

// A block's shared memory.
template <class Terms>
struct chunk_memory {
  typename Terms::staged entries[CHUNK_KEYS];
  int64_t rows[1 + CHUNK_KEYS + 1];  // each key's row, with those of the keys before and after
  alignas(16) char heads[sum_threads * 32];  // each thread's sum of a segment that began earlier
};

// One thread's work on a chunk of `count` keys.
template <class Terms, lane_layout Layout>
struct chunk_summer {
  using Real = ext::computing<typename Terms::element>;
  using Lane = group_lane<typename Terms::element, Layout>;
  static constexpr int N = Lane::N, in_flight = Terms::in_flight;
  using accumulator = real_array<Real, N>;

  const table_grad &grad;
  const summed_table &table;
  const chunk_memory<Terms> &shared;
  accumulator *heads;
  int64_t chunk, first_column;
  int count, lanes, groups;
  Lane lane;
  int keys_per_group = (count + groups - 1) / groups;

  // The row of the chunk's key `i`, for `i` from -1 to `count`.
  __device__ int64_t row(int i) const { return shared.rows[1 + i]; }

  template <class U>
  __device__ void store_as(U *row, const accumulator &sum) const {
    U *to = row + first_column + lane.column;
    if constexpr (Lane::is_packed) {
      ext::pack<U, N>::from(sum.at).store_streaming(to);
    } else {
#pragma unroll
      for (int k = 0; k < N; k++) {
        if (lane.has_column(k)) to[k * lane.column_step] = ext::narrow<U>(sum.at[k]);
      }
    }
  }

  // Stores a finished sum in the gradient, unless it is that of the spare row for bad ids.
  __device__ void store_row(int64_t row, const accumulator &sum) const {
    if (!table.gradient || row == table.rows) return;
    if constexpr (sizeof(Real) == 4) {
      if (table.dtype == EXT_FLOAT16)
        return store_as(static_cast<ext_float16 *>(table.gradient) + row * table.width, sum);
      if (table.dtype == EXT_BFLOAT16)
        return store_as(static_cast<ext_bfloat16 *>(table.gradient) + row * table.width, sum);
    }
    store_as(static_cast<Real *>(table.gradient) + row * table.width, sum);
  }

  __device__ void store_partial(int which, const accumulator &sum) const {
    store_as(static_cast<Real *>(grad.partials) + partial_offset(&table, chunk, which), sum);
  }

  // Adds the heads of the groups from `first` on, for as long as `is_wanted` is true of the index
  // of a group's first key.
  template <class Wanted>
  __device__ void add_heads(accumulator &sum, int first, Wanted is_wanted) const {
    for (int group = first; group * keys_per_group < count && is_wanted(group * keys_per_group);
         group++) {
      const accumulator head = heads[threadIdx.x + (group - int(lane.group)) * lanes];
#pragma unroll
      for (int k = 0; k < N; k++) sum.at[k] += head.at[k];
    }
  }

  __device__ void run(const Terms &terms) const {
    const int begin = lane.is_active() ? min(lane.group * keys_per_group, count) : count,
              end = min(begin + keys_per_group, count);
    const bool has_extras = Terms::extra_count > 0 && table.partials_per_chunk > FIRST_EXTRA;
    const typename Terms::template reader<Lane> reader(terms, lane, first_column);
    accumulator sum{}, extras[Terms::extra_count + 1] = {};
    bool is_head = row(begin - 1) == row(begin);  // the segment began before this share
#pragma unroll 1
    for (int first = begin; first < end; first += in_flight) {
      decltype(reader.load(shared.entries[0])) loaded[in_flight];
#pragma unroll
      for (int u = 0; u < in_flight; u++)
        loaded[u] = reader.load(shared.entries[min(first + u, end - 1)]);
#pragma unroll
      for (int u = 0; u < in_flight; u++)
        reader.prefetch(shared.entries[min(first + 2 * in_flight + u, end - 1)]);
#pragma unroll
      for (int u = 0, i = first; u < in_flight && i < end; u++, i++) {
        reader.add(shared.entries[i], loaded[u], sum, extras, has_extras);
        if (row(i) == row(i + 1)) continue;
        is_head ? void(heads[threadIdx.x] = sum) : store_row(row(i), sum);
        is_head = false;
        sum = {};
      }
    }
    const bool goes_on = begin < end && row(end - 1) == row(end);
    if (goes_on && is_head) heads[threadIdx.x] = sum;
    __syncthreads();

    // The group in which a segment begins adds the later groups' heads to its own tail.
    if (goes_on && !is_head) {
      const int64_t tail_row = row(end - 1);
      add_heads(sum, lane.group + 1, [&](int i) { return row(i) == tail_row; });
      row(count) == tail_row ? store_partial(TAIL, sum) : store_row(tail_row, sum);
    }
    // The first group does the same for a segment that began in an earlier chunk.
    const bool is_first_group = lane.group == 0 && lane.is_active();
    if (is_first_group && row(-1) == row(0)) {
      add_heads(sum = {}, 0, [&](int i) { return row(i) == row(0); });
      store_partial(HEAD, sum);
    }
#pragma unroll
    for (int e = 0; e < Terms::extra_count; e++) {
      if (!has_extras) return;
      __syncthreads();
      heads[threadIdx.x] = extras[e];
      __syncthreads();
      if (!is_first_group) continue;
      add_heads(extras[e], 1, [](int) { return true; });
      store_partial(FIRST_EXTRA + e, extras[e]);
    }
  }
};

// blockIdx.x is the chunk, and blockIdx.y the first column tile that the block takes.
template <class Terms>
__global__ void __launch_bounds__(sum_threads, Terms::blocks_per_multiprocessor)
    sum_chunks(const __grid_constant__ table_grad grad, const __grid_constant__ Terms terms,
               int packed_lanes) {
  __shared__ chunk_memory<Terms> shared;
  __shared__ summed_table table;
  const summed_table *global_table =
      table_of_chunk(grad.tables_on_gpu, grad.table_count, blockIdx.x);
  if (threadIdx.x < sizeof table / 8)
    reinterpret_cast<uint64_t *>(&table)[threadIdx.x] =
        reinterpret_cast<const uint64_t *>(global_table)[threadIdx.x];
  wait_for_previous_kernel();
  let_next_kernel_start();  // only now, since it reads the sorted keys too
  __syncthreads();
  const column_tiling tiling(table, sizeof(typename Terms::element), packed_lanes);
  const int64_t chunk = blockIdx.x - table.first_chunk, first = chunk * CHUNK_KEYS;
  const int count = ext_min(CHUNK_KEYS, table.keys - first), groups = sum_threads / tiling.lanes;
#pragma unroll 1
  for (int64_t tile = blockIdx.y; tile < tiling.count; tile += gridDim.y) {
    const int64_t first_column = tile * tiling.columns;
    const int columns = ext_min(tiling.columns, table.width - first_column);
    if (threadIdx.x < 2)
      shared.rows[threadIdx.x * (count + 1)] =
          row_of_key(&grad, &table, threadIdx.x ? first + count : first - 1);
#pragma unroll
    for (int batch = 0; batch < CHUNK_KEYS / sum_threads; batch++) {
      const int i = batch * sum_threads + threadIdx.x;
      const int64_t key = first + min(i, count - 1);  // no branch, so that these loads overlap
      const auto staged =
          terms.stage(table, entry_of_key(&grad, grad.keys[table.first_key + key]), first_column);
      if (i < count)
        shared.rows[1 + i] = row_of_key(&grad, &table, key), shared.entries[i] = staged;
    }
    __syncthreads();
    auto run = [&](auto layout) {
      using summer = chunk_summer<Terms, decltype(layout)::value>;
      summer{grad,   table,
             shared, reinterpret_cast<typename summer::accumulator *>(shared.heads),
             chunk,  first_column,
             count,  tiling.lanes,
             groups, {uint32_t(tiling.lanes), groups, columns}}
          .run(terms);
    };
    table.is_packed ? run(std::integral_constant<lane_layout, lane_layout::packed>{})
                    : run(std::integral_constant<lane_layout, lane_layout::strided>{});
    __syncthreads();
  }
}

constexpr int max_grid_height = 65535;  // CUDA's limit on gridDim.y

// Launches the steps "sum", "clear" and "combine".
template <class Terms>
ext_status table_grad_sum(const table_grad &grad, const Terms &terms) {
  const auto most_column_tiles = [&](int packed_lanes) {
    int64_t most = 0;
    for (int k = 0; k < grad.table_count; k++)
      most = ext_max(
          most, column_tiling(grad.tables[k], sizeof(typename Terms::element), packed_lanes).count);
    return most;
  };
  // With too few blocks to fill a large GPU, narrower column tiles make more of them.
  constexpr int enough_blocks = 512, narrow_lanes = 16;
  const int lanes = grad.chunks * most_column_tiles(Terms::packed_lanes) < enough_blocks
                        ? narrow_lanes
                        : Terms::packed_lanes;
  const dim3 grid(grad.chunks, ext_min(most_column_tiles(lanes), max_grid_height));
  if (grid.x > 0 && grid.y > 0)
    EXT_TRY(launch_kernel(/*is_early=*/true, sum_chunks<Terms>, {grid, sum_threads, 0, grad.stream},
                          grad, terms, lanes));
  EXT_TRY(table_grad_clear_gpu(&grad));
  return table_grad_combine_gpu(&grad);
}
