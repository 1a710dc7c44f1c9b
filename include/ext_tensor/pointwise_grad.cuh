// The GPU side of a pointwise op whose outputs are all named `<input>_grad`:
//
//   return ext::pointwise_grad<2, T, X, Y, T>(call, functor);
//
// The template arguments are the number of outputs, the type of their terms, and the inputs'
// element types. Leading inputs that no term reads may be left out, which makes a faster kernel.
// `functor(output, x, y, z_grad)` gives one term, in T's computing type, or if it is `on_arrays`,
// `functor(output, terms, xs, ys, z_grads)` gives a few. `output` is a constant once it is inlined,
// and an input that is not read for it may hold anything.
//
// One kernel serves every layout. It stores the gradients that have the result's shape, and sums
// one other, in the same pass over the inputs. For long segments (see ext_loop_cut), a thread walks
// down a column with a running sum for each element, and the block adds those up as a tree. Short
// ones are walked in slabs, as if there were no sum, and summed from shared memory.
#ifndef EXT_TENSOR_POINTWISE_GRAD_CUH
#define EXT_TENSOR_POINTWISE_GRAD_CUH

#include <ext_tensor/detail/pointwise_sum.cuh>
#include <ext_tensor/pointwise.cuh>

namespace ext {
namespace loop {  // internal

template <class T>
constexpr int gradient_pack = EXT_GRADIENT_PACK / sizeof(T);

template <int Outputs, int Inputs>
struct gradient_arguments {
  int summed;
  bool is_long;
  slabs order;  // unless the sums are long
  long_sums long_ones;
  short_sums short_ones;
  sum_store sums;
  source inputs[Inputs];
  ext_loop_view outputs[Outputs];
};

// Fewer than in pointwise.cuh, since the running sums take registers too.
template <class... In>
constexpr int gradient_spans = sizeof...(In) == 1 ? 4 : 2;

template <class T, class... In, int Outputs, class F, size_t... I>
__device__ void run_gradient(const gradient_arguments<Outputs, sizeof...(In)> &args, const F &f,
                             std::index_sequence<I...>) {
  constexpr int N = gradient_pack<T>, K = gradient_spans<In...>;
  using Sum = computing<T>;
  extern __shared__ uint4 shared_memory[];
  Sum *shared = reinterpret_cast<Sum *>(shared_memory), sums[N] = {};
  uint32_t kept = threadIdx.x * (args.order.in_packs ? N : 1);

  const column mine =
      args.is_long ? args.long_ones.template mine<N>() : args.order.template mine<N>();
  auto take = [&](span at, bool is_inside, const auto &...inputs) {
#pragma unroll
    for (int output = 0; output < Outputs; output++) {
      if (!args.outputs[output].data) continue;
      Sum terms[N];
      if constexpr (std::is_base_of_v<on_arrays, F>) {
        f(output, terms, inputs.get_all().values...);
      } else {
#pragma unroll
        for (int i = 0; i < N; i++) terms[i] = f(output, inputs.get(i)...);
      }
      if (output != args.summed) {
        write(args.outputs[output], at, pack<T, N>::from(terms));
      } else if (!args.is_long) {
        Sum *first = shared + short_sums::slot(kept);
#pragma unroll
        for (int i = 0; i < N; i++) first[i * short_sums::slot(at.step)] = terms[i];
        kept += blockDim.x * N;
      } else if (is_inside) {
#pragma unroll
        for (int i = 0; i < N; i++) add_to(sums[i], terms[i]);
      } else {
#pragma unroll
        for (int i = 0; i < N; i++) {
          if (at.index + i * at.step - mine.begin < mine.end - mine.begin)
            add_to(sums[i], terms[i]);
        }
      }
    }
  };
  walk_down(mine, take, input<In, N, K>{args.inputs[I], {}}...);
  if (args.is_long) {
    args.long_ones.add_up(args.sums, sums, shared);
  } else if (args.summed >= 0) {
    args.short_ones.template add_up<N, K>(args.order, args.sums, shared);
  }
}

template <class F, int Outputs, class T, class... In>
__global__ void __launch_bounds__(EXT_GRADIENT_THREADS)
    gradient_kernel(const __grid_constant__ gradient_arguments<Outputs, sizeof...(In)> args,
                    const __grid_constant__ F f) {
  run_gradient<T, In...>(args, f, std::index_sequence_for<In...>{});
}

template <class F, int Outputs, class T, class... In>
void launch_gradient(const ext_gradient_piece *piece, const void *functor) {
  constexpr int N = gradient_pack<T>, K = gradient_spans<In...>;
  const ext_loop_cut &cut = piece->cut;
  gradient_arguments<Outputs, sizeof...(In)> args{};
  args.summed = piece->summed;
  args.is_long = args.summed >= 0 && !cut.is_short;
  if (args.summed >= 0) args.sums = {piece->outputs[args.summed], piece->sums_dtype};

  bool can_store_packs = true;
  for (int output = 0; output < Outputs; output++) {
    const ext_loop_view &view = args.outputs[output] = piece->outputs[output];
    can_store_packs &= !view.data || output == args.summed || view.grain >= N;
  }

  uint32_t shared_terms = 0;
  if (args.is_long) {
    args.long_ones = long_sums(cut, N, can_store_packs);
    shared_terms = args.long_ones.block.x * args.long_ones.block.y * args.long_ones.block.z * N;
  } else if (args.summed >= 0) {
    short_sums &sums = args.short_ones = short_sums(cut, N);
    args.order = slabs(piece->extent, N, K, can_store_packs, sums.per_block * sums.terms);
    sums.per_slab = args.order.gap / sums.terms;
    shared_terms = short_sums::slot(K * args.order.threads * N);
  } else {
    args.order = slabs(piece->extent, N, K, can_store_packs);
  }
  const dim3 block = args.is_long ? args.long_ones.block : args.order.threads;
  const ext_loop_view *inputs = piece->inputs + piece->input_count - sizeof...(In);
  const uint32_t gap = args.is_long ? args.long_ones.gap : args.order.gap;
  for (size_t i = 0; i < sizeof...(In); i++) args.inputs[i] = {inputs[i], gap, piece->extent.size};
  gradient_kernel<F, Outputs, T, In...>
      <<<args.is_long ? args.long_ones.blocks : args.order.blocks, block,
         shared_terms * sizeof(computing<T>), static_cast<cudaStream_t>(piece->stream)>>>(
          args, *static_cast<const F *>(functor));
}

}  // namespace loop

template <int Outputs, class T, class... In, class F>
ext_status pointwise_grad(ext_call *call, const F &f) {
  return ext_pointwise_grad_gpu(call, dtype_of<T>, loop::launch_gradient<F, Outputs, T, In...>, &f);
}

}  // namespace ext

#endif
