// Checks offsets and ids inside a GPU kernel. Each function returns whether its value is valid. If
// not, it reports a fault, which a later call on the stream raises.
#pragma once

#include <ext_tensor/cuda.cuh>

#include "../launch.cuh"
#include "pool.h"

// If there are no sequences, pass 0 as `sequence` to check the single offset.
__device__ inline bool check_sequence(const ext_fault_sink &sink, const pool_slot &slot,
                                      int64_t sequences, int64_t sequence) {
  int64_t begin = offset_at(&slot, sequence),
          end = offset_at(&slot, ext_min(sequence + 1, sequences));
  if (is_valid_sequence(&slot, sequences, sequence, begin, end)) return true;
  ext::report(sink, bad_offsets_fault(&slot, sequences, sequence, begin, end));
  return false;
}

__device__ inline bool check_id(const ext_fault_sink &sink, const pool_slot &slot, int64_t row) {
  if (is_valid_id(&slot, id_at(&slot, row))) return true;
  ext::report(sink, bad_id_fault(&slot, row));
  return false;
}
