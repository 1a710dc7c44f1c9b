/* Included once per computing type; see generic_cpu.h. */

/* One token on its way into a piece's sums. It holds copies, which no store can alias. */
typedef struct NAME(adding) {
  const token *token;
  const char *ahead[2]; /* a later token's y_grad, and its row of the largest table */
  const void *scale;
  bool is_first;
  int tables;
  real record[RECORD_SIZE];
  vector *sum, *of_scale, *of_bias, *of_small; /* the last three are NULL with no extra sums */
} NAME(adding);

/* For `count` vectors of `lanes` columns, from `c` on. */
EXT_INLINE void NAME(add_vectors)(ext_dtype dtype, const NAME(adding) * a, int64_t c, int count,
                                  int64_t lanes) {
  for (int64_t byte = 0; byte < count * LANES * SIZE_OF(dtype); byte += LINE_BYTES) {
    for (int i = 0; i < 2; i++) __builtin_prefetch(a->ahead[i] + c * SIZE_OF(dtype) + byte);
  }
  vector d[STEP_VECTORS], y_grad[STEP_VECTORS], terms[STEP_VECTORS];
  for (int v = 0; v < count; v++) d[v] = load(a->token->rows[0], dtype, c + v * LANES, lanes);
  for (int k = 1; k < a->tables; k++) {
    for (int v = 0; v < count; v++) d[v] += load(a->token->rows[k], dtype, c + v * LANES, lanes);
  }
  const real *r = a->record;
  for (int64_t v = 0, at = c / LANES; v < count; v++, at++) {
    d[v] -= r[RECORD_CENTRE];
    y_grad[v] = load(a->token->y_grad, dtype, c + v * LANES, lanes);
    const vector g = y_grad[v] * load(a->scale, REAL_DTYPE, c + v * LANES, lanes);
    terms[v] = (g + r[RECORD_OFFSET] + d[v] * r[RECORD_SLOPE]) * r[RECORD_FACTOR];
    a->sum[at] = a->is_first ? terms[v] : a->sum[at] + terms[v];
  }
  for (int64_t v = 0, at = c / LANES; a->of_scale && v < count; v++, at++) {
    a->of_scale[at] += y_grad[v] * (d[v] * r[RECORD_FACTOR] + r[RECORD_SHIFT]);
    a->of_bias[at] += y_grad[v];
    a->of_small[at] += terms[v];
  }
}

EXT_INLINE void NAME(add_tokens)(ext_dtype dtype, const table_grad *g, const token_terms *terms,
                                 const run_piece *piece) {
  const int64_t width = piece->table->width, pitch = piece->table->pitch / LANES;
  const real *records = terms->records;
  vector *extras = piece->extras;
  for (int64_t i = piece->begin; i < piece->end; i++) {
    token now, later;
    prefetch_ids(&terms->gather, entry_at(g, i + 2 * (int64_t)TOKENS_AHEAD));
    find_token(terms, SIZE_OF(dtype), entry_at(g, i), &now);
    find_token(terms, SIZE_OF(dtype), entry_at(g, i + TOKENS_AHEAD), &later);
    __builtin_prefetch(records + later.number * RECORD_SIZE);
    NAME(adding)
    a = {.token = &now,
         .ahead = {later.y_grad, later.rows[terms->gather.largest]},
         .scale = terms->scale,
         .is_first = i == piece->begin,
         .tables = terms->gather.count,
         .sum = piece->sum};
    memcpy(a.record, records + now.number * RECORD_SIZE, sizeof a.record);
    if (extras) {
      a.of_scale = extras + OF_SCALE * pitch;
      a.of_bias = extras + OF_BIAS * pitch;
      a.of_small = extras + (OF_SMALL_TABLE + now.small_row) * pitch;
    }
    int64_t c = 0;
    for (; c + STEP_VECTORS * LANES <= width; c += STEP_VECTORS * LANES)
      NAME(add_vectors)(dtype, &a, c, STEP_VECTORS, LANES);
    for (; c < width; c += LANES) NAME(add_vectors)(dtype, &a, c, 1, width - c);
  }
}

#undef real
#undef vector
#undef REAL_DTYPE
