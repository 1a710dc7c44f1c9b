/* The steps "sum" and "combine" of table_grad.h on the CPU. The op has checked its ids already. */
#include "sum_cpu.h"

#include <stdlib.h>

#include "../generic_cpu.h"

enum {
  BLOCK_VECTORS = 4,      /* across a row: independent sums, which hide the latency of an add */
  KEYS_AHEAD = 8,         /* a term is prefetched this many keys before it is added */
  THREAD_ELEMENTS = 8192, /* the fewest for a thread: less work is not worth waking one */
};

EXT_INLINE scaled_row term_at(const table_grad *grad, const scaled_rows *terms, int64_t key,
                              int64_t row_bytes) {
  const int64_t entry = entry_at(grad, key);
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

void EXT_ISA_NAME(add_scaled_rows)(const table_grad *grad, const void *terms,
                                   const segment_piece *piece) {
  FOR_DTYPE(((const scaled_rows *)terms)->dtype, add_rows, grad, terms, piece);
}

/* What the threads share. */
typedef struct sum_job {
  const table_grad *grad;
  terms_adder *add;
  const void *terms;
  int64_t widest; /* the largest pitch of any table */
} sum_job;

/* Sums each segment of a chunk, into its head, its tail or a row of the gradient. `buffer` has room
 * for one sum. */
static void sum_chunk(const sum_job *job, const summed_table *table, int64_t chunk, void *buffer) {
  const table_grad *grad = job->grad;
  const size_t size = ext_dtype_size(grad->computing), row_bytes = (size_t)table->pitch * size;
  const int64_t gradient_row_bytes = table->width * (int64_t)ext_dtype_size(table->dtype);
  char *partials = (char *)grad->partials + (size_t)partial_offset(table, chunk, HEAD) * size;
  char *extras = NULL;
  if (table->partials_per_chunk > FIRST_EXTRA) {
    extras = partials + FIRST_EXTRA * row_bytes;
    memset(extras, 0, (size_t)grad->extra_count * row_bytes);
  }
  const int64_t last = ext_min((chunk + 1) * CHUNK_KEYS, table->keys);
  for (int64_t begin = chunk * CHUNK_KEYS, end = begin; begin < last; begin = end) {
    const int64_t row = row_of_key(grad, table, begin),
                  later_row = row_of_key(grad, table, begin + KEYS_AHEAD);
    while (end < last && row_of_key(grad, table, end) == row) end++;
    /* Prefetches the start of a row of the gradient that will soon be written. */
    for (int64_t byte = 0; table->gradient && later_row > row &&
                           byte < ext_min(gradient_row_bytes, 4 * (int64_t)CACHE_LINE_BYTES);
         byte += CACHE_LINE_BYTES)
      __builtin_prefetch((char *)table->gradient + later_row * gradient_row_bytes + byte, 1);
    void *sum = row_of_key(grad, table, begin - 1) == row ? partials + HEAD * row_bytes
                : row_of_key(grad, table, end) == row     ? partials + TAIL * row_bytes
                                                          : buffer;
    job->add(
        grad, job->terms,
        &(segment_piece){table, table->first_key + begin, table->first_key + end, sum, extras});
    if (sum == buffer && table->gradient) FOR_DTYPE(table->dtype, store_row, table, row, sum);
  }
}

static ext_status sum_chunks(int64_t begin, int64_t end, void *context) {
  const sum_job *job = context;
  void *buffer = aligned_alloc(CACHE_LINE_BYTES, (size_t)job->widest * sizeof(double));
  if (!buffer) return ext_fail(EXT_OUT_OF_MEMORY, "out of memory for a row");
  for (int64_t chunk = begin; chunk < end; chunk++) {
    const summed_table *table = table_of_chunk(job->grad->tables, job->grad->table_count, chunk);
    sum_chunk(job, table, chunk - table->first_chunk, buffer);
  }
  free(buffer);
  return EXT_OK;
}

static ext_status combine_rows(int64_t begin, int64_t end, void *context) {
  const table_grad *grad = ((const sum_job *)context)->grad;
  for (int64_t number = begin; number < end; number++) {
    const partial_list list = partial_list_at(grad, grad->tables, number);
    if (list.target.data)
      (grad->computing == EXT_FLOAT64 ? combine_row_double : combine_row_float)(grad, &list);
  }
  return EXT_OK;
}

ext_status EXT_ISA_NAME(table_grad_sum_cpu)(const table_grad *grad, terms_adder *add,
                                            const void *terms) {
  sum_job job = {grad, add, terms, ROW_ALIGNMENT};
  for (int k = 0; k < grad->table_count; k++)
    job.widest = ext_max(job.widest, grad->tables[k].pitch);
  const int64_t grain = THREAD_ELEMENTS / job.widest;
  EXT_TRY(ext_parallel_for(grad->chunks, grain / CHUNK_KEYS, sum_chunks, &job));
  return ext_parallel_for(grad->extra_count + grad->chunks, grain, combine_rows, &job);
}
