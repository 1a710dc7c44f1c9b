// The step "sum" on a GPU, for any kind of term.
//
// A block takes one strip of one chunk, and each of its groups an equal part of the keys. A group
// stores the runs that lie within its part. Runs that cross groups meet in shared memory, just as
// those that cross chunks do in the step "join". Blocks go strip by strip, so that what one table's
// terms read of a strip may still be in L2 for the next table's.
//
// The Terms have:
//
//   element, extra_count              the type that they read, and how many extra sums they make
//   in_flight, processor_blocks       terms that a thread loads at once, and blocks that must fit
//   packed_lanes                      across a strip of aligned rows, at most
//   staged stage(table, entry, first_column)
//                                     what a term needs, found once for the block
//   reader<Lane>(terms, lane, first_column), which has:
//     prefetch(staged)                two turns before the load
//     loaded load(staged)
//     add(staged, loaded, sum, extras, has_extras)
#pragma once

#include "../lanes.cuh"
#include "../launch.cuh"
#include "table_grad.h"

constexpr int sum_threads = 128;

// How a table's rows are cut into even strips.
struct strips {
  int64_t count;
  int columns, lanes;

  __host__ __device__ strips(const summed_table &t, int size, int packed_lanes) {
    constexpr int loose_lanes = 32;  // at most: whole cache lines of each row
    const int each =
        columns_per_lane(t.is_packed ? lane_layout::packed : lane_layout::strided, size);
    const int64_t all_lanes = ext_max(ext_ceil_div(t.width, each), 1);
    lanes =
        ext_ceil_div(all_lanes, ext_ceil_div(all_lanes, t.is_packed ? packed_lanes : loose_lanes));
    columns = lanes * each;
    count = ext_ceil_div(t.width, columns);
  }
};

template <class Terms>
struct chunk_memory {
  typename Terms::staged entries[CHUNK_KEYS];
  int64_t rows[1 + CHUNK_KEYS + 1];          // with those of the keys before and after
  alignas(16) char heads[sum_threads * 32];  // each thread's part of a run that began earlier
};

template <class Terms, lane_layout Layout>
struct chunk_summer {
  using Real = ext::computing<typename Terms::element>;
  using Lane = group_lane<typename Terms::element, Layout>;
  static constexpr int N = Lane::N, in_flight = Terms::in_flight;
  using accumulator = real_array<Real, N>;

  const table_grad &g;
  const summed_table &t;
  const chunk_memory<Terms> &shared;
  accumulator *heads;
  int64_t chunk, first_column;
  int count, lanes, groups;
  Lane lane;
  int each = (count + groups - 1) / groups;  // keys for each group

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

  __device__ void store_row(int64_t row, const accumulator &sum) const {
    if (!t.gradient || row == t.rows) return;
    if constexpr (sizeof(Real) == 4) {
      if (t.dtype == EXT_FLOAT16)
        return store_as(static_cast<ext_float16 *>(t.gradient) + row * t.width, sum);
      if (t.dtype == EXT_BFLOAT16)
        return store_as(static_cast<ext_bfloat16 *>(t.gradient) + row * t.width, sum);
    }
    store_as(static_cast<Real *>(t.gradient) + row * t.width, sum);
  }

  __device__ void store_partial(int which, const accumulator &sum) const {
    store_as(static_cast<Real *>(g.partials) + partial_at(&t, chunk, which), sum);
  }

  // Adds the heads of the groups from `first` on, while `is_wanted` holds of their first key.
  template <class Wanted>
  __device__ void add_heads(accumulator &sum, int first, Wanted is_wanted) const {
    for (int group = first; group * each < count && is_wanted(group * each); group++) {
      const accumulator head = heads[threadIdx.x + (group - int(lane.group)) * lanes];
#pragma unroll
      for (int k = 0; k < N; k++) sum.at[k] += head.at[k];
    }
  }

  __device__ void run(const Terms &terms) const {
    const int begin = lane.is_active() ? min(lane.group * each, count) : count,
              end = min(begin + each, count);
    const bool has_extras = Terms::extra_count > 0 && t.partials_per_chunk > FIRST_EXTRA;
    const typename Terms::template reader<Lane> reader(terms, lane, first_column);
    accumulator sum{}, extras[Terms::extra_count + 1] = {};
    bool is_head = row(begin - 1) == row(begin);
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

    if (goes_on && !is_head) {
      const int64_t own = row(end - 1);
      add_heads(sum, lane.group + 1, [&](int i) { return row(i) == own; });
      row(count) == own ? store_partial(TAIL, sum) : store_row(own, sum);
    }
    const bool leads = lane.group == 0 && lane.is_active();
    if (leads && row(-1) == row(0)) {
      add_heads(sum = {}, 0, [&](int i) { return row(i) == row(0); });
      store_partial(HEAD, sum);
    }
#pragma unroll
    for (int e = 0; e < Terms::extra_count; e++) {
      if (!has_extras) return;
      __syncthreads();
      heads[threadIdx.x] = extras[e];
      __syncthreads();
      if (!leads) continue;
      add_heads(extras[e], 1, [](int) { return true; });
      store_partial(FIRST_EXTRA + e, extras[e]);
    }
  }
};

template <class Terms>
__global__ void __launch_bounds__(sum_threads, Terms::processor_blocks)
    sum_chunks(const __grid_constant__ table_grad g, const __grid_constant__ Terms terms,
               int packed_lanes) {
  __shared__ chunk_memory<Terms> shared;
  __shared__ summed_table t;
  const summed_table *table = table_of_chunk(g.tables_on_gpu, g.table_count, blockIdx.x);
  if (threadIdx.x < sizeof t / 8)
    reinterpret_cast<uint64_t *>(&t)[threadIdx.x] =
        reinterpret_cast<const uint64_t *>(table)[threadIdx.x];
  wait_for_previous_kernel();
  let_next_kernel_start();  // which needs the sorted keys too
  __syncthreads();
  const strips cut(t, sizeof(typename Terms::element), packed_lanes);
  const int64_t chunk = blockIdx.x - t.first_chunk, first = chunk * CHUNK_KEYS;
  const int count = ext_min(CHUNK_KEYS, t.keys - first), groups = sum_threads / cut.lanes;
#pragma unroll 1
  for (int64_t strip = blockIdx.y; strip < cut.count; strip += gridDim.y) {
    const int64_t first_column = strip * cut.columns;
    const int columns = ext_min(cut.columns, t.width - first_column);
    if (threadIdx.x < 2)
      shared.rows[threadIdx.x * (count + 1)] =
          row_of_key(&g, &t, threadIdx.x ? first + count : first - 1);
#pragma unroll
    for (int turn = 0; turn < CHUNK_KEYS / sum_threads; turn++) {
      const int i = turn * sum_threads + threadIdx.x;
      const int64_t key = first + min(i, count - 1);  // with no branch, so that the turns overlap
      const auto staged = terms.stage(t, entry_of(&g, g.keys[t.first_key + key]), first_column);
      if (i < count) shared.rows[1 + i] = row_of_key(&g, &t, key), shared.entries[i] = staged;
    }
    __syncthreads();
    auto run = [&](auto layout) {
      using summer = chunk_summer<Terms, decltype(layout)::value>;
      summer{g,      t,
             shared, reinterpret_cast<typename summer::accumulator *>(shared.heads),
             chunk,  first_column,
             count,  cut.lanes,
             groups, {uint32_t(cut.lanes), groups, columns}}
          .run(terms);
    };
    t.is_packed ? run(std::integral_constant<lane_layout, lane_layout::packed>{})
                : run(std::integral_constant<lane_layout, lane_layout::strided>{});
    __syncthreads();
  }
}

constexpr int max_grid_height = 65535;

// The steps "sum", "clear" and "join".
template <class Terms>
ext_status table_grad_sum(const table_grad &g, const Terms &terms) {
  const auto strips_of = [&](int packed_lanes) {
    int64_t most = 0;
    for (int k = 0; k < g.table_count; k++)
      most =
          ext_max(most, strips(g.tables[k], sizeof(typename Terms::element), packed_lanes).count);
    return most;
  };
  constexpr int enough_blocks = 512, narrow_lanes = 16;  // to fill a large GPU
  const int lanes = g.chunks * strips_of(Terms::packed_lanes) < enough_blocks ? narrow_lanes
                                                                              : Terms::packed_lanes;
  const dim3 grid(g.chunks, ext_min(strips_of(lanes), max_grid_height));
  if (grid.x > 0 && grid.y > 0)
    EXT_TRY(launch_kernel(/*is_early=*/true, sum_chunks<Terms>, {grid, sum_threads, 0, g.stream}, g,
                          terms, lanes));
  EXT_TRY(table_grad_clear_gpu(&g));
  return table_grad_join_gpu(&g);
}
