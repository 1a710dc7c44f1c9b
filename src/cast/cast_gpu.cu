// Casts on the GPU.
//
// A kernel for each pair of dtypes would make over 300. Instead there is one for each pair of
// element sizes. It loads and stores raw bits, and branches on the dtypes once for each pack, which
// costs little as all threads take the same branch.
#include <ext_tensor/detail/convert.h>
#include <ext_tensor/pointwise.cuh>

#include <string_view>
#include <utility>

#include "cast/cast.h"

namespace {

// Calls `f` with a zero of a type that has the dtype's size.
template <class F>
void with_bits_type(ext_dtype dtype, F f) {
  switch (ext_element_size_(dtype)) {
    case 1: return f(uint8_t{});
    case 2: return f(uint16_t{});
    case 4: return f(uint32_t{});
    case 8: return f(uint64_t{});
    default: return f(ext_complex128{});
  }
}

// Whether the kernels for `Bits` convert this dtype: it has that size, and is not packed.
#define SERVES_IF(constant, name, type, family, ...) \
  Dtype == (constant) ? sizeof(type) == sizeof(Bits) && std::string_view(#family) != "PACKED":
template <class Bits, int Dtype>
constexpr bool serves = EXT_DTYPES_(SERVES_IF) false;

using all_dtypes = std::make_integer_sequence<int, EXT_DTYPE_END_>;

// Converts two values at a time, which takes a third of the instructions.
template <ext_dtype From, class Float8, class In, int N>
__device__ void to_float8s(const ext::pack<In, N> &in, ext::pack<uint8_t, N> &out) {
  float values[N];
#pragma unroll
  for (int i = 0; i < N; i++) values[i] = ext_cast_bits_<float>(EXT_FLOAT32, From, in.raw(i));
  const auto codes = ext::pack<Float8, N>::from(values);
  memcpy(&out, &codes, sizeof out);
}

template <class In, class Out, class Dtypes = all_dtypes>
struct convert;

// The functor of one kernel. Each `if_` function converts the pack if its dtypes are the call's.
template <class In, class Out, int... Dtypes>
struct convert<In, Out, std::integer_sequence<int, Dtypes...>> {
  static constexpr int N = ext::loop::pack_length<Out, In>;
  cast_pair pair;

  template <ext_dtype From, ext_dtype To>
  __device__ static void cast_pack(const ext::pack<In, N> &in, ext::pack<Out, N> &out) {
    if constexpr (sizeof(In) <= 2 && To == EXT_FLOAT8_E4M3FN) {
      to_float8s<From, ext_float8_e4m3fn>(in, out);
    } else if constexpr (sizeof(In) <= 2 && To == EXT_FLOAT8_E5M2) {
      to_float8s<From, ext_float8_e5m2>(in, out);
    } else {
      Out results[N];
#pragma unroll
      for (int i = 0; i < N; i++) results[i] = ext_cast_bits_<Out>(To, From, in.raw(i));
      out = out.from_raw(results);
    }
  }

  template <ext_dtype From, ext_dtype To>
  __device__ bool if_target(const ext::pack<In, N> &in, ext::pack<Out, N> &out) const {
    if constexpr (serves<Out, To>) {
      if (pair.to != To) return false;
      cast_pack<From, To>(in, out);
    }
    return serves<Out, To>;
  }

  template <ext_dtype From>
  __device__ bool if_source(const ext::pack<In, N> &in, ext::pack<Out, N> &out) const {
    if constexpr (serves<In, From>) {
      return pair.from == From && (if_target<From, ext_dtype(Dtypes)>(in, out) || ...);
    } else {
      return false;
    }
  }

  template <class Input>
  __device__ ext::pack<Out, N> operator()(const Input &in) const {
    ext::pack<Out, N> out{};
    (void)(if_source<ext_dtype(Dtypes)>(in.packs[0], out) || ...);
    return out;
  }
};

}  // namespace

void launch_cast(const ext_loop_piece *piece, const void *context) {
  cast_pair pair = *static_cast<const cast_pair *>(context);
  with_bits_type(pair.from, [&](auto in) {
    with_bits_type(pair.to, [&](auto out) {
      using In = decltype(in);
      using Out = decltype(out);
      ext::loop::launch_on_packs<Out, In>(piece, convert<In, Out>{pair});
    });
  });
}
