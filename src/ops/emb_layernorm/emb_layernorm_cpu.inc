/* Included once per computing type, with `real` and `vector` defined. */
#include "token_cpu.inc"

EXT_INLINE void NAME(store_normalised)(ext_dtype dtype, char *out, int64_t hidden,
                                       const vector *row, NAME(moments) m, const vector *scale,
                                       const vector *bias) {
  int64_t c = 0, v = 0;
  for (; c + STEP <= hidden; c += STEP) {
    NAME(prefetch)(dtype, out + WRITE_AHEAD, c, STEP_VECTORS);
    vector y[STEP_VECTORS];
    for (int i = 0; i < STEP_VECTORS; i++, v++)
      y[i] = multiply_add(NAME(normalised)(row[v], m), scale[v], bias[v]);
    NAME(store_step)(dtype, out, c, y);
  }
  for (; c < hidden; c += LANES, v++)
    store(out, dtype, c, hidden - c, multiply_add(NAME(normalised)(row[v], m), scale[v], bias[v]));
}

EXT_INLINE ext_status NAME(embed)(ext_dtype dtype, const work *w, int64_t begin, int64_t end) {
  const embedding_job *job = w->job;
  const int64_t hidden = job->hidden, vectors = ext_ceil_div(hidden, LANES);
  const int length = batch_length(job);
  vector *scale = NAME(allocate_rows)(hidden, 2 + length);
  if (!scale) return ext_fail(EXT_OUT_OF_MEMORY, "out of memory for a row");
  vector *bias = scale + vectors, *rows = bias + vectors;
  NAME(widen_as)(job->scale_dtype, job->scale, hidden, scale);
  NAME(widen_as)(job->bias_dtype, job->bias, hidden, bias);

  token_batch batches[2];
  ext_status status = find_in_order(dtype, job, w->lookups, begin, end, length, &batches[0]);
  for (int64_t first = begin, turn = 0; first < end && status == EXT_OK;
       first += length, turn ^= 1) {
    status = find_in_order(dtype, job, w->lookups, first + length, end, length, &batches[turn ^ 1]);
    if (status != EXT_OK) break;
    const int count = (int)ext_min(length, end - first);
    NAME(moments) moments[MAX_BATCH];
    NAME(measure)(dtype, job, &batches[turn], &batches[turn ^ 1], count, rows, vectors, moments);
    for (int t = 0; t < count; t++) {
      char *out = (char *)job->out + (first + t) * hidden * NAME(size_of)(dtype);
      NAME(store_normalised)(dtype, out, hidden, rows + t * vectors, moments[t], scale, bias);
    }
  }
  free(scale);
  return status;
}

#undef real
#undef vector
