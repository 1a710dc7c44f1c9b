/* Included once per computing type, with `real` and `vector` defined. */
#include "token_cpu.inc"

/* With d = v - taken, the gradient of v is (g + d * slope + offset) * factor. */
typedef struct NAME(record) {
  NAME(moments) moments;
  real slope, offset;
} NAME(record);

/* Puts scale in `extra`, in the computing type and padded with zeros. */
static void NAME(widen_scale)(const gradient_job *job) {
  NAME(widen_as)(job->forward.scale_dtype, job->forward.scale, job->forward.hidden, job->extra);
}

EXT_INLINE const char *NAME(y_grad_of)(ext_dtype dtype, const gradient_job *job, int64_t number) {
  return (const char *)job->y_grad + number * job->forward.hidden * NAME(size_of)(dtype);
}

EXT_INLINE vector NAME(term)(const NAME(record) * r, vector given, vector scale, vector v) {
  return multiply_add(v, splat(r->slope), multiply_add(given, scale, splat(r->offset)));
}

/* Moves a sum of up to MAX_CHUNK terms into a partial sum, which it starts if `is_first`. */
static vector *NAME(carry)(const gradient_job *job, const vector *sum, int64_t offset,
                           bool is_first) {
  vector *partial = (vector *)((real *)job->partials + offset);
  for (int64_t v = 0; v * LANES < job->forward.hidden; v++)
    partial[v] = is_first ? sum[v] : partial[v] + sum[v];
  return partial;
}

/* Adds some vectors of a token to the dense sums of scale and bias, and to the sums of g and g * x.
 */
EXT_INLINE void NAME(project_columns)(ext_dtype dtype, const char *y_grad, const vector *row,
                                      NAME(moments) m, const vector *scale,
                                      vector *restrict of_scale, vector *restrict of_bias,
                                      int64_t v, int64_t lanes, vector *plain, vector *weighted) {
  vector given = load(y_grad, dtype, v * LANES, lanes);
  vector product = given * NAME(normalised)(row[v], m);
  *plain = multiply_add(given, scale[v], *plain);
  *weighted = multiply_add(product, scale[v], *weighted);
  of_scale[v] += product;
  of_bias[v] += given;
}

EXT_INLINE NAME(record)
    NAME(project)(ext_dtype dtype, const gradient_job *job, const char *y_grad, const char *ahead,
                  const vector *row, NAME(moments) m, vector *of_scale, vector *of_bias) {
  const int64_t hidden = job->forward.hidden;
  const vector *scale = job->extra;
  double offset = 0, slope = 0;
  for (int64_t c = 0, v = 0; c < hidden;) {
    const int64_t end = ext_min(c + BLOCK_STEPS * STEP, hidden);
    vector plain[STEP_VECTORS] = {{0}}, weighted[STEP_VECTORS] = {{0}};
    for (; c + STEP <= end; c += STEP) {
      NAME(prefetch)(dtype, ahead, c, STEP_VECTORS);
      for (int i = 0; i < STEP_VECTORS; i++)
        NAME(project_columns)(dtype, y_grad, row, m, scale, of_scale, of_bias, v++, LANES,
                              &plain[i], &weighted[i]);
    }
    for (; c < end; c += LANES) {
      NAME(prefetch)(dtype, ahead, c, 1);
      NAME(project_columns)(dtype, y_grad, row, m, scale, of_scale, of_bias, v++, end - c, plain,
                            weighted);
    }
    offset -= NAME(total)(plain);
    slope -= NAME(total)(weighted);
  }
  slope *= 1 / (double)hidden, offset *= 1 / (double)hidden;
  return (NAME(record)){m, (real)(slope * m.factor), (real)(offset + slope * m.shift)};
}

/* Writes a row of a table's gradient, by way of `spare`. */
EXT_INLINE void NAME(store_run)(ext_dtype dtype, const gradient_job *job, int table, uint64_t key,
                                const vector *sum, void *spare) {
  const int64_t hidden = job->forward.hidden, size = NAME(size_of)(dtype);
  if (size < (int64_t)sizeof(real)) {
    for (int64_t v = 0; v * LANES < hidden; v++) store(spare, dtype, v * LANES, LANES, sum[v]);
    sum = spare;
  }
  put_bytes((char *)job->table_grads[table] + offset_of(job, table, key) * size, sum, hidden * size,
            job->lookups[table].rows * hidden * size >= BYPASS_BYTES);
}

/* A thread's way through one chunk of a list. */
typedef struct NAME(walk) {
  const uint64_t *keys; /* NULL if no list is sorted, and the tokens are taken in order */
  int list, table;
  int64_t chunk, end, terms; /* of the run so far */
  bool in_head;
  vector *run, *zeros, *spare; /* a row each */
} NAME(walk);

EXT_INLINE NAME(walk)
    NAME(start_walk)(const gradient_job *job, int list, int64_t chunk, vector *rows) {
  const int64_t pitch = job->stride / LANES, begin = chunk * job->chunk_length;
  NAME(walk)
  w = {.list = list,
       .chunk = chunk,
       .end = chunk_end(job, chunk),
       .run = rows,
       .zeros = rows + pitch,
       .spare = rows + 2 * pitch};
  memset(w.zeros, 0, (size_t)pitch * sizeof(vector));
  if (job->sorted_lists == 0) return w;
  w.keys = job->keys + list * job->forward.tokens;
  w.table = table_of(job, list);
  w.in_head = begin > 0 && same_run(job, w.keys[begin - 1], w.keys[begin]);
  return w;
}

/* What the next term is added to. */
EXT_INLINE const vector *NAME(run_so_far)(const NAME(walk) * w) {
  return w->terms % MAX_CHUNK == 0 ? w->zeros : w->run;
}

/* After the term of key i, moves the run's sum on if it is due. */
EXT_INLINE void NAME(count_term)(ext_dtype dtype, const gradient_job *job, NAME(walk) * w,
                                 int64_t i) {
  const bool goes_on = same_run(job, w->keys[i], key_after(job, w->keys, i));
  if (++w->terms % MAX_CHUNK != 0 && goes_on && i + 1 < w->end) return;
  /* A long run that is not cut is added up in the chunk's tail too, and stored from there. */
  const vector *sum = w->run;
  if (w->in_head || goes_on || w->terms > MAX_CHUNK)
    sum = NAME(carry)(job, sum, partial_at(job, w->list, w->chunk, w->in_head ? HEAD : TAIL),
                      w->terms <= MAX_CHUNK);
  if (goes_on) return;
  if (!w->in_head) NAME(store_run)(dtype, job, w->table, w->keys[i], sum, w->spare);
  w->in_head = false, w->terms = 0;
}

/* Gives the batch the tokens from place `first` on. Those past the chunk repeat its last. */
EXT_INLINE void NAME(number_batch)(ext_dtype dtype, const gradient_job *job, const NAME(walk) * w,
                                   int64_t first, int length, token_batch *b) {
  for (int t = 0; t < length; t++) {
    const int64_t place = ext_min(first + t, w->end - 1);
    b->numbers[t] = w->keys ? token_of(job, w->keys[place]) : place;
    __builtin_prefetch((const NAME(record) *)job->records + b->numbers[t]);
    __builtin_prefetch(NAME(y_grad_of)(dtype, job, b->numbers[t] + 1) - 1);
  }
}

/* Adds a vector of the gradient of a token's v to its run and to its row of the small table. */
EXT_INLINE void NAME(add_measured)(const NAME(record) * r, vector given, vector scale, vector v,
                                   vector before, vector *run, vector *small) {
  const vector term = NAME(term)(r, given, scale, v);
  *run = multiply_add(term, splat(r->moments.factor), before);
  *small = multiply_add(term, splat(r->moments.factor), *small);
}

/* Records a token, and adds it to the dense sums and to its run while its row is at hand. */
EXT_INLINE void NAME(record_token)(ext_dtype dtype, const gradient_job *job, const NAME(walk) * w,
                                   const token_batch *b, int t, int64_t later, const vector *row,
                                   NAME(moments) m, vector *dense) {
  const int64_t hidden = job->forward.hidden, number = b->numbers[t], pitch = job->stride / LANES;
  const char *y_grad = NAME(y_grad_of)(dtype, job, number),
             *ahead = NAME(y_grad_of)(dtype, job, later);
  if (job->sums) {
    memcpy((vector *)job->sums + number * pitch, row,
           (size_t)ext_ceil_div(hidden, LANES) * sizeof(vector));
    m.taken = 0;
  }
  const NAME(record) r = NAME(project)(dtype, job, y_grad, ahead, row, m, dense + OF_SCALE * pitch,
                                       dense + OF_BIAS * pitch);
  ((NAME(record) *)job->records)[number] = r;
  if (job->small_table < 0 && !w->keys) return;

  /* Without a small table, its first row takes terms that nothing reads. */
  vector *small = dense + OF_SMALL * pitch, *run = w->run;
  if (job->small_table >= 0)
    small += pitch * id_at(&job->lookups[job->small_table], b->sequences[t], b->positions[t]);
  const vector *scale = job->extra, *before = NAME(run_so_far)(w);
  int64_t v = 0;
#pragma GCC unroll 2
  for (; v < hidden / LANES; v++)
    NAME(add_measured)(&r, load(y_grad, dtype, v * LANES, LANES), scale[v], row[v], before[v],
                       &run[v], &small[v]);
  if (hidden % LANES)
    NAME(add_measured)(&r, load(y_grad, dtype, v * LANES, hidden % LANES), scale[v], row[v],
                       before[v], &run[v], &small[v]);
}

/* Places [begin, end) of a walk. `rows` has room for a batch. */
EXT_INLINE ext_status NAME(record_tokens)(ext_dtype dtype, const gradient_job *job, NAME(walk) * w,
                                          int64_t begin, int64_t end, vector *rows, vector *dense) {
  const embedding_job *forward = &job->forward;
  const int64_t pitch = job->stride / LANES;
  const int length = batch_length(forward);
  token_batch batches[2];
  NAME(number_batch)(dtype, job, w, begin, length, &batches[0]);
  EXT_TRY(find_rows(dtype, forward, job->lookups, length, &batches[0]));
  for (int64_t first = begin, turn = 0; first < end; first += length, turn ^= 1) {
    token_batch *now = &batches[turn], *ahead = &batches[turn ^ 1];
    NAME(number_batch)(dtype, job, w, first + length, length, ahead);
    EXT_TRY(find_rows(dtype, forward, job->lookups, length, ahead));
    const int count = (int)ext_min(length, end - first);
    NAME(moments) moments[MAX_BATCH];
    NAME(measure)(dtype, forward, now, ahead, count, rows, pitch, moments);
    for (int t = 0; t < count; t++) {
      NAME(record_token)(dtype, job, w, now, t, ahead->numbers[t], rows + t * pitch, moments[t],
                         dense);
      if (w->keys) NAME(count_term)(dtype, job, w, first + t);
    }
  }
  return EXT_OK;
}

/* Measures a chunk of a list, and makes its sums. `rows` has room for a walk, the dense sums and a
 * batch. */
EXT_INLINE ext_status NAME(measure_chunk)(ext_dtype dtype, const gradient_job *job, int list,
                                          int64_t chunk, vector *rows) {
  const int64_t hidden = job->forward.hidden, pitch = job->stride / LANES;
  const int64_t begin = chunk * job->chunk_length;
  NAME(walk) w = NAME(start_walk)(job, list, chunk, rows);
  vector *dense = rows + WALK_ROWS * pitch;
  for (int64_t first = begin; first < w.end; first += MAX_CHUNK) {
    const int64_t end = ext_min(first + MAX_CHUNK, w.end);
    memset(dense, 0, (size_t)(DENSE_SUMS * pitch) * sizeof(vector));
    if (needs_records(job)) {
      EXT_TRY(NAME(record_tokens)(dtype, job, &w, first, end, dense + DENSE_SUMS * pitch, dense));
    } else {
      for (int64_t number = first; number < end; number++) {
        for (int64_t c = 0; c < hidden; c += LANES)
          dense[OF_BIAS * pitch + c / LANES] +=
              load(NAME(y_grad_of)(dtype, job, number), dtype, c, hidden - c);
      }
    }
    for (int s = 0; s < dense_count(job); s++)
      NAME(carry)(job, dense + s * pitch, dense_at(job, chunk, s), first == begin);
  }
  return EXT_OK;
}

/* Where a token of a sorted list is read. */
typedef struct NAME(source) {
  const char *y_grad, *const *rows;
} NAME(source);

/* Sets `sum` to `before` plus the gradient of a token's v, for some vectors from column c on. */
EXT_INLINE void NAME(add_columns)(ext_dtype dtype, ext_dtype row_dtype, int rows, NAME(source) from,
                                  NAME(source) ahead, const NAME(record) * r, const vector *scale,
                                  const vector *before, vector *sum, int64_t c, int vectors,
                                  int64_t lanes) {
  vector values[STEP_VECTORS];
  NAME(prefetch)(dtype, ahead.y_grad, c, vectors);
  NAME(add_rows)(row_dtype, rows, from.rows, ahead.rows, c, vectors, lanes, values);
  for (int i = 0; i < vectors; i++) {
    size_t v = (size_t)c / LANES + (size_t)i;
    sum[v] = multiply_add(NAME(term)(r, load(from.y_grad, dtype, c + i * LANES, lanes), scale[v],
                                     values[i] - r->moments.taken),
                          splat(r->moments.factor), before[v]);
  }
}

EXT_INLINE void NAME(add_token)(ext_dtype dtype, ext_dtype row_dtype, int rows,
                                const gradient_job *job, NAME(source) from, NAME(source) ahead,
                                NAME(record) r, const vector *before, vector *sum) {
  const int64_t hidden = job->forward.hidden;
  const vector *scale = job->extra;
  int64_t c = 0;
  for (; c + STEP <= hidden; c += STEP)
    NAME(add_columns)(dtype, row_dtype, rows, from, ahead, &r, scale, before, sum, c, STEP_VECTORS,
                      LANES);
  for (; c < hidden; c += LANES)
    NAME(add_columns)(dtype, row_dtype, rows, from, ahead, &r, scale, before, sum, c, 1,
                      hidden - c);
}

/* The batch from place `first` on, whose rows are those of `sums` if it is kept. */
EXT_INLINE ext_status NAME(find_recorded)(ext_dtype dtype, const gradient_job *job,
                                          const NAME(walk) * w, int64_t first, int length,
                                          token_batch *b) {
  NAME(number_batch)(dtype, job, w, first, length, b);
  if (!job->sums) return find_rows(dtype, &job->forward, job->lookups, length, b);
  for (int t = 0; t < length; t++)
    b->rows[t][0] = (const char *)((const real *)job->sums + b->numbers[t] * job->stride);
  return EXT_OK;
}

/* Makes a chunk's sums from the records. `rows` has room for a walk. */
EXT_INLINE ext_status NAME(sum_chunk)(ext_dtype dtype, const gradient_job *job, int list,
                                      int64_t chunk, vector *rows) {
  const int64_t begin = chunk * job->chunk_length;
  const int length = batch_length(&job->forward);
  NAME(walk) w = NAME(start_walk)(job, list, chunk, rows);
  token_batch batches[2], *now = &batches[0], *next = &batches[1];
  EXT_TRY(NAME(find_recorded)(dtype, job, &w, begin, length, next));
  for (int64_t i = begin, t = length; i < w.end; i++, t++) {
    if (t == length) {
      token_batch *spent = now;
      now = next, next = spent, t = 0;
      EXT_TRY(NAME(find_recorded)(dtype, job, &w, i + length, length, next));
    }
    NAME(source) from = {NAME(y_grad_of)(dtype, job, now->numbers[t]), now->rows[t]};
    NAME(source) ahead = {NAME(y_grad_of)(dtype, job, next->numbers[t]), next->rows[t]};
    NAME(record) r = ((const NAME(record) *)job->records)[now->numbers[t]];
    const vector *before = NAME(run_so_far)(&w);
    if (job->sums) {
      NAME(add_token)(dtype, ext_computing_dtype(dtype), 1, job, from, ahead, r, before, w.run);
    } else {
      NAME(add_token)(dtype, dtype, job->forward.table_count, job, from, ahead, r, before, w.run);
    }
    NAME(count_term)(dtype, job, &w, i);
  }
  return EXT_OK;
}

/* In double, since the number of partial sums has no bound. */
static void NAME(join_row)(const gradient_job *job, join j) {
  for (int64_t begin = 0; begin < job->forward.hidden; begin += JOIN_COLUMNS) {
    const real *partials = (const real *)job->partials + begin;
    int64_t count = ext_min(JOIN_COLUMNS, job->forward.hidden - begin);
    double sums[JOIN_COLUMNS];
    for (int64_t c = 0; c < count; c++) sums[c] = partials[j.first + c];
    for (int64_t i = 0; i < j.more; i++) {
      for (int64_t c = 0; c < count; c++) sums[c] += partials[j.second + 2 * i * job->stride + c];
    }
    for (int64_t c = 0; c < count; c++) store_joined(&j, begin + c, sums[c]);
  }
}

#undef real
#undef vector
