// The GPU side of ext_tensor/pointwise_loop.h:
//
//   return ext::pointwise<Out, X, Y>(call, functor);
//
// The template arguments are the tensors' element types. The functor is passed to the kernel by
// value, and takes and returns their computing types.
//
// One kernel serves every layout. A thread takes a few aligned packs of the output, or if the
// output has none, neighbouring threads take neighbouring elements. Each input finds its own way to
// them, by wide loads wherever its strides and alignment allow.
#ifndef EXT_TENSOR_POINTWISE_CUH
#define EXT_TENSOR_POINTWISE_CUH

#include <algorithm>
#include <ext_tensor/pointwise_walk.cuh>
#include <utility>

namespace ext {

// A functor that derives from this takes a few elements at once, so that one test can rule out a
// rare case for all of them. It is called as `functor(results, xs, ys)`, with arrays of one length.
struct on_arrays {};

namespace loop {  // internal

// 16 bytes of the output or the first input, whichever is wider.
template <class Out, class First, class... Rest>
constexpr int pack_length = 16 / std::max(sizeof(Out), sizeof(First));

// More spans share the cost of their addresses, but each takes registers for every input.
template <int N, class... In>
constexpr int spans_at_once = N * (sizeof(In) + ...) <= 32 ? 4 : 2;

// Left alone, ptxas gives every narrow element that is gathered registers for its address too,
// which leaves room for few threads. Under these limits, plain ops hardly spill.
template <int N, class... In>
constexpr int registers_for = [] {
  if (spans_at_once<N, In...> == 2 || N <= 4) return 255;
  return N == 8 ? 72 : 80;
}();

template <int Inputs>
struct arguments {
  slabs order;
  ext_loop_view out;
  source inputs[Inputs];
};

// Makes a functor of packs from an op's.
template <class Out, class F>
struct on_packs {
  F f;

  template <int N, int K, class... In>
  __device__ pack<Out, N> operator()(const input<In, N, K> &...inputs) const {
    computing<Out> results[N];
    if constexpr (std::is_base_of_v<on_arrays, F>) {
      f(results, inputs.get_all().values...);
    } else {
#pragma unroll
      for (int i = 0; i < N; i++) results[i] = f(inputs.get(i)...);
    }
    return pack<Out, N>::from(results);
  }
};

template <int N, class... In, class F, size_t... I>
__device__ void run(const arguments<sizeof...(In)> &args, const F &f, std::index_sequence<I...>) {
  walk_down(
      args.order.template mine<N>(),
      [&](span at, bool, const auto &...inputs) { write(args.out, at, f(inputs...)); },
      input<In, N, spans_at_once<N, In...>>{args.inputs[I], {}}...);
}

template <class F, int N, class... In>
__global__ void __maxnreg__((registers_for<N, In...>))
    kernel(const __grid_constant__ arguments<sizeof...(In)> args, const __grid_constant__ F f) {
  run<N, In...>(args, f, std::index_sequence_for<In...>{});
}

// `f` makes a pack of the output from an `input` of each type.
template <class Out, class... In, class F>
void launch_on_packs(const ext_loop_piece *piece, const F &f) {
  constexpr int N = pack_length<Out, In...>;
  arguments<sizeof...(In)> args{};
  args.out = piece->views[0];
  args.order = slabs(piece->extent, N, spans_at_once<N, In...>, args.out.grain >= N);
  for (size_t i = 0; i < sizeof...(In); i++)
    args.inputs[i] = {piece->views[1 + i], args.order.gap, piece->extent.size};
  cudaStream_t stream = static_cast<cudaStream_t>(piece->stream);
  kernel<F, N, In...><<<args.order.blocks, args.order.threads, 0, stream>>>(args, f);
}

template <class F, class Out, class... In>
void launch(const ext_loop_piece *piece, const void *functor) {
  launch_on_packs<Out, In...>(piece, on_packs<Out, F>{*static_cast<const F *>(functor)});
}

}  // namespace loop

template <class Out, class... In, class F>
ext_status pointwise(ext_call *call, const F &f) {
  return ext_pointwise_gpu(call, loop::launch<F, Out, In...>, &f);
}

}  // namespace ext

#endif
