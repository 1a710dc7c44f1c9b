/* Each step of emb_layernorm_grad.h is one parallel loop. A chunk's length depends only on the
 * shapes, and so does the order of a sum. */
#include "emb_layernorm_grad.h"
#include "token_cpu.h"

enum {
  FEWEST_CHUNKS = 32, /* in a list, so that threads can share it */
  MIN_CHUNK = 32,     /* tokens; shorter chunks only move the work to the join */
  RECORDS_AHEAD = 8,  /* even narrow rows then take as long as a record does to come from memory */
  DIGIT_BITS = 11,    /* its counts stay in the L1 cache, and two passes sort 4M rows */
  CLEAR_GRAIN = 1 << 18, /* bytes; clearing fewer takes no longer than waking a thread */
  JOIN_COLUMNS = 64,     /* summed side by side, which vectorises */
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

static ext_status measure_chunks(int64_t begin, int64_t end, void *context) {
  const gradient_job *job = context;
  size_t step = (size_t)STEP_VECTORS * EXT_VECTOR_BYTES;
  void *row =
      aligned_alloc(EXT_VECTOR_BYTES, (gradient_row_bytes(&job->forward) / step + 1) * step);
  if (!row) return ext_fail(EXT_OUT_OF_MEMORY, "out of memory for a row");
  ext_status status = EXT_OK;
  for (int64_t chunk = begin; chunk < end && status == EXT_OK; chunk++)
    status = FOR_DTYPE(measure_chunk, job, chunk, row);
  free(row);
  return status;
}

static ext_status sum_chunks(int64_t begin, int64_t end, void *context) {
  const gradient_job *job = context;
  for (int64_t number = begin; number < end; number++)
    EXT_TRY(FOR_DTYPE(sum_runs, job, (int)(number / job->chunks), number % job->chunks));
  return EXT_OK;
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
static void sort_by_digit(const uint64_t *from, uint64_t *to, int64_t count, int shift) {
  enum { DIGITS = 1 << DIGIT_BITS };
  int64_t places[DIGITS + 1] = {0};
  for (int64_t i = 0; i < count; i++) places[(from[i] >> shift) % DIGITS + 1]++;
  for (int digit = 1; digit < DIGITS; digit++) places[digit] += places[digit - 1];
  for (int64_t i = 0; i < count; i++) to[places[(from[i] >> shift) % DIGITS]++] = from[i];
}

static ext_status sort_lists(int64_t begin, int64_t end, void *context) {
  const gradient_job *job = context;
  const int64_t tokens = job->forward.tokens, positions = job->forward.positions;
  const int passes = (int)ext_ceil_div(job->row_bits, DIGIT_BITS);
  for (int list = (int)begin; list < end; list++) {
    /* Each pass moves the keys to the other buffer, and the last one to the first. */
    uint64_t *buffers[] = {job->keys + list * tokens, job->spare_keys + list * tokens};
    target to = target_of(job, list);
    for (int64_t batch = 0, number = 0; number < tokens; batch++) {
      for (int64_t position = 0; position < positions; position++, number++) {
        int64_t id = id_at(&job->lookups[to.table], batch, position);
        buffers[passes % 2][number] = key_of(job, to, id, number);
      }
    }
    for (int pass = 0; pass < passes; pass++) {
      sort_by_digit(buffers[(passes - pass) % 2], buffers[(passes - pass - 1) % 2], tokens,
                    job->token_bits + pass * DIGIT_BITS);
    }
  }
  return EXT_OK;
}

static ext_status clear_bytes(int64_t begin, int64_t end, void *memory) {
  memset((char *)memory + begin, 0, (size_t)(end - begin));
  return EXT_OK;
}

static ext_status clear(void *gradient, int64_t count, ext_dtype dtype) {
  int64_t bytes = gradient ? count * (int64_t)ext_dtype_size(dtype) : 0;
  return ext_parallel_for(bytes, CLEAR_GRAIN, clear_bytes, gradient);
}

gradient_kernel EXT_ISA_NAME(emb_layernorm_grad_cpu);

ext_status EXT_ISA_NAME(emb_layernorm_grad_cpu)(ext_call *call, gradient_job *job) {
  const embedding_job *forward = &job->forward;
  const int64_t tokens = forward->tokens, hidden = forward->hidden;
  for (int k = 0; k < forward->table_count; k++)
    EXT_TRY(clear(job->table_grads[k], job->lookups[k].rows * hidden, forward->dtype));
  if (tokens == 0) {
    EXT_TRY(clear(job->scale_grad, hidden, forward->scale_dtype));
    return clear(job->bias_grad, hidden, forward->bias_dtype);
  }

  bool is_double = forward->dtype == EXT_FLOAT64;
  size_t record_bytes = is_double ? sizeof(record_double) : sizeof(record_float);
  int64_t length = ext_min(ext_max(tokens / FEWEST_CHUNKS, MIN_CHUNK), MAX_CHUNK);
  EXT_TRY(gradient_job_allocate(call, job, length, record_bytes, gradient_row_bytes(forward)));
  (is_double ? widen_scale_double : widen_scale_float)(job);

  int64_t grain = GRAIN / (hidden * length);
  EXT_TRY(ext_parallel_for(job->chunks, grain, measure_chunks, job));
  EXT_TRY(ext_parallel_for(job->sorted_lists, GRAIN / tokens, sort_lists, job));
  EXT_TRY(ext_parallel_for(job->sorted_lists * job->chunks, grain, sum_chunks, job));
  return ext_parallel_for(join_count(job), GRAIN / hidden, join_partials, job);
}
