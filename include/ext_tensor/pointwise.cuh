// The GPU side of ext_tensor/pointwise_loop.h:
//
//   return ext::pointwise<Out, X, Y>(call, functor);
//
// The template arguments are the tensors' element types. The functor is passed to the kernel by
// value, and takes and returns their computing types.
//
// One kernel serves any layout. A thread takes a few aligned packs of the output, or if the
// output has none, neighbouring threads take neighbouring elements. Each input finds its own way to
// them, by wide loads wherever its strides and alignment allow. The usual layouts have a second
// kernel, which can do nothing else, and so has few enough registers to fill the fastest memories.
#ifndef EXT_TENSOR_POINTWISE_CUH
#define EXT_TENSOR_POINTWISE_CUH

#include <algorithm>
#include <ext_tensor/detail/pointwise_walk.cuh>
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

// An operand is *plain* if each pack of it is aligned or is one value, and it has few dims.
constexpr int plain_outer_dims = 2, plain_threads = 256, plain_spans = 2;

// Only for casts, and for the floats that models compute in, as each kernel takes time to build.
template <class Out, class First, class... Rest>
constexpr bool has_plain_kernel = sizeof(Out) <= 4 && sizeof(First) <= 4 &&
                                  (sizeof...(Rest) == 0 || std::is_same_v<computing<Out>, float>);

inline bool is_plain(const ext_loop_view &view, int pack) {
  return view.outer_ndim < 0 || (view.grain >= pack && view.outer_ndim <= plain_outer_dims);
}

template <class T, int N>
__device__ input<T, N, plain_spans> load_plain(const source &from, uint32_t index, uint32_t next) {
  input<T, N, plain_spans> loaded{from, {}};
  const ext_loop_view &view = from.view;
#pragma unroll
  for (int k = 0; k < plain_spans; k++, index = next) {
    uint32_t offset = index * view.stride;
#pragma unroll
    for (int d = 0; d < plain_outer_dims && d < view.outer_ndim; d++)
      offset += divide(index, view.outer[d].elements) * view.outer[d].jump;
    const T *first = advance(static_cast<const T *>(view.data), offset);
    if (view.stride != 0) {
      loaded.packs[k] = pack<T, N>::load(first);
    } else if (view.outer_ndim >= 0 || !is_half<T>) {  // see input::get
      loaded.packs[k] =
          repeat<T, N>(view.outer_ndim < 0 ? reinterpret_cast<const T &>(view.value) : *first);
    }
  }
  return loaded;
}

template <class Out, int N, class... In, class F, size_t... I>
__device__ void run_plain(const arguments<sizeof...(In)> &args, const F &f,
                          std::index_sequence<I...>) {
  const uint32_t first = (blockIdx.x * plain_spans * plain_threads + threadIdx.x) * N,
                 next = first + plain_threads * N;
  if (first >= args.order.size) return;
  [&](auto... inputs) {
    const uint32_t last = next < args.order.size ? next : first;
#pragma unroll 1
    for (uint32_t index = first; index <= last; index += plain_threads * N) {
      f(inputs...).store(static_cast<Out *>(args.out.data) + index);
      (inputs.next(), ...);
    }
  }(load_plain<In, N>(args.inputs[I], first, next < args.order.size ? next : first)...);
}

template <class F, class Out, int N, class... In>
__global__ void __launch_bounds__(plain_threads)
    plain_kernel(const __grid_constant__ arguments<sizeof...(In)> args,
                 const __grid_constant__ F f) {
  run_plain<Out, N, In...>(args, f, std::index_sequence_for<In...>{});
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
  if constexpr (has_plain_kernel<Out, In...>) {
    bool suits = piece->extent.row_length == 0 && piece->extent.size % N == 0 &&
                 args.out.outer_ndim == 0 && args.out.stride == 1;
    for (size_t i = 0; i <= sizeof...(In); i++) suits &= is_plain(piece->views[i], N);
    const int blocks = ext_ceil_div(piece->extent.size, plain_spans * plain_threads * N);
    if (suits) return plain_kernel<F, Out, N, In...><<<blocks, plain_threads, 0, stream>>>(args, f);
  }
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
