/* The steps of table_grad.h on the CPU. */
#pragma once

#include <ext_tensor/isa.h>

#include "table_grad.h"

/* The keys that one chunk has of one run. Sums are in the computing type, and of whole vectors. */
typedef struct run_piece {
  const summed_table *table;
  int64_t begin, end; /* among all the keys */
  void *sum;          /* to be set */
  void *extras;       /* to be added to, a `pitch` apart; NULL if the table has none */
} run_piece;

typedef void terms_adder(const table_grad *g, const void *terms, const run_piece *piece);
terms_adder EXT_ISA_VARIANTS(add_scaled_rows);

/* The steps "sum" and "join". `terms` is for `add`. */
typedef ext_status table_summer(const table_grad *g, terms_adder *add, const void *terms);
table_summer EXT_ISA_VARIANTS(table_grad_sum_cpu);

ext_status table_grad_sort_cpu(ext_call *call, table_grad *g);

/* The entry of key `i`, or of the last one. It serves to look ahead, and prefetch. */
EXT_INLINE int64_t entry_at(const table_grad *g, int64_t i) {
  return entry_of(g, g->keys[ext_min(i, g->key_count - 1)]);
}
