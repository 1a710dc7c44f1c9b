// A token's sum of rows of halves that are not aligned, which still moves in aligned packs.
#pragma once

#include "row.cuh"

namespace embedding {

// Drops the first `bytes` of each pack, and fills it up from the next lane's. They are the same for
// the whole warp, so a branch picks the words.
template <class T, int Packs, int Words = 0>
__device__ void shift_down(ext::pack<T> (&packs)[Packs], uint32_t bytes) {
  if constexpr (Words < 3) {
    if (bytes >= 4 * (Words + 1)) return shift_down<T, Packs, Words + 1>(packs, bytes);
  }
#pragma unroll
  for (auto &pack : packs) {
    uint32_t words[8];
#pragma unroll
    for (int i = 0; i < 4; i++) {
      words[i] = pack.words[i];
      if (i <= Words) words[4 + i] = __shfl_down_sync(~0U, words[i], 1);
    }
#pragma unroll
    for (int i = 0; i < 4; i++)
      pack.words[i] = __funnelshift_r(words[Words + i], words[Words + i + 1], 8 * bytes);
  }
}

// A warp loads a stretch of 32 aligned packs, and shifts them onto its columns, which uses up the
// last lane. Shifting a result onto a row that is not aligned uses up another. The packs near the
// ends would reach outside the row, so those columns go one to a thread. Otherwise as held_row.
template <class T, int Packs>
struct shifted_row {
  using element = T;
  using real = float;
  using sum = real;
  using place = columns_at<T>;
  static constexpr int N = 16 / sizeof(T), width = N, columns = Packs * N + 1, span = 32;
  static constexpr int fewest_columns = 4 * N;
  static constexpr int registers = columns + 8 * Packs + 38;
  static constexpr int resident_threads = threads_with(registers);

  struct edge_place {
    uint32_t column;
    bool own;

    template <class U>
    __device__ U *in(U *row) const {
      return row + column;
    }
  };

  struct fetched {
    ext::pack<T> packs[Packs];
    ext::pack<T, 1> edge;
    uint32_t early_bytes;
    __device__ const ext::pack<T> &operator[](place at) const { return packs[at.pack]; }
    __device__ const ext::pack<T, 1> &operator[](edge_place) const { return edge; }
  };

  token_group &group;
  affine<real, N> *const affines;
  uint32_t pack_bytes[Packs], owned = 0;  // a bit for each pack
  edge_place edge;
  real values[Packs][N], edge_value[1];

  __host__ __device__ static uint32_t spare_lanes(const embedding_job &job) {
    return !job.out || (job.hidden % N == 0 && ext::pack<T>::is_aligned(job.out)) ? 1 : 2;
  }

  static int64_t lanes_for(const embedding_job &job) {
    return 32 * ext_ceil_div(job.hidden, Packs * N * (32 - spare_lanes(job)) + 32);
  }

  __host__ __device__ static int64_t shared_bytes(int64_t hidden) {
    return ext_ceil_div(hidden, N) * sizeof(affine<real, N>);
  }

  __device__ shifted_row(token_group &group, const embedding_job &job, void *shared)
      : group(group), affines(static_cast<affine<real, N> *>(shared)) {
    const uint32_t hidden = job.hidden, lane = group.lane % 32;
    const uint32_t spare = spare_lanes(job), stretch = 32 - spare;
    const uint32_t last = min(group.lanes / 32 * Packs * stretch, hidden / N - 1 - spare);
#pragma unroll
    for (int p = 0; p < Packs; p++) {
      const uint32_t number = 1 + (group.lane / 32 * Packs + p) * stretch + lane;
      pack_bytes[p] = opaque(min(number, last + spare) * 16);
      owned |= (lane < stretch && number <= last) << p;
    }
    owned = opaque(owned);
    const uint32_t column = group.lane < N ? group.lane : last * N + group.lane;
    edge = {min(column, hidden - 1), column < hidden};

    constexpr int together = 4;
#pragma unroll 1
    for (uint32_t first = threadIdx.x; first < hidden; first += together * blockDim.x) {
      affine<real, 1> loaded[together];
#pragma unroll
      for (int i = 0; i < together; i++)
        loaded[i] = load_affine<T, 1, false>(job, min(first + i * blockDim.x, hidden - 1));
#pragma unroll
      for (int i = 0; i < together; i++) {
        const uint32_t c = first + i * blockDim.x;
        if (c >= hidden) break;
        loaded[i].scale.store(column_of(affines[c / N].scale, c));
        loaded[i].bias.store(column_of(affines[c / N].bias, c));
      }
    }
  }

  __device__ static real *column_of(ext::pack<real, N> &pack, uint32_t column) {
    return reinterpret_cast<real *>(&pack) + column % N;
  }

  __device__ place at(int p) const { return {pack_bytes[p], 0, p, (owned & 1 << p) != 0}; }

  __device__ const affine<real, N> &affine_at(place at) const {
    return at.template among<N>(affines);
  }

  __device__ affine<real, 1> affine_at(edge_place at) const {
    affine<real, N> &all = affines[at.column / N];
    return {ext::pack<real, 1>::load(column_of(all.scale, at.column)),
            ext::pack<real, 1>::load(column_of(all.bias, at.column))};
  }

  __device__ fetched fetch(const void *row) const {
    fetched f;
    f.early_bytes = reinterpret_cast<uintptr_t>(row) % 16;
    const T *aligned = reinterpret_cast<const T *>(static_cast<const char *>(row) - f.early_bytes);
    __builtin_assume(__isGlobal(row));
#pragma unroll
    for (int p = 0; p < Packs; p++) f.packs[p] = ext::pack<T>::load(at(p).in(aligned));
    f.edge = ext::pack<T, 1>::load(edge.in(static_cast<const T *>(row)));
    return f;
  }

  __device__ fetched in_place(fetched f) const {
    shift_down(f.packs, f.early_bytes);
    return f;
  }

  __device__ void add(const fetched &f, bool is_first) {
#pragma unroll
    for (int p = 0; p < Packs; p++) add_pack(values[p], f.packs[p], is_first);
    add_pack(edge_value, f.edge, is_first);
  }

  __device__ void add_up(const fetched &first, const void *const *rows, int count) {
    fetched other;
    if (count > 1) other = fetch(rows[1]);
    add(in_place(first), true);
#pragma unroll 1
    for (int k = 1; k < count;) {
      add(in_place(other), false);
      if (++k < count) other = fetch(rows[k]);
    }
  }

  __device__ void subtract(real mean) {
#pragma unroll
    for (int p = 0; p < Packs; p++) subtract_from(values[p], mean);
    subtract_from(edge_value, mean);
  }

  template <class F>
  __device__ void each(F f) const {
#pragma unroll
    for (int p = 0; p < Packs; p++) f(at(p), values[p]);
    f(edge, edge_value);
  }

  template <class F>
  __device__ void store(T *row, F f) const {
    __builtin_assume(__isGlobal(row));
    ext::pack<T> packs[Packs];
#pragma unroll
    for (int p = 0; p < Packs; p++) packs[p] = f(at(p), values[p]);
    const auto one = f(edge, edge_value);
    if (edge.own) one.store(edge.in(row));
    const uint32_t late_bytes = -reinterpret_cast<uintptr_t>(row) % 16;
    if (late_bytes > 0) {
      if (group.lane == 0) {  // what the shift drops of the first pack
#pragma unroll
        for (int i = 0; i < N - 1; i++) row[N + i] = packs[0].raw(i);
      }
      shift_down(packs, late_bytes);
    }
#pragma unroll
    for (int p = 0; p < Packs; p++) {
      if (at(p).own) packs[p].store_streaming(at(p).in(row + late_bytes / sizeof(T)));
    }
  }
};

}  // namespace embedding
