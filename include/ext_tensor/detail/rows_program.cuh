// Internal: what the GPU code knows of a row program at compile time.
//
// A program's table of values (see rows.h) is a constant. The templates here read it, and work out
// the size of a pack, how many packs a thread holds, and how many registers it may use.
#ifndef EXT_TENSOR_DETAIL_ROWS_PROGRAM_CUH
#define EXT_TENSOR_DETAIL_ROWS_PROGRAM_CUH

#include <ext_tensor/detail/convert.h>
#include <ext_tensor/pointwise_loop.h>
#include <ext_tensor/rows.h>
#include <ext_tensor/rows_math.h>

#include <utility>

namespace ext::rows {

// Tags that select one overload of run_stage. EXT_ROW_STAGE and EXT_ROW_PASS define those
// overloads.
template <int Number>
struct row_stage {};
template <int Number>
struct pass {};

// The overload that is left for a stage that the program does not define.
template <class Definition, class Stage, class Real, class Values>
__device__ void run_stage(Definition, Stage, Real, Values &) {}

// The unsigned integer of `Size` bytes.
template <int Size>
using word_of = std::conditional_t<
    Size == 1, uint8_t,
    std::conditional_t<Size == 2, uint16_t, std::conditional_t<Size == 4, uint32_t, uint64_t>>>;

// In bytes. EXT_NO_DTYPE, which an unused value has, gives 1.
constexpr int size_of(ext_dtype dtype) { return EXT_DTYPES_(EXT_SIZE_IF_) 1; }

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

// Counts and bit sets over a program's values, from which its kernels take their shape.
struct program_summary {
  // A bit for each pass: all of them, those that have a reduction, and those that a row may skip.
  uint32_t passes = 0, reducing_passes = 0, optional_passes = 0;
  bool stores_elements = false;
  int gathered = -1;                        // the number of the EXT_GATHERED_INPUT, if there is one
  int widest_element = 2;                   // in bytes, among the tensors that are `[..., H]`
  int element_bytes = 0, column_bytes = 0;  // one element of each input `[..., H]`, or `[H]`
  int column_sums = 0, broadcast_sums = 0, reductions = 0, uniforms = 0, row_inputs = 0;

  template <size_t Count>
  constexpr program_summary(const ext_row_value (&values)[Count], const ext_dtype *dtypes) {
    for (size_t k = 0; k < Count; k++) {
      const ext_row_role role = values[k].role;
      const int size = values[k].passes ? size_of(dtypes[k]) : 0;
      passes |= values[k].passes;
      reducing_passes |= is_reduction(role) ? values[k].passes : 0;
      optional_passes |= role == EXT_ROW_WANTS_PASS ? 1U << values[k].entry : 0;
      stores_elements |= role == EXT_ELEMENT_OUTPUT || role == EXT_BROADCAST_OUTPUT;
      reductions += is_reduction(role);
      row_inputs += role == EXT_ROW_INPUT;
      uniforms += role == EXT_ELEMENT_UNIFORM;
      column_sums += role == EXT_COLUMN_OUTPUT;
      broadcast_sums += role == EXT_BROADCAST_OUTPUT;
      element_bytes += role == EXT_ELEMENT_INPUT ? size : 0;
      if (role == EXT_GATHERED_INPUT) gathered = k;
      column_bytes += role == EXT_COLUMN_INPUT ? size : 0;
      const bool is_per_element = role == EXT_ELEMENT_INPUT || role == EXT_GATHERED_INPUT ||
                                  role == EXT_ELEMENT_OUTPUT || role == EXT_BROADCAST_OUTPUT;
      if (is_per_element && size > widest_element) widest_element = size;
    }
  }
};

// A program together with the dtypes that it is compiled for. This is what the other headers'
// template parameter `Program` stands for. `Definition` is the struct that EXT_ROW_PROGRAM defines.
template <class Definition, class Real, ext_dtype... Dtypes>
struct compiled {
  using definition = Definition;
  using real = Real;
  static constexpr int count = sizeof Definition::values / sizeof(ext_row_value);
  static constexpr ext_dtype dtypes[count] = {Dtypes...};
  static constexpr program_summary summary{Definition::values, dtypes};

  static constexpr int pass_count = summary.passes ? 32 - __builtin_clz(summary.passes) : 0;
  static constexpr uint32_t reducing_passes = summary.reducing_passes;
  static constexpr int reduction_count = summary.reductions;
  static constexpr bool gathers = summary.gathered >= 0;
  static constexpr bool always_sums = summary.column_sums > 0;
  static constexpr int sum_count = summary.column_sums + summary.broadcast_sums;
  // Where no `[..., H]` tensor is wider than 16 bits, the last bits of a float are rounded away. So
  // the ext_quick_ functions of rows_math.h may use the hardware's approximations.
  static constexpr bool allows_quick_math = sizeof(Real) == 4 && summary.widest_element == 2;

  // The elements in a pack, which is 16 bytes of the widest tensor. Doubles go singly: eight bytes
  // are enough to fill the memory bus, and are always aligned.
  static constexpr int pack_size =
      sizeof(Real) == 8 || summary.widest_element == 8 ? 1 : 16 / summary.widest_element;

  // A pack is one contiguous piece, and lanes form no teams. Only a gather overrides these;
  // rows_gather.cuh explains pieces and teams.
  static constexpr int piece_size = pack_size, team_size = 0, team_packs = 0;
};

// The column of a pack's element `i`, counted from its first.
template <class Program>
__device__ constexpr int offset_in_pack(int i) {
  return Program::piece_size == Program::pack_size
             ? i
             : i / Program::piece_size * Program::piece_size * Program::team_size +
                   i % Program::piece_size;
}

// One of the kernels that are compiled for a program.
//
// An *aligned* kernel takes rows that consist of whole, aligned packs, and finds them with 32-bit
// arithmetic. The *general* kernel takes any rows, and shifts their packs onto aligned addresses
// (see rows_access.cuh). With `SumsColumns`, a kernel also keeps sums over rows, such as a weight's
// gradient.
template <class Program, bool Aligned, bool SumsColumns>
struct kernel_variant {
  // The most threads in a block. Each may then have 255 registers, or 128.
  static constexpr int max_lanes = SumsColumns ? 256 : 512;

  // Which loops the kernel has: over rows, over a row's tiles, and whether it can run one pass
  // alone and leave the next to another launch. The others are left out of its code.
  static constexpr bool takes_many_rows = SumsColumns || Program::team_size;
  static constexpr bool takes_tiles = !SumsColumns && !Program::team_size &&
                                      (Program::reducing_passes || Program::summary.row_inputs > 1);
  static constexpr bool splits_launches = Program::reducing_passes && (SumsColumns || !Aligned);

  // What a thread keeps for a column from one row to the next: its weights and its sums.
  static constexpr int kept_bytes =
      SumsColumns
          ? Program::summary.column_bytes + Program::sum_count * int{sizeof(typename Program::real)}
          : 0;
  // The registers that one pack of every value takes.
  static constexpr int words_per_pack =
      (Program::pack_size * (Program::summary.element_bytes + kept_bytes) + 3) / 4;

  // Starting and ending a row costs a thread 200 instructions or more, and a kernel falls behind
  // memory above about 25 for each element. To spread that cost, a thread takes up to 32 elements
  // of a row that has reductions, or eight packs if it has only one input to hold.
  static constexpr bool takes_eight_packs =
      Program::reducing_passes && !SumsColumns && words_per_pack <= 4;

  // The packs that a thread holds at once. The code for each is unrolled, and is long in the
  // general kernel. So that holds four at most, and takes eight as two tiles.
  static constexpr int packs_per_lane = [] {
    const int most = Aligned || Program::pack_size == 1 ? 8 : 4;
    const int most_words = SumsColumns ? 176 : 48;
    int packs = takes_eight_packs          ? 8
                : Program::reducing_passes ? 32 / Program::pack_size
                : SumsColumns              ? 16 / Program::pack_size
                                           : 4;
    while (packs > most || (packs > 1 && packs * words_per_pack > most_words)) packs /= 2;
    return Program::team_size ? Program::team_packs : packs;
  }();
  // The tiles that a thread takes of a row when there are enough rows to fill the GPU.
  static constexpr int usual_tiles =
      takes_eight_packs && !Program::team_size ? 8 / packs_per_lane : 1;

  // The limit on a thread's registers. Without one, ptxas takes so many that occupancy is low. The
  // need is estimated from what a thread holds, and rounded up to the next step. Each step is the
  // most registers with which one more block of 128 threads fits on a multiprocessor.
  static constexpr int registers = [] {
    const int of_weight_packs = Program::pack_size * Program::summary.column_bytes / 4;
    const int base = SumsColumns                           ? 46
                     : Aligned && Program::reducing_passes ? 28 + of_weight_packs
                                                           : 36;
    const int of_reductions = Program::reduction_count > 2 ? 4 * (Program::reduction_count - 2) : 0;
    const int others = base + of_reductions + (Aligned ? 0 : 10) +
                       2 * Program::summary.uniforms * Program::pack_size;
    int wanted = packs_per_lane * words_per_pack + others * int{sizeof(typename Program::real) / 4};
    if constexpr (Program::gathers) {  // which needs most while it waits for three tables' packs
      const int size = size_of(Program::dtypes[Program::summary.gathered]);
      const int words =
          Program::pack_size / Program::piece_size * ((Program::piece_size * size + 3) / 4);
      wanted =
          packs_per_lane * (3 * words + words_per_pack) + (Aligned ? 32 : 60) + of_reductions / 2;
    }
    for (int step : {56, 64, 72, 80, 96, 128, 168}) {
      if (wanted <= step && (SumsColumns || step <= 128)) return step;
    }
    return SumsColumns ? 255 : 128;
  }();
};

// Value number `Index` of a program, as a type, so that `if constexpr` can test its role.
template <class Program, int Index>
struct value_traits {
  static constexpr int index = Index;
  static constexpr ext_row_role role = Program::definition::values[Index].role;
  static constexpr uint32_t passes = Program::definition::values[Index].passes;
  static constexpr bool is_integer = Program::definition::values[Index].is_integer;
  static constexpr int entry = Program::definition::values[Index].entry;
  static constexpr ext_dtype dtype = Program::dtypes[Index];
  static constexpr bool reduces = is_reduction(role);
  static constexpr bool may_sum = role == EXT_BROADCAST_OUTPUT || role == EXT_COLUMN_OUTPUT;
  static constexpr bool is_column = role == EXT_COLUMN_INPUT || role == EXT_COLUMN_OUTPUT;
  // The type in which stages see it, and the type in which its packs hold it.
  using stage_type = std::conditional_t<is_integer, int64_t, typename Program::real>;
  using element = std::conditional_t<role == EXT_GATHERED_INPUT, stage_type, element_of<dtype>>;

  // How many of the program's reductions come before it.
  static constexpr int reduction_index = [] {
    int before = 0;
    for (int k = 0; k < Index; k++) before += is_reduction(Program::definition::values[k].role);
    return before;
  }();
};

template <class Program, class F, int... Indices>
__device__ __forceinline__ void for_each_value_in(F &&f, std::integer_sequence<int, Indices...>) {
  (f(value_traits<Program, Indices>{}), ...);
}

// Calls `f` with the value_traits of each value. It is a loop that is unrolled at compile time.
template <class Program, class F>
__device__ __forceinline__ void for_each_value(F &&f) {
  for_each_value_in<Program>(f, std::make_integer_sequence<int, Program::count>{});
}

}  // namespace ext::rows

#endif
