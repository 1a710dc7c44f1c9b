// Each token's keys and term of emb_layernorm's gradient, on a GPU; see emb_layernorm.h. A token
// with a bad id has a record of NaN, so it may read any row in that one's place.
#include "../table_grad/sum.cuh"
#include "emb_layernorm.h"

namespace {

constexpr int key_threads = 256;

// Each row of blocks takes a table.
__global__ void write_keys(const __grid_constant__ table_grad g,
                           const __grid_constant__ ext_gather gather,
                           const __grid_constant__ id_sources sources) {
  const uint64_t token = uint64_t{blockIdx.x} * key_threads + threadIdx.x,
                 outer = token / gather.inner_size;
  if (outer >= gather.outer_size) return;
  write_token_key(&g, &g.tables_on_gpu[blockIdx.y], &gather, sources.of[blockIdx.y], outer,
                  token - outer * gather.inner_size);
}

// Asks L2 for a piece of a row, so that the wait for memory falls while the block starts.
template <class T>
__device__ void prefetch_piece(const T *first, int columns) {
  constexpr int line = 128 / sizeof(T);
  for (int c = 0; c < columns; c += line) asm volatile("prefetch.global.L2 [%0];" ::"l"(first + c));
}

template <class T>
struct terms_of_tokens : token_terms {
  using element = T;
  using Real = ext::computing<T>;
  static constexpr int extra_count = EXTRA_SUMS, in_flight = 2, processor_blocks = 4;
  static constexpr int staged_tables = 3;  // as BERT has; more are found when needed

  struct alignas(16) staged {
    const T *y_grad, *rows[staged_tables];  // at the strip's first column
    Real record[RECORD_SIZE];
    int small_row;
    int64_t token;
  };

  __device__ const T *row_of(int k, uint64_t token) const {
    const ext_gather_table &table = gather.tables[k];
    const int64_t id = id_of(k, token);
    return ext_gather_has_row(&table, id)
               ? static_cast<const T *>(table.data) + id * table.row_stride
               : static_cast<const T *>(y_grad);
  }

  __device__ int64_t id_of(int k, uint64_t token) const {
    const uint64_t outer = token / gather.inner_size;
    return ext_gather_id(&gather.tables[k], outer, token - outer * gather.inner_size);
  }

  __device__ staged stage(const summed_table &, int64_t token, int64_t first_column,
                          int columns) const {
    staged s;
    s.token = token;
    s.y_grad = static_cast<const T *>(y_grad) + token * gather.width + first_column;
    prefetch_piece(s.y_grad, columns);
#pragma unroll
    for (int i = 0; i < RECORD_SIZE; i++)
      s.record[i] = static_cast<const Real *>(records)[token * RECORD_SIZE + i];
    const int64_t small_id = id_of(max(small_table, 0), token);
    s.small_row = uint64_t(small_id) < SMALL_ROWS ? small_id : -1;
#pragma unroll
    for (int k = 0; k < staged_tables; k++)
      s.rows[k] = row_of(min(k, gather.count - 1), token) + first_column;
#pragma unroll
    for (int k = 0; k < staged_tables; k++) {
      if (k == gather.largest) prefetch_piece(s.rows[k], columns);
    }
    return s;
  }

  template <class Lane>
  struct reader {
    using part = typename Lane::part;
    static constexpr int N = Lane::N;
    using total = values<Real, N>;

    struct loaded {
      part y_grad, rows[staged_tables];
    };

    const terms_of_tokens &terms;
    const Lane &me;
    int64_t first_column;
    Real scale[N];

    __device__ reader(const terms_of_tokens &terms, const Lane &me, int64_t first_column)
        : terms(terms), me(me), first_column(first_column) {
#pragma unroll
      for (int k = 0; k < N; k++) {
        const int64_t column =
            me.is_busy() && me.has(k) ? first_column + me.column + k * me.gap : 0;
        scale[k] = static_cast<const Real *>(terms.scale)[column];
      }
    }

    __device__ loaded load(const staged &s) const {
      loaded from{me.load(s.y_grad + me.column)};
#pragma unroll
      for (int k = 0; k < staged_tables; k++) {
        if (k < terms.gather.count) from.rows[k] = me.load(s.rows[k] + me.column);
      }
      return from;
    }

    __device__ void add(const staged &s, const loaded &from, total &sum, total *extras,
                        bool has_extras) const {
      Real v[N];
#pragma unroll
      for (int c = 0; c < N; c++) {
        v[c] = from.rows[0].get(c);
#pragma unroll
        for (int k = 1; k < staged_tables; k++) v[c] += from.rows[k].get(c);
      }
#pragma unroll 1
      for (int k = staged_tables; k < terms.gather.count; k++) {
        const part row = me.load(terms.row_of(k, s.token) + first_column + me.column);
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
      for (int i = 0; i < SMALL_ROWS * N; i++)
        extras[OF_SMALL_TABLE + i / N].at[i % N] +=
            s.small_row == i / N ? unscaled[i % N] * r[RECORD_FACTOR] : 0;
    }
  };
};

}  // namespace

ext_status write_token_keys_gpu(const table_grad *g, const ext_gather *gather, id_sources sources) {
  if (g->key_count == 0) return EXT_OK;
  const dim3 grid(ext_ceil_div(g->tables[0].keys, key_threads), g->table_count);
  return launch_kernel(false, write_keys, {grid, key_threads, 0, g->stream}, *g, *gather, sources);
}

ext_status sum_tokens_gpu(const table_grad *g, const token_terms *terms) {
  return ext::with_float_type(terms->gather.dtype, [&](auto zero) {
    return table_grad_sum(*g, terms_of_tokens<decltype(zero)>{*terms});
  });
}
