/* What the pooling ops share between their files. sequence_pool is a concat of one slot. */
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
  const void *x, *offsets;
  int64_t rows, width;
  int64_t column; /* of the output, at which this slot starts */
  ext_dtype offsets_dtype;
  pool_kind type;
} pool_slot;

typedef struct pool_job {
  void *out, *stream;
  ext_dtype dtype;
  int64_t sequences, out_width;
  double pad_value;
  bool is_concat;
  int64_t slot_count;
  const pool_slot *slots;
} pool_job;

typedef ext_status pool_kernel(ext_call *call, const pool_job *job);
pool_kernel pool_gpu;

typedef struct pool_grad_slot {
  pool_slot forward; /* whose x is NULL unless it is a max or a min */
  void *x_grad;
  int64_t number; /* in the caller's lists, or -1 outside a concat */
} pool_grad_slot;

typedef struct pool_grad_job {
  const void *y_grad;
  void *stream;
  ext_dtype dtype;
  int64_t sequences, y_width;
  int64_t slot_count;
  const pool_grad_slot *slots; /* only those whose gradient is wanted */
} pool_grad_job;

typedef ext_status pool_grad_kernel(ext_call *call, const pool_grad_job *job);
pool_grad_kernel pool_grad_gpu;

ext_fault_describer describe_bad_offsets;

/* For offsets on the CPU. Also finds the longest sequence, since short ones need no shares. */
ext_status check_offsets(const pool_slot *slot, int64_t slot_number, int64_t sequences,
                         int64_t *longest);

EXT_END_C

EXT_INLINE bool has_winners(pool_kind type) { return type == POOL_MAX || type == POOL_MIN; }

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

/* `slot_number` is -1 outside a concat. */
EXT_INLINE ext_fault bad_offsets(const pool_slot *slot, int64_t slot_number, int64_t sequences,
                                 int64_t sequence, int64_t begin, int64_t end) {
  ext_fault fault = {
      {slot_number, slot->rows, sequences, sequence, begin, end, offset_at(slot, 0)}};
  return fault;
}
