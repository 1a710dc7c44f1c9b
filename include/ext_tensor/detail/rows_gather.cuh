// Internal: the gather in front of a row kernel; see gather.h.
//
// A row's loads would have to wait for its ids. So a block takes many rows, and first lists them
// all in shared memory, each with the addresses that its ids pick.
//
// Where the largest table does not fit in L2, the list is ordered by bucket of that table's id. All
// blocks then go through the buckets at about the same pace, so a row that is picked again is
// likely to be still in the cache.
#ifndef EXT_TENSOR_DETAIL_ROWS_GATHER_CUH
#define EXT_TENSOR_DETAIL_ROWS_GATHER_CUH

#include <ext_tensor/detail/rows_access.cuh>

namespace ext::rows {

// A listed row has one of these for its distance from the block's first row, and then one for each
// table. A bad id inverts the distance's bits, and the row's loads are then skipped.
union listed {
  int64_t distance;
  const void *row;
};

template <class T>
struct row_lister {
  static constexpr int buckets = 32;  // more would be lost in the drift between blocks

  const geometry &shape;
  const ext_gather &gather;
  int64_t first_number, rows_left;  // of the block's first row, and in the segment from there on

  // Calls `f(place, distance, outer, inner)` for each of the block's rows, on some thread.
  template <class F>
  __device__ void each_row(F f) const {
#pragma unroll 1
    for (uint32_t place = threadIdx.y * blockDim.x + threadIdx.x; place < shape.listed_rows;
         place += blockDim.x * blockDim.y) {
      const int64_t distance = place / blockDim.y * shape.row_step + place % blockDim.y;
      if (distance >= rows_left) break;
      const uint64_t number = first_number + distance, outer = number / gather.inner_size;
      f(place, distance, outer, number - outer * gather.inner_size);
    }
  }

  __device__ int bucket_of(int64_t outer, int64_t inner) const {
    return uint64_t(ext_gather_id(&gather.tables[gather.largest], outer, inner)) % buckets;
  }

  // Sets `starts` to each bucket's first place.
  __device__ void count_buckets(int *starts) const {
    const int thread = threadIdx.y * blockDim.x + threadIdx.x;
    if (thread < buckets) starts[thread] = 0;
    __syncthreads();
    each_row([&](int, int64_t, int64_t outer, int64_t inner) {
      atomicAdd(&starts[bucket_of(outer, inner)], 1);
    });
    __syncthreads();
    if (thread < buckets) {
      int end = starts[thread];
#pragma unroll
      for (int by = 1; by < buckets; by *= 2) {
        const int before = __shfl_up_sync(~0U, end, by);
        if (thread >= by) end += before;
      }
      starts[thread] = end - starts[thread];
    }
    __syncthreads();
  }

  // False for a bad id, which it reports.
  __device__ bool find_rows(listed *rows, int64_t outer, int64_t inner) const {
    constexpr int in_flight = 4;
    int bad = -1;
#pragma unroll 1
    for (int first = 0; first < gather.count; first += in_flight) {
      int64_t ids[in_flight];
#pragma unroll
      for (int i = 0; i < in_flight; i++)
        ids[i] = ext_gather_id(&gather.tables[min(first + i, gather.count - 1)], outer, inner);
#pragma unroll
      for (int i = 0, k = first; i < in_flight && k < gather.count; i++, k++) {
        const ext_gather_table &table = gather.tables[k];
        const bool is_valid = ext_gather_has_row(&table, ids[i]);
        rows[k].row =
            static_cast<const T *>(table.data) + (is_valid ? ids[i] * table.row_stride : 0);
        if (bad < 0 && !is_valid) bad = k;
      }
    }
    if (bad >= 0) report(gather.sink, ext_gather_bad_id_(&gather, bad, outer, inner));
    return bad < 0;
  }

  // The whole block calls it. The order within a bucket is left to chance, and changes no result.
  __device__ void fill(listed *list) const {
    __shared__ int starts[buckets];
    if (shape.orders_rows) count_buckets(starts);
    each_row([&](int place, int64_t distance, int64_t outer, int64_t inner) {
      if (shape.orders_rows) place = atomicAdd(&starts[bucket_of(outer, inner)], 1);
      listed *own = list + place * (1 + gather.count);
      own->distance = find_rows(own + 1, outer, inner) ? distance : ~distance;
    });
    __syncthreads();
  }
};

template <class T, int N, int K>
struct packs_of {
  pack<T, N> at[K];
};

// Loads those of a thread's K packs, `gap` elements apart, that start before `room`; the rest are
// zeros. The row ends `end` elements after the first.
template <int N, int K, bool MayBeMisaligned, class T>
__device__ __forceinline__ packs_of<T, N, K> load_picked(const ext_gather_table &table,
                                                         const T *first, int gap, int room,
                                                         int end) {
  packs_of<T, N, K> packs{}, high{};
  const int skip =
      MayBeMisaligned ? elements_before<T>(reinterpret_cast<const char *>(first)) % N : 0;
  const T *low = first - skip;
  // The span of the aligned packs that hold its elements.
  const int span = min((end + skip + N - 1) & -N, (K - 1) * gap + 2 * N);
  if (MayBeMisaligned && __builtin_expect(low < table.lowest || low + span > table.highest, 0)) {
#pragma unroll
    for (int j = 0; j < K; j++) {
      const uint32_t mask = j * gap < room ? (1U << min(end - j * gap, N)) - 1 : 0;
      packs.at[j] = load_constant_singly<T, N>(first + j * gap, mask, T{});
    }
    return packs;
  }
#pragma unroll
  for (int j = 0; j < K; j++) {
    if (j * gap < room) packs.at[j] = load_constant<T, N>(low + j * gap);
    if (skip && j * gap < room && j * gap + N < span)
      high.at[j] = load_constant<T, N>(low + j * gap + N);
  }
#pragma unroll
  for (int j = 0; j < K && skip; j++) packs.at[j] = window(packs.at[j], high.at[j], skip);
  return packs;
}

// Stores the packs that a thread has of its octet's stretch. The first may be misaligned, and the
// row ends `end` elements after it. Each lane makes an aligned pack from the end of its neighbour's
// and the start of its own. The whole warp must call it.
template <class T, int N, int K>
__device__ __forceinline__ void store_shifted(const pack<T, N> (&packs)[K], T *first, int end) {
  constexpr int lanes = 8, gap = lanes * N;
  const int skip = elements_before<T>(reinterpret_cast<const char *>(first)) % N,
            lane = threadIdx.x % lanes;
  const bool shifts = __any_sync(~0U, skip != 0);
  auto up_to = [](int count) { return (1U << min(max(count, 0), N)) - 1; };
#pragma unroll
  for (int j = 0; j < K; j++) {
    pack<T, N> aligned = packs[j];
    if (shifts) {
      pack<T, N> before = j > 0 && lane == lanes - 1 ? packs[max(j - 1, 0)] : packs[j];
#pragma unroll
      for (auto &word : before.words) word = __shfl_sync(~0U, word, lane - 1, lanes);
      if (skip) aligned = window(before, packs[j], N - skip);
    }
    const uint32_t mask = up_to(end + skip - j * gap) & ~up_to(j == 0 && lane == 0 ? skip : 0);
    if (mask == up_to(N)) {
      aligned.store_streaming(first - skip + j * gap);
    } else if (mask) {
      store_singly(first - skip + j * gap, aligned, mask);
    }
  }
  if (skip && lane == lanes - 1)
    store_singly(first + (K - 1) * gap, packs[K - 1],
                 up_to(end - (K - 1) * gap) & ~up_to(N - skip));
}

}  // namespace ext::rows

#endif
