// What the GPU's two ways to pool share: the walk of blocks.cuh, and the runs of runs.cuh.
#pragma once

#include "../launch.cuh"
#include "pool.h"

constexpr int chunk_bytes = 16;  // the widest access
constexpr int line_bytes = 128;

// A concat's blocks come in rounds, each with a part of every slot. So the slots pass a row of y at
// about the same time, and its cache lines are whole before they leave for memory.
inline int64_t rounds_for(int slot_count, int64_t y_bytes) {
  constexpr int round_bytes = 8 << 20;  // of y: stay in the L2 cache until every slot has come by
  constexpr int max_rounds = 1024;  // bounds the idle blocks of slots that are too small for them
  return slot_count > 1 ? ext_min(y_bytes / round_bytes + 1, max_rounds) : 1;
}

inline ext_status too_large() {
  return ext_fail(EXT_INVALID_ARGUMENT, "the result is too large for one launch");
}

extern __shared__ __align__(line_bytes)
char shared_memory[];

// Places in shared memory are kept as offsets: through a stored pointer, accesses would be generic.
template <class T>
__device__ T *shared_at(int offset) {
  return reinterpret_cast<T *>(shared_memory + offset);
}
