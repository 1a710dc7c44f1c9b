/* The dense and the sparse gradient of embedding_pool; see embedding_pool.h. */
#include <ext_tensor/isa.h>
#include <stdlib.h>

#include "../alignment.h"
#include "../on_gpu.h"
#include "embedding_pool.h"

entry_writer EXT_ISA_VARIANTS(write_entries_cpu);

typedef struct plan {
  pool_job pools;
  lookup_grad lookups;
  table_grad sums;
  int64_t *summed; /* for each table: its number in `sums`, or -1 */
  int64_t entries;
} plan;

static void *data_of(ext_tensor *const *outputs, int64_t i) {
  ext_tensor *output = outputs ? outputs[i] : NULL;
  return output ? ext_tensor_mutable_data(output, ext_tensor_dtype(output)) : NULL;
}

static void add_tables(ext_call *call, bool is_sparse, plan *p) {
  const ext_tensor *const *tables = ext_inputs(call, "tables");
  ext_tensor *const *gradients = ext_outputs(call, is_sparse ? "values" : "tables_grad");
  ext_tensor *const *rows = is_sparse ? ext_outputs(call, "rows") : NULL;
  int64_t *counts =
      is_sparse ? ext_tensor_mutable_data(ext_output(call, "counts"), EXT_INT64) : NULL;
  for (int64_t k = 0, count = ext_dim(call, "K"); k < count; k++) {
    const int64_t *shape = ext_tensor_shape(tables[k]);
    void *gradient = data_of(gradients, k);
    p->summed[k] = gradient ? p->sums.table_count : -1;
    if (!gradient) continue;
    p->sums.tables[p->sums.table_count++] = (summed_table){
        .gradient = gradient,
        .dtype = p->pools.dtype,
        .is_packed = is_whole_packs(gradient, shape[1] * (int64_t)ext_dtype_size(p->pools.dtype)),
        .rows = shape[0],
        .width = shape[1],
        .touched = data_of(rows, k),
        .touched_count = counts ? counts + k : NULL};
  }
}

/* Keeps the slots that some gradient needs, in both the pools and the lookups, and counts their
 * keys. */
static void choose_slots(ext_tensor *const *weights_grad, plan *p) {
  const int64_t size = (int64_t)ext_dtype_size(p->pools.dtype);
  for (int64_t i = 0; i < p->pools.slot_count; i++) {
    const pool_slot slot = p->pools.slots[i];
    lookup_slot s = {slot, data_of(weights_grad, i), p->summed[slot.table], 0, p->entries, 0};
    if (s.summed < 0 && !s.weights_grad) continue;
    if (s.summed >= 0) {
      summed_table *t = &p->sums.tables[s.summed];
      s.first_key = t->keys;
      t->keys += slot.rows;
      t->is_packed &= slot.type >= POOL_MAX ||
                      is_whole_packs(p->pools.y, (slot.column | p->pools.y_width) * size);
      p->entries += slot.rows;
    }
    p->pools.slots[p->lookups.slot_count] = slot;
    p->lookups.slots[p->lookups.slot_count++] = s;
  }
  p->pools.slot_count = p->lookups.slot_count;
}

static size_t term_bytes(const pool_job *job, const pool_slot *slot) {
  enum { ALIGNMENT = 64 };
  const int64_t bytes = slot->rows * slot->width * (int64_t)ext_dtype_size(job->dtype);
  return slot->type < POOL_MAX ? 0 : (size_t)(ext_ceil_div(bytes, ALIGNMENT) * ALIGNMENT);
}

/* Writes the terms of the pools that give each column's gradient to one row. */
static ext_status write_picked_terms(ext_call *call, plan *p) {
  size_t bytes = 0;
  for (int64_t i = 0; i < p->pools.slot_count; i++)
    bytes += term_bytes(&p->pools, &p->pools.slots[i]);
  if (bytes == 0) return EXT_OK;
  char *terms = ext_scratch(call, bytes);
  if (!terms) return ext_last_status();
  p->pools.slot_count = 0;
  for (lookup_slot *s = p->lookups.slots; s < p->lookups.slots + p->lookups.slot_count; s++) {
    if (term_bytes(&p->pools, &s->slot) == 0) continue;
    s->slot.x_grad = terms;
    terms += term_bytes(&p->pools, &s->slot);
    pool_slot *pool = &p->pools.slots[p->pools.slot_count++];
    *pool = s->slot;
    if (!has_winners(pool->type)) pool->x = NULL;
  }
  return pool_job_run(call, &p->pools);
}

static ext_status run_plan(ext_call *call, bool is_sparse, plan *p) {
  EXT_TRY(lookup_add_slots(call, &p->pools));
  p->lookups.y_width = p->pools.y_width;
  add_tables(call, is_sparse, p);
  choose_slots(is_sparse ? NULL : ext_outputs(call, "weights_grad"), p);
  int64_t longest;
  if (!p->pools.is_on_gpu) EXT_TRY(check_slots(&p->pools, &longest));
  EXT_TRY(write_picked_terms(call, p));

  table_grad *g = &p->sums;
  if (g->table_count > 0) EXT_TRY(table_grad_plan(call, g, p->entries));
  for (lookup_slot *s = p->lookups.slots; s < p->lookups.slots + p->lookups.slot_count; s++)
    s->first_key += s->summed < 0 ? 0 : g->tables[s->summed].first_key;
  p->lookups.terms = ext_scratch(call, (size_t)p->entries * sizeof(scaled_row));
  if (!p->lookups.terms) return ext_last_status();
  EXT_TRY(g->is_on_gpu ? ON_GPU(write_entries_gpu, call, &p->lookups, g)
                       : EXT_ISA_PICK(write_entries_cpu)(call, &p->lookups, g));
  if (g->table_count == 0) return EXT_OK;
  EXT_TRY(table_grad_sort(call, g));
  return table_grad_sum_rows(g, (scaled_rows){p->pools.dtype, p->lookups.terms, NULL});
}

static ext_status run(ext_call *call, bool is_sparse) {
  const size_t slots = (size_t)ext_dim(call, "N"), tables = (size_t)ext_dim(call, "K");
  plan p = {0};
  EXT_TRY(pool_job_open(ext_input(call, "y_grad"), (int64_t)slots, &p.pools));
  p.lookups = (lookup_grad){.y_grad = p.pools.y,
                            .dtype = p.pools.dtype,
                            .sequences = p.pools.sequences,
                            .slots = malloc(slots * sizeof(lookup_slot))};
  p.sums = (table_grad){.stream = p.pools.stream,
                        .is_on_gpu = p.pools.is_on_gpu,
                        .computing = ext_computing_dtype(p.pools.dtype),
                        .tables = malloc(tables * sizeof(summed_table))};
  p.summed = malloc(tables * sizeof *p.summed);
  const ext_status status = p.lookups.slots && p.sums.tables && p.summed
                                ? run_plan(call, is_sparse, &p)
                                : ext_fail(EXT_OUT_OF_MEMORY, "out of memory for %zu slots", slots);
  free(p.summed);
  free(p.sums.tables);
  free(p.lookups.slots);
  free(p.pools.slots);
  return status;
}

static ext_status run_dense(ext_call *call) { return run(call, false); }
static ext_status run_sparse(ext_call *call) { return run(call, true); }

static ext_status dense_shape(ext_call *call) {
  ext_extent width;
  EXT_TRY(lookup_result_width(call, &width));
  return pool_check_gradient_shape(call, width, "the slots");
}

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
