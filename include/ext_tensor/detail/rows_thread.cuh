// Internal: the state of one thread of a row kernel: its position in the rows, and what it holds in
// registers. rows_params.cuh draws the groups, parts and tiles that it speaks of.
//
// The functions that work on this state take it as `self`. They are all inlined into one kernel, so
// that the compiler can keep every field in a register.
#ifndef EXT_TENSOR_DETAIL_ROWS_THREAD_CUH
#define EXT_TENSOR_DETAIL_ROWS_THREAD_CUH

#include <ext_tensor/detail/pointwise_access.cuh>
#include <ext_tensor/detail/rows_gather.cuh>
#include <ext_tensor/detail/rows_reduction.cuh>
#include <ext_tensor/detail/rows_values.cuh>

namespace ext::rows {

// Whether a value is a sum of reals, whose terms may come as two factors; see EXT_SET_PRODUCT.
template <class Value>
constexpr bool adds_products = Value::role == EXT_ROW_SUM && !Value::is_integer;

// What a thread may hold of one value. What goes unused takes no registers. But nvcc leaves all of
// a `thread` in memory if it is over about 8 KB, so an array has its full size only for the roles
// that use it.
template <class Value, class Program, int K>
struct value_state {
  using T = typename Value::element;
  static constexpr bool is_loaded =
      Value::role >= EXT_ELEMENT_INPUT && Value::role <= EXT_GATHERED_INPUT;
  static constexpr bool is_in_pieces =
      Program::piece_size < Program::pack_size && Value::role != EXT_GATHERED_INPUT;
  static constexpr int N = Value::passes && !is_loaded ? Program::pack_size : 1;
  using loaded = std::conditional_t<is_in_pieces, pieces<T, Program>, pack<T, Program::pack_size>>;

  std::conditional_t<is_loaded, loaded[K], bool> packs;  // an input's current tile
  // One pack of what the stage has set, or of random numbers.
  typename Value::stage_type terms[N], factors[adds_products<Value> ? N : 1];
  // For a sum over rows: the accumulators of this thread's columns.
  typename Value::stage_type sums[Value::may_sum ? K : 1][Value::may_sum ? N : 1];
  partial_result<Value::reduces ? Value::role : EXT_ROW_SUM, typename Value::stage_type> running;
  uint64_t seed;
};

// A value_state for each value, as base classes.
template <class Program, int K, class Indices>
struct all_value_states;
template <class Program, int K, int... Indices>
struct all_value_states<Program, K, std::integer_sequence<int, Indices...>>
    : value_state<value_traits<Program, Indices>, Program, K>... {};

// Starts a lambda for for_each_value. It must be inlined, or the thread's state would be in memory.
#define EXT_VALUE_LAMBDA_ [&](auto value) __attribute__((always_inline))

template <class Program, bool Aligned, bool SumsColumns>
struct thread {
  using program = Program;
  using variant = kernel_variant<Program, Aligned, SumsColumns>;
  using real = typename Program::real;
  // A thread holds K packs of N elements.
  static constexpr int N = Program::pack_size, K = variant::packs_per_lane;
  static constexpr bool is_aligned = Aligned, sums_columns = SumsColumns;

  // The two ways in which a pack may hold elements that are not the thread's to use: it is shifted
  // past an end of the row (rows_access.cuh), or it is a gather's and repeats pieces
  // (rows_gather.cuh).
  static constexpr bool shifts_packs = !Aligned && N > 1;
  static constexpr bool is_in_pieces = Program::piece_size < N;
  using gathered = value_traits<Program, Program::gathers ? Program::summary.gathered : 0>;

  // Whether an input stays in registers from pass to pass. A weight does so only where the thread
  // has many rows to use it on. Otherwise each pass loads it again, from the cache.
  template <class Value>
  static constexpr bool is_held =
      Value::passes && (Value::role == EXT_ELEMENT_INPUT || Value::role == EXT_GATHERED_INPUT ||
                        (Value::role == EXT_COLUMN_INPUT && SumsColumns));

  const kernel_params<Program> &params;
  cell *shared;
  stage_values<Program> stage;
  all_value_states<Program, K, std::make_integer_sequence<int, Program::count>> states;
  uint32_t part, chunk, segment;
  std::conditional_t<Aligned, int, int64_t> row;  // of the block's first group, within the segment

  // These are columns, counted from this thread's first pack in tile 0. `begin` and `row_end` are
  // clamped to a little outside the part, so that they fit an int.
  int shift = 0;       // how far the packs were moved back to align them
  int begin, row_end;  // of the row
  int part_end, end;   // `end` is the same, or INT32_MIN if the group has no row
  int tile_start = 0;
  int exchanges = 0;  // how many times it has called share_warp_results

  // For a gather; see rows_gather.cuh.
  int last_start;  // the last column at which a pack may start
  gather_cursor<Program> cursor;

  template <class Value>
  __device__ value_state<Value, Program, K> &state_of(Value) {
    return states;
  }

  // The distance, in packs, from one of this thread's packs to its next.
  __device__ uint32_t pack_gap() const {
    return Program::team_size ? Program::team_size : blockDim.x;
  }

  // The distance, in pieces, from a tile's start to this thread's first pack.
  __device__ uint32_t first_piece() const {
    if constexpr (Program::team_size > 0) {
      return threadIdx.x / Program::team_size * Program::team_size * K * (N / Program::piece_size) +
             threadIdx.x % Program::team_size;
    } else {
      return threadIdx.x;
    }
  }

  __device__ uint32_t first_column() const { return first_piece() * Program::piece_size; }
  __device__ int column_of(int pack) const { return tile_start + pack * N * pack_gap(); }

  // Where the pack that belongs at `column` really starts. A gather's may have moved back.
  __device__ int start_of(int column) const {
    return is_in_pieces ? min(column, last_start) : column;
  }

  __device__ int tiles() const { return variant::takes_tiles ? params.tiles : 1; }
  __device__ int only_pass() const { return variant::splits_launches ? params.only_pass : -1; }
  __device__ auto segment_rows() const {
    if constexpr (Aligned) {
      return params.rows32;
    } else {
      return params.shape[0];
    }
  }

  // Odd passes take the tiles backwards; see rows_kernel.cuh.
  __device__ void go_to_tile(int pass, int step) {
    tile_start = (pass % 2 ? tiles() - 1 - step : step) * K * N * blockDim.x;
  }

  template <class Value>
  __device__ auto *pointer(Value, int column) const {
    return reinterpret_cast<typename Value::element *>(stage.addresses[Value::index]) + column;
  }

  // Whether the pack at `column` needs a mask.
  __device__ bool is_edge(int column) const {
    if (is_in_pieces) return column > last_start;
    return shifts_packs && (column < begin || column + N > part_end);
  }

  // The elements of the pack at `column` that are the thread's to use, a bit for each.
  __device__ uint32_t mask_of(int column) const {
    constexpr uint32_t all = (1U << N) - 1;
    if constexpr (is_in_pieces) {
      constexpr uint32_t last_piece = all << (N - Program::piece_size);  // which is never a repeat
      return all << uint32_t(column - start_of(column)) / Program::team_size | last_piece;
    }
    return all >> max(column + N - part_end, 0) & all << max(begin - column, 0);
  }

  // These two find the thread's first row and its columns from its position in the grid: in an
  // aligned kernel, and in the general one.
  __device__ __forceinline__ void find_aligned_position() {
    chunk = loop::divide(blockIdx.x, params.by_parts);
    part = blockIdx.x - chunk * params.parts;
    segment = blockIdx.z * gridDim.y + blockIdx.y;
    row = chunk * blockDim.y;
    const int start = part * params.part_length;
    stage.locate_piece(row + threadIdx.y, uint32_t(start) / Program::piece_size + first_piece());
    begin = 0;
    row_end = part_end = min(params.width32 - start, params.part_length) - first_column();
  }

  __device__ __forceinline__ void find_general_position() {
    const uint32_t block = loop::divide(blockIdx.x, params.by_parts);
    part = blockIdx.x - block * params.parts;
    segment = loop::divide(block, params.by_chunks);
    chunk = block - segment * params.chunks;
    row = int64_t{chunk} * blockDim.y;
    stage.locate_row(segment, row + threadIdx.y);
    for_each_value<Program>(EXT_VALUE_LAMBDA_ {
      using Value = decltype(value);
      if constexpr (shifts_packs && Value::role >= EXT_ELEMENT_INPUT) {
        if (params.aligned_value == Value::index)
          shift = address_in_elements<typename Value::element>(stage.addresses[Value::index]) % N;
      }
    });
    const int first = first_column() - shift;  // in the part
    const int64_t start = int64_t{part} * params.part_length;
    stage.advance_columns(start + first);
    begin = (part ? -2 * N : 0) - first;
    row_end = int(ext_max(ext_min(params.width - start, params.part_length + 2 * N), -N)) - first;
    part_end = min(row_end, params.part_length - shift - first);
  }
};

// Calls `f(value)` for each value that a pass sets: the terms of reductions, and the outputs.
template <int Pass, class Thread, class F>
__device__ __forceinline__ void for_each_result(Thread &, F f) {
  for_each_value<typename Thread::program>(EXT_VALUE_LAMBDA_ {
    using Value = decltype(value);
    if constexpr ((Value::reduces || Value::role >= EXT_ELEMENT_OUTPUT) &&
                  Value::passes >> Pass & 1)
      f(value);
  });
}

// Calls `f(value, partial_result)` for each reduction of a pass.
template <int Pass, class Thread, class F>
__device__ __forceinline__ void for_each_reduction(Thread &self, F f) {
  for_each_value<typename Thread::program>(EXT_VALUE_LAMBDA_ {
    using Value = decltype(value);
    if constexpr (Value::reduces && Value::passes >> Pass & 1)
      f(value, self.state_of(value).running);
  });
}

}  // namespace ext::rows

#endif
