// Internal: what one thread does in one pass. For each of its packs, it runs the pass's scalar
// stage on every element, and then reduces or stores what the stage has set.
#ifndef EXT_TENSOR_DETAIL_ROWS_PASS_CUH
#define EXT_TENSOR_DETAIL_ROWS_PASS_CUH

#include <ext_tensor/detail/rows_load.cuh>

namespace ext::rows {

// In an edge pack, replaces the terms that lie outside the row by the reduction's identity.
template <class Thread, class Value>
__device__ __forceinline__ void mask_terms(Thread &self, Value value, int column) {
  constexpr int N = Thread::N;
  if (__builtin_expect(!self.is_edge(column), 1)) return;
  auto &own = self.state_of(value);
  const uint32_t mask = self.mask_of(column);
#pragma unroll
  for (int i = 0; i < N; i++) {
    own.terms[i] = mask >> i & 1 ? own.terms[i] : own.running.identity();
    if constexpr (adds_products<Value>) own.factors[i] = mask >> i & 1 ? own.factors[i] : 1;
  }
}

// Takes pack `j` of one of the pass's results where it belongs: into a reduction along the row,
// into the sums over rows, or to its tensor.
template <class Thread, class Value>
__device__ __forceinline__ void finish_pack(Thread &self, Value value, int j) {
  using Program = typename Thread::program;
  constexpr int N = Thread::N;
  const operand &tensor = self.params.operands[Value::index];
  const int column = self.column_of(j);
  auto &own = self.state_of(value);
  if constexpr (adds_products<Value>) {
    if (Thread::shifts_packs) mask_terms(self, value, column);
    own.running.add_products(own.terms, own.factors,
                             Thread::is_in_pieces ? self.mask_of(column) : ~0U);
  } else if constexpr (Value::reduces) {
    mask_terms(self, value, column);
    own.running.template merge_terms<Program>(own.terms, self.stage.origin + self.start_of(column));
  } else if (Value::is_column || (Thread::sums_columns && Value::may_sum && tensor.sums)) {
#pragma unroll
    for (int i = 0; i < N; i++) own.sums[j][i] += own.terms[i];
  } else if (tensor.is_present) {
    auto *to = self.pointer(value, self.start_of(column));
    const auto results = packed<Value>(own.terms);
    if constexpr (Program::gathers) {
      store_pieces<Program>(to, results, Thread::is_in_pieces ? self.mask_of(column) : ~0U);
    } else if (__builtin_expect(
                   !Thread::shifts_packs || (!self.is_edge(column) && results.is_aligned(to)), 1)) {
      results.store(to);
    } else if (N > 4 && blockDim.x <= 4 && results.is_aligned(to)) {  // edges are most of the row
      store_in_groups<(N + 1) / 2>(to, results, self.mask_of(column));
    } else {
      store_singly(to, results, self.mask_of(column));
    }
  }
}

// Runs the pass on pack `j` of the current tile.
template <int Pass, class Thread>
__device__ __forceinline__ void run_pack(Thread &self, int j) {
  using Program = typename Thread::program;
  using real = typename Thread::real;
  constexpr int N = Thread::N;
  const int column = self.column_of(j);
  for_each_value<Program>(EXT_VALUE_LAMBDA_ {
    using Value = decltype(value);
    [[maybe_unused]] const operand &tensor = self.params.operands[Value::index];
    if constexpr (Value::role == EXT_COLUMN_INPUT && !Thread::template is_held<Value> &&
                  Value::passes >> Pass & 1) {
      self.state_of(value).packs[j] = load_weight(self, value, column);
    } else if constexpr (Value::role == EXT_ELEMENT_UNIFORM && Value::passes >> Pass & 1) {
      generate_uniforms<Program>(
          self.state_of(value).terms, self.state_of(value).seed,
          self.stage.indices[Value::index] + self.start_of(column) * tensor.step, tensor.step,
          Value::entry);
    }
  });
#pragma unroll
  for (int i = 0; i < N; i++) {
    self.stage.clear_factors();
    for_each_value<Program>(EXT_VALUE_LAMBDA_ {
      using Value = decltype(value);
      if constexpr (Value::role == EXT_ELEMENT_UNIFORM && Value::passes >> Pass & 1) {
        self.stage.of_element(value) = self.state_of(value).terms[i];
      } else if constexpr ((Value::role >= EXT_ELEMENT_INPUT &&
                            Value::role <= EXT_GATHERED_INPUT) &&
                           Value::passes >> Pass & 1) {
        self.stage.of_element(value) = unpack<Value>(self.state_of(value).packs[j], i);
      }
    });
    self.stage.column = self.start_of(column) + offset_in_pack<Program>(i);
    run_stage(typename Program::definition{}, pass<Pass>{}, real{}, self.stage);
    for_each_result<Pass>(
        self, EXT_VALUE_LAMBDA_ {
          if constexpr (adds_products<decltype(value)>) {
            self.state_of(value).terms[i] = self.stage.element_reals[value.index];
            self.state_of(value).factors[i] = self.stage.factors[value.index];
          } else {
            self.state_of(value).terms[i] = self.stage.of_element(value);
          }
        });
  }
  for_each_result<Pass>(self, EXT_VALUE_LAMBDA_ { finish_pack(self, value, j); });
}

// Runs the pass on all the thread's tiles, of which the first is loaded already.
template <int Pass, class Thread>
__device__ __forceinline__ void run_tiles(Thread &self) {
  constexpr int K = Thread::K;
  for_each_reduction<Pass>(self, [](auto, auto &running) { running = running.empty(); });
  self.go_to_tile(Pass, 0);
#pragma unroll 1
  for (int step = 1;; step++) {
#pragma unroll
    for (int j = 0; j < K; j++) {
      if (self.column_of(j) >= self.end) break;
      run_pack<Pass>(self, j);
    }
    if (step >= self.tiles()) break;
    self.go_to_tile(Pass, step);
    // The next pass starts on this pass's last tile, so that tile gets the inputs of both.
    const bool serves_next_pass = step + 1 == self.tiles() && self.only_pass() < 0;
    load_tile(self, (serves_next_pass ? 3 : 1) << Pass, true);
  }
}

}  // namespace ext::rows

#endif
