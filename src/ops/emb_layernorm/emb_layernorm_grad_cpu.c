/* Each step of emb_layernorm_grad.h is one parallel loop. A chunk's length depends only on the
 * shapes, and so does the order of a sum. */
#include "emb_layernorm_grad.h"
#include "put_cpu.h"
#include "token_cpu.h"

enum {
  FEWEST_CHUNKS = 32,             /* in a list, so that threads can share it */
  MIN_CHUNK = 32,                 /* tokens; shorter chunks only move the work to the join */
  LONGEST_CHUNK = 16 * MAX_CHUNK, /* its partial sums are then well under 1% of its y_grad */
  DIGIT_BITS = 11,                /* its counts stay in the L1 cache, and two passes sort 4M rows */
  CLEAR_GRAIN = 1 << 18,          /* bytes; clearing fewer takes no longer than waking a thread */
  JOIN_COLUMNS = 64,              /* summed side by side, which vectorises */
  WALK_ROWS = 3,                  /* of scratch: the run, the zeros and the spare of a walk */
};

#define real float
#define vector ext_f32v
#include "emb_layernorm_grad_cpu.inc"

#define real double
#define vector ext_f64v
#include "emb_layernorm_grad_cpu.inc"

#define FOR_DTYPE(step, job, ...)                     \
  ((job)->forward.dtype == EXT_FLOAT64                \
       ? step##_double(EXT_FLOAT64, job, __VA_ARGS__) \
       : EXT_DISPATCH_FLOAT((job)->forward.dtype, step##_float, job, __VA_ARGS__))

/* The list that is summed as the tokens are measured. It is that of the largest table, whose rows
 * then come in order. */
static int lead_list(const gradient_job *job) {
  int lead = 0;
  for (int list = 1; list < job->sorted_lists; list++) {
    if (job->lookups[table_of(job, list)].rows > job->lookups[table_of(job, lead)].rows)
      lead = list;
  }
  return lead;
}

/* Runs measure_chunk on the chunks of the lead list, or sum_chunk on those of the others. */
EXT_INLINE ext_status for_chunks(const gradient_job *job, int64_t begin, int64_t end,
                                 bool measures) {
  const int count = WALK_ROWS + (measures ? DENSE_SUMS + batch_length(&job->forward) : 0);
  void *rows = aligned_alloc(EXT_VECTOR_BYTES, (size_t)count * gradient_row_bytes(&job->forward));
  if (!rows) return ext_fail(EXT_OUT_OF_MEMORY, "out of memory for a row");
  const int lead = lead_list(job), others = job->sorted_lists - 1;
  ext_status status = EXT_OK;
  for (int64_t i = begin; i < end && status == EXT_OK; i++) {
    status = measures
                 ? FOR_DTYPE(measure_chunk, job, lead, i, rows)
                 : FOR_DTYPE(sum_chunk, job, (int)((lead + 1 + i % others) % job->sorted_lists),
                             i / others, rows);
  }
  free(rows);
  ext_finish_streaming();
  return status;
}

static ext_status measure_chunks(int64_t begin, int64_t end, void *job) {
  return for_chunks(job, begin, end, true);
}

static ext_status sum_chunks(int64_t begin, int64_t end, void *job) {
  return for_chunks(job, begin, end, false);
}

static ext_status join_partials(int64_t begin, int64_t end, void *context) {
  const gradient_job *job = context;
  for (int64_t number = begin; number < end; number++) {
    join j = join_at(job, number);
    if (j.to) (job->forward.dtype == EXT_FLOAT64 ? join_row_double : join_row_float)(job, j);
  }
  return EXT_OK;
}

/* One stable pass of a radix sort. */
static void sort_by_digit(const uint64_t *from, uint64_t *to, int64_t count, int shift, int bits) {
  const uint64_t mask = (UINT64_C(1) << bits) - 1;
  int64_t places[(1 << DIGIT_BITS) + 1] = {0};
  for (int64_t i = 0; i < count; i++) places[(from[i] >> shift & mask) + 1]++;
  for (uint64_t digit = 1; digit <= mask; digit++) places[digit] += places[digit - 1];
  for (int64_t i = 0; i < count; i++) to[places[from[i] >> shift & mask]++] = from[i];
}

static void make_keys(const gradient_job *job, const lookup *from, uint64_t *restrict keys) {
  const int64_t tokens = job->forward.tokens, positions = job->forward.positions;
  for (int64_t batch = 0, number = 0; number < tokens; batch++) {
    for (int64_t position = 0; position < positions; position++, number++)
      keys[number] = key_of(job, from, id_at(from, batch, position), number);
  }
}

static ext_status sort_lists(int64_t begin, int64_t end, void *context) {
  const gradient_job *job = context;
  const int64_t tokens = job->forward.tokens;
  for (int list = (int)begin; list < end; list++) {
    const lookup *from = &job->lookups[table_of(job, list)];
    const int row_bits = bits_to_number(from->rows + 1);
    const int passes = (int)ext_ceil_div(row_bits, DIGIT_BITS),
              bits = (int)ext_ceil_div(row_bits, passes);
    /* Each pass moves the keys to the other buffer, and the last one to the first. */
    uint64_t *buffers[] = {job->keys + list * tokens, job->spare_keys + list * tokens};
    make_keys(job, from, buffers[passes % 2]);
    for (int pass = 0; pass < passes; pass++) {
      sort_by_digit(buffers[(passes - pass) % 2], buffers[(passes - pass - 1) % 2], tokens,
                    job->token_bits + pass * bits, bits);
    }
  }
  return EXT_OK;
}

typedef struct clearing {
  const gradient_job *job;
  const uint64_t *keys;
  char *gradient;
  int64_t row_bytes;
  bool bypass_cache;
} clearing;

static ext_status clear_rows(int64_t begin, int64_t end, void *context) {
  const clearing *c = context;
  for (int64_t i = first_key_from(c->job, c->keys, begin); begin < end; i++) {
    int64_t picked = i < c->job->forward.tokens ? ext_min(row_of(c->job, c->keys[i]), end) : end;
    if (picked > begin)
      put_bytes(c->gradient + begin * c->row_bytes, NULL, (picked - begin) * c->row_bytes,
                c->bypass_cache);
    begin = picked + 1;
  }
  ext_finish_streaming();
  return EXT_OK;
}

/* Clears the rows of a gradient, if it is wanted, that none of the keys pick. */
static ext_status clear(const gradient_job *job, const uint64_t *keys, void *gradient, int64_t rows,
                        ext_dtype dtype) {
  int64_t row_bytes = job->forward.hidden * (int64_t)ext_dtype_size(dtype);
  clearing c = {job, keys, gradient, row_bytes, rows * row_bytes >= BYPASS_BYTES};
  return ext_parallel_for(gradient ? rows : 0, CLEAR_GRAIN / c.row_bytes, clear_rows, &c);
}

gradient_kernel EXT_ISA_NAME(emb_layernorm_grad_cpu);

ext_status EXT_ISA_NAME(emb_layernorm_grad_cpu)(ext_call *call, gradient_job *job) {
  const embedding_job *forward = &job->forward;
  const int64_t tokens = forward->tokens, hidden = forward->hidden;
  if (tokens == 0) {
    for (int k = 0; k < forward->table_count; k++)
      EXT_TRY(clear(job, NULL, job->table_grads[k], job->lookups[k].rows, forward->dtype));
    EXT_TRY(clear(job, NULL, job->scale_grad, 1, forward->scale_dtype));
    return clear(job, NULL, job->bias_grad, 1, forward->bias_dtype);
  }

  bool is_double = forward->dtype == EXT_FLOAT64;
  size_t record_bytes = is_double ? sizeof(record_double) : sizeof(record_float);
  int64_t length = ext_min(ext_max(ext_ceil_div(tokens, FEWEST_CHUNKS), MIN_CHUNK), LONGEST_CHUNK);
  EXT_TRY(gradient_job_allocate(call, job, length, record_bytes, gradient_row_bytes(forward)));
  (is_double ? widen_scale_double : widen_scale_float)(job);

  int64_t grain = GRAIN / (hidden * length);
  EXT_TRY(ext_parallel_for(job->sorted_lists, GRAIN / tokens, sort_lists, job));
  EXT_TRY(ext_parallel_for(job->chunks, grain, measure_chunks, job));
  EXT_TRY(ext_parallel_for((job->sorted_lists - 1) * job->chunks, grain, sum_chunks, job));
  for (int list = 0; list < job->sorted_lists; list++) {
    int k = table_of(job, list);
    EXT_TRY(clear(job, job->keys + list * tokens, job->table_grads[k], job->lookups[k].rows,
                  forward->dtype));
  }
  return ext_parallel_for(join_count(job), GRAIN / hidden, join_partials, job);
}
