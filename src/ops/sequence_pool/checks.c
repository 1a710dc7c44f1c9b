/* Checks offsets and ids on the CPU, and writes the messages about bad ones for both devices.
 *
 * Each check first runs a loop with no branches, which only tells whether all values are valid. If
 * they are not, a second loop finds the first bad one. */
#include <inttypes.h>
#include <stdatomic.h>

#include "pool.h"

/* The fewest offsets or ids for a thread. Checking these takes longer than waking it does. */
enum { VALUES_PER_THREAD = 1 << 13 };

static ext_status describe_bad_offsets(const int64_t *values) {
  int64_t slot = values[1], rows = values[2], sequences = values[3], at = values[4],
          begin = values[5], end = values[6];
  int64_t first = values[7];
  char offsets[32] = "offsets", x[32] = "x";
  const bool of_ids = values[0] == BAD_OFFSETS_OF_IDS;
  const char *unit = of_ids ? "ids" : "rows";
  if (slot >= 0) {
    snprintf(offsets, sizeof offsets, "offsets[%d]", (int)slot);
    snprintf(x, sizeof x, "%s[%d]", of_ids ? "ids" : "xs", (int)slot);
  }
  const char *lengths = "if these are lengths, pass their running sum, with a 0 in front";
  if (first != 0)
    return ext_fail(EXT_INVALID_ARGUMENT, "%s starts at %" PRId64 ", but must start at 0; %s",
                    offsets, first, lengths);
  if (begin < 0 || end > rows) {
    return ext_fail(EXT_INVALID_ARGUMENT,
                    "%s holds %" PRId64 " at %" PRId64 ", but %s has %" PRId64 " %s", offsets,
                    begin < 0 ? begin : end, begin < 0 ? at : at + 1, x, rows, unit);
  }
  if (end < begin) {
    return ext_fail(EXT_INVALID_ARGUMENT,
                    "%s falls from %" PRId64 " to %" PRId64 " at %" PRId64
                    ", but must never fall; %s",
                    offsets, begin, end, at + 1, lengths);
  }
  return ext_fail(EXT_INVALID_ARGUMENT,
                  "%s ends at %" PRId64 " after %" PRId64 " entries, but %s has %" PRId64
                  " %s; is the last entry missing, or are these lengths?",
                  offsets, end, sequences + 1, x, rows, unit);
}

ext_status describe_pool_fault(ext_fault fault) {
  const int64_t *values = fault.values;
  if (values[0] != BAD_ID) return describe_bad_offsets(values);
  return ext_fail(EXT_OUT_OF_RANGE,
                  "ids[%d] holds %" PRId64 " at %" PRId64 ", but tables[%d] has %" PRId64 " rows",
                  (int)values[1], values[2], values[3], (int)values[4], values[5]);
}

/* What the threads that check a job's offsets share. */
typedef struct offsets_check {
  const pool_job *job;
  _Atomic int64_t longest;
} offsets_check;

/* Checks sequences `first` up to `last` of a slot, and raises `*longest` to the longest of them. */
EXT_INLINE ext_status check_sequences(ext_dtype dtype, const pool_slot *slot, int64_t sequences,
                                      int64_t first, int64_t last, int64_t *longest) {
  int64_t begin = offset_at(slot, first), end = offset_at(slot, ext_min(last, sequences));
  /* As unsigned numbers, both a negative offset and a negative length have their top bit set. */
  uint64_t max_length = 0, sign_bits = (uint64_t)begin;
  for (int64_t s = first; s < ext_min(last, sequences); s++) {
    uint64_t next = (uint64_t)ext_index_at(slot->offsets, dtype, s + 1);
    uint64_t length = next - (uint64_t)ext_index_at(slot->offsets, dtype, s);
    max_length = length > max_length ? length : max_length;
    sign_bits |= next;
  }
  bool is_valid = (max_length | sign_bits) <= INT64_MAX && (first > 0 || begin == 0) &&
                  (last < sequences ? end <= slot->rows : end == slot->rows);
  for (int64_t s = first; !is_valid && s < last; s++, begin = end) {
    end = offset_at(slot, ext_min(s + 1, sequences));
    if (!is_valid_sequence(slot, sequences, s, begin, end))
      return describe_pool_fault(bad_offsets_fault(slot, sequences, s, begin, end));
  }
  *longest = ext_max(*longest, (int64_t)max_length);
  return EXT_OK;
}

/* Checks a range of the sequences of all slots, numbered slot by slot. A slot with no sequences
 * counts as one, since it still has an offset to check. */
static ext_status check_offsets(int64_t begin, int64_t end, void *context) {
  offsets_check *check = context;
  int64_t sequences = check->job->sequences, per_slot = ext_max(sequences, 1), longest = 0;
  for (int64_t i = begin / per_slot; i * per_slot < end; i++) {
    const pool_slot *slot = &check->job->slots[i];
    int64_t first = ext_max(begin - i * per_slot, 0), last = ext_min(end - i * per_slot, per_slot);
    EXT_TRY(slot->offsets_dtype == EXT_INT64
                ? check_sequences(EXT_INT64, slot, sequences, first, last, &longest)
                : check_sequences(EXT_INT32, slot, sequences, first, last, &longest));
  }
  int64_t seen = check->longest;
  while (seen < longest && !atomic_compare_exchange_weak(&check->longest, &seen, longest)) continue;
  return EXT_OK;
}

/* The result has its top bit set if any id is bad: that is, if the id is negative, or its distance
 * to the table's last row is. */
EXT_INLINE uint64_t id_sign_bits(ext_dtype dtype, const pool_slot *slot, int64_t begin,
                                 int64_t end) {
  uint64_t sign_bits = 0;
  for (int64_t row = begin; row < end; row++) {
    const uint64_t id = (uint64_t)ext_index_at(slot->ids, dtype, row);
    sign_bits |= id | ((uint64_t)slot->table_rows - 1 - id);
  }
  return sign_bits;
}

static ext_status check_ids(int64_t begin, int64_t end, void *context) {
  const pool_slot *slot = context;
  const uint64_t sign_bits = slot->ids_dtype == EXT_INT64
                                 ? id_sign_bits(EXT_INT64, slot, begin, end)
                                 : id_sign_bits(EXT_INT32, slot, begin, end);
  if (sign_bits <= INT64_MAX) return EXT_OK;
  while (is_valid_id(slot, id_at(slot, begin))) begin++;
  return describe_pool_fault(bad_id_fault(slot, begin));
}

ext_status check_slots(const pool_job *job, int64_t *longest) {
  offsets_check check = {job, 0};
  EXT_TRY(ext_parallel_for(job->slot_count * ext_max(job->sequences, 1), VALUES_PER_THREAD,
                           check_offsets, &check));
  *longest = check.longest;
  for (pool_slot *slot = job->slots; slot < job->slots + job->slot_count; slot++) {
    if (slot->ids) EXT_TRY(ext_parallel_for(slot->rows, VALUES_PER_THREAD, check_ids, slot));
  }
  return EXT_OK;
}
