// Fills a tile in shared memory with rows that are looked up in a table. The gradients of max and
// min need that in embedding_pool. The rest of tile_loop.cuh treats the result as any other tile.
#pragma once

#include "gpu_plan.cuh"

// An asynchronous copy of one pack that, unlike those of a dense tile, goes through the L1 cache.
// The row of a frequent id would otherwise be fetched again and again from one slice of L2, which
// would limit the speed.
__device__ inline void copy_pack_cached(void *shared, const void *global) {
#if __CUDA_ARCH__ >= 800
  asm volatile(
      "cp.async.ca.shared.global [%0], [%1], 16;" ::"r"(uint32_t(__cvta_generic_to_shared(shared))),
      "l"(global)
      : "memory");
#else
  *static_cast<uint4 *>(shared) = *static_cast<const uint4 *>(global);
#endif
}

// Starts to copy `count` rows, from the slot's row `first` on, to `tile` in shared memory. A bad id
// gets a row of NaN.
template <class T, lane_layout Layout>
__device__ void gather_tile(const ext_fault_sink &sink, const planned_slot &slot, int tile,
                            int64_t first, int count, int64_t first_column, int columns) {
  using fragment = typename group_lane<T, Layout>::fragment;
  constexpr int in_flight = Layout == lane_layout::strided ? 4 : 8;
  // Prefetches this tile's weights and the next tile's ids, so that neither has to be waited for.
  auto prefetch = [&](const void *array, int size, int64_t row) {
    const int64_t end = ext_min(row + count, slot.rows) * size;
    for (int64_t at = row * size + threadIdx.x * sector_bytes; at < end;
         at += block_threads * sector_bytes)
      asm volatile("prefetch.global.L1 [%0];" ::"l"(static_cast<const char *>(array) + at));
  };
  if (slot.weights) prefetch(slot.weights, sizeof(T), first);
  prefetch(slot.ids, slot.ids_dtype == EXT_INT64 ? 8 : 4, first + count);

  const group_lane<T, Layout> lane(slot.lanes, slot.groups, columns);
  const T *table = static_cast<const T *>(slot.x) + first_column + lane.column;
  const int groups = slot.groups, pitch = slot.x_layout.pitch;
  const int64_t stride = slot.stride, table_rows = slot.table_rows;
  bool has_bad_id = false;
#pragma unroll 1
  for (int row = lane.group < groups ? lane.group : count; row < count; row += in_flight * groups) {
    uint64_t ids[in_flight];
    [[maybe_unused]] fragment rows[in_flight];
#pragma unroll
    for (int i = 0; i < in_flight; i++)
      ids[i] = id_at(&slot, first + min(row + i * groups, count - 1));
    auto for_each_row = [&](auto copy) {
#pragma unroll
      for (int i = 0; i < in_flight; i++) {
        const int at = row + i * groups;
        has_bad_id |= ids[i] >= table_rows;
        if (at < count && ids[i] < table_rows && lane.is_active())
          copy(shared_at<T>(tile + at * pitch) + lane.column, table + ids[i] * stride, rows[i]);
      }
    };
    if constexpr (Layout == lane_layout::packed) {
      for_each_row([](T *to, const T *from, fragment &) { copy_pack_cached(to, from); });
    } else {
      for_each_row([&](T *, const T *from, fragment &held) { held = lane.load(from); });
      for_each_row([&](T *to, const T *, fragment &held) { lane.store(to, held); });
    }
  }
#pragma unroll 1
  for (int row = lane.group; has_bad_id && row < count; row += groups) {
    if (!check_id(sink, slot, first + row) && lane.is_active())
      lane.store(shared_at<T>(tile + row * pitch) + lane.column, lane.filled_with(NAN));
  }
}
