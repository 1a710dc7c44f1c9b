/* The limits that docs/reliability.md lists, with inputs that would be vast if they were copied. */
#include <ext_tensor/bound.h>
#include <sys/mman.h>

#include "attempts.h"

/* The call is refused, and has not asked for any memory by then. */
#define EXPECT_AT_ONCE(call, ...)                                                          \
  do {                                                                                     \
    ext_injector_arm(ONE_ALLOCATION, 0);                                                   \
    bool is_refused = !(call), has_allocated = ext_injector_disarm();                      \
    EXPECT(compare_failure(is_refused, EXT_INVALID_ARGUMENT, STRINGS(__VA_ARGS__, NULL))); \
    ck_assert(!has_allocated);                                                             \
  } while (0)

static const int64_t vast = INT64_C(1) << 40;

static ext_tensor *repeated(ext_dtype dtype, int ndim, const int64_t *shape) {
  static const int64_t zeros[EXT_MAX_NDIM];
  return keep(ext_tensor_view(VECTOR(dtype, 0), ndim, shape, zeros, 0));
}

TEST(the_rank_is_at_most_32) {
  int64_t ones[EXT_MAX_NDIM + 1];
  for (int d = 0; d < COUNT(ones); d++) ones[d] = 1;
  ext_tensor *x = filled(EXT_INT8, 32, ones, 3);
  EXPECT_VALUES(keep(ext_elementwise_mul(x, x, -1)), 9);
  EXPECT_AT_ONCE(ext_tensor_new(here, EXT_INT8, 33, ones), "rank is 33", "0 to 32");
  EXPECT_AT_ONCE(ext_tensor_view(x, 33, ones, ones, 0), "rank is 33");
  EXPECT_AT_ONCE(ext_tensor_reshape(x, 33, ones) == EXT_OK, "rank is 33");
}

TEST(a_tensor_has_fewer_than_2_to_the_58_bytes) {
  const int64_t limit = INT64_C(1) << 58;
  ext_tensor *largest = repeated(EXT_INT8, SHAPE(limit - 1));
  ext_tensor *row = repeated(EXT_INT8, SHAPE(vast)), *column = repeated(EXT_INT8, SHAPE(vast, 1));
  EXPECT_AT_ONCE(ext_tensor_new(here, EXT_INT8, SHAPE(limit)), "too large");
  EXPECT_AT_ONCE(ext_tensor_cast(largest, EXT_INT16), "too large");
  EXPECT_AT_ONCE(ext_elementwise_add(row, column, -1), "too large");
}

TEST(a_concat_takes_at_most_4096_inputs) {
  enum { MOST = 4096 };
  ext_tensor *xs[MOST + 1], *offsets[MOST + 1];
  const char *types[MOST + 1];
  for (int i = 0; i <= MOST; i++) {
    xs[i] = i ? xs[0] : VECTOR(EXT_FLOAT32, 1, 2);
    offsets[i] = i ? offsets[0] : VECTOR(EXT_INT32, 0, 2);
    types[i] = "sum";
  }
  EXPECT_SAME(keep(ext_sequence_pool_concat(MOST, xs, offsets, types, 0)),
              filled(EXT_FLOAT32, SHAPE(1, MOST), 3));
  xs[0] = repeated(EXT_FLOAT32, SHAPE(2, vast));
  EXPECT_AT_ONCE(ext_sequence_pool_concat(MOST + 1, xs, offsets, types, 0), "4097 entries", "4096");
  ext_arg weights = ext_arg_list("xs", EXT_ARG_TENSOR, MOST + 1, (const void *)xs);
  EXPECT_AT_ONCE(ext_bind(ext_op_find("sequence_pool_concat"), 1, &weights), "4097 entries");
}

TEST(an_embedding_pool_takes_at_most_4096_slots_and_tables) {
  enum { MOST = 4096 };
  ext_tensor *ids[MOST + 1], *offsets[MOST + 1], *tables[MOST + 1];
  const char *types[MOST + 1];
  for (int i = 0; i <= MOST; i++) {
    ids[i] = i ? ids[0] : VECTOR(EXT_INT32, 2, 1);
    offsets[i] = i ? offsets[0] : VECTOR(EXT_INT32, 0, 2);
    tables[i] = i ? tables[0] : counting(EXT_FLOAT32, SHAPE(3, 1));
    types[i] = "sum";
  }
  EXPECT_SAME(keep(ext_embedding_pool(MOST, ids, offsets, MOST, tables, NULL, types, NULL, 0)),
              filled(EXT_FLOAT32, SHAPE(1, MOST), 3));
  ids[0] = repeated(EXT_INT32, SHAPE(vast));
  EXPECT_AT_ONCE(ext_embedding_pool(MOST + 1, ids, offsets, 1, tables, NULL, types, NULL, 0),
                 "ids has 4097 entries", "4096");
  EXPECT_AT_ONCE(ext_embedding_pool(1, ids, offsets, MOST + 1, tables, NULL, types, INTS(0), 0),
                 "tables has 4097 entries", "4096");
}

TEST(an_embedding_takes_at_most_64_tables) {
  enum { MOST = 64 };
  ext_tensor *ids[MOST + 1], *tables[MOST + 1], *ones = VECTOR(EXT_FLOAT32, 1, 1);
  for (int i = 0; i <= MOST; i++) {
    ids[i] = i ? ids[0] : VECTOR(EXT_INT32, 0);
    tables[i] = i ? tables[0] : counting(EXT_FLOAT32, SHAPE(1, 2));
  }
  ext_tensor *y = keep(ext_emb_layernorm(MOST, ids, tables, ones, ones, 0));
  EXPECT(compare_values(y, 2, REALS(0, 2), tolerance_of(EXT_FLOAT32)));
  ids[0] = repeated(EXT_INT32, SHAPE(vast));
  EXPECT_AT_ONCE(ext_emb_layernorm(MOST + 1, ids, tables, ones, ones, 0), "65 entries", "64");
}

static void unmap(void *memory) { munmap(memory, UINT64_C(1) << 34); }

/* A column of up to 2^33 elements, which has addresses but no memory. */
static ext_tensor *untouchable(int64_t rows) {
  void *memory = mmap(NULL, UINT64_C(1) << 34, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  ck_assert(memory != MAP_FAILED);
  ext_memory loan = {.data = memory, .deleter = unmap, .owner = memory};
  return keep(ext_tensor_wrap(here, EXT_FLOAT16, SHAPE(rows, 1), loan));
}

CPU_TEST(an_embeddings_gradient_numbers_a_token_and_a_row_in_63_bits) {
  const int64_t tokens = INT64_C(1) << 33, rows = INT64_C(1) << 30;
  const ext_tensor *ids = repeated(EXT_INT32, SHAPE(tokens)), *one = VECTOR(EXT_FLOAT32, 1);
  const ext_tensor *table = untouchable(rows);
  ext_tensor *gradients[] = {untouchable(rows), EXT_UNWANTED, EXT_UNWANTED};
  EXPECT_ERROR(ext_op_call(ext_op_find("emb_layernorm_grad"),
                           ARGS(ext_arg_list("ids", EXT_ARG_TENSOR, 1, (const void *)&ids),
                                ext_arg_list("tables", EXT_ARG_TENSOR, 1, (const void *)&table),
                                ext_arg_tensor("scale", one), ext_arg_tensor("bias", one),
                                ext_arg_tensor("y_grad", untouchable(tokens))),
                           3, gradients),
               EXT_INVALID_ARGUMENT, "don't fit in 63 bits");
}
