/* A gather: row r of a `[..., H]` value is the sum of one row from each of some tables, which their
 * ids pick. The row layer reads one as an EXT_GATHERED_INPUT, and never stores it; see rows.h.
 *
 * `...` is one dim or two. A row's number is `outer * inner_size + inner`. */
#ifndef EXT_TENSOR_GATHER_H
#define EXT_TENSOR_GATHER_H

#include <ext_tensor/fault.h>
#include <ext_tensor/numeric.h>

EXT_BEGIN_C

#define EXT_GATHER_MAX_TABLES 64

/* Strides are in elements. Frozen. */
typedef struct ext_gather_table {
  const void *data, *ids;
  int64_t rows, row_stride;
  int64_t outer_stride, inner_stride; /* of the ids; 0 where they broadcast */
  ext_dtype ids_dtype;
  int ids_ndim;
} ext_gather_table;

/* A GPU kernel may take it by value. Frozen. */
typedef struct ext_gather {
  const char *ids_name, *tables_name;
  ext_dtype dtype;
  int ndim;           /* of `...` */
  int count, largest; /* of the tables, and the one with most rows */
  int64_t outer_size, inner_size, width;
  ext_fault_sink sink; /* internal: where the row layer reports a bad id on a GPU */
  ext_gather_table tables[EXT_GATHER_MAX_TABLES];
} ext_gather;

/* Describes the gather of two input lists, whose names must outlive the library's calls. `like` has
 * the shape `[..., H]`. Each of the tables is `[_, H]`, of one float dtype; one whose rows are not
 * dense is copied to scratch. Each of the ids is int32 or int64, and broadcasts to `[...]`, or to
 * that with a last dim of 1. */
EXT_API EXT_MUST_USE ext_status ext_gather_open(ext_call *call, const char *ids, const char *tables,
                                                const ext_tensor *like, ext_gather *gather);

EXT_END_C

EXT_INLINE int64_t ext_gather_id(const ext_gather_table *table, int64_t outer, int64_t inner) {
  return ext_index_at(table->ids, table->ids_dtype,
                      outer * table->outer_stride + inner * table->inner_stride);
}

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
