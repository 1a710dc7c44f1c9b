/* Included once per computing type, with `real` and `vector` defined. */
#include "token_cpu.inc"

typedef struct NAME(record) {
  const char *rows[RECORDED_ROWS]; /* the tables', or the one of `sums` */
  NAME(moments) moments;
  real offset, slope; /* the means of g and of g * x */
} NAME(record);

/* Puts scale in `extra`, in the computing type and padded with zeros. */
static void NAME(widen_scale)(const gradient_job *job) {
  const embedding_job *forward = &job->forward;
  vector *scale = job->extra;
  for (int64_t c = 0; c < forward->hidden; c += LANES)
    scale[c / LANES] = load(forward->scale_dtype, forward->scale, c, forward->hidden - c);
}

EXT_INLINE vector NAME(normalised)(vector v, NAME(moments) m) {
  return (v - m.mean - m.correction) * m.factor;
}

EXT_INLINE const char *NAME(y_grad_of)(ext_dtype dtype, const gradient_job *job, int64_t number) {
  return (const char *)job->y_grad + number * job->forward.hidden * NAME(size_of)(dtype);
}

EXT_INLINE vector *NAME(cleared_partial)(const gradient_job *job, int list, int64_t chunk,
                                         int which) {
  real *partial = (real *)job->partials + partial_at(job, list, chunk, which);
  return memset(partial, 0, (size_t)job->stride * sizeof(real));
}

/* Sets the record's offset and slope from the token's v, and adds to `of_scale` unless it is NULL.
 */
EXT_INLINE void NAME(project)(ext_dtype dtype, const gradient_job *job, const char *y_grad,
                              const vector *row, NAME(record) * record, vector *of_scale) {
  const int64_t hidden = job->forward.hidden, block = BLOCK_STEPS * LANES;
  const vector *scale = job->extra;
  const NAME(moments) m = record->moments;
  double offset = 0, slope = 0;
  for (int64_t begin = 0; begin < hidden; begin += block) {
    vector plain = {0}, weighted = {0};
    for (int64_t v = begin / LANES, end = ext_min(begin + block, hidden); v * LANES < end; v++) {
      vector given = load(dtype, y_grad, v * LANES, hidden - v * LANES);
      vector product = given * NAME(normalised)(row[v], m);
      plain += given * scale[v];
      weighted += product * scale[v];
      if (of_scale) of_scale[v] += product;
    }
    offset += NAME(lane_total)(plain);
    slope += NAME(lane_total)(weighted);
  }
  record->offset = (real)(offset / (double)hidden);
  record->slope = (real)(slope / (double)hidden);
}

/* Measuring meets the tokens in order, so it sums the last list too, while the rows are at hand. */
EXT_INLINE ext_status NAME(measure_chunk)(ext_dtype dtype, const gradient_job *job, int64_t chunk,
                                          vector *row) {
  const embedding_job *forward = &job->forward;
  const int64_t hidden = forward->hidden, begin = chunk * job->chunk_length,
                end = chunk_end(job, chunk);
  const int list = job->sorted_lists;
  vector *of_scale = job->scale_grad ? NAME(cleared_partial)(job, list, chunk, OF_SCALE) : NULL;
  vector *of_bias = job->bias_grad ? NAME(cleared_partial)(job, list, chunk, OF_BIAS) : NULL;
  token tokens[2] = {0};
  if (needs_records(job)) EXT_TRY(find_rows(forward, job->lookups, begin, &tokens[begin % 2]));
  for (int64_t number = begin; number < end; number++) {
    const char *y_grad = NAME(y_grad_of)(dtype, job, number);
    for (int64_t v = 0; of_bias && v * LANES < hidden; v++)
      of_bias[v] += load(dtype, y_grad, v * LANES, hidden - v * LANES);
    if (!needs_records(job)) continue;

    token *t = &tokens[number % 2], *ahead = &tokens[(number + 1) % 2];
    EXT_TRY(find_rows(forward, job->lookups, ext_min(number + 1, end - 1), ahead));
    NAME(record) *record = (NAME(record) *)job->records + number;
    memcpy(record->rows, t->rows, sizeof record->rows);
    record->moments = NAME(measure)(dtype, forward, t, ahead, row);
    NAME(project)(dtype, job, y_grad, row, record, of_scale);
    if (job->sums)
      record->rows[0] =
          memcpy((real *)job->sums + number * job->stride, row, (size_t)hidden * sizeof(real));
  }
  return EXT_OK;
}

typedef struct NAME(source) {
  const char *y_grad, *const *rows;
} NAME(source);

/* Adds `vectors` of the gradient of a token's v to `sum`, from column c on. */
EXT_INLINE void NAME(add_columns)(ext_dtype dtype, ext_dtype row_dtype, int rows, NAME(source) from,
                                  const NAME(record) * r, const vector *scale, vector *restrict sum,
                                  int64_t c, int vectors, int64_t lanes) {
  vector values[STEP_VECTORS];
  for (int v = 0; v < vectors; v++) values[v] = load(row_dtype, from.rows[0], c + v * LANES, lanes);
  for (int k = 1; k < rows; k++) {
    for (int v = 0; v < vectors; v++)
      values[v] += load(row_dtype, from.rows[k], c + v * LANES, lanes);
  }
  for (int v = 0; v < vectors; v++) {
    vector g = load(dtype, from.y_grad, c + v * LANES, lanes) * scale[c / LANES + v];
    vector x = NAME(normalised)(values[v], r->moments);
    sum[c / LANES + v] += (g - r->offset - x * r->slope) * r->moments.factor;
  }
}

/* A sorted list jumps about, so the next token's rows are fetched meanwhile. */
EXT_INLINE void NAME(add_row)(ext_dtype dtype, ext_dtype row_dtype, int rows,
                              const gradient_job *job, NAME(source) from, NAME(source) ahead,
                              const NAME(record) * r, vector *restrict sum) {
  const int64_t hidden = job->forward.hidden;
  const vector *scale = job->extra;
  int64_t c = 0;
  for (; c + STEP <= hidden; c += STEP) {
    NAME(prefetch_step)(dtype, ahead.y_grad, c);
    for (int k = 0; k < rows; k++) NAME(prefetch_step)(row_dtype, ahead.rows[k], c);
    NAME(add_columns)(dtype, row_dtype, rows, from, r, scale, sum, c, STEP_VECTORS, LANES);
  }
  for (; c < hidden; c += LANES)
    NAME(add_columns)(dtype, row_dtype, rows, from, r, scale, sum, c, 1, hidden - c);
}

EXT_INLINE void NAME(add_token)(ext_dtype dtype, const gradient_job *job, int64_t number,
                                int64_t next, vector *sum) {
  const NAME(record) *records = job->records;
  NAME(source) from = {NAME(y_grad_of)(dtype, job, number), records[number].rows};
  NAME(source) ahead = {NAME(y_grad_of)(dtype, job, next), records[next].rows};
  if (job->sums) {
    NAME(add_row)(dtype, ext_computing_dtype(dtype), 1, job, from, ahead, &records[number], sum);
  } else {
    NAME(add_row)(dtype, dtype, job->forward.table_count, job, from, ahead, &records[number], sum);
  }
}

/* Runs that are not cut are added up in the chunk's tail too, and stored from there. */
EXT_INLINE ext_status NAME(sum_runs)(ext_dtype dtype, const gradient_job *job, int list,
                                     int64_t chunk) {
  const uint64_t *keys = job->keys + list * job->forward.tokens;
  const int64_t hidden = job->forward.hidden;
  const target to = target_of(job, list);
  void *gradient = job->table_grads[to.table];
  for (int64_t i = chunk * job->chunk_length, end = chunk_end(job, chunk); i < end;) {
    bool began_earlier = i > 0 && same_run(job, keys[i - 1], keys[i]), goes_on = true;
    vector *sum = NAME(cleared_partial)(job, list, chunk, began_earlier ? HEAD : TAIL);
    for (; goes_on && i < end; i++) {
      uint64_t next = key_after(job, keys, i);
      int64_t later = token_of(job, keys[ext_min(i + RECORDS_AHEAD, end - 1)]);
      __builtin_prefetch((const NAME(record) *)job->records + later);
      NAME(add_token)(dtype, job, token_of(job, keys[i]), token_of(job, next), sum);
      goes_on = same_run(job, keys[i], next);
    }
    int64_t offset = offset_of(job, to, keys[i - 1]), c = 0;
    if (began_earlier || goes_on || offset < 0) continue;
    for (; c + LANES <= hidden; c += LANES)
      store(dtype, gradient, offset + c, LANES, sum[c / LANES]);
    if (c < hidden) store(dtype, gradient, offset + c, hidden - c, sum[c / LANES]);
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
