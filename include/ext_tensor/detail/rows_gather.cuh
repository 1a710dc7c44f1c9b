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
// table. A bad id leaves null in the first table's.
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

  __device__ void find_rows(listed *rows, int64_t outer, int64_t inner) const {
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
        rows[k].row = static_cast<const T *>(table.data) + uint64_t(ids[i]) * table.row_stride;
        if (bad < 0 && !ext_gather_has_row(&table, ids[i])) bad = k;
      }
    }
    if (bad < 0) return;
    rows[0].row = nullptr;
    report(gather.sink, ext_gather_bad_id_(&gather, bad, outer, inner));
  }

  // The whole block calls it. The order within a bucket is left to chance, and changes no result.
  __device__ void fill(listed *list) const {
    __shared__ int starts[buckets];
    if (shape.orders_rows) count_buckets(starts);
    each_row([&](int place, int64_t distance, int64_t outer, int64_t inner) {
      if (shape.orders_rows) place = atomicAdd(&starts[bucket_of(outer, inner)], 1);
      listed *own = list + place * (1 + gather.count);
      own->distance = distance;
      find_rows(own + 1, outer, inner);
    });
    __syncthreads();
  }
};

// Loads `count` of a thread's K packs from a table's row, `gap` elements apart, where they may be
// misaligned. The row's elements are from `begin` to `end`, counted from the first pack.
template <class T, int N, int K>
__device__ __forceinline__ void load_shifted(pack<T, N> (&packs)[K], const ext_gather_table &table,
                                             const T *first, int gap, int count, int begin,
                                             int end) {
  const int skip = elements_before<T>(reinterpret_cast<const char *>(first)) % N;
  const T *low = first - skip;
  if (low >= table.lowest && low + (count - 1) * gap + 2 * N <= table.highest) {
    pack<T, N> high[K];
#pragma unroll
    for (int j = 0; j < K; j++) {
      if (j < count)
        packs[j] = pack<T, N>::load(low + j * gap), high[j] = pack<T, N>::load(low + j * gap + N);
    }
#pragma unroll
    for (int j = 0; j < K; j++) packs[j] = window(packs[j], high[j], skip);
    return;
  }
#pragma unroll
  for (int j = 0; j < K; j++) {
    if (j < count) packs[j] = load_carefully<T, N>(first + j * gap, begin - j * gap, end - j * gap);
  }
}

}  // namespace ext::rows

#endif
