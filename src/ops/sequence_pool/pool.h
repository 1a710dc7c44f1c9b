/* What the pooling ops have in common. Each pools a list of *slots*, and puts the results side by
 * side. A slot's rows are those of x, or those of a table that its ids pick.
 *
 * Work is cut by merge-path partitioning. A slot's rows and its sequences' ends form one list, the
 * *path*, on which sequence s starts at offsets[s] + s. A CPU task or a GPU block takes an equal
 * partition of the path, so skewed lengths don't unbalance the work, and a *strip* of the columns.
 *
 *   offsets      0 2 2 9 10
 *   path         r r | | r r r r r r r | r |        r is a row, and | the end of a sequence
 *   partitions   0 0 0 0 0 1 1 1 1 1 2 2 2 2
 *
 * The third sequence here crosses partitions. It leaves a *partial* result in each, and a second
 * pass joins those in a fixed order. The cuts don't depend on the threads, so nor do the bits. */
#pragma once

#include <ext_tensor/fault.h>
#include <ext_tensor/numeric.h>
#include <ext_tensor/shape.h>
#include <math.h>

EXT_BEGIN_C

#define POOL_TYPES "sum | average/mean | sqrt | max | min | first | last"
#define POOL_FLOATS "T: float16 | bfloat16 | float32 | float64"

/* In the order of POOL_TYPES. */
typedef enum pool_kind {
  POOL_SUM,
  POOL_AVERAGE,
  POOL_SQRT,
  POOL_MAX,
  POOL_MIN,
  POOL_FIRST,
  POOL_LAST
} pool_kind;

/* It is kept small, as hundreds of them travel in the parameters of one GPU kernel. */
typedef struct pool_slot {
  const void *x; /* or the table. NULL for a gradient that does not read it */
  const void *offsets;
  const void *ids, *weights; /* one for each row; NULL without a table, or without weights */
  void *x_grad;              /* dense, with a row for each id if there are ids; NULL for a pool */
  int64_t rows, table_rows, width;
  int64_t stride; /* from a row of x to the next, in elements. Without ids, at least `width` */
  int64_t column; /* of y, at which this slot starts */
  int16_t number; /* in the caller's lists, or -1 for an op that takes none */
  int16_t table;  /* likewise */
  ext_dtype offsets_dtype : 8, ids_dtype : 8;
  pool_kind type : 8;
} pool_slot;

typedef struct pool_job {
  void *y; /* a pool's result, or the y_grad that a gradient reads */
  void *stream;
  ext_dtype dtype;
  bool is_on_gpu;
  int64_t sequences, y_width;
  double pad_value;
  int64_t slot_count;
  pool_slot *slots; /* all with an x_grad, or all without */
} pool_job;

/* ---- job.c ---- */

/* A job with room for `capacity` slots, which the caller frees. `y` is the result or its gradient.
 */
ext_status pool_job_open(const ext_tensor *y, int64_t capacity, pool_job *job);

/* Adds a slot with no x yet, and moves `y_width` past it. */
pool_slot *pool_job_add(pool_job *job, const ext_tensor *offsets, int64_t rows, int64_t width,
                        int64_t type);

/* Sets a slot's x and stride. */
ext_status pool_read_rows(ext_call *call, const ext_tensor *x, pool_slot *slot);

/* Runs the pools, or their gradients if the slots have an x_grad. */
ext_status pool_job_run(ext_call *call, const pool_job *job);

/* The shape rules of a concat and of its gradient, given the sum of the slots' widths. */
ext_status pool_set_result_shape(ext_call *call, ext_extent width);
ext_status pool_check_gradient_shape(ext_call *call, ext_extent width, const char *inputs);

typedef ext_status pool_kernel(ext_call *call, const pool_job *job);
pool_kernel pool_gpu, pool_grad_gpu;
pool_kernel pick_gpu, pool_direct_gpu; /* for pool_gpu: a job's first and last, and its others */

/* ---- checks.c ---- */

ext_fault_describer describe_bad_slot; /* takes what bad_offsets or bad_id gave */

/* Checks offsets and ids on the CPU. Also finds the longest sequence, since short ones need no
 * partial results. */
ext_status check_slots(const pool_job *job, int64_t *longest);

EXT_END_C

EXT_INLINE bool has_winners(pool_kind type) { return type == POOL_MAX || type == POOL_MIN; }

/* A pool needs all of a sequence, unless it picks an end. A gradient does only to find winners. */
EXT_INLINE bool leaves_partials(const pool_slot *slot) {
  return slot->x_grad ? has_winners(slot->type) : slot->type < POOL_FIRST;
}

/* A partition has two partial results for each column. With so many steps, those take 0.9% of the
 * bytes that it moves. */
EXT_INLINE int64_t min_partition(const pool_slot *slot, int64_t partial_bytes, int64_t size) {
  return leaves_partials(slot) ? partial_bytes * 2 * 110 / (slot->x_grad ? 2 * size : size) : 1;
}

EXT_INLINE double divisor_of(pool_kind type, int64_t length) {
  return type == POOL_AVERAGE ? (double)length : type == POOL_SQRT ? sqrt((double)length) : 1;
}

EXT_INLINE int64_t offset_at(const pool_slot *slot, int64_t position) {
  return ext_index_at(slot->offsets, slot->offsets_dtype, position);
}

EXT_INLINE int64_t id_at(const pool_slot *slot, int64_t row) {
  return ext_index_at(slot->ids, slot->ids_dtype, row);
}

EXT_INLINE bool is_valid_id(const pool_slot *slot, int64_t id) {
  return (uint64_t)id < (uint64_t)slot->table_rows;
}

/* Whether offsets `begin` and `end` may stand at `sequence` and after it. */
EXT_INLINE bool is_valid_sequence(const pool_slot *slot, int64_t sequences, int64_t sequence,
                                  int64_t begin, int64_t end) {
  return (sequence == 0 ? begin == 0 : begin >= 0) && begin <= end &&
         (sequence + 1 >= sequences ? end == slot->rows : end <= slot->rows);
}

/* The first value of a fault. */
enum { BAD_ID, BAD_OFFSETS_OF_ROWS, BAD_OFFSETS_OF_IDS };

EXT_INLINE ext_fault bad_offsets(const pool_slot *slot, int64_t sequences, int64_t sequence,
                                 int64_t begin, int64_t end) {
  ext_fault fault = {{slot->ids ? BAD_OFFSETS_OF_IDS : BAD_OFFSETS_OF_ROWS, slot->number,
                      slot->rows, sequences, sequence, begin, end, offset_at(slot, 0)}};
  return fault;
}

EXT_INLINE ext_fault bad_id(const pool_slot *slot, int64_t row) {
  ext_fault fault = {{BAD_ID, slot->number, id_at(slot, row), row, slot->table, slot->table_rows}};
  return fault;
}
