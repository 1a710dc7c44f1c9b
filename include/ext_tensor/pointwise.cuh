// The GPU side of ext_tensor/pointwise_loop.h:
//
//   return ext::pointwise<Out, X, Y>(call, functor);
//
// The template arguments are the tensors' element types. The functor is passed to the kernel by
// value, and takes and returns their computing types.
//
// One kernel serves every layout. A thread takes packs of neighbouring output elements, and each
// operand finds its own way to them, by one wide access wherever its strides and alignment allow.
#ifndef EXT_TENSOR_POINTWISE_CUH
#define EXT_TENSOR_POINTWISE_CUH

#include <ext_tensor/pointwise_loop.h>

#include <algorithm>
#include <ext_tensor/cuda.cuh>
#include <utility>

namespace ext {
namespace loop {

constexpr int block_threads = 256;
// Two loads in flight per operand keep memory busy even when there is only one input.
constexpr int packs_per_thread = 2;
// With a transposed input a block takes a tile, and a warp 8 rows by 4 packs of it, so that both
// directions use whole 32-byte sectors.
constexpr int tile_rows = 32, tile_packs = block_threads * packs_per_thread / tile_rows;

// 16 bytes of the output or the first input, whichever is wider, and a word or more of each.
template <class Out, class First, class... Rest>
constexpr int pack_length = std::max(16 / std::max(sizeof(Out), sizeof(First)),
                                     4 / std::min({sizeof(Out), sizeof(First), sizeof(Rest)...}));

struct position {
  int32_t offset;
  uint32_t run;  // elements from here to the end of the innermost dim
};

__device__ inline uint32_t divide(uint32_t index, const ext_loop_dim &dim) {
  return (__umulhi(index, dim.multiplier) + index) >> dim.shift;
}

__device__ inline position locate(const ext_loop_view &view, uint32_t index) {
  const ext_loop_dim &inner = view.dims[0];
  int last = static_cast<int>(view.ndim) - 1;
  if (last == 0) return {static_cast<int32_t>(index) * inner.stride, inner.size - index};

  uint32_t outer = divide(index, inner), column = index - outer * inner.size;
  int32_t offset = static_cast<int32_t>(column) * inner.stride;
#pragma unroll 1
  for (int d = 1; d < last; d++) {
    uint32_t rest = divide(outer, view.dims[d]);
    offset += static_cast<int32_t>(outer - rest * view.dims[d].size) * view.dims[d].stride;
    outer = rest;
  }
  return {offset + static_cast<int32_t>(outer) * view.dims[last].stride, inner.size - column};
}

// Drops the first element and appends one, so that a rolled loop can walk a pack in registers.
template <class T, int N>
__device__ pack<T, N> shift_in(const pack<T, N> &old, T last) {
  pack<T, N> result;
  constexpr int words = pack<T, N>::word_count, step = (sizeof(T) + 3) / 4;
  uint32_t incoming[step] = {};
  memcpy(incoming, &last, sizeof last);
#pragma unroll
  for (int i = 0; i < words; i++) {
    uint32_t next = i + step < words ? old.words[i + step] : incoming[i + step - words];
    result.words[i] = sizeof(T) < 4 ? __funnelshift_r(old.words[i], next, sizeof(T) * 8) : next;
  }
  return result;
}

// A thread's packs: the first starts at `index`, and each next one `gap` elements later. `room` is
// how many elements there are from `index` to the edge of the loop, or of the tile's row.
struct share {
  uint32_t index, gap;
  int32_t room;
};

// Where one pack starts, and the room from there to the edge. It is not clamped to a count from 0
// to N, since ptxas 13.0 gets a comparison of such a clamped value with N wrong.
struct span {
  uint32_t index;
  int32_t room;
};

__device__ inline span span_of(share mine, int p) {
  return {mine.index + p * mine.gap, mine.room - static_cast<int32_t>(p * mine.gap)};
}

// Whether all of a thread's packs are whole, and in the run of elements that starts at `start`.
template <int N>
__device__ bool is_one_run(share mine, position start) {
  return min(static_cast<uint32_t>(mine.room), start.run) >= (packs_per_thread - 1) * mine.gap + N;
}

template <class T, int N>
__device__ pack<T, N> repeat(T element) {
  T elements[N];
#pragma unroll
  for (int i = 0; i < N; i++) elements[i] = element;
  return pack<T, N>::from_raw(elements);
}

// With Ragged, a pack that is not whole takes the unrolled path too. That pays where every row ends
// in one, as the rolled loop waits for each load in turn.
template <class T, int N, bool Ragged = false>
__device__ pack<T, N> read(const ext_loop_view &view, span at) {
  pack<T, N> result{};
  if (at.room <= 0) return result;
  const T *data = static_cast<const T *>(view.data);

  // Spare lanes repeat the last element, so they can't meet a bad value of their own.
  if ((!Ragged && at.room < N) || view.dims[0].size < N) {
#pragma unroll 1
    for (int i = 0; i < N; i++) {
      result = shift_in(result, data[locate(view, at.index + min(i, at.room - 1)).offset]);
    }
    return result;
  }

  position start = locate(view, at.index);
  int32_t stride = view.dims[0].stride;
  bool is_whole = !Ragged || at.room >= N;
  if (is_whole && stride == 1 && start.run >= N && result.is_aligned(data + start.offset)) {
    return result.load(data + start.offset);
  }

  // The pack lies in at most two runs.
  int run = min(start.run, N);
  bool crosses = run < N && (is_whole || run < at.room);
  int32_t next = crosses ? locate(view, at.index + run).offset : start.offset;
  T elements[N];
  if (stride == 0) {
    T first = data[start.offset], second = data[next];
#pragma unroll
    for (int i = 0; i < N; i++) elements[i] = i < run ? first : second;
  } else {
    next -= run * stride;
#pragma unroll
    for (int i = 0; i < N; i++) {
      int own = Ragged ? min(i, at.room - 1) : i;
      elements[i] = data[(own < run ? start.offset : next) + own * stride];
    }
  }
  return result.from_raw(elements);
}

template <class T, int N, bool Ragged = false>
__device__ void write(const ext_loop_view &view, span at, pack<T, N> values) {
  T *data = static_cast<T *>(view.data);
  position start = locate(view, at.index);
  bool is_whole = at.room >= N && start.run >= N;
  if (is_whole || (Ragged && start.run >= static_cast<uint32_t>(at.room))) {
    int32_t stride = view.dims[0].stride;
    if (is_whole && stride == 1 && values.is_aligned(data + start.offset))
      return values.store(data + start.offset);
#pragma unroll
    for (int i = 0; i < N; i++) {
      if (!Ragged || i < at.room) data[start.offset + i * stride] = values.raw(i);
    }
    return;
  }
#pragma unroll 1
  for (int i = 0; i < N && i < at.room; i++) {
    data[locate(view, at.index + i).offset] = values.raw(0);
    values = shift_in(values, T{});
  }
}

// A pack of halves can't hold a view's value, which is a float.
template <class T, int N>
__device__ computing<T> element_of(const ext_loop_view &view, const pack<T, N> &loaded, int i) {
  return is_half<T> && view.ndim == 0 ? reinterpret_cast<const computing<T> &>(view.value)
                                      : loaded.get(i);
}

// One input's part of a thread's work. The constructor only starts the loads.
template <class T, int N>
struct input {
  const ext_loop_view &view;
  pack<T, N> packs[packs_per_thread];

  __device__ input(const ext_loop_view &own_view, share mine) : view(own_view) {
    if (view.ndim == 0) {
      fill(reinterpret_cast<const T &>(view.value));
      return;
    }
    position start = locate(view, mine.index);
    const T *first = static_cast<const T *>(view.data) + start.offset;
    bool one_run = is_one_run<N>(mine, start);
    if (one_run && view.dims[0].stride == 1 && pack<T, N>::is_aligned(first)) {
#pragma unroll
      for (int p = 0; p < packs_per_thread; p++) packs[p] = pack<T, N>::load(first + p * mine.gap);
    } else if (one_run && view.dims[0].stride == 0) {
      fill(*first);
    } else {
#pragma unroll
      for (int p = 0; p < packs_per_thread; p++) packs[p] = read<T, N>(view, span_of(mine, p));
    }
  }

  __device__ void fill(T element) {
#pragma unroll
    for (int p = 0; p < packs_per_thread; p++) packs[p] = repeat<T, N>(element);
  }

  __device__ computing<T> get(int p, int i) const { return element_of(view, packs[p], i); }
};

template <int Inputs>
struct arguments {
  uint32_t size, row_length, rows, tiles_per_row;
  ext_loop_view views[Inputs + 1];
};

// A thread's packs lie close together, so that they are mostly in one run of each operand.
template <int N, int Inputs>
__device__ share share_of(const arguments<Inputs> &args) {
  if (args.row_length == 0) {
    uint32_t thread = blockIdx.x * block_threads + threadIdx.x;
    uint32_t index = (thread / 32 * 32 * packs_per_thread + thread % 32) * N;
    return {index, 32 * N, static_cast<int32_t>(args.size - index)};
  }
  uint32_t row = blockIdx.x / args.tiles_per_row * tile_rows + threadIdx.x / 4 % tile_rows;
  uint32_t column = (blockIdx.x % args.tiles_per_row * tile_packs +
                     threadIdx.x / (4 * tile_rows) * 4 + threadIdx.x % 4) *
                    N;
  return {row * args.row_length + column, tile_packs / packs_per_thread * N,
          row < args.rows ? static_cast<int32_t>(args.row_length - column) : 0};
}

template <class Out, int N, class F, class... In>
struct finisher {
  // Braces around the arguments make the inputs start loading in order.
  __device__ finisher(const ext_loop_view &out, share mine, const F &f,
                      const input<In, N> &...inputs) {
    position start = locate(out, mine.index);
    Out *first = static_cast<Out *>(out.data) + start.offset;
    bool dense =
        is_one_run<N>(mine, start) && out.dims[0].stride == 1 && pack<Out, N>::is_aligned(first);
#pragma unroll
    for (int p = 0; p < packs_per_thread; p++) {
      if (span_of(mine, p).room <= 0) break;
      computing<Out> results[N];
#pragma unroll
      for (int i = 0; i < N; i++) results[i] = f(inputs.get(p, i)...);
      if (dense) {
        pack<Out, N>::from(results).store(first + p * mine.gap);
      } else {
        write(out, span_of(mine, p), pack<Out, N>::from(results));
      }
    }
  }
};

template <class F, class Out, class... In, size_t... I>
__device__ void run(const arguments<sizeof...(In)> &args, const F &f, std::index_sequence<I...>) {
  constexpr int N = pack_length<Out, In...>;
  share mine = share_of<N>(args);
  if (mine.room <= 0) return;
  finisher<Out, N, F, In...>{args.views[0], mine, f, input<In, N>(args.views[I + 1], mine)...};
}

template <class F, class Out, class... In>
__global__ void __launch_bounds__(block_threads)
    kernel(const __grid_constant__ arguments<sizeof...(In)> args, const __grid_constant__ F f) {
  run<F, Out, In...>(args, f, std::index_sequence_for<In...>{});
}

template <class F, class Out, class... In>
void launch(const ext_loop_piece *piece, const void *functor) {
  constexpr int N = pack_length<Out, In...>;
  arguments<sizeof...(In)> args{piece->size, piece->row_length, 0, 0, {}};
  std::copy_n(piece->views, sizeof...(In) + 1, args.views);
  int64_t blocks = ext_ceil_div(args.size, block_threads * packs_per_thread * N);
  if (args.row_length != 0) {
    args.rows = args.size / args.row_length;
    args.tiles_per_row = ext_ceil_div(args.row_length, tile_packs * N);
    blocks = ext_ceil_div(args.rows, tile_rows) * args.tiles_per_row;
  }
  kernel<F, Out, In...><<<blocks, block_threads, 0, static_cast<cudaStream_t>(piece->stream)>>>(
      args, *static_cast<const F *>(functor));
}

}  // namespace loop

template <class Out, class... In, class F>
ext_status pointwise(ext_call *call, const F &f) {
  return ext_pointwise_gpu(call, loop::launch<F, Out, In...>, &f);
}

}  // namespace ext

#endif
