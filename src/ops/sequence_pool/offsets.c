/* Finds bad offsets on the CPU, and words them for both devices. */
#include <inttypes.h>

#include "pool.h"

ext_status describe_bad_offsets(ext_fault fault) {
  int64_t slot = fault.values[0], rows = fault.values[1], sequences = fault.values[2];
  int64_t at = fault.values[3], begin = fault.values[4], end = fault.values[5],
          first = fault.values[6];
  char offsets[32] = "offsets", x[32] = "x";
  if (slot >= 0) {
    snprintf(offsets, sizeof offsets, "offsets[%d]", (int)slot);
    snprintf(x, sizeof x, "xs[%d]", (int)slot);
  }
  const char *lengths = "if these are lengths, pass their running sum, with a 0 in front";
  if (first != 0)
    return ext_fail(EXT_INVALID_ARGUMENT, "%s starts at %" PRId64 ", but must start at 0; %s",
                    offsets, first, lengths);
  if (begin < 0 || end > rows) {
    return ext_fail(EXT_INVALID_ARGUMENT,
                    "%s holds %" PRId64 " at %" PRId64 ", but %s has %" PRId64 " rows", offsets,
                    begin < 0 ? begin : end, begin < 0 ? at : at + 1, x, rows);
  }
  if (end < begin) {
    return ext_fail(EXT_INVALID_ARGUMENT,
                    "%s falls from %" PRId64 " to %" PRId64 " at %" PRId64
                    ", but must never fall; %s",
                    offsets, begin, end, at + 1, lengths);
  }
  return ext_fail(EXT_INVALID_ARGUMENT,
                  "%s ends at %" PRId64 " after %" PRId64 " entries, but %s has %" PRId64
                  " rows; is the last entry missing, or are these lengths?",
                  offsets, end, sequences + 1, x, rows);
}

ext_status check_offsets(const pool_slot *slot, int64_t slot_number, int64_t sequences,
                         int64_t *longest) {
  int64_t begin = offset_at(slot, 0), most = 0;
  for (int64_t s = 0; s < ext_max(sequences, 1); s++) {
    int64_t end = sequences ? offset_at(slot, s + 1) : begin;
    if (!is_valid_sequence(slot, sequences, s, begin, end))
      return describe_bad_offsets(bad_offsets(slot, slot_number, sequences, s, begin, end));
    most = ext_max(most, end - begin);
    begin = end;
  }
  *longest = most;
  return EXT_OK;
}
