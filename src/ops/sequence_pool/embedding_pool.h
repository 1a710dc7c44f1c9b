/* What embedding_pool and its gradients have in common.
 *
 * A gradient goes through table_grad.h, with an entry for each id. For sum, average and sqrt an
 * entry's term is its sequence's row of y_grad, scaled. For the other pools, their own gradient
 * kernel first writes a row for each id to scratch, and that row is the term. */
#pragma once

#include "../table_grad/table_grad.h"
#include "pool.h"

EXT_BEGIN_C

enum { MAX_LOOKUPS = 4096 }; /* slots or tables, as the lists below say */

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

/* A slot in a gradient. */
typedef struct lookup_slot {
  pool_slot slot;      /* whose x_grad has the terms, or is NULL if y_grad does */
  void *weights_grad;  /* NULL if it is not wanted */
  int64_t summed;      /* its table's number in the table_grad, or -1 if that is not wanted */
  int64_t first_key;   /* among all the keys */
  int64_t first_entry; /* among all the entries */
  int64_t first_block; /* for the GPU's kernel */
} lookup_slot;

typedef struct lookup_grad {
  const void *y_grad;
  ext_dtype dtype;
  int64_t sequences, y_width;
  lookup_slot *slots; /* those that some gradient needs */
  int64_t slot_count;
  scaled_row *terms; /* one for each entry */
} lookup_grad;

/* Writes each id's key and term, and its weight's gradient. */
typedef ext_status entry_writer(ext_call *call, const lookup_grad *job, const table_grad *g);
entry_writer write_entries_gpu;

EXT_END_C

/* The term of a slot's id number `row`, before its weight. It is in `sequence`, which has `length`
 * ids. */
EXT_INLINE scaled_row unweighted_term(const lookup_grad *job, const pool_slot *slot, int64_t size,
                                      int64_t row, int64_t sequence, int64_t length) {
  const char *own =
      slot->x_grad ? (const char *)slot->x_grad + row * slot->width * size
                   : (const char *)job->y_grad + (sequence * job->y_width + slot->column) * size;
  const scaled_row term = {own, slot->type == POOL_AVERAGE || slot->type == POOL_SQRT
                                    ? 1 / divisor_of(slot->type, length)
                                    : 1};
  return term;
}

/* Finds for each of `count` rows the last sequence that starts at or before it. Whatever the
 * offsets, that is one of the slot's. The searches go side by side, so that their loads overlap. */
EXT_INLINE void find_owners(const pool_slot *slot, int64_t sequences, int count,
                            const int64_t *rows, int64_t *owners) {
  for (int i = 0; i < count; i++) owners[i] = 0;
  for (int64_t left = sequences; left > 1; left -= left / 2) {
    for (int i = 0; i < count; i++)
      owners[i] += offset_at(slot, owners[i] + left / 2) <= rows[i] ? left / 2 : 0;
  }
}
