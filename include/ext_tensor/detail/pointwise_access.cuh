// Internal: how a thread of pointwise.cuh or pointwise_grad.cuh reaches an operand.
//
// Working out addresses costs a GPU more than most arithmetic does. So a thread takes several spans
// of the loop that every operand lays out alike, and works them out for the first span only.
#ifndef EXT_TENSOR_POINTWISE_ACCESS_CUH
#define EXT_TENSOR_POINTWISE_ACCESS_CUH

#include <ext_tensor/pointwise_loop.h>

#include <ext_tensor/cuda.cuh>

namespace ext {
namespace loop {

// N elements, at the flat indices `index + i * step`. Only those before `index + room` exist.
// `room` is not clamped to a count from 0 to N, since ptxas 13.0 gets a comparison of such a
// clamped value with N wrong.
struct span {
  uint32_t index, step;
  int32_t room;
  bool in_packs;  // the step is 1, and `index` a multiple of N

  // Loads start this many elements before the end, and wrap round. Rows of a tile whose packs start
  // at different columns then load the same column together.
  uint32_t lag;

  template <int N>
  __device__ bool is_pack() const {
    return in_packs && room >= N;
  }
};

__host__ __device__ inline uint32_t divide(uint32_t n, ext_loop_divisor divisor) {
#ifdef __CUDA_ARCH__
  return __umulhi(2 * n, divisor.multiplier) >> divisor.shift;
#else
  return uint64_t{2 * n} * divisor.multiplier >> 32 >> divisor.shift;
#endif
}

// Offsets wrap round, and are signed only once they are complete.
template <class T>
__device__ T *advance(T *start, uint32_t offset) {
  return start + static_cast<int32_t>(offset);
}

__host__ __device__ inline uint32_t locate(const ext_loop_view &view, uint32_t index) {
  uint32_t offset = index * view.stride;
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
  for (int d = 0; d < view.outer_ndim; d++)
    offset += divide(index, view.outer[d].elements) * view.outer[d].jump;
  return offset;
}

// Spare elements repeat the last one, so that they can't meet a bad value of their own.
template <int N>
__device__ void locate_each(const ext_loop_view &view, span at, uint32_t (&offsets)[N]) {
  asm volatile("" : "+r"(at.step));  // or what follows is hoisted, into N registers
  if (view.outer_ndim == 0 && at.lag == 0 && at.room > static_cast<int32_t>((N - 1) * at.step)) {
#pragma unroll
    for (int i = 0; i < N; i++) offsets[i] = at.index * view.stride + i * (at.step * view.stride);
    return;
  }
  const uint32_t wrap = at.lag ? N - 1 : ~0U;
  uint32_t indices[N];
#pragma unroll
  for (int i = 0; i < N; i++) {
    indices[i] = at.index + min((i * at.step - at.lag) & wrap, at.room - 1);
    offsets[i] = indices[i] * view.stride;
  }
#pragma unroll 1
  for (int d = 0; d < view.outer_ndim; d++) {
#pragma unroll
    for (int i = 0; i < N; i++)
      offsets[i] += divide(indices[i], view.outer[d].elements) * view.outer[d].jump;
  }
}

// Reads both of the aligned packs round it, which must be in the allocation.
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

template <class T, int N>
__device__ void write(const ext_loop_view &view, span at, const pack<T, N> &values) {
  T *data = static_cast<T *>(view.data);
  if (at.is_pack<N>() && view.grain >= N)
    return values.store(advance(data, locate(view, at.index)));
  uint32_t offsets[N];
  at.lag = 0;
  locate_each(view, at, offsets);
#pragma unroll
  for (int i = 0; i < N; i++) {
    if (static_cast<int32_t>(i * at.step) < at.room) *advance(data, offsets[i]) = values.raw(i);
  }
}

// An input's view, and how far it moves from each of a thread's spans to the next.
struct source {
  ext_loop_view view;
  uint32_t delta;
  int32_t last;  // the offset of the loop's last element, up to which memory is there to be read

  source() = default;
  source(const ext_loop_view &own_view, uint32_t gap, uint32_t size)
      : view(own_view), delta(locate(view, gap)), last(locate(view, size - 1)) {}
};

// One input's packs, in up to K spans.
template <class T, int N, int K>
struct input {
  using packed = pack<T, N>;
  const source &from;
  packed packs[K];

  __device__ bool is_aligned_pack(span at) const {
    return at.is_pack<N>() && from.view.grain >= N && from.view.stride != 0;
  }

  // Packs past `count` repeat the last one.
  template <class Read>
  __device__ void read_each(const T *start, uint32_t count, Read read) {
#pragma unroll
    for (uint32_t k = 0; k < K; k++)
      packs[k] = read(advance(start, min(k, count - 1) * from.delta));
  }

  // Aligned packs need no work once they arrive, so those of every input are asked for first.
  __device__ void start_loading(span at, uint32_t count) {
    if (!is_aligned_pack(at)) return;
    read_each(advance(static_cast<const T *>(from.view.data), locate(from.view, at.index)), count,
              [](const T *start) { return packed::load(start); });
  }

  __device__ void finish_loading(span at, uint32_t count) {
    if (is_aligned_pack(at)) return;
    const ext_loop_view &view = from.view;
    const T *data = static_cast<const T *>(view.data);
    if (view.outer_ndim < 0) {
      fill(is_half<T> ? packed{} : repeat<T, N>(reinterpret_cast<const T &>(view.value)));
    } else if (at.is_pack<N>() && view.grain >= N) {  // of one value
      read_each(advance(data, locate(view, at.index)), count,
                [](const T *start) { return repeat<T, N>(*start); });
    } else if (sizeof(T) == 2 && at.is_pack<N>() && view.outer_ndim == 0 && view.stride == 1 &&
               at.index + (count - 1) * from.delta + 2 * N <= view.run) {  // dense, but misaligned
      const uint32_t skip = reinterpret_cast<uintptr_t>(data) / sizeof(T) % N;
      read_each(data + at.index - skip, count, [&](const T *start) {
        return window(packed::load(start), packed::load(start + N), skip);
      });
    } else if (!(sizeof(T) == 1 && at.is_pack<N>() && load_runs(data, at.index, count))) {
      load_elements(data, at, count);
    }
  }

  // Bytes are slow to gather. A pack has parts of two runs at most, if none is shorter
  // than it, and each part can be read whole. False if that does not suit the input.
  __device__ bool load_runs(const T *data, uint32_t index, uint32_t count) {
    const ext_loop_view &view = from.view;
    if (view.run < N || view.stride > 1) return false;
    const int32_t first = locate(view, index);
    const int32_t second = locate(view, index + N - 1) - (N - 1) * view.stride;
    const uint32_t firsts = (divide(index, view.outer[0].elements) + 1) * view.run - index;
    if (view.stride == 0) {
      read_each(data + first, count, [&](const T *start) {
        return splice(repeat<T, N>(*start), repeat<T, N>(start[second - first]), firsts);
      });
      return true;
    }

    const int32_t delta = from.delta, reach = (count - 1) * from.delta + 2 * N;
    if (delta <= 0 || min(first, second) < 0 || max(first, second) > from.last - reach)
      return false;
    read_each(data + first, count, [](const T *start) { return load_misaligned<T, N>(start); });
    if (second == first) return true;
#pragma unroll
    for (uint32_t k = 0; k < K; k++) {
      const T *start = advance(data, second + min(k, count - 1) * from.delta);
      packs[k] = splice(packs[k], load_misaligned<T, N>(start), firsts);
    }
    return true;
  }

  __device__ void load_elements(const T *data, span at, uint32_t count) {
    uint32_t offsets[N];
    locate_each(from.view, at, offsets);
    if (sizeof(T) < 4 && from.delta == 0) {
      fill(gather(data, offsets));
    } else if (N > 1 && from.delta == 1 && count == K && are_aligned(data, offsets)) {
      load_across(data, offsets);
    } else if constexpr (N * K > 32) {  // more loads than there are registers for
#pragma unroll 1
      for (uint32_t k = 0; k < K; k += 2) {
        packed first = gather(advance(data, min(k, count - 1) * from.delta), offsets);
        packed second = gather(advance(data, min(k + 1, count - 1) * from.delta), offsets);
        next(), next();
        packs[K - 2] = first, packs[K - 1] = second;
      }
    } else {
      read_each(data, count, [&](const T *start) { return gather(start, offsets); });
    }
    if (at.lag == 0) return;
#pragma unroll
    for (packed &each : packs) each = window(each, each, at.lag);
  }

  // Where the spans lie side by side in a transposed input, one load has an element of each.
  __device__ void load_across(const T *data, const uint32_t (&offsets)[N]) {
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

  // From the current span. A pack of halves can't hold a view's value, which is a float, so one of
  // the two is zeros and their bits are merged. That fuses with a bfloat16's shift or mask.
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

  // Moves the packs up, so that a rolled loop can walk them in registers.
  __device__ void next() {
#pragma unroll
    for (int k = 1; k < K; k++) packs[k - 1] = packs[k];
  }
};

}  // namespace loop
}  // namespace ext

#endif
