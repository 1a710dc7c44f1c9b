// emb_layernorm's side of table_grad.h on a GPU: a kernel that writes each token's keys, and the
// Terms that recompute its term for sum.cuh. emb_layernorm.h has the formulas.
#include "../table_grad/sum.cuh"
#include "emb_layernorm.h"

namespace {

constexpr int key_threads = 256;

// A thread takes one token. blockIdx.y is the table, or one past the last to write the token_rows.
__global__ void write_keys(const __grid_constant__ table_grad grad,
                           const __grid_constant__ token_terms terms,
                           const __grid_constant__ id_sources sources) {
  let_next_kernel_start();
  const ext_gather &gather = terms.gather;
  const uint64_t token = uint64_t{blockIdx.x} * key_threads + threadIdx.x,
                 outer = token / gather.inner_size, inner = token - outer * gather.inner_size;
  if (outer >= gather.outer_size) return;
  if (blockIdx.y == grad.table_count) return write_token_rows(&terms, outer, inner);
  write_token_key(&grad, &grad.tables_on_gpu[blockIdx.y], &gather, sources.of[blockIdx.y], outer,
                  inner);
}

// The Terms of sum.cuh.
template <class T>
struct terms_of_tokens : token_terms {
  using element = T;
  using Real = ext::computing<T>;
  static constexpr int extra_count = EXTRA_SUMS, in_flight = 2, blocks_per_multiprocessor = 4;
  static constexpr int packed_lanes = 32;
  // The rows of this many tables are loaded together, as registers allow. The rest follow singly.
  static constexpr int early_tables = 3;

  struct alignas(16) staged {
    const T *y_grad, *rows[LISTED_TABLES];  // at the tile's first column
    Real record[RECORD_SIZE];
    int small_row;
    int64_t token;
  };

  __device__ staged stage(const summed_table &, int64_t token, int64_t first_column) const {
    const token_rows own = rows_of_tokens[token];
    staged term;
    term.token = token;
    term.y_grad = static_cast<const T *>(y_grad) + token * gather.width + first_column;
#pragma unroll
    for (int i = 0; i < RECORD_SIZE; i++)
      term.record[i] = static_cast<const Real *>(records)[token * RECORD_SIZE + i];
    term.small_row = uint64_t(own.small_row) < SMALL_TABLE_ROWS ? own.small_row : -1;
#pragma unroll
    for (int k = 0; k < LISTED_TABLES; k++)
      term.rows[k] = static_cast<const T *>(own.rows[k]) + first_column;
    return term;
  }

  template <class Lane>
  struct reader {
    using fragment = typename Lane::fragment;
    static constexpr int N = Lane::N;
    using accumulator = real_array<Real, N>;

    struct loaded {
      fragment y_grad, rows[early_tables];
    };

    const terms_of_tokens &terms;
    const Lane &lane;
    int64_t first_column;
    Real scale[N];

    __device__ reader(const terms_of_tokens &terms, const Lane &lane, int64_t first_column)
        : terms(terms), lane(lane), first_column(first_column) {
#pragma unroll
      for (int k = 0; k < N; k++) {
        const int64_t column = lane.is_active() && lane.has_column(k)
                                   ? first_column + lane.column + k * lane.column_step
                                   : 0;
        scale[k] = static_cast<const Real *>(terms.scale)[column];
      }
    }

    __device__ void prefetch(const staged &term) const {
      ext::prefetch(term.y_grad + lane.column);
      ext::prefetch(term.rows[prefetched_table(&terms)] + lane.column);
    }

    __device__ fragment load_row(const T *row) const {
      __builtin_assume(__isGlobal(row));
      return lane.load(row + lane.column);
    }

    __device__ loaded load(const staged &term) const {
      loaded from{load_row(term.y_grad)};
#pragma unroll
      for (int k = 0; k < early_tables; k++) {
        if (k == 0 || k < terms.gather.count) from.rows[k] = load_row(term.rows[k]);
      }
      return from;
    }

    __device__ void add(const staged &term, const loaded &from, accumulator &sum,
                        accumulator *extras, bool has_extras) const {
      Real v[N];
#pragma unroll
      for (int c = 0; c < N; c++) {
        v[c] = from.rows[0].get(c);
#pragma unroll
        for (int k = 1; k < early_tables; k++) v[c] += from.rows[k].get(c);
      }
#pragma unroll 1
      for (int k = early_tables; k < terms.gather.count; k++) {
        const fragment row = load_row(
            k < LISTED_TABLES
                ? term.rows[k]
                : static_cast<const T *>(find_unlisted_row(&terms, k, term.token)) + first_column);
#pragma unroll
        for (int c = 0; c < N; c++) v[c] += row.get(c);
      }
      const Real *record = term.record;
      Real unscaled[N];  // the term, before it is multiplied by FACTOR
#pragma unroll
      for (int c = 0; c < N; c++) {
        v[c] -= record[RECORD_CENTRE];
        unscaled[c] =
            fma(v[c], record[RECORD_SLOPE], from.y_grad.get(c) * scale[c] + record[RECORD_OFFSET]);
        sum.at[c] = fma(unscaled[c], record[RECORD_FACTOR], sum.at[c]);
      }
      if (!has_extras) return;
#pragma unroll
      for (int c = 0; c < N; c++) {
        const Real x = fma(v[c], record[RECORD_FACTOR], record[RECORD_SHIFT]);
        extras[SCALE_SUM].at[c] = fma(from.y_grad.get(c), x, extras[SCALE_SUM].at[c]);
        extras[BIAS_SUM].at[c] += from.y_grad.get(c);
      }
#pragma unroll
      for (int i = 0; i < SMALL_TABLE_ROWS * N; i++) {
        Real &own = extras[SMALL_TABLE_SUMS + i / N].at[i % N];
        own = term.small_row == i / N ? fma(unscaled[i % N], record[RECORD_FACTOR], own) : own;
      }
    }
  };
};

}  // namespace

ext_status write_token_keys_gpu(const table_grad *grad, const token_terms *terms,
                                id_sources sources) {
  if (grad->key_count == 0) return EXT_OK;
  const dim3 grid(ext_ceil_div(grad->tables[0].keys, key_threads),
                  grad->table_count + !!terms->rows_of_tokens);
  return launch_kernel(/*is_early=*/false, write_keys, {grid, key_threads, 0, grad->stream}, *grad,
                       *terms, sources);
}

ext_status sum_tokens_gpu(const table_grad *grad, const token_terms *terms) {
  return ext::with_float_type(terms->gather.dtype, [&](auto zero) {
    return table_grad_sum(*grad, terms_of_tokens<decltype(zero)>{*terms});
  });
}
