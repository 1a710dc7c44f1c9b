/* Finds bad offsets and ids on the CPU, and words them for both devices. */
#include <inttypes.h>
#include <stdatomic.h>

#include "pool.h"

enum { OFFSETS_PER_THREAD = 1 << 13 }; /* take longer to check than waking a thread does */

static ext_status describe_bad_offsets(const int64_t *v) {
  int64_t slot = v[1], rows = v[2], sequences = v[3], at = v[4], begin = v[5], end = v[6];
  int64_t first = v[7];
  char offsets[32] = "offsets", x[32] = "x";
  const bool of_ids = v[0] == BAD_OFFSETS_OF_IDS;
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

ext_status describe_bad_slot(ext_fault fault) {
  const int64_t *v = fault.values;
  if (v[0] != BAD_ID) return describe_bad_offsets(v);
  return ext_fail(EXT_OUT_OF_RANGE,
                  "ids[%d] holds %" PRId64 " at %" PRId64 ", but tables[%d] has %" PRId64 " rows",
                  (int)v[1], v[2], v[3], (int)v[4], v[5]);
}

typedef struct survey {
  const pool_job *job;
  _Atomic int64_t longest;
} survey;

/* Checks sequences `first` to `last` of a slot. The common case has no branch to mispredict. */
EXT_INLINE ext_status check_as(ext_dtype dtype, const pool_slot *slot, int64_t sequences,
                               int64_t first, int64_t last, int64_t *longest) {
  int64_t begin = offset_at(slot, first), end = offset_at(slot, ext_min(last, sequences));
  uint64_t most = 0, signs = (uint64_t)begin; /* a fall is a length past any count of rows */
  for (int64_t s = first; s < ext_min(last, sequences); s++) {
    uint64_t next = (uint64_t)ext_index_at(slot->offsets, dtype, s + 1);
    uint64_t length = next - (uint64_t)ext_index_at(slot->offsets, dtype, s);
    most = length > most ? length : most;
    signs |= next;
  }
  bool is_valid = (most | signs) <= INT64_MAX && (first > 0 || begin == 0) &&
                  (last < sequences ? end <= slot->rows : end == slot->rows);
  for (int64_t s = first; !is_valid && s < last; s++, begin = end) {
    end = offset_at(slot, ext_min(s + 1, sequences));
    if (!is_valid_sequence(slot, sequences, s, begin, end))
      return describe_bad_slot(bad_offsets(slot, sequences, s, begin, end));
  }
  *longest = ext_max(*longest, (int64_t)most);
  return EXT_OK;
}

/* The items are the sequences of all slots. With none, a slot still has an entry to check. */
static ext_status check_range(int64_t begin, int64_t end, void *context) {
  survey *all = context;
  int64_t sequences = all->job->sequences, each = ext_max(sequences, 1), longest = 0;
  for (int64_t i = begin / each; i * each < end; i++) {
    const pool_slot *slot = &all->job->slots[i];
    int64_t first = ext_max(begin - i * each, 0), last = ext_min(end - i * each, each);
    EXT_TRY(slot->offsets_dtype == EXT_INT64
                ? check_as(EXT_INT64, slot, sequences, first, last, &longest)
                : check_as(EXT_INT32, slot, sequences, first, last, &longest));
  }
  int64_t seen = all->longest;
  while (seen < longest && !atomic_compare_exchange_weak(&all->longest, &seen, longest)) continue;
  return EXT_OK;
}

/* An id is bad if it is negative, or its distance to the last row is. */
EXT_INLINE uint64_t signs_of(ext_dtype dtype, const pool_slot *slot, int64_t begin, int64_t end) {
  uint64_t signs = 0;
  for (int64_t row = begin; row < end; row++) {
    const uint64_t id = (uint64_t)ext_index_at(slot->ids, dtype, row);
    signs |= id | ((uint64_t)slot->table_rows - 1 - id);
  }
  return signs;
}

static ext_status check_ids(int64_t begin, int64_t end, void *context) {
  const pool_slot *slot = context;
  const uint64_t signs = slot->ids_dtype == EXT_INT64 ? signs_of(EXT_INT64, slot, begin, end)
                                                      : signs_of(EXT_INT32, slot, begin, end);
  if (signs <= INT64_MAX) return EXT_OK;
  while (is_valid_id(slot, id_at(slot, begin))) begin++;
  return describe_bad_slot(bad_id(slot, begin));
}

ext_status check_slots(const pool_job *job, int64_t *longest) {
  survey all = {job, 0};
  EXT_TRY(ext_parallel_for(job->slot_count * ext_max(job->sequences, 1), OFFSETS_PER_THREAD,
                           check_range, &all));
  *longest = all.longest;
  for (pool_slot *slot = job->slots; slot < job->slots + job->slot_count; slot++) {
    if (slot->ids) EXT_TRY(ext_parallel_for(slot->rows, OFFSETS_PER_THREAD, check_ids, slot));
  }
  return EXT_OK;
}
