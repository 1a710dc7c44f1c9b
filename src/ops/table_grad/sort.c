/* The steps "sort" and "clear" on the CPU: a radix sort, from the lowest digit of the rows up. */
#include <string.h>

#include "sum_cpu.h"

enum {
  DIGIT_BITS = 11,     /* its counts stay in the L1 cache, and two passes sort four million rows */
  PART_KEYS = 1 << 15, /* at least, for a thread: enough to be worth a set of counts */
  MAX_PARTS = 64,
  CLEAR_BYTES = 1 << 18, /* clearing fewer takes no longer than waking a thread */
};

/* Threads take equal parts of the keys. */
typedef struct sort_pass {
  const table_grad *g;
  int shift, bits;
  int64_t part_keys;
  int64_t *places; /* [part, digit]: first how many keys there are, and then where they go */
} sort_pass;

EXT_INLINE ext_status go_through(const sort_pass *pass, int64_t first, int64_t last, bool moves) {
  const uint64_t *keys = pass->g->keys, mask = (UINT64_C(1) << pass->bits) - 1;
  uint64_t *sorted = pass->g->spare_keys;
  const int shift = pass->shift;
  for (int64_t part = first; part < last; part++) {
    int64_t *places = pass->places + (part << pass->bits);
    if (!moves) memset(places, 0, sizeof *places << pass->bits);
    const int64_t end = ext_min((part + 1) * pass->part_keys, pass->g->key_count);
    for (int64_t i = part * pass->part_keys; i < end; i++) {
      const uint64_t key = keys[i];
      const int64_t place = places[key >> shift & mask]++;
      if (moves) sorted[place] = key;
    }
  }
  return EXT_OK;
}

static ext_status count_digits(int64_t first, int64_t last, void *pass) {
  return go_through(pass, first, last, false);
}

static ext_status move_keys(int64_t first, int64_t last, void *pass) {
  return go_through(pass, first, last, true);
}

static ext_status sort_keys(ext_call *call, table_grad *g) {
  const int64_t parts = ext_min(ext_max(g->key_count / PART_KEYS, 1), MAX_PARTS);
  const int bits = (int)ext_ceil_div(g->row_bits, ext_ceil_div(g->row_bits, DIGIT_BITS));
  sort_pass pass = {g, g->entry_bits, bits, ext_ceil_div(g->key_count, parts),
                    ext_scratch(call, (size_t)(parts << bits) * sizeof(int64_t))};
  if (!pass.places) return ext_last_status();
  for (; pass.shift < g->entry_bits + g->row_bits; pass.shift += bits) {
    EXT_TRY(ext_parallel_for(parts, 1, count_digits, &pass));
    for (int64_t digit = 0, place = 0; digit < 1 << bits; digit++) {
      for (int64_t at = digit; at < parts << bits; at += 1 << bits) {
        place += pass.places[at];
        pass.places[at] = place - pass.places[at];
      }
    }
    EXT_TRY(ext_parallel_for(parts, 1, move_keys, &pass));
    uint64_t *sorted = g->spare_keys;
    g->spare_keys = g->keys;
    g->keys = sorted;
  }
  return EXT_OK;
}

/* Lists the rows of a sparse gradient, and gives each key its row's place in that list. */
static void renumber(const table_grad *g, const summed_table *t) {
  uint64_t *keys = g->keys + t->first_key;
  int64_t count = 0;
  for (int64_t i = 0, previous = -1; i < t->keys; i++) {
    const int64_t row = t->touched[i] = row_of_key(g, t, i);
    if (row != previous) t->touched[count++] = previous = row;
    keys[i] = key_of(g, t, count - 1, entry_of(g, keys[i]));
  }
  *t->touched_count = count;
}

typedef struct clearing {
  const table_grad *g;
  const summed_table *table;
  int64_t row_bytes;
} clearing;

static ext_status clear_rows(int64_t begin, int64_t end, void *context) {
  const clearing *c = context;
  for (int64_t i = first_key_from(c->g, c->table, begin); begin < end; i++) {
    const int64_t picked = i < c->table->keys ? ext_min(row_of_key(c->g, c->table, i), end) : end;
    if (picked > begin)
      memset((char *)c->table->gradient + begin * c->row_bytes, 0,
             (size_t)((picked - begin) * c->row_bytes));
    begin = picked + 1;
  }
  return EXT_OK;
}

ext_status table_grad_sort_cpu(ext_call *call, table_grad *g) {
  EXT_TRY(sort_keys(call, g));
  for (const summed_table *t = g->tables; t < g->tables + g->table_count; t++) {
    if (t->touched) renumber(g, t);
    clearing c = {g, t, t->width * (int64_t)ext_dtype_size(t->dtype)};
    if (t->gradient && t->width > 0)
      EXT_TRY(ext_parallel_for(gradient_rows(t), CLEAR_BYTES / c.row_bytes, clear_rows, &c));
  }
  return EXT_OK;
}
