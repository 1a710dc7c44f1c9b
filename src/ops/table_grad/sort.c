/* The steps "sort" and "clear" of table_grad.h on the CPU.
 *
 * The sort is a least-significant-digit radix sort on the keys' rows. Each pass cuts the keys into
 * equal *parts*, one for a thread. The threads count the digits in their parts, a prefix sum turns
 * the counts into positions, and the threads move their keys there. */
#include <string.h>

#include "sum_cpu.h"

enum {
  DIGIT_BITS = 11,       /* the counts fit the L1 cache, and two passes sort four million rows */
  PART_KEYS = 1 << 15,   /* the fewest keys that are worth a set of counts of their own */
  MAX_PARTS = 64,        /* bounds the prefix sum, which one thread does */
  CLEAR_BYTES = 1 << 18, /* the fewest for a thread: less work is not worth waking one */
};

/* One pass, whose digit is `bits` bits of the key from bit `shift` up. */
typedef struct sort_pass {
  const table_grad *grad;
  int shift, bits;
  int64_t part_keys;
  int64_t *positions; /* [part][digit]: first the count of such keys, then where they go */
} sort_pass;

/* Counts the digits of some parts or, if `moves`, moves their keys. */
EXT_INLINE ext_status count_or_move(const sort_pass *pass, int64_t first, int64_t last,
                                    bool moves) {
  const uint64_t *keys = pass->grad->keys, mask = (UINT64_C(1) << pass->bits) - 1;
  uint64_t *sorted = pass->grad->spare_keys;
  const int shift = pass->shift;
  for (int64_t part = first; part < last; part++) {
    int64_t *positions = pass->positions + (part << pass->bits);
    if (!moves) memset(positions, 0, sizeof *positions << pass->bits);
    const int64_t end = ext_min((part + 1) * pass->part_keys, pass->grad->key_count);
    for (int64_t i = part * pass->part_keys; i < end; i++) {
      const uint64_t key = keys[i];
      const int64_t position = positions[key >> shift & mask]++;
      if (moves) sorted[position] = key;
    }
  }
  return EXT_OK;
}

static ext_status count_digits(int64_t first, int64_t last, void *pass) {
  return count_or_move(pass, first, last, false);
}

static ext_status move_keys(int64_t first, int64_t last, void *pass) {
  return count_or_move(pass, first, last, true);
}

static ext_status sort_keys(ext_call *call, table_grad *grad) {
  const int64_t parts = ext_min(ext_max(grad->key_count / PART_KEYS, 1), MAX_PARTS);
  const int bits = (int)ext_ceil_div(grad->row_bits, ext_ceil_div(grad->row_bits, DIGIT_BITS));
  sort_pass pass = {grad, grad->entry_bits, bits, ext_ceil_div(grad->key_count, parts),
                    ext_scratch(call, (size_t)(parts << bits) * sizeof(int64_t))};
  if (!pass.positions) return ext_last_status();
  for (; pass.shift < grad->entry_bits + grad->row_bits; pass.shift += bits) {
    EXT_TRY(ext_parallel_for(parts, 1, count_digits, &pass));
    /* An exclusive prefix sum, by digit and then by part, which keeps the sort stable. */
    for (int64_t digit = 0, position = 0; digit < 1 << bits; digit++) {
      for (int64_t at = digit; at < parts << bits; at += 1 << bits) {
        position += pass.positions[at];
        pass.positions[at] = position - pass.positions[at];
      }
    }
    EXT_TRY(ext_parallel_for(parts, 1, move_keys, &pass));
    uint64_t *sorted = grad->spare_keys;
    grad->spare_keys = grad->keys;
    grad->keys = sorted;
  }
  return EXT_OK;
}

/* For a sparse gradient: lists the rows that have a segment in `touched`, and replaces each key's
 * row by its index in that list. The later steps then work as for a dense gradient. */
static void number_touched_rows(const table_grad *grad, const summed_table *table) {
  uint64_t *keys = grad->keys + table->first_key;
  int64_t count = 0;
  for (int64_t i = 0, previous = -1; i < table->keys; i++) {
    const int64_t row = table->touched[i] = row_of_key(grad, table, i);
    if (row != previous) table->touched[count++] = previous = row;
    keys[i] = make_key(grad, table, count - 1, entry_of_key(grad, keys[i]));
  }
  *table->touched_count = count;
}

/* What the threads that clear one table share. */
typedef struct clear_job {
  const table_grad *grad;
  const summed_table *table;
  int64_t row_bytes;
} clear_job;

/* Zeroes those of the rows from `begin` up to `end` that lie in the gaps between the keys' rows. */
static ext_status clear_rows(int64_t begin, int64_t end, void *context) {
  const clear_job *job = context;
  for (int64_t i = first_key_at_least(job->grad, job->table, begin); begin < end; i++) {
    const int64_t next_touched =
        i < job->table->keys ? ext_min(row_of_key(job->grad, job->table, i), end) : end;
    if (next_touched > begin)
      memset((char *)job->table->gradient + begin * job->row_bytes, 0,
             (size_t)((next_touched - begin) * job->row_bytes));
    begin = next_touched + 1;
  }
  return EXT_OK;
}

ext_status table_grad_sort_cpu(ext_call *call, table_grad *grad) {
  EXT_TRY(sort_keys(call, grad));
  for (const summed_table *table = grad->tables; table < grad->tables + grad->table_count;
       table++) {
    if (table->touched) number_touched_rows(grad, table);
    clear_job job = {grad, table, table->width * (int64_t)ext_dtype_size(table->dtype)};
    if (table->gradient && table->width > 0)
      EXT_TRY(
          ext_parallel_for(gradient_rows(table), CLEAR_BYTES / job.row_bytes, clear_rows, &job));
  }
  return EXT_OK;
}
