/* Included once per computing type; see generic_cpu.h. */

/* One token on its way into a piece's sums. It holds copies, which no store can alias. */
typedef struct NAME(adding) {
  const token *token;
  const char *ahead[2]; /* a later token's y_grad, and its row of the largest table */
  const void *scale;
  bool has_float_scale, is_first;
  int tables;
  real record[RECORD_SIZE];
  vector *sum, *of_scale, *of_bias, *of_small; /* the last three are NULL with no extra sums */
} NAME(adding);

/* For `lanes` columns from `c` on. */
EXT_INLINE void NAME(add_vector)(ext_dtype dtype, const NAME(adding) * a, int64_t c,
                                 int64_t lanes) {
  const int64_t at = c / LANES;
  for (int i = 0; i < 2; i++) __builtin_prefetch(a->ahead[i] + c * SIZE_OF(dtype));
  vector v = load(a->token->rows[0], dtype, c, lanes);
  for (int k = 1; k < a->tables; k++) v += load(a->token->rows[k], dtype, c, lanes);
  const vector y_grad = load(a->token->y_grad, dtype, c, lanes), d = v - a->record[RECORD_CENTRE];
  const vector scale =
      a->has_float_scale ? load(a->scale, EXT_FLOAT32, c, lanes) : load(a->scale, dtype, c, lanes);
  const vector term = y_grad * scale * a->record[RECORD_FACTOR] +
                      (d * a->record[RECORD_SLOPE] + a->record[RECORD_OFFSET]);
  a->sum[at] = a->is_first ? term : a->sum[at] + term;
  if (!a->of_scale) return;
  a->of_scale[at] += y_grad * (d * a->record[RECORD_FACTOR] + a->record[RECORD_SHIFT]);
  a->of_bias[at] += y_grad;
  a->of_small[at] += term;
}

EXT_INLINE void NAME(add_tokens)(ext_dtype dtype, const table_grad *g, const token_terms *terms,
                                 const run_piece *piece) {
  const int64_t width = piece->table->width, pitch = piece->table->pitch / LANES;
  const real *records = terms->records;
  vector *extras = piece->extras;
  for (int64_t i = piece->begin; i < piece->end; i++) {
    token now, later;
    find_token(terms, SIZE_OF(dtype), entry_at(g, i), &now);
    find_token(terms, SIZE_OF(dtype), entry_at(g, i + TOKENS_AHEAD), &later);
    __builtin_prefetch(records + later.number * RECORD_SIZE);
    NAME(adding)
    a = {.token = &now,
         .ahead = {later.y_grad, later.rows[terms->gather.largest]},
         .scale = terms->scale,
         .has_float_scale = terms->scale_dtype == EXT_FLOAT32,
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
    for (; c + LANES <= width; c += LANES) NAME(add_vector)(dtype, &a, c, LANES);
    if (c < width) NAME(add_vector)(dtype, &a, c, width - c);
  }
}

#undef real
#undef vector
#undef REAL_DTYPE
