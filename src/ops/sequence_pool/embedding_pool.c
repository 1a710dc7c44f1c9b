/* embedding_pool: its declaration, shape rule and C functions. It is sequence_pool_concat on rows
 * that are looked up in tables; see pool.h.
 *
 * In the declaration, N is the number of slots, K that of tables, and M the length of table_of. */
#include "embedding_pool.h"

#include <inttypes.h>
#include <stdlib.h>

#include "../typed_call.h"

int64_t lookup_table_of(ext_call *call, int64_t i) {
  return ext_dim(call, "M") > 0 ? ext_attr_ints(call, "table_of")[i] : i;
}

static ext_status check_table_of(ext_call *call) {
  const int64_t slots = ext_dim(call, "N"), tables = ext_dim(call, "K"), given = ext_dim(call, "M");
  if (given == 0 && tables != slots) {
    return ext_fail(EXT_INVALID_ARGUMENT,
                    "ids has %" PRId64 " entries and tables has %" PRId64
                    ", so table_of must give each slot's table",
                    slots, tables);
  }
  if (given != 0 && given != slots) {
    return ext_fail(EXT_INVALID_ARGUMENT, "table_of has %" PRId64 " entries, but ids has %" PRId64,
                    given, slots);
  }
  for (int64_t i = 0; i < given; i++) {
    const int64_t table = lookup_table_of(call, i);
    if (table >= 0 && table < tables) continue;
    return ext_fail(EXT_INVALID_ARGUMENT,
                    "table_of[%" PRId64 "] is %" PRId64 ", but there are %" PRId64 " tables", i,
                    table, tables);
  }
  return EXT_OK;
}

ext_status lookup_result_width(ext_call *call, ext_extent *width) {
  EXT_TRY(check_table_of(call));
  const ext_tensor *const *ids = ext_inputs(call, "ids");
  const ext_tensor *const *tables = ext_inputs(call, "tables");
  const ext_tensor *const *weights = ext_inputs(call, "weights");
  *width = ext_extent_of(0);
  for (int64_t i = 0, slots = ext_dim(call, "N"); i < slots; i++) {
    *width = ext_extent_add(call, *width, ext_extent_at(call, tables[lookup_table_of(call, i)], 1));
    if (!weights ||
        ext_extent_match(call, ext_extent_at(call, weights[i], 0), ext_extent_at(call, ids[i], 0)))
      continue;
    return ext_fail(EXT_INVALID_ARGUMENT,
                    "weights[%" PRId64 "] has shape %s, but ids[%" PRId64 "] has shape %s", i,
                    ext_shape_text(weights[i]).chars, i, ext_shape_text(ids[i]).chars);
  }
  return EXT_OK;
}

ext_status lookup_add_slots(ext_call *call, pool_job *job) {
  const ext_tensor *const *ids = ext_inputs(call, "ids");
  const ext_tensor *const *tables = ext_inputs(call, "tables");
  const ext_tensor *const *offsets = ext_inputs(call, "offsets");
  const ext_tensor *const *weights = ext_inputs(call, "weights");
  const int64_t *types = ext_attr_ints(call, "pool_types");
  /* For each table, 1 + the first slot that uses it, or 0. Later slots share that one's x, so that
   * a table whose layout needs a copy is copied only once. */
  int16_t first_slots[MAX_LOOKUPS];
  memset(first_slots, 0, (size_t)ext_dim(call, "K") * sizeof *first_slots);
  for (int64_t i = 0, slots = ext_dim(call, "N"); i < slots; i++) {
    const int64_t k = lookup_table_of(call, i), *shape = ext_tensor_shape(tables[k]);
    pool_slot *slot = pool_job_add(job, offsets[i], ext_tensor_size(ids[i]), shape[1], types[i]);
    slot->number = (int16_t)i;
    slot->table = (int16_t)k;
    slot->table_rows = shape[0];
    slot->ids_dtype = ext_tensor_dtype(ids[i]);
    slot->ids = ext_tensor_data(ids[i], slot->ids_dtype);
    if (weights) slot->weights = ext_tensor_data(weights[i], job->dtype);
    if (first_slots[k]) {
      slot->x = job->slots[first_slots[k] - 1].x;
      slot->stride = job->slots[first_slots[k] - 1].stride;
    } else {
      first_slots[k] = (int16_t)(i + 1);
      EXT_TRY(pool_slot_set_x(call, tables[k], slot));
    }
  }
  return EXT_OK;
}

static ext_status embedding_pool_shape(ext_call *call) {
  ext_extent width;
  EXT_TRY(lookup_result_width(call, &width));
  return pool_set_result_shape(call, width);
}

static ext_status run(ext_call *call) {
  pool_job job;
  EXT_TRY(pool_job_open(ext_output(call, "y"), ext_dim(call, "N"), &job));
  job.pad_value = ext_attr_float(call, "pad_value");
  ext_status status = lookup_add_slots(call, &job);
  if (status == EXT_OK) status = pool_job_run(call, &job);
  free(job.slots);
  return status;
}

EXT_OP(embedding_pool) = {
    .doc =
        "For each slot, pools the rows that its ids pick from its table, times their weights, and "
        "joins the results side by side. table_of gives each slot's table, by default its own.",
    .inputs = LOOKUP_INPUTS LOOKUP_WEIGHTS,
    .attrs = LOOKUP_ATTRS ", pad_value: float = 0",
    .outputs = "y: T[B, *]",
    .types = POOL_FLOATS,
    .cpu = run,
    .gpu = EXT_GPU(run),
    .shape = embedding_pool_shape,
};

#define LOOKUP_ARGS                                                      \
  ARGS(ext_arg_list(NULL, EXT_ARG_TENSOR, count, ids),                   \
       ext_arg_list(NULL, EXT_ARG_TENSOR, count, offsets),               \
       ext_arg_list(NULL, EXT_ARG_TENSOR, table_count, tables),          \
       ext_arg_list(NULL, EXT_ARG_TENSOR, weights ? count : 0, weights), \
       ext_arg_list(NULL, EXT_ARG_STRING, count, pool_types),            \
       ext_arg_list(NULL, EXT_ARG_INT, table_of ? count : 0, table_of),  \
       ext_arg_float(NULL, pad_value))

ext_tensor *ext_embedding_pool(int count, ext_tensor *const *ids, ext_tensor *const *offsets,
                               int table_count, ext_tensor *const *tables,
                               ext_tensor *const *weights, const char *const *pool_types,
                               const int64_t *table_of, double pad_value) {
  return call_new(embedding_pool_op, LOOKUP_ARGS);
}

ext_status ext_embedding_pool_into(ext_tensor *out, int count, ext_tensor *const *ids,
                                   ext_tensor *const *offsets, int table_count,
                                   ext_tensor *const *tables, ext_tensor *const *weights,
                                   const char *const *pool_types, const int64_t *table_of,
                                   double pad_value) {
  return call_into(__func__, out, embedding_pool_op, LOOKUP_ARGS);
}
