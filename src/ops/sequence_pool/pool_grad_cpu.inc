/* Included once per computing type, with `real`, `vector` and `REAL_DTYPE` defined. */
#define NAME(name) EXT_JOIN(name, real)
#define LANES ((int64_t)(sizeof(vector) / sizeof(real)))
#define SIZE_OF(dtype) ((dtype) == REAL_DTYPE ? (int64_t)sizeof(real) : 2)
#define load EXT_JOIN(vector, load)
#define store EXT_JOIN(vector, store)

/* For sum, average and sqrt, which give all rows of a sequence the same gradient. */
EXT_INLINE void NAME(spread)(ext_dtype dtype, const pool_task *t, int64_t s, int64_t begin,
                             int64_t end) {
  real pattern[MAX_COLUMNS], divisor = (real)divisor_of(t->slot->type, end - begin);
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
  real values[MAX_COLUMNS], rows[MAX_COLUMNS];
} NAME(contest);

/* One column of a contest, as a share. */
typedef struct NAME(bid) {
  real value, row;
} NAME(bid);

/* Enters `rows` rows, for `count` vectors of `lanes` from column `c` on. */
EXT_INLINE void NAME(enter_block)(ext_dtype dtype, const pool_task *t, NAME(contest) * best,
                                  int64_t row, int64_t rows, bool first, int64_t c, int count,
                                  int64_t lanes) {
  const int64_t size = SIZE_OF(dtype), step = t->x_step, ahead = t->ahead;
  const char *x = t->x + row * step + c * size;
  const int64_t x_grad_step = t->x_grad_step;
  const char *x_grad = t->x_grad + (row + BLOCK_ROWS) * x_grad_step + c * size;
  const real sign = t->slot->type == POOL_MIN ? -1 : 1;
  vector values[BLOCK_VECTORS], winners[BLOCK_VECTORS], here = (real)(row - t->start) + (vector){0};
  for (int v = 0; v < count; v++) {
    values[v] =
        first ? -INFINITY + (vector){0} : load(REAL_DTYPE, best->values, c + v * LANES, LANES);
    winners[v] = first ? here : load(REAL_DTYPE, best->rows, c + v * LANES, LANES);
  }
  for (int64_t i = 0; i < rows; i++, x += step, here += 1) {
    for (int64_t byte = 0; byte < count * LANES * size; byte += 64) {
      __builtin_prefetch(x + ahead + byte);
      __builtin_prefetch(x_grad + i * x_grad_step + byte, 1);
    }
    for (int v = 0; v < count; v++) {
      vector next = load(dtype, x, v * LANES, lanes) * sign;
      ext_u32v stays = (ext_u32v)((next <= values[v]) | (values[v] != values[v]));
      values[v] = EXT_VECTOR_SELECT(stays, values[v], next);
      winners[v] = EXT_VECTOR_SELECT(stays, winners[v], here);
    }
  }
  for (int v = 0; v < count; v++) {
    store(REAL_DTYPE, best->values, c + v * LANES, LANES, values[v]);
    store(REAL_DTYPE, best->rows, c + v * LANES, LANES, winners[v]);
  }
}

/* For max and min. */
EXT_INLINE void NAME(reward)(ext_dtype dtype, const pool_task *t, int64_t s, int64_t begin,
                             int64_t end) {
  const int64_t size = SIZE_OF(dtype), columns = t->columns, row_bytes = t->x_grad_step;
  void *share;
  if (!take_rows(t, s, &begin, &end, &share)) return;

  NAME(contest) best;
  int64_t row = begin;
  do {
    int64_t rows = ext_min(BLOCK_ROWS, end - row), c = 0;
    bool first = row == begin;
    for (; c + BLOCK_VECTORS * LANES <= columns; c += BLOCK_VECTORS * LANES)
      NAME(enter_block)(dtype, t, &best, row, rows, first, c, BLOCK_VECTORS, LANES);
    for (; c + LANES <= columns; c += LANES)
      NAME(enter_block)(dtype, t, &best, row, rows, first, c, 1, LANES);
    if (c < columns) NAME(enter_block)(dtype, t, &best, row, rows, first, c, 1, columns - c);
    zero_rows(t, row, row + rows);
  } while ((row += BLOCK_ROWS) < end);

  if (share) {
    for (int64_t c = 0; c < columns; c++)
      ((NAME(bid) *)share)[c] = (NAME(bid)){best.values[c], best.rows[c]};
    return;
  }
  const char *gradient = gradient_of(t, s);
  char *x_grad = t->x_grad + t->start * row_bytes;
  for (int64_t c = 0; c < columns; c++)
    memcpy(x_grad + (int64_t)best.rows[c] * row_bytes + c * size, gradient + c * size,
           (size_t)size);
}

EXT_INLINE void NAME(write_task)(ext_dtype dtype, const pool_task *t) {
  for (int64_t s = t->first; s <= t->last; s++) {
    int64_t begin = offset_at(t->slot, s), end = offset_at(t->slot, s + 1);
    prefetch_y(t, s);
    if (begin == end) continue;
    if (has_winners(t->slot->type)) {
      NAME(reward)(dtype, t, s, begin, end);
    } else {
      NAME(spread)(dtype, t, s, begin, end);
    }
  }
}

static void NAME(join_shares)(const pool_task *t, int64_t count) {
  real values[MAX_COLUMNS];
  int64_t rows[MAX_COLUMNS];
  for (int64_t i = 0; i < count; i++) {
    const NAME(bid) *share = share_to_join(t, i);
    int64_t start = i ? t->stop + (i - 1) * t->stretch : t->start;
    for (int64_t c = 0; c < t->columns; c++) {
      if (i > 0 && (share[c].value <= values[c] || isnan(values[c]))) continue;
      values[c] = share[c].value;
      rows[c] = start + (int64_t)share[c].row;
    }
  }
  for (int64_t c = 0; c < t->columns; c++) {
    memcpy(t->x_grad + rows[c] * t->x_grad_step + c * t->size,
           gradient_of(t, t->last) + c * t->size, (size_t)t->size);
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
