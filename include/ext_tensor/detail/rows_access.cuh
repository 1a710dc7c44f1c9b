// Internal: how a thread of the row layer reads and writes tensors.
//
// It works in packs, and a load or store of a pack must be aligned to the pack's size. If a row
// starts at a misaligned address, the general kernel shifts all its packs back to the aligned
// address before it. The first and the last pack then reach outside the row. Here a row of 16
// elements (x) starts 3 elements past an aligned address:
//
//   memory   | . . . x x x x x | x x x x x x x x | x x x . . . . . |      shift = 3
//   column    -3     0           5                 13    16
//              pack 0            pack 1            pack 2
//
// Those two *edge* packs are loaded whole, but a mask says which of their elements are used and
// stored.
//
// The shift suits one tensor, usually the output (`aligned_value`). An input that is aligned
// otherwise gets each pack from two aligned loads. A weight, meaning an input `[H]`, is loaded in
// 4-byte words, which takes fewer instructions and is cheap because it stays in the cache.
#ifndef EXT_TENSOR_DETAIL_ROWS_ACCESS_CUH
#define EXT_TENSOR_DETAIL_ROWS_ACCESS_CUH

#include <ext_tensor/random.h>
#include <ext_tensor/detail/rows_params.cuh>

namespace ext::rows {

// An address counted in elements. Only its low bits are kept, which is enough to tell alignment.
template <class T>
__device__ uint32_t address_in_elements(const char *address) {
  return uint32_t(reinterpret_cast<uintptr_t>(address)) / sizeof(T);
}

template <class T>
__device__ T from_bits(uint64_t bits) {
  T element;
  memcpy(&element, &bits, sizeof element);
  return element;
}

// These two convert from and to a dtype that is known only at run time. They serve the values of
// which a row has just one: too few to be worth a kernel for each dtype.
template <class T>
__device__ __noinline__ T load_any(char *address, ext_dtype dtype) {
  __builtin_assume(dtype < EXT_COMPLEX64);
  T value;
  ext_cast_element_(dtype_of<T>, &value, dtype, address);
  return value;
}

template <class T>
__device__ __noinline__ void store_any(char *address, ext_dtype dtype, T value) {
  __builtin_assume(dtype < EXT_COMPLEX64);
  ext_cast_element_(dtype, address, dtype_of<T>, &value);
}

// One element of an operand that is known to be a T. An operand with no data holds it in `bits`.
template <class T>
__device__ T load_as_is(const operand &tensor, char *address) {
  return tensor.is_present ? *reinterpret_cast<const T *>(address) : from_bits<T>(tensor.bits);
}

template <class T>
__device__ T load_one(const operand &tensor, char *address) {
  return tensor.dtype == dtype_of<T> ? load_as_is<T>(tensor, address)
                                     : load_any<T>(address, tensor.dtype);
}

template <class T>
__device__ void store_one(const operand &tensor, char *address, T value) {
  if (tensor.dtype == dtype_of<T>) {
    *reinterpret_cast<T *>(address) = value;
  } else {
    store_any(address, tensor.dtype, value);
  }
}

__device__ inline uint64_t seed_of(const operand &tensor) {
  return tensor.data ? load_one<int64_t>(tensor, static_cast<char *>(tensor.data)) : tensor.bits;
}

// Element `i` of a pack, in the type that stages see.
template <class Value, class Pack>
__device__ typename Value::stage_type unpack(const Pack &from, int i) {
  using stage_type = typename Value::stage_type;
  if constexpr (std::is_floating_point_v<computing<typename Value::element>>) {
    return from.get(i);
  } else {
    return ext_cast_bits_<stage_type>(dtype_of<stage_type>, Value::dtype, from.raw(i));
  }
}

// The reverse: a pack of an output, from what the stage computed.
template <class Value, int N>
__device__ pack<typename Value::element, N> packed(const typename Value::stage_type (&values)[N]) {
  using T = typename Value::element;
  if constexpr (is_float8<T> && Value::entry && sizeof values[0] == 4) {  // see EXT_SATURATED
    uint16_t pairs[(N + 1) / 2];
#pragma unroll
    for (int i = 0; i < N; i += 2)
      pairs[i / 2] = ext_saturated_float8s_(Value::dtype, values[i], values[(i + 1) % N]);
    pack<T, N> codes;
    memcpy(&codes, pairs, sizeof codes);
    return codes;
  } else if constexpr (std::is_same_v<computing<T>, typename Value::stage_type>) {
    return pack<T, N>::from(values);
  } else {
    T elements[N];
#pragma unroll
    for (int i = 0; i < N; i++)
      elements[i] =
          ext_cast_bits_<T>(Value::dtype, dtype_of<typename Value::stage_type>, values[i]);
    return pack<T, N>::from_raw(elements);
  }
}

// Loads a pack that is misaligned, or may reach out of its tensor. The row's elements are from
// `begin` to `end`, counted from the pack's first. It takes two aligned loads if both lie in the
// row, and else goes element by element.
template <class T, int N>
__device__ __noinline__ pack<T, N> load_unaligned(const T *first, int begin, int end) {
  const int skip = address_in_elements<T>(reinterpret_cast<const char *>(first)) % N;
  if (-skip >= begin && 2 * N - skip <= end)
    return window(pack<T, N>::load(first - skip), pack<T, N>::load(first - skip + N), skip);
  T elements[N] = {};
#pragma unroll
  for (int i = 0; i < N; i++) {
    if (i >= begin && i < end) elements[i] = first[i];
  }
  return pack<T, N>::from_raw(elements);
}

// Loads an aligned pack that no thread writes (with __ldg), so that the compiler may move the load
// ahead of a store.
template <class T, int N>
__device__ pack<T, N> load_read_only(const T *from) {
  using piece = std::conditional_t<alignof(pack<T, N>) == 16, uint4, word_of<alignof(pack<T, N>)>>;
  piece pieces[sizeof(pack<T, N>) / sizeof(piece)];
#pragma unroll
  for (int i = 0; i < sizeof pieces / sizeof(piece); i++)
    pieces[i] = __ldg(reinterpret_cast<const piece *>(from) + i);
  pack<T, N> loaded;
  memcpy(&loaded, pieces, sizeof loaded);
  return loaded;
}

// The elements that load_read_only_words may read beyond each end of its pack.
template <class T>
constexpr int word_margin = sizeof(T) < 4 ? 4 / sizeof(T) : 0;

// As load_read_only, for a misaligned pack. It loads aligned 4-byte words, and shifts them
// together.
template <class T, int N>
__device__ pack<T, N> load_read_only_words(const T *from) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(from);
  const uint32_t *words = reinterpret_cast<const uint32_t *>(address & ~uintptr_t{3});
  pack<T, N> loaded;
#pragma unroll
  for (int i = 0; i < loaded.word_count; i++) {
    loaded.words[i] = __ldg(words + i);
    if constexpr (sizeof(T) < 4)
      loaded.words[i] = __funnelshift_r(loaded.words[i], __ldg(words + i + 1), address * 8);
  }
  return loaded;
}

// As load_read_only, but only the elements that have a bit in `mask`. The rest are set to `other`.
template <class T, int N>
__device__ pack<T, N> load_read_only_singly(const T *from, uint32_t mask, T other) {
  using bits = word_of<sizeof(T)>;
  asm("" : "+l"(from));  // or nvcc works the address out again for each element
  T elements[N];
#pragma unroll
  for (int i = 0; i < N; i++) {
    word_of<sizeof(T) < 4 ? 4 : sizeof(T)> loaded = 0;  // a whole register is quicker to set
    memcpy(&loaded, &other, sizeof other);
    if (mask >> i & 1) loaded = __ldg(reinterpret_cast<const bits *>(from) + i);
    elements[i] = from_bits<T>(loaded);
  }
  return pack<T, N>::from_raw(elements);
}

// A pack that holds N copies of one element.
template <class T, int N>
__device__ pack<T, N> broadcast(const operand &tensor, char *address) {
  const T element = load_as_is<T>(tensor, address);
  T elements[N];
#pragma unroll
  for (int i = 0; i < N; i++) elements[i] = element;
  return pack<T, N>::from_raw(elements);
}

// Stores the elements that have a bit in `mask`.
template <class T, int N>
__device__ void store_singly(T *to, const pack<T, N> &values, uint32_t mask) {
#pragma unroll
  for (int i = 0; i < N; i++) {
    if (mask >> i & 1) to[i] = values.raw(i);
  }
}

// As store_singly, to an aligned address, but with fewer stores: `Size` elements at a time where
// all of them are in the mask, and then the rest with half that size. Each store is a request to
// L2, and the number of requests is what limits narrow rows.
template <int Size, class T, int N>
__device__ void store_in_groups(T *to, const pack<T, N> &values, uint32_t mask) {
  constexpr uint32_t piece = (1U << Size) - 1, starts = ((1U << N) - 1) / piece;
  const uint32_t whole = mask & mask >> (Size - 1) & starts;  // as a mask has no gaps
#pragma unroll
  for (int i = 0; i < N; i += Size) {
    pack<T, Size> some;
    memcpy(&some, reinterpret_cast<const T *>(&values) + i, sizeof some);
    if (whole >> i & 1) some.store(to + i);
  }
  if constexpr (Size > 1) store_in_groups<Size / 2>(to, values, mask & ~(whole * piece));
}

static __device__ __noinline__ float generate_uniform(uint64_t seed, int64_t index, int stream) {
  return ext_uniform(seed, index, stream);
}

// The uniform random numbers of a pack whose first element has this `index`. One call of ext_philox
// gives four numbers, so aligned groups of four share one.
template <class Program, class Real, int N>
__device__ void generate_uniforms(Real (&to)[N], uint64_t seed, int64_t index, int64_t step,
                                  int stream) {
  if (Program::piece_size % 4 == 0 && step == 1 && index % 4 == 0) {
#pragma unroll
    for (int i = 0; i + 4 <= N; i += 4) {
      const ext_random_bits bits = ext_philox(seed, uint64_t(index + i) / 4, stream);
#pragma unroll
      for (int w = 0; w < 4; w++) to[i + w] = ext_uniform_of(bits.words[w]);
    }
  } else {
#pragma unroll
    for (int i = 0; i < N; i++)
      to[i] = generate_uniform(seed, index + offset_in_pack<Program>(i) * step, stream);
  }
}

}  // namespace ext::rows

#endif
