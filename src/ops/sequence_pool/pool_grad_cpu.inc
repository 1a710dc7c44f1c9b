/* Included once per computing type, with `real`, `vector` and `REAL_DTYPE` defined. */
#define NAME(name) EXT_JOIN(name, real)
#define LANES ((int64_t)(sizeof(vector) / sizeof(real)))
#define SIZE_OF(dtype) ((dtype) == REAL_DTYPE ? (int64_t)sizeof(real) : 2)
#define load EXT_JOIN(vector, load)
#define store EXT_JOIN(vector, store)

/* For sum, average and sqrt, which give all rows of a sequence the same gradient. */
EXT_INLINE void NAME(spread)(ext_dtype dtype, const task *t, int64_t s, int64_t begin,
                             int64_t end) {
  real pattern[TILE_COLUMNS], divisor = (real)divisor_of(t->slot->type, end - begin);
  const char *gradient = gradient_of(t, s);
  int64_t c = 0;
  do {
    vector value = load(dtype, gradient, c, t->columns - c);
    store(dtype, pattern, c, LANES, divisor == 1 ? value : value / divisor);
  } while ((c += LANES) < t->columns);
  repeat_row(t, (const char *)pattern, ext_max(begin, t->start), ext_min(end, t->stop));
}

/* Each column's best so far. Rows count from the task's start, and are reals so that one mask
 * selects both. A min is the max of the negated values. */
typedef struct NAME(contest) {
  real values[TILE_COLUMNS], rows[TILE_COLUMNS];
  const char *ahead; /* rows are read in strips, but prefetched in the order of their addresses */
} NAME(contest);

/* Enters `rows` rows, for `count` vectors of `lanes` from column `c` on. */
EXT_INLINE void NAME(enter_strip)(ext_dtype dtype, const task *t, NAME(contest) * best, int64_t row,
                                  int64_t rows, bool first, int64_t c, int count, int64_t lanes) {
  const int64_t size = SIZE_OF(dtype),
                step = t->columns == t->slot->width ? count * lanes * size : 0;
  const char *x = t->x + row * t->row_bytes + c * size, *ahead = best->ahead;
  const real sign = t->slot->type == POOL_MIN ? -1 : 1;
  vector values[STRIP_VECTORS], winners[STRIP_VECTORS], here = (real)(row - t->start) + (vector){0};
  for (int v = 0; v < count; v++) {
    values[v] =
        first ? -INFINITY + (vector){0} : load(REAL_DTYPE, best->values, c + v * LANES, LANES);
    winners[v] = first ? here : load(REAL_DTYPE, best->rows, c + v * LANES, LANES);
  }
  for (int64_t i = 0; i < rows; i++, x += t->row_bytes, ahead += step, here += 1) {
    for (int64_t byte = 0; byte < count * LANES * size; byte += 64)
      __builtin_prefetch(ahead + byte);
    for (int v = 0; v < count; v++) {
      vector next = load(dtype, x, v * LANES, lanes) * sign;
      ext_u32v stays = (ext_u32v)((next <= values[v]) | (values[v] != values[v]));
      values[v] = EXT_VECTOR_SELECT(stays, values[v], next);
      winners[v] = EXT_VECTOR_SELECT(stays, winners[v], here);
    }
  }
  best->ahead = ahead;
  for (int v = 0; v < count; v++) {
    store(REAL_DTYPE, best->values, c + v * LANES, LANES, values[v]);
    store(REAL_DTYPE, best->rows, c + v * LANES, LANES, winners[v]);
  }
}

/* For max and min. */
EXT_INLINE void NAME(reward)(ext_dtype dtype, const task *t, int64_t s, int64_t begin,
                             int64_t end) {
  const bool starts_here = begin >= t->start, is_long = end - begin > t->stretch;
  const int64_t size = SIZE_OF(dtype), columns = t->columns, row_bytes = t->row_bytes;
  if (!starts_here && !is_long) return;
  if (is_long) begin = ext_max(begin, t->start), end = ext_min(end, t->stop);

  NAME(contest) best;
  best.ahead = t->x + begin * row_bytes + ext_max(PREFETCH_BYTES, BLOCK_ROWS * row_bytes);
  int64_t row = begin;
  do {
    int64_t rows = ext_min(BLOCK_ROWS, end - row), c = 0;
    bool first = row == begin;
    for (; c + STRIP_VECTORS * LANES <= columns; c += STRIP_VECTORS * LANES)
      NAME(enter_strip)(dtype, t, &best, row, rows, first, c, STRIP_VECTORS, LANES);
    for (; c + LANES <= columns; c += LANES)
      NAME(enter_strip)(dtype, t, &best, row, rows, first, c, 1, LANES);
    if (c < columns) NAME(enter_strip)(dtype, t, &best, row, rows, first, c, 1, columns - c);
    zero_rows(t, row, row + rows);
  } while ((row += BLOCK_ROWS) < end);

  if (is_long) {
    real *share = (real *)t->shares + t->share + (starts_here ? 2 * columns : 0);
    for (int64_t c = 0; c < columns; c++) {
      share[c] = best.values[c];
      share[columns + c] = best.rows[c];
    }
    return;
  }
  const char *gradient = gradient_of(t, s);
  char *x_grad = t->x_grad + t->start * row_bytes;
  for (int64_t c = 0; c < columns; c++)
    memcpy(x_grad + (int64_t)best.rows[c] * row_bytes + c * size, gradient + c * size,
           (size_t)size);
}

EXT_INLINE void NAME(write_task)(ext_dtype dtype, const task *t) {
  int64_t s = sequence_at(t, t->start);
  for (int64_t begin = offset_at(t->slot, s), end; begin < t->stop; begin = end, s++) {
    end = offset_at(t->slot, s + 1);
    if (begin == end) continue;
    if (has_winners(t->slot->type)) {
      NAME(reward)(dtype, t, s, begin, end);
    } else {
      NAME(spread)(dtype, t, s, begin, end);
    }
  }
}

/* Finishes the long sequence that starts in this task, if there is one. It is the last there. */
static void NAME(join_shares)(const task *t) {
  int64_t s = sequence_at(t, t->stop - 1), begin = offset_at(t->slot, s),
          end = offset_at(t->slot, s + 1);
  if (begin < t->start || end - begin <= t->stretch) return;
  const real *share = (const real *)t->shares + t->share;
  real values[TILE_COLUMNS];
  int64_t rows[TILE_COLUMNS];
  for (int64_t c = 0; c < t->columns; c++) {
    values[c] = share[2 * t->columns + c];
    rows[c] = t->start + (int64_t)share[3 * t->columns + c];
  }
  for (int64_t start = t->stop; start < end; start += t->stretch) {
    share += 4 * t->slot->width;
    for (int64_t c = 0; c < t->columns; c++) {
      if (share[c] <= values[c] || isnan(values[c])) continue;
      values[c] = share[c];
      rows[c] = start + (int64_t)share[t->columns + c];
    }
  }
  for (int64_t c = 0; c < t->columns; c++) {
    memcpy(t->x_grad + rows[c] * t->row_bytes + c * t->size, gradient_of(t, s) + c * t->size,
           (size_t)t->size);
  }
}

#undef NAME
#undef LANES
#undef SIZE_OF
#undef load
#undef store
#undef real
#undef vector
#undef REAL_DTYPE
