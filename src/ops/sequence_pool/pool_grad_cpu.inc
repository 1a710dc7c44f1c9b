/* The loops of the pools' gradients on the CPU. pool_grad_cpu.c has the method, and includes this
 * once for each computing type; see generic_cpu.h. */

/* The gradient of sum, average and sqrt, which is the same for all rows of a sequence. */
EXT_INLINE void NAME(broadcast_gradient)(ext_dtype dtype, const pool_task *given) {
  const pool_task copy = *given, *task = &copy; /* a copy, which no store can alias */
  const pool_slot slot = *task->slot;
  const int64_t columns = task->columns, rows_per_vector = LANES / slot.width;
  /* For narrow rows: the permutation that repeats one row across a vector. */
  const ext_u32v repeating = word_indices() % (uint32_t)(columns * (EXT_F32_LANES / LANES));
  for (int64_t sequence = task->first_sequence; sequence <= task->last_sequence; sequence++) {
    int64_t begin = offset_at(&slot, sequence), end = offset_at(&slot, sequence + 1);
    prefetch_y(task, sequence);
    if (begin == end) continue;
    real gradient_row[MAX_COLUMNS], divisor = (real)divisor_of(slot.type, end - begin);
    vector value;
    int64_t c = 0, row = ext_max(begin, task->start_row), stop = ext_min(end, task->stop_row);
    do {
      value = load(y_grad_row(task, sequence), dtype, c, columns - c);
      if (slot.type != POOL_SUM) value /= divisor;
      store(gradient_row, dtype, c, LANES, value);
    } while ((c += LANES) < columns);
    if (rows_per_vector == 0) {
      repeat_row(task->x_grad + row * task->x_grad_stride, task->x_grad_stride, stop - row,
                 (char *)gradient_row, (size_t)(columns * SIZE_OF(dtype)));
      continue;
    }
    /* A whole vector is far cheaper to store than part of one. It may spill into later rows of this
     * task, which are written afterwards. */
    value = (vector)permute((ext_u32v)value, repeating);
    for (; row < stop; row += rows_per_vector)
      store(task->x_grad, dtype, row * columns, (task->stop_row - row) * columns, value);
  }
}

/* For each column, the greatest value so far and its row. A min is found as the max of the negated
 * values. Rows count from the task's first, and are held as reals so that one mask selects both a
 * value and its row. */
typedef struct NAME(running_argmax) {
  real values[MAX_COLUMNS], rows[MAX_COLUMNS];
} NAME(running_argmax);

/* One column of that, as a partial result. */
typedef struct NAME(partial_argmax) {
  real value, row;
} NAME(partial_argmax);

/* A mask of the lanes in which the earlier value remains the max. Of equal values the first counts,
 * and so does the first NaN. */
EXT_INLINE ext_u32v NAME(keeps_earlier)(vector earlier, vector later) {
  return (ext_u32v)((later <= earlier) | (earlier != earlier));
}

/* Updates `best` with `rows` rows from `row` on, for `count` vectors from column `c` on. Only
 * `lanes` lanes of each are read. With `first`, it starts `best` afresh. */
EXT_INLINE void NAME(compare_block)(ext_dtype dtype, const pool_task *task,
                                    NAME(running_argmax) * best, int64_t row, int64_t rows,
                                    bool first, int64_t c, int count, int64_t lanes) {
  const pool_slot *slot = task->slot;
  const int64_t size = SIZE_OF(dtype), x_grad_stride = task->x_grad_stride;
  const char *x_grad = task->x_grad + (row + BLOCK_ROWS) * x_grad_stride + c * size;
  const real sign = task->slot->type == POOL_MIN ? -1 : 1;
  vector values[BLOCK_VECTORS], best_rows[BLOCK_VECTORS],
      current_row = (real)(row - task->start_row) + (vector){0};
  for (int v = 0; v < count; v++) {
    values[v] =
        first ? -INFINITY + (vector){0} : load(best->values, REAL_DTYPE, c + v * LANES, LANES);
    best_rows[v] = first ? current_row : load(best->rows, REAL_DTYPE, c + v * LANES, LANES);
  }
  for (int64_t i = 0; i < rows; i++, current_row += 1) {
    const char *x = row_at(slot->ids, slot, task, row + i) + c * size;
    const char *ahead = row_ahead(slot->ids, slot, task, row + i) + c * size;
    const real factor = slot->weights ? sign * REAL_AT(slot->weights, dtype, row + i) : sign;
    for (int64_t byte = 0; byte < count * LANES * size; byte += CACHE_LINE_BYTES) {
      __builtin_prefetch(ahead + byte);
      __builtin_prefetch(x_grad + i * x_grad_stride + byte, 1);
    }
    for (int v = 0; v < count; v++) {
      vector next = load(x, dtype, v * LANES, lanes) * factor;
      ext_u32v keeps_earlier = NAME(keeps_earlier)(values[v], next);
      values[v] = EXT_VECTOR_SELECT(keeps_earlier, values[v], next);
      best_rows[v] = EXT_VECTOR_SELECT(keeps_earlier, best_rows[v], current_row);
    }
  }
  for (int v = 0; v < count; v++) {
    store(best->values, REAL_DTYPE, c + v * LANES, LANES, values[v]);
    store(best->rows, REAL_DTYPE, c + v * LANES, LANES, best_rows[v]);
  }
}

/* Finds the argmax of rows `begin` up to `end`, and zeroes those rows of x_grad. */
EXT_INLINE void NAME(compare_wide)(ext_dtype dtype, const pool_task *task,
                                   NAME(running_argmax) * best, int64_t begin, int64_t end) {
  const int64_t columns = task->columns;
  int64_t row = begin;
  do {
    int64_t rows = ext_min(BLOCK_ROWS, end - row), c = 0;
    bool first = row == begin;
    for (; c + BLOCK_VECTORS * LANES <= columns; c += BLOCK_VECTORS * LANES)
      NAME(compare_block)(dtype, task, best, row, rows, first, c, BLOCK_VECTORS, LANES);
    for (; c + LANES <= columns; c += LANES)
      NAME(compare_block)(dtype, task, best, row, rows, first, c, 1, LANES);
    if (c < columns) NAME(compare_block)(dtype, task, best, row, rows, first, c, 1, columns - c);
    zero_rows(task, row, row + rows);
  } while ((row += BLOCK_ROWS) < end);
}

/* The same with several rows to a vector; see narrow_rows.h. */
EXT_INLINE void NAME(compare_narrow)(ext_dtype dtype, const pool_task *task, const folding *fold,
                                     NAME(running_argmax) * best, int64_t begin, int64_t end) {
  const real sign = task->slot->type == POOL_MIN ? -1 : 1;
  const int64_t rows = 1 << fold->folds, columns = task->columns;
  const vector least = -INFINITY + (vector){0};
  vector values = least, current_row = (real)(begin - task->start_row) + (vector){0},
         best_rows = current_row;
  for (int64_t row = begin; row < end; row += rows, current_row += (real)rows) {
    const char *x = task->x + row * task->x_stride;
    __builtin_prefetch(x + task->rows_ahead * task->x_stride);
    __builtin_prefetch(task->x_grad + (row + task->rows_ahead) * task->x_grad_stride, 1);
    vector next = load(x, dtype, 0, LANES) * sign;
    next = EXT_VECTOR_SELECT(mask_of_first_rows(fold, ext_min(end - row, rows)), next, least);
    ext_u32v keeps_earlier = NAME(keeps_earlier)(values, next);
    values = EXT_VECTOR_SELECT(keeps_earlier, values, next);
    best_rows = EXT_VECTOR_SELECT(keeps_earlier, best_rows, current_row);
    /* Zeros may spill into the rows that this task has yet to write. */
    store(task->x_grad, dtype, row * columns, (ext_max(end, task->stop_row) - row) * columns,
          (vector){0});
  }
#pragma GCC unroll 4
  for (int i = MAX_FOLDS - 1; i >= 0; i--) {
    if (i >= fold->folds) continue;
    vector others = (vector)permute((ext_u32v)values, fold->moves_down[i]);
    vector their_rows = (vector)permute((ext_u32v)best_rows, fold->moves_down[i]) + (real)(1 << i);
    ext_u32v keeps_earlier =
        EXT_VECTOR_SELECT(best_rows < their_rows, NAME(keeps_earlier)(values, others),
                          ~NAME(keeps_earlier)(others, values));
    values = EXT_VECTOR_SELECT(keeps_earlier, values, others);
    best_rows = EXT_VECTOR_SELECT(keeps_earlier, best_rows, their_rows);
  }
  store(best->values, REAL_DTYPE, 0, LANES, values);
  store(best->rows, REAL_DTYPE, 0, LANES, best_rows);
}

/* The gradient of max and min. */
EXT_INLINE void NAME(scatter_to_argmax)(ext_dtype dtype, const pool_task *given) {
  const pool_task copy = *given, *task = &copy; /* a copy, which no store can alias */
  const pool_slot slot = *task->slot;
  const folding fold = plan_folding(task, LANES);
  const int64_t size = SIZE_OF(dtype);
  for (int64_t sequence = task->first_sequence; sequence <= task->last_sequence; sequence++) {
    int64_t begin = offset_at(&slot, sequence), end = offset_at(&slot, sequence + 1);
    void *partial;
    prefetch_y(task, sequence);
    if (begin == end || !claim_rows(task, sequence, &begin, &end, &partial)) continue;
    NAME(running_argmax) best;
    if (end <= fold.vector_safe_rows) {
      NAME(compare_narrow)(dtype, task, &fold, &best, begin, end);
    } else {
      NAME(compare_wide)(dtype, task, &best, begin, end);
    }
    if (partial) {
      for (int64_t c = 0; c < task->columns; c++)
        ((NAME(partial_argmax) *)partial)[c] = (NAME(partial_argmax)){best.values[c], best.rows[c]};
      continue;
    }
    for (int64_t c = 0; c < task->columns; c++) {
      memcpy(
          task->x_grad + (task->start_row + (int64_t)best.rows[c]) * task->x_grad_stride + c * size,
          y_grad_row(task, sequence) + c * size, (size_t)size);
    }
  }
}

EXT_INLINE void NAME(write_task)(ext_dtype dtype, const pool_task *task) {
  is_max_or_min(task->slot->type) ? NAME(scatter_to_argmax)(dtype, task)
                                  : NAME(broadcast_gradient)(dtype, task);
}

/* The second pass, for max and min; see task_combiner. */
static void NAME(combine_partials)(const pool_task *task, int64_t count) {
  real values[MAX_COLUMNS];
  int64_t rows[MAX_COLUMNS];
  for (int64_t i = 0; i < count; i++) {
    const NAME(partial_argmax) *partial = nth_partial_result(task, i);
    int64_t start = i ? task->stop_row + (i - 1) * task->partition_items : task->start_row;
    for (int64_t c = 0; c < task->columns; c++) {
      if (i > 0 && (partial[c].value <= values[c] || isnan(values[c]))) continue;
      values[c] = partial[c].value;
      rows[c] = start + (int64_t)partial[c].row;
    }
  }
  for (int64_t c = 0; c < task->columns; c++) {
    memcpy(task->x_grad + rows[c] * task->x_grad_stride + c * task->element_bytes,
           y_grad_row(task, task->last_sequence) + c * task->element_bytes,
           (size_t)task->element_bytes);
  }
}

#undef real
#undef vector
#undef REAL_DTYPE
