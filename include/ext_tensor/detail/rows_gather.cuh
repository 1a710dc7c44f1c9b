// Internal: the gather in front of a row kernel; see gather.h.
//
// A gather loads several packs for each that it holds, so a load must cost next to nothing. Its
// lanes therefore work in *teams*. Each team has a stretch of the row, in which one address serves
// many of a lane's loads.
//
// Each table's row may be misaligned in its own way, and then no shift suits them all. A pack is
// instead made of small *pieces*, which the team's lanes take in turn:
//
//   columns   | a a b b c c | a a b b c c |      A team of three lanes, a to c. Each has a pack of
//                                                four elements, in two pieces.
//
// No load has a test. A pack that would pass the row's end moves back by whole pieces, and what it
// then repeats is neither summed nor stored.
#ifndef EXT_TENSOR_DETAIL_ROWS_GATHER_CUH
#define EXT_TENSOR_DETAIL_ROWS_GATHER_CUH

#include <ext_tensor/detail/pointwise_access.cuh>
#include <ext_tensor/detail/rows_values.cuh>

namespace ext::rows {

// A compiled program with another layout, in which a lane holds `Packs` packs. With no teams, the
// rest of the layout is as for any program.
template <class C, int Piece, int Pieces, int Team, int Packs>
struct in_teams : C {
  static constexpr int N = Piece * Pieces, piece = Piece, team = Team, team_packs = Packs;
};

// A pack whose pieces each keep registers of their own, as joining them would take instructions.
template <class T, class C>
struct pieces {
  pack<T, C::piece> at[C::N / C::piece];

  __device__ T raw(int i) const { return at[i / C::piece].raw(i % C::piece); }
  __device__ computing<T> get(int i) const { return at[i / C::piece].get(i % C::piece); }

  template <bool IsConstant>
  __device__ __forceinline__ static pieces load(const T *first) {
    if (IsConstant) asm("" : "+l"(first));  // or nvcc works the address out again for each piece
    pieces loaded;
#pragma unroll
    for (int i = 0; i < C::N; i += C::piece) {
      const T *from = first + offset_in_pack<C>(i);
      loaded.at[i / C::piece] =
          IsConstant ? load_constant<T, C::piece>(from) : pack<T, C::piece>::load(from);
    }
    return loaded;
  }
};

// Stores the elements that have a bit in `mask`. It streams them, which leaves L2 to the tables.
template <class C, class T>
__device__ __forceinline__ void store_pieces(T *to, const pack<T, C::N> &values, uint32_t mask) {
#pragma unroll
  for (int i = 0; i < C::N; i += C::piece) {
    pack<T, C::piece> one;
    memcpy(&one, reinterpret_cast<const T *>(&values) + i, sizeof one);
    if (mask >> i & 1) one.store_streaming(to + offset_in_pack<C>(i));
  }
}

// The last column at which a lane's pack may start, if the row has `room` from its first on.
template <class C>
__device__ int last_start(int room) {
  if (C::piece == C::N) return room - C::N;
  return ((room - 1) & -(C::team * C::piece)) - offset_in_pack<C>(C::N - C::piece);
}

static __device__ __noinline__ void report_bad_id(const ext_gather &gather, uint64_t row) {
  const int64_t outer = row / gather.inner_size, inner = row % gather.inner_size;
  int k = 0;
  while (k + 1 < gather.count &&
         ext_gather_has_row(&gather.tables[k], ext_gather_id(&gather.tables[k], outer, inner)))
    k++;
  report(gather.sink, ext_gather_bad_id_(&gather, k, outer, inner));
}

// A row's loads must wait for its ids. So in a plain kernel a group takes several rows, and at the
// start its lanes each load the ids of one.
struct early_ids {
  static constexpr int most_rows = 8;  // no team has fewer lanes
  static constexpr uint32_t bad = UINT32_MAX;

  uint32_t ids[gather_argument::short_count];  // the first is `bad` if any is

  __device__ __forceinline__ static early_ids of_row(const gather_argument &gather, uint32_t row) {
    const uint32_t outer = loop::divide(row, gather.by_inner_size),
                   inner = row - outer * uint32_t(gather.inner_size);
    early_ids found;
    bool is_valid = true;
#pragma unroll
    for (int k = 0; k < gather.short_count; k++) {
      const short_table &table = gather.firsts[k];
      const uint32_t *id = table.ids + (outer * table.outer_step + inner * table.inner_step);
      found.ids[k] = __ldg(id);
      is_valid &= (found.ids[k] < table.rows) & ((table.has_int64_ids ? __ldg(id + 1) : 0) == 0);
    }
    if (!is_valid) found.ids[0] = bad;
    return found;
  }

  // Those of the group's row number `turn`. The whole warp must call it.
  __device__ __forceinline__ early_ids in_turn(int turn) const {
    early_ids shared;
#pragma unroll
    for (int k = 0; k < gather_argument::short_count; k++)
      shared.ids[k] = __shfl_sync(~0U, ids[k], turn, most_rows);
    return shared;
  }
};

// A group's way through its rows in a plain kernel. Each of its first lanes has one of them as its
// *own*: it loads that row's ids at the start, and keeps its outputs to the end, when the group
// stores them together.
template <class C>
struct gather_turns {
  static constexpr int gathered = C::facts.gathered, room = C::team ? C::count : 1;

  int turn = 0;  // how many rows the group has done
  early_ids ids;
  typename C::real real_outputs[room];
  int64_t integer_outputs[room];

  __device__ static uint32_t own_turn() { return threadIdx.x % early_ids::most_rows; }

  __device__ static int64_t own_row(const geometry &g, uint32_t chunk) {
    return chunk * blockDim.y + threadIdx.y + own_turn() * g.row_step;
  }

  template <class Slot>
  __device__ auto &output(Slot) {
    if constexpr (Slot::is_integer) {
      return integer_outputs[Slot::index];
    } else {
      return real_outputs[Slot::index];
    }
  }

  __device__ __forceinline__ void load_ids(const stage_values<C> &v, uint32_t chunk) {
    const uint32_t number = v.indices[gathered] + own_turn() * v.args.operands[gathered].jump;
    ids = early_ids::of_row(v.args.gather, own_row(v.args, chunk) < v.args.short_rows ? number : 0);
  }

  __device__ __forceinline__ void store_outputs(const stage_values<C> &v, uint32_t chunk) {
    const int64_t row = own_row(v.args, chunk);
    if (threadIdx.x >= early_ids::most_rows || row >= v.args.short_rows) return;
    each<C>([&](auto value) {
      if constexpr (decltype(value)::role == EXT_ROW_OUTPUT) {
        const operand &o = v.args.operands[value.index];
        if (o.is_present)
          store_one(o, static_cast<char *>(o.data) + v.offset_of_piece(value, row, 0),
                    output(value));
      }
    });
  }
};

// Makes one thread's K packs of a gathered row.
template <class C, int K>
class gatherer {
  using real = typename C::real;
  using T = element_of<C::dtypes[C::facts.gathered]>;
  static constexpr int N = C::N;
  static constexpr bool is_plain = C::team > 0;
  using index = std::conditional_t<is_plain, uint32_t, uint64_t>;

  const gather_argument &gather;
  index row, starts[K];  // the second has the packs' columns
  real sums[K][N];

 public:
  // `column_of(j)` says where pack j starts.
  template <class F>
  __device__ gatherer(const gather_argument &gather, index row, F column_of)
      : gather(gather), row(row) {
#pragma unroll
    for (int j = 0; j < K; j++) starts[j] = column_of(j);
  }

  // Adds up the tables' rows, in their order. A bad id is reported, and gives NaN.
  __device__ __forceinline__ void add_up(const early_ids &early, pack<real, N> (&packs)[K]) {
    if (__builtin_expect(!add_all(early), 0)) {
      report_bad_id(gather, row);
#pragma unroll
      for (int i = 0; i < K * N; i++) sums[i / N][i % N] = NAN;
    }
#pragma unroll
    for (int j = 0; j < K; j++) packs[j] = pack<real, N>::from(sums[j]);
  }

 private:
  // These two give false if a table has no row for its id.
  __device__ __forceinline__ bool add_all(const early_ids &early) {
    if constexpr (is_plain) {
      if (early.ids[0] == early.bad) return false;
      const auto row_of = [&](int k) {
        const short_table &table = gather.firsts[k];
        return table.data + uint64_t{early.ids[k]} * table.row_bytes;
      };
      if (gather.count > 2) {
        add_rows<true>({row_of(0), row_of(1), row_of(2)});
        if (gather.count > 3) add_rows<false>({row_of(3)});
      } else {
        gather.count == 2 ? add_rows<true>({row_of(0), row_of(1)}) : add_rows<true>({row_of(0)});
      }
    } else if (!add_table<true>(0)) {
      return false;
    }
#pragma unroll 1
    for (int k = is_plain ? gather.short_count : 1; k < gather.count; k++) {
      if (!add_table<false>(k)) return false;
    }
    return true;
  }

  template <bool IsFirst>
  __device__ __forceinline__ bool add_table(int k) {
    const ext_gather_table &table = gather.tables[k];
    const index outer =
        is_plain ? loop::divide(row, gather.by_inner_size) : row / gather.inner_size;
    const int64_t id = ext_gather_id(&table, outer, row - outer * index(gather.inner_size));
    if (!ext_gather_has_row(&table, id)) return false;
    if (is_plain || gather.width > 0)
      add_rows<IsFirst>(
          {static_cast<const char *>(table.data) + id * table.row_stride * sizeof(T)});
    return true;
  }

  // All the rows' loads are made before any is waited for.
  template <bool AreFirst, int Count>
  __device__ __forceinline__ void add_rows(const char *const (&rows)[Count]) {
    pieces<T, C> loaded[Count][K];
#pragma unroll
    for (int k = 0; k < Count; k++) {
#pragma unroll
      for (int j = 0; j < K; j++)
        loaded[k][j] =
            pieces<T, C>::template load<true>(reinterpret_cast<const T *>(rows[k]) + starts[j]);
    }
#pragma unroll
    for (int k = 0; k < Count; k++) {
#pragma unroll
      for (int i = 0; i < K * N; i++) {
        const real next = loaded[k][i / N].get(i % N);
        sums[i / N][i % N] = AreFirst && k == 0 ? next : sums[i / N][i % N] + next;
      }
    }
  }
};

// Sets what a plain kernel reads of a gather. False if that would not fit, or if the rows are not
// aligned pieces of that many elements.
inline bool shorten(gather_argument &gather, int piece) {
  const auto is_short = [](int64_t n) { return n >= 0 && n <= INT32_MAX; };
  const int size = size_of(gather.dtype);
  if (!is_short(gather.outer_size * gather.inner_size)) return false;
  gather.by_inner_size = ext_loop_divisor_of(gather.inner_size);
  for (int k = 0; k < ext_max(gather.count, gather.short_count); k++) {
    const ext_gather_table &t = gather.tables[ext_min(k, gather.count - 1)];
    if ((reinterpret_cast<uintptr_t>(t.data) | t.row_stride * size) % (piece * size)) return false;
    if (k >= gather.short_count) continue;
    const int words = size_of(t.ids_dtype) / 4;
    const int64_t outer_step = t.outer_stride * words, inner_step = t.inner_stride * words;
    if (!is_short(t.rows) || !is_short(t.row_stride * size) ||
        !is_short((gather.outer_size - 1) * outer_step) ||
        !is_short((gather.inner_size - 1) * inner_step))
      return false;
    gather.firsts[k] = {static_cast<const char *>(t.data),
                        static_cast<const uint32_t *>(t.ids),
                        uint32_t(t.rows),
                        uint32_t(t.row_stride * size),
                        uint32_t(outer_step),
                        uint32_t(inner_step),
                        words == 2};
  }
  return true;
}

}  // namespace ext::rows

#endif
