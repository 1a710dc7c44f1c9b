/* Writes the entries of embedding_pool's gradient on the CPU. Its inputs are checked already. */
#include <ext_tensor/isa.h>
#include <ext_tensor/simd.h>

#include "embedding_pool.h"

enum {
  THREAD_IDS = 4096, /* fewer take no longer than waking a thread */
  IDS_AHEAD = 8,     /* a table's row is prefetched so long before it is read */
};

typedef struct writing {
  const lookup_grad *job;
  const table_grad *g;
  const lookup_slot *slot;
} writing;

EXT_INLINE double dot(ext_dtype dtype, const char *a, const char *b, const char *ahead,
                      int64_t width) {
  enum { BLOCK = 1024 }; /* columns that are summed in float32 */
  double total = 0;
  if (dtype == EXT_FLOAT64) {
    for (int64_t c = 0; c < width; c++) total += ((const double *)a)[c] * ((const double *)b)[c];
    return total;
  }
  for (int64_t c = 0; c < width;) {
    ext_f32v sums = {0};
    for (const int64_t end = ext_min(c + BLOCK, width); c < end; c += EXT_F32_LANES) {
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

/* For the slot's ids from `begin` to `end`. */
EXT_INLINE ext_status write_as(ext_dtype dtype, const writing *w, int64_t begin, int64_t end) {
  const lookup_slot s = *w->slot; /* a copy, which no store can alias */
  const pool_slot *slot = &s.slot;
  const int64_t size = (int64_t)ext_dtype_size(dtype);
  const char *table = slot->x;
  int64_t sequence;
  find_owners(slot, w->job->sequences, 1, &begin, &sequence);
  for (int64_t row = begin; row < end; sequence++) {
    const int64_t stop = offset_at(slot, sequence + 1), length = stop - offset_at(slot, sequence);
    if (length == 0) continue;
    scaled_row term = unweighted_term(w->job, slot, size, row, sequence, length);
    for (; row < ext_min(stop, end); row++) {
      const int64_t id = id_at(slot, row);
      if (s.weights_grad) {
        const char *ahead =
            table + id_at(slot, ext_min(row + IDS_AHEAD, end - 1)) * slot->stride * size;
        set_real_at(s.weights_grad, dtype, row,
                    term.factor *
                        dot(dtype, table + id * slot->stride * size, term.row, ahead, slot->width));
      }
      if (s.summed >= 0) {
        const double weight = !slot->weights         ? 1
                              : dtype == EXT_FLOAT64 ? ((const double *)slot->weights)[row]
                                                     : ext_float_at(slot->weights, dtype, row);
        w->job->terms[s.first_entry + row] = (scaled_row){term.row, term.factor * weight};
        w->g->keys[s.first_key + row] =
            key_of(w->g, &w->g->tables[s.summed], id, s.first_entry + row);
      }
      if (slot->x_grad) term.row = (const char *)term.row + slot->width * size;
    }
  }
  return EXT_OK;
}

static ext_status write_range(int64_t begin, int64_t end, void *context) {
  const writing *w = context;
  if (w->job->dtype == EXT_FLOAT64) return write_as(EXT_FLOAT64, w, begin, end);
  return EXT_DISPATCH_FLOAT(w->job->dtype, write_as, w, begin, end);
}

entry_writer EXT_ISA_NAME(write_entries_cpu);

ext_status EXT_ISA_NAME(write_entries_cpu)(ext_call *call, const lookup_grad *job,
                                           const table_grad *g) {
  (void)call;
  for (const lookup_slot *s = job->slots; s < job->slots + job->slot_count; s++)
    EXT_TRY(ext_parallel_for(s->slot.rows, THREAD_IDS, write_range, &(writing){job, g, s}));
  return EXT_OK;
}
