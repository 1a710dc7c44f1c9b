/* Plans a table gradient, and hands each step to its device. */
#include "table_grad.h"

#include <ext_tensor/isa.h>

#include "../on_gpu.h"
#include "sum_cpu.h"

/* At least 1. */
static int bits_to_number(int64_t count) {
  return count > 1 ? 64 - __builtin_clzll((uint64_t)count - 1) : 1;
}

ext_status table_grad_plan(ext_call *call, table_grad *g, int64_t entries) {
  int64_t rows = 0, partials = 0;
  g->key_count = g->chunks = 0;
  for (summed_table *t = g->tables; t < g->tables + g->table_count; t++) {
    t->first_row = rows;
    t->first_key = g->key_count;
    t->first_chunk = g->chunks;
    t->first_partial = partials;
    t->chunks = ext_ceil_div(t->keys, CHUNK_KEYS);
    t->partials_per_chunk = FIRST_EXTRA + (t == g->tables ? g->extra_count : 0);
    t->pitch = ext_ceil_div(t->width, ROW_ALIGNMENT) * ROW_ALIGNMENT;
    if (__builtin_add_overflow(rows, t->rows + 1, &rows)) rows = INT64_MAX;
    g->key_count += t->keys;
    g->chunks += t->chunks;
    partials += t->chunks * t->partials_per_chunk * t->pitch;
  }
  g->entry_bits = bits_to_number(entries);
  g->row_bits = bits_to_number(rows);
  if (g->entry_bits + g->row_bits >= 64)
    return ext_fail(EXT_INVALID_ARGUMENT, "the ids times the tables' rows don't fit in 63 bits");

  const size_t partial_bytes = (size_t)partials * ext_dtype_size(g->computing);
  const size_t keys = (size_t)(ext_ceil_div(g->key_count, ROW_ALIGNMENT) * ROW_ALIGNMENT);
  g->keys = ext_scratch(call, 2 * keys * sizeof(uint64_t) + partial_bytes);
  if (!g->keys) return ext_last_status();
  g->spare_keys = g->keys + keys;
  g->partials = g->spare_keys + keys;
  return g->is_on_gpu ? ON_GPU(table_grad_upload, call, g) : EXT_OK;
}

ext_status table_grad_sort(ext_call *call, table_grad *g) {
  return g->is_on_gpu ? ON_GPU(table_grad_sort_gpu, call, g) : table_grad_sort_cpu(call, g);
}

ext_status table_grad_sum_rows(const table_grad *g, scaled_rows terms) {
  if (g->is_on_gpu) return ON_GPU(table_grad_sum_rows_gpu, g, terms);
  return EXT_ISA_PICK(table_grad_sum_cpu)(g, EXT_ISA_PICK(add_scaled_rows), &terms);
}
