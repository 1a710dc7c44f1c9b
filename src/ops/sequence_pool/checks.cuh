// Checks offsets and ids on a GPU. Each function gives whether they are valid, and reports them if
// not.
#pragma once

#include <ext_tensor/cuda.cuh>

#include "../launch.cuh"
#include "pool.h"

// With no sequences, number 0 stands for the one entry that there is.
__device__ inline bool check_sequence(const ext_fault_sink &sink, const pool_slot &s,
                                      int64_t sequences, int64_t sequence) {
  int64_t begin = offset_at(&s, sequence), end = offset_at(&s, ext_min(sequence + 1, sequences));
  if (is_valid_sequence(&s, sequences, sequence, begin, end)) return true;
  ext::report(sink, bad_offsets(&s, sequences, sequence, begin, end));
  return false;
}

__device__ inline bool check_id(const ext_fault_sink &sink, const pool_slot &s, int64_t row) {
  if (is_valid_id(&s, id_at(&s, row))) return true;
  ext::report(sink, bad_id(&s, row));
  return false;
}
