// Internal: the GPU kernel of the row layer. One serves every width.
//
// A row's inputs are loaded once, into registers, where they stay packed through all passes. Narrow
// rows share a warp, and wide ones take a block or a cluster of blocks. What is wider still goes in
// tiles: every other pass takes them backwards, so it starts on the tile that is still in
// registers, and finds the next ones in L2.
//
// With `Sums`, a thread stays on the same columns for many rows, and keeps their sums in registers.
#ifndef EXT_TENSOR_DETAIL_ROWS_KERNEL_CUH
#define EXT_TENSOR_DETAIL_ROWS_KERNEL_CUH

#include <ext_tensor/detail/rows_access.cuh>
#include <ext_tensor/detail/rows_totals.cuh>

namespace ext::rows {

// What stages see, through the macros of rows.cuh. Only the entries that they use take registers.
template <class C>
struct stage_values {
  using real = typename C::real;
  static constexpr bool is_coarse = C::is_coarse;

  const arguments<C::count> &args;
  position row;
  int64_t column;
  real row_reals[C::count], element_reals[C::count];
  int64_t row_integers[C::count], element_integers[C::count];

  __device__ stage_values(const arguments<C::count> &given, int64_t number)
      : args(given), row(given, number) {}

  template <class Slot>
  __device__ auto &of_row(Slot) {
    if constexpr (Slot::is_integer)
      return row_integers[Slot::index];
    else
      return row_reals[Slot::index];
  }

  template <class Slot>
  __device__ auto &of_element(Slot) {
    if constexpr (Slot::is_integer)
      return element_integers[Slot::index];
    else
      return element_reals[Slot::index];
  }

  __device__ int64_t offset(int k) const { return row.offset_in(args, args.operands[k]); }

  template <int Index>
  __device__ typename slot<C, Index>::carrier entry(int64_t t) const {
    using S = slot<C, Index>;
    const operand &o = args.operands[Index];
    if (uint64_t(t) >= uint64_t(args.width)) return 0;
    if constexpr (S::role == EXT_ELEMENT_UNIFORM) {
      return draw_one(load_one<int64_t>(o, 0), offset(Index) + t * o.step, S::entry);
    } else {
      return unpack<S>(spread<typename S::element, 1>(o, offset(Index) + t * o.step), 0);
    }
  }

  __device__ void check_index(int k, bool is_used, int64_t t) const {
    if (is_used && uint64_t(t) >= uint64_t(args.width))
      report(args.sink, {{int64_t(args.operands[k].bits), t, args.width}});
  }
};

// What a thread may keep of a value. Again, what goes unused takes no registers.
template <class Slot, int N, int K>
struct kept {
  pack<typename Slot::element, N> packs[K];
  typename Slot::carrier terms[N], sums[K][N];
  total<Slot::reduces ? Slot::role : EXT_ROW_SUM, typename Slot::carrier> running;
  int64_t seed;
};

template <class C, int K, class Indices>
struct all_kept;
template <class C, int K, int... Indices>
struct all_kept<C, K, std::integer_sequence<int, Indices...>> : kept<slot<C, Indices>, C::N, K>... {
};

#define EXT_SLOT_ [&](auto value) __attribute__((always_inline))

template <class C, bool Aligned, bool Sums>
struct thread {
  static constexpr int N = C::N, K = C::template K<Sums>;
  using real = typename C::real;
  using values = stage_values<C>;

  const arguments<C::count> &args;
  cell *shared;
  all_kept<C, K, std::make_integer_sequence<int, C::count>> registers;
  uint32_t part, chunk, segment;
  int shift = 0;  // of the packs, towards the start of the row
  int end;        // of this row's part, counted from the part's start; negative past the last row
  int first_column;  // of this thread's first pack in the tile, counted likewise
  int exchanges = 0;

  template <class Slot>
  __device__ kept<Slot, N, K> &of(Slot) {
    return registers;
  }

  __device__ int64_t start() const { return int64_t{part} * args.part_length; }
  __device__ int row_end() const { return ext_min(args.width - start(), args.part_length + 2 * N); }
  __device__ int column_of(int pack) const { return first_column + pack * N * blockDim.x; }
  __device__ int tiles() const { return Sums || C::reducing_passes == 0 ? 1 : args.tiles; }
  __device__ int only_pass() const { return C::reducing_passes ? args.only_pass : -1; }

  __device__ void go_to_tile(int pass, int step) {
    const int tile = pass % 2 ? tiles() - 1 - step : step;
    first_column = (tile * K * blockDim.x + threadIdx.x) * N - shift;
  }

  // The elements of a pack that lie in the row, a bit for each.
  __device__ uint32_t mask_of(int column) const {
    constexpr uint32_t all = (1U << N) - 1;
    if (Aligned) return all;
    return all >> max(column + N - end, 0) & all << (part == 0 ? max(-column, 0) : 0);
  }

  template <class Slot>
  __device__ auto reader_of(Slot, const values &v) const {
    return reader<typename Slot::element, N, Aligned>(
        args.operands[Slot::index], v.offset(Slot::index), start(), row_end(), shift);
  }

  // Loads the tile's packs of the inputs that any of `passes` reads.
  __device__ __forceinline__ void load(const values &v, uint32_t passes) {
    each<C>(EXT_SLOT_ {
      using S = decltype(value);
      if constexpr (S::role == EXT_ELEMENT_INPUT && S::passes) {
        const operand &o = args.operands[S::index];
        if (!(passes & S::passes)) return;
        if (o.step == 0) {
          const auto same = spread<typename S::element, N>(o, v.offset(S::index));
#pragma unroll
          for (int j = 0; j < K; j++) of(value).packs[j] = same;
          return;
        }
        const auto from = reader_of(value, v);
#pragma unroll
        for (int j = 0; j < K; j++)
          of(value).packs[j] =
              column_of(j) < end ? from.start(column_of(j)) : pack<typename S::element, N>{};
      }
    });
    each<C>(EXT_SLOT_ {
      using S = decltype(value);
      if constexpr (!Aligned && S::role == EXT_ELEMENT_INPUT && S::passes) {
        if (!(passes & S::passes) || args.operands[S::index].step == 0) return;
        const auto from = reader_of(value, v);
#pragma unroll
        for (int j = 0; j < K; j++) {
          if (column_of(j) < end)
            of(value).packs[j] = from.finish(column_of(j), of(value).packs[j]);
        }
      }
    });
  }

  // Asks L2 for the packs that are `rows` and `columns` ahead, which takes no registers.
  __device__ __forceinline__ void prefetch(const values &v, int64_t rows, int columns) {
    each<C>(EXT_SLOT_ {
      using S = decltype(value);
      if constexpr (S::role == EXT_ELEMENT_INPUT && S::passes) {
        const operand &o = args.operands[S::index];
        if (o.step == 0) return;
        const auto *ahead = reader_of(value, v).part + rows * o.strides[0] + columns;
#pragma unroll
        for (int j = 0; j < K; j++) {
          if (column_of(j) + columns < end)
            asm volatile("prefetch.global.L2 [%0];" ::"l"(ahead + max(column_of(j), 0)));
        }
      }
    });
  }

  template <int Pass>
  __device__ __forceinline__ void run_pack(values &v, int j) {
    const int column = column_of(j);
    each<C>(EXT_SLOT_ {
      using S = decltype(value);
      [[maybe_unused]] const operand &o = args.operands[S::index];
      if constexpr (S::role == EXT_COLUMN_INPUT && S::passes >> Pass & 1) {
        const reader<typename S::element, N, Aligned> from(o, 0, start(), row_end(), shift);
        of(value).packs[j] =
            o.step ? from.finish(column, from.start(column)) : spread<typename S::element, N>(o, 0);
      } else if constexpr (S::role == EXT_ELEMENT_UNIFORM && S::passes >> Pass & 1) {
        draw(of(value).terms, of(value).seed, v.offset(S::index) + (start() + column) * o.step,
             o.step, S::entry);
      }
    });
#pragma unroll
    for (int i = 0; i < N; i++) {
      each<C>(EXT_SLOT_ {
        using S = decltype(value);
        if constexpr (S::role == EXT_ELEMENT_UNIFORM && S::passes >> Pass & 1) {
          v.of_element(value) = of(value).terms[i];
        } else if constexpr ((S::role == EXT_ELEMENT_INPUT || S::role == EXT_COLUMN_INPUT) &&
                             S::passes >> Pass & 1) {
          v.of_element(value) = unpack<S>(of(value).packs[j], i);
        }
      });
      v.column = start() + column + i;
      run_stage(typename C::program{}, pass<Pass>{}, real{}, v);
      each<C>(EXT_SLOT_ {
        using S = decltype(value);
        if constexpr ((S::reduces || S::role >= EXT_ELEMENT_OUTPUT) && S::passes >> Pass & 1)
          of(value).terms[i] = v.of_element(value);
      });
    }
    const uint32_t mask = mask_of(column);
    each<C>(EXT_SLOT_ {
      using S = decltype(value);
      [[maybe_unused]] const operand &o = args.operands[S::index];
      if constexpr (S::reduces && S::passes >> Pass & 1) {
        of(value).running.take(of(value).terms, mask, start() + column);
      } else if constexpr (S::role >= EXT_ELEMENT_OUTPUT && S::passes >> Pass & 1) {
        if (S::role == EXT_COLUMN_OUTPUT || (Sums && S::may_sum && o.sums)) {
#pragma unroll
          for (int i = 0; i < N; i++) of(value).sums[j][i] += of(value).terms[i];
        } else if (o.data) {
          auto *row = static_cast<typename S::element *>(o.data) + v.offset(S::index) + start();
          store<Aligned>(row + column, packed<S>(of(value).terms), mask);
        }
      }
    });
  }

  template <int Pass, class F>
  __device__ __forceinline__ void each_total(F f) {
    each<C>(EXT_SLOT_ {
      using S = decltype(value);
      if constexpr (S::reduces && S::passes >> Pass & 1) f(value, of(value).running);
    });
  }

  template <int Pass>
  __device__ __forceinline__ void run_tiles(values &v) {
    each_total<Pass>([](auto, auto &running) { running = running.empty(); });
    go_to_tile(Pass, 0);
#pragma unroll 1
    for (int step = 1;; step++) {
      if (Pass == 0 && step < tiles() && args.prefetch) prefetch(v, 0, K * N * blockDim.x);
#pragma unroll
      for (int j = 0; j < K; j++) {
        if (column_of(j) < end) run_pack<Pass>(v, j);
      }
      if (step >= tiles()) break;
      go_to_tile(Pass, step);
      load(v, (step + 1 == tiles() && only_pass() < 0 ? 3 : 1)
                  << Pass);  // the next pass starts here
    }
  }

  template <int Pass>
  __device__ __forceinline__ void merge_lanes(int lanes) {
#pragma unroll 1
    for (int distance = 1; distance < lanes; distance *= 2)
      each_total<Pass>([&](auto, auto &running) { running.exchange(distance); });
  }

  // Each warp leaves its totals in the shared memory of every block that works on the row. Two sets
  // of cells take turns, so that one barrier is enough.
  template <int Pass>
  __device__ __forceinline__ cell *publish() {
    const int count = args.warps * args.cluster, lane = threadIdx.x % 32;
    cell *cells =
        shared + ((exchanges % 2) * blockDim.y + threadIdx.y) * count * C::reduction_count;
    const bool is_cluster = args.cluster > 1;
    if (is_cluster && exchanges == 0) cluster_wait();  // until they have all started
    exchanges++;
    if (lane < args.cluster) {
      cell *to = is_cluster ? in_block_of_cluster(cells, lane) + part * args.warps : cells;
      each_total<Pass>([&](auto value, auto &running) {
        running.put(to + decltype(value)::cell * count + threadIdx.x / 32);
      });
    }
    if (is_cluster) {
      cluster_arrive();
      cluster_wait();
    } else {
      __syncthreads();
    }
    return cells;
  }

  // Gives every lane the totals of `count` cells for each reduction.
  template <int Pass>
  __device__ __forceinline__ void gather(const cell *cells, int count) {
    const int lanes = count > 16 ? 32 : 1 << (32 - __clz(count - 1));
    int at = threadIdx.x & (lanes - 1);
    each_total<Pass>([&](auto value, auto &running) {
      running =
          at < count ? running.from(cells + decltype(value)::cell * count + at) : running.empty();
    });
#pragma unroll 1
    for (at += 32; at < count; at += 32)
      each_total<Pass>([&](auto value, auto &running) {
        running.merge(running.from(cells + decltype(value)::cell * count + at));
      });
    merge_lanes<Pass>(lanes);
  }

  // Runs the stages from row stage `Pass` on. False if it left the row to a later launch.
  template <int Pass>
  __device__ __forceinline__ bool run_from(values &v, int64_t row) {
    run_stage(typename C::program{}, row_stage<Pass>{}, real{}, v);
    if constexpr (Pass == C::pass_count) {
      return true;
    } else {
      const bool runs = Pass >= only_pass();
      if (runs) run_tiles<Pass>(v);
      if constexpr (C::reducing_passes >> Pass & 1) {
        cell *totals = args.totals + row * C::reduction_count * args.parts;
        if (!runs) {
          gather<Pass>(totals, args.parts);
        } else {
          merge_lanes<Pass>(min(blockDim.x, 32));
          if (args.warps > 1) gather<Pass>(publish<Pass>(), args.warps * args.cluster);
        }
        if (Pass == only_pass()) {
          each_total<Pass>([&](auto value, auto &running) {
            if (threadIdx.x == 0) running.put(totals + decltype(value)::cell * args.parts + part);
          });
          return false;
        }
        each_total<Pass>([&](auto value, auto &running) {
          using S = decltype(value);
          v.of_row(value) = running.value;
          if constexpr (S::role >= EXT_ROW_ARGMAX)
            v.of_row(slot<C, S::index + 1>{}) = args.width ? running.extra : 0;
        });
      }
      return run_from<Pass + 1>(v, row);
    }
  }

  // Groups past the last row go through that again, but with no elements,
  // as the others in their warp or block need them for exchanges.
  __device__ __forceinline__ void run_row(int64_t within_segment, bool is_first) {
    const bool exists = within_segment < args.segment_rows;
    const int64_t row =
        segment * args.segment_rows + (exists ? within_segment : args.segment_rows - 1);
    values v(args, row);
    if (!Aligned && is_first) shift = (args.leader_shift + v.offset(args.leader)) & (N - 1);
    end = exists && args.width ? min(row_end(), args.part_length - shift) : INT32_MIN / 2;
    go_to_tile(max(only_pass(), 0), 0);
    load(v, C::reducing_passes ? args.loaded_first : ~0U);
    const int64_t rows_ahead = int64_t{args.chunks} * blockDim.y;
    if (Sums && args.prefetch && v.row.innermost + rows_ahead * args.prefetch < args.shape[0])
      prefetch(v, rows_ahead * args.prefetch, 0);

    each<C>(EXT_SLOT_ {
      using S = decltype(value);
      using carrier = typename S::carrier;
      [[maybe_unused]] const operand &o = args.operands[S::index];
      if constexpr (S::role == EXT_ROW_CONSTANT)
        v.of_row(value) = S::dtype ? carrier(S::dtype) : from_bits<carrier>(o.bits);
      if constexpr (S::role == EXT_ROW_INPUT)
        v.of_row(value) = load_one<carrier>(o, v.offset(S::index));
      if constexpr (S::role == EXT_ELEMENT_UNIFORM) of(value).seed = load_one<int64_t>(o, 0);
    });
    if (!run_from<0>(v, row) || !exists || threadIdx.x != 0 || part != 0) return;
    each<C>(EXT_SLOT_ {
      using S = decltype(value);
      if constexpr (S::role == EXT_ROW_OUTPUT) {
        if (args.operands[S::index].data)
          store_one(args.operands[S::index], v.offset(S::index), v.of_row(value));
      }
    });
  }

  // Adds up the groups' sums of one output, in shared memory, and writes the block's partial sums.
  template <class Slot>
  __device__ __forceinline__ void write_sums(Slot value) {
    const operand &o = args.operands[Slot::index];
    const int id = threadIdx.y * blockDim.x + threadIdx.x, threads = blockDim.x * blockDim.y;
    const int span = K * N * blockDim.x, limit = min(row_end(), args.part_length - shift);
    real *staged = reinterpret_cast<real *>(shared);
    int *shifts = reinterpret_cast<int *>(staged + span * blockDim.y);
    __syncthreads();
    go_to_tile(0, 0);
    end = limit;
#pragma unroll
    for (int j = 0; j < K; j++) {
      const uint32_t mask = column_of(j) < limit ? mask_of(column_of(j)) : 0;
      real sums[N];
#pragma unroll
      for (int i = 0; i < N; i++) sums[i] = mask >> i & 1 ? of(value).sums[j][i] : 0;
      pack<real, N>::from(sums).store(staged + threadIdx.y * span + column_of(j) + shift);
    }
    if (threadIdx.x == 0) shifts[threadIdx.y] = shift;
    __syncthreads();

    const int64_t block_row = int64_t{segment} * args.chunks + chunk;
    real *to = static_cast<real *>(o.data);
    if (o.step == 0) {  // all columns add to one sum
      real sum = 0;
      for (int at = id; at < span * blockDim.y; at += threads) sum += staged[at];
      __syncthreads();
      staged[id] = sum;
      __syncthreads();
      if (id >= 32) return;
      for (int at = id + 32; at < threads; at += 32) sum += staged[at];
      sum = lane_sum(sum);
      if (id == 0) to[block_row * args.parts + part] = sum;
      return;
    }
    // Groups differ in their shifts only where a block has whole rows.
    const int own_end = min(row_end(), args.part_length - shifts[0]);
    for (int column = id - (part ? shifts[0] : 0); column < own_end; column += threads) {
      real sum = 0;
      for (int group = 0; group < blockDim.y; group++)
        sum += staged[group * span + column + (Aligned ? 0 : shifts[group])];
      to[block_row * args.width + start() + column] = sum;
    }
  }

  __device__ __forceinline__ void run() {
    const uint32_t block = divide(blockIdx.x, args.by_parts);
    part = blockIdx.x - block * args.parts;
    segment = Sums ? divide(block, args.by_chunks) : 0;
    chunk = block - segment * args.chunks;
    if (C::reducing_passes && args.cluster > 1) cluster_announce_start();
    int64_t row = int64_t{chunk} * blockDim.y;
    if constexpr (!Sums) {
      run_row(args.first_row + row + threadIdx.y, true);
    } else {
      each<C>(EXT_SLOT_ {
        if constexpr (decltype(value)::may_sum) {
#pragma unroll
          for (int i = 0; i < K * N; i++) of(value).sums[i / N][i % N] = 0;
        }
      });
#pragma unroll 1
      for (bool is_first = true; row < args.segment_rows;
           row += int64_t{args.chunks} * blockDim.y, is_first = false)
        run_row(row + threadIdx.y, is_first);
      if (only_pass() >= 0 && only_pass() != C::pass_count - 1) return;
      each<C>(EXT_SLOT_ {
        if constexpr (decltype(value)::may_sum) {
          if (args.operands[decltype(value)::index].sums) write_sums(value);
        }
      });
    }
  }

  __device__ static uint32_t divide(uint32_t n, ext_loop_divisor by) {
    return __umulhi(2 * n, by.multiplier) >> by.shift;
  }
};

#undef EXT_SLOT_

#ifndef TUNE_BLOCKS
#define TUNE_BLOCKS 1
#endif
#ifndef TUNE_BLOCKS_S
#define TUNE_BLOCKS_S 1
#endif

template <class C, bool Aligned, bool Sums>
__global__ void __launch_bounds__(max_threads, Sums ? TUNE_BLOCKS_S : TUNE_BLOCKS)
    kernel(const __grid_constant__ arguments<C::count> args) {
  extern __shared__ cell shared[];
  thread<C, Aligned, Sums> own{args, shared};
  own.run();
}

}  // namespace ext::rows

#endif
