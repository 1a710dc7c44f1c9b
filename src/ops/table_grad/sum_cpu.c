/* The steps "sum" and "join" on the CPU. Ids and offsets were checked before. */
#include "sum_cpu.h"

#include <stdlib.h>

#include "../generic_cpu.h"

enum {
  BLOCK_VECTORS = 4,      /* across a row: independent sums, which hide the latency of an add */
  KEYS_AHEAD = 8,         /* a term is prefetched so long before it is added */
  THREAD_ELEMENTS = 8192, /* fewer take no longer than waking a thread */
};

EXT_INLINE scaled_row term_at(const table_grad *g, const scaled_rows *terms, int64_t key,
                              int64_t row_bytes) {
  const int64_t entry = entry_at(g, key);
  return terms->rows ? terms->rows[entry]
                     : (scaled_row){(const char *)terms->dense + entry * row_bytes, 1};
}

#define real float
#define vector ext_f32v
#define REAL_DTYPE EXT_FLOAT32
#include "sum_cpu.inc"

#define real double
#define vector ext_f64v
#define REAL_DTYPE EXT_FLOAT64
#include "sum_cpu.inc"

void EXT_ISA_NAME(add_scaled_rows)(const table_grad *g, const void *terms, const run_piece *piece) {
  FOR_DTYPE(((const scaled_rows *)terms)->dtype, add_rows, g, terms, piece);
}

typedef struct summing {
  const table_grad *g;
  terms_adder *add;
  const void *terms;
  int64_t widest; /* of the tables' pitches */
} summing;

/* `spare` has room for a sum. */
static void sum_chunk(const summing *s, const summed_table *t, int64_t chunk, void *spare) {
  const table_grad *g = s->g;
  const size_t size = ext_dtype_size(g->computing), row_bytes = (size_t)t->pitch * size;
  const int64_t gradient_step = t->width * (int64_t)ext_dtype_size(t->dtype);
  char *partials = (char *)g->partials + (size_t)partial_at(t, chunk, HEAD) * size;
  char *extras = NULL;
  if (t->partials_per_chunk > FIRST_EXTRA) {
    extras = partials + FIRST_EXTRA * row_bytes;
    memset(extras, 0, (size_t)g->extra_count * row_bytes);
  }
  const int64_t last = ext_min((chunk + 1) * CHUNK_KEYS, t->keys);
  for (int64_t begin = chunk * CHUNK_KEYS, end = begin; begin < last; begin = end) {
    const int64_t row = row_of_key(g, t, begin), later = row_of_key(g, t, begin + KEYS_AHEAD);
    while (end < last && row_of_key(g, t, end) == row) end++;
    for (int64_t byte = 0;
         t->gradient && later > row && byte < ext_min(gradient_step, 4 * (int64_t)CACHE_LINE_BYTES);
         byte += CACHE_LINE_BYTES)
      __builtin_prefetch((char *)t->gradient + later * gradient_step + byte, 1);
    void *sum = row_of_key(g, t, begin - 1) == row ? partials + HEAD * row_bytes
                : row_of_key(g, t, end) == row     ? partials + TAIL * row_bytes
                                                   : spare;
    s->add(g, s->terms, &(run_piece){t, t->first_key + begin, t->first_key + end, sum, extras});
    if (sum == spare && t->gradient) FOR_DTYPE(t->dtype, store_row, t, row, sum);
  }
}

static ext_status sum_chunks(int64_t begin, int64_t end, void *context) {
  const summing *s = context;
  void *spare = aligned_alloc(CACHE_LINE_BYTES, (size_t)s->widest * sizeof(double));
  if (!spare) return ext_fail(EXT_OUT_OF_MEMORY, "out of memory for a row");
  for (int64_t chunk = begin; chunk < end; chunk++) {
    const summed_table *t = table_of_chunk(s->g->tables, s->g->table_count, chunk);
    sum_chunk(s, t, chunk - t->first_chunk, spare);
  }
  free(spare);
  return EXT_OK;
}

static ext_status join_rows(int64_t begin, int64_t end, void *context) {
  const table_grad *g = ((const summing *)context)->g;
  for (int64_t number = begin; number < end; number++) {
    const join j = join_at(g, g->tables, number);
    if (j.target.data) (g->computing == EXT_FLOAT64 ? join_row_double : join_row_float)(g, &j);
  }
  return EXT_OK;
}

ext_status EXT_ISA_NAME(table_grad_sum_cpu)(const table_grad *g, terms_adder *add,
                                            const void *terms) {
  summing s = {g, add, terms, ROW_ALIGNMENT};
  for (int k = 0; k < g->table_count; k++) s.widest = ext_max(s.widest, g->tables[k].pitch);
  const int64_t grain = THREAD_ELEMENTS / s.widest;
  EXT_TRY(ext_parallel_for(g->chunks, grain / CHUNK_KEYS, sum_chunks, &s));
  return ext_parallel_for(g->extra_count + g->chunks, grain, join_rows, &s);
}
