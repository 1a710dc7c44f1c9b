// There is a kernel for each pair of element sizes. It moves bits, and picks the conversion once
// for each pack.
#include <ext_tensor/detail/convert.h>
#include <ext_tensor/pointwise.cuh>

#include "cast/cast.h"

namespace {

template <class Bits, ext_dtype... Dtypes>
struct family {};

template <class F>
void with_family(ext_dtype dtype, F f) {
  switch (ext_element_size_(dtype)) {
    case 1:
      return f(
          family<uint8_t, EXT_BOOL, EXT_INT8, EXT_UINT8, EXT_FLOAT8_E4M3FN, EXT_FLOAT8_E5M2>{});
    case 2: return f(family<uint16_t, EXT_INT16, EXT_UINT16, EXT_FLOAT16, EXT_BFLOAT16>{});
    case 4: return f(family<uint32_t, EXT_INT32, EXT_UINT32, EXT_FLOAT32>{});
    case 8: return f(family<uint64_t, EXT_INT64, EXT_UINT64, EXT_FLOAT64, EXT_COMPLEX64>{});
    default: return f(family<ext_complex128, EXT_COMPLEX128>{});
  }
}

// In pairs, which takes a third of the instructions.
template <ext_dtype From, class Float8, class In, int N>
__device__ void to_float8s(const ext::pack<In, N> &in, ext::pack<uint8_t, N> &out) {
  float values[N];
#pragma unroll
  for (int i = 0; i < N; i++) values[i] = ext_cast_bits_<float>(EXT_FLOAT32, From, in.raw(i));
  const auto codes = ext::pack<Float8, N>::from(values);
  memcpy(&out, &codes, sizeof out);
}

template <class Sources, class Targets>
struct convert;

template <class In, ext_dtype... Sources, class Out, ext_dtype... Targets>
struct convert<family<In, Sources...>, family<Out, Targets...>> {
  static constexpr int N = ext::loop::pack_length<Out, In>;
  cast_pair pair;

  template <ext_dtype From, ext_dtype To>
  __device__ bool if_pair(const ext::pack<In, N> &in, ext::pack<Out, N> &out) const {
    if (pair.to != To) return false;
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
    return true;
  }

  template <ext_dtype From>
  __device__ bool if_source(const ext::pack<In, N> &in, ext::pack<Out, N> &out) const {
    return pair.from == From && (if_pair<From, Targets>(in, out) || ...);
  }

  template <class Input>
  __device__ ext::pack<Out, N> operator()(const Input &in) const {
    ext::pack<Out, N> out{};
    (void)(if_source<Sources>(in.packs[0], out) || ...);
    return out;
  }

  void launch(const ext_loop_piece *piece) const {
    ext::loop::launch_on_packs<Out, In>(piece, *this);
  }
};

}  // namespace

void launch_cast(const ext_loop_piece *piece, const void *context) {
  cast_pair pair = *static_cast<const cast_pair *>(context);
  with_family(pair.from, [&](auto sources) {
    with_family(pair.to, [&](auto targets) {
      convert<decltype(sources), decltype(targets)>{pair}.launch(piece);
    });
  });
}
