/* The plan of emb_layernorm_grad, which both devices follow.
 *
 * With v a token's sum of rows, x its normalised value and g = y_grad * scale, the gradient of v is
 * (g - mean(g) - x * mean(g * x)) / sqrt(var + eps). It is never stored, as it would be twice the
 * size of a half y_grad. The steps are:
 *
 *   measure  Record those means for each token, so that each column can be computed on its own.
 *   sort     For each wanted table, list the tokens by their id. A run is those of one id.
 *   sum      Cut each list into chunks of one length, whatever the skew, and add up each run. Each
 *            chunk also has dense sums, which need no order: for scale, bias and one small table.
 *   join     Add up the partial sums of the runs that were cut, and the dense ones, in one order.
 *   clear    Write zeros to the rows that have no run.
 */
#pragma once

#include "emb_layernorm.h"

EXT_BEGIN_C

enum {
  MAX_CHUNK = 256,    /* terms in a row; it bounds the error of a sum in the computing type */
  SMALL_ROWS = 2,     /* as a table of segments has; the sums of more would not fit in registers */
  RECORDED_ROWS = 4,  /* with more tables, keeping v costs less than adding it up for each */
  ROW_ALIGNMENT = 16, /* elements, so that a row of scratch is whole vectors */
};

typedef struct gradient_job {
  embedding_job forward;
  const void *y_grad;
  void *scale_grad, *bias_grad; /* NULL if unwanted, as are entries of table_grads */
  int small_table;              /* a wanted one of at most SMALL_ROWS rows, or -1 */
  int sorted_lists;             /* how many of the other tables' gradients are wanted */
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

EXT_END_C

static inline int bits_to_number(int64_t count) {
  return count > 1 ? 64 - __builtin_clzll((uint64_t)count - 1) : 1;
}

EXT_INLINE bool needs_records(const gradient_job *job) {
  return job->sorted_lists > 0 || job->small_table >= 0 || job->scale_grad;
}

EXT_INLINE bool has_dense_sums(const gradient_job *job) {
  return job->small_table >= 0 || job->scale_grad || job->bias_grad;
}

EXT_INLINE int64_t chunk_end(const gradient_job *job, int64_t chunk) {
  return ext_min((chunk + 1) * job->chunk_length, job->forward.tokens);
}

EXT_INLINE int table_of(const gradient_job *job, int list) {
  for (int k = 0;; k++) {
    if (job->table_grads[k] && k != job->small_table && list-- == 0) return k;
  }
}

/* Bad ids get the row after the last, whose sum goes nowhere. */
EXT_INLINE uint64_t key_of(const gradient_job *job, const lookup *from, int64_t id,
                           int64_t token_number) {
  return (uint64_t)(is_row(from, id) ? id : from->rows) << job->token_bits | (uint64_t)token_number;
}

EXT_INLINE int64_t row_of(const gradient_job *job, uint64_t key) {
  return (int64_t)(key >> job->token_bits);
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
EXT_INLINE int64_t offset_of(const gradient_job *job, int table, uint64_t key) {
  int64_t id = row_of(job, key);
  return id < job->lookups[table].rows ? id * job->forward.hidden : -1;
}

/* A chunk's head is its part of a run that began earlier, and its tail that of a run which begins
 * in it and goes on. */
enum { HEAD, TAIL };

EXT_INLINE int64_t partial_at(const gradient_job *job, int list, int64_t chunk, int which) {
  return (2 * (list * job->chunks + chunk) + which) * job->stride;
}

/* The dense sums are stored in pairs, as if of more lists. */
enum { OF_SCALE, OF_BIAS, OF_SMALL, DENSE_SUMS = OF_SMALL + SMALL_ROWS };

EXT_INLINE int dense_count(const gradient_job *job) {
  return job->small_table < 0 ? OF_SMALL : DENSE_SUMS;
}

EXT_INLINE int64_t dense_at(const gradient_job *job, int64_t chunk, int sum) {
  return partial_at(job, job->sorted_lists + sum / 2, chunk, sum % 2);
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
  int table = table_of(job, list);
  j.more = last - chunk;
  j.offset = offset_of(job, table, key);
  j.to = j.offset < 0 ? NULL : job->table_grads[table];
  return j;
}

EXT_INLINE join join_of_dense(const gradient_job *job, int sum) {
  join j = {NULL,           job->forward.dtype, 0, dense_at(job, 0, sum), dense_at(job, 1, sum),
            job->chunks - 1};
  if (sum < OF_SMALL) {
    j.to = sum == OF_SCALE ? job->scale_grad : job->bias_grad;
    j.dtype = sum == OF_SCALE ? job->forward.scale_dtype : job->forward.bias_dtype;
  } else if (job->small_table >= 0 && sum - OF_SMALL < job->lookups[job->small_table].rows) {
    j.to = job->table_grads[job->small_table];
    j.offset = (sum - OF_SMALL) * job->forward.hidden;
  }
  return j;
}

EXT_INLINE int64_t join_count(const gradient_job *job) {
  return DENSE_SUMS + job->sorted_lists * job->chunks;
}

/* The dense sums come first, as theirs are the longest. */
EXT_INLINE join join_at(const gradient_job *job, int64_t number) {
  int64_t run = number - DENSE_SUMS;
  return run < 0 ? join_of_dense(job, (int)number)
                 : join_of_run(job, (int)(run / job->chunks), run % job->chunks);
}

/* The place of a list's first key whose row is at least `row`. */
EXT_INLINE int64_t first_key_from(const gradient_job *job, const uint64_t *keys, int64_t row) {
  int64_t low = 0;
  for (int64_t high = job->forward.tokens; low < high;) {
    int64_t middle = low + (high - low) / 2;
    if (row_of(job, keys[middle]) < row) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

EXT_INLINE void store_joined(const join *j, int64_t column, double sum) {
  if (j->dtype == EXT_FLOAT64) {
    ((double *)j->to)[j->offset + column] = sum;
  } else {
    ext_set_float_at(j->to, j->dtype, j->offset + column, (float)sum);
  }
}
