// Internal: how pointwise_grad.cuh adds up terms, in the order that an ext_loop_cut gives. There
// are two ways: column_reduction for long segments, and segmented_reduction for many short ones.
// Neither uses atomics, so the result is the same on every run.
#ifndef EXT_TENSOR_POINTWISE_SUM_CUH
#define EXT_TENSOR_POINTWISE_SUM_CUH

#include <ext_tensor/detail/pointwise_grid.cuh>
#include <numeric>

namespace ext {
namespace loop {

template <class T>
__device__ void add_to(T &sum, T term) {
  if constexpr (std::is_arithmetic_v<T>) {
    sum += term;
  } else {
    sum.re += term.re;
    sum.im += term.im;
  }
}

// Where the sums go: the gradient, or an array of partial sums. `put` takes a sum's flat index
// there, and rounds to a 16-bit float if need be.
struct sum_store {
  ext_loop_view view;
  ext_dtype dtype;

  template <class Sum>
  __device__ void put(uint32_t index, Sum sum) const {
    int32_t offset = offset_of(view, index);
    if constexpr (std::is_same_v<Sum, float>) {
      ext_set_float_at(view.data, dtype, offset, sum);
    } else {
      static_cast<Sum *>(view.data)[offset] = sum;
    }
  }
};

// Sums the columns of long segments. A block takes one column tile of one chunk:
//
//                 threadIdx.x ->
//   threadIdx.y   row 0          [pack][pack][pack]
//       |         row 1          [pack][pack][pack]     blockDim.y is the order's `depth`
//       v         row 0 + depth  [pack][pack][pack]     the same threads again
//
// Each thread goes down its rows with an accumulator for each element of its pack. The block then
// adds those up as a tree, in shared memory. If that makes a small block, threadIdx.z takes more
// segments.
struct column_reduction {
  uint32_t segments, length, width, chunks, chunk_length, tiles, tile_width;
  ext_loop_divisor by_chunks, by_tiles;
  uint32_t step, spacing;  // as in pack_indices and thread_packs
  bool sums_rows, vectorized, evenly_spaced;
  dim3 block;
  uint32_t blocks;

  column_reduction() = default;
  column_reduction(const ext_loop_cut &order, int pack, bool can_store_packs)
      : segments(order.segments),
        length(order.length),
        width(order.width),
        chunks(order.chunks),
        chunk_length(ext_min(order.chunk_rows * order.width, order.length)),
        by_chunks(ext_loop_divisor_of(chunks)),
        spacing(ext_min(order.depth * order.width, EXT_LOOP_MAX_SPAN)),
        sums_rows(order.sums_rows),
        evenly_spaced(order.sums_one_dim) {
    constexpr int max_block_z = 64;  // CUDA's limit
    block.y = order.depth;
    block.x = ext_min(ext_ceil_div(width, pack), EXT_GRADIENT_THREADS / block.y);
    block.z = ext_min(ext_min(segments, max_block_z),
                      ext_max(1, slice_grid::flat_threads / (block.x * block.y)));
    tile_width = ext_min(width, block.x * pack);
    tiles = ext_ceil_div(width, tile_width);
    by_tiles = ext_loop_divisor_of(tiles);
    vectorized =
        can_store_packs && width % pack == 0 && (tiles == 1 || segments == 1 || length % pack == 0);
    step = vectorized ? 1 : tiles == 1 ? block.x * block.y : block.x;
    blocks = ext_ceil_div(segments, block.z) * chunks * tiles;
  }

  // Where a thread is in the loop.
  struct thread_position {
    uint32_t segment, chunk, tile_start;
    uint32_t
        accumulator;  // of its first accumulator, among those that the block has for the segment
  };

  template <int N>
  __device__ thread_position own_position() const {
    const uint32_t rest = divide(blockIdx.x, by_tiles), group = divide(rest, by_chunks);
    const uint32_t pitch = !vectorized && tiles == 1 ? blockDim.x : tile_width;
    return {group * blockDim.z + threadIdx.z, rest - group * chunks,
            (blockIdx.x - rest * tiles) * tile_width,
            threadIdx.y * pitch + threadIdx.x * (vectorized ? N : 1)};
  }

  // Packs stay aligned, so a segment's first pack may start this many elements before it. The two
  // segments that share such a pack both store it, with the same values.
  template <int N>
  __device__ uint32_t lead(thread_position own) const {
    return vectorized ? own.segment * length % N : 0;
  }

  // The calling thread's packs. If a tile has whole rows, they follow one another in the loop, so a
  // pack may go on from one row into the next.
  template <int N>
  __device__ thread_packs own_packs() const {
    const thread_position own = own_position<N>();
    const uint32_t begin = own.segment * length + own.chunk * chunk_length;
    const uint32_t x = own.tile_start + threadIdx.x * (vectorized ? N : 1);
    const uint32_t end = min(begin + chunk_length, (own.segment + 1) * length);
    const uint32_t index =
        begin - lead<N>(own) + (tiles == 1 ? own.accumulator : threadIdx.y * width + x);
    const int32_t remaining = own.segment >= segments ? 0
                              : tiles == 1            ? spacing - own.accumulator
                                                      : width - x;
    const pack_indices first{index, step, remaining, vectorized, 0};
    return {first, spacing, begin, end, vectorized ? segments * length : end, evenly_spaced, true};
  }

  // Adds up the threads' accumulators, and stores the chunk's sums. The whole block must call it.
  // Accumulators that start before the segment, because of its lead, wrap round to its last
  // columns.
  template <class Sum, int N>
  __device__ void add_up(const sum_store &out, const Sum (&sums)[N], Sum *shared) const {
    const thread_position own = own_position<N>();
    const uint32_t threads = blockDim.x * blockDim.y,
                   thread = threadIdx.y * blockDim.x + threadIdx.x;
    Sum *tree = shared + threadIdx.z * threads * N;
#pragma unroll
    for (int i = 0; i < N; i++) {
      const int32_t accumulator = own.accumulator + i * step - lead<N>(own);
      tree[accumulator < 0 ? accumulator + spacing : accumulator] = sums[i];
    }
    __syncthreads();

    const uint32_t count = sums_rows ? 1 : tile_width;
#pragma unroll 1
    for (uint32_t distance = blockDim.y * tile_width / 2; distance >= count; distance /= 2) {
#pragma unroll 1
      for (uint32_t i = thread; i < distance; i += threads) add_to(tree[i], tree[i + distance]);
      __syncthreads();
    }

    if (own.segment >= segments) return;
    const uint32_t per_chunk = sums_rows ? 1 : width;
    const uint32_t first = (own.segment * chunks + own.chunk) * per_chunk + own.tile_start;
#pragma unroll 1
    for (uint32_t i = thread; i < min(count, per_chunk - own.tile_start); i += threads)
      out.put(first + i, tree[i]);
  }
};

// The value of the lane whose number differs from this one's by the bits of `distance`.
template <class T>
__device__ T shuffle_xor(T value, int distance) {
  if constexpr (std::is_arithmetic_v<T>) {
    return __shfl_xor_sync(~0U, value, distance);
  } else {
    return {shuffle_xor(value.re, distance), shuffle_xor(value.im, distance)};
  }
}

// Sums many segments that are each no longer than a block. Threads compute terms as if there were
// no sum (see slice_grid), and each block takes whole segments from each of its slices. It keeps
// their terms in shared memory. Then 2^lane_bits lanes take each sum, and combine their parts by
// shuffles.
struct segmented_reduction {
  uint32_t length, period, terms;        // a segment is `terms` rows of `period` elements
  uint32_t per_block, per_slice, total;  // sums: a block's in a slice, a slice's, and all
  ext_loop_divisor by_period, by_per_block;
  uint32_t lane_bits = 0;

  segmented_reduction() = default;
  segmented_reduction(const ext_loop_cut &order, uint32_t pack)
      : length(order.length),
        period(order.width),
        terms(length / period),
        total(order.segments * period),
        by_period(ext_loop_divisor_of(period)) {
    const uint32_t packs = length / std::gcd(length, pack);  // the fewest that hold whole segments
    per_block = EXT_GRADIENT_THREADS / packs * packs * pack / terms;
    by_per_block = ext_loop_divisor_of(per_block);
    while (1 << lane_bits < order.depth) lane_bits++;
  }

  // Where a term goes in shared memory. A word of padding after every 32 avoids bank conflicts
  // between threads that read segments of even length.
  __host__ __device__ static uint32_t padded_index(uint32_t term) { return term + term / 32; }

  // `shared_terms` holds the block's terms, slice after slice. The whole block must call it.
  template <int N, int K, class Sum>
  __device__ void add_up(const slice_grid &grid, const sum_store &out,
                         const Sum *shared_terms) const {
    const uint32_t group = divide(blockIdx.x, grid.by_per_slice);
    const uint32_t first = (blockIdx.x - group * grid.per_slice) * per_block;
    const uint32_t lanes = 1 << lane_bits, lane = threadIdx.x & (lanes - 1);
    __syncthreads();
#pragma unroll 1
    for (uint32_t done = 0; done < K * per_block; done += blockDim.x >> lane_bits) {
      const uint32_t i = done + (threadIdx.x >> lane_bits), slice = divide(i, by_per_block);
      const uint32_t in_block = i - slice * per_block;
      const uint32_t index = (group * K + slice) * per_slice + first + in_block;
      const bool exists = slice < K && first + in_block < per_slice && index < total;

      const uint32_t first_term =
          slice * blockDim.x * N + in_block + divide(in_block, by_period) * (length - period);
      const uint32_t end = exists ? first_term + length : 0;
      Sum sum{};
#pragma unroll 4
      for (uint32_t at = first_term + lane * period; at < end; at += period << lane_bits)
        add_to(sum, shared_terms[padded_index(at)]);
#pragma unroll 1
      for (uint32_t distance = lanes / 2; distance > 0; distance /= 2)
        add_to(sum, shuffle_xor(sum, distance));
      if (exists && lane == 0) out.put(index, sum);
    }
  }
};

}  // namespace loop
}  // namespace ext

#endif
