// What a thread does with its chunk of each row: 16 bytes of neighbouring columns, at any address.
#pragma once

#include "arithmetic.cuh"
#include "runs.cuh"

namespace runs {

template <class T>
__device__ const T *chunk_of(const T *address) {
  return reinterpret_cast<const T *>(reinterpret_cast<uintptr_t>(address) &
                                     ~uintptr_t{chunk_bytes - 1});
}

// Starts to bring the whole chunks of a range into L2.
__device__ inline void prefetch(const void *begin, const void *end) {
#if __CUDA_ARCH__ >= 900
  const char *first = chunk_of(static_cast<const char *>(begin) + chunk_bytes - 1);
  int bytes = chunk_of(static_cast<const char *>(end)) - first;
  if (bytes > 0)
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first), "r"(bytes));
#endif
}

// Likewise a run's rows, unless they are too many to stay there until a wave of blocks has read
// them.
template <class T>
__device__ void prefetch_rows(const slot &s, int64_t begin, int64_t end) {
  constexpr int max_bytes = 128 << 10;
  const T *x = static_cast<const T *>(s.x);
  if (end > begin && (end - begin) * s.stride * sizeof(T) < max_bytes)
    prefetch(x + begin * s.stride, x + (end - 1) * s.stride + s.width);
}

// The loads that a thread has of a sequence. One takes a row, or 2^fold_bits narrow ones.
struct piece {
  int64_t last;  // the row at which the last starts
  int loads;
  int gap;    // in rows
  int spare;  // the rows that the last takes beyond the sequence
};

template <class T, bool IsAligned>
struct columns {
  static constexpr int N = chunk_bytes / sizeof(T);
  using Real = ext::computing<T>;
  using part = ext::pack<T>;
  using total = values<Real, N>;

  const slot &s;
  int64_t first;
  int count;  // up to N, and at most 0 beyond the row. The rest of a total means nothing

  __device__ columns(const slot &s, int64_t first)
      : s(s), first(first), count(ext_min(s.width - first, N)) {}

  // The part of so many rows that falls to one of `ways` threads, which take loads by turns.
  __device__ piece piece_of(int64_t begin, int rows, int way = 0, int ways = 1) const {
    int bits = IsAligned ? 0 : s.fold_bits, loads = (rows + (1 << bits) - 1) >> bits;
    int last = loads - 1 - way;
    return {begin + (last << bits), int(uint32_t(last + ways) / ways), ways << bits,
            way == 0 ? (loads << bits) - rows : 0};
  }

  // Calls `f` with the way in which rows combine, as a constant.
  template <class F>
  __device__ __forceinline__ void with_type(F f) const {
    if (s.type == POOL_MAX) return f(std::integral_constant<pool_kind, POOL_MAX>{});
    if (s.type == POOL_MIN) return f(std::integral_constant<pool_kind, POOL_MIN>{});
    f(std::integral_constant<pool_kind, POOL_SUM>{});
  }

  template <int Count = 1>
  __device__ void add(total &sum, const total *others) const {
    with_type([&](auto type) {
#pragma unroll
      for (int k = 0; k < N; k++) {
        Real next = others[0].at[k];
#pragma unroll
        for (int i = 1; i < Count; i++)
          next = combine<decltype(type)::value>(next, others[i].at[k]);
        sum.at[k] = combine<decltype(type)::value>(sum.at[k], next);
      }
    });
  }

  // Spelt out, so that a batch's loads stay together, and none is behind a branch.
  __device__ static part load_if(bool is_wanted, const char *from, part otherwise) {
    auto &w = otherwise.words;
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.nc.v4.b32 {%0, %1, %2, %3}, [%4]; }"
        : "+r"(w[0]), "+r"(w[1]), "+r"(w[2]), "+r"(w[3])
        : "l"(from), "r"(int{is_wanted}));
    return otherwise;
  }

  // Leaves in the first columns the result of the narrow rows that share a load.
  __device__ void fold(total &sum) const {
    with_type([&](auto type) {
#pragma unroll
      for (int distance = N / 2; distance > 0; distance--) {
        if (!(s.fold_distances >> distance & 1)) continue;
#pragma unroll
        for (int k = 0; k < distance; k++)
          sum.at[k] = combine<decltype(type)::value>(sum.at[k], sum.at[k + distance]);
      }
    });
  }

  // How many elements from its start a load must have, if it takes so many rows too many.
  __device__ int reach(int spare) const {
    return count + ((1 << s.fold_bits) - 1 - spare) * int(s.stride);
  }

  // It goes backwards, so that only the first load of a batch can take rows too many.
  template <int InFlight>
  __device__ void add_loads(total &sum, piece p) const {
    const part nothing = part::from(total::all(neutral<Real>(s.type)).at);
    auto from =
        reinterpret_cast<const char *>(static_cast<const T *>(s.x) + p.last * s.stride + first);
    int64_t step = -p.gap * s.stride * int64_t{sizeof(T)};
    asm("" : "+l"(step));  // or each address is worked out afresh
#pragma unroll 1
    for (; p.loads > 0; p.loads -= InFlight, p.spare = 0) {
      part batch[InFlight], highs[InFlight];
      uint32_t start = reinterpret_cast<uintptr_t>(from), gap = step;
#pragma unroll
      for (int r = 0; r < InFlight; r++, from += step) {
        batch[r] = load_if(r < p.loads, IsAligned ? from : chunk_of(from), nothing);
        if constexpr (!IsAligned) {
          bool spills = (start + r * gap) % chunk_bytes + reach(r ? 0 : p.spare) * int{sizeof(T)} >
                        chunk_bytes;
          highs[r] = load_if(r < p.loads && spills, chunk_of(from) + chunk_bytes, nothing);
        }
      }
      // All use of the loads comes after this branch, or ptxas would await some before it starts
      // others.
      with_type([&](auto type) {
        auto add_half = [&](int first) {
          if constexpr (!IsAligned) {
#pragma unroll
            for (int r = first; r < first + InFlight / 2; r++)
              batch[r] = ext::window(batch[r], highs[r], (start + r * gap) / sizeof(T));
            if (first == 0 && s.fold_bits > 0)
              batch[0] = ext::splice(batch[0], nothing, reach(p.spare));
          }
#pragma unroll
          for (int k = 0; k < N; k++)
            sum.at[k] = combine<decltype(type)::value>(
                sum.at[k], combine_rows<decltype(type)::value, T, InFlight / 2>(batch + first, k));
        };
        if (p.loads > InFlight / 2) add_half(InFlight / 2);
        add_half(0);
      });
    }
  }

  // Adds, by elements, the loads at either end whose chunks might reach outside x, and drops them.
  __device__ void add_edges(total &sum, piece &p) const {
#pragma unroll 1
    for (; p.loads > 0; p.loads--) {
      int64_t row = p.last - (p.loads - 1) * p.gap;
      bool is_last = p.last >= s.rows - s.edge_rows;
      if (!is_last && row >= s.edge_rows) return;
      const T *from = static_cast<const T *>(s.x) + (is_last ? p.last : row) * s.stride + first;
      int elements = reach(is_last || p.loads == 1 ? p.spare : 0);
      total next;
#pragma unroll
      for (int k = 0; k < N; k++)
        next.at[k] = k < elements ? ext::widen(from[k]) : neutral<Real>(s.type);
      add(sum, &next);
      if (is_last) p.last -= p.gap, p.spare = 0;
    }
  }

  template <int InFlight>
  __device__ total reduce(piece p) const {
    total sum = total::all(neutral<Real>(s.type));
    if constexpr (!IsAligned) add_edges(sum, p);
    add_loads<InFlight>(sum, p);
    if (!IsAligned && s.fold_bits > 0) fold(sum);
    return sum;
  }

  __device__ part result_of(total sum, Real length) const {
    divide(sum.at, s.type, length);
    return part::from(sum.at);
  }

  __device__ void store_each(T *to, const part &result) const {
#pragma unroll
    for (int k = 0; k < N; k++) {
      if (k < count) to[k] = result.raw(k);
    }
  }

  // Spelt out, or the compiler splits it to share stores with store_each.
  __device__ static void store_whole(T *to, const part &result) {
    auto &w = result.words;
    asm volatile("st.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(w[0]), "r"(w[1]), "r"(w[2]),
                 "r"(w[3])
                 : "memory");
  }

  __device__ void store(T *to, const part &result) const {
    count == N &&part::is_aligned(to) ? store_whole(to, result) : store_each(to, result);
  }
};

}  // namespace runs
