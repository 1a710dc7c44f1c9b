// The GPU kernel of the seven ops on integers.
#include <ext_tensor/pointwise.cuh>

#include "arithmetic.h"
#include "with_fn.cuh"

namespace {

__device__ __noinline__ void report_zero(const ext_fault_sink &sink) { ext::report(sink, {}); }

// Divides integers of 16 bits or fewer as floats, which is quicker. The reciprocal is approximate,
// so 6 / 3 could come out just under 2, and truncate to 1. The factor `nudge` outweighs that error,
// and is too small to lift any other quotient to the next integer.
__device__ int32_t int16_quotient(int32_t x, int32_t y) {
  const float nudge = 1 + 0x1p-20F;
  return __float2int_rz(int16_to_float(x) * nudge * reciprocal(int16_to_float(y)));
}

template <binary_fn Fn>
struct apply {
  template <class T>
  __device__ T operator()(T x, T y) const {
    if constexpr (Fn == FN_DIV && sizeof(T) <= 2) {
      return int16_quotient(x, y);
    } else if constexpr (sizeof(T) == 8) {
      return apply_uint64_t(Fn, std::is_signed_v<T>, x, y);
    } else {
      return apply_uint32_t(Fn, std::is_signed_v<T>, x, y);
    }
  }
};

// Tests a whole pack for a zero divisor at once. That gives 0, and is reported as a fault.
struct divide : ext::on_arrays {
  ext_fault_sink sink;

  template <class T, int N>
  __device__ void operator()(T (&quotients)[N], const T *x, const T *y) const {
    bool any_zero = false;
#pragma unroll
    for (int i = 0; i < N; i++) {
      quotients[i] = apply<FN_DIV>{}(x[i], y[i]);
      any_zero |= y[i] == 0;
    }
    if (!any_zero) return;
    report_zero(sink);
#pragma unroll
    for (int i = 0; i < N; i++) quotients[i] = y[i] == 0 ? 0 : quotients[i];
  }
};

// Exponentiation by squaring, on a whole pack in step, for as many bits as its largest exponent
// has. A negative exponent gives 0, unless the base is 1 or -1.
struct exponentiate : ext::on_arrays {
  template <class T, int N>
  __device__ void operator()(T (&results)[N], const T *x, const T *y) const {
    using bits = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;
    bits bases[N], powers[N], any_bits = 0;
#pragma unroll
    for (int i = 0; i < N; i++) {
      bases[i] = x[i];
      powers[i] = y[i] & 1 ? bases[i] : 1;
      any_bits |= y[i];
    }
#pragma unroll 1
    for (bits bit = 2, left = static_cast<std::make_unsigned_t<T>>(any_bits) >> 1; left != 0;
         left >>= 1, bit <<= 1) {
#pragma unroll
      for (int i = 0; i < N; i++) {
        bases[i] *= bases[i];
        if (y[i] & bit) powers[i] *= bases[i];
      }
    }
    if constexpr (std::is_signed_v<T>) {
      if (static_cast<T>(any_bits) < 0) {
#pragma unroll
        for (int i = 0; i < N; i++) powers[i] = y[i] < 0 && x[i] != 1 && x[i] != -1 ? 0 : powers[i];
      }
    }
#pragma unroll
    for (int i = 0; i < N; i++) results[i] = powers[i];
  }
};

template <class Integer>
ext_status run(ext_call *call, binary_fn fn) {
  return with_fn(fn, [&](auto constant) {
    // Adding, subtracting and multiplying don't depend on the sign, so one kernel serves both.
    using T = std::conditional_t<constant() <= FN_MUL, std::make_unsigned_t<Integer>, Integer>;
    if constexpr (constant() == FN_DIV) {
      divide functor;
      EXT_TRY(ext_fault_sink_open(call, describe_zero_divisor, &functor.sink));
      return ext::pointwise<T, T, T>(call, functor);
    } else if constexpr (constant() == FN_POW) {
      return ext::pointwise<T, T, T>(call, exponentiate{});
    } else {
      return ext::pointwise<T, T, T>(call, apply<constant()>{});
    }
  });
}

}  // namespace

ext_status elementwise_integer_gpu(ext_call *call, binary_fn fn) {
  switch (ext_tensor_dtype(ext_output(call, "z"))) {
    case EXT_INT8: return run<int8_t>(call, fn);
    case EXT_INT16: return run<int16_t>(call, fn);
    case EXT_INT32: return run<int32_t>(call, fn);
    case EXT_INT64: return run<int64_t>(call, fn);
    case EXT_UINT8: return run<uint8_t>(call, fn);
    case EXT_UINT16: return run<uint16_t>(call, fn);
    case EXT_UINT32: return run<uint32_t>(call, fn);
    default: return run<uint64_t>(call, fn);
  }
}
