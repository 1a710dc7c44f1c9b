/* The loops of sum_cpu.c, which includes this once for each computing type; see generic_cpu.h. */

/* Sets `count` vectors of a piece's sum, from column `c` on. Only `lanes` lanes of each are
 * read. */
EXT_INLINE void NAME(add_columns)(ext_dtype dtype, const table_grad *grad, const scaled_rows *terms,
                                  const segment_piece *piece, int64_t c, int count, int64_t lanes) {
  const int64_t row_bytes = piece->table->width * SIZE_OF(dtype);
  vector sums[BLOCK_VECTORS] = {{0}};
  for (int64_t i = piece->begin; i < piece->end; i++) {
    const scaled_row term = term_at(grad, terms, i, row_bytes);
    const char *ahead = term_at(grad, terms, i + KEYS_AHEAD, row_bytes).row;
    if (terms->rows && c == 0)
      __builtin_prefetch(&terms->rows[entry_at(grad, i + 2 * (int64_t)KEYS_AHEAD)]);
    for (int64_t byte = 0; byte < count * LANES * SIZE_OF(dtype); byte += CACHE_LINE_BYTES)
      __builtin_prefetch(ahead + c * SIZE_OF(dtype) + byte);
    for (int v = 0; v < count; v++)
      sums[v] += load(term.row, dtype, c + v * LANES, lanes) * (real)term.factor;
  }
  memcpy((real *)piece->sum + c, sums, (size_t)count * sizeof *sums);
}

/* The terms_adder for scaled_rows. */
EXT_INLINE void NAME(add_rows)(ext_dtype dtype, const table_grad *grad, const scaled_rows *terms,
                               const segment_piece *piece) {
  const int64_t width = piece->table->width;
  int64_t c = 0;
  for (; c + BLOCK_VECTORS * LANES <= width; c += BLOCK_VECTORS * LANES)
    NAME(add_columns)(dtype, grad, terms, piece, c, BLOCK_VECTORS, LANES);
  for (; c < width; c += LANES) NAME(add_columns)(dtype, grad, terms, piece, c, 1, width - c);
}

/* Converts a sum to the table's dtype, and stores it as a row of the gradient. */
EXT_INLINE void NAME(store_row)(ext_dtype dtype, const summed_table *table, int64_t row,
                                const void *sum) {
  const int64_t width = table->width;
  char *to = (char *)table->gradient + row * width * SIZE_OF(dtype);
  int64_t c = 0;
  for (; c + LANES <= width; c += LANES)
    store(to, dtype, c, LANES, load(sum, REAL_DTYPE, c, LANES));
  if (c < width) store(to, dtype, c, width - c, load(sum, REAL_DTYPE, c, LANES));
}

/* Adds up a list of partial sums. It works in double, since there is no limit to their number. */
static void NAME(combine_row)(const table_grad *grad, const partial_list *list) {
  for (int64_t begin = 0; begin < list->table->width; begin += ROW_ALIGNMENT) {
    double sums[ROW_ALIGNMENT] = {0};
    const int64_t count = ext_min(ROW_ALIGNMENT, list->table->width - begin);
    for (int64_t i = 0; i < list->count; i++) {
      const real *partial = (const real *)grad->partials + nth_partial(list, i) + begin;
      for (int64_t c = 0; c < count; c++) sums[c] += partial[c];
    }
    for (int64_t c = 0; c < count; c++) store_combined(list, begin + c, sums[c]);
  }
}

#undef real
#undef vector
#undef REAL_DTYPE
