// Each token's keys, picks and term of emb_layernorm's gradient, on a GPU; see emb_layernorm.h.
#include "../table_grad/sum.cuh"
#include "emb_layernorm.h"

namespace {

constexpr int key_threads = 256;

// Each row of blocks takes a table, and one more may write the picks.
__global__ void write_keys(const __grid_constant__ table_grad g,
                           const __grid_constant__ token_terms terms,
                           const __grid_constant__ id_sources sources) {
  let_next_kernel_start();
  const ext_gather &gather = terms.gather;
  const uint64_t token = uint64_t{blockIdx.x} * key_threads + threadIdx.x,
                 outer = token / gather.inner_size, inner = token - outer * gather.inner_size;
  if (outer >= gather.outer_size) return;
  if (blockIdx.y == g.table_count) return write_token_picks(&terms, outer, inner);
  write_token_key(&g, &g.tables_on_gpu[blockIdx.y], &gather, sources.of[blockIdx.y], outer, inner);
}

template <class T>
struct terms_of_tokens : token_terms {
  using element = T;
  using Real = ext::computing<T>;
  static constexpr int extra_count = EXTRA_SUMS, in_flight = 2, processor_blocks = 4;
  static constexpr int packed_lanes = 32;
  static constexpr int early_tables = 3;  // whose rows are in flight together, as registers allow

  struct alignas(16) staged {
    const T *y_grad, *rows[PICKED_TABLES];  // at the strip's first column
    Real record[RECORD_SIZE];
    int small_row;
    int64_t token;
  };

  __device__ staged stage(const summed_table &, int64_t token, int64_t first_column) const {
    const token_picks own = picks[token];
    staged s;
    s.token = token;
    s.y_grad = static_cast<const T *>(y_grad) + token * gather.width + first_column;
#pragma unroll
    for (int i = 0; i < RECORD_SIZE; i++)
      s.record[i] = static_cast<const Real *>(records)[token * RECORD_SIZE + i];
    s.small_row = uint64_t(own.small_row) < SMALL_ROWS ? own.small_row : -1;
#pragma unroll
    for (int k = 0; k < PICKED_TABLES; k++)
      s.rows[k] = static_cast<const T *>(own.rows[k]) + first_column;
    return s;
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

    __device__ void prefetch(const staged &s) const {
      ext::prefetch(s.y_grad + lane.column);
      ext::prefetch(s.rows[prefetched_table(&terms)] + lane.column);
    }

    __device__ fragment load_row(const T *row) const {
      __builtin_assume(__isGlobal(row));
      return lane.load(row + lane.column);
    }

    __device__ loaded load(const staged &s) const {
      loaded from{load_row(s.y_grad)};
#pragma unroll
      for (int k = 0; k < early_tables; k++) {
        if (k == 0 || k < terms.gather.count) from.rows[k] = load_row(s.rows[k]);
      }
      return from;
    }

    __device__ void add(const staged &s, const loaded &from, accumulator &sum, accumulator *extras,
                        bool has_extras) const {
      Real v[N];
#pragma unroll
      for (int c = 0; c < N; c++) {
        v[c] = from.rows[0].get(c);
#pragma unroll
        for (int k = 1; k < early_tables; k++) v[c] += from.rows[k].get(c);
      }
#pragma unroll 1
      for (int k = early_tables; k < terms.gather.count; k++) {
        const fragment row =
            load_row(k < PICKED_TABLES
                         ? s.rows[k]
                         : static_cast<const T *>(unlisted_row(&terms, k, s.token)) + first_column);
#pragma unroll
        for (int c = 0; c < N; c++) v[c] += row.get(c);
      }
      const Real *r = s.record;
      Real unscaled[N];  // the term, but for its factor
#pragma unroll
      for (int c = 0; c < N; c++) {
        v[c] -= r[RECORD_CENTRE];
        unscaled[c] = fma(v[c], r[RECORD_SLOPE], from.y_grad.get(c) * scale[c] + r[RECORD_OFFSET]);
        sum.at[c] = fma(unscaled[c], r[RECORD_FACTOR], sum.at[c]);
      }
      if (!has_extras) return;
#pragma unroll
      for (int c = 0; c < N; c++) {
        const Real x = fma(v[c], r[RECORD_FACTOR], r[RECORD_SHIFT]);
        extras[OF_SCALE].at[c] = fma(from.y_grad.get(c), x, extras[OF_SCALE].at[c]);
        extras[OF_BIAS].at[c] += from.y_grad.get(c);
      }
#pragma unroll
      for (int i = 0; i < SMALL_ROWS * N; i++) {
        Real &own = extras[OF_SMALL_TABLE + i / N].at[i % N];
        own = s.small_row == i / N ? fma(unscaled[i % N], r[RECORD_FACTOR], own) : own;
      }
    }
  };
};

}  // namespace

ext_status write_token_keys_gpu(const table_grad *g, const token_terms *terms, id_sources sources) {
  if (g->key_count == 0) return EXT_OK;
  const dim3 grid(ext_ceil_div(g->tables[0].keys, key_threads), g->table_count + !!terms->picks);
  return launch_kernel(/*is_early=*/false, write_keys, {grid, key_threads, 0, g->stream}, *g,
                       *terms, sources);
}

ext_status sum_tokens_gpu(const table_grad *g, const token_terms *terms) {
  return ext::with_float_type(terms->gather.dtype, [&](auto zero) {
    return table_grad_sum(*g, terms_of_tokens<decltype(zero)>{*terms});
  });
}
