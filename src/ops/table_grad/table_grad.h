/* The gradient of tables whose rows were looked up, for embedding_pool and emb_layernorm.
 *
 * Each lookup is an *entry*, and has a *term*: the gradient of the row that it read. A row's
 * gradient is the sum of its entries' terms. Atomics would add those in any order, so both devices
 * sort:
 *
 *   keys   The op writes a key for each entry, with its table and row above its number.
 *   sort   That brings each row's entries together, as a *run*.
 *   sum    Each table's keys are cut into chunks of one length, so that skew does not unbalance the
 *          work, and each run is added up. The op says what an entry's term is.
 *   clear  Rows with no run get zeros. A CPU does this with its sort; a GPU, as the sums end.
 *   join   A run that crosses chunks leaves a partial sum in each, and those are added in order.
 *
 *   rows     0 0 3 3 | 3 3 3 3 | 3 7 8 8          three chunks
 *   partial      tail   head    head              of row 3
 */
#pragma once

#include <ext_tensor/numeric.h>

EXT_BEGIN_C

enum {
  CHUNK_KEYS = 256,   /* it bounds the error of a sum in the computing type */
  MAX_EXTRA_SUMS = 4, /* see table_grad */
  ROW_ALIGNMENT = 16, /* elements, so that a partial sum is whole vectors */
};

typedef struct summed_table {
  void *gradient; /* dense. If it is NULL, only the extra sums are kept */
  ext_dtype dtype;
  bool is_packed; /* every row that its terms read is whole, aligned pieces of 16 bytes */
  int64_t rows, width, keys;

  /* For a sparse gradient, in all tables or in none. Then `gradient` and `touched` have a row for
   * each key. The first `*touched_count` are the rows with a run; the rest repeat some, with a
   * gradient of zero. */
  int64_t *touched, *touched_count;

  /* From table_grad_plan. Rows, keys and chunks are numbered through all the tables. */
  int64_t first_row, first_key, first_chunk, chunks;
  int64_t first_partial, partials_per_chunk, pitch; /* the first and last are in elements */
} summed_table;

typedef struct sum_target {
  void *data; /* NULL if it is not wanted */
  ext_dtype dtype;
} sum_target;

typedef struct table_grad {
  void *stream;
  bool is_on_gpu;
  ext_dtype computing;
  summed_table *tables;
  int table_count;

  /* Sums that the terms make on the way, over all the first table's entries. */
  int extra_count;
  sum_target extras[MAX_EXTRA_SUMS];

  /* From table_grad_plan. */
  const summed_table *tables_on_gpu;
  int64_t key_count, chunks;
  int entry_bits, row_bits; /* of a key, from the lowest */
  uint64_t *keys, *spare_keys;
  void *partials;
  int *digit_counts; /* for short_sort.cuh */
} table_grad;

/* Numbers the keys and chunks, and takes scratch memory. Entries are numbered below `entries`. */
ext_status table_grad_plan(ext_call *call, table_grad *g, int64_t entries);

/* The step "sort". Keys of one row must be in the order of their entries. It may swap in the spare
 * keys. */
ext_status table_grad_sort(ext_call *call, table_grad *g);

/* A term that is some row in memory times a factor. On a GPU, one with no row is NaN. */
typedef struct scaled_row {
  const void *row;
  double factor;
} scaled_row;

/* Entry i has `rows[i]`. If that is NULL, it has row i of `dense` as it is. */
typedef struct scaled_rows {
  ext_dtype dtype;
  const scaled_row *rows;
  const void *dense;
} scaled_rows;

/* The steps "sum" and "join", for such terms. sum.cuh and sum_cpu.h take any others. */
ext_status table_grad_sum_rows(const table_grad *g, scaled_rows terms);

/* The same on a GPU. */
ext_status table_grad_upload(ext_call *call, table_grad *g);
ext_status table_grad_sort_gpu(ext_call *call, table_grad *g);
ext_status table_grad_sum_rows_gpu(const table_grad *g, scaled_rows terms);
ext_status table_grad_clear_gpu(const table_grad *g);
ext_status table_grad_join_gpu(const table_grad *g);

EXT_END_C

EXT_INLINE int64_t float_bytes(ext_dtype dtype) {
  return dtype == EXT_FLOAT64 ? 8 : dtype == EXT_FLOAT32 ? 4 : 2;
}

/* A bad id gets the row after the last, whose sum goes nowhere. */
EXT_INLINE uint64_t key_of(const table_grad *g, const summed_table *t, int64_t id, int64_t entry) {
  const int64_t row = (uint64_t)id < (uint64_t)t->rows ? id : t->rows;
  return (uint64_t)(t->first_row + row) << g->entry_bits | (uint64_t)entry;
}

EXT_INLINE int64_t entry_of(const table_grad *g, uint64_t key) {
  return (int64_t)(key & ((UINT64_C(1) << g->entry_bits) - 1));
}

/* The row of a table's key number `i`, or -1 outside its keys. */
EXT_INLINE int64_t row_of_key(const table_grad *g, const summed_table *t, int64_t i) {
  if (i < 0 || i >= t->keys) return -1;
  return (int64_t)(g->keys[t->first_key + i] >> g->entry_bits) - t->first_row;
}

/* The place of a table's first key whose row is at least `row`. */
EXT_INLINE int64_t first_key_from(const table_grad *g, const summed_table *t, int64_t row) {
  int64_t low = 0;
  for (int64_t high = t->keys; low < high;) {
    const int64_t middle = low + (high - low) / 2;
    if (row_of_key(g, t, middle) < row) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

EXT_INLINE int64_t gradient_rows(const summed_table *t) { return t->touched ? t->keys : t->rows; }

EXT_INLINE const summed_table *table_of_chunk(const summed_table *tables, int count,
                                              int64_t chunk) {
  int low = 0;
  for (int high = count; high - low > 1;) {
    const int middle = (low + high) / 2;
    const bool is_reached = tables[middle].first_chunk <= chunk;
    low = is_reached ? middle : low;
    high = is_reached ? high : middle;
  }
  return tables + low;
}

/* A chunk's partial sums. Its head is its part of a run that began earlier, and its tail that of a
 * run which begins in it and goes on. The extra sums follow. */
enum { HEAD, TAIL, FIRST_EXTRA };

EXT_INLINE int64_t partial_at(const summed_table *t, int64_t chunk, int which) {
  return t->first_partial + (chunk * t->partials_per_chunk + which) * t->pitch;
}

/* A row of a result, to be made of `count` partial sums. They are a chunk apart, from `first` on. A
 * run's first is a tail, which lies one row after where a head would. */
typedef struct join {
  const summed_table *table;
  sum_target target; /* with no data if there is nothing to do */
  int64_t offset, first, count;
  bool starts_with_tail;
} join;

/* There is one for each extra sum, and then for each chunk: that of the run which is its tail. */
EXT_INLINE join join_at(const table_grad *g, const summed_table *tables, int64_t number) {
  if (number < g->extra_count) {
    const join extra = {tables,
                        g->extras[number],
                        0,
                        partial_at(tables, 0, FIRST_EXTRA + (int)number),
                        tables->chunks,
                        false};
    return extra;
  }
  const summed_table *t = table_of_chunk(tables, g->table_count, number - g->extra_count);
  const int64_t chunk = number - g->extra_count - t->first_chunk, begin = chunk * CHUNK_KEYS;
  const int64_t before = row_of_key(g, t, begin - 1),
                row = row_of_key(g, t, begin + CHUNK_KEYS - 1),
                after = row_of_key(g, t, begin + CHUNK_KEYS);
  join j = {t, {NULL, t->dtype}, row * t->width, partial_at(t, chunk, HEAD), 2, true};
  if (row < 0 || row == t->rows || row != after || row == before) return j;
  j.target.data = t->gradient;
  /* Most runs are short, so the search for the last chunk widens before it narrows. */
  bool widens = true;
  for (int64_t step = 1; step > 0; step = widens ? step * 2 : step / 2) {
    const bool reaches = row_of_key(g, t, begin + (j.count - 1 + step) * CHUNK_KEYS) == row;
    if (reaches) j.count += step;
    widens &= reaches;
  }
  return j;
}

EXT_INLINE int64_t joined_partial(const join *j, int64_t i) {
  const summed_table *t = j->table;
  return j->first + (i * t->partials_per_chunk + (i == 0 && j->starts_with_tail)) * t->pitch;
}

EXT_INLINE void set_real_at(void *array, ext_dtype dtype, int64_t position, double value) {
  if (dtype == EXT_FLOAT64) {
    ((double *)array)[position] = value;
  } else {
    ext_set_float_at(array, dtype, position, (float)value);
  }
}

EXT_INLINE void store_joined(const join *j, int64_t column, double sum) {
  set_real_at(j->target.data, j->target.dtype, j->offset + column, sum);
}
