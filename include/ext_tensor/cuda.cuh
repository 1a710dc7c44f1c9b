// Small helpers for CUDA kernels: typed data, dispatch on dtype, 16-byte packs, sums, maxima
// and bad values.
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
    std::is_same_v<T, ext_float8_e4m3fn> || std::is_same_v<T, ext_float8_e5m2>;

// The type in which kernels compute on T.
template <class T>
using computing = std::conditional_t<is_half<T> || is_float8<T>, float, T>;

// CUDA's type for two halves in a word.
template <class T>
using half_pair = std::conditional_t<std::is_same_v<T, ext_float16>, __half2, __nv_bfloat162>;

// The dtype of a C type.
template <class T>
constexpr ext_dtype dtype_of =
    std::is_same_v<T, bool>                ? EXT_BOOL
    : std::is_same_v<T, ext_float8_e4m3fn> ? EXT_FLOAT8_E4M3FN
    : std::is_same_v<T, ext_float8_e5m2>   ? EXT_FLOAT8_E5M2
    : std::is_same_v<T, ext_float16>       ? EXT_FLOAT16
    : std::is_same_v<T, ext_bfloat16>      ? EXT_BFLOAT16
    : std::is_same_v<T, float>             ? EXT_FLOAT32
    : std::is_same_v<T, double>            ? EXT_FLOAT64
    : std::is_same_v<T, ext_complex64>     ? EXT_COMPLEX64
    : std::is_same_v<T, ext_complex128>    ? EXT_COMPLEX128
    : std::is_integral_v<T> ? ext_dtype((std::is_signed_v<T> ? EXT_INT8 : EXT_UINT8) +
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

// N neighbouring elements, moved in accesses of up to 16 bytes. They stay packed in words until
// `get`, so that nothing waits on a load before its values are needed.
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

  // Stores, and lets the cache drop it first, so that it does not push out what will be read again.
  __device__ void store_streaming(T *to) const {
    if constexpr (sizeof(pack) == 16) {
      __stcs(reinterpret_cast<uint4 *>(to), reinterpret_cast<const uint4 &>(*this));
    } else if constexpr (sizeof(pack) == 4) {
      __stcs(reinterpret_cast<uint32_t *>(to), reinterpret_cast<const uint32_t &>(*this));
    } else {
      store(to);
    }
  }

  // Indices must be constants once loops are unrolled, or the pack moves to local memory.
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

  // Rounds each value once. Narrow floats go in pairs, which is one instruction.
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
  __device__ static pack from_float8s(const float (&values)[N]) {
    if constexpr (N % 4 == 0) {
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

// The pack that starts `skip` elements, modulo N, into `low`, and goes on in `high`.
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

// The first `count` elements of `low`, and the rest of `high`.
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

template <class T, class F>
__device__ T over_lanes(T value, int lanes, F combine) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) {
    T other = __shfl_xor_sync(~0U, value, distance);  // on every lane, so that there is no branch
    if (distance < lanes) value = combine(value, other);
  }
  return value;
}

// Combining with `neutral` must leave the result as it is.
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

// The sum over each group of `lanes` neighbouring lanes, a power of two, given to all of them.
// The whole warp must call it.
template <class T>
__device__ T lane_sum(T value, int lanes = 32) {
  return detail::over_lanes(value, lanes, [](T a, T b) -> T { return a + b; });
}

// The sum over a block, given to all its threads, in a fixed order. They must all call it, and be
// whole warps along x.
template <class T>
__device__ T block_sum(T value) {
  return detail::over_block(value, T{}, [](T a, T b) -> T { return a + b; });
}

// As those two, for the largest value. It is NaN if any is.
template <class T>
__device__ T lane_max(T value, int lanes = 32) {
  return detail::over_lanes(value, lanes, [](T a, T b) { return maximum(a, b); });
}

template <class T>
__device__ T block_max(T value) {
  return detail::over_block(value, value, [](T a, T b) { return maximum(a, b); });
}

// Gives the status of `f`, called with a zero of whichever of the types `dtype` names.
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
  // The record is across the bus, so one lane speaks for its warp.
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
