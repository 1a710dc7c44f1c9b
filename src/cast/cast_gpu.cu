// There is a kernel for each pair of element sizes. It moves bits, and picks the conversion once
// for each pack.
#include <ext_tensor/pointwise.cuh>

#include "cast/cast.h"
#include "cast/element.h"

namespace {

template <class Bits, ext_dtype... Dtypes>
struct family {};

template <class F>
void with_family(ext_dtype dtype, F f) {
  switch (element_size(dtype)) {
    case 1:
      return f(
          family<uint8_t, EXT_BOOL, EXT_INT8, EXT_UINT8, EXT_FLOAT8_E4M3FN, EXT_FLOAT8_E5M2>{});
    case 2: return f(family<uint16_t, EXT_INT16, EXT_UINT16, EXT_FLOAT16, EXT_BFLOAT16>{});
    case 4: return f(family<uint32_t, EXT_INT32, EXT_UINT32, EXT_FLOAT32>{});
    case 8: return f(family<uint64_t, EXT_INT64, EXT_UINT64, EXT_FLOAT64, EXT_COMPLEX64>{});
    default: return f(family<ext_complex128, EXT_COMPLEX128>{});
  }
}

template <ext_dtype From, ext_dtype To, class Out, class In>
__device__ Out converted(In bits) {
  alignas(In) char from[sizeof(In)];
  alignas(Out) char to[sizeof(Out)];
  memcpy(from, &bits, sizeof bits);
  cast_element(To, to, From, from);
  Out result;
  memcpy(&result, to, sizeof result);
  return result;
}

// In pairs, which takes a third of the instructions. False if any value overflows.
template <ext_dtype From, ext_dtype To, class In, int N>
__device__ bool to_float8s(const ext::pack<In, N> &in, ext::pack<uint8_t, N> &out) {
  uint16_t pairs[N / 2];
  float largest = 0;
#pragma unroll
  for (int i = 0; i < N / 2; i++) {
    float low = converted<From, EXT_FLOAT32, float>(in.raw(2 * i));
    float high = converted<From, EXT_FLOAT32, float>(in.raw(2 * i + 1));
    pairs[i] = saturated_float8s(To, low, high);
    largest = fmaxf(largest, fmaxf(fabsf(low), fabsf(high)));
  }
  memcpy(&out, pairs, sizeof out);
  return !overflows_float8(To, largest);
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
    if constexpr (sizeof(In) <= 2 && sizeof(Out) == 1) {
      if (is_float8(To) && to_float8s<From, To>(in, out)) return true;
    }
    Out results[N];
#pragma unroll
    for (int i = 0; i < N; i++) results[i] = converted<From, To, Out>(in.raw(i));
    out = out.from_raw(results);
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
