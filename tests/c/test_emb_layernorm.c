/* emb_layernorm from C, against a plain reference, and its refusals. */
#include "support.h"

static const double eps = 1e-5;

/* Ids with fewer entries than there are tokens repeat, as position ids do. */
static void expect_reference(const ext_tensor *y, int count, ext_tensor *const *ids,
                             ext_tensor *const *tables, const ext_tensor *scale,
                             const ext_tensor *bias) {
  int64_t size = ext_tensor_size(y), hidden = ext_tensor_size(scale);
  double *wanted = zeroed(size, sizeof *wanted);
  for (int k = 0; k < count; k++) {
    const double *rows = values_of(ids[k]), *table = values_of(tables[k]);
    for (int64_t i = 0; i < size; i++)
      wanted[i] += table[(int64_t)rows[i / hidden % ext_tensor_size(ids[k])] * hidden + i % hidden];
  }
  const double *scales = values_of(scale), *biases = values_of(bias);
  for (double *v = wanted; v < wanted + size; v += hidden) {
    double mean = 0, variance = 0;
    for (int64_t h = 0; h < hidden; h++) mean += v[h] / (double)hidden;
    for (int64_t h = 0; h < hidden; h++) variance += (v[h] - mean) * (v[h] - mean) / (double)hidden;
    for (int64_t h = 0; h < hidden; h++)
      v[h] = scales[h] * (v[h] - mean) / sqrt(variance + eps) + biases[h];
  }
  ck_assert_int_eq(ext_tensor_dtype(y), ext_tensor_dtype(tables[0]));
  EXPECT(compare_values(y, size, wanted, tolerance_of(ext_tensor_dtype(y))));
}

static const int64_t hidden_sizes[] = {1, 7, 64, 384, 1001, 4096, 20008};

TEST_EACH(three_tables_match_the_reference_at_any_width,
          COUNT(hidden_sizes) * COUNT(float_dtypes)) {
  enum { B = 3, S = 5 };
  int64_t hidden = hidden_sizes[_i % COUNT(hidden_sizes)];
  ext_dtype dtype = float_dtypes[_i / COUNT(hidden_sizes)];
  ext_tensor *ids[] = {noise(EXT_INT64, SHAPE(B, S), 0, 11), counting(EXT_INT32, SHAPE(1, S)),
                       noise(EXT_INT32, SHAPE(B, S, 1), 0, 2)};
  ext_tensor *tables[] = {noise(dtype, SHAPE(11, hidden), -1, 1),
                          noise(dtype, SHAPE(S, hidden), -1, 1),
                          noise(dtype, SHAPE(2, hidden), -1, 1)};
  ext_tensor *scale = noise(_i % 2 ? dtype : EXT_FLOAT32, SHAPE(hidden), 0.5, 2),
             *bias = noise(_i % 3 ? dtype : EXT_FLOAT32, SHAPE(hidden), -1, 1);
  ext_tensor *y = keep(ext_emb_layernorm(3, ids, tables, scale, bias, eps));
  EXPECT_SHAPE(y, B, S, hidden);
  expect_reference(y, 3, ids, tables, scale, bias);
}

TEST(there_may_be_up_to_64_tables) {
  enum { LIMIT = 64, TOKENS = 9, HIDDEN = 40 };
  ext_tensor *ids[LIMIT + 1], *tables[LIMIT + 1], *row = noise(EXT_FLOAT32, SHAPE(HIDDEN), -1, 1);
  for (int k = 0; k <= LIMIT; k++) {
    ids[k] = noise(EXT_INT32, SHAPE(TOKENS), 0, k + 1);
    tables[k] = noise(EXT_FLOAT32, SHAPE(k + 1, HIDDEN), -1, 1);
  }
  ext_tensor *y = keep(ext_emb_layernorm(LIMIT, ids, tables, row, row, eps));
  EXPECT_SHAPE(y, TOKENS, HIDDEN);
  expect_reference(y, LIMIT, ids, tables, row, row);
  EXPECT_NULL(ext_emb_layernorm(LIMIT + 1, ids, tables, row, row, eps), EXT_INVALID_ARGUMENT, "65",
              "64");
}

TEST(strided_ids_and_tables_fill_a_given_output) {
  ext_tensor *ids = transposed(noise(EXT_INT64, SHAPE(300, 4), 0, 50)),
             *table = transposed(noise(EXT_FLOAT32, SHAPE(96, 50), -1, 1));
  ext_tensor *row = noise(EXT_FLOAT32, SHAPE(96), -1, 1),
             *out = blank(EXT_FLOAT32, SHAPE(4, 300, 96));
  EXPECT_OK(ext_emb_layernorm_into(out, 1, &ids, &table, row, row, eps));
  expect_reference(out, 1, &ids, &table, row, row);
}

TEST(the_variance_is_taken_about_the_mean) {
  /* In float32 the squares of these differ by less than they are rounded. */
  ext_tensor *table = from_values(EXT_FLOAT32, SHAPE(1, 4), REALS(65535, 65537, 65535, 65537));
  ext_tensor *ids = VECTOR(EXT_INT32, 0), *ones = filled(EXT_FLOAT32, SHAPE(4), 1);
  EXPECT(compare_values(keep(ext_emb_layernorm(1, &ids, &table, ones, ones, 0)), 4,
                        REALS(0, 2, 0, 2), 1e-6));
}

TEST(there_may_be_no_tokens) {
  ext_tensor *ids = counting(EXT_INT32, SHAPE(2, 0)), *table = counting(EXT_FLOAT32, SHAPE(3, 4)),
             *row = counting(EXT_FLOAT32, SHAPE(4));
  ext_tensor *y = keep(ext_emb_layernorm(1, &ids, &table, row, row, eps));
  EXPECT_SHAPE(y, 2, 0, 4);
}

static const struct {
  double id;
  const char *words;
} bad_ids[] = {{5, "holds 5 at"}, {-1, "holds -1 at"}, {0x1p32, "holds 4294967296 at"}};

TEST_EACH(a_bad_id_is_reported_with_its_position_and_table, COUNT(bad_ids)) {
  ext_tensor *ids[] = {filled(EXT_INT32, SHAPE(2, 3), 8),
                       from_values(EXT_INT64, SHAPE(2, 3), REALS(0, 1, 2, 3, 4, bad_ids[_i].id))};
  ext_tensor *tables[] = {counting(EXT_FLOAT32, SHAPE(9, 4)), counting(EXT_FLOAT32, SHAPE(5, 4))},
             *row = counting(EXT_FLOAT32, SHAPE(4));
  EXPECT_BAD_VALUE(ext_emb_layernorm(2, ids, tables, row, row, eps), EXT_OUT_OF_RANGE,
                   "emb_layernorm: ids[1] ", bad_ids[_i].words, "(1, 2), but tables[1] has 5 rows");
}

TEST(a_refusal_names_the_argument_and_its_value) {
  const ext_status invalid = EXT_INVALID_ARGUMENT;
  ext_tensor *id = counting(EXT_INT32, SHAPE(2)), *table = counting(EXT_FLOAT32, SHAPE(3, 4)),
             *row = counting(EXT_FLOAT32, SHAPE(4));
  ext_tensor *ids[] = {id, id}, *tables[] = {table, table};
  EXPECT_NULL(
      ext_emb_layernorm(2, ids, TENSORS(table, counting(EXT_FLOAT32, SHAPE(3, 5))), row, row, eps),
      invalid, "emb_layernorm: tables[1] has shape [3, 5]", "H is 4 in tables[0]");
  EXPECT_NULL(
      ext_emb_layernorm(2, TENSORS(id, counting(EXT_INT32, SHAPE(3))), tables, row, row, eps),
      invalid, "ids[0] has shape [2]", "ids[1] has shape [3]");
  EXPECT_NULL(
      ext_emb_layernorm(1, TENSORS(counting(EXT_INT32, SHAPE(1, 1, 2))), tables, row, row, eps),
      invalid, "ids[0] has shape [1, 1, 2]");
  EXPECT_NULL(ext_emb_layernorm(2, ids, tables, row, VECTOR(EXT_FLOAT32, 0), eps), invalid,
              "bias has shape [1]");
  EXPECT_NULL(ext_emb_layernorm(2, ids, tables, row, row, -1), invalid, "eps is -1");
  EXPECT_NULL(ext_emb_layernorm(0, ids, tables, row, row, eps), invalid, "ids has 0 entries");
  EXPECT_NULL(ext_emb_layernorm(2, ids, NULL, row, row, eps), invalid, "tables is NULL");
  EXPECT_NULL(ext_emb_layernorm(1, &row, tables, row, row, eps), EXT_WRONG_TYPE,
              "ids[0] is float32");
  EXPECT_NULL(ext_emb_layernorm(2, ids, tables, counting(EXT_FLOAT16, SHAPE(4)), row, eps),
              EXT_WRONG_TYPE, "scale is float16");
}
