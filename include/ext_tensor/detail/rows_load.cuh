// Internal: loads a tile of a row kernel's inputs into a thread's registers, and prefetches what it
// will need next. rows_access.cuh has the single loads that these choose among.
#ifndef EXT_TENSOR_DETAIL_ROWS_LOAD_CUH
#define EXT_TENSOR_DETAIL_ROWS_LOAD_CUH

#include <ext_tensor/detail/rows_thread.cuh>

namespace ext::rows {

// The pack at `column` of an input `[H]`.
template <class Thread, class Value>
__device__ __forceinline__ auto load_weight(Thread &self, Value value, int column) {
  using Program = typename Thread::program;
  constexpr int N = Thread::N;
  using T = typename Value::element;
  const operand &tensor = self.params.operands[Value::index];
  const T *first = self.pointer(value, self.start_of(column));
  if constexpr (Thread::is_in_pieces) {
    return pieces<T, Program>::template load<true>(first);
  } else if constexpr (Thread::is_aligned) {
    return Program::gathers || tensor.is_present ? load_read_only<T, N>(first) : pack<T, N>{};
  } else if constexpr (!Thread::shifts_packs) {
    return tensor.is_broadcast ? broadcast<T, N>(tensor, self.stage.addresses[Value::index])
                               : load_read_only<T, N>(first);
  } else {
    const bool is_inside =
        column - word_margin<T> >= self.begin && column + N + word_margin<T> <= self.row_end;
    if (__builtin_expect(is_inside && !tensor.is_broadcast, 1))
      return load_read_only_words<T, N>(first);
    const T same =
        tensor.is_broadcast ? load_as_is<T>(tensor, self.stage.addresses[Value::index]) : T{};
    return load_read_only_singly<T, N>(first, tensor.is_broadcast ? 0 : self.mask_of(column), same);
  }
}

// Loads the thread's K packs of one input.
template <class Thread, class Value>
__device__ __forceinline__ void load_input(Thread &self, Value value) {
  using Program = typename Thread::program;
  constexpr int N = Thread::N, K = Thread::K;
  using T = typename Value::element;
  const operand &tensor = self.params.operands[Value::index];
  const char *first = reinterpret_cast<const char *>(self.pointer(value, self.tile_start));
  auto &packs = self.state_of(value).packs;
  if constexpr (Thread::is_in_pieces) {
    if (!self.stage.has_row) return;
#pragma unroll
    for (int j = 0; j < K; j++) {
      if (tensor.is_broadcast) {
        for (auto &piece : packs[j].at)
          piece = broadcast<T, Program::piece_size>(tensor, self.stage.addresses[Value::index]);
      } else {
        packs[j] = pieces<T, Program>::template load<false>(
            self.pointer(value, self.start_of(self.column_of(j))));
      }
    }
  } else if (tensor.is_broadcast) {
    const auto same = self.stage.has_row
                          ? broadcast<T, N>(tensor, self.stage.addresses[Value::index])
                          : pack<T, N>{};
#pragma unroll
    for (int j = 0; j < K; j++) packs[j] = same;
  } else if constexpr (Thread::shifts_packs && Value::is_column) {
#pragma unroll
    for (int j = 0; j < K; j++) {
      if (self.column_of(j) < self.end) packs[j] = load_weight(self, value, self.column_of(j));
    }
  } else if (!Thread::shifts_packs || (address_in_elements<T>(first) % N == 0 &&
                                       first >= tensor.lowest && first <= tensor.highest)) {
    // The usual case: every pack is aligned, and inside the tensor even if outside the row.
#pragma unroll
    for (int j = 0; j < K; j++) {
      if (self.column_of(j) < self.end)
        packs[j] = pack<T, N>::load(self.pointer(value, self.column_of(j)));
    }
  } else {
#pragma unroll
    for (int j = 1; j < K; j++) {  // the loads below are calls, and so can't overlap
      if (self.column_of(j) < self.end) prefetch(self.pointer(value, self.column_of(j)));
    }
#pragma unroll
    for (int j = 0; j < K; j++) {
      const int column = self.column_of(j);
      if (column < self.end)
        packs[j] = load_unaligned<T, N>(self.pointer(value, column), self.begin - column,
                                        self.row_end - column);
    }
  }
}

// A group that is past the last row gathers row 0, and does nothing with it.
template <class Thread>
__device__ __forceinline__ void load_gathered(Thread &self) {
  using Program = typename Thread::program;
  using gathered = typename Thread::gathered;
  constexpr int K = Thread::K;
  const auto start = [&](int j) {
    return self.stage.origin + min(self.column_of(j), self.last_start);
  };
  gatherer<Program, K>(self.params.gather,
                       self.stage.has_row ? self.stage.indices[gathered::index] : 0, start)
      .add_up(
          Thread::is_aligned ? self.cursor.ids.from_lane(self.cursor.rows_done) : self.cursor.ids,
          self.state_of(gathered{}).packs);
}

// Loads the current tile of every held input that one of `passes` reads. Unless the tile is new, an
// input that is the same in every row is in its registers already.
template <class Thread>
__device__ __forceinline__ void load_tile(Thread &self, uint32_t passes, bool is_new_tile) {
  using Program = typename Thread::program;
  using gathered = typename Thread::gathered;
  for_each_value<Program>(EXT_VALUE_LAMBDA_ {
    using Value = decltype(value);
    if constexpr (Thread::template is_held<Value> && Value::role == EXT_ELEMENT_INPUT) {
      if (passes & value.passes &&
          (is_new_tile || self.params.operands[value.index].changes_with_row))
        load_input(self, value);
    }
  });
  if constexpr (Program::gathers) {  // after the other loads, which then overlap its wait
    if (passes & gathered::passes) load_gathered(self);
  }
  for_each_value<Program>(EXT_VALUE_LAMBDA_ {  // weights last, as their loads often block
    if constexpr (Thread::template is_held<decltype(value)> && decltype(value)::is_column) {
      if (passes & value.passes &&
          (is_new_tile || self.params.operands[value.index].changes_with_row))
        load_input(self, value);
    }
  });
}

// Prefetches the thread's next row into L2. Unlike an early load, that takes no registers.
template <class Thread>
__device__ __forceinline__ void prefetch_next_row(Thread &self) {
  using Program = typename Thread::program;
  constexpr int K = Thread::K;
  for_each_value<Program>(EXT_VALUE_LAMBDA_ {
    using Value = decltype(value);
    [[maybe_unused]] const operand &tensor = self.params.operands[Value::index];
    if constexpr (Value::role == EXT_ROW_INPUT) {
      if (tensor.changes_with_row)
        prefetch(self.stage.addresses[Value::index] + tensor.row_advance);
    } else if constexpr (Value::role == EXT_ELEMENT_INPUT && Value::passes) {
      if (!tensor.changes_with_row || tensor.is_broadcast) return;
#pragma unroll
      for (int j = 0; j < K; j++) {
        if (self.column_of(j) < self.end)
          prefetch(reinterpret_cast<typename Value::element *>(self.stage.addresses[Value::index] +
                                                               tensor.row_advance) +
                   self.column_of(j));
      }
    }
  });
}

// A pass waits for each pack of a weight in turn, which is slow if they come from memory. So the
// group that has the first row prefetches them all into L2. More groups would only queue up for the
// same cache lines.
template <class Thread>
__device__ __forceinline__ void prefetch_weights(Thread &self) {
  using Program = typename Thread::program;
  constexpr int N = Thread::N, K = Thread::K;
  if (self.chunk != 0 || self.segment != 0 || threadIdx.y != 0) return;
  const int stop = Program::team_size ? min(self.end, self.column_of(K)) : self.end;
#pragma unroll 1
  for (int column = 0; column < stop; column += N * self.pack_gap()) {
    for_each_value<Program>(EXT_VALUE_LAMBDA_ {
      if constexpr (decltype(value)::role == EXT_COLUMN_INPUT) {
        if (!self.params.operands[value.index].is_broadcast) prefetch(self.pointer(value, column));
      }
    });
  }
}

// What a kernel with a gather does once, before its first row.
template <class Thread>
__device__ __forceinline__ void start_gather(Thread &self) {
  using Program = typename Thread::program;
  self.last_start = Thread::is_aligned
                        ? last_pack_start<Program>(self.params.width32 - int(self.stage.origin))
                        : ext_min(self.params.width - 1 - self.stage.origin, INT32_MAX);
  if constexpr (Thread::is_aligned) {
    self.end = self.part_end;
    prefetch_weights(self);
    self.cursor.load_ids(self.stage, self.chunk);
  }
}

}  // namespace ext::rows

#endif
