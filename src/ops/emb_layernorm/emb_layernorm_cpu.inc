/* Included once per computing type, with `real` and `vector` defined. */
#include "token_cpu.inc"

EXT_INLINE void NAME(normalise)(ext_dtype dtype, const embedding_job *job, int64_t number,
                                const token *t, const token *ahead, vector *row,
                                const vector *scale, const vector *bias) {
  const int64_t hidden = job->hidden;
  const NAME(moments) m = NAME(measure)(dtype, job, t, ahead, row);
  void *out = job->out;
  int64_t v = 0, at = number * hidden;
  for (; v < hidden / LANES; v++)
    store(dtype, out, at + v * LANES, LANES,
          (row[v] - m.mean - m.correction) * m.factor * scale[v] + bias[v]);
  if (hidden % LANES)
    store(dtype, out, at + v * LANES, hidden % LANES,
          (row[v] - m.mean - m.correction) * m.factor * scale[v] + bias[v]);
}

EXT_INLINE ext_status NAME(embed)(ext_dtype dtype, const work *w, int64_t begin, int64_t end) {
  const embedding_job *job = w->job;
  int64_t vectors = ext_ceil_div(job->hidden, STEP) * STEP_VECTORS;
  vector *row = aligned_alloc(sizeof(vector), 3 * (size_t)vectors * sizeof(vector));
  if (!row) return ext_fail(EXT_OUT_OF_MEMORY, "out of memory for a row");
  vector *scale = row + vectors, *bias = scale + vectors;
  for (int64_t c = 0; c < job->hidden; c += LANES) {
    scale[c / LANES] = load(job->scale_dtype, job->scale, c, job->hidden - c);
    bias[c / LANES] = load(job->bias_dtype, job->bias, c, job->hidden - c);
  }

  /* Rows are found a token early, so that they can be fetched while this one is worked on. */
  token tokens[2];
  ext_status status = find_rows(job, w->lookups, begin, &tokens[begin % 2]);
  for (int64_t number = begin; number < end && status == EXT_OK; number++) {
    token *ahead = &tokens[(number + 1) % 2];
    status = find_rows(job, w->lookups, ext_min(number + 1, end - 1), ahead);
    if (status == EXT_OK)
      NAME(normalise)(dtype, job, number, &tokens[number % 2], ahead, row, scale, bias);
  }
  free(row);
  return status;
}

#undef real
#undef vector
