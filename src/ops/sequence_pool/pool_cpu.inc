/* Included once per computing type; see vectors.h. */

EXT_INLINE vector NAME(combine)(pool_kind type, vector kept, vector next) {
  if (!has_winners(type)) return kept + next;
  vector best; /* one instruction, which keeps a NaN but takes none in */
#pragma omp simd
  for (int i = 0; i < LANES; i++)
    best[i] = (type == POOL_MAX ? next[i] > kept[i] : next[i] < kept[i]) ? next[i] : kept[i];
  return (vector)((ext_u32v)best | (ext_u32v)(next != next)); /* all ones are a NaN */
}

/* Adding -0 changes nothing, not even another -0. */
EXT_INLINE vector NAME(neutral)(pool_kind type) {
  return (real)(type == POOL_MAX ? -INFINITY : type == POOL_MIN ? INFINITY : -0.0F) - (vector){0};
}

/* What becomes of a reduction's result. */
typedef struct NAME(target) {
  void *row;
  bool is_share;
  real divisor;
} NAME(target);

EXT_INLINE void NAME(deliver)(ext_dtype dtype, NAME(target) to, int64_t c, int64_t lanes,
                              vector result) {
  if (to.is_share) {
    store(to.row, REAL_DTYPE, c, lanes, result);
  } else {
    store(to.row, dtype, c, lanes, to.divisor == 1 ? result : result / to.divisor);
  }
}

/* Reduces `rows` rows of `count` vectors, of which it reads `lanes` lanes. */
EXT_INLINE void NAME(reduce_block)(ext_dtype dtype, pool_kind type, const char *x, int64_t step,
                                   int64_t ahead, int64_t rows, int count, int64_t lanes,
                                   vector *results) {
#pragma GCC unroll 16
  for (int v = 0; v < count; v++) results[v] = NAME(neutral)(type);
  for (int64_t i = 0; i < rows; i++, x += step) {
    for (int64_t byte = 0; byte < count * LANES * SIZE_OF(dtype); byte += 64)
      __builtin_prefetch(x + ahead + byte);
#pragma GCC unroll 16
    for (int v = 0; v < count; v++)
      results[v] = NAME(combine)(type, results[v], load(x, dtype, v * LANES, lanes));
  }
}

/* A block of a sequence's rows, and how far across it has been reduced. */
typedef struct NAME(block) {
  const char *x;
  int64_t rows, column;
  bool is_first, is_last;
  vector *running; /* the result of the earlier blocks */
} NAME(block);

/* Goes on across the block, `count` vectors at a time, while it has so many that end by `limit`. */
EXT_INLINE void NAME(go_across)(ext_dtype dtype, pool_kind type, const pool_task *t,
                                NAME(block) * b, NAME(target) to, int count, int64_t lanes,
                                int64_t limit) {
  while (b->column + count * LANES <= limit) {
    vector results[MAX_BLOCK_VECTORS];
    NAME(reduce_block)(dtype, type, b->x + b->column * SIZE_OF(dtype), t->x_step, t->ahead, b->rows,
                       count, lanes, results);
#pragma GCC unroll 16
    for (int v = 0; v < count; v++, b->column += LANES, b->running++) {
      vector result = b->is_first ? results[v] : NAME(combine)(type, *b->running, results[v]);
      if (b->is_last) {
        NAME(deliver)(dtype, to, b->column, v + 1 < count ? LANES : t->columns - b->column, result);
      } else {
        *b->running = result;
      }
    }
  }
}

EXT_INLINE void NAME(reduce_wide)(ext_dtype dtype, pool_kind type, const pool_task *t,
                                  int64_t begin, int64_t end, NAME(target) to) {
  const int64_t columns = t->columns, padded = columns + LANES - 1;
  /* A whole vector is far cheaper to read than a part, and what follows a row is never stored. */
  const int64_t limit = (t->slot->rows - end) * t->slot->stride >= LANES ? padded : columns;
  vector running[MAX_COLUMNS / LANES];
  for (int64_t row = begin; row < end; row += BLOCK_ROWS) {
    int64_t rows = ext_min(BLOCK_ROWS, end - row);
    NAME(block) b = {t->x + row * t->x_step, rows, 0, row == begin, row + rows == end, running};
    /* Only a plain sum needs no register besides its results. */
    if (type == POOL_SUM && dtype == REAL_DTYPE)
      NAME(go_across)(dtype, type, t, &b, to, MAX_BLOCK_VECTORS, LANES, limit);
    NAME(go_across)(dtype, type, t, &b, to, 8, LANES, limit);
    NAME(go_across)(dtype, type, t, &b, to, 4, LANES, limit);
    NAME(go_across)(dtype, type, t, &b, to, 2, LANES, limit);
    NAME(go_across)(dtype, type, t, &b, to, 1, LANES, limit);
    NAME(go_across)(dtype, type, t, &b, to, 1, columns - b.column, padded);
  }
}

/* Leaves the result in the first lanes. */
EXT_INLINE vector NAME(reduce_narrow)(ext_dtype dtype, pool_kind type, const pool_task *t,
                                      const folding *f, int64_t begin, int64_t end) {
  const int64_t step = t->x_step << f->doublings, whole = (end - begin - 1) >> f->doublings;
  const char *x = t->x + begin * t->x_step;
  vector last = load(x + whole * step, dtype, 0, LANES), block;
  __builtin_prefetch(x + whole * step + t->ahead);
  vector total = EXT_VECTOR_SELECT(first_rows(f, end - begin - (whole << f->doublings)), last,
                                   NAME(neutral)(type));
  for (int64_t done = 0; done < whole; done += BLOCK_ROWS) {
    NAME(reduce_block)(dtype, type, x + done * step, step, t->ahead,
                       ext_min(BLOCK_ROWS, whole - done), 1, LANES, &block);
    total = NAME(combine)(type, total, block);
  }
#pragma GCC unroll 4
  for (int i = MAX_DOUBLINGS - 1; i >= 0; i--) {
    if (i < f->doublings)
      total = NAME(combine)(type, total, (vector)permute((ext_u32v)total, f->halves[i]));
  }
  return total;
}

/* Pools whole narrow sequences from `s` on, with none of the tests that others need, and gives the
 * first that it left. */
EXT_INLINE int64_t NAME(pool_narrow)(ext_dtype dtype, pool_kind type, const pool_task *t,
                                     const folding *f, int64_t s) {
  const pool_slot slot = *t->slot;
  const vector pad = (real)t->job->pad_value - (vector){0};
  const size_t bytes = (size_t)(t->columns * SIZE_OF(dtype));
  char *y = t->y + s * t->y_step, empty[SHORT_BYTES], result[SHORT_BYTES];
  store(empty, dtype, 0, LANES, pad);
  for (int64_t begin = offset_at(&slot, s), end; s < t->last; s++, begin = end, y += t->y_step) {
    end = offset_at(&slot, s + 1);
    __builtin_prefetch(y + Y_ROWS_AHEAD * t->y_step);
    if (begin == end) {
      copy_short(y, empty, bytes);
      continue;
    }
    if (end > f->roomy_rows) break;
    vector total = NAME(reduce_narrow)(dtype, type, t, f, begin, end);
    if (type == POOL_SUM && slot.type != POOL_SUM)
      total /= (real)divisor_of(slot.type, end - begin);
    store(result, dtype, 0, LANES, total);
    copy_short(y, result, bytes);
  }
  return s;
}

EXT_INLINE void NAME(pool_as)(ext_dtype dtype, pool_kind type, const pool_task *given) {
  const pool_task task = *given, *t = &task; /* a copy, which no store can alias */
  const pool_slot slot = *t->slot;
  const folding f = folding_of(t, LANES);
  for (int64_t s = t->first; s <= t->last; s++) {
    if (s > t->first && slot.stride <= LANES && slot.type < POOL_FIRST)
      s = NAME(pool_narrow)(dtype, type, t, &f, s);
    int64_t begin = offset_at(&slot, s), end = offset_at(&slot, s + 1), length = end - begin;
    void *share;
    if (!take_rows(t, s, &begin, &end, &share)) continue;
    char *y = t->y + s * t->y_step;
    prefetch_y(t, s);
    if (length == 0) {
      for (int64_t c = 0; c < t->columns; c += LANES)
        store(y, dtype, c, t->columns - c, (real)t->job->pad_value - (vector){0});
      continue;
    }
    if (slot.type >= POOL_FIRST) {
      const char *row = t->x + (slot.type == POOL_FIRST ? begin : end - 1) * t->x_step;
      memcpy(y, row, (size_t)(t->columns * SIZE_OF(dtype)));
      continue;
    }
    NAME(target) to = {share ? share : y, share != NULL, (real)divisor_of(slot.type, length)};
    if (end <= f.roomy_rows) {
      NAME(deliver)(dtype, to, 0, t->columns, NAME(reduce_narrow)(dtype, type, t, &f, begin, end));
    } else {
      NAME(reduce_wide)(dtype, type, t, begin, end, to);
    }
  }
}

EXT_INLINE void NAME(pool)(ext_dtype dtype, const pool_task *t) {
  switch (t->slot->type) {
    case POOL_MAX: NAME(pool_as)(dtype, POOL_MAX, t); break;
    case POOL_MIN: NAME(pool_as)(dtype, POOL_MIN, t); break;
    default: NAME(pool_as)(dtype, POOL_SUM, t);
  }
}

static void NAME(join_shares)(const pool_task *t, int64_t count) {
  const pool_slot *slot = t->slot;
  int64_t length = offset_at(slot, t->last + 1) - offset_at(slot, t->last);
  for (int64_t c = 0; c < t->columns; c += LANES) {
    int64_t lanes = t->columns - c;
    /* Pairwise, so that the error does not grow with the count: level k holds 2^k shares. */
    vector levels[64], total = {0};
    int depth = 0;
    for (int64_t i = 0; i < count; i++) {
      total = load(share_to_join(t, i), REAL_DTYPE, c, lanes);
      for (int64_t done = i; depth > 0 && (done & 1 || i + 1 == count); done >>= 1)
        total = NAME(combine)(slot->type, levels[--depth], total);
      levels[depth++] = total;
    }
    store(t->y + t->last * t->y_step, t->job->dtype, c, lanes,
          total / (real)divisor_of(slot->type, length));
  }
}

#undef real
#undef vector
#undef REAL_DTYPE
