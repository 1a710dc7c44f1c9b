/* Included once per computing type, with `real`, `vector` and `REAL_DTYPE` defined. */
#define NAME(name) EXT_JOIN(name, real)
#define LANES ((int64_t)(sizeof(vector) / sizeof(real)))
#define SIZE_OF(dtype) ((dtype) == REAL_DTYPE ? (int64_t)sizeof(real) : 2)
#define load EXT_JOIN(vector, load)
#define store EXT_JOIN(vector, store)

EXT_INLINE vector NAME(combine)(pool_kind type, vector kept, vector next) {
  if (type == POOL_MAX) return EXT_VECTOR_SELECT((next > kept) | (next != next), next, kept);
  if (type == POOL_MIN) return EXT_VECTOR_SELECT((next < kept) | (next != next), next, kept);
  return kept + next;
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
    store(REAL_DTYPE, to.row, c, lanes, result);
  } else {
    store(dtype, to.row, c, lanes, to.divisor == 1 ? result : result / to.divisor);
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
      results[v] = NAME(combine)(type, results[v], load(dtype, x, v * LANES, lanes));
  }
}

/* Whether a vector may be read from any element of the rows before `end`. That is far cheaper than
 * a part of one, and the lanes that take in what follows a row are never stored. */
EXT_INLINE bool NAME(has_room)(const pool_task *t, int64_t end) {
  return (t->slot->rows - end) * t->slot->stride >= LANES;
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
        NAME(deliver)(dtype, to, b->column, count > 1 ? LANES : t->columns - b->column, result);
      } else {
        *b->running = result;
      }
    }
  }
}

EXT_INLINE void NAME(reduce_wide)(ext_dtype dtype, pool_kind type, const pool_task *t,
                                  int64_t begin, int64_t end, NAME(target) to) {
  const int64_t columns = t->columns, padded = columns + LANES - 1;
  vector running[MAX_COLUMNS / LANES];
  for (int64_t row = begin; row < end; row += BLOCK_ROWS) {
    int64_t rows = ext_min(BLOCK_ROWS, end - row);
    NAME(block) b = {t->x + row * t->x_step, rows, 0, row == begin, row + rows == end, running};
    /* Only a plain sum needs no register besides its results. */
    if (type == POOL_SUM && dtype == REAL_DTYPE)
      NAME(go_across)(dtype, type, t, &b, to, MAX_BLOCK_VECTORS, LANES, columns);
    NAME(go_across)(dtype, type, t, &b, to, 8, LANES, columns);
    NAME(go_across)(dtype, type, t, &b, to, 4, LANES, columns);
    NAME(go_across)(dtype, type, t, &b, to, 1, LANES, NAME(has_room)(t, end) ? padded : columns);
    NAME(go_across)(dtype, type, t, &b, to, 1, columns - b.column, padded);
  }
}

/* For rows so narrow that a vector holds 2^`doublings` of them. */
EXT_INLINE void NAME(reduce_narrow)(ext_dtype dtype, pool_kind type, const pool_task *t,
                                    int doublings, int64_t begin, int64_t end, NAME(target) to) {
  const int64_t step = t->x_step << doublings, whole = (end - begin) >> doublings;
  const int64_t row_bytes = t->slot->stride * (int64_t)sizeof(real); /* in a vector */
  const char *x = t->x + begin * t->x_step;
  vector rest = load(dtype, x + whole * step, 0, LANES), block;
  __builtin_prefetch(x + whole * step + t->ahead);
  vector total = EXT_VECTOR_SELECT(first_bytes((end - begin - (whole << doublings)) * row_bytes),
                                   rest, NAME(neutral)(type));
  for (int64_t done = 0; done < whole; done += BLOCK_ROWS) {
    NAME(reduce_block)(dtype, type, x + done * step, step, t->ahead,
                       ext_min(BLOCK_ROWS, whole - done), 1, LANES, &block);
    total = NAME(combine)(type, total, block);
  }
  for (int i = doublings - 1; i >= 0; i--)
    total = NAME(combine)(type, total, (vector)shift_down((ext_u32v)total, row_bytes << i));
  NAME(deliver)(dtype, to, 0, t->columns, total);
}

EXT_INLINE void NAME(pool_as)(ext_dtype dtype, pool_kind type, const pool_task *given) {
  const pool_task task = *given, *t = &task; /* a copy, which no store can alias */
  const pool_slot slot = *t->slot;
  int doublings = 0;
  while (slot.stride << (doublings + 1) <= LANES) doublings++;
  for (int64_t s = t->first; s <= t->last; s++) {
    int64_t begin = offset_at(&slot, s), end = offset_at(&slot, s + 1), length = end - begin;
    void *share;
    if (!take_rows(t, s, &begin, &end, &share)) continue;
    char *y = t->y + s * t->y_step;
    prefetch_y(t, s);
    if (length == 0) {
      for (int64_t c = 0; c < t->columns; c += LANES)
        store(dtype, y, c, t->columns - c, (real)t->job->pad_value - (vector){0});
      continue;
    }
    NAME(target) to = {share ? share : y, share != NULL, (real)divisor_of(slot.type, length)};
    if (slot.type == POOL_FIRST) end = begin + 1;
    if (slot.type == POOL_LAST) begin = end - 1;
    if (slot.stride <= LANES && NAME(has_room)(t, end)) {
      NAME(reduce_narrow)(dtype, type, t, doublings, begin, end, to);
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
      total = load(REAL_DTYPE, share_to_join(t, i), c, lanes);
      for (int64_t done = i; depth > 0 && (done & 1 || i + 1 == count); done >>= 1)
        total = NAME(combine)(slot->type, levels[--depth], total);
      levels[depth++] = total;
    }
    store(t->job->dtype, t->y + t->last * t->y_step, c, lanes,
          total / (real)divisor_of(slot->type, length));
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
