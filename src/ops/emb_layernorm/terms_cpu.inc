/* Included once per computing type; see generic_cpu.h. */

/* One token on its way into a piece's sums. It holds copies, which no store can alias. */
typedef struct NAME(adding) {
  const void *y_grad, *scale, *const *rows;
  const char *ahead[2]; /* a later token's y_grad, and its row of the largest table */
  int tables;
  real record[RECORD_SIZE];
  vector *sum, *of_scale, *of_bias, *of_small;
} NAME(adding);

/* For `count` vectors of `lanes` columns, from `c` on. */
EXT_INLINE void NAME(add_vectors)(ext_dtype dtype, bool is_first, bool has_extras,
                                  const NAME(adding) * a, int64_t c, int count, int64_t lanes) {
  for (int64_t byte = 0; byte < count * LANES * SIZE_OF(dtype); byte += CACHE_LINE_BYTES) {
    for (int i = 0; i < 2; i++) __builtin_prefetch(a->ahead[i] + c * SIZE_OF(dtype) + byte);
  }
  vector sums[STEP_VECTORS];
  for (int v = 0; v < count; v++) sums[v] = load(a->rows[0], dtype, c + v * LANES, lanes);
  for (int k = 1; k < a->tables; k++) {
    for (int v = 0; v < count; v++) sums[v] += load(a->rows[k], dtype, c + v * LANES, lanes);
  }
  const real *r = a->record;
  const vector factor = splat(r[RECORD_FACTOR]);
#pragma GCC unroll 4
  for (int64_t v = 0; v < count; v++) {
    const size_t at = (size_t)c / LANES + (size_t)v;
    const vector d = sums[v] - r[RECORD_CENTRE],
                 y_grad = load(a->y_grad, dtype, c + v * LANES, lanes);
    const vector g = y_grad * load(a->scale, REAL_DTYPE, c + v * LANES, lanes);
    const vector unscaled = multiply_add(d, splat(r[RECORD_SLOPE]), g + r[RECORD_OFFSET]);
    a->sum[at] = is_first ? unscaled * factor : multiply_add(unscaled, factor, a->sum[at]);
    if (!has_extras) continue;
    const vector x = multiply_add(d, factor, splat(r[RECORD_SHIFT]));
    a->of_scale[at] = multiply_add(y_grad, x, a->of_scale[at]);
    a->of_bias[at] += y_grad;
    a->of_small[at] = multiply_add(unscaled, factor, a->of_small[at]);
  }
}

EXT_INLINE void NAME(add_token)(ext_dtype dtype, bool is_first, bool has_extras,
                                const NAME(adding) * a, int64_t width) {
  int64_t c = 0;
  for (; c + STEP_VECTORS * LANES <= width; c += STEP_VECTORS * LANES)
    NAME(add_vectors)(dtype, is_first, has_extras, a, c, STEP_VECTORS, LANES);
  for (; c < width; c += LANES) NAME(add_vectors)(dtype, is_first, has_extras, a, c, 1, width - c);
}

EXT_INLINE void NAME(add_tokens)(ext_dtype dtype, const table_grad *g, const token_terms *terms,
                                 const run_piece *piece) {
  const int64_t width = piece->table->width, pitch = piece->table->pitch / LANES;
  const int tables = terms->gather.count, largest = prefetched_table(terms);
  const real *records = terms->records;
  const char *y_grad = terms->y_grad;
  vector *extras = piece->extras;
  for (int64_t i = piece->begin; i < piece->end; i++) {
    const int64_t token = entry_at(g, i), later = entry_at(g, i + TOKENS_AHEAD);
    if (i % BATCH_TOKENS == 0)
      prefetch_batch(g, terms, i, width * SIZE_OF(dtype), RECORD_SIZE * sizeof(real));
    const void *rows[EXT_GATHER_MAX_TABLES];
    memcpy(rows, terms->picks[token].rows, sizeof terms->picks->rows);
    for (int k = PICKED_TABLES; k < tables; k++) rows[k] = unlisted_row(terms, k, (uint64_t)token);
    NAME(adding)
    a = {.y_grad = y_grad + token * width * SIZE_OF(dtype),
         .scale = terms->scale,
         .rows = rows,
         .ahead = {y_grad + later * width * SIZE_OF(dtype), terms->picks[later].rows[largest]},
         .tables = tables,
         .sum = piece->sum};
    memcpy(a.record, records + token * RECORD_SIZE, sizeof a.record);
    if (extras) {
      a.of_scale = extras + OF_SCALE * pitch;
      a.of_bias = extras + OF_BIAS * pitch;
      a.of_small = extras + (OF_SMALL_TABLE + terms->picks[token].small_row) * pitch;
      i == piece->begin ? NAME(add_token)(dtype, true, true, &a, width)
                        : NAME(add_token)(dtype, false, true, &a, width);
    } else {
      i == piece->begin ? NAME(add_token)(dtype, true, false, &a, width)
                        : NAME(add_token)(dtype, false, false, &a, width);
    }
  }
}

#undef real
#undef vector
#undef REAL_DTYPE
