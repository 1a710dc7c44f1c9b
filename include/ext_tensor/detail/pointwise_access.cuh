// Internal: how a thread of pointwise.cuh or pointwise_grad.cuh loads and stores an operand's
// packs.
//
// A pack holds N elements. Where the layout allows, it is one vector load or store. Otherwise it is
// put together from two aligned loads, or gathered element by element.
//
// Working out addresses costs a GPU more than most arithmetic does. So a thread takes up to K packs
// that are evenly spaced in every operand (pointwise_grid.cuh sees to that). It works out the
// addresses of the first, and adds a constant for each of the others.
#ifndef EXT_TENSOR_POINTWISE_ACCESS_CUH
#define EXT_TENSOR_POINTWISE_ACCESS_CUH

#include <ext_tensor/pointwise_loop.h>

#include <ext_tensor/cuda.cuh>

namespace ext {
namespace loop {

// The flat indices of a pack's N elements, which are `index + i * step`. For a pack of 4, in
// threads a, b and c:
//
//   vectorized, step 1   a a a a b b b b c c c c
//   otherwise, step 3    a b c a b c a b c a b c   (so that scalar accesses coalesce)
struct pack_indices {
  uint32_t index, step;

  // Only the indices before `index + remaining` exist. This is not clamped to a count from 0 to N,
  // since ptxas 13.0 gets a comparison of such a clamped value with N wrong.
  int32_t remaining;

  bool vectorized;  // the step is 1, and `index` a multiple of N

  // In a tile, the packs of different rows may start at different columns. A gather then starts
  // this many elements before the pack's end, and wraps round. That way the rows load the same
  // column in the same instruction, which coalesces in a transposed input.
  uint32_t rotation;

  template <int N>
  __device__ bool is_whole_pack() const {
    return vectorized && remaining >= N;
  }
};

// n over a divisor that is known before the launch, by a multiply and a shift.
__host__ __device__ inline uint32_t divide(uint32_t n, ext_loop_divisor divisor) {
#ifdef __CUDA_ARCH__
  return __umulhi(2 * n, divisor.multiplier) >> divisor.shift;
#else
  return uint64_t{2 * n} * divisor.multiplier >> 32 >> divisor.shift;
#endif
}

// Offsets are computed modulo 2^32, which also serves negative strides. They become signed only
// here.
template <class T>
__device__ T *advance(T *start, uint32_t offset) {
  return start + static_cast<int32_t>(offset);
}

// The offset, in elements, of the one at a flat index. See ext_loop_view.
__host__ __device__ inline uint32_t offset_of(const ext_loop_view &view, uint32_t index) {
  uint32_t offset = index * view.stride;
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
  for (int d = 0; d < view.outer_ndim; d++)
    offset += divide(index, view.outer[d].elements) * view.outer[d].jump;
  return offset;
}

// The offset of each element of a pack. Those that don't exist repeat the last one that does, so
// that a functor meets no bad value, such as a zero divisor, that the tensor lacks.
template <int N>
__device__ void offsets_of(const ext_loop_view &view, pack_indices at, uint32_t (&offsets)[N]) {
  asm volatile("" : "+r"(at.step));  // or what follows is hoisted out of the loop, into N registers
  if (view.outer_ndim == 0 && at.rotation == 0 &&
      at.remaining > static_cast<int32_t>((N - 1) * at.step)) {
#pragma unroll
    for (int i = 0; i < N; i++) offsets[i] = at.index * view.stride + i * (at.step * view.stride);
    return;
  }
  const uint32_t wrap = at.rotation ? N - 1 : ~0U;
  uint32_t indices[N];
#pragma unroll
  for (int i = 0; i < N; i++) {
    indices[i] = at.index + min((i * at.step - at.rotation) & wrap, at.remaining - 1);
    offsets[i] = indices[i] * view.stride;
  }
#pragma unroll 1
  for (int d = 0; d < view.outer_ndim; d++) {
#pragma unroll
    for (int i = 0; i < N; i++)
      offsets[i] += divide(indices[i], view.outer[d].elements) * view.outer[d].jump;
  }
}

// Loads a pack that is not aligned, from the two aligned packs round it. Both must be readable.
template <class T, int N>
__device__ pack<T, N> load_misaligned(const T *start) {
  const uint32_t skip = reinterpret_cast<uintptr_t>(start) / sizeof(T) % N;
  return window(pack<T, N>::load(start - skip), pack<T, N>::load(start - skip + N), skip);
}

template <class T, int N>
__device__ pack<T, N> repeat(T element) {
  T elements[N];
#pragma unroll
  for (int i = 0; i < N; i++) elements[i] = element;
  return pack<T, N>::from_raw(elements);
}

template <class T, int N>
__device__ pack<T, N> gather(const T *start, const uint32_t (&offsets)[N]) {
  T elements[N];
#pragma unroll
  for (int i = 0; i < N; i++) elements[i] = *advance(start, offsets[i]);
  return pack<T, N>::from_raw(elements);
}

// Stores a pack: in one instruction if it is whole and aligned, and otherwise element by element.
template <class T, int N>
__device__ void write(const ext_loop_view &view, pack_indices at, const pack<T, N> &values) {
  T *data = static_cast<T *>(view.data);
  if (at.is_whole_pack<N>() && view.grain >= N)
    return values.store(advance(data, offset_of(view, at.index)));
  uint32_t offsets[N];
  at.rotation = 0;
  offsets_of(view, at, offsets);
#pragma unroll
  for (int i = 0; i < N; i++) {
    if (static_cast<int32_t>(i * at.step) < at.remaining)
      *advance(data, offsets[i]) = values.raw(i);
  }
}

// What a kernel is told of one input.
struct input_params {
  ext_loop_view view;
  uint32_t pack_stride;  // the offset from one of a thread's packs to its next
  int32_t last_offset;   // of the loop's last element, up to which memory is safe to read

  input_params() = default;
  input_params(const ext_loop_view &own_view, uint32_t spacing, uint32_t size)
      : view(own_view),
        pack_stride(offset_of(view, spacing)),
        last_offset(offset_of(view, size - 1)) {}
};

// Up to K packs of one input, in a thread's registers. `packs[0]` is the current one.
//
// Loading has two steps, so that the aligned loads of all inputs are in flight before any thread
// waits for one. In both, `at` is the first pack, and `count` is how many are wanted.
template <class T, int N, int K>
struct input_packs {
  using packed = pack<T, N>;
  const input_params &from;
  packed packs[K];

  __device__ bool is_aligned_pack(pack_indices at) const {
    return at.is_whole_pack<N>() && from.view.grain >= N && from.view.stride != 0;
  }

  // Sets each pack to `read` of its address. Those from `count` on repeat the last one.
  template <class Read>
  __device__ void read_each(const T *start, uint32_t count, Read read) {
#pragma unroll
    for (uint32_t k = 0; k < K; k++)
      packs[k] = read(advance(start, min(k, count - 1) * from.pack_stride));
  }

  // Step 1: issues the loads if they are aligned, since those need no more work when they arrive.
  __device__ void start_loading(pack_indices at, uint32_t count) {
    if (!is_aligned_pack(at)) return;
    read_each(advance(static_cast<const T *>(from.view.data), offset_of(from.view, at.index)),
              count, [](const T *start) { return packed::load(start); });
  }

  // Step 2: every other layout, by the cheapest way that suits it.
  __device__ void finish_loading(pack_indices at, uint32_t count) {
    if (is_aligned_pack(at)) return;
    const ext_loop_view &view = from.view;
    const T *data = static_cast<const T *>(view.data);
    if (view.outer_ndim < 0) {  // a scalar in the params; see get()
      fill(is_half<T> ? packed{} : repeat<T, N>(reinterpret_cast<const T &>(view.value)));
    } else if (at.is_whole_pack<N>() && view.grain >= N) {  // each pack is one repeated value
      read_each(advance(data, offset_of(view, at.index)), count,
                [](const T *start) { return repeat<T, N>(*start); });
    } else if (sizeof(T) == 2 && at.is_whole_pack<N>() && view.outer_ndim == 0 &&
               view.stride == 1 &&
               at.index + (count - 1) * from.pack_stride + 2 * N <=
                   view.run) {  // dense, but misaligned
      const uint32_t skip = reinterpret_cast<uintptr_t>(data) / sizeof(T) % N;
      read_each(data + at.index - skip, count, [&](const T *start) {
        return window(packed::load(start), packed::load(start + N), skip);
      });
    } else if (!(sizeof(T) == 1 && at.is_whole_pack<N>() &&
                 load_from_two_spans(data, at.index, count))) {
      load_elements(data, at, count);
    }
  }

  // For 1-byte elements, which are slow to gather. If spans are at least a pack long, a pack has
  // parts of at most two, so it can be spliced from two whole reads:
  //
  //   ... span ]   gap   [ next span ...
  //      [first]         [second]          `from_first` elements, and then the rest
  //
  // Returns false if that does not suit the input, or would read outside it.
  __device__ bool load_from_two_spans(const T *data, uint32_t index, uint32_t count) {
    const ext_loop_view &view = from.view;
    if (view.run < N || view.stride > 1) return false;
    const int32_t first = offset_of(view, index);
    const int32_t second = offset_of(view, index + N - 1) - (N - 1) * view.stride;
    const uint32_t from_first = (divide(index, view.outer[0].elements) + 1) * view.run - index;
    if (view.stride == 0) {
      read_each(data + first, count, [&](const T *start) {
        return splice(repeat<T, N>(*start), repeat<T, N>(start[second - first]), from_first);
      });
      return true;
    }

    const int32_t pack_stride = from.pack_stride, reach = (count - 1) * from.pack_stride + 2 * N;
    if (pack_stride <= 0 || min(first, second) < 0 || max(first, second) > from.last_offset - reach)
      return false;
    read_each(data + first, count, [](const T *start) { return load_misaligned<T, N>(start); });
    if (second == first) return true;
#pragma unroll
    for (uint32_t k = 0; k < K; k++) {
      const T *start = advance(data, second + min(k, count - 1) * from.pack_stride);
      packs[k] = splice(packs[k], load_misaligned<T, N>(start), from_first);
    }
    return true;
  }

  // The general case, a gather. Narrow elements that are the same in every pack are loaded once.
  __device__ void load_elements(const T *data, pack_indices at, uint32_t count) {
    uint32_t offsets[N];
    offsets_of(from.view, at, offsets);
    if (sizeof(T) < 4 && from.pack_stride == 0) {
      fill(gather(data, offsets));
    } else if (N > 1 && from.pack_stride == 1 && count == K && are_aligned(data, offsets)) {
      load_transposed(data, offsets);
    } else if constexpr (N * K > 32) {  // more loads than there are registers for
#pragma unroll 1
      for (uint32_t k = 0; k < K; k += 2) {
        packed first = gather(advance(data, min(k, count - 1) * from.pack_stride), offsets);
        packed second = gather(advance(data, min(k + 1, count - 1) * from.pack_stride), offsets);
        next(), next();
        packs[K - 2] = first, packs[K - 1] = second;
      }
    } else {
      read_each(data, count, [&](const T *start) { return gather(start, offsets); });
    }
    // Undo the rotation.
    if (at.rotation == 0) return;
#pragma unroll
    for (packed &each : packs) each = window(each, each, at.rotation);
  }

  // For a transposed input in which the K packs lie side by side. One vector load gets element i of
  // all of them, and they are then transposed in registers.
  __device__ void load_transposed(const T *data, const uint32_t (&offsets)[N]) {
    pack<T, K> across[N];
#pragma unroll
    for (int i = 0; i < N; i++) across[i] = pack<T, K>::load(advance(data, offsets[i]));
#pragma unroll
    for (int k = 0; k < K; k++) {
      T elements[N];
#pragma unroll
      for (int i = 0; i < N; i++) elements[i] = across[i].raw(k);
      packs[k] = packed::from_raw(elements);
    }
  }

  __device__ static bool are_aligned(const T *data, const uint32_t (&offsets)[N]) {
    uint32_t bits = 0;
#pragma unroll
    for (uint32_t offset : offsets) bits |= offset;
    return bits % K == 0 && pack<T, K>::is_aligned(data);
  }

  __device__ void fill(const packed &values) {
#pragma unroll
    for (packed &each : packs) each = values;
  }

  // Element i of the current pack, in its computing type.
  //
  // A scalar in the params is a float, which a pack of 16-bit floats can't hold. So either the pack
  // or `view.value` is zeros, and their bits are merged with no branch. For a bfloat16, the merge
  // fuses with the shift or mask that widens it.
  __device__ computing<T> get(int i) const {
    if constexpr (is_half<T>) {
      const uint32_t bits = __float_as_uint(packs[0].get(i)), value = from.view.value[0];
      return __uint_as_float(std::is_same_v<T, ext_bfloat16> && i % 2 ? bits | value
                                                                      : bits + value);
    } else {
      return packs[0].get(i);
    }
  }

  __device__ auto get_all() const {
    struct {
      computing<T> values[N];
    } all;
#pragma unroll
    for (int i = 0; i < N; i++) all.values[i] = get(i);
    return all;
  }

  // Makes the next pack the current one. Registers can't be indexed by a variable, so a loop that
  // is not unrolled must shift them.
  __device__ void next() {
#pragma unroll
    for (int k = 1; k < K; k++) packs[k - 1] = packs[k];
  }
};

}  // namespace loop
}  // namespace ext

#endif
