// Internal: the GPU kernel of the row layer. Start here, after the picture in rows_params.cuh.
//
// A row's inputs are loaded once, into registers, where they stay packed through all passes. Narrow
// rows share a warp, and wide ones take a block or a cluster of blocks. What is wider still goes in
// tiles. Odd passes take those backwards, so that each pass starts on the tile that is still in
// registers, and finds the next ones in L2.
//
// Memory is quickest when blocks are short-lived, as they then sweep it in order. So a thread takes
// one row, or a few if it gathers them. Only to sum over rows does it take many: it then stays on
// the same columns, with their sums and their weights in registers.
//
//   rows_program.cuh        what is known at compile time
//   rows_params.cuh         what the kernel is passed
//   rows_thread.cuh         a thread's state, with rows_values.cuh for what stages see of it
//   rows_load.cuh           loading a tile, with rows_access.cuh and rows_gather.cuh
//   rows_pass.cuh           running a pass on it
//   rows_combine.cuh        combining the threads' reductions, with rows_reduction.cuh
//   rows_column_sums.cuh    writing the sums over rows
//
// On the CPU, rows_choose_kernel.cuh picks a variant, and rows_launch.cuh launches it.
#ifndef EXT_TENSOR_DETAIL_ROWS_KERNEL_CUH
#define EXT_TENSOR_DETAIL_ROWS_KERNEL_CUH

#include <ext_tensor/detail/early_launch.cuh>
#include <ext_tensor/detail/rows_column_sums.cuh>
#include <ext_tensor/detail/rows_combine.cuh>
#include <ext_tensor/detail/rows_pass.cuh>

namespace ext::rows {

// For EXT_ROW_WANTS_PASS. Rows that share a warp or a barrier must skip a pass together, so this is
// true only if none of them wants it. A pass over several tiles always runs, as it loads the next
// pass's first tile, and so does one that has a launch of its own.
template <int Pass, class Thread>
__device__ __forceinline__ bool skips_pass(Thread &self) {
  using Program = typename Thread::program;
  bool skips = false;
  for_each_value<Program>(EXT_VALUE_LAMBDA_ {
    if constexpr (decltype(value)::role == EXT_ROW_WANTS_PASS && decltype(value)::entry == Pass) {
      const bool own = (self.stage.has_row && self.stage.of_row(value) != 0) ||
                       self.only_pass() >= 0 || self.tiles() > 1;
      skips = !__any_sync(~0U, self.params.cells > 1 ? __syncthreads_or(own) : own);
      if (skips) self.stage.of_row(value) = 0;  // as it is already, but now the compiler knows
    }
  });
  return skips;
}

// Runs a pass, and gives the later stages the results of its reductions.
//
// Where each pass has a launch of its own, an earlier pass is not run again: its results are merged
// from the cells that its launch left. This launch's pass leaves such cells, and returns false, as
// the row can't go on until all its blocks have done so.
template <int Pass, class Thread>
__device__ __forceinline__ bool run_pass(Thread &self) {
  using Program = typename Thread::program;
  const bool runs = Pass >= self.only_pass();
  if (runs) run_tiles<Pass>(self);
  if constexpr (Program::reducing_passes >> Pass & 1) {
    const auto cells_of_row = [&] {
      return self.params.part_results + (self.segment * self.params.shape[0] + self.row) *
                                            Program::reduction_count * self.params.parts;
    };
    if (!runs) {
      merge_cells<Pass, Thread::sums_columns ? 4 : 1>(self, cells_of_row(), self.params.parts, 32);
    } else {
      merge_lanes<Pass>(self, blockDim.x);
      if (self.params.cells > 1)
        merge_cells<Pass>(self, share_warp_results<Pass>(self), self.params.cells,
                          self.params.cell_lanes);
    }
    if (Pass == self.only_pass()) {
      for_each_reduction<Pass>(self, [&](auto value, auto &running) {
        if (threadIdx.x == 0)
          running.store(cells_of_row() + value.reduction_index * self.params.parts + self.part);
      });
      return false;
    }
    for_each_reduction<Pass>(self, [&](auto value, auto &running) {
      using Value = decltype(value);
      self.stage.of_row(value) = running.value;
      if constexpr (Value::role == EXT_ROW_ARGMAX)
        running.extra = self.params.width ? running.extra : 0;
      if constexpr (Value::role >= EXT_ROW_ARGMAX)
        self.stage.of_row(value_traits<Program, Value::index + 1>{}) = running.extra;
    });
  }
  return true;
}

// Runs the stages from row stage `Pass` on. False if it left the row to a later launch.
template <int Pass, class Thread>
__device__ __forceinline__ bool run_from(Thread &self) {
  using Program = typename Thread::program;
  using real = typename Thread::real;
  run_stage(typename Program::definition{}, row_stage<Pass>{}, real{}, self.stage);
  if constexpr (Pass == Program::pass_count) {
    return true;
  } else if constexpr (!(Program::summary.optional_passes >> Pass & 1)) {
    return run_pass<Pass>(self) && run_from<Pass + 1>(self);
  } else {
    if (skips_pass<Pass>(self)) {
      for_each_reduction<Pass>(self, [&](auto value, auto &) { self.stage.of_row(value) = 0; });
      // An aligned kernel gets a second copy of the later stages, in which those zeros fold away.
      if constexpr (Thread::is_aligned) return run_from<Pass + 1>(self);
    } else if (!run_pass<Pass>(self)) {
      return false;
    }
    return run_from<Pass + 1>(self);
  }
}

// Loads a row, runs all its stages, and stores its `[...]` outputs. A group that is past the last
// row goes on with no elements, as the others in its warp or block need it at shuffles and
// barriers.
template <class Thread>
__device__ __forceinline__ void run_row(Thread &self, bool is_first) {
  using Program = typename Thread::program;
  const auto rows_left = self.segment_rows() - self.row - int(threadIdx.y);
  self.stage.has_row = rows_left > 0;
  self.end = self.stage.has_row ? self.part_end : INT32_MIN;
  // The empty asm says that `origin` changes with the row. Otherwise the compiler would work out
  // every element's column once, and spend registers to keep them all.
  if (Thread::sums_columns) asm("" : "+l"(self.stage.origin) : "r"(int(self.row)));
  // The same for `last_start`, from which it would work out every pack's address.
  if (Thread::is_in_pieces) asm("" : "+r"(self.last_start) : "r"(int(self.row)));
  self.go_to_tile(max(self.only_pass(), 0), 0);
  // In a single launch, pass 0's inputs are always loaded. Saying so spares a test of the params.
  const uint32_t loaded =
      !Program::reducing_passes
          ? ~0U
          : self.params.preloaded_passes | (Thread::variant::splits_launches ? 0 : 1);
  load_tile(self, loaded, is_first || self.tiles() > 1);
  for_each_value<Program>(EXT_VALUE_LAMBDA_ {
    using Value = decltype(value);
    if constexpr (Value::role == EXT_ROW_INPUT)
      self.stage.of_row(value) = self.stage.has_row ? load_one<typename Value::stage_type>(
                                                          self.params.operands[Value::index],
                                                          self.stage.addresses[Value::index])
                                                    : 0;
  });
  if (!Thread::variant::takes_many_rows && Program::summary.column_bytes > 0)
    prefetch_weights(self);
  if (Thread::sums_columns && self.params.prefetches &&
      rows_left > decltype(self.row)(self.params.row_step))
    prefetch_next_row(self);

  if (!run_from<0>(self) || !self.stage.has_row ||
      threadIdx.x != (Program::team_size ? self.cursor.rows_done : 0) || self.part != 0)
    return;
  for_each_value<Program>(EXT_VALUE_LAMBDA_ {
    using Value = decltype(value);
    if constexpr (Value::role == EXT_ROW_OUTPUT && Program::team_size) {
      self.cursor.output(value) = self.stage.of_row(value);
    } else if constexpr (Value::role == EXT_ROW_OUTPUT) {
      if (self.params.operands[Value::index].is_present)
        store_one(self.params.operands[Value::index], self.stage.addresses[Value::index],
                  self.stage.of_row(value));
    }
  });
}

template <class Thread>
__device__ __forceinline__ void run_thread(Thread &self) {
  using Program = typename Thread::program;
  constexpr int N = Thread::N, K = Thread::K;
  if (Program::reducing_passes && self.params.cluster > 1) cluster_exchange::open();
  Thread::is_aligned ? self.find_aligned_position() : self.find_general_position();
  for_each_value<Program>(EXT_VALUE_LAMBDA_ {
    using Value = decltype(value);
    using stage_type = typename Value::stage_type;
    [[maybe_unused]] const operand &tensor = self.params.operands[Value::index];
    if constexpr (Value::role == EXT_ROW_CONSTANT)
      self.stage.of_row(value) =
          Value::dtype ? stage_type(Value::dtype) : from_bits<stage_type>(tensor.bits);
    if constexpr (Value::role == EXT_ELEMENT_UNIFORM) self.state_of(value).seed = seed_of(tensor);
    if constexpr (Thread::sums_columns && Value::may_sum) {
#pragma unroll
      for (int i = 0; i < K * N; i++) self.state_of(value).sums[i / N][i % N] = 0;
    }
  });
  if constexpr (Program::gathers) start_gather(self);
#pragma unroll 1
  for (bool is_first = true;; is_first = false) {
    run_row(self, is_first);
    if (!Thread::variant::takes_many_rows ||
        (self.row += self.params.row_step) >= self.segment_rows())
      break;
    self.stage.go_to_next_row();
    self.cursor.rows_done++;
  }
  if constexpr (Program::team_size > 0) {
    if (self.part == 0) self.cursor.store_outputs(self.stage, self.chunk);
  }
  if (self.only_pass() >= 0 && self.only_pass() != Program::pass_count - 1) return;
  for_each_value<Program>(EXT_VALUE_LAMBDA_ {
    if constexpr (Thread::sums_columns && decltype(value)::may_sum) {
      if (self.params.operands[value.index].sums) write_column_sums(self, value);
    }
  });
}

#undef EXT_VALUE_LAMBDA_

template <class Program, bool Aligned, bool SumsColumns>
__global__ void __maxnreg__((kernel_variant<Program, Aligned, SumsColumns>::registers))
    row_kernel(const __grid_constant__ kernel_params<Program> params) {
  extern __shared__ cell shared[];
  thread<Program, Aligned, SumsColumns> self{params, shared, stage_values<Program>(params)};
  run_thread(self);
  // A gather's kernel may have started early (ext_row_extras::overlaps_previous). It must not end
  // before the previous kernel does, as later work waits for this one alone.
  if (Program::team_size && blockIdx.x + 1 == gridDim.x) detail::wait_for_previous_kernel();
}

}  // namespace ext::rows

#endif
