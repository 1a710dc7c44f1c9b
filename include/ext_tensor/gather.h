/* A gather describes an embedding lookup: a value `[..., H]` in which each row is the sum of one
 * row from each of some tables, picked by that table's ids.
 *
 *   row r = tables[0][ids[0][r]] + tables[1][ids[1][r]] + ...
 *
 * The row layer reads one as an EXT_GATHERED_INPUT, and never stores it; see rows.h.
 *
 * `...` is `[inner]` or `[outer, inner]`, such as a batch and a sequence. A row's number is `outer
 * * inner_size + inner`. */
#ifndef EXT_TENSOR_GATHER_H
#define EXT_TENSOR_GATHER_H

#include <ext_tensor/fault.h>
#include <ext_tensor/numeric.h>

EXT_BEGIN_C

#define EXT_GATHER_MAX_TABLES 64

/* One table `[rows, H]`, and its ids. Strides are in elements. Frozen. */
typedef struct ext_gather_table {
  const void *data, *ids;
  int64_t rows, row_stride;
  int64_t outer_stride, inner_stride; /* of the ids; 0 where they broadcast */
  ext_dtype ids_dtype;
  int ids_ndim; /* not counting a last dim of 1; for messages */
} ext_gather_table;

/* It points into the call's tensors, and owns nothing. A GPU kernel may take it by value.
 * Frozen. */
typedef struct ext_gather {
  const char *ids_name, *tables_name; /* as in the declaration; for messages */
  ext_dtype dtype;                    /* of all the tables */
  int ndim;                           /* of `...` */
  int count, largest;                 /* how many tables there are, and which has most rows */
  int64_t outer_size, inner_size, width;
  ext_fault_sink sink; /* internal: where the row layer reports a bad id on a GPU */
  ext_gather_table tables[EXT_GATHER_MAX_TABLES];
} ext_gather;

/* Fills in `gather` from two of the call's input lists. `ids` and `tables` are their names, and
 * should be string literals, as a GPU may report a bad id after the call has returned. `like` is
 * any tensor of the result's shape, `[..., H]`.
 *
 * Each of the tables is `[_, H]`, of one float dtype; one whose rows are not dense is copied to
 * scratch. Each of the ids is int32 or int64, and broadcasts to `[...]`, or to that with a last dim
 * of 1. */
EXT_API EXT_MUST_USE ext_status ext_gather_open(ext_call *call, const char *ids, const char *tables,
                                                const ext_tensor *like, ext_gather *gather);

EXT_END_C

/* The table's id for one row of the result. It may be out of range. */
EXT_INLINE int64_t ext_gather_id(const ext_gather_table *table, int64_t outer, int64_t inner) {
  return ext_index_at(table->ids, table->ids_dtype,
                      outer * table->outer_stride + inner * table->inner_stride);
}

/* Whether an id is in range. */
EXT_INLINE bool ext_gather_has_row(const ext_gather_table *table, int64_t id) {
  return (uint64_t)id < (uint64_t)table->rows;
}

/* Internal: the fault for an id that table `k` has no row for. */
EXT_INLINE ext_fault ext_gather_bad_id_(const ext_gather *gather, int k, int64_t outer,
                                        int64_t inner) {
  const ext_gather_table *table = &gather->tables[k];
  ext_fault fault = {{k, ext_gather_id(table, outer, inner), table->rows, table->ids_ndim,
                      table->outer_stride ? outer : 0, table->inner_stride ? inner : 0,
                      (intptr_t)gather->ids_name, (intptr_t)gather->tables_name}};
  return fault;
}

#endif
