/* The pooling ops: sequence_pool, sequence_pool_concat, embedding_pool, and their gradients.
 *
 * WHAT THEY COMPUTE. `offsets` cuts the rows of x into sequences: sequence s is rows offsets[s] up
 * to offsets[s + 1]. A pool reduces each sequence to one row of y, by its sum, its max and so on.
 * One such input, with its offsets and pool type, is a *slot*. sequence_pool has one slot.
 * sequence_pool_concat has many, and puts their results side by side. embedding_pool is the same,
 * but a slot's row i is the row ids[i] of a table.
 *
 * THE ALGORITHM is a segmented reduction with merge-path partitioning. Giving each thread the same
 * number of sequences would be unfair when one is huge, and giving it the same number of rows would
 * be unfair when many are empty. So a slot's rows and its sequences' ends are merged into one list
 * of *items*, the merge path, and that is cut into equal *partitions*:
 *
 *   offsets      0 2 2 9 10
 *   merge path   r r | | r r r r r r r | r |       r is a row, and | the end of a sequence
 *   sequence     0 0 0 1 2 2 2 2 2 2 2 2 3 3
 *   partition    0 0 0 0 0 1 1 1 1 1 2 2 2 2
 *
 * The path is never stored. Sequence s starts at item offsets[s] + s, so a search of the offsets
 * finds where a partition begins. Wide rows are also cut into column tiles. A CPU task or a GPU
 * block takes one column tile of one partition.
 *
 * Sequence 2 above crosses partitions. The first pass leaves a partial result for it in each of
 * them, and a second pass combines those in a fixed order. There are no atomics, and the partitions
 * don't depend on the number of CPU threads, so a call gives the same bits every time.
 *
 * THE FILES, in the order of a call:
 *
 *   declare    sequence_pool.c, embedding_pool.c, embedding_pool_grad.c
 *   prepare    job.c turns tensors into a pool_job; checks.c and checks.cuh check offsets and ids
 *   CPU        cpu_tasks.c plans the partitions; pool_cpu.c and pool_grad_cpu.c run them
 *   GPU        gpu_plan.cu plans the partitions; gpu_plan.cuh lists the kernels
 *
 * The gradient of embedding_pool has further steps, which embedding_pool.h describes. */
#pragma once

#include <ext_tensor/fault.h>
#include <ext_tensor/numeric.h>
#include <ext_tensor/shape.h>
#include <math.h>

EXT_BEGIN_C

/* Parts of the ops' declarations. */
#define POOL_TYPES "sum | average/mean | sqrt | max | min | first | last"
#define POOL_FLOATS "T: float16 | bfloat16 | float32 | float64"

/* In the order of POOL_TYPES. Code relies on it: `type < POOL_MAX` is true of the three sums, and
 * `type >= POOL_FIRST` of the two that copy one row. */
typedef enum pool_kind {
  POOL_SUM,
  POOL_AVERAGE,
  POOL_SQRT,
  POOL_MAX,
  POOL_MIN,
  POOL_FIRST,
  POOL_LAST
} pool_kind;

/* One input of a pool, and where its result goes. It is kept small, as hundreds of them travel in
 * the params of one GPU kernel. */
typedef struct pool_slot {
  const void *x;       /* the rows, or the table. NULL in a gradient that does not read them */
  const void *offsets; /* one more than there are sequences */
  const void *ids, *weights; /* one for each row; NULL without a table, or without weights */
  void *x_grad;              /* dense, with a row for each id if there are ids; NULL for a pool */
  int64_t rows, table_rows, width; /* with a table, `rows` is the number of ids */
  int64_t stride; /* from a row of x to the next, in elements. Without ids, at least `width` */
  int64_t column; /* the column of y at which this slot's result starts */
  int16_t number; /* for messages: its index in the op's lists, or -1 in sequence_pool */
  int16_t table;  /* the index of its table, if it has ids */
  ext_dtype offsets_dtype : 8, ids_dtype : 8;
  pool_kind type : 8;
} pool_slot;

/* One call of a pool or of its gradient. All slots have the same number of sequences, and y is a
 * dense matrix of `sequences` rows and `y_width` columns. */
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

/* Starts a job with room for `capacity` slots. `y` is the result or its gradient. The caller frees
 * `job->slots`. */
ext_status pool_job_open(const ext_tensor *y, int64_t capacity, pool_job *job);

/* Adds a slot that has no x yet, and gives it the next `width` columns of y. */
pool_slot *pool_job_add(pool_job *job, const ext_tensor *offsets, int64_t rows, int64_t width,
                        int64_t type);

/* Sets a slot's x and stride, copying the tensor to scratch if the kernels can't read its
 * layout. */
ext_status pool_slot_set_x(ext_call *call, const ext_tensor *x, pool_slot *slot);

/* Runs the pools, or their gradients if the slots have an x_grad. */
ext_status pool_job_run(ext_call *call, const pool_job *job);

/* The shape rules of an op with many slots and of its gradient, given the sum of the slots' widths.
 * `inputs` names the slots in a message. */
ext_status pool_set_result_shape(ext_call *call, ext_extent width);
ext_status pool_check_gradient_shape(ext_call *call, ext_extent width, const char *inputs);

/* Runs a job on one device. */
typedef ext_status pool_kernel(ext_call *call, const pool_job *job);
pool_kernel pool_gpu, pool_grad_gpu;
/* Parts of pool_gpu: the slots that take the first or last row, and the other slots with ids. */
pool_kernel pool_first_last_gpu, pool_direct_gpu;

/* ---- checks.c ---- */

/* Fails with the message for a fault from bad_offsets_fault or bad_id_fault. */
ext_fault_describer describe_pool_fault;

/* Checks a job's offsets and ids on the CPU. Also gives the length of the longest sequence, since a
 * job with only short ones needs no partial results. */
ext_status check_slots(const pool_job *job, int64_t *longest);

EXT_END_C

EXT_INLINE bool is_max_or_min(pool_kind type) { return type == POOL_MAX || type == POOL_MIN; }

/* Whether a sequence that crosses partitions leaves partial results. In a pool it does, except for
 * first and last. In a gradient it does only for max and min, which must find the extreme again. */
EXT_INLINE bool leaves_partials(const pool_slot *slot) {
  return slot->x_grad ? is_max_or_min(slot->type) : slot->type < POOL_FIRST;
}

/* The fewest items that a partition should have, so that its partial results stay cheap. It has two
 * of `partial_bytes` for each column, and each item moves `element_bytes` for each column, or twice
 * that in a gradient. */
EXT_INLINE int64_t min_partition_items(const pool_slot *slot, int64_t partial_bytes,
                                       int64_t element_bytes) {
  enum { MOVED_PER_PARTIAL_BYTE = 110 }; /* so partial results add under 1% to the traffic */
  return leaves_partials(slot) ? partial_bytes * 2 * MOVED_PER_PARTIAL_BYTE /
                                     (slot->x_grad ? 2 * element_bytes : element_bytes)
                               : 1;
}

/* What the sum of a sequence of `length` rows is divided by. */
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

/* Whether `begin` and `end` are valid as offsets[sequence] and offsets[sequence + 1]. Offsets must
 * start at 0, never fall, and end at the number of rows. */
EXT_INLINE bool is_valid_sequence(const pool_slot *slot, int64_t sequences, int64_t sequence,
                                  int64_t begin, int64_t end) {
  return (sequence == 0 ? begin == 0 : begin >= 0) && begin <= end &&
         (sequence + 1 >= sequences ? end == slot->rows : end <= slot->rows);
}

/* A fault is a few integers that describe a bad value; see ext_tensor/fault.h. The first says which
 * of these it is, and checks.c reads the others in the order in which they are written below. */
enum { BAD_ID, BAD_OFFSETS_OF_ROWS, BAD_OFFSETS_OF_IDS };

EXT_INLINE ext_fault bad_offsets_fault(const pool_slot *slot, int64_t sequences, int64_t sequence,
                                       int64_t begin, int64_t end) {
  ext_fault fault = {{slot->ids ? BAD_OFFSETS_OF_IDS : BAD_OFFSETS_OF_ROWS, slot->number,
                      slot->rows, sequences, sequence, begin, end, offset_at(slot, 0)}};
  return fault;
}

EXT_INLINE ext_fault bad_id_fault(const pool_slot *slot, int64_t row) {
  ext_fault fault = {{BAD_ID, slot->number, id_at(slot, row), row, slot->table, slot->table_rows}};
  return fault;
}
