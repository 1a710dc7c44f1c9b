// Internal: how pointwise_grad.cuh adds up terms, in the order of an ext_loop_cut.
#ifndef EXT_TENSOR_POINTWISE_SUM_CUH
#define EXT_TENSOR_POINTWISE_SUM_CUH

#include <ext_tensor/detail/pointwise_walk.cuh>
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

// Where the sums go, one after another.
struct sum_store {
  ext_loop_view view;
  ext_dtype dtype;

  template <class Sum>
  __device__ void put(uint32_t index, Sum sum) const {
    int32_t offset = locate(view, index);
    if constexpr (std::is_same_v<Sum, float>) {
      ext_set_float_at(view.data, dtype, offset, sum);
    } else {
      static_cast<Sum *>(view.data)[offset] = sum;
    }
  }
};

// A block's x runs along a tile of a row, its y is the cut's depth, and its z takes more segments.
struct long_sums {
  uint32_t segments, length, width, chunks, chunk_length, tiles, tile_width;
  ext_loop_divisor by_chunks, by_tiles;
  uint32_t step, gap;  // of each span, and between them
  bool sums_rows, in_packs, evenly_spaced;
  dim3 block;
  uint32_t blocks;

  long_sums() = default;
  long_sums(const ext_loop_cut &cut, int pack, bool can_store_packs)
      : segments(cut.segments),
        length(cut.length),
        width(cut.width),
        chunks(cut.chunks),
        chunk_length(ext_min(cut.chunk_rows * cut.width, cut.length)),
        by_chunks(ext_loop_divisor_of(chunks)),
        gap(ext_min(cut.depth * cut.width, EXT_LOOP_MAX_SPAN)),
        sums_rows(cut.sums_rows),
        evenly_spaced(cut.sums_one_dim) {
    constexpr int max_block_z = 64;  // CUDA's limit
    block.y = cut.depth;
    block.x = ext_min(ext_ceil_div(width, pack), EXT_GRADIENT_THREADS / block.y);
    block.z = ext_min(ext_min(segments, max_block_z),
                      ext_max(1, slabs::flat_threads / (block.x * block.y)));
    tile_width = ext_min(width, block.x * pack);
    tiles = ext_ceil_div(width, tile_width);
    by_tiles = ext_loop_divisor_of(tiles);
    in_packs =
        can_store_packs && width % pack == 0 && (tiles == 1 || segments == 1 || length % pack == 0);
    step = in_packs ? 1 : tiles == 1 ? block.x * block.y : block.x;
    blocks = ext_ceil_div(segments, block.z) * chunks * tiles;
  }

  struct share {
    uint32_t segment, chunk, tile_start;
    uint32_t place;  // of the thread's first running sum, among those of its segment
  };

  template <int N>
  __device__ share my_share() const {
    const uint32_t rest = divide(blockIdx.x, by_tiles), group = divide(rest, by_chunks);
    const uint32_t pitch = !in_packs && tiles == 1 ? blockDim.x : tile_width;
    return {group * blockDim.z + threadIdx.z, rest - group * chunks,
            (blockIdx.x - rest * tiles) * tile_width,
            threadIdx.y * pitch + threadIdx.x * (in_packs ? N : 1)};
  }

  // Packs stay aligned, so the first may start this many elements before the segment. Both of the
  // segments that share a pack store it, alike.
  template <int N>
  __device__ uint32_t lead(share own) const {
    return in_packs ? own.segment * length % N : 0;
  }

  // If a tile is a whole row, its rows lie side by side, and a span may go on from one to the next.
  template <int N>
  __device__ column mine() const {
    const share own = my_share<N>();
    const uint32_t begin = own.segment * length + own.chunk * chunk_length;
    const uint32_t x = own.tile_start + threadIdx.x * (in_packs ? N : 1);
    const uint32_t end = min(begin + chunk_length, (own.segment + 1) * length);
    const uint32_t index =
        begin - lead<N>(own) + (tiles == 1 ? own.place : threadIdx.y * width + x);
    const int32_t room = own.segment >= segments ? 0 : tiles == 1 ? gap - own.place : width - x;
    const span first{index, step, room, in_packs, 0};
    return {first, gap, begin, end, in_packs ? segments * length : end, evenly_spaced, true};
  }

  // The whole block calls it. Sums for what came before the segment are those of its last columns.
  template <class Sum, int N>
  __device__ void add_up(const sum_store &out, const Sum (&sums)[N], Sum *shared) const {
    const share own = my_share<N>();
    const uint32_t threads = blockDim.x * blockDim.y, me = threadIdx.y * blockDim.x + threadIdx.x;
    Sum *tree = shared + threadIdx.z * threads * N;
#pragma unroll
    for (int i = 0; i < N; i++) {
      const int32_t place = own.place + i * step - lead<N>(own);
      tree[place < 0 ? place + gap : place] = sums[i];
    }
    __syncthreads();

    const uint32_t count = sums_rows ? 1 : tile_width;
#pragma unroll 1
    for (uint32_t half = blockDim.y * tile_width / 2; half >= count; half /= 2) {
#pragma unroll 1
      for (uint32_t i = me; i < half; i += threads) add_to(tree[i], tree[i + half]);
      __syncthreads();
    }

    if (own.segment >= segments) return;
    const uint32_t per_chunk = sums_rows ? 1 : width;
    const uint32_t first = (own.segment * chunks + own.chunk) * per_chunk + own.tile_start;
#pragma unroll 1
    for (uint32_t i = me; i < min(count, per_chunk - own.tile_start); i += threads)
      out.put(first + i, tree[i]);
  }
};

template <class T>
__device__ T from_lane(T value, int distance) {
  if constexpr (std::is_arithmetic_v<T>) {
    return __shfl_xor_sync(~0U, value, distance);
  } else {
    return {from_lane(value.re, distance), from_lane(value.im, distance)};
  }
}

// A block takes whole segments from each of its slabs, and keeps their terms in shared memory. Then
// a few lanes take each sum.
struct short_sums {
  uint32_t length, period, terms;       // a segment is `terms` rows of `period` elements
  uint32_t per_block, per_slab, total;  // counts of sums; a block has that many in each slab
  ext_loop_divisor by_period, by_per_block;
  uint32_t lane_bits = 0;

  short_sums() = default;
  short_sums(const ext_loop_cut &cut, uint32_t pack)
      : length(cut.length),
        period(cut.width),
        terms(length / period),
        total(cut.segments * period),
        by_period(ext_loop_divisor_of(period)) {
    const uint32_t packs = length / std::gcd(length, pack);  // the fewest that are whole segments
    per_block = EXT_GRADIENT_THREADS / packs * packs * pack / terms;
    by_per_block = ext_loop_divisor_of(per_block);
    while (1 << lane_bits < cut.depth) lane_bits++;
  }

  // A gap after every 32 terms keeps threads that read down even segments in different banks.
  __host__ __device__ static uint32_t slot(uint32_t term) { return term + term / 32; }

  template <int N, int K, class Sum>
  __device__ void add_up(const slabs &order, const sum_store &out, const Sum *kept) const {
    const uint32_t group = divide(blockIdx.x, order.by_per_slab);
    const uint32_t first = (blockIdx.x - group * order.per_slab) * per_block;
    const uint32_t lanes = 1 << lane_bits, lane = threadIdx.x & (lanes - 1);
    __syncthreads();
#pragma unroll 1
    for (uint32_t done = 0; done < K * per_block; done += blockDim.x >> lane_bits) {
      const uint32_t i = done + (threadIdx.x >> lane_bits), slab = divide(i, by_per_block);
      const uint32_t in_block = i - slab * per_block;
      const uint32_t index = (group * K + slab) * per_slab + first + in_block;
      const bool exists = slab < K && first + in_block < per_slab && index < total;

      const uint32_t top =
          slab * blockDim.x * N + in_block + divide(in_block, by_period) * (length - period);
      const uint32_t end = exists ? top + length : 0;
      Sum sum{};
#pragma unroll 4
      for (uint32_t at = top + lane * period; at < end; at += period << lane_bits)
        add_to(sum, kept[slot(at)]);
#pragma unroll 1
      for (uint32_t half = lanes / 2; half > 0; half /= 2) add_to(sum, from_lane(sum, half));
      if (exists && lane == 0) out.put(index, sum);
    }
  }
};

}  // namespace loop
}  // namespace ext

#endif
