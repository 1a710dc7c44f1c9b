/* embedding_pool_grad, which gives dense gradients of the tables, and embedding_pool_sparse_grad,
 * which gives only the rows that some id touches. embedding_pool.h has the method, and run_plan
 * below the steps. */
#include <ext_tensor/isa.h>
#include <stdlib.h>

#include "../alignment.h"
#include "../on_gpu.h"
#include "embedding_pool.h"

entry_writer EXT_ISA_VARIANTS(write_entries_cpu);

/* The state of one call. */
typedef struct grad_plan {
  pool_job pools;        /* the slots, for the checks and for the pool's own gradient */
  lookup_grad lookups;   /* the slots again, for writing the entries */
  table_grad sums;       /* the tables that want a gradient */
  int64_t *summed_index; /* for each of the op's tables: its index in `sums`, or -1 */
  int64_t entries;       /* the number of ids that look up those tables */
} grad_plan;

/* The data of entry `i` of a list of outputs, or NULL if it is not wanted. */
static void *output_data(ext_tensor *const *outputs, int64_t i) {
  ext_tensor *output = outputs ? outputs[i] : NULL;
  return output ? ext_tensor_mutable_data(output, ext_tensor_dtype(output)) : NULL;
}

/* Lists the tables that want a gradient. */
static void add_tables(ext_call *call, bool is_sparse, grad_plan *plan) {
  const ext_tensor *const *tables = ext_inputs(call, "tables");
  ext_tensor *const *gradients = ext_outputs(call, is_sparse ? "values" : "tables_grad");
  ext_tensor *const *rows = is_sparse ? ext_outputs(call, "rows") : NULL;
  int64_t *counts =
      is_sparse ? ext_tensor_mutable_data(ext_output(call, "counts"), EXT_INT64) : NULL;
  for (int64_t k = 0, count = ext_dim(call, "K"); k < count; k++) {
    const int64_t *shape = ext_tensor_shape(tables[k]);
    void *gradient = output_data(gradients, k);
    plan->summed_index[k] = gradient ? plan->sums.table_count : -1;
    if (!gradient) continue;
    plan->sums.tables[plan->sums.table_count++] =
        (summed_table){.gradient = gradient,
                       .dtype = plan->pools.dtype,
                       .is_packed = is_whole_packs(
                           gradient, shape[1] * (int64_t)ext_dtype_size(plan->pools.dtype)),
                       .rows = shape[0],
                       .width = shape[1],
                       .touched = output_data(rows, k),
                       .touched_count = counts ? counts + k : NULL};
  }
}

/* Drops the slots whose table and weights both want no gradient. Numbers the entries of the others,
 * and their keys within each table. */
static void keep_needed_slots(ext_tensor *const *weights_grad, grad_plan *plan) {
  const int64_t size = (int64_t)ext_dtype_size(plan->pools.dtype);
  for (int64_t i = 0; i < plan->pools.slot_count; i++) {
    const pool_slot slot = plan->pools.slots[i];
    lookup_slot lookup = {
        slot, output_data(weights_grad, i), plan->summed_index[slot.table], 0, plan->entries, 0};
    if (lookup.summed_index < 0 && !lookup.weights_grad) continue;
    if (lookup.summed_index >= 0) {
      summed_table *table = &plan->sums.tables[lookup.summed_index];
      lookup.first_key = table->keys;
      table->keys += slot.rows;
      /* A sum's terms are rows of y_grad, which may be misaligned. */
      table->is_packed &= slot.type >= POOL_MAX ||
                          is_whole_packs(plan->pools.y, (slot.column | plan->pools.y_width) * size);
      plan->entries += slot.rows;
    }
    plan->pools.slots[plan->lookups.slot_count] = slot;
    plan->lookups.slots[plan->lookups.slot_count++] = lookup;
  }
  plan->pools.slot_count = plan->lookups.slot_count;
}

/* The scratch memory for a slot's x_grad, in whole cache lines. Sum, average and sqrt need none. */
static size_t x_grad_bytes(const pool_job *job, const pool_slot *slot) {
  const int64_t bytes = slot->rows * slot->width * (int64_t)ext_dtype_size(job->dtype);
  return slot->type < POOL_MAX ? 0
                               : (size_t)(ext_ceil_div(bytes, CACHE_LINE_BYTES) * CACHE_LINE_BYTES);
}

/* Runs the pool's own gradient for the slots of max, min, first and last. It writes a row for each
 * id to scratch, which is that id's term. */
static ext_status write_x_grads(ext_call *call, grad_plan *plan) {
  size_t bytes = 0;
  for (int64_t i = 0; i < plan->pools.slot_count; i++)
    bytes += x_grad_bytes(&plan->pools, &plan->pools.slots[i]);
  if (bytes == 0) return EXT_OK;
  char *terms = ext_scratch(call, bytes);
  if (!terms) return ext_last_status();
  plan->pools.slot_count = 0;
  for (lookup_slot *lookup = plan->lookups.slots;
       lookup < plan->lookups.slots + plan->lookups.slot_count; lookup++) {
    if (x_grad_bytes(&plan->pools, &lookup->slot) == 0) continue;
    lookup->slot.x_grad = terms;
    terms += x_grad_bytes(&plan->pools, &lookup->slot);
    pool_slot *pool = &plan->pools.slots[plan->pools.slot_count++];
    *pool = lookup->slot;
    if (!is_max_or_min(pool->type)) pool->x = NULL;
  }
  return pool_job_run(call, &plan->pools);
}

/* The steps: choose what is needed, write the terms' rows, plan the table gradient, write the
 * entries, sort them, and sum them. */
static ext_status run_plan(ext_call *call, bool is_sparse, grad_plan *plan) {
  EXT_TRY(lookup_add_slots(call, &plan->pools));
  plan->lookups.y_width = plan->pools.y_width;
  add_tables(call, is_sparse, plan);
  keep_needed_slots(is_sparse ? NULL : ext_outputs(call, "weights_grad"), plan);
  int64_t longest;
  if (!plan->pools.is_on_gpu) EXT_TRY(check_slots(&plan->pools, &longest));
  EXT_TRY(write_x_grads(call, plan));

  table_grad *grad = &plan->sums;
  if (grad->table_count > 0) EXT_TRY(table_grad_plan(call, grad, plan->entries));
  for (lookup_slot *lookup = plan->lookups.slots;
       lookup < plan->lookups.slots + plan->lookups.slot_count; lookup++)
    lookup->first_key +=
        lookup->summed_index < 0 ? 0 : grad->tables[lookup->summed_index].first_key;
  plan->lookups.terms = ext_scratch(call, (size_t)plan->entries * sizeof(scaled_row));
  if (!plan->lookups.terms) return ext_last_status();
  EXT_TRY(grad->is_on_gpu ? ON_GPU(write_entries_gpu, call, &plan->lookups, grad)
                          : EXT_ISA_PICK(write_entries_cpu)(call, &plan->lookups, grad));
  if (grad->table_count == 0) return EXT_OK;
  EXT_TRY(table_grad_sort(call, grad));
  return table_grad_sum_rows(grad, (scaled_rows){plan->pools.dtype, plan->lookups.terms, NULL});
}

static ext_status run(ext_call *call, bool is_sparse) {
  const size_t slots = (size_t)ext_dim(call, "N"), tables = (size_t)ext_dim(call, "K");
  grad_plan plan = {0};
  EXT_TRY(pool_job_open(ext_input(call, "y_grad"), (int64_t)slots, &plan.pools));
  plan.lookups = (lookup_grad){.y_grad = plan.pools.y,
                               .dtype = plan.pools.dtype,
                               .sequences = plan.pools.sequences,
                               .slots = malloc(slots * sizeof(lookup_slot))};
  plan.sums = (table_grad){.stream = plan.pools.stream,
                           .is_on_gpu = plan.pools.is_on_gpu,
                           .computing = ext_computing_dtype(plan.pools.dtype),
                           .tables = malloc(tables * sizeof(summed_table))};
  plan.summed_index = malloc(tables * sizeof *plan.summed_index);
  const ext_status status = plan.lookups.slots && plan.sums.tables && plan.summed_index
                                ? run_plan(call, is_sparse, &plan)
                                : ext_fail(EXT_OUT_OF_MEMORY, "out of memory for %zu slots", slots);
  free(plan.summed_index);
  free(plan.sums.tables);
  free(plan.lookups.slots);
  free(plan.pools.slots);
  return status;
}

static ext_status run_dense(ext_call *call) { return run(call, false); }
static ext_status run_sparse(ext_call *call) { return run(call, true); }

static ext_status dense_shape(ext_call *call) {
  ext_extent width;
  EXT_TRY(lookup_result_width(call, &width));
  return pool_check_gradient_shape(call, width, "the slots");
}

/* rows[k] and values[k] have room for every id that looks up table k. */
static ext_status sparse_shape(ext_call *call) {
  EXT_TRY(dense_shape(call));
  const ext_tensor *const *ids = ext_inputs(call, "ids");
  const ext_tensor *const *tables = ext_inputs(call, "tables");
  const int64_t table_count = ext_dim(call, "K");
  ext_extent counts[MAX_LOOKUPS];
  for (int64_t k = 0; k < table_count; k++) counts[k] = ext_extent_of(0);
  for (int64_t i = 0, slots = ext_dim(call, "N"); i < slots; i++) {
    ext_extent *count = &counts[lookup_table_of(call, i)];
    *count = ext_extent_add(call, *count, ext_extent_at(call, ids[i], 0));
  }
  for (int64_t k = 0; k < table_count; k++) {
    const ext_extent shape[] = {counts[k], ext_extent_at(call, tables[k], 1)};
    EXT_TRY(ext_set_entry_shape(call, "rows", k, 1, shape));
    EXT_TRY(ext_set_entry_shape(call, "values", k, 2, shape));
  }
  return EXT_OK;
}

EXT_OP(embedding_pool_grad) = {
    .doc = "The gradients of embedding_pool. Those of the tables are dense.",
    .inputs = LOOKUP_INPUTS "y_grad: T[B, _], " LOOKUP_WEIGHTS,
    .attrs = LOOKUP_ATTRS,
    .outputs =
        "tables_grad: list(K <= 4096) optional T[_, _], weights_grad: list(N <= 4096) optional "
        "T[_]",
    .types = POOL_FLOATS,
    .cpu = run_dense,
    .gpu = EXT_GPU(run_dense),
    .shape = dense_shape,
};

EXT_OP(embedding_pool_sparse_grad) = {
    .doc =
        "The tables' gradients of embedding_pool, for the rows that ids touch. rows[k] and "
        "values[k] have an entry for each id of table k. The first counts[k] are those rows, "
        "ascending, and their gradients. The rest repeat some, with zeros.",
    .inputs = LOOKUP_INPUTS "y_grad: T[B, _], " LOOKUP_WEIGHTS,
    .attrs = LOOKUP_ATTRS,
    .outputs = "rows: list(K <= 4096) int64[*], values: list(K <= 4096) T[*], counts: int64[K]",
    .types = POOL_FLOATS,
    .cpu = run_sparse,
    .gpu = EXT_GPU(run_sparse),
    .shape = sparse_shape,
};
