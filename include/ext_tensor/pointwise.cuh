// Runs a pointwise op on the GPU. The op gives a functor for one element, and ext::pointwise does
// the broadcasting, strides and conversions:
//
//   struct multiply {
//     template <class Real>
//     __device__ Real operator()(Real x, Real y) const { return x * y; }
//   };
//   ...
//   return ext::pointwise<Out, X, Y>(call, multiply{});
//
// The template arguments are the element types of the output and the inputs. The functor takes and
// returns their computing types, so a 16-bit float arrives as a float. It is passed to the kernel
// by value, and may hold attributes. The op must have the flag EXT_OP_POINTWISE.
//
// Inside, there are two kernels. `general_kernel` serves any layout. A thread takes a few aligned
// packs of the output, or if the output has none, neighbouring threads take neighbouring elements.
// Each input uses vector loads wherever its own strides and alignment allow. `aligned_kernel`
// serves only the usual layouts, and so needs fewer registers. That gives it the occupancy to use
// all the bandwidth of the fastest memories.
#ifndef EXT_TENSOR_POINTWISE_CUH
#define EXT_TENSOR_POINTWISE_CUH

#include <algorithm>
#include <ext_tensor/detail/pointwise_grid.cuh>
#include <utility>

namespace ext {

// A functor that derives from this takes a few elements at once, so that one test can rule out a
// rare case for all of them. It is called as `functor(results, xs, ys)`, with arrays of one length.
struct on_arrays {};

namespace loop {  // internal

// The elements of a pack, N: as many as fill 16 bytes in the output or the first input, whichever
// is wider.
template <class Out, class First, class... Rest>
constexpr int pack_length = 16 / std::max(sizeof(Out), sizeof(First));

// The packs that a thread takes, K. More of them share the cost of their addresses, but each takes
// registers for every input.
template <int N, class... In>
constexpr int packs_at_once = N * (sizeof(In) + ...) <= 32 ? 4 : 2;

// A limit on a thread's registers, where 255 is none. Left alone, ptxas gives each narrow element
// that is gathered registers for its address too, which lowers occupancy. Under these limits,
// simple ops hardly spill.
template <int N, class... In>
constexpr int registers_for = [] {
  if (packs_at_once<N, In...> == 2 || N <= 4) return 255;
  return N == 8 ? 72 : 80;
}();

template <int Inputs>
struct kernel_params {
  slice_grid grid;
  ext_loop_view out;
  input_params inputs[Inputs];
};

// Wraps an op's functor, which takes elements, as one that takes each input's current pack and
// returns the output's.
template <class Out, class F>
struct on_packs {
  F f;

  template <int N, int K, class... In>
  __device__ pack<Out, N> operator()(const input_packs<In, N, K> &...inputs) const {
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
__device__ void run_general(const kernel_params<sizeof...(In)> &params, const F &f,
                            std::index_sequence<I...>) {
  for_each_pack(
      params.grid.template own_packs<N>(),
      [&](pack_indices at, bool, const auto &...inputs) { write(params.out, at, f(inputs...)); },
      input_packs<In, N, packs_at_once<N, In...>>{params.inputs[I], {}}...);
}

template <class F, int N, class... In>
__global__ void __maxnreg__((registers_for<N, In...>))
    general_kernel(const __grid_constant__ kernel_params<sizeof...(In)> params,
                   const __grid_constant__ F f) {
  run_general<N, In...>(params, f, std::index_sequence_for<In...>{});
}

// aligned_kernel takes operands of up to this many outer dims, in blocks of this many threads, with
// this many packs for each thread.
constexpr int aligned_outer_dims = 2, aligned_threads = 256, aligned_packs = 2;

// It is compiled only for casts and for ops that compute in float, since each kernel takes time to
// build.
template <class Out, class First, class... Rest>
constexpr bool has_aligned_kernel = sizeof(Out) <= 4 && sizeof(First) <= 4 &&
                                    (sizeof...(Rest) == 0 || std::is_same_v<computing<Out>, float>);

// Whether aligned_kernel can take an operand: it has few dims, and each pack is aligned or is one
// repeated value.
inline bool suits_aligned_kernel(const ext_loop_view &view, int pack) {
  return view.outer_ndim < 0 || (view.grain >= pack && view.outer_ndim <= aligned_outer_dims);
}

// Loads an input's two packs, at the flat indices `index` and `next`.
template <class T, int N>
__device__ input_packs<T, N, aligned_packs> load_aligned(const input_params &from, uint32_t index,
                                                         uint32_t next) {
  input_packs<T, N, aligned_packs> loaded{from, {}};
  const ext_loop_view &view = from.view;
#pragma unroll
  for (int k = 0; k < aligned_packs; k++, index = next) {
    uint32_t offset = index * view.stride;
#pragma unroll
    for (int d = 0; d < aligned_outer_dims && d < view.outer_ndim; d++)
      offset += divide(index, view.outer[d].elements) * view.outer[d].jump;
    const T *first = advance(static_cast<const T *>(view.data), offset);
    if (view.stride != 0) {
      loaded.packs[k] = pack<T, N>::load(first);
    } else if (view.outer_ndim >= 0 || !is_half<T>) {  // see input_packs::get
      loaded.packs[k] =
          repeat<T, N>(view.outer_ndim < 0 ? reinterpret_cast<const T &>(view.value) : *first);
    }
  }
  return loaded;
}

template <class Out, int N, class... In, class F, size_t... I>
__device__ void run_aligned(const kernel_params<sizeof...(In)> &params, const F &f,
                            std::index_sequence<I...>) {
  const uint32_t first = (blockIdx.x * aligned_packs * aligned_threads + threadIdx.x) * N,
                 next = first + aligned_threads * N;
  if (first >= params.grid.size) return;
  // The lambda gives names to the inputs, which are all loaded first. A thread with no second pack
  // loads its first one twice.
  [&](auto... inputs) {
    const uint32_t last = next < params.grid.size ? next : first;
#pragma unroll 1
    for (uint32_t index = first; index <= last; index += aligned_threads * N) {
      f(inputs...).store(static_cast<Out *>(params.out.data) + index);
      (inputs.next(), ...);
    }
  }(load_aligned<In, N>(params.inputs[I], first, next < params.grid.size ? next : first)...);
}

template <class F, class Out, int N, class... In>
__global__ void __launch_bounds__(aligned_threads)
    aligned_kernel(const __grid_constant__ kernel_params<sizeof...(In)> params,
                   const __grid_constant__ F f) {
  run_aligned<Out, N, In...>(params, f, std::index_sequence_for<In...>{});
}

// Launches one piece of a loop. `f` makes a pack of the output from an `input_packs` for each
// input.
template <class Out, class... In, class F>
void launch_on_packs(const ext_loop_piece *piece, const F &f) {
  constexpr int N = pack_length<Out, In...>;
  kernel_params<sizeof...(In)> params{};
  params.out = piece->views[0];
  params.grid = slice_grid(piece->extent, N, packs_at_once<N, In...>, params.out.grain >= N);
  for (size_t i = 0; i < sizeof...(In); i++)
    params.inputs[i] = {piece->views[1 + i], params.grid.spacing, piece->extent.size};
  cudaStream_t stream = static_cast<cudaStream_t>(piece->stream);
  if constexpr (has_aligned_kernel<Out, In...>) {
    bool suits = piece->extent.row_length == 0 && piece->extent.size % N == 0 &&
                 params.out.outer_ndim == 0 && params.out.stride == 1;
    for (size_t i = 0; i <= sizeof...(In); i++) suits &= suits_aligned_kernel(piece->views[i], N);
    const int blocks = ext_ceil_div(piece->extent.size, aligned_packs * aligned_threads * N);
    if (suits)
      return aligned_kernel<F, Out, N, In...><<<blocks, aligned_threads, 0, stream>>>(params, f);
  }
  general_kernel<F, N, In...><<<params.grid.blocks, params.grid.threads, 0, stream>>>(params, f);
}

// An ext_loop_launcher, whose context is an op's functor.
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
