/* ext_gather_open, which checks a call's ids and tables, and describes them as an ext_gather. */
#include <inttypes.h>

#include "dispatch/call.h"
#include "rows/rows.h"

ext_status row_describe_bad_id(ext_fault fault) {
  /* In the order of ext_gather_bad_id_: table, id, rows, the ids' ndim, outer, inner, two names. */
  const int64_t *v = fault.values;
  const char *names[2];
  memcpy(names, &v[6], sizeof names);
  char where[48];
  if (v[3] < 2) {
    snprintf(where, sizeof where, "%" PRId64, v[5]);
  } else {
    snprintf(where, sizeof where, "(%" PRId64 ", %" PRId64 ")", v[4], v[5]);
  }
  return ext_fail(EXT_OUT_OF_RANGE,
                  "%s[%d] holds %" PRId64 " at %s, but %s[%d] has %" PRId64 " rows", names[0],
                  (int)v[0], v[1], where, names[1], (int)v[0], v[2]);
}

/* False if the ids are not integers that broadcast to the gather's rows. */
static bool read_ids(const ext_gather *gather, const ext_tensor *ids, ext_gather_table *to) {
  const int ndim = ids->ndim - (ids->ndim > gather->ndim && ids->shape[ids->ndim - 1] == 1);
  const int64_t sizes[] = {gather->inner_size, gather->outer_size};
  int64_t strides[] = {0, 0};
  if (ndim > gather->ndim || ndim > 2 || (ids->dtype != EXT_INT32 && ids->dtype != EXT_INT64))
    return false;
  for (int d = 0; d < ndim; d++) {
    const int own = ndim - 1 - d;
    if (ids->shape[own] == 1) continue;
    if (ids->shape[own] != sizes[d]) return false;
    strides[d] = ids->strides[own];
  }
  *to = (ext_gather_table){.ids = ids->data,
                           .inner_stride = strides[0],
                           .outer_stride = strides[1],
                           .ids_dtype = ids->dtype,
                           .ids_ndim = ndim};
  return true;
}

static ext_status read_table(ext_call *call, const ext_tensor *table, ext_gather_table *to) {
  if (table->size > 0 && table->shape[1] > 1 && table->strides[1] != 1)
    table = call_temporary(call, table, true);
  if (!table) return ext_last_status();
  to->data = table->data;
  to->rows = table->shape[0];
  to->row_stride = to->rows > 1 ? table->strides[0] : 0;
  return EXT_OK;
}

static bool is_table_of(const ext_gather *gather, const ext_tensor *table) {
  const ext_dtype computing = ext_computing_dtype(table->dtype);
  return table->ndim == 2 && table->shape[1] == gather->width && table->dtype == gather->dtype &&
         (computing == EXT_FLOAT32 || computing == EXT_FLOAT64);
}

ext_status ext_gather_open(ext_call *call, const char *ids, const char *tables,
                           const ext_tensor *like, ext_gather *gather) {
  if (!call || !ids || !tables || !like || !gather)
    return ext_fail(EXT_INVALID_ARGUMENT, "%s: an argument is NULL", __func__);
  const ext_tensor *const *all_ids = ext_inputs(call, ids);
  const ext_tensor *const *all_tables = ext_inputs(call, tables);
  const int64_t count = call->arguments[op_find_param(call->op, tables, strlen(tables))].count;
  if (like->ndim < 2 || like->ndim > 3 || count < 1 || count > EXT_GATHER_MAX_TABLES ||
      call->arguments[op_find_param(call->op, ids, strlen(ids))].count != count) {
    return ext_fail(EXT_INVALID_ARGUMENT,
                    "a gather needs one or two dims of rows, and from 1 to %d of both %s and %s",
                    EXT_GATHER_MAX_TABLES, ids, tables);
  }
  gather->ids_name = ids;
  gather->tables_name = tables;
  gather->dtype = all_tables[0]->dtype;
  gather->ndim = like->ndim - 1;
  gather->count = (int)count;
  gather->largest = 0;
  gather->outer_size = like->ndim == 3 ? like->shape[0] : 1;
  gather->inner_size = like->shape[like->ndim - 2];
  gather->width = like->shape[like->ndim - 1];
  for (int k = 0; k < count; k++) {
    if (!read_ids(gather, all_ids[k], &gather->tables[k]) || !is_table_of(gather, all_tables[k])) {
      return ext_fail(EXT_INVALID_ARGUMENT,
                      "%s[%d] is %s %s and %s[%d] is %s %s, which can't give rows of %s", ids, k,
                      ext_dtype_name(all_ids[k]->dtype), ext_shape_text(all_ids[k]).chars, tables,
                      k, ext_dtype_name(all_tables[k]->dtype), ext_shape_text(all_tables[k]).chars,
                      ext_shape_text(like).chars);
    }
    EXT_TRY(read_table(call, all_tables[k], &gather->tables[k]));
    if (gather->tables[k].rows > gather->tables[gather->largest].rows) gather->largest = k;
  }
  if (!place_is_gpu(call->place)) return EXT_OK;
  return ext_fault_sink_open(call, row_describe_bad_id, &gather->sink);
}
