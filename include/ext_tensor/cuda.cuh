// Helpers for writing CUDA kernels: typed pointers to a tensor's data, dispatch on its dtype, packs
// for 16-byte loads and stores, sums and maxima over a warp or a block, and reporting a bad value.
// docs/kernels.md shows them in use.
#ifndef EXT_TENSOR_CUDA_CUH
#define EXT_TENSOR_CUDA_CUH

#include <ext_tensor/fault.h>
#include <ext_tensor/numeric.h>

#include <type_traits>

namespace ext {

template <class T>
constexpr bool is_half = std::is_same_v<T, ext_float16> || std::is_same_v<T, ext_bfloat16>;

template <class T>
constexpr bool is_float8 =
    std::is_same_v<T, ext_float8_e4m3fn> || std::is_same_v<T, ext_float8_e5m2> ||
    std::is_same_v<T, ext_float8_e8m0fnu>;

// The type in which kernels compute on T.
template <class T>
using computing = std::conditional_t<is_half<T> || is_float8<T>, float, T>;

// CUDA's type for two 16-bit floats in one 32-bit word.
template <class T>
using half_pair = std::conditional_t<std::is_same_v<T, ext_float16>, __half2, __nv_bfloat162>;

// The dtype of a C type, or EXT_NO_DTYPE. The last case is for integer types that the list does not
// name, such as `long long`.
#define EXT_DTYPE_IF_(constant, name, type, ...) std::is_same_v<T, type> ? (constant):
template <class T>
constexpr ext_dtype dtype_of = EXT_DTYPES_(EXT_DTYPE_IF_) std::is_integral_v<T>
                                   ? ext_dtype((std::is_signed_v<T> ? EXT_INT8 : EXT_UINT8) +
                                               (sizeof(T) == 8 ? 3 : sizeof(T) / 2))
                                   : EXT_NO_DTYPE;

// A tensor's first element, or NULL for an absent tensor or one of another dtype.
template <class T>
const T *data(const ext_tensor *tensor) {
  return tensor ? static_cast<const T *>(ext_tensor_strided_data(tensor, dtype_of<T>)) : nullptr;
}

template <class T>
T *mutable_data(ext_tensor *tensor) {
  if (!tensor) return nullptr;
  return static_cast<T *>(ext_tensor_is_contiguous(tensor)
                              ? ext_tensor_mutable_data(tensor, dtype_of<T>)
                              : ext_tensor_mutable_strided_data(tensor, dtype_of<T>));
}

// From an element to its computing type, and back with one rounding.
template <class T>
__host__ __device__ computing<T> widen(T element) {
  if constexpr (is_half<T>) {
    return ext_float_at(&element, dtype_of<T>, 0);
  } else if constexpr (is_float8<T>) {
    return ext_float8_to_float(dtype_of<T>, element.bits);
  } else {
    return element;
  }
}

template <class T>
__host__ __device__ T narrow(computing<T> value) {
  if constexpr (is_half<T>) {
    T element;
    ext_set_float_at(&element, dtype_of<T>, 0, value);
    return element;
  } else if constexpr (is_float8<T>) {
    return {ext_float8_from_float(dtype_of<T>, value)};
  } else {
    return value;
  }
}

// A pack: N consecutive elements, which a thread loads or stores up to 16 bytes at a time. They
// stay as raw words until `get` converts one. A GPU thread waits for a load only when it first uses
// the result, so this lets it start several loads before it waits for any.
template <class T, int N = 16 / sizeof(T)>
struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) pack {
  using word = std::conditional_t<N * sizeof(T) % 4 == 0, uint32_t, T>;
  static constexpr int word_count = N * sizeof(T) / sizeof(word);
  word words[word_count];

  __host__ __device__ static bool is_aligned(const void *address) {
    return reinterpret_cast<uintptr_t>(address) % alignof(pack) == 0;
  }

  // Loads and stores need an aligned address.
  __device__ static pack load(const T *from) { return *reinterpret_cast<const pack *>(from); }
  __device__ void store(T *to) const { *reinterpret_cast<pack *>(to) = *this; }

  // A store that the cache evicts first, so that it does not push out data that will be read again.
  __device__ void store_streaming(T *to) const {
    if constexpr (sizeof(pack) == 16) {
      __stcs(reinterpret_cast<uint4 *>(to), reinterpret_cast<const uint4 &>(*this));
    } else if constexpr (sizeof(pack) == 4) {
      __stcs(reinterpret_cast<uint32_t *>(to), reinterpret_cast<const uint32_t &>(*this));
    } else {
      store(to);
    }
  }

  // Element i as it is stored; `get` gives it in its computing type. For both, i must be a constant
  // once loops are unrolled, or the compiler moves the pack from registers to slow local memory.
  __device__ T raw(int i) const {
    T element;
    if constexpr (sizeof(T) < sizeof(word)) {
      word shifted = words[i * sizeof(T) / 4] >> (i * sizeof(T) % 4 * 8);
      memcpy(&element, &shifted, sizeof element);
    } else {
      memcpy(&element, &words[i * sizeof(T) / sizeof(word)], sizeof element);
    }
    return element;
  }

  __device__ computing<T> get(int i) const {
    if constexpr (std::is_same_v<T, ext_bfloat16> && N > 1) {
      return __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000 : words[i / 2] << 16);
    } else if constexpr (std::is_same_v<T, ext_float16> && N > 1) {
      __half2 pair = reinterpret_cast<const __half2 &>(words[i / 2]);
      return i % 2 ? __high2float(pair) : __low2float(pair);
    } else {
      return widen(raw(i));
    }
  }

  __device__ static pack from_raw(const T (&elements)[N]) {
    pack result{};
#pragma unroll
    for (int i = 0; i < N; i++) {
      if constexpr (sizeof(T) < sizeof(word)) {
        std::conditional_t<sizeof(T) == 1, uint8_t, uint16_t> bits;
        memcpy(&bits, &elements[i], sizeof bits);
        result.words[i * sizeof(T) / 4] |= uint32_t{bits} << (i * sizeof(T) % 4 * 8);
      } else {
        memcpy(&result.words[i * sizeof(T) / sizeof(word)], &elements[i], sizeof(T));
      }
    }
    return result;
  }

  // A pack of these values, each rounded once. One instruction converts two narrow floats.
  __device__ static pack from(const computing<T> (&values)[N]) {
    if constexpr (is_float8<T>) {
      return from_float8s(values);
    } else if constexpr (!is_half<T>) {
      return from_raw(values);
    } else if constexpr (N == 1) {
      return {{narrow<T>(values[0])}};
    } else {
      pack result;
#pragma unroll
      for (int i = 0; i < word_count; i++) {
        if constexpr (std::is_same_v<T, ext_float16>) {
          __half2 pair = __floats2half2_rn(values[2 * i], values[2 * i + 1]);
          result.words[i] = reinterpret_cast<const uint32_t &>(pair);
        } else {
          __nv_bfloat162 pair = __floats2bfloat162_rn(values[2 * i], values[2 * i + 1]);
          result.words[i] = reinterpret_cast<const uint32_t &>(pair);
        }
      }
      return result;
    }
  }

 private:
  // The instruction for two float8s clamps to the largest finite value, where we give infinity or
  // NaN. So its result is used only if no value overflows.
  __device__ static pack from_float8s(const float (&values)[N]) {
    if constexpr (N % 4 == 0 && !std::is_same_v<T, ext_float8_e8m0fnu>) {
      pack result{};
      float largest = 0;
#pragma unroll
      for (int i = 0; i < N; i += 2) {
        const uint32_t pair = ext_saturated_float8s_(dtype_of<T>, values[i], values[i + 1]);
        result.words[i / 4] |= pair << i % 4 * 8;
        largest = fmaxf(largest, fmaxf(fabsf(values[i]), fabsf(values[i + 1])));
      }
      if (!ext_overflows_float8_(dtype_of<T>, largest)) return result;
    }
    T elements[N];
#pragma unroll
    for (int i = 0; i < N; i++) elements[i] = narrow<T>(values[i]);
    return from_raw(elements);
  }
};

// Reads a misaligned pack out of two aligned ones. It starts at element `skip % N` of `low`:
//
//   low: a b c d   high: e f g h   skip 1: b c d e
template <class T, int N>
__device__ pack<T, N> window(const pack<T, N> &low, const pack<T, N> &high, uint32_t skip) {
  using word = typename pack<T, N>::word;
  constexpr int count = pack<T, N>::word_count;
  const uint32_t bytes = skip * sizeof(T);
  word words[2 * count];
#pragma unroll
  for (int i = 0; i < count; i++) words[i] = low.words[i], words[count + i] = high.words[i];
#pragma unroll
  for (int by = count / 2; by * sizeof(word) >= sizeof(T); by /= 2) {
#pragma unroll
    for (int i = 0; i < count + by; i++)
      words[i] = bytes & by * sizeof(word) ? words[i + by] : words[i];
  }
  pack<T, N> result;
#pragma unroll
  for (int i = 0; i < count; i++) {
    if constexpr (sizeof(T) < sizeof(word)) {
      result.words[i] = __funnelshift_r(words[i], words[i + 1], bytes * 8);
    } else {
      result.words[i] = words[i];
    }
  }
  return result;
}

// The first `count` elements of `low`, and the rest from `high`. For the packs above, 1 gives a f g
// h.
template <class T, int N>
__device__ pack<T, N> splice(pack<T, N> low, const pack<T, N> &high, uint32_t count) {
#pragma unroll
  for (int i = 0; i < low.word_count; i++) {
    const int low_bytes = min(count, N) * sizeof(T) - i * sizeof low.words[i];
    const uint32_t mask = __funnelshift_lc(0, ~0U, max(low_bytes, 0) * 8);
    low.words[i] = (low.words[i] & ~mask) | (high.words[i] & mask);
  }
  return low;
}

// The larger of two values, or NaN if either is.
template <class T>
__device__ T maximum(T a, T b) {
#if __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<T, float>) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }
#endif
  return a > b || a != a ? a : b;
}

template <class T>
__device__ T minimum(T a, T b) {
#if __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<T, float>) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }
#endif
  return a < b || a != a ? a : b;
}

namespace detail {

// A butterfly reduction: lanes swap values at distances 16, 8, ... 1, so all end with the result.
template <class T, class F>
__device__ T over_lanes(T value, int lanes, F combine) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) {
    T other = __shfl_xor_sync(~0U, value, distance);  // on every lane, so that there is no branch
    if (distance < lanes) value = combine(value, other);
  }
  return value;
}

// Reduces each warp, and then the warps' results through shared memory. `neutral` fills the lanes
// that have no warp's result, so combining with it must change nothing.
template <class T, class F>
__device__ T over_block(T value, T neutral, F combine) {
  __shared__ T of_warp[32];
  value = over_lanes(value, 32, combine);
  __syncthreads();  // an earlier result may still be being read
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  const int lane = threadIdx.x % 32;
  return over_lanes(lane < blockDim.x / 32 ? of_warp[lane] : neutral, 32, combine);
}

}  // namespace detail

// Divides a warp into groups of `lanes` threads, a power of two, and gives each thread the sum over
// its group. The whole warp must call it.
template <class T>
__device__ T lane_sum(T value, int lanes = 32) {
  return detail::over_lanes(value, lanes, [](T a, T b) -> T { return a + b; });
}

// Gives each thread the sum over its block, added in a fixed order. Every thread must call it, and
// blockDim.x must be a multiple of 32.
template <class T>
__device__ T block_sum(T value) {
  return detail::over_block(value, T{}, [](T a, T b) -> T { return a + b; });
}

// As lane_sum and block_sum, for the maximum. It is NaN if any value is.
template <class T>
__device__ T lane_max(T value, int lanes = 32) {
  return detail::over_lanes(value, lanes, [](T a, T b) { return maximum(a, b); });
}

template <class T>
__device__ T block_max(T value) {
  return detail::over_block(value, value, [](T a, T b) { return maximum(a, b); });
}

// Turns a dtype into a type. It calls `f` with a zero of the listed type that `dtype` names, and
// gives its status:
//
//   with_type<float, double>(dtype, [&](auto zero) { return launch<decltype(zero)>(call); })
template <class T, class... Others, class F>
ext_status with_type(ext_dtype dtype, F f) {
  if (dtype == dtype_of<T>) return f(T{});
  if constexpr (sizeof...(Others) > 0) {
    return with_type<Others...>(dtype, f);
  } else {
    return ext_fail(EXT_RUNTIME_ERROR, "it has no kernel for %s", ext_dtype_name(dtype));
  }
}

template <class F>
ext_status with_float_type(ext_dtype dtype, F f) {
  return with_type<ext_float16, ext_bfloat16, float, double>(dtype, f);
}

inline cudaStream_t stream_of(const ext_tensor *tensor) {
  return static_cast<cudaStream_t>(ext_tensor_stream(tensor));
}

// Asks L2 for the cache line that holds an address, and does not wait for it.
__device__ inline void prefetch(const void *address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Reports a bad value (see ext_tensor/fault.h). The kernel goes on, and should write NaN or 0.
__device__ inline void report(const ext_fault_sink &sink, const ext_fault &fault) {
  // The record is in the CPU's memory, which is slow to reach, so one lane reports for its warp.
  unsigned lane;
  asm("mov.u32 %0, %%laneid;" : "=r"(lane));
  if (lane != __ffs(__activemask()) - 1) return;

  volatile ext_fault_record *record = sink.record;
  if (record->state != EXT_FAULT_NONE) return;
  if (atomicCAS(&sink.record->state, EXT_FAULT_NONE, EXT_FAULT_BUSY) != EXT_FAULT_NONE) return;
  bool raised_already = sink.call != 0 && record->call == sink.call;
  record->call = sink.call;
  record->op = sink.op;
  record->describe = sink.describe;
#pragma unroll
  for (int i = 0; i < 8; i++) record->fault.values[i] = fault.values[i];
  __threadfence_system();
  record->state = raised_already ? EXT_FAULT_NONE : EXT_FAULT_READY;
}

}  // namespace ext

#endif
