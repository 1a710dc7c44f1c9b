// The step "sum" for scaled rows, and the step "join" for any terms, on a GPU.
#include "sum.cuh"

namespace {

template <class T>
struct row_terms {
  using element = T;
  using Real = ext::computing<T>;
  static constexpr int extra_count = 0, in_flight = 4, processor_blocks = 8;

  struct alignas(16) staged {
    const T *first;  // of the strip
    Real factor;
  };

  scaled_rows given;

  __device__ staged stage(const summed_table &t, int64_t entry, int64_t first_column,
                          int columns) const {
    const scaled_row term =
        given.rows ? given.rows[entry]
                   : scaled_row{static_cast<const T *>(given.dense) + entry * t.width, 1};
    if (!term.row) return {nullptr, NAN};
    const T *first = static_cast<const T *>(term.row) + first_column;
    prefetch_piece(first, columns);
    return {first, Real(term.factor)};
  }

  template <class Lane>
  struct reader {
    using part = typename Lane::part;
    using total = values<Real, Lane::N>;
    const Lane &me;

    __device__ reader(const row_terms &, const Lane &me, int64_t) : me(me) {}

    __device__ part load(const staged &term) const {
      return term.first ? me.load(term.first + me.column) : part{};
    }

    __device__ void add(const staged &term, const part &row, total &sum, total *, bool) const {
#pragma unroll
      for (int k = 0; k < Lane::N; k++) sum.at[k] = fma(row.get(k), term.factor, sum.at[k]);
    }
  };
};

// In a block of the join, each warp takes every `join_warps`-th partial sum of some columns.
constexpr int join_warps = 8, lane_sums = 4, join_columns = 32 * lane_sums;

// In double, since the count of partial sums has no bound.
template <class Real>
__global__ void __launch_bounds__(32 * join_warps)
    join_chunks(const __grid_constant__ table_grad g) {
  constexpr int in_flight = 8;
  __shared__ double totals[join_warps][join_columns];
  const join j = join_at(&g, g.tables_on_gpu, blockIdx.x);
  wait_for_previous_kernel();
  if (!j.target.data) return;
  const int warp = threadIdx.x / 32, own = threadIdx.x % 32 * lane_sums;
  for (int64_t first = int64_t{blockIdx.y} * join_columns; first < j.table->width;
       first += int64_t{gridDim.y} * join_columns) {
    const int columns = ext_min(join_columns, j.table->width - first);
    double sums[lane_sums] = {};
    for (int64_t i = warp; i < j.count && own < columns; i += in_flight * join_warps) {
      values<Real, lane_sums> partials[in_flight] = {};
#pragma unroll
      for (int u = 0; u < in_flight; u++) {
        const Real *from = static_cast<const Real *>(g.partials) +
                           joined_partial(&j, i + u * join_warps) + first + own;
#pragma unroll
        for (int k = 0; k < lane_sums; k++) {
          if (i + u * join_warps < j.count && own + k < columns) partials[u].at[k] = from[k];
        }
      }
#pragma unroll
      for (int u = 0; u < in_flight * lane_sums; u++)
        sums[u % lane_sums] += partials[u / lane_sums].at[u % lane_sums];
    }
#pragma unroll
    for (int k = 0; k < lane_sums; k++) totals[warp][own + k] = sums[k];
    __syncthreads();
    if (threadIdx.x < columns) {
      double sum = 0;
      for (const auto &of_warp : totals) sum += of_warp[threadIdx.x];
      store_joined(&j, first + threadIdx.x, sum);
    }
    __syncthreads();
  }
}

}  // namespace

ext_status table_grad_join_gpu(const table_grad *g) {
  int64_t height = 0;
  for (int k = 0; k < g->table_count; k++)
    height = ext_max(height, ext_ceil_div(g->tables[k].width, join_columns));
  const dim3 grid(g->extra_count + g->chunks, ext_min(height, max_grid_height));
  if (grid.x == 0 || grid.y == 0) return EXT_OK;
  const auto kernel = g->computing == EXT_FLOAT64 ? join_chunks<double> : join_chunks<float>;
  return launch_kernel(g->chunks > 0, kernel, {grid, 32 * join_warps, 0, g->stream}, *g);
}

ext_status table_grad_sum_rows_gpu(const table_grad *g, scaled_rows terms) {
  return ext::with_float_type(
      terms.dtype, [&](auto zero) { return table_grad_sum(*g, row_terms<decltype(zero)>{terms}); });
}
