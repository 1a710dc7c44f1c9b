/* The loops of terms_cpu.c, which includes this once for each computing type; see generic_cpu.h.
 * emb_layernorm.h has the formulas. */

/* One token's inputs, and the sums that it adds to. These are local copies, which the compiler can
 * keep in registers because no store can alias them. */
typedef struct NAME(token_operands) {
  const void *y_grad, *scale, *const *rows;
  const char *ahead[2]; /* to prefetch: a later token's y_grad, and its row of one table */
  int tables;
  real record[RECORD_SIZE];
  vector *sum, *scale_sum, *bias_sum, *small_table_sum;
} NAME(token_operands);

/* Adds a token's term for `count` vectors, from column `c` on. Only `lanes` lanes of each are read.
 * With `is_first` it sets the sum instead. */
EXT_INLINE void NAME(add_vectors)(ext_dtype dtype, bool is_first, bool has_extras,
                                  const NAME(token_operands) * operands, int64_t c, int count,
                                  int64_t lanes) {
  for (int64_t byte = 0; byte < count * LANES * SIZE_OF(dtype); byte += CACHE_LINE_BYTES) {
    for (int i = 0; i < 2; i++) __builtin_prefetch(operands->ahead[i] + c * SIZE_OF(dtype) + byte);
  }
  vector sums[STEP_VECTORS];
  for (int v = 0; v < count; v++) sums[v] = load(operands->rows[0], dtype, c + v * LANES, lanes);
  for (int k = 1; k < operands->tables; k++) {
    for (int v = 0; v < count; v++) sums[v] += load(operands->rows[k], dtype, c + v * LANES, lanes);
  }
  const real *record = operands->record;
  const vector factor = splat(record[RECORD_FACTOR]);
#pragma GCC unroll 4
  for (int64_t v = 0; v < count; v++) {
    const size_t at = (size_t)c / LANES + (size_t)v;
    const vector d = sums[v] - record[RECORD_CENTRE],
                 y_grad = load(operands->y_grad, dtype, c + v * LANES, lanes);
    const vector g = y_grad * load(operands->scale, REAL_DTYPE, c + v * LANES, lanes);
    const vector unscaled = multiply_add(d, splat(record[RECORD_SLOPE]), g + record[RECORD_OFFSET]);
    operands->sum[at] =
        is_first ? unscaled * factor : multiply_add(unscaled, factor, operands->sum[at]);
    if (!has_extras) continue;
    const vector x = multiply_add(d, factor, splat(record[RECORD_SHIFT]));
    operands->scale_sum[at] = multiply_add(y_grad, x, operands->scale_sum[at]);
    operands->bias_sum[at] += y_grad;
    operands->small_table_sum[at] = multiply_add(unscaled, factor, operands->small_table_sum[at]);
  }
}

EXT_INLINE void NAME(add_token)(ext_dtype dtype, bool is_first, bool has_extras,
                                const NAME(token_operands) * operands, int64_t width) {
  int64_t c = 0;
  for (; c + STEP_VECTORS * LANES <= width; c += STEP_VECTORS * LANES)
    NAME(add_vectors)(dtype, is_first, has_extras, operands, c, STEP_VECTORS, LANES);
  for (; c < width; c += LANES)
    NAME(add_vectors)(dtype, is_first, has_extras, operands, c, 1, width - c);
}

/* Adds up the terms of a piece of a segment. */
EXT_INLINE void NAME(add_tokens)(ext_dtype dtype, const table_grad *grad, const token_terms *terms,
                                 const segment_piece *piece) {
  const int64_t width = piece->table->width, pitch = piece->table->pitch / LANES;
  const int tables = terms->gather.count, largest = prefetched_table(terms);
  const real *records = terms->records;
  const char *y_grad = terms->y_grad;
  vector *extras = piece->extras;
  for (int64_t i = piece->begin; i < piece->end; i++) {
    const int64_t token = entry_at(grad, i), later = entry_at(grad, i + TOKENS_AHEAD);
    if (i % BATCH_TOKENS == 0)
      prefetch_batch(grad, terms, i, width * SIZE_OF(dtype), RECORD_SIZE * sizeof(real));
    const void *rows[EXT_GATHER_MAX_TABLES];
    memcpy(rows, terms->rows_of_tokens[token].rows, sizeof terms->rows_of_tokens->rows);
    for (int k = LISTED_TABLES; k < tables; k++)
      rows[k] = find_unlisted_row(terms, k, (uint64_t)token);
    NAME(token_operands)
    operands = {.y_grad = y_grad + token * width * SIZE_OF(dtype),
                .scale = terms->scale,
                .rows = rows,
                .ahead = {y_grad + later * width * SIZE_OF(dtype),
                          terms->rows_of_tokens[later].rows[largest]},
                .tables = tables,
                .sum = piece->sum};
    memcpy(operands.record, records + token * RECORD_SIZE, sizeof operands.record);
    if (extras) {
      operands.scale_sum = extras + SCALE_SUM * pitch;
      operands.bias_sum = extras + BIAS_SUM * pitch;
      operands.small_table_sum =
          extras + (SMALL_TABLE_SUMS + terms->rows_of_tokens[token].small_row) * pitch;
      i == piece->begin ? NAME(add_token)(dtype, true, true, &operands, width)
                        : NAME(add_token)(dtype, false, true, &operands, width);
    } else {
      i == piece->begin ? NAME(add_token)(dtype, true, false, &operands, width)
                        : NAME(add_token)(dtype, false, false, &operands, width);
    }
  }
}

#undef real
#undef vector
#undef REAL_DTYPE
