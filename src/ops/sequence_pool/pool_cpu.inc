/* Included once per computing type; see generic_cpu.h. */

EXT_INLINE vector NAME(combine)(pool_kind type, vector kept, vector next) {
  if (!has_winners(type)) return kept + next;
  /* This keeps a NaN, but takes none in. */
  const vector best = type == POOL_MAX ? NAME(larger)(next, kept) : NAME(smaller)(next, kept);
  return (vector)((ext_u32v)best | (ext_u32v)(next != next)); /* all ones are a NaN */
}

/* Adding -0 changes nothing, not even another -0. */
EXT_INLINE vector NAME(neutral)(pool_kind type) {
  return splat(type == POOL_MAX ? -INFINITY : type == POOL_MIN ? INFINITY : -0.0F);
}

/* What becomes of a reduction's result. */
typedef struct NAME(target) {
  void *row;
  bool is_partial;
  real divisor;
} NAME(target);

EXT_INLINE void NAME(deliver)(ext_dtype dtype, NAME(target) to, int64_t columns,
                              const vector *results) {
  if (to.is_partial) {
    memcpy(to.row, results, (size_t)columns * sizeof(real));
    return;
  }
  for (int64_t c = 0; c < columns; c += LANES, results++)
    store(to.row, dtype, c, columns - c, to.divisor == 1 ? *results : *results / to.divisor);
}

/* A block of a sequence's rows, and how far across it has been reduced. */
typedef struct NAME(block) {
  const pool_slot *slot;
  int64_t begin, end, column;
  bool is_first;
  vector *running; /* the result of the earlier blocks, from `column` on */
} NAME(block);

/* Goes on across the block, `count` vectors at a time, while it has so many that end by `limit`. It
 * reads `lanes` lanes of each. */
EXT_INLINE void NAME(go_across)(ext_dtype dtype, pool_kind type, bool looks_up, const pool_task *t,
                                NAME(block) * b, int count, int64_t lanes, int64_t limit) {
  const pool_slot *slot = b->slot;
  const bool may_weigh = looks_up && count < MAX_BLOCK_VECTORS;
  for (; b->column + count * LANES <= limit; b->column += count * LANES) {
    vector results[MAX_BLOCK_VECTORS];
#pragma GCC unroll 16
    for (int v = 0; v < count; v++) results[v] = NAME(neutral)(type);
    for (int64_t row = b->begin; row < b->end; row++) {
      const char *x = row_at(looks_up, slot, t, row) + b->column * SIZE_OF(dtype);
      const char *ahead = row_ahead(looks_up, slot, t, row) + b->column * SIZE_OF(dtype);
      /* A table's row need not start on a cache line, and no neighbour fetches its last one. */
      if (looks_up) __builtin_prefetch(ahead + ((count - 1) * LANES + lanes) * SIZE_OF(dtype) - 1);
      const real weight = may_weigh && slot->weights ? REAL_AT(slot->weights, dtype, row) : 1;
#pragma GCC unroll 16
      for (int v = 0; v < count; v++) {
        if (v * LANES * SIZE_OF(dtype) % 64 == 0)
          __builtin_prefetch(ahead + v * LANES * SIZE_OF(dtype));
        const vector next = load(x, dtype, v * LANES, lanes);
        results[v] = NAME(combine)(type, results[v], may_weigh ? next * weight : next);
      }
    }
#pragma GCC unroll 16
    for (int v = 0; v < count; v++, b->running++)
      *b->running = b->is_first ? results[v] : NAME(combine)(type, *b->running, results[v]);
  }
}

EXT_INLINE void NAME(reduce_wide)(ext_dtype dtype, pool_kind type, bool looks_up,
                                  const pool_slot *slot, const pool_task *t, int64_t begin,
                                  int64_t end, vector *results) {
  const int64_t columns = t->columns, padded = columns + LANES - 1;
  /* A whole vector is far cheaper to read than a part, and what follows a row is never stored. */
  const int64_t limit = !looks_up && (slot->rows - end) * slot->stride >= LANES ? padded : columns;
  const int64_t block_rows = looks_up ? LOOKUP_BLOCK_ROWS : BLOCK_ROWS;
  for (int64_t row = begin; row < end; row += block_rows) {
    NAME(block) b = {slot, row, ext_min(row + block_rows, end), 0, row == begin, results};
    /* Only a plain sum needs no register besides its results. */
    if (type == POOL_SUM && dtype == REAL_DTYPE && !(looks_up && slot->weights))
      NAME(go_across)(dtype, type, looks_up, t, &b, MAX_BLOCK_VECTORS, LANES, limit);
    /* With no instruction to widen a float16, that sets the pace, however many go together. */
    if (dtype != EXT_FLOAT16 || EXT_VECTOR_BYTES > 16) {
      NAME(go_across)(dtype, type, looks_up, t, &b, 8, LANES, limit);
      NAME(go_across)(dtype, type, looks_up, t, &b, 4, LANES, limit);
    }
    NAME(go_across)(dtype, type, looks_up, t, &b, 2, LANES, limit);
    NAME(go_across)(dtype, type, looks_up, t, &b, 1, LANES, limit);
    NAME(go_across)(dtype, type, looks_up, t, &b, 1, columns - b.column, padded);
  }
}

/* Leaves the result in the first lanes. */
EXT_INLINE vector NAME(reduce_narrow)(ext_dtype dtype, pool_kind type, const pool_task *t,
                                      const folding *f, int64_t begin, int64_t end) {
  const int64_t step = t->x_step << f->doublings, whole = (end - begin - 1) >> f->doublings;
  const int64_t ahead = t->rows_ahead * t->x_step;
  const char *x = t->x + begin * t->x_step;
  vector last = load(x + whole * step, dtype, 0, LANES);
  __builtin_prefetch(x + whole * step + ahead);
  vector total = EXT_VECTOR_SELECT(first_rows(f, end - begin - (whole << f->doublings)), last,
                                   NAME(neutral)(type));
  for (int64_t done = 0; done < whole; done += BLOCK_ROWS) {
    vector block = NAME(neutral)(type);
    for (int64_t left = ext_min(BLOCK_ROWS, whole - done); left > 0; left--, x += step) {
      __builtin_prefetch(x + ahead);
      block = NAME(combine)(type, block, load(x, dtype, 0, LANES));
    }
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
  const vector pad = splat(t->job->pad_value);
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

/* The same for lookups whose rows are `count` vectors, while each sequence is one block. */
EXT_INLINE int64_t NAME(pool_lookups)(ext_dtype dtype, pool_kind type, const pool_task *t,
                                      int count, int64_t s) {
  const pool_slot *slot = t->slot;
  for (int64_t begin = offset_at(slot, s), end; s < t->last; s++, begin = end) {
    end = offset_at(slot, s + 1);
    if (begin == end || end - begin > LOOKUP_BLOCK_ROWS) break;
    vector results[MAX_BLOCK_VECTORS];
    NAME(block) b = {slot, begin, end, 0, true, results};
    NAME(go_across)(dtype, type, true, t, &b, count, LANES, count * LANES);
    prefetch_y(t, s);
    const real divisor = (real)divisor_of(slot->type, end - begin);
    NAME(deliver)(dtype, (NAME(target)){t->y + s * t->y_step, false, divisor}, count * LANES,
                  results);
  }
  return s;
}

EXT_INLINE void NAME(pool)(ext_dtype dtype, pool_kind type, bool looks_up, const pool_task *given) {
  const pool_slot slot = *given->slot; /* copies, which no store can alias */
  pool_task task = *given, *t = &task;
  task.slot = &slot;
  const folding f = folding_of(t, LANES);
  vector results[MAX_COLUMNS / LANES];
  for (int64_t s = t->first; s <= t->last; s++) {
    if (!looks_up && s > t->first && slot.stride <= LANES && slot.type < POOL_FIRST)
      s = NAME(pool_narrow)(dtype, type, t, &f, s);
    if (looks_up && s > t->first && slot.type < POOL_FIRST) {
      if (t->columns == 4 * LANES) s = NAME(pool_lookups)(dtype, type, t, 4, s);
      if (t->columns == 2 * LANES) s = NAME(pool_lookups)(dtype, type, t, 2, s);
      if (t->columns == LANES) s = NAME(pool_lookups)(dtype, type, t, 1, s);
    }
    int64_t begin = offset_at(&slot, s), end = offset_at(&slot, s + 1), length = end - begin;
    void *partial;
    if (!take_rows(t, s, &begin, &end, &partial)) continue;
    char *y = t->y + s * t->y_step;
    prefetch_y(t, s);
    if (length > 0 && slot.type >= POOL_FIRST) {
      begin = slot.type == POOL_FIRST ? begin : end - 1;
      end = begin + 1;
      if (!slot.weights) {
        memcpy(y, row_at(looks_up, &slot, t, begin), (size_t)(t->columns * SIZE_OF(dtype)));
        continue;
      }
    }
    if (length == 0) {
      for (int64_t v = 0; v * LANES < t->columns; v++) results[v] = splat(t->job->pad_value);
    } else if (!looks_up && end <= f.roomy_rows) {
      results[0] = NAME(reduce_narrow)(dtype, type, t, &f, begin, end);
    } else {
      NAME(reduce_wide)(dtype, type, looks_up, &slot, t, begin, end, results);
    }
    const real divisor = (real)divisor_of(slot.type, ext_max(length, 1));
    NAME(deliver)(dtype, (NAME(target)){partial ? partial : y, partial != NULL, divisor},
                  t->columns, results);
  }
}

static void NAME(join_partials)(const pool_task *t, int64_t count) {
  const pool_slot *slot = t->slot;
  int64_t length = offset_at(slot, t->last + 1) - offset_at(slot, t->last);
  for (int64_t c = 0; c < t->columns; c += LANES) {
    int64_t lanes = t->columns - c;
    /* Pairwise, so that the error does not grow with the count: level k holds 2^k partials. */
    vector levels[64], total = {0};
    int depth = 0;
    for (int64_t i = 0; i < count; i++) {
      total = load(partial_to_join(t, i), REAL_DTYPE, c, lanes);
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
