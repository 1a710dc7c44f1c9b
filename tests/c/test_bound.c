/* Bound ops: binding, calling, sharing, saving, and asking about them. */
#include <ext_tensor/bound.h>
#include <pthread.h>

#include "bound_support.h"

static ext_bound *bound_prelu(void) {
  return keep_bound(ext_bind(
      ext_op_find("prelu"),
      ARGS(ext_arg_tensor("alpha", VECTOR(EXT_FLOAT32, 2, 3)), ext_arg_string("mode", "Channel"))));
}

static ext_tensor *rows(void) {
  return from_values(EXT_FLOAT32, SHAPE(2, 2), REALS(-1, -1, 1, -2));
}

static const ext_op *op_of(const char *library, const char *name) {
  return ext_library_find(ext_library_load(library_path(library)), name);
}

TEST(a_bound_op_has_its_own_copy_of_what_it_was_given) {
  ext_tensor *alpha = VECTOR(EXT_FLOAT32, 2, 3);
  char mode[] = "channel";
  ext_bound *layer = keep_bound(ext_bind(
      ext_op_find("prelu"), ARGS(ext_arg_tensor("alpha", alpha), ext_arg_string("mode", mode))));
  EXPECT_OK(ext_tensor_fill(alpha, 0));
  mode[0] = '\0';
  ck_assert(ext_place_equal(ext_bound_place(layer), here));
  EXPECT_VALUES(result_of(layer, rows()), -2, -3, 1, -6);
}

TEST(a_call_gives_the_free_inputs_in_order_or_by_name) {
  ext_bound *from_ten =
      keep_bound(ext_bind(ext_op_find("elementwise_sub"), ARGS(ext_arg_float("x", 10))));
  ck_assert_str_eq(ext_bound_input(from_ten, 0), "y");
  ck_assert_ptr_null(ext_bound_input(from_ten, 1));
  ext_tensor *y = VECTOR(EXT_INT32, 1, 2);
  EXPECT_VALUES(result_of(from_ten, y), 9, 8);
  EXPECT_OK(ext_bound_call(from_ten, ARGS(ext_arg_tensor("y", y)), 1, &y));
  EXPECT_VALUES(y, 9, 8);
}

TEST(a_call_is_refused_what_is_bound_or_unknown) {
  ext_bound *layer = bound_prelu();
  ext_tensor *y = NULL;
  ext_arg x = ext_arg_tensor(NULL, rows());
  EXPECT_ERROR(ext_bound_call(layer, ARGS(x, ext_arg_string("mode", "all")), 1, &y), EXT_WRONG_TYPE,
               "prelu: 'mode' is already bound", "takes x");
  EXPECT_ERROR(ext_bound_call(layer, ARGS(ext_arg_int("z", 1)), 1, &y), EXT_WRONG_TYPE,
               "'z' is not an input");
  EXPECT_ERROR(ext_bound_call(layer, ARGS(x, x), 1, &y), EXT_WRONG_TYPE, "2 arguments");
  EXPECT_ERROR(ext_bound_call(layer, ARGS(x, ext_arg_tensor("x", rows())), 1, &y), EXT_WRONG_TYPE,
               "x is given twice");
  EXPECT_ERROR(ext_bound_call(layer, 0, NULL, 1, &y), EXT_WRONG_TYPE, "x is missing");
  EXPECT_ERROR(ext_bound_call(layer, 1, NULL, 1, &y), EXT_INVALID_ARGUMENT, "args is NULL");
  EXPECT_ERROR(ext_bound_call(layer, ARGS(ext_arg_tensor("x", NULL)), 1, &y), EXT_INVALID_ARGUMENT,
               "x is NULL");
  ck_assert_ptr_null(y);
}

TEST(a_null_bound_op_fails_each_call) {
  char bytes[8];
  ext_bound_release(NULL);
  EXPECT_NULL(ext_bind(NULL, 0, NULL), EXT_INVALID_ARGUMENT, "NULL");
  EXPECT_NULL(ext_bound_clone(NULL), EXT_INVALID_ARGUMENT, "NULL");
  EXPECT_NULL(ext_bound_to(NULL, here), EXT_INVALID_ARGUMENT, "NULL");
  EXPECT_NULL(ext_bound_input(NULL, 0), EXT_INVALID_ARGUMENT, "NULL");
  EXPECT_NULL(ext_bound_takes(NULL, "x", EXT_BOOL), EXT_INVALID_ARGUMENT, "NULL");
  EXPECT_NULL(ext_bound_saved_size(NULL), EXT_INVALID_ARGUMENT, "NULL");
  EXPECT_NULL(ext_bound_restore(NULL, 64, here), EXT_INVALID_ARGUMENT, "NULL");
  EXPECT_ERROR(ext_bound_call(NULL, 0, NULL, 0, NULL), EXT_INVALID_ARGUMENT, "NULL");
  EXPECT_ERROR(ext_bound_infer(NULL, NULL, 0, NULL, 0, NULL), EXT_INVALID_ARGUMENT, "NULL");
  EXPECT_ERROR(ext_bound_save(NULL, bytes, 8), EXT_INVALID_ARGUMENT, "NULL");
  EXPECT_NULL(ext_bound_to(bound_prelu(), ext_gpu(999)), EXT_INVALID_ARGUMENT, "cuda:999");
}

static void *call_through_a_clone(void *thing) {
  ext_bound *clone = thing;
  float values[] = {-1, -1}, results[2];
  bool right = true;
  ext_tensor *x =
                 ext_tensor_wrap(ext_cpu(), EXT_FLOAT32, SHAPE(1, 2), (ext_memory){.data = values}),
             *y = ext_tensor_wrap(ext_cpu(), EXT_FLOAT32, SHAPE(1, 2),
                                  (ext_memory){.data = results});
  for (int i = 0; i < 200; i++) {
    results[0] = results[1] = 0;
    right &= ext_bound_call(clone, ARGS(ext_arg_tensor(NULL, x)), 1, &y) == EXT_OK &&
             results[0] == -2 && results[1] == -3;
  }
  ext_tensor_release(x);
  ext_tensor_release(y);
  ext_bound_release(clone);
  return right ? call_through_a_clone : NULL;
}

/* With the weights on a GPU, the threads race to copy them to the CPU. */
TEST(clones_run_on_several_threads_and_outlive_the_original) {
  ext_bound *layer = ext_bind(
      ext_op_find("prelu"),
      ARGS(ext_arg_tensor("alpha", VECTOR(EXT_FLOAT32, 2, 3)), ext_arg_string("mode", "channel")));
  pthread_t threads[4];
  for (int i = 0; i < COUNT(threads); i++)
    ck_assert(!pthread_create(&threads[i], NULL, call_through_a_clone, ext_bound_clone(layer)));
  ext_bound_release(layer);
  for (int i = 0; i < COUNT(threads); i++) {
    void *right;
    ck_assert(!pthread_join(threads[i], &right) && right);
  }
}

TEST(saved_bytes_restore_from_any_address_and_save_to_the_same) {
  ext_bound *layer = bound_prelu();
  size_t size = ext_bound_saved_size(layer);
  char *bytes = (char *)zeroed(1, size + 1) + 1, *again = zeroed(1, size);
  EXPECT_ERROR(ext_bound_save(layer, bytes, size - 1), EXT_INVALID_ARGUMENT, "there is room for");
  EXPECT_OK(ext_bound_save(layer, bytes, size));
  ext_bound *restored = keep_bound(ext_bound_restore(bytes, size, here));
  EXPECT_OK(ext_bound_save(restored, again, size));
  ck_assert_mem_eq(bytes, again, size);
  memset(bytes, 0, size);
  ck_assert(ext_place_equal(ext_bound_place(restored), here));
  EXPECT_VALUES(result_of(restored, rows()), -2, -3, 1, -6);
}

TEST(the_dtypes_that_an_input_takes_follow_the_weights) {
  ext_bound *wide = bound_prelu();
  ext_bound *half = keep_bound(
      ext_bind(ext_op_find("prelu"), ARGS(ext_arg_tensor("alpha", VECTOR(EXT_FLOAT16, 2)))));
  ck_assert(ext_bound_takes(wide, "x", EXT_BFLOAT16) && ext_bound_takes(half, "x", EXT_FLOAT16));
  EXPECT_NULL(ext_bound_takes(half, "x", EXT_BFLOAT16), EXT_WRONG_TYPE, "float16", "bfloat16");
  EXPECT_NULL(ext_bound_takes(wide, "alpha", EXT_FLOAT32), EXT_WRONG_TYPE, "already bound");
  EXPECT_NULL(ext_bound_takes(wide, "x", EXT_NO_DTYPE), EXT_WRONG_TYPE, "not a dtype");
}

/* ---- Inference, with text for expressions ---------------------------------------------------- */

static const char *text_of(ext_size size) {
  if (size.expression) return size.expression;
  char *text = zeroed(32, 1);
  snprintf(text, 32, "%lld", (long long)size.number);
  return text;
}

static const void *spell(void *context, char operation, ext_size a, ext_size b) {
  (void)context;
  char *text = zeroed(256, 1);
  snprintf(text, 256, "(%s %c %s)", text_of(a), operation, text_of(b));
  return text;
}

static bool note_requirement(void *latest, ext_size a, ext_size b) {
  *(const char **)latest = spell(NULL, '=', a, b);
  return true;
}

static const char *requirement;
static const ext_algebra spelling = {spell, note_requirement, (void *)&requirement};

#define NUMBER(value) {.number = (value)}
#define NAMED(text) {.expression = (text)}
#define FORMS(...) COUNT(((ext_form[]){__VA_ARGS__})), ((ext_form[]){__VA_ARGS__})

TEST(inference_on_numbers_needs_no_algebra_and_checks_as_a_call_does) {
  ext_form y, x = {"x", EXT_FLOAT16, 3, {NUMBER(5), NUMBER(2), NUMBER(7)}};
  ext_bound *layer = bound_prelu();
  EXPECT_OK(ext_bound_infer(layer, NULL, 1, &x, 1, &y));
  ck_assert_str_eq(y.name, "y");
  ck_assert(y.dtype == EXT_FLOAT16 && y.ndim == 3 && y.shape[2].number == 7);
  EXPECT_ERROR(ext_bound_infer(layer, NULL, 1, &x, 0, NULL), EXT_INVALID_ARGUMENT, "room for 0");
  EXPECT_ERROR(ext_bound_infer(layer, NULL, FORMS(x, x), 1, &y), EXT_WRONG_TYPE, "given twice");
  x.shape[1].number = 3;
  EXPECT_ERROR(ext_bound_infer(layer, NULL, 1, &x, 1, &y), EXT_INVALID_ARGUMENT, "alpha");
  x.shape[1].number = -1;
  EXPECT_ERROR(ext_bound_infer(layer, NULL, 1, &x, 1, &y), EXT_INVALID_ARGUMENT, "is negative");
  x.shape[1].expression = "c";
  EXPECT_ERROR(ext_bound_infer(layer, NULL, 1, &x, 1, &y), EXT_INVALID_ARGUMENT, "no algebra");
  x.ndim = 99;
  EXPECT_ERROR(ext_bound_infer(layer, &spelling, 1, &x, 1, &y), EXT_INVALID_ARGUMENT, "rank is 99");
}

CPU_TEST(inference_replays_a_shape_rule_on_the_callers_expressions) {
  ext_bound *windows =
      keep_bound(ext_bind(op_of("probes", "windows"), ARGS(ext_arg_int("stride", 2))));
  ext_form y, x = {"x", EXT_FLOAT32, 2, {NAMED("h"), NUMBER(9)}};
  EXPECT_OK(ext_bound_infer(windows, &spelling, 1, &x, 1, &y));
  ck_assert_str_eq(text_of(y.shape[0]), "(((h + -3) / 2) + 1)");
  ck_assert_str_eq(text_of(y.shape[1]), "4");
}

CPU_TEST(inference_tells_what_it_requires_of_expressions) {
  ext_bound *gated = keep_bound(ext_bind(op_of("shipped", "silu_and_mul"), 0, NULL));
  ext_form y, x = {"x", EXT_FLOAT32, 2, {NAMED("n"), NAMED("w")}};
  EXPECT_OK(ext_bound_infer(gated, &spelling, 1, &x, 1, &y));
  ck_assert_ptr_eq(y.shape[0].expression, x.shape[0].expression);
  ck_assert_str_eq(text_of(y.shape[1]), "(w / 2)");
  ck_assert_str_eq(requirement, "(((w / 2) * 2) = w)");
}

TEST(inference_takes_a_list_as_entries_of_one_name) {
  ext_bound *pools = keep_bound(
      ext_bind(ext_op_find("sequence_pool_concat"),
               ARGS(ext_arg_list("pool_types", EXT_ARG_STRING, 2, (void *)STRINGS("sum", "max")))));
  ext_form y, offsets = {"offsets", EXT_INT64, 1, {NAMED("n")}},
              narrow = {"xs", EXT_FLOAT32, 2, {NAMED("r"), NUMBER(3)}},
              wide = {"xs", EXT_FLOAT32, 2, {NAMED("s"), NUMBER(8)}};
  EXPECT_OK(ext_bound_infer(pools, &spelling, FORMS(narrow, wide, offsets, offsets), 1, &y));
  ck_assert_str_eq(text_of(y.shape[0]), "(n + -1)");
  ck_assert_str_eq(text_of(y.shape[1]), "11");
  EXPECT_ERROR(ext_bound_infer(pools, &spelling, FORMS(narrow, offsets, wide, offsets), 1, &y),
               EXT_WRONG_TYPE, "adjacent");
}

CPU_TEST(a_size_that_only_the_kernel_knows_is_minus_one) {
  ext_bound *open = keep_bound(ext_bind(op_of("shipped", "positives"), 0, NULL));
  ext_form results[2], x = {"x", EXT_FLOAT32, 1, {NUMBER(4)}};
  EXPECT_OK(ext_bound_infer(open, NULL, 1, &x, 2, results));
  ck_assert_str_eq(results[1].name, "values");
  ck_assert(results[0].dtype == EXT_INT64 && results[0].shape[0].number == -1);
}

CPU_TEST(a_rule_that_reads_a_number_refuses_an_expression) {
  ext_bound *squared =
      keep_bound(ext_bind(op_of("trainable", "squared"), ARGS(ext_arg_string("how", "dim"))));
  ext_form y, x = {"x", EXT_FLOAT64, 1, {NAMED("n")}};
  EXPECT_ERROR(ext_bound_infer(squared, &spelling, 1, &x, 1, &y), EXT_INVALID_ARGUMENT,
               "reads a dim as a number");
}

static const void *give_up(void *context, char operation, ext_size a, ext_size b) {
  (void)context, (void)operation, (void)a, (void)b;
  return NULL;
}

static bool object(void *context, ext_size a, ext_size b) { return give_up(context, 0, a, b); }

CPU_TEST(an_algebra_can_fail_an_inference) {
  ext_bound *gated = keep_bound(ext_bind(op_of("shipped", "silu_and_mul"), 0, NULL));
  ext_form y, x = {"x", EXT_FLOAT32, 1, {NAMED("w")}};
  EXPECT_ERROR(ext_bound_infer(gated, NULL, 1, NULL, 1, &y), EXT_INVALID_ARGUMENT,
               "inputs is NULL");
  EXPECT_ERROR(ext_bound_infer(gated, &(ext_algebra){.combine = give_up}, 1, &x, 1, &y),
               EXT_RUNTIME_ERROR, "silu_and_mul: the algebra gave NULL");
  EXPECT_ERROR(ext_bound_infer(gated, &(ext_algebra){spell, object, NULL}, 1, &x, 1, &y),
               EXT_INVALID_ARGUMENT, "must be [..., 2 * D]");
}
