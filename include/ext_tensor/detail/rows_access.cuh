// Internal: how a thread of the row layer reads and writes tensors.
//
// It works in packs. Where rows don't all start at a multiple of 16 bytes, a row's packs are
// shifted so that they are aligned in the leading tensor. The first and the last then reach outside
// the row:
//
//   memory   |. . . x x x x x|x x x x x x x x|x x x . . . . .|      shift 3, width 16
//
// Those two are loaded whole, and their spare elements ignored, but stored element by element. A
// tensor that is aligned otherwise gets each pack from two aligned loads.
#ifndef EXT_TENSOR_DETAIL_ROWS_ACCESS_CUH
#define EXT_TENSOR_DETAIL_ROWS_ACCESS_CUH

#include <ext_tensor/random.h>
#include <ext_tensor/detail/rows_program.cuh>

namespace ext::rows {

// A row's coordinates.
struct position {
  int64_t innermost;
  uint32_t outer[EXT_ROW_DIMS - 1];

  __device__ position(const geometry &g, int64_t row) : innermost(row), outer{} {
    if (g.ndim == 1) return;
    uint64_t rest = uint64_t(row) / uint64_t(g.shape[0]);
    innermost -= rest * g.shape[0];
#pragma unroll
    for (int d = 1; d < EXT_ROW_DIMS; d++) {
      const uint64_t next = d + 1 < g.ndim ? rest / uint64_t(g.shape[d]) : 0;
      outer[d - 1] = rest - next * g.shape[d];
      rest = next;
    }
  }

  __device__ int64_t offset_in(const geometry &g, const operand &o) const {
    int64_t offset = innermost * o.strides[0];
    if (g.ndim == 1) return offset;
#pragma unroll
    for (int d = 1; d < EXT_ROW_DIMS; d++) offset += outer[d - 1] * o.strides[d];
    return offset;
  }
};

template <class T>
__device__ T from_bits(uint64_t bits) {
  T element;
  memcpy(&element, &bits, sizeof element);
  return element;
}

template <class To, class From>
__device__ To cast(ext_dtype to, ext_dtype from, From element) {
  alignas(8) char before[8] = {}, after[8] = {};
  memcpy(before, &element, sizeof element);
  ext_cast_element_(to, after, from, before);
  To result;
  memcpy(&result, after, sizeof result);
  return result;
}

// A row's own values are few, so their dtypes are not compiled in.
template <class T>
__device__ __noinline__ T load_any(const void *data, ext_dtype dtype, int64_t offset) {
  __builtin_assume(dtype < EXT_COMPLEX64);
  T value;
  ext_cast_element_(dtype_of<T>, &value, dtype,
                    static_cast<const char *>(data) + offset * ext_element_size_(dtype));
  return value;
}

template <class T>
__device__ __noinline__ void store_any(void *data, ext_dtype dtype, int64_t offset, T value) {
  __builtin_assume(dtype < EXT_COMPLEX64);
  ext_cast_element_(dtype, static_cast<char *>(data) + offset * ext_element_size_(dtype),
                    dtype_of<T>, &value);
}

template <class T>
__device__ T load_one(const operand &o, int64_t offset) {
  if (o.dtype != dtype_of<T>) return load_any<T>(o.data, o.dtype, offset);
  return o.data ? static_cast<const T *>(o.data)[offset] : from_bits<T>(o.bits);
}

template <class T>
__device__ void store_one(const operand &o, int64_t offset, T value) {
  if (o.dtype == dtype_of<T>) {
    static_cast<T *>(o.data)[offset] = value;
  } else {
    store_any(o.data, o.dtype, offset, value);
  }
}

template <class Slot, int N>
__device__ typename Slot::carrier unpack(const pack<typename Slot::element, N> &from, int i) {
  using carrier = typename Slot::carrier;
  if constexpr (std::is_floating_point_v<computing<typename Slot::element>>) {
    return from.get(i);
  } else {
    return cast<carrier>(dtype_of<carrier>, Slot::dtype, from.raw(i));
  }
}

template <class Slot, int N>
__device__ pack<typename Slot::element, N> packed(const typename Slot::carrier (&values)[N]) {
  using T = typename Slot::element;
  if constexpr (std::is_same_v<computing<T>, typename Slot::carrier>) {
    return pack<T, N>::from(values);
  } else {
    T elements[N];
#pragma unroll
    for (int i = 0; i < N; i++)
      elements[i] = cast<T>(Slot::dtype, dtype_of<typename Slot::carrier>, values[i]);
    return pack<T, N>::from_raw(elements);
  }
}

template <class T, int N>
__device__ __noinline__ pack<T, N> load_singly(const T *first, int begin, int end) {
  T elements[N] = {};
#pragma unroll
  for (int i = 0; i < N; i++) {
    if (i >= begin && i < end) elements[i] = first[i];
  }
  return pack<T, N>::from_raw(elements);
}

// Reads one part of one row of an input. Columns count from the start of the part.
template <class T, int N, bool Aligned>
struct reader {
  const T *part;
  int begin, end;  // of the row
  int skip;        // from an aligned address to each pack
  bool is_roomy;   // the tensor goes on before and after this row

  __device__ reader(const operand &o, int64_t offset, int64_t start, int row_end, int shift)
      : part(static_cast<const T *>(o.data) + offset + start),
        begin(start ? -2 * N : 0),
        end(row_end) {
    skip = Aligned ? 0 : (reinterpret_cast<uintptr_t>(part) / sizeof(T) - shift) % N;
    is_roomy = offset - o.lowest >= N && o.highest - offset >= N;
  }

  __device__ bool takes_whole_packs(int column) const {
    return Aligned || is_roomy ||
           (column - skip >= begin && column + (skip ? 2 * N - skip : N) <= end);
  }

  // Loading is in two steps, so that a thread can start all its loads before it waits for any.
  __device__ pack<T, N> start(int column) const {
    const bool is_needed = Aligned || (takes_whole_packs(column) && column - skip + N > begin);
    return is_needed ? pack<T, N>::load(part + (column - skip)) : pack<T, N>{};
  }

  __device__ pack<T, N> finish(int column, const pack<T, N> &low) const {
    if constexpr (!Aligned) {
      if (!takes_whole_packs(column))
        return load_singly<T, N>(part + column, begin - column, end - column);
      const int next = column - skip + N;
      if (skip) return window(low, next < end ? pack<T, N>::load(part + next) : low, skip);
    }
    return low;
  }
};

template <class T, int N>
__device__ pack<T, N> spread(const operand &o, int64_t offset) {
  const T element = o.data ? static_cast<const T *>(o.data)[offset] : from_bits<T>(o.bits);
  T elements[N];
#pragma unroll
  for (int i = 0; i < N; i++) elements[i] = element;
  return pack<T, N>::from_raw(elements);
}

// Stores the elements that have a bit in `mask`.
template <bool Aligned, class T, int N>
__device__ void store(T *to, const pack<T, N> &values, uint32_t mask) {
  if (Aligned || (mask == (1U << N) - 1 && values.is_aligned(to))) {
#ifdef TUNE_STREAM
    values.store_streaming(to);
#else
    values.store(to);
#endif
  } else {
#pragma unroll
    for (int i = 0; i < N; i++) {
      if (mask >> i & 1) to[i] = values.raw(i);
    }
  }
}

static __device__ __noinline__ float draw_one(uint64_t seed, int64_t index, int stream) {
  return ext_uniform(seed, index, stream);
}

template <class Real, int N>
__device__ void draw(Real (&to)[N], uint64_t seed, int64_t index, int64_t step, int stream) {
  if (N % 4 == 0 && step == 1 && index % 4 == 0) {
#pragma unroll
    for (int i = 0; i + 4 <= N; i += 4) {
      const ext_random_bits bits = ext_philox(seed, uint64_t(index + i) / 4, stream);
#pragma unroll
      for (int w = 0; w < 4; w++) to[i + w] = ext_uniform_of(bits.words[w]);
    }
  } else {
#pragma unroll
    for (int i = 0; i < N; i++) to[i] = draw_one(seed, index + i * step, stream);
  }
}

}  // namespace ext::rows

#endif
