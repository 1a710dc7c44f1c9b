// Internal: combines the partial results of all the threads that share a row.
//
// After a pass, each thread has reduced its own elements. The rest takes up to three steps:
//
//   1. Within a warp, lanes merge by shuffles (merge_lanes).
//   2. Within a block or a cluster, each warp writes a cell to the shared memory of every block
//      (share_warp_results), and then each warp merges all the cells (merge_cells).
//   3. If a row's blocks are not one cluster, each writes a cell to global memory, and the next
//      launch merges those (run_pass, in rows_kernel.cuh).
//
// Every thread ends with the whole result, as each goes on to run the next row stage itself. The
// order of merging is fixed, and there are no atomics, so results repeat exactly.
#ifndef EXT_TENSOR_DETAIL_ROWS_COMBINE_CUH
#define EXT_TENSOR_DETAIL_ROWS_COMBINE_CUH

#include <ext_tensor/detail/rows_thread.cuh>

namespace ext::rows {

// How the blocks of a cluster send one another cells, through distributed shared memory.
//
// Each block has a barrier (an mbarrier) that counts the bytes that have arrived, which spares the
// fence of a cluster-wide barrier. A block calls `open` once. Then, for exchange number 0, 1 and so
// on, it calls `expect`, `send` and `wait`. Even and odd exchanges have separate barriers, as they
// have separate cells.
//
// Only Hopper and later have clusters. A kernel that was compiled for an older GPU is never
// launched in one.
struct cluster_exchange {
#if __CUDA_ARCH__ >= 900
  __device__ static uint32_t address_of(const void *shared) {
    return __cvta_generic_to_shared(shared);
  }

  __device__ static uint32_t barrier(int exchange) {
    __shared__ uint64_t barriers[2];
    return address_of(&barriers[exchange % 2]);
  }

  // The address in another block of the cluster that matches one in this block's shared memory.
  __device__ static uint32_t in_block(uint32_t own, int block) {
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(own) : "r"(block));
    return own;
  }

  __device__ static void open() {
    if (threadIdx.x < 2) {
      asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(barrier(threadIdx.x)) : "memory");
      asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    __cluster_barrier_arrive_relaxed();
  }

  __device__ static void expect(int exchange, int cells) {
    if (exchange == 0) __cluster_barrier_wait();  // until every block has opened its barriers
    if (threadIdx.x != 0) return;
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier(exchange)),
                 "r"(cells * int{sizeof(cell)})
                 : "memory");
  }

  // `to` is where the cell would be in this block.
  __device__ static void send(int exchange, int block, cell *to, cell sent) {
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.b64 [%0], {%1, %2}, [%3];" ::
            "r"(in_block(address_of(to), block)),
        "l"(sent.words[0]), "l"(sent.words[1]), "r"(in_block(barrier(exchange), block))
        : "memory");
  }

  __device__ static void wait(int exchange) {
    for (uint32_t has_arrived = 0; !has_arrived;) {
      asm volatile(
          "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, "
          "0, p; }"
          : "=r"(has_arrived)
          : "r"(barrier(exchange)), "r"(exchange / 2 % 2)
          : "memory");
    }
  }
#else
  __device__ static void open() {}
  __device__ static void expect(int, int) {}
  __device__ static void send(int, int, cell *, cell) {}
  __device__ static void wait(int) {}
#endif
};

// Merges the partial results within each group of `lanes` lanes, or within each warp if that is 32
// or more.
template <int Pass, class Thread>
__device__ __forceinline__ void merge_lanes(Thread &self, int lanes) {
  if (lanes >= 32)
    return for_each_reduction<Pass>(self, [](auto, auto &running) { running.merge_warp(); });
#pragma unroll
  for (int distance = 1; distance < 32 / 2; distance *= 2) {
    if (distance >= lanes) break;
    for_each_reduction<Pass>(self, [&](auto, auto &running) { running.merge_with_lane(distance); });
  }
}

// Writes this warp's partial results to the shared memory of every block that works on the row, and
// waits for those of the other warps. Returns them all, as [reduction, warp].
//
// Successive exchanges alternate between two sets of cells (double buffering). A fast warp can thus
// write the next exchange's while a slow one still reads this one's, and one barrier is enough.
template <int Pass, class Thread>
__device__ __forceinline__ const cell *share_warp_results(Thread &self) {
  using Program = typename Thread::program;
  const int lane = threadIdx.x % 32;
  cell *cells = self.shared + (2 * threadIdx.y + (self.exchanges & 1)) * self.params.cells *
                                  Program::reduction_count;
  cell *own = cells + threadIdx.x / 32;
  if (self.params.cluster == 1) {
    for_each_reduction<Pass>(self, [&](auto value, auto &running) {
      if (lane == 0) running.store(own + value.reduction_index * self.params.cells);
    });
    if (Thread::sums_columns) {  // a barrier for each group, as each takes its rows at its own pace
      asm volatile("barrier.sync %0, %1;" ::"r"(1 + threadIdx.y), "r"(blockDim.x) : "memory");
    } else {
      __syncthreads();
    }
  } else {
    int reductions = 0;
    for_each_reduction<Pass>(self, [&](auto, auto &) { reductions++; });
    cluster_exchange::expect(self.exchanges, reductions * self.params.cells);
    for_each_reduction<Pass>(self, [&](auto value, auto &running) {
      if (lane < self.params.cluster)
        cluster_exchange::send(
            self.exchanges, lane,
            own + value.reduction_index * self.params.cells + self.part * self.params.warps,
            running.as_cell());
    });
    cluster_exchange::wait(self.exchanges);
  }
  self.exchanges++;
  return cells;
}

// Gives every lane the result of merging cells that are laid out as [reduction, count]. Each of
// `lanes` lanes reads some, `AtOnce` at a time so that their loads overlap, and the lanes then
// merge.
template <int Pass, int AtOnce = 1, class Thread>
__device__ __forceinline__ void merge_cells(Thread &self, const cell *cells, int count, int lanes) {
  const auto cell_at = [&](auto value, auto &running, int at) {
    return at < count ? running.load(cells + value.reduction_index * count + at) : running.empty();
  };
  int at = threadIdx.x & (lanes - 1);
  for_each_reduction<Pass>(
      self, [&](auto value, auto &running) { running = cell_at(value, running, at); });
#pragma unroll 1
  for (at += 32; at < count; at += 32 * AtOnce) {
#pragma unroll
    for (int i = 0; i < AtOnce; i++)
      for_each_reduction<Pass>(self, [&](auto value, auto &running) {
        running.merge(cell_at(value, running, at + 32 * i));
      });
  }
  merge_lanes<Pass>(self, lanes);
}

}  // namespace ext::rows

#endif
