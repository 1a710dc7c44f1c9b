/* embedding_pool from C: own and shared tables, weights, and its refusals. */
#include "support.h"

/* Row r of the first table is {2r, 2r + 1}, and row r of the second is {r}. */
static ext_tensor *pairs(ext_dtype dtype) { return counting(dtype, SHAPE(5, 2)); }
static ext_tensor *singles(ext_dtype dtype) { return counting(dtype, SHAPE(9, 1)); }

TEST_EACH(each_slot_has_its_own_table_and_no_weights_by_default, COUNT(float_dtypes)) {
  const ext_dtype dtype = float_dtypes[_i];
  ext_tensor *ids[] = {VECTOR(EXT_INT64, 4, 0, 4, 1), VECTOR(EXT_INT32, 8, 3, 6)};
  ext_tensor *offsets[] = {VECTOR(EXT_INT32, 0, 3, 3, 4), VECTOR(EXT_INT64, 0, 1, 3, 3)};
  ext_tensor *y = keep(ext_embedding_pool(2, ids, offsets, 2, TENSORS(pairs(dtype), singles(dtype)),
                                          NULL, STRINGS("sum", "mean"), NULL, -1));
  ck_assert_int_eq(ext_tensor_dtype(y), dtype);
  EXPECT_SHAPE(y, 3, 3);
  EXPECT_VALUES(y, 16, 19, 8, -1, -1, 4.5, 2, 3, -1);
}

TEST(weighted_slots_share_a_table_and_fill_a_given_output) {
  ext_tensor *id = VECTOR(EXT_INT32, 4, 1), *offsets = VECTOR(EXT_INT32, 0, 2);
  ext_tensor *weight = VECTOR(EXT_FLOAT32, -1, 2), *out = blank(EXT_FLOAT32, SHAPE(1, 5));
  EXPECT_OK(ext_embedding_pool_into(out, 3, TENSORS(id, id, id), TENSORS(offsets, offsets, offsets),
                                    2, TENSORS(singles(EXT_FLOAT32), pairs(EXT_FLOAT32)),
                                    TENSORS(weight, weight, weight), STRINGS("max", "sum", "first"),
                                    INTS(1, 0, 1), 0));
  EXPECT_VALUES(out, 4, 6, -2, -8, -9);
}

TEST(a_slot_with_no_ids_may_share_a_table_whose_rows_overlap) {
  ext_tensor *table = keep(ext_tensor_view(VECTOR(EXT_FLOAT32, 3), SHAPE(4, 1), INTS(0, 1), 0));
  ext_tensor *none = keep(ext_tensor_wrap(here, EXT_INT32, SHAPE(0), (ext_memory){0}));
  ext_tensor *ids[] = {VECTOR(EXT_INT32, 3, 1), none};
  ext_tensor *offsets[] = {VECTOR(EXT_INT32, 0, 2), VECTOR(EXT_INT32, 0, 0)};
  ext_tensor *y = keep(
      ext_embedding_pool(2, ids, offsets, 1, &table, NULL, STRINGS("sum", "sum"), INTS(0, 0), -1));
  EXPECT_VALUES(y, 6, -1);
}

TEST(a_bad_id_is_reported_with_its_slot_and_table) {
  ext_tensor *id = VECTOR(EXT_INT64, 0, 5), *offsets = VECTOR(EXT_INT32, 0, 2);
  ext_tensor *tables[] = {pairs(EXT_FLOAT32), singles(EXT_FLOAT32)};
  EXPECT_BAD_VALUE(ext_embedding_pool(2, TENSORS(id, id), TENSORS(offsets, offsets), 2, tables,
                                      NULL, STRINGS("sum", "sum"), INTS(1, 0), 0),
                   EXT_OUT_OF_RANGE,
                   "embedding_pool: ids[1] holds 5 at 1, but tables[0] has 5 rows");
}

TEST(a_refused_lookup_names_the_argument_and_its_value) {
  const ext_status invalid = EXT_INVALID_ARGUMENT;
  ext_tensor *id = VECTOR(EXT_INT32, 0, 1), *offsets = VECTOR(EXT_INT32, 0, 2);
  ext_tensor *table = pairs(EXT_FLOAT32), *weight = VECTOR(EXT_FLOAT32, 1);
  ext_tensor *wide = blank(EXT_FLOAT32, SHAPE(1, 3));
  const char *sum = "sum";
  EXPECT_NULL(ext_embedding_pool(1, &id, &offsets, 2, TENSORS(table, table), NULL, &sum, NULL, 0),
              invalid, "embedding_pool: ids has 1 entries and tables has 2", "table_of");
  EXPECT_NULL(ext_embedding_pool(1, &id, &offsets, 1, &table, NULL, &sum, INTS(1), 0), invalid,
              "table_of[0] is 1");
  EXPECT_NULL(ext_embedding_pool(1, &id, &offsets, 1, &table, &weight, &sum, NULL, 0), invalid,
              "weights[0] has shape [1]");
  EXPECT_NULL(ext_embedding_pool(0, &id, &offsets, 1, &table, NULL, &sum, NULL, 0), invalid,
              "ids has 0 entries");
  EXPECT_NULL(ext_embedding_pool(1, &id, &offsets, 1, NULL, NULL, &sum, NULL, 0), invalid,
              "tables is NULL");
  EXPECT_NULL(ext_embedding_pool(1, &id, &offsets, 1, &table, NULL, NULL, NULL, 0), invalid,
              "pool_types is NULL");
  EXPECT_ERROR(ext_embedding_pool_into(NULL, 1, &id, &offsets, 1, &table, NULL, &sum, NULL, 0),
               invalid, "ext_embedding_pool_into", "NULL");
  EXPECT_ERROR(ext_embedding_pool_into(wide, 1, &id, &offsets, 1, &table, NULL, &sum, NULL, 0),
               invalid, "[1, 3]", "[1, 2]");
}
