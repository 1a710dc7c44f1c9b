/* What the pooling ops share between their files. sequence_pool is a concat of one slot.
 *
 * Work is cut by rows, not by sequences, so skewed lengths still share evenly. Lay a slot out as a
 * path on which sequence s takes its rows and then one more step, so that it starts at
 * offsets[s] + s. A CPU task or a GPU block has a stretch of that path and a strip of the columns.
 * A sequence that crosses stretches leaves a share in each, and a second pass joins them in a fixed
 * order. Where the cuts fall does not depend on the threads, and so nor do the result's bits. */
#pragma once

#include <ext_tensor/fault.h>
#include <ext_tensor/numeric.h>
#include <math.h>

EXT_BEGIN_C

/* In the order of the declared choices. */
typedef enum pool_kind {
  POOL_SUM,
  POOL_AVERAGE,
  POOL_SQRT,
  POOL_MAX,
  POOL_MIN,
  POOL_FIRST,
  POOL_LAST
} pool_kind;

typedef struct pool_slot {
  const void *x; /* NULL for a gradient that does not read it */
  const void *offsets;
  void *x_grad; /* dense; NULL for a pool */
  int64_t rows, width;
  int64_t stride; /* from a row of x to the next, in elements: at least `width` */
  int64_t column; /* of y, at which this slot starts */
  ext_dtype offsets_dtype;
  pool_kind type;
  int number; /* in the caller's lists, or -1 outside a concat */
} pool_slot;

typedef struct pool_job {
  void *y; /* a pool's result, or the y_grad that a gradient reads */
  void *stream;
  ext_dtype dtype;
  int64_t sequences, y_width;
  double pad_value;
  int64_t slot_count;
  const pool_slot *slots; /* of a gradient, only those that want one */
} pool_job;

typedef ext_status pool_kernel(ext_call *call, const pool_job *job);
pool_kernel pool_gpu, pool_grad_gpu;
pool_kernel pick_gpu; /* the first and last of a job, for pool_gpu */

ext_fault_describer describe_bad_offsets;

/* For offsets on the CPU. Also finds the longest sequence, since short ones need no shares. */
ext_status check_offsets(const pool_job *job, int64_t *longest);

EXT_END_C

EXT_INLINE bool has_winners(pool_kind type) { return type == POOL_MAX || type == POOL_MIN; }

/* A gradient needs the whole of a sequence only for a max or min, and a pool for any but its ends.
 */
EXT_INLINE bool leaves_shares(const pool_slot *slot) {
  return slot->x_grad ? has_winners(slot->type) : slot->type < POOL_FIRST;
}

/* A stretch has two shares for each column. With so many steps they take 0.9% of the input. */
EXT_INLINE int64_t min_stretch(int64_t share_bytes, int64_t element_bytes) {
  return ext_max(share_bytes * 2 * 110 / element_bytes, 1);
}

EXT_INLINE double divisor_of(pool_kind type, int64_t length) {
  return type == POOL_AVERAGE ? (double)length : type == POOL_SQRT ? sqrt((double)length) : 1;
}

EXT_INLINE int64_t offset_at(const pool_slot *slot, int64_t position) {
  return ext_index_at(slot->offsets, slot->offsets_dtype, position);
}

/* Whether offsets `begin` and `end` may stand at `sequence` and after it. */
EXT_INLINE bool is_valid_sequence(const pool_slot *slot, int64_t sequences, int64_t sequence,
                                  int64_t begin, int64_t end) {
  return (sequence == 0 ? begin == 0 : begin >= 0) && begin <= end &&
         (sequence + 1 >= sequences ? end == slot->rows : end <= slot->rows);
}

EXT_INLINE ext_fault bad_offsets(const pool_slot *slot, int64_t sequences, int64_t sequence,
                                 int64_t begin, int64_t end) {
  ext_fault fault = {
      {slot->number, slot->rows, sequences, sequence, begin, end, offset_at(slot, 0)}};
  return fault;
}
