// A token's sum of rows, spread over a group of threads.
#pragma once

#include <ext_tensor/cuda.cuh>

#include "device.cuh"

namespace embedding {

// The threads of one token: part of a warp, or whole warps.
struct token_group {
  uint32_t lanes, index, lane;

  // Replaces each value by its sum over the group. Calls with one Count share their memory, so one
  // with another must come between them.
  template <class Sum, int Count>
  __device__ void sum(Sum (&values)[Count]) const {
#pragma unroll
    for (int i = 0; i < Count; i++) values[i] = ext::lane_sum(values[i], lanes);
    if (lanes <= 32) return;
    __shared__ ext::pack<Sum, Count> of_warp[32];
    if (lane % 32 == 0) of_warp[threadIdx.x / 32] = ext::pack<Sum, Count>::from(values);
    __barrier_sync_count(1 + index, lanes);
    const auto *own = &of_warp[index * lanes / 32];
#pragma unroll
    for (int i = 0; i < Count; i++) values[i] = own[0].get(i) + own[1].get(i);
#pragma unroll 2
    for (int warp = 2; warp < lanes / 32; warp++) {
#pragma unroll
      for (int i = 0; i < Count; i++) values[i] += own[warp].get(i);
    }
  }
};

constexpr int max_wide_groups = 15;  // in a block, since each needs a barrier of its own

// The scale and bias of N columns, in the computing type. The padding spreads them over the banks
// of shared memory.
template <class Real, int N, bool Padded = N * sizeof(Real) >= 16>
struct affine {
  ext::pack<Real, N> scale, bias;
  char padding[16];
};

template <class Real, int N>
struct alignas(2 * N * sizeof(Real)) affine<Real, N, false> {
  ext::pack<Real, N> scale, bias;
};

// Unless Usual, scale and bias may each be float32.
template <class T, int N, bool Usual>
__device__ affine<ext::computing<T>, N> load_affine(const embedding_job &job, int64_t column) {
  using Real = ext::computing<T>;
  auto load = [&](const void *array, ext_dtype dtype) {
    Real values[N];
    if (Usual || dtype == job.dtype) {
      auto packed = ext::pack<T, N>::load(static_cast<const T *>(array) + column);
#pragma unroll
      for (int i = 0; i < N; i++) values[i] = packed.get(i);
    } else {
      auto packed = ext::pack<float, N>::load(static_cast<const float *>(array) + column);
#pragma unroll
      for (int i = 0; i < N; i++) values[i] = packed.get(i);
    }
    return ext::pack<Real, N>::from(values);
  };
  return {load(job.scale, job.scale_dtype), load(job.bias, job.bias_dtype)};
}

// N neighbouring columns. Unless they are the thread's own, they repeat another's, and may be read
// but count for nothing.
struct columns_at {
  uint32_t first;
  int offset;  // apart from `first`, so that a constant goes into the instruction
  int pack;
  bool own;

  template <class U>
  __device__ U *in(U *row) const {
    __builtin_assume(__isGlobal(row));
    return row + first + offset;
  }
};

// In registers, so that the tables are read once. Each thread holds Packs packs of N elements. One
// address serves a run of packs, which Span lanes take in turn. A run that would pass the row's end
// moves back, so that no load needs a test.
template <class T, int N, int Packs, int Span = 1>
struct held_row {
  using element = T;
  using real = ext::computing<T>;
  using sum = real;
  using place = columns_at;
  static constexpr int width = N, columns = Packs * N, span = Span, run_packs = Span > 1 ? 4 : 1;
  static constexpr int fewest_columns = run_packs * Span * N;
  static constexpr int row_words = Packs * ((sizeof(T) * N + 3) / 4);
  static constexpr int tables_together = row_words <= 4 ? 2 : 1;  // after the first

  // The sums, the rows on their way, and the addresses and the rest.
  static constexpr int registers =
      columns * sizeof(real) / 4 + (1 + tables_together) * row_words + 28;
  static constexpr int resident_threads = registers <= 64 ? 1024 : registers <= 80 ? 768 : 512;

  struct fetched {
    ext::pack<T, N> packs[Packs];
    __device__ const ext::pack<T, N> &operator[](place at) const { return packs[at.pack]; }
  };

  const token_group &group;
  const int hidden;
  affine<real, N> *const affines;
  real values[Packs][N], mean;

  __host__ __device__ static int64_t shared_bytes(int64_t hidden) {
    return ext_ceil_div(hidden / N * sizeof(affine<real, N>), 16) * 16;
  }

  // The whole block must make one, and then meet at a barrier.
  __device__ held_row(const token_group &group, const embedding_job &job, void *shared)
      : group(group), hidden(job.hidden), affines(static_cast<affine<real, N> *>(shared)) {
    const int count = static_cast<uint32_t>(hidden) / N;
    if (std::is_same_v<T, float> || (job.scale_dtype == job.dtype && job.bias_dtype == job.dtype)) {
      constexpr int together = N * sizeof(T) == 16 ? 1 : 6 / N;
#pragma unroll 1
      for (int first = threadIdx.x; first < count; first += together * blockDim.x) {
        affine<real, N> loaded[together];
#pragma unroll
        for (int i = 0; i < together; i++)
          loaded[i] = load_affine<T, N, true>(job, min(first + i * blockDim.x, count - 1) * N);
#pragma unroll
        for (int i = 0; i < together; i++) {
          if (first + i * blockDim.x < count) keep(first + i * blockDim.x, loaded[i]);
        }
      }
    } else {
#pragma unroll 1
      for (int i = threadIdx.x; i < count; i += blockDim.x)
        keep(i, load_affine<T, N, false>(job, i * N));
    }
  }

  __device__ void keep(int i, const affine<real, N> &loaded) {
    affines[i].scale = loaded.scale, affines[i].bias = loaded.bias;
  }

  __device__ place at(int p) const {
    int start = (p / run_packs * group.lanes + group.lane / Span * Span) * run_packs * N;
    int first = min(start, hidden - fewest_columns) + group.lane % Span * N;
    int offset = p % run_packs * Span * N;
    return {static_cast<uint32_t>(first), offset, p, offset >= start - first};
  }

  __device__ const affine<real, N> &affine_at(place at) const {
    return affines[at.first / N + at.offset / N];
  }

  __device__ fetched fetch(const void *row) const {
    fetched f;
#pragma unroll
    for (int p = 0; p < Packs; p++)
      f.packs[p] = ext::pack<T, N>::load(at(p).in(static_cast<const T *>(row)));
    return f;
  }

  __device__ void add(const fetched &f, bool is_first) {
#pragma unroll
    for (int p = 0; p < Packs; p++) {
#pragma unroll
      for (int i = 0; i < N; i++)
        values[p][i] = is_first ? f.packs[p].get(i) : values[p][i] + f.packs[p].get(i);
    }
  }

  // `first` is fetch(rows[0]).
  __device__ void add_up(const fetched &first, const void *const *rows, int count) {
    fetched others[tables_together];
#pragma unroll
    for (int k = 0; k < tables_together; k++) others[k] = fetch(rows[min(1 + k, count - 1)]);
    add(first, true);
#pragma unroll
    for (int k = 0; k < tables_together; k++) {
      if (1 + k < count) add(others[k], false);
    }
#pragma unroll 1
    for (int k = 1 + tables_together; k < count; k++) add(fetch(rows[k]), false);
  }

  __device__ void find_mean(real inverse_width) {
    real total[] = {-0.0F};  // adding to which is no instruction
#pragma unroll
    for (int p = 0; p < Packs; p++) {
      real part = values[p][0];
#pragma unroll
      for (int i = 1; i < N; i++) part += values[p][i];
      if (at(p).own) total[0] += part;
    }
    group.sum(total);
    mean = total[0] * inverse_width;
#pragma unroll
    for (int p = 0; p < Packs; p++) {
#pragma unroll
      for (int i = 0; i < N; i++) values[p][i] -= mean;
    }
  }

  // Calls f(place, deviations from the mean) for each of the thread's packs.
  template <class F>
  __device__ void each(F f) const {
#pragma unroll
    for (int p = 0; p < Packs; p++) f(at(p), values[p]);
  }
};

// Too wide to hold, so it is read again for each pass, mostly from the cache. Its sums are doubles,
// since their length has no bound.
template <class T>
struct streamed_row {
  using element = T;
  using real = ext::computing<T>;
  using sum = double;
  static constexpr int width = 1, resident_threads = 1024;

  struct place {
    static constexpr bool own = true;
    int64_t column;

    template <class U>
    __device__ U *in(U *row) const {
      return row + column;
    }
  };

  struct fetched {
    const T *row;
    __device__ ext::pack<T, 1> operator[](place at) const {
      return ext::pack<T, 1>::load(at.in(row));
    }
  };

  const token_group &group;
  const embedding_job &job;
  const void *const *rows;
  real mean;

  __host__ __device__ static int64_t shared_bytes(int64_t) { return 0; }
  __device__ streamed_row(const token_group &group, const embedding_job &job, void *)
      : group(group), job(job) {}
  __device__ affine<real, 1> affine_at(place at) const {
    return load_affine<T, 1, false>(job, at.column);
  }
  __device__ fetched fetch(const void *row) const { return {static_cast<const T *>(row)}; }
  __device__ void add_up(const fetched &, const void *const *token_rows, int) { rows = token_rows; }

  __device__ void find_mean(double inverse_width) {
    double total[] = {0};
    mean = 0;
    each([&](place, const real(&value)[1]) { total[0] += value[0]; });
    group.sum(total);
    mean = total[0] * inverse_width;
  }

  template <class F>
  __device__ void each(F f) const {
#pragma unroll 1
    for (place at{group.lane}; at.column < job.hidden; at.column += group.lanes) {
      real value = 0;
#pragma unroll 1
      for (int k = 0; k < job.table_count; k++) value += fetch(rows[k])[at].get(0);
      const real deviation[] = {value - mean};
      f(at, deviation);
    }
  }
};

}  // namespace embedding
