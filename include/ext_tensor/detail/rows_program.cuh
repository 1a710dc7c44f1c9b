// Internal: what is known of a row program when its kernel is compiled, and what a launch passes.
#ifndef EXT_TENSOR_DETAIL_ROWS_PROGRAM_CUH
#define EXT_TENSOR_DETAIL_ROWS_PROGRAM_CUH

#include <ext_tensor/pointwise_loop.h>
#include <ext_tensor/rows.h>
#include <ext_tensor/rows_math.h>

#include <utility>

namespace ext::rows {

template <int Number>
struct row_stage {};
template <int Number>
struct pass {};

// A stage that the program leaves out.
template <class Program, class Stage, class Real, class Values>
__device__ void run_stage(Program, Stage, Real, Values &) {}

template <int Size>
using word_of = std::conditional_t<
    Size == 1, uint8_t,
    std::conditional_t<Size == 2, uint16_t, std::conditional_t<Size == 4, uint32_t, uint64_t>>>;

constexpr int size_of(ext_dtype dtype) {
  constexpr int sizes[] = {1, 1, 1, 2, 4, 8, 1, 2, 4, 8, 1, 1, 2, 2, 4, 8};
  return sizes[dtype];
}

// The C type of a float dtype, or else just its bits.
template <ext_dtype D, class T = void, class... Others>
struct typed {
  using type = std::conditional_t<dtype_of<T> == D, T, typename typed<D, Others...>::type>;
};
template <ext_dtype D>
struct typed<D> {
  using type = word_of<size_of(D)>;
};
template <ext_dtype D>
using element_of = typename typed<D, ext_float8_e4m3fn, ext_float8_e5m2, ext_float16, ext_bfloat16,
                                  float, double>::type;

constexpr bool is_reduction(ext_row_role role) {
  return role >= EXT_ROW_SUM && role <= EXT_ROW_LOGSUMEXP;
}

// The sums and bit sets over a program's values from which its kernels take their shape.
struct survey {
  uint32_t passes = 0, reducing_passes = 0, optional_passes = 0;
  bool stores_elements = false;
  int gathered = -1;  // the value that is, if any
  int widest = 2;     // bytes in an element of a tensor that is read or written once
  int element_bytes = 0, column_bytes = 0;  // of one element of each input of those two kinds
  int column_sums = 0, broadcast_sums = 0, reductions = 0, draws = 0, row_inputs = 0;

  template <size_t Count>
  constexpr survey(const ext_row_value (&values)[Count], const ext_dtype *dtypes) {
    for (size_t k = 0; k < Count; k++) {
      const ext_row_role role = values[k].role;
      const int size = values[k].passes ? size_of(dtypes[k]) : 0;
      passes |= values[k].passes;
      reducing_passes |= is_reduction(role) ? values[k].passes : 0;
      optional_passes |= role == EXT_ROW_WANTS_PASS ? 1U << values[k].entry : 0;
      stores_elements |= role == EXT_ELEMENT_OUTPUT || role == EXT_BROADCAST_OUTPUT;
      reductions += is_reduction(role);
      row_inputs += role == EXT_ROW_INPUT;
      draws += role == EXT_ELEMENT_UNIFORM;
      column_sums += role == EXT_COLUMN_OUTPUT;
      broadcast_sums += role == EXT_BROADCAST_OUTPUT;
      element_bytes += role == EXT_ELEMENT_INPUT ? size : 0;
      if (role == EXT_GATHERED_INPUT) gathered = k;
      column_bytes += role == EXT_COLUMN_INPUT ? size : 0;
      const bool streams = role == EXT_ELEMENT_INPUT || role == EXT_GATHERED_INPUT ||
                           role == EXT_ELEMENT_OUTPUT || role == EXT_BROADCAST_OUTPUT;
      if (streams && size > widest) widest = size;
    }
  }
};

// A program with its dtypes.
template <class Program, class Real, ext_dtype... Dtypes>
struct compiled {
  using program = Program;
  using real = Real;
  static constexpr int count = sizeof Program::values / sizeof(ext_row_value);
  static constexpr ext_dtype dtypes[count] = {Dtypes...};
  static constexpr survey facts{Program::values, dtypes};

  static constexpr int pass_count = facts.passes ? 32 - __builtin_clz(facts.passes) : 0;
  static constexpr uint32_t reducing_passes = facts.reducing_passes;
  static constexpr int reduction_count = facts.reductions;
  static constexpr bool gathers = facts.gathered >= 0;
  static constexpr bool always_sums = facts.column_sums > 0;
  static constexpr int sum_count = facts.column_sums + facts.broadcast_sums;
  static constexpr bool is_coarse = sizeof(Real) == 4 && facts.widest == 2;

  // Elements in a pack, which is 16 bytes of the widest tensor. Doubles go singly: eight bytes are
  // enough to fill the bus, and are always aligned.
  static constexpr int N = sizeof(Real) == 8 || facts.widest == 8 ? 1 : 16 / facts.widest;

  // A pack is one piece of memory, and a launch says how many lanes lie side by side. Only a gather
  // has other layouts; see `in_teams` in rows_gather.cuh.
  static constexpr int piece = N, team = 0, team_packs = 0;
};

// The column of a pack's element `i`, counted from its first.
template <class C>
__device__ constexpr int offset_in_pack(int i) {
  return C::piece == C::N ? i : i / C::piece * C::piece * C::team + i % C::piece;
}

// One of a compiled program's kernels. A *plain* one takes rows of whole, aligned pieces, which it
// finds with 32-bit arithmetic; the other takes any. With `Sums` it keeps the sums of columns.
template <class C, bool Plain, bool Sums>
struct variant {
  // In a block. Each lane may then have 255 registers, or 128.
  static constexpr int max_lanes = Sums ? 256 : 512;

  static constexpr bool takes_many_rows = Sums || C::team;
  static constexpr bool takes_tiles =
      !Sums && !C::team && (C::reducing_passes || C::facts.row_inputs > 1);
  static constexpr bool splits_launches = C::reducing_passes && (Sums || !Plain);

  // What a thread keeps for a column from one row to the next: its weights and its sums.
  static constexpr int kept_bytes =
      Sums ? C::facts.column_bytes + C::sum_count * int{sizeof(typename C::real)} : 0;
  static constexpr int words_per_pack = (C::N * (C::facts.element_bytes + kept_bytes) + 3) / 4;

  // Starting and ending a row costs a thread 200 instructions or more, and a kernel falls behind
  // memory above about 25 for each element. To spread that cost, a thread takes up to 32 elements
  // of a row that has reductions, or eight packs if it has only one input to hold.
  static constexpr bool takes_eight = C::reducing_passes && !Sums && words_per_pack <= 4;

  // Packs that a thread holds at once. The code for each is written out, and is long in a ragged
  // kernel. So that holds four at most, and takes eight as two tiles.
  static constexpr int K = [] {
    const int most = Plain || C::N == 1 ? 8 : 4, most_words = Sums ? 176 : 48;
    int packs = takes_eight ? 8 : C::reducing_passes ? 32 / C::N : Sums ? 16 / C::N : 4;
    while (packs > most || (packs > 1 && packs * words_per_pack > most_words)) packs /= 2;
    return C::team ? C::team_packs : packs;
  }();
  static constexpr int usual_tiles = takes_eight && !C::team ? 8 / K : 1;

  // Left alone, ptxas takes so many more that few threads fit on a multiprocessor. Each step is the
  // most with which one more block of 128 threads does.
  static constexpr int registers = [] {
    const int of_weights = C::N * C::facts.column_bytes / 4;  // a pack of each
    const int base = Sums ? 46 : Plain && C::reducing_passes ? 28 + of_weights : 36;
    const int of_totals = C::reduction_count > 2 ? 4 * (C::reduction_count - 2) : 0;
    const int others = base + of_totals + (Plain ? 0 : 10) + 2 * C::facts.draws * C::N;
    int wanted = K * words_per_pack + others * int{sizeof(typename C::real) / 4};
    if constexpr (C::gathers) {  // which needs most while it waits for three tables' packs
      const int size = size_of(C::dtypes[C::facts.gathered]);
      const int words = C::N / C::piece * ((C::piece * size + 3) / 4);
      wanted = K * (3 * words + words_per_pack) + (Plain ? 32 : 60) + of_totals / 2;
    }
    for (int step : {56, 64, 72, 80, 96, 128, 168}) {
      if (wanted <= step && (Sums || step <= 128)) return step;
    }
    return Sums ? 255 : 128;
  }();
};

// One of a compiled program's values.
template <class C, int Index>
struct slot {
  static constexpr int index = Index;
  static constexpr ext_row_role role = C::program::values[Index].role;
  static constexpr uint32_t passes = C::program::values[Index].passes;
  static constexpr bool is_integer = C::program::values[Index].is_integer;
  static constexpr int entry = C::program::values[Index].entry;
  static constexpr ext_dtype dtype = C::dtypes[Index];
  static constexpr bool reduces = is_reduction(role);
  static constexpr bool may_sum = role == EXT_BROADCAST_OUTPUT || role == EXT_COLUMN_OUTPUT;
  static constexpr bool is_column = role == EXT_COLUMN_INPUT || role == EXT_COLUMN_OUTPUT;
  using carrier = std::conditional_t<is_integer, int64_t, typename C::real>;
  using element =
      std::conditional_t<role == EXT_GATHERED_INPUT, carrier, element_of<dtype>>;  // as it is held

  // Its place among the program's reductions.
  static constexpr int cell = [] {
    int before = 0;
    for (int k = 0; k < Index; k++) before += is_reduction(C::program::values[k].role);
    return before;
  }();
};

template <class C, class F, int... Indices>
__device__ __forceinline__ void each_of(F &&f, std::integer_sequence<int, Indices...>) {
  (f(slot<C, Indices>{}), ...);
}

// Calls `f` with each slot.
template <class C, class F>
__device__ __forceinline__ void each(F &&f) {
  each_of<C>(f, std::make_integer_sequence<int, C::count>{});
}

// An ext_row_operand with its step and strides in bytes. A uniform's still count its index.
struct operand : ext_row_operand {
  int64_t jump;                  // from one of a thread's rows to its next
  const char *lowest, *highest;  // a thread's packs lie in the tensor if the first is between these

  // Whether it has data, has one value along the whole row, and has a jump. A kernel tests these
  // ints more quickly than the 64-bit fields that they stand for.
  int is_present, is_spread, moves;

  // For a plain kernel: the strides, and the step from piece to piece, in a unit that divides them
  // all.
  uint32_t unit, piece_step, short_strides[3];
};

// Room for any reduction's running result, as threads hand it to one another.
struct alignas(16) cell {
  uint64_t words[2];
};

// How a launch deals out its work. A block has `blockDim.y` groups of `blockDim.x` lanes. A group
// takes one part of a row, and the same part of every (chunks * groups)-th row after it in its
// segment.
//
//   a part:  | tile 0                            | tile 1                            |
//   a tile:  | pack 0 of each lane | pack 1 of each lane | ... K of those
struct geometry {
  int64_t width, shape[EXT_ROW_DIMS];
  int ndim;
  uint32_t parts, chunks;
  ext_loop_divisor by_parts, by_chunks;
  int64_t row_step;  // chunks * groups
  int part_length, tiles;
  int short_width, short_rows;  // for a plain kernel: the width, and shape[0]
  int leader;                   // the value whose packs are to be aligned, where rows are not

  int cluster;            // blocks that share a row through shared memory; else 1
  int warps;              // on a part
  int cells;              // that they leave for each reduction: warps * cluster
  int cell_lanes;         // the power of two from that on, up to 32
  int only_pass;          // if parts meet in `totals`, between launches; else -1
  uint32_t loaded_first;  // the passes whose inputs are loaded at the start
  cell *totals;           // [row, reduction, part]
  bool prefetches;        // a thread asks L2 for its next row
};

// A table and its ids, in the 32-bit numbers of a plain kernel.
struct short_table {
  const char *data;
  const uint32_t *ids;  // an int64 is two of these, the low one first
  uint32_t rows, row_bytes, outer_step, inner_step, has_int64_ids;
};

struct gather_argument : ext_gather {
  static constexpr int short_count = 4;  // BERT has three tables, and ERNIE four

  // For a plain kernel. Where there are fewer tables, the last is repeated.
  short_table firsts[short_count];
  ext_loop_divisor by_inner_size;
};

template <class C>
struct arguments : geometry {
  ext_fault_sink sink;
  operand operands[C::count];
  std::conditional_t<C::gathers, gather_argument, bool> gather;
};

}  // namespace ext::rows

#endif
