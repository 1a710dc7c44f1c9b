/* Included once per computing type, with `real` and `vector` defined. */
EXT_INLINE int64_t NAME(size_of)(ext_dtype dtype) {
  return dtype == EXT_FLOAT16 || dtype == EXT_BFLOAT16 ? 2 : (int64_t)sizeof(real);
}

EXT_INLINE void NAME(prefetch_step)(ext_dtype dtype, const char *row, int64_t column) {
  const int64_t size = NAME(size_of)(dtype);
  for (int64_t byte = 0; byte < STEP * size; byte += LINE_BYTES)
    __builtin_prefetch(row + column * size + byte, 0, 2);
}

EXT_INLINE double NAME(lane_total)(vector sum) {
  real even = 0, odd = 0;
  for (int i = 0; i < LANES; i += 2) even += sum[i], odd += sum[i + 1];
  return (double)even + odd;
}

EXT_INLINE double NAME(total)(const vector sums[STEP_VECTORS]) {
  vector sum = sums[0];
  for (int v = 1; v < STEP_VECTORS; v++) sum += sums[v];
  return NAME(lane_total)(sum);
}

/* Adds up the token's rows into `row`, and gives the sum of columns [begin, end). */
EXT_INLINE double NAME(gather)(ext_dtype dtype, int tables, const token *t, const token *ahead,
                               vector *row, int64_t begin, int64_t end) {
  vector sums[STEP_VECTORS] = {{0}};
  int64_t c = begin;
  for (; c + STEP <= end; c += STEP) {
    vector values[STEP_VECTORS] = {{0}};
    for (int k = 0; k < tables; k++) {
      NAME(prefetch_step)(dtype, ahead->rows[k], c);
      for (int v = 0; v < STEP_VECTORS; v++)
        values[v] += load(dtype, t->rows[k], c + v * LANES, LANES);
    }
    for (int v = 0; v < STEP_VECTORS; v++) sums[v] += row[c / LANES + v] = values[v];
  }
  for (; c < end; c += LANES) {
    vector value = {0};
    for (int k = 0; k < tables; k++) value += load(dtype, t->rows[k], c, end - c);
    sums[0] += row[c / LANES] = value;
  }
  return NAME(total)(sums);
}

/* The sums of the deviations and of their squares. The first is what rounding left in the mean. */
EXT_INLINE void NAME(deviate)(const vector *row, int64_t begin, int64_t end, real mean,
                              double *residue, double *squares) {
  vector first[STEP_VECTORS] = {{0}}, second[STEP_VECTORS] = {{0}};
  for (int64_t c = begin; c < end; c += STEP) {
    for (int v = 0; v < STEP_VECTORS; v++) {
      vector deviation = row[c / LANES + v] - mean;
      first[v] += deviation;
      second[v] += deviation * deviation;
    }
  }
  *residue += NAME(total)(first);
  *squares += NAME(total)(second);
}

/* A value v is normalised as (v - mean - correction) * factor. */
typedef struct NAME(moments) {
  real mean, correction, factor;
} NAME(moments);

/* Adds up the token's rows into `row`, which has room for a whole number of steps. */
EXT_INLINE NAME(moments) NAME(measure)(ext_dtype dtype, const embedding_job *job, const token *t,
                                       const token *ahead, vector *row) {
  const int64_t hidden = job->hidden, block = BLOCK_STEPS * STEP;
  double sum = 0, residue = 0, squares = 0;
  for (int64_t c = 0; c < hidden; c += block)
    sum += NAME(gather)(dtype, job->table_count, t, ahead, row, c, ext_min(c + block, hidden));
  real mean = (real)(sum / (double)hidden);
  for (int64_t c = hidden; c % STEP != 0; c++)
    row[c / LANES][c % LANES] = mean; /* so that padding does not deviate */
  for (int64_t c = 0; c < hidden; c += block)
    NAME(deviate)(row, c, ext_min(c + block, hidden), mean, &residue, &squares);

  residue /= (double)hidden;
  double variance = squares / (double)hidden - residue * residue;
  double factor = 1 / sqrt((variance < 0 ? 0 : variance) + job->eps);
  return (NAME(moments)){mean, (real)residue, (real)factor};
}
