// Two steps of table_grad.h on a GPU: "sum" for terms that are scaled rows, and "combine" for any
// terms.
#include "sum.cuh"

namespace {

// The Terms of sum.cuh for scaled_rows.
template <class T>
struct row_terms {
  using element = T;
  using Real = ext::computing<T>;
  static constexpr int extra_count = 0, in_flight = 4, blocks_per_multiprocessor = 7,
                       packed_lanes = 16;

  struct alignas(16) staged {
    const T *first;  // the row, at the tile's first column; null for a term of NaN
    Real factor;
  };

  scaled_rows given;

  __device__ staged stage(const summed_table &table, int64_t entry, int64_t first_column) const {
    const scaled_row term =
        given.rows ? given.rows[entry]
                   : scaled_row{static_cast<const T *>(given.dense) + entry * table.width, 1};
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

// A block of the step "combine" takes some columns of `combine_warps` lists of partial sums. A warp
// adds up a short list by itself, and all the warps share a longer one. A lane has `sums_per_lane`
// columns, and loads `combine_in_flight` partial sums at once.
constexpr int combine_warps = 8, sums_per_lane = 4, combine_columns = 32 * sums_per_lane,
              combine_in_flight = 8;

// Adds every `step`-th partial sum of a list, from `first` on, for a lane's columns. It works in
// double, since there is no limit to their number.
template <class Real>
__device__ real_array<double, sums_per_lane> add_partials(const table_grad &grad,
                                                          const partial_list &list, int64_t column,
                                                          int first, int step) {
  real_array<double, sums_per_lane> sums{};
  const int columns_left = ext_min(list.table->width - column, sums_per_lane);
  const int64_t gap = nth_partial(&list, 1 + step) - nth_partial(&list, 1);
  for (int64_t i = first; i < list.count && columns_left > 0; i += combine_in_flight * step) {
    const Real *all = static_cast<const Real *>(grad.partials) + column;
    const Real *from = all + nth_partial(&list, i), *next = all + nth_partial(&list, i + step);
    const int left = ext_min(list.count - i, combine_in_flight * step);
    Real partials[combine_in_flight][sums_per_lane] = {};
#pragma unroll
    for (int u = 0; u < combine_in_flight; u++, from = next, next += gap) {
#pragma unroll
      for (int k = 0; k < sums_per_lane; k++) {
        if (u * step < left && k < columns_left) partials[u][k] = from[k];
      }
    }
#pragma unroll
    for (int u = 0; u < combine_in_flight * sums_per_lane; u++)
      sums.at[u % sums_per_lane] += partials[u / sums_per_lane][u % sums_per_lane];
  }
  return sums;
}

template <class Real>
__global__ void __launch_bounds__(32 * combine_warps, 12 / sizeof(Real))
    combine_partials(const __grid_constant__ table_grad grad) {
  __shared__ partial_list lists[combine_warps];
  __shared__ real_array<double, sums_per_lane> warp_sums[combine_warps][32];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  // Consecutive lists go to different blocks, which spreads out the long ones.
  const int64_t number = blockIdx.x + int64_t{warp} * gridDim.x;
  if (lane == 0)
    lists[warp] = number < grad.extra_count + grad.chunks
                      ? partial_list_at(&grad, grad.tables_on_gpu, number)
                      : partial_list{};
  wait_for_previous_kernel();
  __syncthreads();
  auto combine = [&](const partial_list &list, bool is_shared) {
    if (!list.target.data || (list.count > combine_in_flight) != is_shared) return;
    for (int64_t first = int64_t{blockIdx.y} * combine_columns; first < list.table->width;
         first += int64_t{gridDim.y} * combine_columns) {
      const int64_t column = first + lane * sums_per_lane;
      auto sums = add_partials<Real>(grad, list, column, is_shared ? warp : 0,
                                     is_shared ? combine_warps : 1);
      if (is_shared) {
        __syncthreads();
        warp_sums[warp][lane] = sums;
        __syncthreads();
        if (warp > 0) continue;
      }
#pragma unroll
      for (int k = 0; k < sums_per_lane; k++) {
        for (int other = 1; is_shared && other < combine_warps; other++)
          sums.at[k] += warp_sums[other][lane].at[k];
        if (column + k < list.table->width) store_combined(&list, column + k, sums.at[k]);
      }
    }
  };
  // First each warp's own list, if it is short, and then all the long ones.
  combine(lists[warp], false);
#pragma unroll 1
  for (const partial_list &list : lists) combine(list, true);
}

}  // namespace

ext_status table_grad_combine_gpu(const table_grad *grad) {
  int64_t height = 0;
  for (int k = 0; k < grad->table_count; k++)
    height = ext_max(height, ext_ceil_div(grad->tables[k].width, combine_columns));
  const dim3 grid(ext_ceil_div(grad->extra_count + grad->chunks, combine_warps),
                  ext_min(height, max_grid_height));
  if (grid.x == 0 || grid.y == 0) return EXT_OK;
  const auto kernel =
      grad->computing == EXT_FLOAT64 ? combine_partials<double> : combine_partials<float>;
  return launch_kernel(/*is_early=*/grad->chunks > 0, kernel,
                       {grid, 32 * combine_warps, 0, grad->stream}, *grad);
}

ext_status table_grad_sum_rows_gpu(const table_grad *grad, scaled_rows terms) {
  return ext::with_float_type(terms.dtype, [&](auto zero) {
    return table_grad_sum(*grad, row_terms<decltype(zero)>{terms});
  });
}
