// Internal: the gather in front of a row kernel; see gather.h.
//
// A gather loads a pack from every table for each pack that it keeps, so a load must cost next to
// nothing. Two changes to the usual layout see to that.
//
// Lanes work in *teams* of a size that is fixed at compile time, and each team has a range of the
// row's columns. A lane's packs are then at constant offsets, and one address serves many loads.
//
// Each table's row may be misaligned in its own way, and then no shift suits them all. A pack is
// instead made of *pieces* that are small enough to be aligned, and the team's lanes take pieces in
// turn:
//
//   columns   | a a b b c c | a a b b c c |      A team of three lanes, a to c. Each has a pack of
//                                                four elements, in two pieces.
//
// No load tests its bounds. A pack that would pass the row's end moves back by whole pieces, and
// the elements that it then repeats are neither summed nor stored.
#ifndef EXT_TENSOR_DETAIL_ROWS_GATHER_CUH
#define EXT_TENSOR_DETAIL_ROWS_GATHER_CUH

#include <ext_tensor/detail/pointwise_access.cuh>
#include <ext_tensor/detail/rows_values.cuh>

namespace ext::rows {

// A compiled program with a gather's layout, in which a lane holds `Packs` packs of `Pieces` pieces
// of `Piece` elements. A `Team` of 0 is for the general kernel, which has no teams.
template <class Program, int Piece, int Pieces, int Team, int Packs>
struct with_gather_layout : Program {
  static constexpr int pack_size = Piece * Pieces, piece_size = Piece, team_size = Team,
                       team_packs = Packs;
};

// A pack whose pieces each keep registers of their own, as joining them would take instructions.
template <class T, class Program>
struct pieces {
  pack<T, Program::piece_size> at[Program::pack_size / Program::piece_size];

  __device__ T raw(int i) const { return at[i / Program::piece_size].raw(i % Program::piece_size); }
  __device__ computing<T> get(int i) const {
    return at[i / Program::piece_size].get(i % Program::piece_size);
  }

  template <bool IsConstant>
  __device__ __forceinline__ static pieces load(const T *first) {
    if (IsConstant) asm("" : "+l"(first));  // or nvcc works the address out again for each piece
    pieces loaded;
#pragma unroll
    for (int i = 0; i < Program::pack_size; i += Program::piece_size) {
      const T *from = first + offset_in_pack<Program>(i);
      loaded.at[i / Program::piece_size] = IsConstant ? load_read_only<T, Program::piece_size>(from)
                                                      : pack<T, Program::piece_size>::load(from);
    }
    return loaded;
  }
};

// Stores the elements that have a bit in `mask`. The stores are marked as streaming, which leaves
// L2 to the tables.
template <class Program, class T>
__device__ __forceinline__ void store_pieces(T *to, const pack<T, Program::pack_size> &values,
                                             uint32_t mask) {
#pragma unroll
  for (int i = 0; i < Program::pack_size; i += Program::piece_size) {
    pack<T, Program::piece_size> one;
    memcpy(&one, reinterpret_cast<const T *>(&values) + i, sizeof one);
    if (mask >> i & 1) one.store_streaming(to + offset_in_pack<Program>(i));
  }
}

// The last column at which a lane's pack may start, if the row has `room` columns from the lane's
// first on.
template <class Program>
__device__ int last_pack_start(int room) {
  if (Program::piece_size == Program::pack_size) return room - Program::pack_size;
  return ((room - 1) & -(Program::team_size * Program::piece_size)) -
         offset_in_pack<Program>(Program::pack_size - Program::piece_size);
}

static __device__ __noinline__ void report_bad_id(const ext_gather &gather, uint64_t row) {
  const int64_t outer = row / gather.inner_size, inner = row % gather.inner_size;
  int k = 0;
  while (k + 1 < gather.count &&
         ext_gather_has_row(&gather.tables[k], ext_gather_id(&gather.tables[k], outer, inner)))
    k++;
  report(gather.sink, ext_gather_bad_id_(&gather, k, outer, inner));
}

// One row's ids in the first few tables.
//
// A row's loads must wait for its ids, which would make two trips to memory for each row. So in an
// aligned kernel a group takes several rows, and at the start each lane loads the ids of one of
// them.
struct row_ids {
  static constexpr int max_rows = 8;  // no team has fewer lanes
  static constexpr uint32_t bad = UINT32_MAX;

  uint32_t ids[gather_params::first_count];  // the first is `bad` if any is out of range

  __device__ __forceinline__ static row_ids of_row(const gather_params &gather, uint32_t row) {
    const uint32_t outer = loop::divide(row, gather.by_inner_size),
                   inner = row - outer * uint32_t(gather.inner_size);
    row_ids found;
    bool is_valid = true;
#pragma unroll
    for (int k = 0; k < gather.first_count; k++) {
      const table32 &table = gather.first_tables[k];
      const uint32_t *id = table.ids + (outer * table.outer_step + inner * table.inner_step);
      found.ids[k] = __ldg(id);
      is_valid &= (found.ids[k] < table.rows) & ((table.has_int64_ids ? __ldg(id + 1) : 0) == 0);
    }
    if (!is_valid) found.ids[0] = bad;
    return found;
  }

  // Gives every lane the ids that lane `lane` of each eight has loaded. The whole warp must call
  // it.
  __device__ __forceinline__ row_ids from_lane(int lane) const {
    row_ids shared;
#pragma unroll
    for (int k = 0; k < gather_params::first_count; k++)
      shared.ids[k] = __shfl_sync(~0U, ids[k], lane, max_rows);
    return shared;
  }
};

// A group's progress through its rows in an aligned kernel. Lane i *owns* the group's row i: it
// loads that row's ids at the start, and keeps its `[...]` outputs to the end, when the lanes store
// them all at once.
template <class Program>
struct gather_cursor {
  static constexpr int gathered = Program::summary.gathered,
                       room = Program::team_size ? Program::count : 1;

  int rows_done = 0;
  row_ids ids;
  typename Program::real real_outputs[room];
  int64_t integer_outputs[room];

  __device__ static uint32_t own_index() { return threadIdx.x % row_ids::max_rows; }

  __device__ static int64_t own_row(const grid_layout &g, uint32_t chunk) {
    return chunk * blockDim.y + threadIdx.y + own_index() * g.row_step;
  }

  template <class Value>
  __device__ auto &output(Value) {
    if constexpr (Value::is_integer) {
      return integer_outputs[Value::index];
    } else {
      return real_outputs[Value::index];
    }
  }

  __device__ __forceinline__ void load_ids(const stage_values<Program> &stage, uint32_t chunk) {
    const uint32_t number =
        stage.indices[gathered] + own_index() * stage.params.operands[gathered].row_advance;
    ids = row_ids::of_row(stage.params.gather,
                          own_row(stage.params, chunk) < stage.params.rows32 ? number : 0);
  }

  __device__ __forceinline__ void store_outputs(const stage_values<Program> &stage,
                                                uint32_t chunk) {
    const int64_t row = own_row(stage.params, chunk);
    if (threadIdx.x >= row_ids::max_rows || row >= stage.params.rows32) return;
    for_each_value<Program>([&](auto value) {
      if constexpr (decltype(value)::role == EXT_ROW_OUTPUT) {
        const operand &tensor = stage.params.operands[value.index];
        if (tensor.is_present)
          store_one(tensor, static_cast<char *>(tensor.data) + stage.offset_of_piece(value, row, 0),
                    output(value));
      }
    });
  }
};

// Makes one thread's K packs of a gathered row.
template <class Program, int K>
class gatherer {
  using real = typename Program::real;
  using T = element_of<Program::dtypes[Program::summary.gathered]>;
  static constexpr int N = Program::pack_size;
  static constexpr bool is_aligned = Program::team_size > 0;
  using index = std::conditional_t<is_aligned, uint32_t, uint64_t>;

  const gather_params &gather;
  index row, starts[K];  // the second has the packs' columns
  real sums[K][N];

 public:
  // `column_of(j)` says where pack j starts.
  template <class F>
  __device__ gatherer(const gather_params &gather, index row, F column_of)
      : gather(gather), row(row) {
#pragma unroll
    for (int j = 0; j < K; j++) starts[j] = column_of(j);
  }

  // Adds up the tables' rows, in their order. A bad id is reported, and gives NaN.
  __device__ __forceinline__ void add_up(const row_ids &loaded_ids, pack<real, N> (&packs)[K]) {
    if (__builtin_expect(!add_all(loaded_ids), 0)) {
      report_bad_id(gather, row);
#pragma unroll
      for (int i = 0; i < K * N; i++) sums[i / N][i % N] = NAN;
    }
#pragma unroll
    for (int j = 0; j < K; j++) packs[j] = pack<real, N>::from(sums[j]);
  }

 private:
  // This and add_table return false if a table has no row for its id.
  __device__ __forceinline__ bool add_all(const row_ids &loaded_ids) {
    if constexpr (is_aligned) {
      if (loaded_ids.ids[0] == loaded_ids.bad) return false;
      const auto row_of = [&](int k) {
        const table32 &table = gather.first_tables[k];
        return table.data + uint64_t{loaded_ids.ids[k]} * table.row_bytes;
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
    for (int k = is_aligned ? gather.first_count : 1; k < gather.count; k++) {
      if (!add_table<false>(k)) return false;
    }
    return true;
  }

  template <bool IsFirst>
  __device__ __forceinline__ bool add_table(int k) {
    const ext_gather_table &table = gather.tables[k];
    const index outer =
        is_aligned ? loop::divide(row, gather.by_inner_size) : row / gather.inner_size;
    const int64_t id = ext_gather_id(&table, outer, row - outer * index(gather.inner_size));
    if (!ext_gather_has_row(&table, id)) return false;
    if (is_aligned || gather.width > 0)
      add_rows<IsFirst>(
          {static_cast<const char *>(table.data) + id * table.row_stride * sizeof(T)});
    return true;
  }

  // Adds some tables' rows to the sums. All the loads are issued before any is waited for.
  template <bool AreFirst, int Count>
  __device__ __forceinline__ void add_rows(const char *const (&rows)[Count]) {
    pieces<T, Program> loaded[Count][K];
#pragma unroll
    for (int k = 0; k < Count; k++) {
#pragma unroll
      for (int j = 0; j < K; j++)
        loaded[k][j] = pieces<T, Program>::template load<true>(
            reinterpret_cast<const T *>(rows[k]) + starts[j]);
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

// Sets the 32-bit fields that an aligned kernel reads of a gather. False if a number would not fit,
// or if the tables' rows are not aligned to `piece` elements.
inline bool set_32_bit_fields(gather_params &gather, int piece) {
  const auto fits_int32 = [](int64_t n) { return n >= 0 && n <= INT32_MAX; };
  const int size = size_of(gather.dtype);
  if (!fits_int32(gather.outer_size * gather.inner_size)) return false;
  gather.by_inner_size = ext_loop_divisor_of(gather.inner_size);
  for (int k = 0; k < ext_max(gather.count, gather.first_count); k++) {
    const ext_gather_table &t = gather.tables[ext_min(k, gather.count - 1)];
    if ((reinterpret_cast<uintptr_t>(t.data) | t.row_stride * size) % (piece * size)) return false;
    if (k >= gather.first_count) continue;
    const int words = size_of(t.ids_dtype) / 4;
    const int64_t outer_step = t.outer_stride * words, inner_step = t.inner_stride * words;
    if (!fits_int32(t.rows) || !fits_int32(t.row_stride * size) ||
        !fits_int32((gather.outer_size - 1) * outer_step) ||
        !fits_int32((gather.inner_size - 1) * inner_step))
      return false;
    gather.first_tables[k] = {static_cast<const char *>(t.data),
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
