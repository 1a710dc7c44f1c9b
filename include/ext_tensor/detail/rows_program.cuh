// Internal: what is known of a row program when its kernel is compiled, and what a launch passes.
#ifndef EXT_TENSOR_DETAIL_ROWS_PROGRAM_CUH
#define EXT_TENSOR_DETAIL_ROWS_PROGRAM_CUH

#include <ext_tensor/pointwise_loop.h>
#include <ext_tensor/rows.h>
#include <ext_tensor/rows_math.h>

#include <utility>

namespace ext::rows {

constexpr int max_threads = 512;  // in a block, which leaves each up to 128 registers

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
  uint32_t passes = 0, reducing_passes = 0;
  int widest = 2;      // bytes in an element of a tensor that is read or written once
  int held_bytes = 0;  // of one element of each input that stays in registers
  int column_sums = 0, broadcast_sums = 0, reductions = 0;

  template <size_t Count>
  constexpr survey(const ext_row_value (&values)[Count], const ext_dtype *dtypes) {
    for (size_t k = 0; k < Count; k++) {
      const ext_row_role role = values[k].role;
      passes |= values[k].passes;
      reducing_passes |= is_reduction(role) ? values[k].passes : 0;
      reductions += is_reduction(role);
      column_sums += role == EXT_COLUMN_OUTPUT;
      broadcast_sums += role == EXT_BROADCAST_OUTPUT;
      const bool streams =
          role == EXT_ELEMENT_INPUT || role == EXT_ELEMENT_OUTPUT || role == EXT_BROADCAST_OUTPUT;
      if (streams && size_of(dtypes[k]) > widest) widest = size_of(dtypes[k]);
      if (role == EXT_ELEMENT_INPUT && values[k].passes) held_bytes += size_of(dtypes[k]);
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
  static constexpr bool always_sums = facts.column_sums > 0;
  static constexpr int sum_count = facts.column_sums + facts.broadcast_sums;
  static constexpr bool is_coarse = sizeof(Real) == 4 && facts.widest == 2;

  // Elements in a pack, which is 16 bytes of the widest tensor. Doubles go singly: eight bytes are
  // enough to fill the bus, and are always aligned.
  static constexpr int N = sizeof(Real) == 8 || facts.widest == 8 ? 1 : 16 / facts.widest;

  // Packs that a thread holds. More keep more loads in flight, and leave fewer threads to add up a
  // row, but sums and inputs must stay within about half of its registers.
  template <bool Sums>
  static constexpr int K = [] {
    const int words = N * (facts.held_bytes + (Sums ? sum_count * int{sizeof(Real)} : 0)) / 4;
#ifdef TUNE_K
    if (!Sums) return TUNE_K;
#endif
#ifdef TUNE_KS
    if (Sums) return TUNE_KS * (N == 4 ? 2 : 1);
#endif
    return words * 4 <= (Sums ? 64 : 48) && (!Sums || N <= 4) ? 4 : words * 2 <= 64 ? 2 : 1;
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
  using carrier = std::conditional_t<is_integer, int64_t, typename C::real>;
  using element = element_of<dtype>;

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

struct operand : ext_row_operand {
  int64_t lowest, highest;  // of the offsets at which its rows start
};

// Room for any reduction's running result, as threads hand it to one another.
struct alignas(16) cell {
  uint64_t words[2];
};

// How a launch deals out its work. A block has `blockDim.y` groups of `blockDim.x` lanes. A group
// takes one part of a row, and the same part of every (chunks * groups)-th row after it.
//
//   a part:  | tile 0                            | tile 1                            |
//   a tile:  | pack 0 of each lane | pack 1 of each lane | ... K of those
struct geometry {
  int64_t width, segment_rows, shape[EXT_ROW_DIMS];
  int ndim;
  uint32_t parts, chunks;
  ext_loop_divisor by_parts, by_chunks;
  int part_length, tiles;
  int64_t first_row;  // of this launch, if there are too many rows for one
  int leader;         // the value whose packs are to be aligned, where rows are not
  int leader_shift;   // elements from an aligned address to its first

  int cluster;            // blocks that share a row through shared memory; else 1
  int warps;              // on a part
  int only_pass;          // if parts meet in `totals`, between launches; else -1
  uint32_t loaded_first;  // the passes whose inputs are loaded at the start
  cell *totals;           // [row, reduction, part]
  int prefetch;
};

template <int Count>
struct arguments : geometry {
  ext_fault_sink sink;
  operand operands[Count];
};

}  // namespace ext::rows

#endif
