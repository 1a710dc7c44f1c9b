// Internal: how a thread of the row layer reads and writes tensors.
//
// It works in packs. Where rows don't all start at a multiple of 16 bytes, a row's packs are
// shifted so that they are aligned in the leading tensor. The first and the last then reach outside
// the row:
//
//   memory   |. . . x x x x x|x x x x x x x x|x x x . . . . .|      shift 3, width 16
//
// Those two are loaded whole, but only the row's elements in them are used and stored. A tensor
// that is aligned otherwise gets each pack from two aligned loads. A weight is loaded in 4-byte
// words, which takes fewer instructions and is cheap because it stays in the cache.
#ifndef EXT_TENSOR_DETAIL_ROWS_ACCESS_CUH
#define EXT_TENSOR_DETAIL_ROWS_ACCESS_CUH

#include <ext_tensor/random.h>
#include <ext_tensor/detail/rows_program.cuh>

namespace ext::rows {

// From address 0, modulo a power of two that is large enough to tell any alignment.
template <class T>
__device__ uint32_t elements_before(const char *address) {
  return uint32_t(reinterpret_cast<uintptr_t>(address)) / sizeof(T);
}

template <class T>
__device__ T from_bits(uint64_t bits) {
  T element;
  memcpy(&element, &bits, sizeof element);
  return element;
}

// A row's own values are few, so their dtypes are not compiled in.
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

template <class T>
__device__ T load_as_is(const operand &o, char *address) {
  return o.is_present ? *reinterpret_cast<const T *>(address) : from_bits<T>(o.bits);
}

template <class T>
__device__ T load_one(const operand &o, char *address) {
  return o.dtype == dtype_of<T> ? load_as_is<T>(o, address) : load_any<T>(address, o.dtype);
}

template <class T>
__device__ void store_one(const operand &o, char *address, T value) {
  if (o.dtype == dtype_of<T>) {
    *reinterpret_cast<T *>(address) = value;
  } else {
    store_any(address, o.dtype, value);
  }
}

__device__ inline uint64_t seed_of(const operand &o) {
  return o.data ? load_one<int64_t>(o, static_cast<char *>(o.data)) : o.bits;
}

template <class Slot, class Pack>
__device__ typename Slot::carrier unpack(const Pack &from, int i) {
  using carrier = typename Slot::carrier;
  if constexpr (std::is_floating_point_v<computing<typename Slot::element>>) {
    return from.get(i);
  } else {
    return ext_cast_bits_<carrier>(dtype_of<carrier>, Slot::dtype, from.raw(i));
  }
}

template <class Slot, int N>
__device__ pack<typename Slot::element, N> packed(const typename Slot::carrier (&values)[N]) {
  using T = typename Slot::element;
  if constexpr (is_float8<T> && Slot::entry && sizeof values[0] == 4) {  // see EXT_SATURATED
    uint16_t pairs[(N + 1) / 2];
#pragma unroll
    for (int i = 0; i < N; i += 2)
      pairs[i / 2] = ext_saturated_float8s_(Slot::dtype, values[i], values[(i + 1) % N]);
    pack<T, N> codes;
    memcpy(&codes, pairs, sizeof codes);
    return codes;
  } else if constexpr (std::is_same_v<computing<T>, typename Slot::carrier>) {
    return pack<T, N>::from(values);
  } else {
    T elements[N];
#pragma unroll
    for (int i = 0; i < N; i++)
      elements[i] = ext_cast_bits_<T>(Slot::dtype, dtype_of<typename Slot::carrier>, values[i]);
    return pack<T, N>::from_raw(elements);
  }
}

// For a pack that is misaligned, or may reach out of its tensor. The row's elements are from
// `begin` to `end`, counted from the pack's first.
template <class T, int N>
__device__ __noinline__ pack<T, N> load_carefully(const T *first, int begin, int end) {
  const int skip = elements_before<T>(reinterpret_cast<const char *>(first)) % N;
  if (-skip >= begin && 2 * N - skip <= end)
    return window(pack<T, N>::load(first - skip), pack<T, N>::load(first - skip + N), skip);
  T elements[N] = {};
#pragma unroll
  for (int i = 0; i < N; i++) {
    if (i >= begin && i < end) elements[i] = first[i];
  }
  return pack<T, N>::from_raw(elements);
}

// Through the cache for data that no thread writes, so that a compiler may load it before a store.
template <class T, int N>
__device__ pack<T, N> load_constant(const T *from) {
  using piece = std::conditional_t<alignof(pack<T, N>) == 16, uint4, word_of<alignof(pack<T, N>)>>;
  piece pieces[sizeof(pack<T, N>) / sizeof(piece)];
#pragma unroll
  for (int i = 0; i < sizeof pieces / sizeof(piece); i++)
    pieces[i] = __ldg(reinterpret_cast<const piece *>(from) + i);
  pack<T, N> loaded;
  memcpy(&loaded, pieces, sizeof loaded);
  return loaded;
}

template <class T>
constexpr int word_margin = sizeof(T) < 4 ? 4 / sizeof(T) : 0;

// The same for a misaligned pack, in words. It may read `word_margin` more elements on each side.
template <class T, int N>
__device__ pack<T, N> load_constant_words(const T *from) {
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

// The elements that have a bit in `mask`. The rest are `other`.
template <class T, int N>
__device__ pack<T, N> load_constant_singly(const T *from, uint32_t mask, T other) {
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

template <class T, int N>
__device__ pack<T, N> spread(const operand &o, char *address) {
  const T element = load_as_is<T>(o, address);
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

// The same to an aligned address, in pieces of Size elements where they are whole, and else in
// smaller ones. Each store is a request to L2, and narrow rows wait on the number of those.
template <int Size, class T, int N>
__device__ void store_in_pieces(T *to, const pack<T, N> &values, uint32_t mask) {
  constexpr uint32_t piece = (1U << Size) - 1, starts = ((1U << N) - 1) / piece;
  const uint32_t whole = mask & mask >> (Size - 1) & starts;  // as a mask has no gaps
#pragma unroll
  for (int i = 0; i < N; i += Size) {
    pack<T, Size> some;
    memcpy(&some, reinterpret_cast<const T *>(&values) + i, sizeof some);
    if (whole >> i & 1) some.store(to + i);
  }
  if constexpr (Size > 1) store_in_pieces<Size / 2>(to, values, mask & ~(whole * piece));
}

static __device__ __noinline__ float draw_one(uint64_t seed, int64_t index, int stream) {
  return ext_uniform(seed, index, stream);
}

template <class C, class Real, int N>
__device__ void draw(Real (&to)[N], uint64_t seed, int64_t index, int64_t step, int stream) {
  if (C::piece % 4 == 0 && step == 1 && index % 4 == 0) {
#pragma unroll
    for (int i = 0; i + 4 <= N; i += 4) {
      const ext_random_bits bits = ext_philox(seed, uint64_t(index + i) / 4, stream);
#pragma unroll
      for (int w = 0; w < 4; w++) to[i + w] = ext_uniform_of(bits.words[w]);
    }
  } else {
#pragma unroll
    for (int i = 0; i < N; i++) to[i] = draw_one(seed, index + offset_in_pack<C>(i) * step, stream);
  }
}

}  // namespace ext::rows

#endif
