/* The loops of the CPU's pools. pool_cpu.c includes this once for each computing type; see
 * generic_cpu.h.
 *
 * Start at NAME(pool), which is the first pass for one task. It reduces a sequence with
 * reduce_narrow if several rows fit in a vector, and otherwise with reduce_wide.
 * NAME(combine_partials) is the second pass. */

/* The reduction's operator: sum, max or min. Max and min give NaN if either operand is NaN. */
EXT_INLINE vector NAME(combine)(pool_kind type, vector kept, vector next) {
  if (!is_max_or_min(type)) return kept + next;
  /* This keeps a NaN that is in `kept`, but not one that is in `next`. */
  const vector best = type == POOL_MAX ? NAME(larger)(next, kept) : NAME(smaller)(next, kept);
  return (vector)((ext_u32v)best | (ext_u32v)(next != next)); /* so set all bits there: a NaN */
}

/* The operator's identity. For a sum it is -0, since adding +0 would turn a -0 into +0. */
EXT_INLINE vector NAME(neutral)(pool_kind type) {
  return splat(type == POOL_MAX ? -INFINITY : type == POOL_MIN ? INFINITY : -0.0F);
}

/* Where a reduction's result goes: to a row of y, after a division, or unchanged to a row of
 * partial results. */
typedef struct NAME(destination) {
  void *row;
  bool is_partial;
  real divisor;
} NAME(destination);

EXT_INLINE void NAME(store_results)(ext_dtype dtype, NAME(destination) to, int64_t columns,
                                    const vector *results) {
  if (to.is_partial) {
    memcpy(to.row, results, (size_t)columns * sizeof(real));
    return;
  }
  for (int64_t c = 0; c < columns; c += LANES, results++)
    store(to.row, dtype, c, columns - c, to.divisor == 1 ? *results : *results / to.divisor);
}

/* A block of a sequence's rows, from `begin` up to `end`. It is reduced from left to right, and
 * `column` is how far that has got. */
typedef struct NAME(block) {
  const pool_slot *slot;
  int64_t begin, end, column;
  bool is_first;   /* whether it is the sequence's first block, so `running` is not yet set */
  vector *running; /* the result of the earlier blocks, from `column` on */
} NAME(block);

/* Reduces the block's next columns, `count` vectors at a time, for as long as that many end by
 * column `limit`. `count` is a constant, so the accumulators stay in registers. Only the first
 * `lanes` lanes of each vector are read. */
EXT_INLINE void NAME(reduce_columns)(ext_dtype dtype, pool_kind type, bool looks_up,
                                     const pool_task *task, NAME(block) * block, int count,
                                     int64_t lanes, int64_t limit) {
  const pool_slot *slot = block->slot;
  const bool may_weigh = looks_up && count < MAX_BLOCK_VECTORS;
  for (; block->column + count * LANES <= limit; block->column += count * LANES) {
    vector results[MAX_BLOCK_VECTORS];
#pragma GCC unroll 16
    for (int v = 0; v < count; v++) results[v] = NAME(neutral)(type);
    for (int64_t row = block->begin; row < block->end; row++) {
      const char *x = row_at(looks_up, slot, task, row) + block->column * SIZE_OF(dtype);
      const char *ahead = row_ahead(looks_up, slot, task, row) + block->column * SIZE_OF(dtype);
      /* A table's row may start in the middle of a cache line, and so reach into one more line than
       * the loop below prefetches. */
      if (looks_up) __builtin_prefetch(ahead + ((count - 1) * LANES + lanes) * SIZE_OF(dtype) - 1);
      const real weight = may_weigh && slot->weights ? REAL_AT(slot->weights, dtype, row) : 1;
#pragma GCC unroll 16
      for (int v = 0; v < count; v++) {
        if (v * LANES * SIZE_OF(dtype) % CACHE_LINE_BYTES == 0)
          __builtin_prefetch(ahead + v * LANES * SIZE_OF(dtype));
        const vector next = load(x, dtype, v * LANES, lanes);
        results[v] = NAME(combine)(type, results[v], may_weigh ? next * weight : next);
      }
    }
#pragma GCC unroll 16
    for (int v = 0; v < count; v++, block->running++)
      *block->running =
          block->is_first ? results[v] : NAME(combine)(type, *block->running, results[v]);
  }
}

/* Reduces rows `begin` up to `end` into `results`, a block at a time. Each block takes as many
 * vectors at once as its remaining columns allow. */
EXT_INLINE void NAME(reduce_wide)(ext_dtype dtype, pool_kind type, bool looks_up,
                                  const pool_slot *slot, const pool_task *task, int64_t begin,
                                  int64_t end, vector *results) {
  const int64_t columns = task->columns, padded_columns = columns + LANES - 1;
  /* A whole vector is far cheaper to load than part of one. So where x goes on past these rows, the
   * last load may overrun the row. The extra lanes are never stored. */
  const int64_t limit =
      !looks_up && (slot->rows - end) * slot->stride >= LANES ? padded_columns : columns;
  const int64_t block_rows = looks_up ? LOOKUP_BLOCK_ROWS : BLOCK_ROWS;
  for (int64_t row = begin; row < end; row += block_rows) {
    NAME(block) block = {slot, row, ext_min(row + block_rows, end), 0, row == begin, results};
    /* Only a plain sum can spare every register for accumulators. */
    if (type == POOL_SUM && dtype == REAL_DTYPE && !(looks_up && slot->weights))
      NAME(reduce_columns)(dtype, type, looks_up, task, &block, MAX_BLOCK_VECTORS, LANES, limit);
    /* The baseline has no instruction that converts a float16. The conversion then limits the
     * speed, and more vectors at once would gain nothing. */
    if (dtype != EXT_FLOAT16 || EXT_VECTOR_BYTES > 16) {
      NAME(reduce_columns)(dtype, type, looks_up, task, &block, 8, LANES, limit);
      NAME(reduce_columns)(dtype, type, looks_up, task, &block, 4, LANES, limit);
    }
    NAME(reduce_columns)(dtype, type, looks_up, task, &block, 2, LANES, limit);
    NAME(reduce_columns)(dtype, type, looks_up, task, &block, 1, LANES, limit);
    NAME(reduce_columns)(dtype, type, looks_up, task, &block, 1, columns - block.column,
                         padded_columns);
  }
}

/* Reduces rows `begin` up to `end`, several to a vector; see narrow_rows.h. The result is in the
 * first lanes. The last vector comes first, with the rows past `end` masked off. */
EXT_INLINE vector NAME(reduce_narrow)(ext_dtype dtype, pool_kind type, const pool_task *task,
                                      const folding *fold, int64_t begin, int64_t end) {
  const int64_t step = task->x_stride << fold->folds,
                full_vectors = (end - begin - 1) >> fold->folds;
  const int64_t ahead = task->rows_ahead * task->x_stride;
  const char *x = task->x + begin * task->x_stride;
  vector last = load(x + full_vectors * step, dtype, 0, LANES);
  __builtin_prefetch(x + full_vectors * step + ahead);
  vector total =
      EXT_VECTOR_SELECT(mask_of_first_rows(fold, end - begin - (full_vectors << fold->folds)), last,
                        NAME(neutral)(type));
  for (int64_t done = 0; done < full_vectors; done += BLOCK_ROWS) {
    vector block = NAME(neutral)(type);
    for (int64_t left = ext_min(BLOCK_ROWS, full_vectors - done); left > 0; left--, x += step) {
      __builtin_prefetch(x + ahead);
      block = NAME(combine)(type, block, load(x, dtype, 0, LANES));
    }
    total = NAME(combine)(type, total, block);
  }
#pragma GCC unroll 4
  for (int i = MAX_FOLDS - 1; i >= 0; i--) {
    if (i < fold->folds)
      total = NAME(combine)(type, total, (vector)permute((ext_u32v)total, fold->moves_down[i]));
  }
  return total;
}

/* A fast path for narrow rows. The sequences between a task's first and last lie wholly within it,
 * so they need none of the tests for crossing. This pools them from `sequence` on, and returns the
 * first that it did not pool. */
EXT_INLINE int64_t NAME(pool_narrow)(ext_dtype dtype, pool_kind type, const pool_task *task,
                                     const folding *fold, int64_t sequence) {
  const pool_slot slot = *task->slot;
  const vector pad = splat(task->job->pad_value);
  const size_t bytes = (size_t)(task->columns * SIZE_OF(dtype));
  char *y = task->y + sequence * task->y_stride, empty[MAX_VECTOR_BYTES], result[MAX_VECTOR_BYTES];
  store(empty, dtype, 0, LANES, pad);
  for (int64_t begin = offset_at(&slot, sequence), end; sequence < task->last_sequence;
       sequence++, begin = end, y += task->y_stride) {
    end = offset_at(&slot, sequence + 1);
    __builtin_prefetch(y + Y_ROWS_AHEAD * task->y_stride);
    if (begin == end) {
      copy_short(y, empty, bytes);
      continue;
    }
    if (end > fold->vector_safe_rows) break;
    vector total = NAME(reduce_narrow)(dtype, type, task, fold, begin, end);
    if (type == POOL_SUM && slot.type != POOL_SUM)
      total /= (real)divisor_of(slot.type, end - begin);
    store(result, dtype, 0, LANES, total);
    copy_short(y, result, bytes);
  }
  return sequence;
}

/* The same fast path for looked-up rows that are exactly `count` vectors wide. It stops at a
 * sequence that is empty or longer than one block. */
EXT_INLINE int64_t NAME(pool_lookups)(ext_dtype dtype, pool_kind type, const pool_task *task,
                                      int count, int64_t sequence) {
  const pool_slot *slot = task->slot;
  for (int64_t begin = offset_at(slot, sequence), end; sequence < task->last_sequence;
       sequence++, begin = end) {
    end = offset_at(slot, sequence + 1);
    if (begin == end || end - begin > LOOKUP_BLOCK_ROWS) break;
    vector results[MAX_BLOCK_VECTORS];
    NAME(block) block = {slot, begin, end, 0, true, results};
    NAME(reduce_columns)(dtype, type, true, task, &block, count, LANES, count * LANES);
    prefetch_y(task, sequence);
    const real divisor = (real)divisor_of(slot->type, end - begin);
    NAME(store_results)(dtype,
                        (NAME(destination)){task->y + sequence * task->y_stride, false, divisor},
                        count * LANES, results);
  }
  return sequence;
}

/* The first pass, for one task. `type` is POOL_SUM, POOL_MAX or POOL_MIN. */
EXT_INLINE void NAME(pool)(ext_dtype dtype, pool_kind type, bool looks_up, const pool_task *given) {
  /* Local copies, which the compiler can keep in registers because no store can alias them. */
  const pool_slot slot = *given->slot;
  pool_task copy = *given, *task = &copy;
  copy.slot = &slot;
  const folding fold = plan_folding(task, LANES);
  vector results[MAX_COLUMNS / LANES];
  for (int64_t sequence = task->first_sequence; sequence <= task->last_sequence; sequence++) {
    if (!looks_up && sequence > task->first_sequence && slot.stride <= LANES &&
        slot.type < POOL_FIRST)
      sequence = NAME(pool_narrow)(dtype, type, task, &fold, sequence);
    if (looks_up && sequence > task->first_sequence && slot.type < POOL_FIRST) {
      if (task->columns == 4 * LANES) sequence = NAME(pool_lookups)(dtype, type, task, 4, sequence);
      if (task->columns == 2 * LANES) sequence = NAME(pool_lookups)(dtype, type, task, 2, sequence);
      if (task->columns == LANES) sequence = NAME(pool_lookups)(dtype, type, task, 1, sequence);
    }
    int64_t begin = offset_at(&slot, sequence), end = offset_at(&slot, sequence + 1),
            length = end - begin;
    void *partial;
    if (!claim_rows(task, sequence, &begin, &end, &partial)) continue;
    char *y = task->y + sequence * task->y_stride;
    prefetch_y(task, sequence);
    if (length > 0 && slot.type >= POOL_FIRST) {
      begin = slot.type == POOL_FIRST ? begin : end - 1;
      end = begin + 1;
      if (!slot.weights) {
        memcpy(y, row_at(looks_up, &slot, task, begin), (size_t)(task->columns * SIZE_OF(dtype)));
        continue;
      }
    }
    if (length == 0) {
      for (int64_t v = 0; v * LANES < task->columns; v++) results[v] = splat(task->job->pad_value);
    } else if (!looks_up && end <= fold.vector_safe_rows) {
      results[0] = NAME(reduce_narrow)(dtype, type, task, &fold, begin, end);
    } else {
      NAME(reduce_wide)(dtype, type, looks_up, &slot, task, begin, end, results);
    }
    const real divisor = (real)divisor_of(slot.type, ext_max(length, 1));
    NAME(store_results)(dtype, (NAME(destination)){partial ? partial : y, partial != NULL, divisor},
                        task->columns, results);
  }
}

/* The second pass; see task_combiner. */
static void NAME(combine_partials)(const pool_task *task, int64_t count) {
  const pool_slot *slot = task->slot;
  int64_t length = offset_at(slot, task->last_sequence + 1) - offset_at(slot, task->last_sequence);
  for (int64_t c = 0; c < task->columns; c += LANES) {
    int64_t lanes = task->columns - c;
    /* Pairwise summation, whose error grows only with the logarithm of the count. `levels` is a
     * stack of sums of 2^k partial results, and two of one size merge as in a binary counter. */
    vector levels[64], total = {0};
    int depth = 0;
    for (int64_t i = 0; i < count; i++) {
      total = load(nth_partial_result(task, i), REAL_DTYPE, c, lanes);
      for (int64_t done = i; depth > 0 && (done & 1 || i + 1 == count); done >>= 1)
        total = NAME(combine)(slot->type, levels[--depth], total);
      levels[depth++] = total;
    }
    store(task->y + task->last_sequence * task->y_stride, task->job->dtype, c, lanes,
          total / (real)divisor_of(slot->type, length));
  }
}

#undef real
#undef vector
#undef REAL_DTYPE
