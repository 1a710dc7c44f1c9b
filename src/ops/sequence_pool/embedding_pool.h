/* What embedding_pool and its gradients share. The op itself is a pool whose slots have ids; see
 * pool.h.
 *
 * The tables' gradients are computed by table_grad.h, in which each id is an *entry* that adds a
 * *term* to its row of the table. Here a term is a row in memory times a factor:
 *
 *   pool type               the row                                  the factor
 *   sum, average, sqrt      its sequence's row of y_grad             weight / divisor
 *   max, min, first, last   its own row of x_grad, in scratch        weight
 *
 * x_grad is what sequence_pool's gradient gives for the looked-up rows. A weight's gradient is the
 * dot product of the id's row of the table with its term, taken without the weight.
 *
 * embedding_pool_grad.c runs the steps, and entries_cpu.c and entries_gpu.cu write the entries. */
#pragma once

#include "../table_grad/table_grad.h"
#include "pool.h"

EXT_BEGIN_C

enum { MAX_LOOKUPS = 4096 }; /* the most slots or tables; the 4096 of the declarations below */

#define LOOKUP_INPUTS                                                                      \
  "ids: list(N <= 4096) int32 | int64[_], offsets: list(N <= 4096) int32 | int64[B + 1], " \
  "tables: list(K <= 4096) strided T[_, _], "
#define LOOKUP_WEIGHTS "weights: list(N <= 4096) optional T[_]"
#define LOOKUP_ATTRS \
  "pool_types: list(N <= 4096) " POOL_TYPES ", table_of: list(M <= 4096) int = []"

/* Checks table_of and the lengths of the weights, and gives the width of the result. */
ext_status lookup_result_width(ext_call *call, ext_extent *width);

/* The table of slot `i`, once that check has passed. */
int64_t lookup_table_of(ext_call *call, int64_t i);

/* Adds every slot to an open job. */
ext_status lookup_add_slots(ext_call *call, pool_job *job);

/* A slot, with what the gradient needs to know about it. */
typedef struct lookup_slot {
  pool_slot slot;       /* its x_grad holds the terms' rows, or is NULL if y_grad does */
  void *weights_grad;   /* NULL if it is not wanted */
  int64_t summed_index; /* its table's index in the table_grad, or -1 if that wants no gradient */
  int64_t first_key;    /* the index of its first id's key in the table_grad */
  int64_t first_entry;  /* the index of its first id's term in `terms` */
  int64_t first_block;  /* the first block that works on it, in entries_gpu.cu */
} lookup_slot;

/* What is needed to write the entries of one call. */
typedef struct lookup_grad {
  const void *y_grad;
  ext_dtype dtype;
  int64_t sequences, y_width;
  lookup_slot *slots; /* those that some gradient needs */
  int64_t slot_count;
  scaled_row *terms; /* one for each entry */
} lookup_grad;

/* Writes each id's key and term, and its weight's gradient. */
typedef ext_status entry_writer(ext_call *call, const lookup_grad *job, const table_grad *grad);
entry_writer write_entries_gpu;

EXT_END_C

/* The term of a slot's id number `row`, without its weight. That id is in `sequence`, which has
 * `length` ids. `size` is the bytes of an element. */
EXT_INLINE scaled_row unweighted_term(const lookup_grad *job, const pool_slot *slot, int64_t size,
                                      int64_t row, int64_t sequence, int64_t length) {
  const char *term_row =
      slot->x_grad ? (const char *)slot->x_grad + row * slot->width * size
                   : (const char *)job->y_grad + (sequence * job->y_width + slot->column) * size;
  const scaled_row term = {term_row, slot->type == POOL_AVERAGE || slot->type == POOL_SQRT
                                         ? 1 / divisor_of(slot->type, length)
                                         : 1};
  return term;
}

/* A binary search for the sequence of each of `count` rows: the last one that starts at or before
 * the row. Even with bad offsets the answer is in range. The searches advance together, so that
 * their loads overlap. */
EXT_INLINE void find_sequences_of_rows(const pool_slot *slot, int64_t sequences, int count,
                                       const int64_t *rows, int64_t *row_sequences) {
  for (int i = 0; i < count; i++) row_sequences[i] = 0;
  for (int64_t left = sequences; left > 1; left -= left / 2) {
    for (int i = 0; i < count; i++)
      row_sequences[i] += offset_at(slot, row_sequences[i] + left / 2) <= rows[i] ? left / 2 : 0;
  }
}
