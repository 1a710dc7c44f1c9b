// A token's sum of rows, spread over a group of threads.
#pragma once

#include <ext_tensor/cuda.cuh>

#include "device.cuh"

namespace embedding {

// The threads of one token: part of a warp, or whole warps.
struct token_group {
  uint32_t lanes, index, lane;
  uint32_t turn = 0;  // sums take turns at two halves of their memory, and so need one barrier each

  // Replaces each value by its sum over the group.
  template <class Sum, int Count>
  __device__ void sum(Sum (&values)[Count]) {
#pragma unroll
    for (int i = 0; i < Count; i++) values[i] = ext::lane_sum(values[i], lanes);
    if (lanes <= 32) return;
    __shared__ ext::pack<Sum, Count> of_warp[64];
    turn ^= 32;
    if (lane % 32 == 0) of_warp[turn + threadIdx.x / 32] = ext::pack<Sum, Count>::from(values);
    __barrier_sync_count(1 + index, lanes);
    const auto *own = &of_warp[turn + index * lanes / 32];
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
template <class T>
struct columns_at {
  uint32_t bytes;  // into a row of T; as an index, it would be kept scaled in two more registers
  int offset;      // in columns, and apart so that a constant goes into the instruction
  int pack;
  bool own;

  template <class U>
  __device__ U *in(U *row) const {
    using byte = std::conditional_t<std::is_const_v<U>, const char, char>;
    __builtin_assume(__isGlobal(row));
    return reinterpret_cast<U *>(reinterpret_cast<byte *>(row) +
                                 bytes * uint32_t{sizeof(U) / sizeof(T)}) +
           offset;
  }

  // Of an array with an item for every N columns.
  template <int N, class Item>
  __device__ const Item &among(const Item *items) const {
    static_assert(sizeof(Item) % (N * sizeof(T)) == 0);
    return reinterpret_cast<const Item *>(reinterpret_cast<const char *>(items) +
                                          bytes *
                                              uint32_t{sizeof(Item) / (N * sizeof(T))})[offset / N];
  }
};

// Hides where a value came from, so that it is kept rather than its makings.
__device__ inline uint32_t opaque(uint32_t value) {
  asm("" : "+r"(value));
  return value;
}

// How many threads a multiprocessor holds, if each has so many registers.
constexpr int threads_with(int registers) {
  return registers <= 64 ? 1024 : registers <= 80 ? 768 : 512;
}

template <class Real, class T, int N>
__device__ void add_pack(Real (&values)[N], const ext::pack<T, N> &more, bool is_first) {
#pragma unroll
  for (int i = 0; i < N; i++) values[i] = is_first ? more.get(i) : values[i] + more.get(i);
}

template <class Real, int N>
__device__ void subtract_from(Real (&values)[N], Real mean) {
#pragma unroll
  for (Real &value : values) value -= mean;
}

// In registers, so that the tables are read once. Each thread holds Packs packs of N elements. One
// address serves a run of packs, which Span lanes take in turn. A run that would pass the row's end
// moves back, so that no load needs a test.
template <class T, int N, int Packs, int Span = 1>
struct held_row {
  using element = T;
  using real = ext::computing<T>;
  using sum = real;
  using place = columns_at<T>;
  static constexpr int width = N, columns = Packs * N, span = Span, run_packs = Span > 1 ? 4 : 1;
  static constexpr int fewest_columns = run_packs * Span * N;
  static constexpr int row_words = Packs * ((sizeof(T) * N + 3) / 4);
  static constexpr int tables_together = row_words <= 4 ? 2 : 1;  // after the first

  // The sums, the rows on their way, and the addresses and the rest.
  static constexpr int registers =
      columns * sizeof(real) / 4 + (1 + tables_together) * row_words + 28;
  static constexpr int resident_threads = threads_with(registers);

  struct fetched {
    ext::pack<T, N> packs[Packs];
    __device__ const ext::pack<T, N> &operator[](place at) const { return packs[at.pack]; }
  };

  token_group &group;
  const int hidden;
  affine<real, N> *const affines;
  uint32_t run_bytes[Packs / run_packs], owned = 0;  // a bit for each pack
  real values[Packs][N];

  static int64_t lanes_for(const embedding_job &job) { return ext_ceil_div(job.hidden, columns); }

  __host__ __device__ static int64_t shared_bytes(int64_t hidden) {
    return ext_ceil_div(hidden / N * sizeof(affine<real, N>), 16) * 16;
  }

  // The whole block must make one, and then meet at a barrier.
  __device__ held_row(token_group &group, const embedding_job &job, void *shared)
      : group(group), hidden(job.hidden), affines(static_cast<affine<real, N> *>(shared)) {
#pragma unroll
    for (int p = 0; p < Packs; p++) {
      int start = (p / run_packs * group.lanes + group.lane / Span * Span) * run_packs * N;
      int first = min(start, hidden - fewest_columns) + group.lane % Span * N;
      run_bytes[p / run_packs] = opaque(first * sizeof(T));
      owned |= (p % run_packs * Span * N >= start - first) << p;
    }
    owned = opaque(owned);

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
    return {run_bytes[p / run_packs], p % run_packs * Span * N, p, (owned & 1 << p) != 0};
  }

  __device__ const affine<real, N> &affine_at(place at) const {
    return at.template among<N>(affines);
  }

  __device__ fetched fetch(const void *row) const {
    fetched f;
#pragma unroll
    for (int p = 0; p < Packs; p++)
      f.packs[p] = ext::pack<T, N>::load(at(p).in(static_cast<const T *>(row)));
    return f;
  }

  __device__ const fetched &in_place(const fetched &f) const { return f; }

  __device__ void add(const fetched &f, bool is_first) {
#pragma unroll
    for (int p = 0; p < Packs; p++) add_pack(values[p], f.packs[p], is_first);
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

  __device__ void subtract(real mean) {
#pragma unroll
    for (int p = 0; p < Packs; p++) subtract_from(values[p], mean);
  }

  // Calls f(place, values) for each of the thread's packs.
  template <class F>
  __device__ void each(F f) const {
#pragma unroll
    for (int p = 0; p < Packs; p++) f(at(p), values[p]);
  }

  // Stores the pack that f gives for each.
  template <class F>
  __device__ void store(T *row, F f) const {
    each([&](place at, const real(&value)[N]) {
      const auto result = f(at, value);
      // A repeated element is the same, and costs less to store than to test.
      if (N * sizeof(T) < 16 || at.own) result.store_streaming(at.in(row));
    });
  }
};

// Too wide to hold, so it is read again for each pass, mostly from the cache. Its sums are doubles,
// since their length has no bound.
template <class T>
struct streamed_row {
  using element = T;
  using real = ext::computing<T>;
  using sum = double;
  static constexpr int width = 1, columns = 1, resident_threads = 1024;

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

  token_group &group;
  const embedding_job &job;
  const void *const *rows;
  real mean;

  __host__ __device__ static int64_t shared_bytes(int64_t) { return 0; }
  __device__ streamed_row(token_group &group, const embedding_job &job, void *)
      : group(group), job(job) {}
  __device__ affine<real, 1> affine_at(place at) const {
    return load_affine<T, 1, false>(job, at.column);
  }
  __device__ fetched fetch(const void *row) const { return {static_cast<const T *>(row)}; }
  __device__ const fetched &in_place(const fetched &f) const { return f; }
  __device__ void add_up(const fetched &, const void *const *token_rows, int) {
    rows = token_rows, mean = 0;
  }
  __device__ void subtract(real value) { mean = value; }

  template <class F>
  __device__ void store(T *row, F f) const {
    each([&](place at, const real(&value)[1]) { f(at, value).store(at.in(row)); });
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

enum { of_values, of_squares };

// Gives the means of a row's values, of their squares, and of what more(place, values, sums) adds
// to the other sums. One pass is as accurate as two while the mean is less than the standard
// deviation. Otherwise the mean comes off the row for a second pass, and is returned.
template <class Row, class Sum, int Count, class F>
__device__ typename Row::real take_means(Row &row, Sum inverse_width, Sum (&means)[Count], F more) {
  typename Row::real taken = 0;
#pragma unroll 1
  for (bool is_second = false;; is_second = true) {
    asm volatile("" ::: "memory");  // or what `more` reads is kept in registers for a second pass
    for (Sum &mean : means) mean = 0;
    row.each([&](auto at, const auto &values) {
      Sum sums[Count];
#pragma unroll
      for (int i = 0; i < Count; i++) sums[i] = means[i];
#pragma unroll
      for (Sum value : values) {
        sums[of_values] += value;
        sums[of_squares] = fma(value, value, sums[of_squares]);
      }
      more(at, values, sums);
#pragma unroll
      for (int i = 0; i < Count; i++) means[i] = at.own ? sums[i] : means[i];
    });
    row.group.sum(means);
    for (Sum &mean : means) mean *= inverse_width;
    const bool is_near = IS_CENTRED(means[of_values], means[of_squares]);
    if (is_second || __all_sync(~0U, is_near)) return taken;
    taken = is_near ? 0 : means[of_values];
    row.subtract(taken);
  }
}

}  // namespace embedding
