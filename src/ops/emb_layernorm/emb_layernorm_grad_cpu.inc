/* Included once per computing type, with `real` and `vector` defined. */
#include "token_cpu.inc"

/* With x the normalised v, the gradient of v is (g + x * slope + offset) * factor. */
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

EXT_INLINE vector NAME(add_term)(const NAME(record) * r, vector given, vector scale, vector x,
                                 vector sum) {
  vector term = multiply_add(x, splat(r->slope), multiply_add(given, scale, splat(r->offset)));
  return multiply_add(term, splat(r->moments.factor), sum);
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
  vector given = load(dtype, y_grad, v * LANES, lanes);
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
    for (; c < end; c += LANES)
      NAME(project_columns)(dtype, y_grad, row, m, scale, of_scale, of_bias, v++, end - c, plain,
                            weighted);
    offset -= NAME(total)(plain);
    slope -= NAME(total)(weighted);
  }
  return (NAME(record)){m, (real)(slope * (1 / (double)hidden)),
                        (real)(offset * (1 / (double)hidden))};
}

/* Records a token, and adds it to the dense sums while its rows are at hand. */
EXT_INLINE void NAME(record_token)(ext_dtype dtype, const gradient_job *job, int64_t number,
                                   int64_t later, const vector *row, NAME(moments) m,
                                   vector *const dense[DENSE_SUMS]) {
  const embedding_job *forward = &job->forward;
  const int64_t hidden = forward->hidden;
  const char *y_grad = NAME(y_grad_of)(dtype, job, number),
             *ahead = NAME(y_grad_of)(dtype, job, later);
  const NAME(record) r =
      NAME(project)(dtype, job, y_grad, ahead, row, m, dense[OF_SCALE], dense[OF_BIAS]);
  ((NAME(record) *)job->records)[number] = r;
  if (job->small_table < 0) return;

  const lookup *small = &job->lookups[job->small_table];
  vector *sum =
      dense[OF_SMALL + id_at(small, number / forward->positions, number % forward->positions)];
  const vector *scale = job->extra;
  int64_t v = 0;
#pragma GCC unroll 4
  for (; v < hidden / LANES; v++)
    sum[v] = NAME(add_term)(&r, load(dtype, y_grad, v * LANES, LANES), scale[v],
                            NAME(normalised)(row[v], m), sum[v]);
  if (hidden % LANES)
    sum[v] = NAME(add_term)(&r, load(dtype, y_grad, v * LANES, hidden % LANES), scale[v],
                            NAME(normalised)(row[v], m), sum[v]);
}

/* Tokens [begin, end). `rows` has room for a batch. */
EXT_INLINE ext_status NAME(record_tokens)(ext_dtype dtype, const gradient_job *job, int64_t begin,
                                          int64_t end, vector *rows,
                                          vector *const dense[DENSE_SUMS]) {
  const embedding_job *forward = &job->forward;
  const int64_t pitch = job->stride / LANES;
  const int length = batch_length(forward);
  token_batch batches[2];
  EXT_TRY(find_in_order(dtype, forward, job->lookups, begin, end, length, &batches[0]));
  for (int64_t first = begin, turn = 0; first < end; first += length, turn ^= 1) {
    token_batch *ahead = &batches[turn ^ 1];
    EXT_TRY(find_in_order(dtype, forward, job->lookups, first + length, end, length, ahead));
    const int count = (int)ext_min(length, end - first);
    if (job->sums) rows = (vector *)job->sums + first * pitch;
    NAME(moments) moments[MAX_BATCH];
    NAME(measure)(dtype, forward, &batches[turn], ahead, count, rows, pitch, moments);
    for (int t = 0; t < count; t++)
      NAME(record_token)(dtype, job, first + t, ahead->numbers[t], rows + t * pitch, moments[t],
                         dense);
  }
  return EXT_OK;
}

/* `rows` has room for the dense sums and a batch. */
EXT_INLINE ext_status NAME(measure_chunk)(ext_dtype dtype, const gradient_job *job, int64_t chunk,
                                          vector *rows) {
  const int64_t hidden = job->forward.hidden, pitch = job->stride / LANES;
  const int64_t begin = chunk * job->chunk_length;
  vector *dense[DENSE_SUMS];
  for (int s = 0; s < DENSE_SUMS; s++) dense[s] = rows + s * pitch;
  for (int64_t first = begin; first < chunk_end(job, chunk); first += MAX_CHUNK) {
    const int64_t end = ext_min(first + MAX_CHUNK, chunk_end(job, chunk));
    memset(rows, 0, (size_t)(dense_count(job) * pitch) * sizeof(vector));
    if (needs_records(job)) {
      EXT_TRY(NAME(record_tokens)(dtype, job, first, end, rows + DENSE_SUMS * pitch, dense));
    } else {
      for (int64_t number = first; number < end; number++) {
        for (int64_t c = 0; c < hidden; c += LANES)
          dense[OF_BIAS][c / LANES] +=
              load(dtype, NAME(y_grad_of)(dtype, job, number), c, hidden - c);
      }
    }
    for (int s = 0; s < dense_count(job); s++)
      NAME(carry)(job, dense[s], dense_at(job, chunk, s), first == begin);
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
    sum[v] = NAME(add_term)(r, load(dtype, from.y_grad, c + i * LANES, lanes), scale[v],
                            NAME(normalised)(values[i], r->moments), before[v]);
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

/* The batch from a list's key `first` on. Those from `end` on repeat the last. */
EXT_INLINE ext_status NAME(find_sorted)(ext_dtype dtype, const gradient_job *job,
                                        const uint64_t *keys, int64_t first, int64_t end,
                                        int length, token_batch *b) {
  for (int t = 0; t < length; t++) {
    b->numbers[t] = token_of(job, keys[ext_min(first + t, end - 1)]);
    __builtin_prefetch((const NAME(record) *)job->records + b->numbers[t]);
    if (job->sums)
      b->rows[t][0] = (const char *)((const real *)job->sums + b->numbers[t] * job->stride);
  }
  return job->sums ? EXT_OK : find_rows(dtype, &job->forward, job->lookups, length, b);
}

/* Writes a row of a table's gradient, by way of `spare`. */
EXT_INLINE void NAME(store_run)(ext_dtype dtype, const gradient_job *job, int table, uint64_t key,
                                const vector *sum, void *spare) {
  const int64_t hidden = job->forward.hidden, size = NAME(size_of)(dtype);
  if (size < (int64_t)sizeof(real)) {
    for (int64_t v = 0; v * LANES < hidden; v++) store(dtype, spare, v * LANES, LANES, sum[v]);
    sum = spare;
  }
  put_bytes((char *)job->table_grads[table] + offset_of(job, table, key) * size, sum, hidden * size,
            job->lookups[table].rows * hidden * size >= BYPASS_BYTES);
}

/* Measuring has checked the ids. `rows` has room for three. */
EXT_INLINE ext_status NAME(sum_runs)(ext_dtype dtype, const gradient_job *job, int list,
                                     int64_t chunk, vector *rows) {
  const uint64_t *keys = job->keys + list * job->forward.tokens;
  const int64_t pitch = job->stride / LANES, begin = chunk * job->chunk_length,
                end = chunk_end(job, chunk);
  const int table = table_of(job, list), length = batch_length(&job->forward);
  const vector *zeros = memset(rows + pitch, 0, (size_t)pitch * sizeof(vector));
  token_batch batches[2], *now = &batches[0], *next = &batches[1];
  EXT_TRY(NAME(find_sorted)(dtype, job, keys, begin, end, length, next));

  bool in_head = begin > 0 && same_run(job, keys[begin - 1], keys[begin]);
  for (int64_t i = begin, t = length, terms = 0; i < end; i++, t++) {
    if (t == length) {
      token_batch *spent = now;
      now = next, next = spent, t = 0;
      EXT_TRY(NAME(find_sorted)(dtype, job, keys, i + length, end, length, next));
    }
    NAME(source) from = {NAME(y_grad_of)(dtype, job, now->numbers[t]), now->rows[t]};
    NAME(source) ahead = {NAME(y_grad_of)(dtype, job, next->numbers[t]), next->rows[t]};
    NAME(record) r = ((const NAME(record) *)job->records)[now->numbers[t]];
    const vector *before = terms++ % MAX_CHUNK == 0 ? zeros : rows, *sum = rows;
    if (job->sums) {
      NAME(add_token)(dtype, ext_computing_dtype(dtype), 1, job, from, ahead, r, before, rows);
    } else {
      NAME(add_token)(dtype, dtype, job->forward.table_count, job, from, ahead, r, before, rows);
    }

    bool goes_on = same_run(job, keys[i], key_after(job, keys, i));
    if (goes_on && i + 1 < end && terms % MAX_CHUNK != 0) continue;
    /* A long run that is not cut is added up in the chunk's tail too, and stored from there. */
    if (in_head || goes_on || terms > MAX_CHUNK)
      sum = NAME(carry)(job, sum, partial_at(job, list, chunk, in_head ? HEAD : TAIL),
                        terms <= MAX_CHUNK);
    if (goes_on) continue;
    if (!in_head) NAME(store_run)(dtype, job, table, keys[i], sum, rows + 2 * pitch);
    in_head = false, terms = 0;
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
