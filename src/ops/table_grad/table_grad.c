/* Plans a table gradient, and hands each later step to the CPU or the GPU. See table_grad.h. */
#include "table_grad.h"

#include <ext_tensor/isa.h>

#include "../on_gpu.h"
#include "sum_cpu.h"

/* The bits needed to hold any number below `count`, and at least 1. */
static int bits_needed(int64_t count) {
  return count > 1 ? 64 - __builtin_clzll((uint64_t)count - 1) : 1;
}

ext_status table_grad_plan(ext_call *call, table_grad *grad, int64_t entries) {
  int64_t rows = 0, partials = 0;
  grad->key_count = grad->chunks = 0;
  for (summed_table *table = grad->tables; table < grad->tables + grad->table_count; table++) {
    table->first_row = rows;
    table->first_key = grad->key_count;
    table->first_chunk = grad->chunks;
    table->first_partial = partials;
    table->chunks = ext_ceil_div(table->keys, CHUNK_KEYS);
    table->partials_per_chunk = FIRST_EXTRA + (table == grad->tables ? grad->extra_count : 0);
    table->pitch = ext_ceil_div(table->width, ROW_ALIGNMENT) * ROW_ALIGNMENT;
    /* The 1 is the spare row for bad ids. An overflow is refused below. */
    if (__builtin_add_overflow(rows, table->rows + 1, &rows)) rows = INT64_MAX;
    grad->key_count += table->keys;
    grad->chunks += table->chunks;
    partials += table->chunks * table->partials_per_chunk * table->pitch;
  }
  grad->entry_bits = bits_needed(entries);
  grad->row_bits = bits_needed(rows);
  if (grad->entry_bits + grad->row_bits >= 64)
    return ext_fail(EXT_INVALID_ARGUMENT, "the ids times the tables' rows don't fit in 63 bits");

  const size_t partial_bytes = (size_t)partials * ext_dtype_size(grad->computing);
  const size_t keys = (size_t)(ext_ceil_div(grad->key_count, ROW_ALIGNMENT) * ROW_ALIGNMENT);
  grad->keys = ext_scratch(call, 2 * keys * sizeof(uint64_t) + partial_bytes);
  if (!grad->keys) return ext_last_status();
  grad->spare_keys = grad->keys + keys;
  grad->partials = grad->spare_keys + keys;
  return grad->is_on_gpu ? ON_GPU(table_grad_upload, call, grad) : EXT_OK;
}

ext_status table_grad_sort(ext_call *call, table_grad *grad) {
  return grad->is_on_gpu ? ON_GPU(table_grad_sort_gpu, call, grad)
                         : table_grad_sort_cpu(call, grad);
}

ext_status table_grad_sum_rows(const table_grad *grad, scaled_rows terms) {
  if (grad->is_on_gpu) return ON_GPU(table_grad_sum_rows_gpu, grad, terms);
  return EXT_ISA_PICK(table_grad_sum_cpu)(grad, EXT_ISA_PICK(add_scaled_rows), &terms);
}
