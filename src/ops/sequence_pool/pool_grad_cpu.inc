/* Included once per computing type; see generic_cpu.h. */

/* For sum, average and sqrt, which give all rows of a sequence the same gradient. */
EXT_INLINE void NAME(spread)(ext_dtype dtype, const pool_task *given) {
  const pool_task task = *given, *t = &task; /* a copy, which no store can alias */
  const pool_slot slot = *t->slot;
  const int64_t columns = t->columns, rows_per_vector = LANES / slot.width;
  const ext_u32v repeating = word_numbers() % (uint32_t)(columns * (EXT_F32_LANES / LANES));
  for (int64_t s = t->first; s <= t->last; s++) {
    int64_t begin = offset_at(&slot, s), end = offset_at(&slot, s + 1);
    prefetch_y(t, s);
    if (begin == end) continue;
    real pattern[MAX_COLUMNS], divisor = (real)divisor_of(slot.type, end - begin);
    vector value;
    int64_t c = 0, row = ext_max(begin, t->start), stop = ext_min(end, t->stop);
    do {
      value = load(gradient_of(t, s), dtype, c, columns - c);
      if (slot.type != POOL_SUM) value /= divisor;
      store(pattern, dtype, c, LANES, value);
    } while ((c += LANES) < columns);
    if (rows_per_vector == 0) {
      repeat_row(t->x_grad + row * t->x_grad_step, t->x_grad_step, stop - row, (char *)pattern,
                 (size_t)(columns * SIZE_OF(dtype)));
      continue;
    }
    /* A whole vector is far cheaper than a part, and may spill into rows that this task has yet to
     * write. */
    value = (vector)permute((ext_u32v)value, repeating);
    for (; row < stop; row += rows_per_vector)
      store(t->x_grad, dtype, row * columns, (t->stop - row) * columns, value);
  }
}

/* Each column's best so far. Rows count from the task's start, and are reals so that one mask
 * selects both. A min is the max of the negated values. */
typedef struct NAME(leaders) {
  real values[MAX_COLUMNS], rows[MAX_COLUMNS];
} NAME(leaders);

/* One column of those, as a partial result. */
typedef struct NAME(candidate) {
  real value, row;
} NAME(candidate);

/* The first of equals wins, and so does the first NaN. */
EXT_INLINE ext_u32v NAME(stays)(vector earlier, vector later) {
  return (ext_u32v)((later <= earlier) | (earlier != earlier));
}

/* Compares `rows` rows with the leaders, for `count` vectors of `lanes` from column `c` on. */
EXT_INLINE void NAME(compare_block)(ext_dtype dtype, const pool_task *t, NAME(leaders) * best,
                                    int64_t row, int64_t rows, bool first, int64_t c, int count,
                                    int64_t lanes) {
  const pool_slot *slot = t->slot;
  const int64_t size = SIZE_OF(dtype), x_grad_step = t->x_grad_step;
  const char *x_grad = t->x_grad + (row + BLOCK_ROWS) * x_grad_step + c * size;
  const real sign = t->slot->type == POOL_MIN ? -1 : 1;
  vector values[BLOCK_VECTORS], winners[BLOCK_VECTORS], here = (real)(row - t->start) + (vector){0};
  for (int v = 0; v < count; v++) {
    values[v] =
        first ? -INFINITY + (vector){0} : load(best->values, REAL_DTYPE, c + v * LANES, LANES);
    winners[v] = first ? here : load(best->rows, REAL_DTYPE, c + v * LANES, LANES);
  }
  for (int64_t i = 0; i < rows; i++, here += 1) {
    const char *x = row_at(slot->ids, slot, t, row + i) + c * size;
    const char *ahead = row_ahead(slot->ids, slot, t, row + i) + c * size;
    const real factor = slot->weights ? sign * REAL_AT(slot->weights, dtype, row + i) : sign;
    for (int64_t byte = 0; byte < count * LANES * size; byte += 64) {
      __builtin_prefetch(ahead + byte);
      __builtin_prefetch(x_grad + i * x_grad_step + byte, 1);
    }
    for (int v = 0; v < count; v++) {
      vector next = load(x, dtype, v * LANES, lanes) * factor;
      ext_u32v stays = NAME(stays)(values[v], next);
      values[v] = EXT_VECTOR_SELECT(stays, values[v], next);
      winners[v] = EXT_VECTOR_SELECT(stays, winners[v], here);
    }
  }
  for (int v = 0; v < count; v++) {
    store(best->values, REAL_DTYPE, c + v * LANES, LANES, values[v]);
    store(best->rows, REAL_DTYPE, c + v * LANES, LANES, winners[v]);
  }
}

/* These two find the leaders among some rows, and zero their gradient. */
EXT_INLINE void NAME(compare_wide)(ext_dtype dtype, const pool_task *t, NAME(leaders) * best,
                                   int64_t begin, int64_t end) {
  const int64_t columns = t->columns;
  int64_t row = begin;
  do {
    int64_t rows = ext_min(BLOCK_ROWS, end - row), c = 0;
    bool first = row == begin;
    for (; c + BLOCK_VECTORS * LANES <= columns; c += BLOCK_VECTORS * LANES)
      NAME(compare_block)(dtype, t, best, row, rows, first, c, BLOCK_VECTORS, LANES);
    for (; c + LANES <= columns; c += LANES)
      NAME(compare_block)(dtype, t, best, row, rows, first, c, 1, LANES);
    if (c < columns) NAME(compare_block)(dtype, t, best, row, rows, first, c, 1, columns - c);
    zero_rows(t, row, row + rows);
  } while ((row += BLOCK_ROWS) < end);
}

EXT_INLINE void NAME(compare_narrow)(ext_dtype dtype, const pool_task *t, const folding *f,
                                     NAME(leaders) * best, int64_t begin, int64_t end) {
  const real sign = t->slot->type == POOL_MIN ? -1 : 1;
  const int64_t rows = 1 << f->doublings, columns = t->columns;
  const vector least = -INFINITY + (vector){0};
  vector values = least, here = (real)(begin - t->start) + (vector){0}, winners = here;
  for (int64_t row = begin; row < end; row += rows, here += (real)rows) {
    const char *x = t->x + row * t->x_step;
    __builtin_prefetch(x + t->rows_ahead * t->x_step);
    __builtin_prefetch(t->x_grad + (row + t->rows_ahead) * t->x_grad_step, 1);
    vector next = load(x, dtype, 0, LANES) * sign;
    next = EXT_VECTOR_SELECT(first_rows(f, ext_min(end - row, rows)), next, least);
    ext_u32v stays = NAME(stays)(values, next);
    values = EXT_VECTOR_SELECT(stays, values, next);
    winners = EXT_VECTOR_SELECT(stays, winners, here);
    /* Zeros may spill into the rows that this task has yet to write. */
    store(t->x_grad, dtype, row * columns, (ext_max(end, t->stop) - row) * columns, (vector){0});
  }
#pragma GCC unroll 4
  for (int i = MAX_DOUBLINGS - 1; i >= 0; i--) {
    if (i >= f->doublings) continue;
    vector others = (vector)permute((ext_u32v)values, f->halves[i]);
    vector their_rows = (vector)permute((ext_u32v)winners, f->halves[i]) + (real)(1 << i);
    ext_u32v stays = EXT_VECTOR_SELECT(winners < their_rows, NAME(stays)(values, others),
                                       ~NAME(stays)(others, values));
    values = EXT_VECTOR_SELECT(stays, values, others);
    winners = EXT_VECTOR_SELECT(stays, winners, their_rows);
  }
  store(best->values, REAL_DTYPE, 0, LANES, values);
  store(best->rows, REAL_DTYPE, 0, LANES, winners);
}

/* For max and min. */
EXT_INLINE void NAME(give_to_winners)(ext_dtype dtype, const pool_task *given) {
  const pool_task task = *given, *t = &task; /* a copy, which no store can alias */
  const pool_slot slot = *t->slot;
  const folding f = folding_of(t, LANES);
  const int64_t size = SIZE_OF(dtype);
  for (int64_t s = t->first; s <= t->last; s++) {
    int64_t begin = offset_at(&slot, s), end = offset_at(&slot, s + 1);
    void *partial;
    prefetch_y(t, s);
    if (begin == end || !take_rows(t, s, &begin, &end, &partial)) continue;
    NAME(leaders) best;
    if (end <= f.roomy_rows) {
      NAME(compare_narrow)(dtype, t, &f, &best, begin, end);
    } else {
      NAME(compare_wide)(dtype, t, &best, begin, end);
    }
    if (partial) {
      for (int64_t c = 0; c < t->columns; c++)
        ((NAME(candidate) *)partial)[c] = (NAME(candidate)){best.values[c], best.rows[c]};
      continue;
    }
    for (int64_t c = 0; c < t->columns; c++) {
      memcpy(t->x_grad + (t->start + (int64_t)best.rows[c]) * t->x_grad_step + c * size,
             gradient_of(t, s) + c * size, (size_t)size);
    }
  }
}

EXT_INLINE void NAME(write_task)(ext_dtype dtype, const pool_task *t) {
  has_winners(t->slot->type) ? NAME(give_to_winners)(dtype, t) : NAME(spread)(dtype, t);
}

static void NAME(join_partials)(const pool_task *t, int64_t count) {
  real values[MAX_COLUMNS];
  int64_t rows[MAX_COLUMNS];
  for (int64_t i = 0; i < count; i++) {
    const NAME(candidate) *partial = partial_to_join(t, i);
    int64_t start = i ? t->stop + (i - 1) * t->partition : t->start;
    for (int64_t c = 0; c < t->columns; c++) {
      if (i > 0 && (partial[c].value <= values[c] || isnan(values[c]))) continue;
      values[c] = partial[c].value;
      rows[c] = start + (int64_t)partial[c].row;
    }
  }
  for (int64_t c = 0; c < t->columns; c++) {
    memcpy(t->x_grad + rows[c] * t->x_grad_step + c * t->size,
           gradient_of(t, t->last) + c * t->size, (size_t)t->size);
  }
}

#undef real
#undef vector
#undef REAL_DTYPE
