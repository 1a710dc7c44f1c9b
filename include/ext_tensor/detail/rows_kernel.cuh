// Internal: the GPU kernel of the row layer.
//
// A row's inputs are loaded once, into registers, where they stay packed through all passes. Narrow
// rows share a warp, and wide ones take a block or a cluster of blocks. What is wider still goes in
// tiles: every other pass takes them backwards, so it starts on the tile that is still in
// registers, and finds the next ones in L2.
//
// Memory is quickest when blocks are short-lived, and so sweep it in order. So a thread takes one
// row, or a few if it gathers them. To sum columns, it stays on the same ones for many rows, with
// their sums and their weights in registers.
#ifndef EXT_TENSOR_DETAIL_ROWS_KERNEL_CUH
#define EXT_TENSOR_DETAIL_ROWS_KERNEL_CUH

#include <ext_tensor/detail/early_launch.cuh>
#include <ext_tensor/detail/pointwise_access.cuh>
#include <ext_tensor/detail/rows_gather.cuh>
#include <ext_tensor/detail/rows_totals.cuh>
#include <ext_tensor/detail/rows_values.cuh>

namespace ext::rows {

template <class Slot>
constexpr bool adds_products = Slot::role == EXT_ROW_SUM && !Slot::is_integer;

// What a thread may keep of a value. What goes unused takes no registers. But nvcc leaves all of a
// `thread` in memory if it is over about 8 KB, so each array has room only where it may serve.
template <class Slot, class C, int K>
struct kept {
  using T = typename Slot::element;
  static constexpr bool is_loaded =
      Slot::role >= EXT_ELEMENT_INPUT && Slot::role <= EXT_GATHERED_INPUT;
  static constexpr bool is_in_pieces = C::piece < C::N && Slot::role != EXT_GATHERED_INPUT;
  static constexpr int N = Slot::passes && !is_loaded ? C::N : 1;
  using loaded = std::conditional_t<is_in_pieces, pieces<T, C>, pack<T, C::N>>;

  std::conditional_t<is_loaded, loaded[K], bool> packs;
  typename Slot::carrier terms[N], factors[adds_products<Slot> ? N : 1];
  typename Slot::carrier sums[Slot::may_sum ? K : 1][Slot::may_sum ? N : 1];
  total<Slot::reduces ? Slot::role : EXT_ROW_SUM, typename Slot::carrier> running;
  uint64_t seed;
};

template <class C, int K, class Indices>
struct all_kept;
template <class C, int K, int... Indices>
struct all_kept<C, K, std::integer_sequence<int, Indices...>> : kept<slot<C, Indices>, C, K>... {};

#define EXT_SLOT_ [&](auto value) __attribute__((always_inline))

template <class C, bool Plain, bool Sums>
struct thread {
  using shape = variant<C, Plain, Sums>;
  using real = typename C::real;
  static constexpr int N = C::N, K = shape::K;
  static constexpr bool is_ragged = !Plain && N > 1;
  static constexpr bool is_in_pieces = C::piece < N;
  using gathered = slot<C, C::gathers ? C::facts.gathered : 0>;

  template <class Slot>
  static constexpr bool is_held =
      Slot::passes && (Slot::role == EXT_ELEMENT_INPUT || Slot::role == EXT_GATHERED_INPUT ||
                       (Slot::role == EXT_COLUMN_INPUT && Sums));

  const arguments<C> &args;
  cell *shared;
  stage_values<C> v;
  all_kept<C, K, std::make_integer_sequence<int, C::count>> registers;
  uint32_t part, chunk, segment;
  std::conditional_t<Plain, int, int64_t> row;  // of the block's first group, within the segment

  // Columns below count from this thread's first pack.
  int shift = 0;       // of the packs, towards the start of the row
  int begin, row_end;  // of the row, cut off a little outside the part
  int part_end, end;   // the second is far below 0 past the last row
  int tile_start = 0;
  int exchanges = 0;

  // For a gather; see rows_gather.cuh.
  int last;  // the last column at which a pack may start
  gather_turns<C> turns;

  template <class Slot>
  __device__ kept<Slot, C, K> &of(Slot) {
    return registers;
  }

  // In packs, from one of a thread's to its next.
  __device__ uint32_t pack_gap() const { return C::team ? C::team : blockDim.x; }

  // In pieces, from a tile's start to the thread's first pack.
  __device__ uint32_t first_piece() const {
    if constexpr (C::team > 0) {
      return threadIdx.x / C::team * C::team * K * (N / C::piece) + threadIdx.x % C::team;
    } else {
      return threadIdx.x;
    }
  }

  __device__ uint32_t first_column() const { return first_piece() * C::piece; }
  __device__ int column_of(int pack) const { return tile_start + pack * N * pack_gap(); }
  __device__ int start_of(int column) const { return is_in_pieces ? min(column, last) : column; }
  __device__ int tiles() const { return shape::takes_tiles ? args.tiles : 1; }
  __device__ int only_pass() const { return shape::splits_launches ? args.only_pass : -1; }
  __device__ auto segment_rows() const {
    if constexpr (Plain) {
      return args.short_rows;
    } else {
      return args.shape[0];
    }
  }

  __device__ void go_to_tile(int pass, int step) {
    tile_start = (pass % 2 ? tiles() - 1 - step : step) * K * N * blockDim.x;
  }

  template <class Slot>
  __device__ auto *pointer(Slot, int column) const {
    return reinterpret_cast<typename Slot::element *>(v.addresses[Slot::index]) + column;
  }

  __device__ bool is_edge(int column) const {
    if (is_in_pieces) return column > last;
    return is_ragged && (column < begin || column + N > part_end);
  }

  // The elements of a pack that lie in the row, a bit for each.
  __device__ uint32_t mask_of(int column) const {
    constexpr uint32_t all = (1U << N) - 1;
    if constexpr (is_in_pieces) {
      constexpr uint32_t last_piece = all << (N - C::piece);  // which is never a repeat
      return all << uint32_t(column - start_of(column)) / C::team | last_piece;
    }
    return all >> max(column + N - part_end, 0) & all << max(begin - column, 0);
  }

  template <class Slot>
  __device__ __forceinline__ auto load_weight(Slot value, int column) {
    using T = typename Slot::element;
    const operand &o = args.operands[Slot::index];
    const T *first = pointer(value, start_of(column));
    if constexpr (is_in_pieces) {
      return pieces<T, C>::template load<true>(first);
    } else if constexpr (Plain) {
      return C::gathers || o.is_present ? load_constant<T, N>(first) : pack<T, N>{};
    } else if constexpr (!is_ragged) {
      return o.is_spread ? spread<T, N>(o, v.addresses[Slot::index]) : load_constant<T, N>(first);
    } else {
      const bool is_inside =
          column - word_margin<T> >= begin && column + N + word_margin<T> <= row_end;
      if (__builtin_expect(is_inside && !o.is_spread, 1)) return load_constant_words<T, N>(first);
      const T same = o.is_spread ? load_as_is<T>(o, v.addresses[Slot::index]) : T{};
      return load_constant_singly<T, N>(first, o.is_spread ? 0 : mask_of(column), same);
    }
  }

  template <class Slot>
  __device__ __forceinline__ void load_input(Slot value) {
    using T = typename Slot::element;
    const operand &o = args.operands[Slot::index];
    const char *first = reinterpret_cast<const char *>(pointer(value, tile_start));
    if constexpr (is_in_pieces) {
      if (!v.exists) return;
#pragma unroll
      for (int j = 0; j < K; j++) {
        if (o.is_spread) {
          for (auto &piece : of(value).packs[j].at)
            piece = spread<T, C::piece>(o, v.addresses[Slot::index]);
        } else {
          of(value).packs[j] =
              pieces<T, C>::template load<false>(pointer(value, start_of(column_of(j))));
        }
      }
    } else if (o.is_spread) {
      const auto same = v.exists ? spread<T, N>(o, v.addresses[Slot::index]) : pack<T, N>{};
#pragma unroll
      for (int j = 0; j < K; j++) of(value).packs[j] = same;
    } else if constexpr (is_ragged && Slot::is_column) {
#pragma unroll
      for (int j = 0; j < K; j++) {
        if (column_of(j) < end) of(value).packs[j] = load_weight(value, column_of(j));
      }
    } else if (!is_ragged ||
               (elements_before<T>(first) % N == 0 && first >= o.lowest && first <= o.highest)) {
#pragma unroll
      for (int j = 0; j < K; j++) {
        if (column_of(j) < end) of(value).packs[j] = pack<T, N>::load(pointer(value, column_of(j)));
      }
    } else {
#pragma unroll
      for (int j = 1; j < K; j++) {  // as each load below waits for the one before it
        if (column_of(j) < end) prefetch(pointer(value, column_of(j)));
      }
#pragma unroll
      for (int j = 0; j < K; j++) {
        const int column = column_of(j);
        if (column < end)
          of(value).packs[j] =
              load_carefully<T, N>(pointer(value, column), begin - column, row_end - column);
      }
    }
  }

  // A group that is past the last row gathers the first, and does nothing with it.
  __device__ __forceinline__ void load_gathered() {
    const auto start = [&](int j) { return v.origin + min(column_of(j), last); };
    gatherer<C, K>(args.gather, v.exists ? v.indices[gathered::index] : 0, start)
        .add_up(Plain ? turns.ids.in_turn(turns.turn) : turns.ids, of(gathered{}).packs);
  }

  __device__ __forceinline__ void start_gather() {
    last = Plain ? last_start<C>(args.short_width - int(v.origin))
                 : ext_min(args.width - 1 - v.origin, INT32_MAX);
    if constexpr (Plain) {
      end = part_end;
      prefetch_weights();
      turns.load_ids(v, chunk);
    }
  }

  // Loads the tile of the inputs that any of `passes` reads, but for those that are held already.
  __device__ __forceinline__ void load(uint32_t passes, bool is_new_tile) {
    each<C>(EXT_SLOT_ {
      using S = decltype(value);
      if constexpr (is_held<S> && S::role == EXT_ELEMENT_INPUT) {
        if (passes & value.passes && (is_new_tile || args.operands[value.index].moves))
          load_input(value);
      }
    });
    if constexpr (C::gathers) {  // after the other loads, so that they overlap its wait for rows
      if (passes & gathered::passes) load_gathered();
    }
    each<C>(EXT_SLOT_ {  // last, as a weight's packs often must be waited for
      if constexpr (is_held<decltype(value)> && decltype(value)::is_column) {
        if (passes & value.passes && (is_new_tile || args.operands[value.index].moves))
          load_input(value);
      }
    });
  }

  // Asks L2 for the thread's next row, which takes no registers.
  __device__ __forceinline__ void prefetch_next_row() {
    each<C>(EXT_SLOT_ {
      using S = decltype(value);
      [[maybe_unused]] const operand &o = args.operands[S::index];
      if constexpr (S::role == EXT_ROW_INPUT) {
        if (o.moves) prefetch(v.addresses[S::index] + o.jump);
      } else if constexpr (S::role == EXT_ELEMENT_INPUT && S::passes) {
        if (!o.moves || o.is_spread) return;
#pragma unroll
        for (int j = 0; j < K; j++) {
          if (column_of(j) < end)
            prefetch(reinterpret_cast<typename S::element *>(v.addresses[S::index] + o.jump) +
                     column_of(j));
        }
      }
    });
  }

  // A pass waits for each pack of a weight in turn, which is slow if they come from memory. So the
  // first row asks L2 for them all. More rows would only queue up for the same lines.
  __device__ __forceinline__ void prefetch_weights() {
    if (chunk != 0 || segment != 0 || threadIdx.y != 0) return;
    const int stop = C::team ? min(end, column_of(K)) : end;
#pragma unroll 1
    for (int column = 0; column < stop; column += N * pack_gap()) {
      each<C>(EXT_SLOT_ {
        if constexpr (decltype(value)::role == EXT_COLUMN_INPUT) {
          if (!args.operands[value.index].is_spread) prefetch(pointer(value, column));
        }
      });
    }
  }

  // Makes a reduction pass over those of a pack's terms that lie outside the row.
  template <class Slot>
  __device__ __forceinline__ void blank_outside_row(Slot value, int column) {
    if (__builtin_expect(!is_edge(column), 1)) return;
    auto &own = of(value);
    const uint32_t mask = mask_of(column);
#pragma unroll
    for (int i = 0; i < N; i++) {
      own.terms[i] = mask >> i & 1 ? own.terms[i] : own.running.nothing();
      if constexpr (adds_products<Slot>) own.factors[i] = mask >> i & 1 ? own.factors[i] : 1;
    }
  }

  template <class Slot>
  __device__ __forceinline__ void finish_pack(Slot value, int j) {
    const operand &o = args.operands[Slot::index];
    const int column = column_of(j);
    auto &own = of(value);
    if constexpr (adds_products<Slot>) {
      if (is_ragged) blank_outside_row(value, column);
      own.running.add(own.terms, own.factors, is_in_pieces ? mask_of(column) : ~0U);
    } else if constexpr (Slot::reduces) {
      blank_outside_row(value, column);
      own.running.template take<C>(own.terms, v.origin + start_of(column));
    } else if (Slot::is_column || (Sums && Slot::may_sum && o.sums)) {
#pragma unroll
      for (int i = 0; i < N; i++) own.sums[j][i] += own.terms[i];
    } else if (o.is_present) {
      auto *to = pointer(value, start_of(column));
      const auto values = packed<Slot>(own.terms);
      if constexpr (C::gathers) {
        store_pieces<C>(to, values, is_in_pieces ? mask_of(column) : ~0U);
      } else if (__builtin_expect(!is_ragged || (!is_edge(column) && values.is_aligned(to)), 1)) {
        values.store(to);
      } else if (N > 4 && blockDim.x <= 4 && values.is_aligned(to)) {  // edges are most of the row
        store_in_pieces<(N + 1) / 2>(to, values, mask_of(column));
      } else {
        store_singly(to, values, mask_of(column));
      }
    }
  }

  template <int Pass>
  __device__ __forceinline__ void run_pack(int j) {
    const int column = column_of(j);
    each<C>(EXT_SLOT_ {
      using S = decltype(value);
      [[maybe_unused]] const operand &o = args.operands[S::index];
      if constexpr (S::role == EXT_COLUMN_INPUT && !is_held<S> && S::passes >> Pass & 1) {
        of(value).packs[j] = load_weight(value, column);
      } else if constexpr (S::role == EXT_ELEMENT_UNIFORM && S::passes >> Pass & 1) {
        draw<C>(of(value).terms, of(value).seed, v.indices[S::index] + start_of(column) * o.step,
                o.step, S::entry);
      }
    });
#pragma unroll
    for (int i = 0; i < N; i++) {
      v.clear_factors();
      each<C>(EXT_SLOT_ {
        using S = decltype(value);
        if constexpr (S::role == EXT_ELEMENT_UNIFORM && S::passes >> Pass & 1) {
          v.of_element(value) = of(value).terms[i];
        } else if constexpr ((S::role >= EXT_ELEMENT_INPUT && S::role <= EXT_GATHERED_INPUT) &&
                             S::passes >> Pass & 1) {
          v.of_element(value) = unpack<S>(of(value).packs[j], i);
        }
      });
      v.column = start_of(column) + offset_in_pack<C>(i);
      run_stage(typename C::program{}, pass<Pass>{}, real{}, v);
      each_result<Pass>(EXT_SLOT_ {
        if constexpr (adds_products<decltype(value)>) {
          of(value).terms[i] = v.element_reals[value.index];
          of(value).factors[i] = v.factors[value.index];
        } else {
          of(value).terms[i] = v.of_element(value);
        }
      });
    }
    each_result<Pass>(EXT_SLOT_ { finish_pack(value, j); });
  }

  template <int Pass, class F>
  __device__ __forceinline__ void each_result(F f) {
    each<C>(EXT_SLOT_ {
      using S = decltype(value);
      if constexpr ((S::reduces || S::role >= EXT_ELEMENT_OUTPUT) && S::passes >> Pass & 1)
        f(value);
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
  __device__ __forceinline__ void run_tiles() {
    each_total<Pass>([](auto, auto &running) { running = running.empty(); });
    go_to_tile(Pass, 0);
#pragma unroll 1
    for (int step = 1;; step++) {
#pragma unroll
      for (int j = 0; j < K; j++) {
        if (column_of(j) >= end) break;
        run_pack<Pass>(j);
      }
      if (step >= tiles()) break;
      go_to_tile(Pass, step);
      const bool leads_on = step + 1 == tiles() && only_pass() < 0;  // the next pass starts on it
      load((leads_on ? 3 : 1) << Pass, true);
    }
  }

  template <int Pass>
  __device__ __forceinline__ void merge_lanes(int lanes) {
    if (lanes >= 32) return each_total<Pass>([](auto, auto &running) { running.merge_warp(); });
#pragma unroll
    for (int distance = 1; distance < 32 / 2; distance *= 2) {
      if (distance >= lanes) break;
      each_total<Pass>([&](auto, auto &running) { running.exchange(distance); });
    }
  }

  // Each warp leaves its totals in the shared memory of every block that works on the row. Two sets
  // of cells take turns, so that one barrier is enough.
  template <int Pass>
  __device__ __forceinline__ const cell *publish() {
    const int lane = threadIdx.x % 32;
    cell *cells = shared + (2 * threadIdx.y + (exchanges & 1)) * args.cells * C::reduction_count;
    cell *own = cells + threadIdx.x / 32;
    if (args.cluster == 1) {
      each_total<Pass>([&](auto value, auto &running) {
        if (lane == 0) running.put(own + value.cell * args.cells);
      });
      if (Sums) {  // whose groups go through many rows, each at its own pace
        asm volatile("barrier.sync %0, %1;" ::"r"(1 + threadIdx.y), "r"(blockDim.x) : "memory");
      } else {
        __syncthreads();
      }
    } else {
      int reductions = 0;
      each_total<Pass>([&](auto, auto &) { reductions++; });
      cluster_link::expect(exchanges, reductions * args.cells);
      each_total<Pass>([&](auto value, auto &running) {
        if (lane < args.cluster)
          cluster_link::send(exchanges, lane, own + value.cell * args.cells + part * args.warps,
                             running.as_cell());
      });
      cluster_link::wait(exchanges);
    }
    exchanges++;
    return cells;
  }

  // Gives every lane the totals of `count` cells for each reduction. It loads `AtOnce` of them
  // before it waits.
  template <int Pass, int AtOnce = 1>
  __device__ __forceinline__ void gather(const cell *cells, int count, int lanes) {
    const auto cell_at = [&](auto value, auto &running, int at) {
      return at < count ? running.from(cells + value.cell * count + at) : running.empty();
    };
    int at = threadIdx.x & (lanes - 1);
    each_total<Pass>([&](auto value, auto &running) { running = cell_at(value, running, at); });
#pragma unroll 1
    for (at += 32; at < count; at += 32 * AtOnce) {
#pragma unroll
      for (int i = 0; i < AtOnce; i++)
        each_total<Pass>([&](auto value, auto &running) {
          running.merge(cell_at(value, running, at + 32 * i));
        });
    }
    merge_lanes<Pass>(lanes);
  }

  // True if all the rows that exchange totals together can do without the pass. One that goes
  // through tiles must run, as it loads the next pass's first.
  template <int Pass>
  __device__ __forceinline__ bool skips_pass() {
    bool skips = false;
    each<C>(EXT_SLOT_ {
      if constexpr (decltype(value)::role == EXT_ROW_WANTS_PASS && decltype(value)::entry == Pass) {
        const bool own = (v.exists && v.of_row(value) != 0) || only_pass() >= 0 || tiles() > 1;
        skips = !__any_sync(~0U, args.cells > 1 ? __syncthreads_or(own) : own);
        if (skips) v.of_row(value) = 0;  // as it is already, but now the compiler knows
      }
    });
    return skips;
  }

  // Runs the stages from row stage `Pass` on. False if it left the row to a later launch.
  template <int Pass>
  __device__ __forceinline__ bool run_from() {
    run_stage(typename C::program{}, row_stage<Pass>{}, real{}, v);
    if constexpr (Pass == C::pass_count) {
      return true;
    } else if constexpr (!(C::facts.optional_passes >> Pass & 1)) {
      return run_pass<Pass>() && run_from<Pass + 1>();
    } else {
      if (skips_pass<Pass>()) {
        each_total<Pass>([&](auto value, auto &) { v.of_row(value) = 0; });
        // A plain kernel gets a second copy of the later stages, in which those zeros fold away.
        if constexpr (Plain) return run_from<Pass + 1>();
      } else if (!run_pass<Pass>()) {
        return false;
      }
      return run_from<Pass + 1>();
    }
  }

  // False if it left the row to a later launch.
  template <int Pass>
  __device__ __forceinline__ bool run_pass() {
    const bool runs = Pass >= only_pass();
    if (runs) run_tiles<Pass>();
    if constexpr (C::reducing_passes >> Pass & 1) {
      const auto of_parts = [&] {
        return args.totals + (segment * args.shape[0] + row) * C::reduction_count * args.parts;
      };
      if (!runs) {
        gather<Pass, Sums ? 4 : 1>(of_parts(), args.parts, 32);
      } else {
        merge_lanes<Pass>(blockDim.x);
        if (args.cells > 1) gather<Pass>(publish<Pass>(), args.cells, args.cell_lanes);
      }
      if (Pass == only_pass()) {
        each_total<Pass>([&](auto value, auto &running) {
          if (threadIdx.x == 0) running.put(of_parts() + value.cell * args.parts + part);
        });
        return false;
      }
      each_total<Pass>([&](auto value, auto &running) {
        using S = decltype(value);
        v.of_row(value) = running.value;
        if constexpr (S::role == EXT_ROW_ARGMAX) running.extra = args.width ? running.extra : 0;
        if constexpr (S::role >= EXT_ROW_ARGMAX) v.of_row(slot<C, S::index + 1>{}) = running.extra;
      });
    }
    return true;
  }

  // A group that is past the last row goes on with no elements, as the others in its warp or block
  // need it for their exchanges.
  __device__ __forceinline__ void run_row(bool is_first) {
    const auto rows_left = segment_rows() - row - int(threadIdx.y);
    v.exists = rows_left > 0;
    end = v.exists ? part_end : INT32_MIN;
    // The empty asm says that `origin` changes with the row. Otherwise the compiler would work out
    // every element's column once, and spend registers to keep them all.
    if (Sums) asm("" : "+l"(v.origin) : "r"(int(row)));
    // The same for `last`, from which it would work out every pack's address.
    if (is_in_pieces) asm("" : "+r"(last) : "r"(int(row)));
    go_to_tile(max(only_pass(), 0), 0);
    // The first pass loads its own inputs, whatever else it does.
    const uint32_t loaded =
        !C::reducing_passes ? ~0U : args.loaded_first | (shape::splits_launches ? 0 : 1);
    load(loaded, is_first || tiles() > 1);
    each<C>(EXT_SLOT_ {
      using S = decltype(value);
      if constexpr (S::role == EXT_ROW_INPUT)
        v.of_row(value) =
            v.exists ? load_one<typename S::carrier>(args.operands[S::index], v.addresses[S::index])
                     : 0;
    });
    if (!shape::takes_many_rows && C::facts.column_bytes > 0) prefetch_weights();
    if (Sums && args.prefetches && rows_left > decltype(row)(args.row_step)) prefetch_next_row();

    if (!run_from<0>() || !v.exists || threadIdx.x != (C::team ? turns.turn : 0) || part != 0)
      return;
    each<C>(EXT_SLOT_ {
      using S = decltype(value);
      if constexpr (S::role == EXT_ROW_OUTPUT && C::team) {
        turns.output(value) = v.of_row(value);
      } else if constexpr (S::role == EXT_ROW_OUTPUT) {
        if (args.operands[S::index].is_present)
          store_one(args.operands[S::index], v.addresses[S::index], v.of_row(value));
      }
    });
  }

  // Adds up the groups' sums of one output, in shared memory, and writes the block's partial sums.
  template <class Slot>
  __device__ __forceinline__ void write_sums(Slot value) {
    const operand &o = args.operands[Slot::index];
    const int id = threadIdx.y * blockDim.x + threadIdx.x, threads = blockDim.x * blockDim.y;
    const int span = K * N * blockDim.x;
    real *staged = reinterpret_cast<real *>(shared);
    int *shifts = reinterpret_cast<int *>(staged + span * blockDim.y);
    __syncthreads();
#pragma unroll
    for (int j = 0; j < K; j++) {
      const uint32_t mask = column_of(j) < part_end ? mask_of(column_of(j)) : 0;
      real sums[N];
#pragma unroll
      for (int i = 0; i < N; i++) sums[i] = mask >> i & 1 ? of(value).sums[j][i] : 0;
      pack<real, N>::from(sums).store(staged + threadIdx.y * span + threadIdx.x * N + column_of(j));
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
    const int64_t start = int64_t{part} * args.part_length;
    const int own_end = ext_max(ext_min(args.width - start, args.part_length - shifts[0]), -N);
    for (int column = id - (part ? shifts[0] : 0); column < own_end; column += threads) {
      real sum = 0;
      for (int group = 0; group < blockDim.y; group++)
        sum += staged[group * span + column + (is_ragged ? shifts[group] : 0)];
      to[block_row * args.width + start + column] = sum;
    }
  }

  __device__ __forceinline__ void find_plain_columns() {
    chunk = loop::divide(blockIdx.x, args.by_parts);
    part = blockIdx.x - chunk * args.parts;
    segment = blockIdx.z * gridDim.y + blockIdx.y;
    row = chunk * blockDim.y;
    const int start = part * args.part_length;
    v.locate_piece(row + threadIdx.y, uint32_t(start) / C::piece + first_piece());
    begin = 0;
    row_end = part_end = min(args.short_width - start, args.part_length) - first_column();
  }

  __device__ __forceinline__ void find_columns() {
    const uint32_t block = loop::divide(blockIdx.x, args.by_parts);
    part = blockIdx.x - block * args.parts;
    segment = loop::divide(block, args.by_chunks);
    chunk = block - segment * args.chunks;
    row = int64_t{chunk} * blockDim.y;
    v.locate_row(segment, row + threadIdx.y);
    each<C>(EXT_SLOT_ {
      using S = decltype(value);
      if constexpr (is_ragged && S::role >= EXT_ELEMENT_INPUT) {
        if (args.leader == S::index)
          shift = elements_before<typename S::element>(v.addresses[S::index]) % N;
      }
    });
    const int first = first_column() - shift;  // in the part
    const int64_t start = int64_t{part} * args.part_length;
    v.go_along(start + first);
    begin = (part ? -2 * N : 0) - first;
    row_end = int(ext_max(ext_min(args.width - start, args.part_length + 2 * N), -N)) - first;
    part_end = min(row_end, args.part_length - shift - first);
  }

  __device__ __forceinline__ void run() {
    if (C::reducing_passes && args.cluster > 1) cluster_link::open();
    Plain ? find_plain_columns() : find_columns();
    each<C>(EXT_SLOT_ {
      using S = decltype(value);
      using carrier = typename S::carrier;
      [[maybe_unused]] const operand &o = args.operands[S::index];
      if constexpr (S::role == EXT_ROW_CONSTANT)
        v.of_row(value) = S::dtype ? carrier(S::dtype) : from_bits<carrier>(o.bits);
      if constexpr (S::role == EXT_ELEMENT_UNIFORM) of(value).seed = seed_of(o);
      if constexpr (Sums && S::may_sum) {
#pragma unroll
        for (int i = 0; i < K * N; i++) of(value).sums[i / N][i % N] = 0;
      }
    });
    if constexpr (C::gathers) start_gather();
#pragma unroll 1
    for (bool is_first = true;; is_first = false) {
      run_row(is_first);
      if (!shape::takes_many_rows || (row += args.row_step) >= segment_rows()) break;
      v.go_to_next_row();
      turns.turn++;
    }
    if constexpr (C::team > 0) {
      if (part == 0) turns.store_outputs(v, chunk);
    }
    if (only_pass() >= 0 && only_pass() != C::pass_count - 1) return;
    each<C>(EXT_SLOT_ {
      if constexpr (Sums && decltype(value)::may_sum) {
        if (args.operands[value.index].sums) write_sums(value);
      }
    });
  }
};

#undef EXT_SLOT_

template <class C, bool Plain, bool Sums>
__global__ void __maxnreg__((variant<C, Plain, Sums>::registers))
    kernel(const __grid_constant__ arguments<C> args) {
  extern __shared__ cell shared[];
  thread<C, Plain, Sums> own{args, shared, stage_values<C>(args)};
  own.run();
  if (C::team && blockIdx.x + 1 == gridDim.x) detail::wait_for_previous_kernel();
}

}  // namespace ext::rows

#endif
