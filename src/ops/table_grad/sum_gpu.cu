// The step "sum" for scaled rows, and the step "join" for any terms, on a GPU.
#include "sum.cuh"

namespace {

template <class T>
struct row_terms {
  using element = T;
  using Real = ext::computing<T>;
  static constexpr int extra_count = 0, in_flight = 4, processor_blocks = 7, packed_lanes = 16;

  struct alignas(16) staged {
    const T *first;  // of the strip
    Real factor;
  };

  scaled_rows given;

  __device__ staged stage(const summed_table &t, int64_t entry, int64_t first_column) const {
    const scaled_row term =
        given.rows ? given.rows[entry]
                   : scaled_row{static_cast<const T *>(given.dense) + entry * t.width, 1};
    if (!term.row) return {nullptr, NAN};
    return {static_cast<const T *>(term.row) + first_column, Real(term.factor)};
  }

  template <class Lane>
  struct reader {
    using fragment = typename Lane::fragment;
    using accumulator = real_array<Real, Lane::N>;
    const Lane &lane;

    __device__ reader(const row_terms &, const Lane &lane, int64_t) : lane(lane) {}

    __device__ void prefetch(const staged &) const {}  // enough loads are in flight

    __device__ fragment load(const staged &term) const {
      return term.first ? lane.load(term.first + lane.column) : fragment{};
    }

    __device__ void add(const staged &term, const fragment &row, accumulator &sum, accumulator *,
                        bool) const {
#pragma unroll
      for (int k = 0; k < Lane::N; k++) sum.at[k] = fma(row.get(k), term.factor, sum.at[k]);
    }
  };
};

// A block of the join takes some columns of `join_warps` rows. A warp makes a row of a few partial
// sums by itself, and all the warps share a longer one.
constexpr int join_warps = 8, lane_sums = 4, join_columns = 32 * lane_sums, join_in_flight = 8;

// Every `step`-th partial sum from `first` on, for a thread's columns. It is in double, since their
// count has no bound.
template <class Real>
__device__ real_array<double, lane_sums> add_partials(const table_grad &g, const join &j,
                                                      int64_t column, int first, int step) {
  real_array<double, lane_sums> sums{};
  const int room = ext_min(j.table->width - column, lane_sums);
  const int64_t gap = joined_partial(&j, 1 + step) - joined_partial(&j, 1);
  for (int64_t i = first; i < j.count && room > 0; i += join_in_flight * step) {
    const Real *all = static_cast<const Real *>(g.partials) + column;
    const Real *from = all + joined_partial(&j, i), *next = all + joined_partial(&j, i + step);
    const int left = ext_min(j.count - i, join_in_flight * step);
    Real partials[join_in_flight][lane_sums] = {};
#pragma unroll
    for (int u = 0; u < join_in_flight; u++, from = next, next += gap) {
#pragma unroll
      for (int k = 0; k < lane_sums; k++) {
        if (u * step < left && k < room) partials[u][k] = from[k];
      }
    }
#pragma unroll
    for (int u = 0; u < join_in_flight * lane_sums; u++)
      sums.at[u % lane_sums] += partials[u / lane_sums][u % lane_sums];
  }
  return sums;
}

template <class Real>
__global__ void __launch_bounds__(32 * join_warps, 12 / sizeof(Real))
    join_chunks(const __grid_constant__ table_grad g) {
  __shared__ join joins[join_warps];
  __shared__ real_array<double, lane_sums> totals[join_warps][32];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int64_t number = blockIdx.x + int64_t{warp} * gridDim.x;  // which spreads the long ones
  if (lane == 0)
    joins[warp] = number < g.extra_count + g.chunks ? join_at(&g, g.tables_on_gpu, number) : join{};
  wait_for_previous_kernel();
  __syncthreads();
  auto run = [&](const join &j, bool is_shared) {
    if (!j.target.data || (j.count > join_in_flight) != is_shared) return;
    for (int64_t first = int64_t{blockIdx.y} * join_columns; first < j.table->width;
         first += int64_t{gridDim.y} * join_columns) {
      const int64_t column = first + lane * lane_sums;
      auto sums =
          add_partials<Real>(g, j, column, is_shared ? warp : 0, is_shared ? join_warps : 1);
      if (is_shared) {
        __syncthreads();
        totals[warp][lane] = sums;
        __syncthreads();
        if (warp > 0) continue;
      }
#pragma unroll
      for (int k = 0; k < lane_sums; k++) {
        for (int other = 1; is_shared && other < join_warps; other++)
          sums.at[k] += totals[other][lane].at[k];
        if (column + k < j.table->width) store_joined(&j, column + k, sums.at[k]);
      }
    }
  };
  run(joins[warp], false);
#pragma unroll 1
  for (const join &j : joins) run(j, true);
}

}  // namespace

ext_status table_grad_join_gpu(const table_grad *g) {
  int64_t height = 0;
  for (int k = 0; k < g->table_count; k++)
    height = ext_max(height, ext_ceil_div(g->tables[k].width, join_columns));
  const dim3 grid(ext_ceil_div(g->extra_count + g->chunks, join_warps),
                  ext_min(height, max_grid_height));
  if (grid.x == 0 || grid.y == 0) return EXT_OK;
  const auto kernel = g->computing == EXT_FLOAT64 ? join_chunks<double> : join_chunks<float>;
  return launch_kernel(/*is_early=*/g->chunks > 0, kernel, {grid, 32 * join_warps, 0, g->stream},
                       *g);
}

ext_status table_grad_sum_rows_gpu(const table_grad *g, scaled_rows terms) {
  return ext::with_float_type(
      terms.dtype, [&](auto zero) { return table_grad_sum(*g, row_terms<decltype(zero)>{terms}); });
}
