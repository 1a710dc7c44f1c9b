// Runs the gradient of a pointwise op on the GPU. That is an op whose outputs are all named
// `<input>_grad`. It gives a functor for one "term": what one element of the result adds to one
// gradient. ext::pointwise_grad sums the terms over the dims along which that input was broadcast.
//
//   struct multiply_grad {
//     template <class Real>
//     __device__ Real operator()(int output, Real x, Real y, Real z_grad) const {
//       return output == 0 ? z_grad * y : z_grad * x;
//     }
//   };
//   ...
//   return ext::pointwise_grad<2, T, X, Y, T>(call, multiply_grad{});
//
// The template arguments are the number of outputs, the type of their terms, and the inputs'
// element types. Leading inputs that no term reads may be left out, which makes a faster kernel.
// The functor returns T's computing type. If it derives from `on_arrays`, it is called as
// `functor(output, terms, xs, ys, z_grads)` to give a few terms at once. `output` is a constant
// once the functor is inlined, and an input that is not read for that output may hold anything.
//
// Inside, one kernel serves every layout. In one pass over the inputs, it stores the gradients that
// have the result's shape, and sums one other. detail/pointwise_sum.cuh has the two ways to sum.
#ifndef EXT_TENSOR_POINTWISE_GRAD_CUH
#define EXT_TENSOR_POINTWISE_GRAD_CUH

#include <ext_tensor/detail/pointwise_sum.cuh>
#include <ext_tensor/pointwise.cuh>

namespace ext {
namespace loop {  // internal

// The elements of a pack, N.
template <class T>
constexpr int gradient_pack = EXT_GRADIENT_PACK / sizeof(T);

template <int Outputs, int Inputs>
struct gradient_params {
  int summed;         // the output that is summed, or -1
  bool sums_columns;  // it is summed by `by_columns`, and not by `by_segments`
  slice_grid grid;    // unless `sums_columns`
  column_reduction by_columns;
  segmented_reduction by_segments;
  sum_store sums;
  input_params inputs[Inputs];
  ext_loop_view outputs[Outputs];
};

// The packs that a thread loads at once, K. They are fewer than in pointwise.cuh, since the
// accumulators take registers too.
template <class... In>
constexpr int gradient_packs_at_once = sizeof...(In) == 1 ? 4 : 2;

template <class T, class... In, int Outputs, class F, size_t... I>
__device__ void run_gradient(const gradient_params<Outputs, sizeof...(In)> &params, const F &f,
                             std::index_sequence<I...>) {
  constexpr int N = gradient_pack<T>, K = gradient_packs_at_once<In...>;
  using Sum = computing<T>;
  extern __shared__ uint4 shared_memory[];
  Sum *shared = reinterpret_cast<Sum *>(shared_memory), sums[N] = {};
  uint32_t next_shared = threadIdx.x * (params.grid.vectorized ? N : 1);

  const thread_packs packs = params.sums_columns ? params.by_columns.template own_packs<N>()
                                                 : params.grid.template own_packs<N>();
  // Computes each wanted output's terms for one pack. They are stored, or kept in shared memory for
  // `by_segments`, or added to this thread's accumulators for `by_columns`.
  auto visit = [&](pack_indices at, bool is_inside, const auto &...inputs) {
#pragma unroll
    for (int output = 0; output < Outputs; output++) {
      if (!params.outputs[output].data) continue;
      Sum terms[N];
      if constexpr (std::is_base_of_v<on_arrays, F>) {
        f(output, terms, inputs.get_all().values...);
      } else {
#pragma unroll
        for (int i = 0; i < N; i++) terms[i] = f(output, inputs.get(i)...);
      }
      if (output != params.summed) {
        write(params.outputs[output], at, pack<T, N>::from(terms));
      } else if (!params.sums_columns) {
        Sum *first = shared + segmented_reduction::padded_index(next_shared);
#pragma unroll
        for (int i = 0; i < N; i++)
          first[i * segmented_reduction::padded_index(at.step)] = terms[i];
        next_shared += blockDim.x * N;
      } else if (is_inside) {
#pragma unroll
        for (int i = 0; i < N; i++) add_to(sums[i], terms[i]);
      } else {  // some of the pack is outside this chunk
#pragma unroll
        for (int i = 0; i < N; i++) {
          if (at.index + i * at.step - packs.begin < packs.end - packs.begin)
            add_to(sums[i], terms[i]);
        }
      }
    }
  };
  for_each_pack(packs, visit, input_packs<In, N, K>{params.inputs[I], {}}...);
  if (params.sums_columns) {
    params.by_columns.add_up(params.sums, sums, shared);
  } else if (params.summed >= 0) {
    params.by_segments.template add_up<N, K>(params.grid, params.sums, shared);
  }
}

template <class F, int Outputs, class T, class... In>
__global__ void __launch_bounds__(EXT_GRADIENT_THREADS)
    gradient_kernel(const __grid_constant__ gradient_params<Outputs, sizeof...(In)> params,
                    const __grid_constant__ F f) {
  run_gradient<T, In...>(params, f, std::index_sequence_for<In...>{});
}

// An ext_gradient_launcher, whose context is an op's functor.
template <class F, int Outputs, class T, class... In>
void launch_gradient(const ext_gradient_piece *piece, const void *functor) {
  constexpr int N = gradient_pack<T>, K = gradient_packs_at_once<In...>;
  const ext_loop_cut &order = piece->cut;
  gradient_params<Outputs, sizeof...(In)> params{};
  params.summed = piece->summed;
  params.sums_columns = params.summed >= 0 && !order.is_short;
  if (params.summed >= 0) params.sums = {piece->outputs[params.summed], piece->sums_dtype};

  bool can_store_packs = true;
  for (int output = 0; output < Outputs; output++) {
    const ext_loop_view &view = params.outputs[output] = piece->outputs[output];
    can_store_packs &= !view.data || output == params.summed || view.grain >= N;
  }

  uint32_t shared_terms = 0;
  if (params.sums_columns) {
    params.by_columns = column_reduction(order, N, can_store_packs);
    shared_terms =
        params.by_columns.block.x * params.by_columns.block.y * params.by_columns.block.z * N;
  } else if (params.summed >= 0) {
    segmented_reduction &sums = params.by_segments = segmented_reduction(order, N);
    params.grid = slice_grid(piece->extent, N, K, can_store_packs, sums.per_block * sums.terms);
    sums.per_slice = params.grid.spacing / sums.terms;
    shared_terms = segmented_reduction::padded_index(K * params.grid.threads * N);
  } else {
    params.grid = slice_grid(piece->extent, N, K, can_store_packs);
  }
  const dim3 block = params.sums_columns ? params.by_columns.block : params.grid.threads;
  const ext_loop_view *inputs = piece->inputs + piece->input_count - sizeof...(In);
  const uint32_t spacing = params.sums_columns ? params.by_columns.spacing : params.grid.spacing;
  for (size_t i = 0; i < sizeof...(In); i++)
    params.inputs[i] = {inputs[i], spacing, piece->extent.size};
  gradient_kernel<F, Outputs, T, In...>
      <<<params.sums_columns ? params.by_columns.blocks : params.grid.blocks, block,
         shared_terms * sizeof(computing<T>), static_cast<cudaStream_t>(piece->stream)>>>(
          params, *static_cast<const F *>(functor));
}

}  // namespace loop

template <int Outputs, class T, class... In, class F>
ext_status pointwise_grad(ext_call *call, const F &f) {
  return ext_pointwise_grad_gpu(call, dtype_of<T>, loop::launch_gradient<F, Outputs, T, In...>, &f);
}

}  // namespace ext

#endif
