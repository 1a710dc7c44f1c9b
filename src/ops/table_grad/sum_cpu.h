/* The CPU's side of table_grad.h. An op whose terms are not rows in memory supplies a terms_adder,
 * and passes it to table_grad_sum_cpu. */
#pragma once

#include <ext_tensor/isa.h>

#include "table_grad.h"

/* The part of one segment that lies in one chunk. Its sums are in the computing type, and are
 * padded to whole vectors. */
typedef struct segment_piece {
  const summed_table *table;
  int64_t begin, end; /* its keys, numbered through all the tables */
  void *sum;          /* the adder sets this to the sum of those keys' terms */
  void *extras;       /* the adder adds to these rows, `pitch` apart. NULL if there are none */
} segment_piece;

/* Adds up the terms of a piece. `terms` is whatever the op passed to table_grad_sum_cpu. */
typedef void terms_adder(const table_grad *grad, const void *terms, const segment_piece *piece);
terms_adder EXT_ISA_VARIANTS(add_scaled_rows);

/* The steps "sum" and "combine". */
typedef ext_status table_summer(const table_grad *grad, terms_adder *add, const void *terms);
table_summer EXT_ISA_VARIANTS(table_grad_sum_cpu);

/* The steps "sort" and "clear". */
ext_status table_grad_sort_cpu(ext_call *call, table_grad *grad);

/* The entry of key `i`. Past the end it gives that of the last key, so callers can look ahead to
 * prefetch. */
EXT_INLINE int64_t entry_at(const table_grad *grad, int64_t i) {
  return entry_of_key(grad, grad->keys[ext_min(i, grad->key_count - 1)]);
}
