#include <ext_tensor/pointwise.cuh>

#include "arithmetic.h"
#include "with_fn.cuh"

namespace {

__device__ __noinline__ void report_zero(const ext_fault_sink &sink) { ext::report(sink, {}); }

// For 16 bits or fewer. The nudge outweighs the error of the fast division, so a whole quotient is
// not cut to the one below, and it is too small to take any other to the one above.
__device__ int32_t short_quotient(int32_t x, int32_t y) {
  const float nudge = 1 + 0x1p-20F;
  float inverse;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(static_cast<float>(y)));
  return __float2int_rz(static_cast<float>(x) * nudge * inverse);
}

template <binary_fn Fn>
struct apply {
  ext_fault_sink sink;  // for FN_DIV

  template <class T>
  __device__ T operator()(T x, T y) const {
    if (Fn == FN_DIV && y == 0) report_zero(sink);
    if constexpr (Fn == FN_DIV && sizeof(T) <= 2) {
      return short_quotient(x, y);
    } else if constexpr (sizeof(T) == 8) {
      return apply_uint64_t(Fn, std::is_signed_v<T>, x, y);
    } else {
      return apply_uint32_t(Fn, std::is_signed_v<T>, x, y);
    }
  }
};

template <class Integer>
ext_status run(ext_call *call, binary_fn fn) {
  ext_fault_sink sink{};
  if (fn == FN_DIV) EXT_TRY(ext_fault_sink_open(call, describe_zero_divisor, &sink));
  return with_fn(fn, [&](auto constant) {
    // Adding, subtracting and multiplying don't depend on the sign, so one kernel serves both.
    using T = std::conditional_t<constant() <= FN_MUL, std::make_unsigned_t<Integer>, Integer>;
    return ext::pointwise<T, T, T>(call, apply<constant()>{sink});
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
