// Internal: what a row kernel is passed, and how its work is divided among threads.
//
// Rows are divided among *groups*. A block has `blockDim.y` groups of `blockDim.x` lanes, and a
// group works on one row at a time. The rows of a segment (see ext_row_plan) go to `chunks` blocks
// in turn. With 2 chunks and 2 groups in a block:
//
//   row      0     1     2     3     4     5     6     7
//   block  [ chunk 0 ] [ chunk 1 ] [ chunk 0 ] [ chunk 1 ]      row_step = 4
//   group    0     1     0     1     0     1     0     1
//
// Most kernels get enough chunks that a group has just one row.
//
// Columns are divided among blocks, and then lanes. A wide row is cut into *parts*, each for a
// block of its own. A part that its lanes can't hold at once is cut into *tiles*. In a tile, each
// lane holds K packs, and neighbouring lanes hold neighbouring packs, so that their loads coalesce:
//
//   a row   |                part 0                 |     part 1     ...    a block for each
//   a part  |      tile 0       |      tile 1       |                       one after the other
//   a tile  | a b c d | a b c d |                                           lanes a to d; K = 2
//             pack 0    pack 1
//
// The blocks of one row are a cluster where the GPU allows it; see rows_combine.cuh.
//
// rows_split.cuh chooses the parts, tiles and lanes, and rows_launch.cuh the groups and chunks.
#ifndef EXT_TENSOR_DETAIL_ROWS_PARAMS_CUH
#define EXT_TENSOR_DETAIL_ROWS_PARAMS_CUH

#include <ext_tensor/detail/rows_program.cuh>

namespace ext::rows {

// An ext_row_operand with its step and strides in bytes. Those of a uniform or a gathered value
// still count its index.
struct operand : ext_row_operand {
  int64_t row_advance;  // from one of a thread's rows to its next
  // All of a thread's packs in a tile lie inside the tensor if the first starts between these.
  const char *lowest, *highest;

  // These stand for `data != nullptr`, `step == 0` and `row_advance != 0`. A kernel tests an int
  // more quickly than a 64-bit field.
  int is_present, is_broadcast, changes_with_row;

  // For an aligned kernel, which works out offsets in 32 bits: the strides, and the step from piece
  // to piece, as multiples of `unit` bytes.
  uint32_t unit, piece_step, strides32[3];
};

// Room for the partial result of any reduction, as one warp or block passes it to another.
struct alignas(16) cell {
  uint64_t words[2];
};

// How one launch divides the work; see the top of this file.
struct grid_layout {
  int64_t width, shape[EXT_ROW_DIMS];
  int ndim;
  uint32_t parts, chunks;
  ext_loop_divisor by_parts, by_chunks;  // to divide by those two quickly
  int64_t row_step;                      // chunks * groups
  int part_length, tiles;
  int width32, rows32;  // for an aligned kernel: the width, and shape[0]
  int aligned_value;    // the value whose packs the general kernel aligns, or -1

  // How partial results are combined; see rows_combine.cuh.
  int cluster;                // the blocks in a cluster, or 1
  int warps;                  // that work on one part
  int cells;                  // for each reduction, one from each warp: warps * cluster
  int cell_lanes;             // `cells` rounded up to a power of two, but at most 32
  int only_pass;              // the pass of this launch, if each pass has its own; else -1
  uint32_t preloaded_passes;  // a bit for each pass whose inputs are loaded at a row's start
  cell *part_results;         // [row, reduction, part], which one launch leaves for the next
  bool prefetches;            // whether a thread prefetches its next row into L2
};

// An ext_gather_table in the 32-bit numbers of an aligned kernel.
struct table32 {
  const char *data;
  const uint32_t *ids;  // an int64 is two of these, the low one first
  uint32_t rows, row_bytes, outer_step, inner_step, has_int64_ids;
};

struct gather_params : ext_gather {
  static constexpr int first_count = 4;  // BERT has three tables, and ERNIE four

  // The tables whose ids an aligned kernel loads in advance. If there are fewer, the last is
  // repeated.
  table32 first_tables[first_count];
  ext_loop_divisor by_inner_size;
};

template <class Program>
struct kernel_params : grid_layout {
  ext_fault_sink sink;
  operand operands[Program::count];
  std::conditional_t<Program::gathers, gather_params, bool> gather;
};

}  // namespace ext::rows

#endif
