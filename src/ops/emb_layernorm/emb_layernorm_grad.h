/* The plan of emb_layernorm_grad, which both devices follow.
 *
 * With v a token's sum of rows, x its normalised value and g = y_grad * scale, the gradient of v is
 * (g - mean(g) - x * mean(g * x)) / sqrt(var + eps). It is never stored, as it would be twice the
 * size of a half y_grad. The steps are:
 *
 *   measure  Record those means for each token, so that each column can be computed on its own.
 *   sort     For each wanted table, list the tokens by their id. A run is those of one id.
 *   sum      Cut each list into chunks of one length, whatever the skew, and add up each run. One
 *            more list, of the tokens in order, gives the gradients of scale and bias.
 *   join     Add up the partial sums of the runs that were cut, in a fixed order.
 */
#pragma once

#include "emb_layernorm.h"

EXT_BEGIN_C

enum {
  MAX_CHUNK = 256,    /* tokens; it bounds the error of a sum in the computing type */
  RECORDED_ROWS = 4,  /* with more tables, keeping v costs less than adding it up for each */
  ROW_ALIGNMENT = 16, /* elements, so that a row of scratch is whole vectors */
};

typedef struct gradient_job {
  embedding_job forward;
  const void *y_grad;
  void *scale_grad, *bias_grad; /* NULL if unwanted, as are entries of table_grads */
  int sorted_lists;             /* how many of the tables' gradients are wanted */
  int token_bits, row_bits;     /* of a key, from the lowest */

  /* From gradient_job_allocate. */
  int64_t chunk_length, chunks; /* of each list */
  int64_t stride;               /* between the rows of `sums` and of `partials` */
  void *records;                /* one for each token */
  uint64_t *keys, *spare_keys;  /* [sorted_lists, tokens] */
  void *sums;                   /* v, if there are more than RECORDED_ROWS tables, or NULL */
  void *partials;               /* two rows for each chunk */
  void *extra;                  /* for the kernel's own use */

  void *table_grads[MAX_TABLES];
  lookup lookups[MAX_TABLES];
} gradient_job;

typedef ext_status gradient_kernel(ext_call *call, gradient_job *job);
gradient_kernel emb_layernorm_grad_gpu;

/* Of a row in the computing type, padded to ROW_ALIGNMENT. */
size_t gradient_row_bytes(const embedding_job *forward);

/* Cuts the lists into chunks, and gets all the scratch memory. There must be some tokens. */
ext_status gradient_job_allocate(ext_call *call, gradient_job *job, int64_t chunk_length,
                                 size_t record_bytes, size_t extra_bytes);

/* Sorts the keys by row with `*bytes` of `extra`, and may swap them with the spare ones. Before the
 * scratch memory is allocated, it only sets `*bytes`. */
ext_status gradient_job_sort_gpu(gradient_job *job, size_t *bytes);

EXT_END_C

EXT_INLINE bool needs_records(const gradient_job *job) {
  return job->sorted_lists > 0 || job->scale_grad;
}

EXT_INLINE int list_count(const gradient_job *job) {
  return job->sorted_lists + (job->scale_grad || job->bias_grad);
}

EXT_INLINE int64_t chunk_end(const gradient_job *job, int64_t chunk) {
  return ext_min((chunk + 1) * job->chunk_length, job->forward.tokens);
}

/* The table of a sorted list. Keys number the rows of all of them in turn, so that one sort serves
 * every list. After each table's rows comes one for its bad ids, whose sum goes nowhere. */
typedef struct target {
  int table;
  int64_t first_row;
} target;

EXT_INLINE target target_of(const gradient_job *job, int list) {
  target to = {0, 0};
  for (;; to.table++) {
    if (!job->table_grads[to.table]) continue;
    if (list-- == 0) return to;
    to.first_row += job->lookups[to.table].rows + 1;
  }
}

EXT_INLINE uint64_t key_of(const gradient_job *job, target to, int64_t id, int64_t token_number) {
  int64_t rows = job->lookups[to.table].rows;
  uint64_t row = (uint64_t)(to.first_row + (id >= 0 && id < rows ? id : rows));
  return row << job->token_bits | (uint64_t)token_number;
}

EXT_INLINE int64_t token_of(const gradient_job *job, uint64_t key) {
  return (int64_t)(key & ((UINT64_C(1) << job->token_bits) - 1));
}

EXT_INLINE bool same_run(const gradient_job *job, uint64_t a, uint64_t b) {
  return (a ^ b) >> job->token_bits == 0;
}

/* After a list's last key comes one of the same token, in another run. */
EXT_INLINE uint64_t key_after(const gradient_job *job, const uint64_t *keys, int64_t i) {
  return i + 1 < job->forward.tokens ? keys[i + 1] : keys[i] ^ UINT64_C(1) << 63;
}

/* Where the sum of a key's run starts in its table's gradient, or -1 for a bad id. */
EXT_INLINE int64_t offset_of(const gradient_job *job, target to, uint64_t key) {
  int64_t id = (int64_t)(key >> job->token_bits) - to.first_row;
  return id < job->lookups[to.table].rows ? id * job->forward.hidden : -1;
}

/* A chunk's head is its part of a run that began earlier, and its tail that of a run which begins
 * in it and goes on. The last list uses the two for scale and bias. */
enum { HEAD = 0, TAIL = 1, OF_SCALE = 0, OF_BIAS = 1 };

EXT_INLINE int64_t partial_at(const gradient_job *job, int list, int64_t chunk, int which) {
  return (2 * (list * job->chunks + chunk) + which) * job->stride;
}

/* A row to be made from the partial sum at `first`, and `more` from `second` on, a chunk apart. */
typedef struct join {
  void *to; /* NULL if there is nothing to do */
  ext_dtype dtype;
  int64_t offset, first, second, more;
} join;

/* A cut run is joined by the chunk in which it begins. */
EXT_INLINE join join_of_run(const gradient_job *job, int list, int64_t chunk) {
  const uint64_t *keys = job->keys + list * job->forward.tokens;
  int64_t length = job->chunk_length, begin = chunk * length;
  join j = {NULL,
            job->forward.dtype,
            0,
            partial_at(job, list, chunk, TAIL),
            partial_at(job, list, chunk + 1, HEAD),
            0};
  if (chunk + 1 == job->chunks) return j;
  uint64_t key = keys[begin + length - 1], before = begin > 0 ? keys[begin - 1] : ~key;
  if (!same_run(job, key, keys[begin + length]) || same_run(job, key, before)) return j;

  /* Most runs are short, so the search for its last chunk widens before it narrows. */
  int64_t last = chunk + 1, step = 1;
  for (bool widening = true; step > 0; step = widening ? step * 2 : step / 2) {
    bool reaches = last + step < job->chunks && same_run(job, key, keys[(last + step) * length]);
    if (reaches) last += step;
    widening &= reaches;
  }
  target to = target_of(job, list);
  j.more = last - chunk;
  j.offset = offset_of(job, to, key);
  j.to = j.offset < 0 ? NULL : job->table_grads[to.table];
  return j;
}

EXT_INLINE int64_t join_count(const gradient_job *job) {
  return 2 + job->sorted_lists * job->chunks;
}

/* Scale and bias come first, as theirs are the longest. */
EXT_INLINE join join_at(const gradient_job *job, int64_t number) {
  if (number >= 2)
    return join_of_run(job, (int)((number - 2) / job->chunks), (number - 2) % job->chunks);
  join j = {number == OF_SCALE ? job->scale_grad : job->bias_grad,
            number == OF_SCALE ? job->forward.scale_dtype : job->forward.bias_dtype,
            0,
            partial_at(job, job->sorted_lists, 0, (int)number),
            partial_at(job, job->sorted_lists, 1, (int)number),
            job->chunks - 1};
  return j;
}

EXT_INLINE void store_joined(const join *j, int64_t column, double sum) {
  if (j->dtype == EXT_FLOAT64) {
    ((double *)j->to)[j->offset + column] = sum;
  } else {
    ext_set_float_at(j->to, j->dtype, j->offset + column, (float)sum);
  }
}
