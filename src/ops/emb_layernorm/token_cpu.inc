/* Included once per computing type, with `real` and `vector` defined. */

EXT_INLINE int64_t NAME(size_of)(ext_dtype dtype) {
  return dtype == EXT_FLOAT16 || dtype == EXT_BFLOAT16 ? 2 : (int64_t)sizeof(real);
}

EXT_INLINE void NAME(prefetch)(ext_dtype dtype, const char *row, int64_t column, int vectors) {
  const int64_t size = NAME(size_of)(dtype);
  for (int64_t byte = 0; byte < vectors * LANES * size; byte += LINE_BYTES)
    __builtin_prefetch(row + column * size + byte);
}

/* Room for `count` rows in the computing type, each of whole vectors. */
static inline vector *NAME(allocate_rows)(int64_t hidden, int count) {
  return aligned_alloc(sizeof(vector),
                       (size_t)(count * ext_ceil_div(hidden, LANES)) * sizeof(vector));
}

EXT_INLINE void NAME(widen_as)(ext_dtype dtype, const void *from, int64_t hidden, vector *to) {
  for (int64_t c = 0; c < hidden; c += LANES) to[c / LANES] = load(from, dtype, c, hidden - c);
}

EXT_INLINE double NAME(lane_total)(vector sum) {
  typedef real part __attribute__((vector_size(16)));
  part parts[EXT_VECTOR_BYTES / 16];
  memcpy(parts, &sum, sizeof sum);
  for (size_t half = EXT_VECTOR_BYTES / 32; half > 0; half /= 2) {
    for (size_t i = 0; i < half; i++) parts[i] += parts[i + half];
  }
  real total[sizeof(part) / sizeof(real)];
  memcpy(total, parts, sizeof total);
  for (size_t half = sizeof total / sizeof(real) / 2; half > 0; half /= 2) {
    for (size_t i = 0; i < half; i++) total[i] += total[i + half];
  }
  return total[0];
}

EXT_INLINE double NAME(total)(const vector sums[STEP_VECTORS]) {
  return NAME(lane_total)((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

/* Zeros all but the first `count` lanes. */
EXT_INLINE vector NAME(first_lanes)(vector value, int64_t count) {
  vector index;
  for (int i = 0; i < LANES; i++) index[i] = (real)i;
  return EXT_VECTOR_SELECT(index < (real)count, value, (vector){0});
}

/* The sum of some rows from column c on, while the same columns of `ahead` are fetched. */
EXT_INLINE void NAME(add_rows)(ext_dtype dtype, int count, const char *const *rows,
                               const char *const *ahead, int64_t c, int vectors, int64_t lanes,
                               vector *values) {
  /* NOLINTNEXTLINE(clang-analyzer-core.CallAndMessage): there is always a table */
  NAME(prefetch)(dtype, ahead[0], c, vectors);
  for (int v = 0; v < vectors; v++) values[v] = load(rows[0], dtype, c + v * LANES, lanes);
  for (int k = 1; k < count; k++) {
    NAME(prefetch)(dtype, ahead[k], c, vectors);
    for (int v = 0; v < vectors; v++) values[v] += load(rows[k], dtype, c + v * LANES, lanes);
  }
}

/* The sums of a row's values and of their squares. */
typedef struct NAME(totals) {
  double values, squares;
} NAME(totals);

/* Adds up a token's rows into `row`. */
EXT_INLINE NAME(totals)
    NAME(gather)(ext_dtype dtype, int tables, int64_t hidden, const char *const *rows,
                 const char *const *ahead, vector *restrict row) {
  NAME(totals) totals = {0, 0};
  for (int64_t c = 0; c < hidden;) {
    const int64_t end = ext_min(c + BLOCK_STEPS * STEP, hidden);
    vector sums[STEP_VECTORS] = {{0}}, squares[STEP_VECTORS] = {{0}}, values[STEP_VECTORS];
    for (; c + STEP <= end; c += STEP) {
      NAME(add_rows)(dtype, tables, rows, ahead, c, STEP_VECTORS, LANES, values);
      for (int v = 0; v < STEP_VECTORS; v++) {
        sums[v] += *row++ = values[v];
        squares[v] = multiply_add(values[v], values[v], squares[v]);
      }
    }
    for (; c < end; c += LANES) {
      NAME(add_rows)(dtype, tables, rows, ahead, c, 1, end - c, values);
      sums[0] += *row++ = values[0];
      squares[0] = multiply_add(values[0], values[0], squares[0]);
    }
    totals.values += NAME(total)(sums);
    totals.squares += NAME(total)(squares);
  }
  return totals;
}

/* Takes `mean` off a row, and gives the totals of what is left. */
static NAME(totals) NAME(centre)(int64_t hidden, vector *row, real mean) {
  NAME(totals) totals = {0, 0};
  for (int64_t c = 0; c < hidden;) {
    const int64_t end = ext_min(c + BLOCK_STEPS * STEP, hidden);
    vector sums[STEP_VECTORS] = {{0}}, squares[STEP_VECTORS] = {{0}};
    for (; c + STEP <= end; c += STEP) {
      for (int v = 0; v < STEP_VECTORS; v++, row++) {
        sums[v] += *row -= mean;
        squares[v] = multiply_add(*row, *row, squares[v]);
      }
    }
    for (; c < end; c += LANES, row++) {
      sums[0] += *row = NAME(first_lanes)(*row - mean, end - c);
      squares[0] = multiply_add(*row, *row, squares[0]);
    }
    totals.values += NAME(total)(sums);
    totals.squares += NAME(total)(squares);
  }
  return totals;
}

/* What `measure` took off a row. A value v that it left is normalised as v * factor + shift. */
typedef struct NAME(moments) {
  real taken, factor, shift;
} NAME(moments);

EXT_INLINE vector NAME(normalised)(vector v, NAME(moments) m) {
  return multiply_add(v, splat(m.factor), splat(m.shift));
}

/* Adds up the rows of `count` tokens into `rows`, which are `pitch` vectors apart. */
EXT_INLINE void NAME(measure)(ext_dtype dtype, const embedding_job *job, const token_batch *b,
                              const token_batch *ahead, int count, vector *rows, int64_t pitch,
                              NAME(moments) * moments) {
  const int64_t hidden = job->hidden;
  const double inverse_width = 1 / (double)hidden;
  NAME(totals) totals[MAX_BATCH];
  for (int t = 0; t < count; t++)
    totals[t] =
        NAME(gather)(dtype, job->table_count, hidden, b->rows[t], ahead->rows[t], rows + t * pitch);
  for (int t = 0; t < count; t++) {
    double mean = totals[t].values * inverse_width, square = totals[t].squares * inverse_width;
    moments[t].taken = 0;
    if (!IS_CENTRED(mean, square)) {
      moments[t].taken = (real)mean;
      NAME(totals) left = NAME(centre)(hidden, rows + t * pitch, moments[t].taken);
      mean = left.values * inverse_width, square = left.squares * inverse_width;
    }
    double variance = square - mean * mean;
    /* Squares that overflow would give a factor of 0, and so a plausible result: the bias. */
    double factor = isinf(variance) ? NAN : 1 / sqrt((variance < 0 ? 0 : variance) + job->eps);
    moments[t].factor = (real)factor;
    moments[t].shift = (real)(-mean * factor);
  }
}
