/* Writes the entries of embedding_pool's gradient on the CPU: for each id its sort key, its term
 * and its weight's gradient. See embedding_pool.h. Offsets and ids have been checked already. */
#include <ext_tensor/isa.h>
#include <ext_tensor/simd.h>

#include "embedding_pool.h"

enum {
  IDS_PER_THREAD = 4096, /* the fewest for a thread: less work is not worth waking one */
  IDS_AHEAD = 8,         /* a table's row is prefetched this many ids before it is read */
};

/* What the threads that write one slot's entries share. */
typedef struct slot_writer {
  const lookup_grad *job;
  const table_grad *grad;
  const lookup_slot *slot;
} slot_writer;

/* The dot product of rows `a` and `b`. It prefetches the row `ahead` as it goes. */
EXT_INLINE double dot_product(ext_dtype dtype, const char *a, const char *b, const char *ahead,
                              int64_t width) {
  enum { BLOCK_COLUMNS = 1024 }; /* summed in float32 at a time, which bounds the rounding error */
  double total = 0;
  if (dtype == EXT_FLOAT64) {
    for (int64_t c = 0; c < width; c++) total += ((const double *)a)[c] * ((const double *)b)[c];
    return total;
  }
  for (int64_t c = 0; c < width;) {
    ext_f32v sums = {0};
    for (const int64_t end = ext_min(c + BLOCK_COLUMNS, width); c < end; c += EXT_F32_LANES) {
      __builtin_prefetch(ahead + c * (dtype == EXT_FLOAT32 ? 4 : 2));
      sums += ext_f32v_load(a, dtype, c, width - c) * ext_f32v_load(b, dtype, c, width - c);
    }
    float lanes = 0;
#pragma omp simd reduction(+ : lanes)
    for (int i = 0; i < EXT_F32_LANES; i++) lanes += sums[i];
    total += lanes;
  }
  return total;
}

/* Writes the entries of the slot's ids from `begin` up to `end`. */
EXT_INLINE ext_status write_entries(ext_dtype dtype, const slot_writer *writer, int64_t begin,
                                    int64_t end) {
  const lookup_slot lookup = *writer->slot; /* a copy, which no store can alias */
  const pool_slot *slot = &lookup.slot;
  const int64_t size = (int64_t)ext_dtype_size(dtype);
  const char *table = slot->x;
  int64_t sequence;
  find_sequences_of_rows(slot, writer->job->sequences, 1, &begin, &sequence);
  for (int64_t row = begin; row < end; sequence++) {
    const int64_t stop = offset_at(slot, sequence + 1), length = stop - offset_at(slot, sequence);
    if (length == 0) continue;
    scaled_row term = unweighted_term(writer->job, slot, size, row, sequence, length);
    for (; row < ext_min(stop, end); row++) {
      const int64_t id = id_at(slot, row);
      if (lookup.weights_grad) {
        const char *ahead =
            table + id_at(slot, ext_min(row + IDS_AHEAD, end - 1)) * slot->stride * size;
        set_real_at(lookup.weights_grad, dtype, row,
                    term.factor * dot_product(dtype, table + id * slot->stride * size, term.row,
                                              ahead, slot->width));
      }
      if (lookup.summed_index >= 0) {
        const double weight = !slot->weights         ? 1
                              : dtype == EXT_FLOAT64 ? ((const double *)slot->weights)[row]
                                                     : ext_float_at(slot->weights, dtype, row);
        writer->job->terms[lookup.first_entry + row] = (scaled_row){term.row, term.factor * weight};
        writer->grad->keys[lookup.first_key + row] = make_key(
            writer->grad, &writer->grad->tables[lookup.summed_index], id, lookup.first_entry + row);
      }
      if (slot->x_grad) term.row = (const char *)term.row + slot->width * size;
    }
  }
  return EXT_OK;
}

static ext_status write_range(int64_t begin, int64_t end, void *context) {
  const slot_writer *writer = context;
  if (writer->job->dtype == EXT_FLOAT64) return write_entries(EXT_FLOAT64, writer, begin, end);
  return EXT_DISPATCH_FLOAT(writer->job->dtype, write_entries, writer, begin, end);
}

entry_writer EXT_ISA_NAME(write_entries_cpu);

ext_status EXT_ISA_NAME(write_entries_cpu)(ext_call *call, const lookup_grad *job,
                                           const table_grad *grad) {
  (void)call;
  for (const lookup_slot *lookup = job->slots; lookup < job->slots + job->slot_count; lookup++)
    EXT_TRY(ext_parallel_for(lookup->slot.rows, IDS_PER_THREAD, write_range,
                             &(slot_writer){job, grad, lookup}));
  return EXT_OK;
}
