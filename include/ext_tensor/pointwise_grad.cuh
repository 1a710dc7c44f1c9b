// The GPU side of a pointwise op whose outputs are all named `<input>_grad`:
//
//   return ext::pointwise_grad<2, T, X, Y, T>(call, functor);
//
// The template arguments are the number of outputs, the type of their terms, and the inputs'
// element types. `functor(output, x, y, z_grad)` gives one term, in T's computing type. `output` is
// a constant once it is inlined, and an input that is not read for it may hold anything.
//
// One kernel serves every layout. It stores the gradients that have the result's shape, and sums
// one other, in the same pass over the inputs. A thread walks down a column of packs (see
// ext_loop_cut) with a running sum for each element, and then the block adds those up as a tree.
#ifndef EXT_TENSOR_POINTWISE_GRAD_CUH
#define EXT_TENSOR_POINTWISE_GRAD_CUH

#include <ext_tensor/pointwise.cuh>

namespace ext {
namespace loop {

constexpr int rows_at_once = EXT_GRADIENT_ROWS_AT_ONCE;
static_assert(rows_at_once == 2, "the second row moves up into the first's registers");

template <class T>
constexpr int gradient_pack = EXT_GRADIENT_PACK / sizeof(T);

// The fields are those of ext_gradient_piece and its cut. A block's x runs along a row, its y is
// the cut's depth, and its z takes several segments if they are short.
template <int Outputs, int Inputs>
struct gradient_arguments {
  uint32_t segments, length, width, rows, chunks, chunk_rows, tiles;
  bool sums_rows;
  int summed;
  ext_dtype sums_dtype;
  uint32_t fixed_inputs;
  ext_loop_view inputs[Inputs], outputs[Outputs];
};

template <class T>
__device__ void add_to(T &sum, T term) {
  if constexpr (std::is_arithmetic_v<T>) {
    sum += term;
  } else {
    sum.re += term.re;
    sum.im += term.im;
  }
}

// One input's packs, in the rows that a thread is at.
template <class T, int N>
struct column_input {
  static_assert(N * sizeof(T) >= 4, "an input is too narrow beside the gradient's type");
  const ext_loop_view &view;
  bool is_fixed;
  pack<T, N> packs[rows_at_once];

  __device__ void load(const span (&at)[rows_at_once], bool is_first) {
    if (is_fixed && !is_first) return;
#pragma unroll
    for (int p = 0; p < rows_at_once; p++) {
      packs[p] = view.ndim == 0 ? repeat<T, N>(reinterpret_cast<const T &>(view.value))
                                : read<T, N, true>(view, at[p]);
    }
  }

  __device__ computing<T> get(int i) const { return element_of(view, packs[0], i); }
  __device__ void next_row() { packs[0] = packs[1]; }
};

// Where a thread works.
struct column {
  uint32_t segment, chunk;
  uint32_t tile_start, start;  // within a row: of the block's first pack, and of the thread's

  template <class Arguments>
  __device__ column(const Arguments &args, int pack_length) {
    uint32_t rest = blockIdx.x / args.tiles;
    segment = rest / args.chunks * blockDim.z + threadIdx.z;
    chunk = rest % args.chunks;
    tile_start = blockIdx.x % args.tiles * blockDim.x * pack_length;
    start = tile_start + threadIdx.x * pack_length;
  }
};

template <class T, int Outputs, int N, class F, class... In>
__device__ void walk_down(const gradient_arguments<Outputs, sizeof...(In)> &args, const F &f,
                          const column &mine, computing<T> (&sums)[N],
                          column_input<In, N>... inputs) {
  const uint32_t first_row = mine.chunk * args.chunk_rows + threadIdx.y;
  const uint32_t end_row = min((mine.chunk + 1) * args.chunk_rows, args.rows);
#pragma unroll 1
  for (uint32_t row = first_row; row < end_row; row += rows_at_once * blockDim.y) {
    span at[rows_at_once];
#pragma unroll
    for (int p = 0; p < rows_at_once; p++) {
      uint32_t own_row = row + p * blockDim.y, row_start = own_row * args.width;
      int32_t room = static_cast<int32_t>(min(args.width, args.length - row_start) - mine.start);
      at[p] = {mine.segment * args.length + row_start + mine.start, own_row < end_row ? room : 0};
    }
    (inputs.load(at, row == first_row), ...);

    // Rolled, since a second copy of the arithmetic and the stores would slow every build.
#pragma unroll 1
    for (int p = 0; p < rows_at_once && at[0].room > 0; p++) {
#pragma unroll
      for (int output = 0; output < Outputs; output++) {
        if (!args.outputs[output].data) continue;
        computing<T> terms[N];
#pragma unroll
        for (int i = 0; i < N; i++) terms[i] = f(output, inputs.get(i)...);
        if (output != args.summed) {
          write<T, N, true>(args.outputs[output], at[0], pack<T, N>::from(terms));
          continue;
        }
#pragma unroll
        for (int i = 0; i < N; i++) {
          if (i < at[0].room) add_to(sums[i], terms[i]);
        }
      }
      at[0] = at[1];
      (inputs.next_row(), ...);
    }
  }
}

template <class Sum>
__device__ void store_sum(const ext_loop_view &view, ext_dtype dtype, uint32_t index, Sum sum) {
  int32_t offset = locate(view, index).offset;
  if constexpr (std::is_same_v<Sum, float>) {
    ext_set_float_at(view.data, dtype, offset, sum);
  } else {
    static_cast<Sum *>(view.data)[offset] = sum;
  }
}

// Adds up the running sums of each segment's threads, and stores them. The whole block calls it.
template <class Sum, int N, class Arguments>
__device__ void add_up(const Arguments &args, const column &mine, const Sum (&sums)[N]) {
  __shared__ Sum of_block[EXT_GRADIENT_THREADS * N];
  const uint32_t threads = blockDim.x * blockDim.y, me = threadIdx.y * blockDim.x + threadIdx.x;
  Sum *tree = of_block + threadIdx.z * threads * N;
#pragma unroll
  for (int i = 0; i < N; i++) tree[me * N + i] = sums[i];
  __syncthreads();

  const uint32_t count = args.sums_rows ? 1 : blockDim.x * N;
#pragma unroll 1
  for (uint32_t half = threads * N / 2; half >= count; half /= 2) {
#pragma unroll 1
    for (uint32_t i = me; i < half; i += threads) add_to(tree[i], tree[i + half]);
    __syncthreads();
  }

  if (mine.segment >= args.segments) return;
  const uint32_t per_chunk = args.sums_rows ? 1 : args.width;
  const uint32_t first = (mine.segment * args.chunks + mine.chunk) * per_chunk + mine.tile_start;
#pragma unroll 1
  for (uint32_t i = me; i < min(count, per_chunk - mine.tile_start); i += threads)
    store_sum(args.outputs[args.summed], args.sums_dtype, first + i, tree[i]);
}

template <class F, int Outputs, class T, class... In, size_t... I>
__device__ void run_gradient(const gradient_arguments<Outputs, sizeof...(In)> &args, const F &f,
                             std::index_sequence<I...>) {
  constexpr int N = gradient_pack<T>;
  const column mine(args, N);
  computing<T> sums[N] = {};
  if (mine.segment < args.segments && mine.start < args.width) {
    walk_down<T>(args, f, mine, sums,
                 column_input<In, N>{args.inputs[I], (args.fixed_inputs >> I & 1) != 0, {}}...);
  }
  if (args.summed >= 0) add_up(args, mine, sums);
}

template <class F, int Outputs, class T, class... In>
__global__ void __launch_bounds__(EXT_GRADIENT_THREADS)
    gradient_kernel(const __grid_constant__ gradient_arguments<Outputs, sizeof...(In)> args,
                    const __grid_constant__ F f) {
  run_gradient<F, Outputs, T, In...>(args, f, std::index_sequence_for<In...>{});
}

template <class F, int Outputs, class T, class... In>
void launch_gradient(const ext_gradient_piece *piece, const void *functor) {
  constexpr int max_block_z = 64;  // CUDA's limit
  const ext_loop_cut &cut = piece->cut;
  int64_t packs = ext_ceil_div(cut.width, gradient_pack<T>);
  int64_t lanes = ext_min(packs, EXT_GRADIENT_THREADS / cut.depth);
  int64_t segments =
      ext_min(ext_min(cut.segments, max_block_z), EXT_GRADIENT_THREADS / (lanes * cut.depth));

  gradient_arguments<Outputs, sizeof...(In)> args;
  args.segments = cut.segments;
  args.length = cut.length;
  args.width = cut.width;
  args.rows = cut.rows;
  args.chunks = cut.chunks;
  args.chunk_rows = cut.chunk_rows;
  args.tiles = ext_ceil_div(packs, lanes);
  args.sums_rows = cut.sums_rows;
  args.summed = piece->summed;
  args.sums_dtype = piece->sums_dtype;
  args.fixed_inputs = piece->fixed_inputs;
  std::copy_n(piece->inputs, sizeof...(In), args.inputs);
  std::copy_n(piece->outputs, Outputs, args.outputs);

  int64_t blocks = ext_ceil_div(cut.segments, segments) * cut.chunks * args.tiles;
  gradient_kernel<F, Outputs, T, In...>
      <<<blocks, dim3(lanes, cut.depth, segments), 0, static_cast<cudaStream_t>(piece->stream)>>>(
          args, *static_cast<const F *>(functor));
}

}  // namespace loop

template <int Outputs, class T, class... In, class F>
ext_status pointwise_grad(ext_call *call, const F &f) {
  return ext_pointwise_grad_gpu(call, dtype_of<T>, loop::launch_gradient<F, Outputs, T, In...>, &f);
}

}  // namespace ext

#endif
