/* The gradient of tables whose rows were looked up, for embedding_pool and emb_layernorm.
 *
 * WHAT IT COMPUTES. Each lookup is an *entry*, and has a *term*: the gradient of the row that it
 * read. A table row's gradient is the sum of the terms of all entries with that row's id. This is a
 * scatter-add. Atomics would add the terms in a different order each time, and so give different
 * bits.
 *
 * THE ALGORITHM is therefore a sort followed by a segmented reduction, on both devices. Sorting
 * brings the entries of each row together as a *segment*. The sorted list is cut into *chunks* of
 * equal length, so that a frequent id does not unbalance the work. With chunks of four:
 *
 *   entry           0 1 2 3   4 5 6 7   8 9 a b
 *   id              3 8 0 3   3 7 3 3   0 3 8 3
 *
 *   sorted id       0 0 3 3 | 3 3 3 3 | 3 7 8 8
 *   its entry       2 8 0 3 | 4 6 7 9 | b 5 1 a
 *   partial sums        tail  head      head        of row 3
 *
 * Rows 0, 7 and 8 each lie within one chunk, which stores their sums. Row 3 crosses chunks, and
 * leaves a partial sum in each: a *tail* where it begins, and a *head* in each later chunk.
 *
 * THE STEPS, and their files for the CPU and for a GPU:
 *
 *   plan      number all tables' rows and keys; take scratch   table_grad.c
 *   keys      write a key for each entry; see make_key         the op
 *   sort      radix sort of all tables' keys, by row           sort.c      sort_gpu.cu
 *   sum       add up the terms of each segment in a chunk      sum_cpu.c   sum.cuh
 *   clear     zero the rows that have no segment               sort.c      sort_gpu.cu
 *   combine   add up each row's partial sums, in order         sum_cpu.c   sum_gpu.cu
 *
 * The op says what an entry's term is. It can be a row in memory (see scaled_rows), or be computed
 * when it is needed (see sum_cpu.h and sum.cuh). */
#pragma once

#include <ext_tensor/numeric.h>

EXT_BEGIN_C

enum {
  CHUNK_KEYS = 256,   /* a chunk's length, which bounds the rounding error of its sums */
  MAX_EXTRA_SUMS = 4, /* see table_grad */
  ROW_ALIGNMENT = 16, /* in elements: a partial sum is padded to whole vectors */
};

/* One table, and where its gradient goes. */
typedef struct summed_table {
  void *gradient; /* with dense rows. NULL if only the extra sums are wanted */
  ext_dtype dtype;
  bool is_packed;            /* whether every row that its terms read is whole, aligned packs */
  int64_t rows, width, keys; /* `keys` is the number of entries that look it up */

  /* Set for a sparse gradient, in all tables or in none. Then `gradient` and `touched` have as many
   * rows as there are keys. The first `*touched_count` are the table's rows that have a segment,
   * and their gradients. The rest repeat some of those rows, with a gradient of zero. */
  int64_t *touched, *touched_count;

  /* Set by table_grad_plan. Rows, keys and chunks are each numbered through all the tables. */
  int64_t first_row, first_key, first_chunk, chunks;
  int64_t first_partial;      /* where its partial sums start, in elements */
  int64_t partials_per_chunk; /* a head, a tail, and any extra sums */
  int64_t pitch;              /* the elements from one partial sum to the next */
} summed_table;

/* Where a sum is stored. */
typedef struct sum_target {
  void *data; /* NULL if it is not wanted */
  ext_dtype dtype;
} sum_target;

/* One call's work. The op fills in the first fields. */
typedef struct table_grad {
  void *stream;
  bool is_on_gpu;
  ext_dtype computing; /* the dtype in which terms are added */
  summed_table *tables;
  int table_count;

  /* The *extra sums* are rows that the op's terms add up on the side, over all the first table's
   * entries. emb_layernorm gets its scale's and bias's gradients that way, with no pass of their
   * own. */
  int extra_count;
  sum_target extras[MAX_EXTRA_SUMS];

  /* Set by table_grad_plan. */
  const summed_table *tables_on_gpu; /* a copy of `tables` */
  int64_t key_count, chunks;
  int entry_bits, row_bits;    /* the widths of a key's two fields */
  uint64_t *keys, *spare_keys; /* the sort moves the keys back and forth between the two */
  void *partials;
  int *digit_counts; /* for short_sort.cuh */
} table_grad;

/* The step "plan". Every entry's number must be below `entries`. */
ext_status table_grad_plan(ext_call *call, table_grad *grad, int64_t entries);

/* The step "sort". It is stable, and sorts by row alone, so the keys of each row must already be in
 * the order of their entries. It may swap `keys` and `spare_keys`. */
ext_status table_grad_sort(ext_call *call, table_grad *grad);

/* A term that is a row in memory times a factor. On a GPU, a NULL row stands for NaN. */
typedef struct scaled_row {
  const void *row;
  double factor;
} scaled_row;

/* The terms of all entries. Entry i has `rows[i]`, or, if `rows` is NULL, row i of the matrix
 * `dense` with a factor of 1. */
typedef struct scaled_rows {
  ext_dtype dtype;
  const scaled_row *rows;
  const void *dense;
} scaled_rows;

/* The steps after "sort", for such terms. */
ext_status table_grad_sum_rows(const table_grad *grad, scaled_rows terms);

/* The GPU's parts of those steps. */
ext_status table_grad_upload(ext_call *call, table_grad *grad);
ext_status table_grad_sort_gpu(ext_call *call, table_grad *grad);
ext_status table_grad_sum_rows_gpu(const table_grad *grad, scaled_rows terms);
ext_status table_grad_clear_gpu(const table_grad *grad);
ext_status table_grad_combine_gpu(const table_grad *grad);

EXT_END_C

EXT_INLINE int64_t float_bytes(ext_dtype dtype) {
  return dtype == EXT_FLOAT64 ? 8 : dtype == EXT_FLOAT32 ? 4 : 2;
}

/* An entry's key: its row in the high bits, and its own number in the low ones. Rows are numbered
 * through all the tables, so one sort serves them all. Each table has a spare row after its last,
 * for bad ids, whose sum is not stored. */
EXT_INLINE uint64_t make_key(const table_grad *grad, const summed_table *table, int64_t id,
                             int64_t entry) {
  const int64_t row = (uint64_t)id < (uint64_t)table->rows ? id : table->rows;
  return (uint64_t)(table->first_row + row) << grad->entry_bits | (uint64_t)entry;
}

EXT_INLINE int64_t entry_of_key(const table_grad *grad, uint64_t key) {
  return (int64_t)(key & ((UINT64_C(1) << grad->entry_bits) - 1));
}

/* The row in a table's key number `i`, or -1 if the table has no such key. */
EXT_INLINE int64_t row_of_key(const table_grad *grad, const summed_table *table, int64_t i) {
  if (i < 0 || i >= table->keys) return -1;
  return (int64_t)(grad->keys[table->first_key + i] >> grad->entry_bits) - table->first_row;
}

/* A binary search of a table's sorted keys, for the first whose row is at least `row`. */
EXT_INLINE int64_t first_key_at_least(const table_grad *grad, const summed_table *table,
                                      int64_t row) {
  int64_t low = 0;
  for (int64_t high = table->keys; low < high;) {
    const int64_t middle = low + (high - low) / 2;
    if (row_of_key(grad, table, middle) < row) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

EXT_INLINE int64_t gradient_rows(const summed_table *table) {
  return table->touched ? table->keys : table->rows;
}

/* A binary search for the table that a chunk belongs to. */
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

/* The order of a chunk's partial sums. The head is its part of a segment that began in an earlier
 * chunk, and the tail its part of one that begins in it and goes on. */
enum { HEAD, TAIL, FIRST_EXTRA };

/* Where one of those starts in `partials`, in elements. `chunk` counts from the table's first. */
EXT_INLINE int64_t partial_offset(const summed_table *table, int64_t chunk, int which) {
  return table->first_partial + (chunk * table->partials_per_chunk + which) * table->pitch;
}

/* The partial sums that make up one row of a result. They are in `count` consecutive chunks. */
typedef struct partial_list {
  const summed_table *table;
  sum_target target; /* its data is NULL if there is nothing to combine */
  int64_t offset;    /* of the row in the target, in elements */
  int64_t first; /* where the first one starts; but for a segment, where that chunk's head does */
  int64_t count;
  bool starts_with_tail; /* true for a segment, and false for an extra sum */
} partial_list;

/* The step "combine" has a list for each extra sum, and then one for each chunk, for the segment of
 * that chunk's tail. This finds list number `number`. */
EXT_INLINE partial_list partial_list_at(const table_grad *grad, const summed_table *tables,
                                        int64_t number) {
  if (number < grad->extra_count) {
    const partial_list extra = {tables,
                                grad->extras[number],
                                0,
                                partial_offset(tables, 0, FIRST_EXTRA + (int)number),
                                tables->chunks,
                                false};
    return extra;
  }
  const summed_table *table = table_of_chunk(tables, grad->table_count, number - grad->extra_count);
  const int64_t chunk = number - grad->extra_count - table->first_chunk, begin = chunk * CHUNK_KEYS;
  const int64_t before = row_of_key(grad, table, begin - 1),
                row = row_of_key(grad, table, begin + CHUNK_KEYS - 1),
                after = row_of_key(grad, table, begin + CHUNK_KEYS);
  partial_list list = {
      table, {NULL, table->dtype}, row * table->width, partial_offset(table, chunk, HEAD), 2, true};
  if (row < 0 || row == table->rows || row != after || row == before) return list;
  list.target.data = table->gradient;
  /* An exponential search for the segment's last chunk, since most segments are short. */
  bool widens = true;
  for (int64_t step = 1; step > 0; step = widens ? step * 2 : step / 2) {
    const bool reaches =
        row_of_key(grad, table, begin + (list.count - 1 + step) * CHUNK_KEYS) == row;
    if (reaches) list.count += step;
    widens &= reaches;
  }
  return list;
}

/* Where a list's partial sum number `i` starts in `partials`, in elements. */
EXT_INLINE int64_t nth_partial(const partial_list *list, int64_t i) {
  const summed_table *table = list->table;
  return list->first +
         (i * table->partials_per_chunk + (i == 0 && list->starts_with_tail)) * table->pitch;
}

/* Sets one element of an array of any float dtype. */
EXT_INLINE void set_real_at(void *array, ext_dtype dtype, int64_t position, double value) {
  if (dtype == EXT_FLOAT64) {
    ((double *)array)[position] = value;
  } else {
    ext_set_float_at(array, dtype, position, (float)value);
  }
}

EXT_INLINE void store_combined(const partial_list *list, int64_t column, double sum) {
  set_real_at(list->target.data, list->target.dtype, list->offset + column, sum);
}
