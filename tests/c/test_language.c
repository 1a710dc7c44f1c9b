/* What each form of a declaration means to a C caller: writes in place, absent inputs, lists of
 * outputs and kept state. The ops are those of tests/python/libraries. */
#include <malloc.h>
#include <pthread.h>

#include "support.h"

static const ext_op *op_in(const char *library, const char *name) {
  const ext_library *loaded = ext_library_load(library_path(library));
  const ext_op *op = loaded ? ext_library_find(loaded, name) : NULL;
  ck_assert_msg(op != NULL, "%s", ext_last_error());
  return op;
}

static const ext_op *shipped(const char *name) { return op_in("shipped", name); }
static const ext_op *probe(const char *name) { return op_in("probes", name); }

static ext_arg in(const ext_tensor *tensor) { return ext_arg_tensor(NULL, tensor); }
static ext_arg list(int count, ext_tensor *const *tensors) {
  return ext_arg_list(NULL, EXT_ARG_TENSOR, count, tensors);
}

static ext_tensor *floats(int ndim, const int64_t *shape) {
  return counting(EXT_FLOAT32, ndim, shape);
}

static ext_tensor *slice(const ext_tensor *whole, int64_t start, int64_t length, int64_t step) {
  return keep(ext_tensor_view(whole, 1, &length, &step, start));
}

/* ---- Inputs that are written in place -------------------------------------------------------- */

static ext_status write_position_1(ext_tensor *buffer, int64_t start_of_values) {
  ext_tensor *keys = keep(ext_tensor_view(buffer, SHAPE(2, 2), INTS(4, 1), 0));
  ext_tensor *values = keep(ext_tensor_view(buffer, SHAPE(2, 2), INTS(4, 1), start_of_values));
  return ext_op_call(
      shipped("kv_write"),
      ARGS(in(filled(EXT_FLOAT32, SHAPE(1, 2), 5)), in(filled(EXT_FLOAT32, SHAPE(1, 2), 6)),
           in(keys), in(values), in(VECTOR(EXT_INT64, 1))),
      0, NULL);
}

CPU_TEST(views_of_one_buffer_are_written_in_place_unless_they_overlap) {
  ext_tensor *buffer = filled(EXT_FLOAT32, SHAPE(8), 0);
  EXPECT_ERROR(write_position_1(buffer, 1), EXT_INVALID_ARGUMENT,
               "kv_write: value_cache is written in place, but overlaps key_cache");
  EXPECT_OK(write_position_1(buffer, 2));
  EXPECT_VALUES(buffer, 0, 0, 0, 0, 5, 5, 6, 6);
}

static ext_status add_rms_norm(ext_tensor *x, ext_tensor *residual, const ext_tensor *weight) {
  return ext_op_call(shipped("add_rms_norm"),
                     ARGS(in(x), in(residual), in(weight), ext_arg_int(NULL, 0)), 0, NULL);
}

CPU_TEST(two_inputs_are_written_with_or_without_an_optional_one) {
  ext_tensor *x = VECTOR(EXT_BFLOAT16, 1, -3), *residual = VECTOR(EXT_BFLOAT16, 1, 1);
  EXPECT_OK(add_rms_norm(x, residual, NULL));
  EXPECT_VALUES(x, 1, -1);
  EXPECT_VALUES(residual, 2, -2);
  EXPECT_OK(add_rms_norm(x, residual, VECTOR(EXT_BFLOAT16, 4, 5)));
  EXPECT_VALUES(x, 4, -5);
}

CPU_TEST(a_mut_input_must_be_writable_where_it_lies) {
  ext_tensor *x = floats(SHAPE(2));
  ext_memory locked = {.data = zeroed(2, sizeof(float)), .read_only = true};
  EXPECT_ERROR(add_rms_norm(x, keep(ext_tensor_wrap(here, EXT_FLOAT32, SHAPE(2), locked)), NULL),
               EXT_BAD_BUFFER, "residual is written in place, but is read-only");
  EXPECT_ERROR(add_rms_norm(x, slice(floats(SHAPE(4)), 0, 2, 2), NULL), EXT_INVALID_ARGUMENT,
               "residual is written in place, so it must be contiguous");
  EXPECT_ERROR(add_rms_norm(x, blank(EXT_FLOAT32, SHAPE(2)), NULL), EXT_INVALID_ARGUMENT,
               "residual is not allocated");
  EXPECT_ERROR(add_rms_norm(x, floats(SHAPE(2)), x), EXT_INVALID_ARGUMENT,
               "x is written in place, but overlaps weight");
}

CPU_TEST(a_kernel_cannot_change_the_handle_of_a_mut_input) {
  ext_tensor *x = floats(SHAPE(2));
  EXPECT_NULL(call_op(probe("misbehave"), ARGS(in(x), ext_arg_string(NULL, "grow_mut"))),
              EXT_INVALID_ARGUMENT, "its size can't change");
  EXPECT_VALUES(x, 0, 1);
}

/* Overlaps are found pair by pair among a few params, and by sorting among many. */
TEST_ON(ON_CPU, an_optimizer_steps_adjacent_params_and_refuses_any_overlap, 2) {
  int count = _i ? 500 : 3;
  ext_tensor *flat = filled(EXT_FLOAT32, SHAPE(INT64_C(2) * count), 5),
             *grad = VECTOR(EXT_FLOAT32, 4, 4);
  ext_tensor **params = zeroed(count, sizeof(void *)), **grads = zeroed(count, sizeof(void *));
  for (int k = 0; k < count; k++) {
    params[k] = slice(flat, INT64_C(2) * (k * 7 % count), 2, 1);
    grads[k] = grad;
  }
  ext_arg args[] = {list(count, params), list(count, grads), ext_arg_float(NULL, 0.5)};
  EXPECT_OK(ext_op_call(shipped("sgd_step"), 3, args, 0, NULL));
  EXPECT_SAME(flat, filled(EXT_FLOAT32, SHAPE(INT64_C(2) * count), 3));

  grads[1] = slice(flat, 1, 2, -1);
  EXPECT_ERROR(ext_op_call(shipped("sgd_step"), 3, args, 0, NULL), EXT_INVALID_ARGUMENT,
               "params[0] is written in place, but overlaps grads[1]");
  grads[1] = grad;
  params[2] = params[1];
  EXPECT_ERROR(ext_op_call(shipped("sgd_step"), 3, args, 0, NULL), EXT_INVALID_ARGUMENT,
               "params[1]", "overlaps", "params[2]");
}

/* ---- Dims, dtypes and absent inputs ---------------------------------------------------------- */

CPU_TEST(a_last_dim_is_halved_and_attributes_give_dims) {
  ext_tensor *gated = call_op(shipped("silu_and_mul"), ARGS(in(VECTOR(EXT_FLOAT16, 0, 32, 9, 2))));
  EXPECT_VALUES(gated, 0, 64);
  ext_tensor *corners = from_values(EXT_INT64, SHAPE(1, 2), REALS(1, 2));
  ext_tensor *crop = call_op(shipped("roi_crop"),
                             ARGS(in(floats(SHAPE(1, 3, 3))), in(corners), ext_arg_int(NULL, 2)));
  EXPECT_SHAPE(crop, 1, 1, 2, 1);
  EXPECT_VALUES(crop, 5, 8);
}

CPU_TEST(a_shape_input_need_not_be_allocated) {
  ext_tensor *y = call_op(shipped("ones_like"), ARGS(in(blank(EXT_INT16, SHAPE(1, 2)))));
  ck_assert_int_eq(ext_tensor_dtype(y), EXT_INT16);
  EXPECT_SHAPE(y, 1, 2);
}

GPU_TEST(a_shape_input_on_a_gpu_goes_with_a_call_on_the_cpu) {
  ext_tensor *on_cpu = keep(ext_tensor_copy_to(floats(SHAPE(1)), ext_cpu()));
  ext_tensor *y = call_op(shipped("ones_like"), ARGS(in(floats(SHAPE(2))), in(on_cpu)));
  ck_assert(ext_place_equal(ext_tensor_place(y), ext_cpu()));
  EXPECT_VALUES(y, 1, 1);
}

CPU_TEST(an_optional_input_is_left_out_null_or_an_empty_list) {
  ext_tensor *x = floats(SHAPE(3));
  EXPECT_VALUES(call_op(probe("presence"), 0, NULL), 0, 0, 0, 0, 0, 0);
  EXPECT_VALUES(call_op(probe("presence"), ARGS(in(NULL), list(0, NULL), in(x))), 0, 0, 0, 0, 0, 1);
  EXPECT_VALUES(call_op(probe("presence"), ARGS(in(x), in(NULL))), 1, 3, 1, 0, 0, 0);
  EXPECT_VALUES(call_op(probe("presence"), ARGS(in(NULL), list(2, TENSORS(x, x)))), 0, 0, 0, 1, 2,
                0);
}

CPU_TEST(an_alternative_dtype_does_not_settle_the_variable_by_coming_first) {
  ext_tensor *y = call_op(probe("scaled"), ARGS(in(floats(0, NULL)), in(VECTOR(EXT_FLOAT16, 1))));
  ck_assert_int_eq(ext_tensor_dtype(y), EXT_FLOAT16);
}

CPU_TEST(an_empty_batch_leaves_its_cofactor_to_a_later_input) {
  ext_arg none = in(floats(SHAPE(0)));
  ext_tensor *y = call_op(probe("flattened"), ARGS(none, none, in(floats(SHAPE(3)))));
  EXPECT_SHAPE(y, 0, 3);
}

CPU_TEST(lists_of_attributes_are_given_or_take_their_defaults) {
  ext_tensor *text =
      call_op(probe("echo"), ARGS(ext_arg_list("words", EXT_ARG_STRING, 2, STRINGS("p", "q")),
                                  ext_arg_list(NULL, EXT_ARG_STRING, 1, STRINGS("DOWN")),
                                  ext_arg_list(NULL, EXT_ARG_INT, 1, INTS(5))));
  const char *ending = " -inf 1 <p> <q> 1/1";
  ck_assert_ptr_nonnull(
      memmem(bytes_of(text), (size_t)ext_tensor_size(text), ending, strlen(ending)));
  ext_tensor *y = call_op(probe("windows"), ARGS(in(blank(EXT_FLOAT32, SHAPE(5, 4)))));
  EXPECT_SHAPE(y, 3, 2, 9);
}

/* ---- Outputs --------------------------------------------------------------------------------- */

CPU_TEST(each_entry_of_a_list_has_its_own_output_and_is_made_given_or_skipped) {
  ext_tensor *given = blank(EXT_FLOAT32, SHAPE(1));
  ext_tensor *outputs[] = {EXT_UNWANTED, NULL, given, NULL};
  EXPECT_OK(ext_op_call(probe("fill_wanted"), ARGS(in(floats(SHAPE(1)))), 4, outputs));
  ck_assert(outputs[0] == EXT_UNWANTED && outputs[2] == given);
  EXPECT_VALUES(keep(outputs[1]), 2);
  EXPECT_VALUES(given, 3);
  EXPECT_VALUES(keep(outputs[3]), 2);
}

CPU_TEST(the_wrong_number_of_outputs_is_refused_and_none_is_filled) {
  const ext_op *op = probe("fill_wanted");
  ext_arg x = in(floats(SHAPE(1)));
  ext_tensor *outputs[5] = {0};
  EXPECT_ERROR(ext_op_call(op, 1, &x, 2, outputs), EXT_INVALID_ARGUMENT, "pair takes 2",
               "room for 1");
  EXPECT_ERROR(ext_op_call(op, 1, &x, 5, outputs), EXT_INVALID_ARGUMENT, "wanted takes 1",
               "room for 2");
  outputs[3] = EXT_UNWANTED;
  EXPECT_ERROR(ext_op_call(op, 1, &x, 4, outputs), EXT_INVALID_ARGUMENT, "wanted is not optional");
  ck_assert(!outputs[0] && !outputs[1] && !outputs[2]);
}

CPU_TEST(a_shape_rule_sizes_each_entry_of_a_list_which_may_be_empty) {
  ext_tensor *pieces[2] = {0};
  EXPECT_OK(ext_op_call(shipped("split"),
                        ARGS(in(floats(SHAPE(3))), ext_arg_list(NULL, EXT_ARG_INT, 2, INTS(1, 2))),
                        2, pieces));
  EXPECT_VALUES(keep(pieces[0]), 0);
  EXPECT_VALUES(keep(pieces[1]), 1, 2);
  EXPECT_OK(ext_op_call(shipped("split"),
                        ARGS(in(floats(SHAPE(0))), ext_arg_list(NULL, EXT_ARG_INT, 0, NULL)), 0,
                        NULL));
}

CPU_TEST(gradients_take_after_their_inputs_and_an_absent_one_has_none) {
  ext_tensor *xs[] = {blank(EXT_FLOAT64, SHAPE(2, 1)), blank(EXT_FLOAT64, SHAPE(3))};
  ext_tensor *grads[3] = {0};
  EXPECT_OK(ext_op_call(probe("total_grad"), ARGS(list(2, xs), in(filled(EXT_FLOAT64, 0, NULL, 1))),
                        3, grads));
  EXPECT_SHAPE(grads[0], 2, 1);
  EXPECT_VALUES(keep(grads[0]), 1, 1);
  EXPECT_VALUES(keep(grads[1]), 1, 1, 1);
  ck_assert_ptr_null(grads[2]);
}

/* ---- Sizes that only the kernel knows -------------------------------------------------------- */

CPU_TEST(a_kernel_sizes_its_outputs_which_cannot_be_given) {
  ext_arg x = in(VECTOR(EXT_FLOAT32, 3, -1, 4));
  ext_tensor *outputs[2] = {0};
  EXPECT_OK(ext_op_call(shipped("positives"), 1, &x, 2, outputs));
  EXPECT_VALUES(keep(outputs[0]), 0, 2);
  EXPECT_VALUES(keep(outputs[1]), 3, 4);
  EXPECT_ERROR(ext_op_call(shipped("positives"), 1, &x, 2, outputs), EXT_INVALID_ARGUMENT,
               "out for kept can't be given");
}

static ext_tensor *open_rows(int64_t rows, const char *how) {
  return call_op(probe("open_rows"),
                 ARGS(in(floats(SHAPE(2))), ext_arg_int(NULL, rows), ext_arg_string(NULL, how)));
}

CPU_TEST(an_output_of_unknown_size_comes_back_as_an_ordinary_tensor) {
  ext_tensor *idle = open_rows(3, "idle"), *y = open_rows(3, "fill");
  EXPECT_SHAPE(idle, 0, 2);
  ck_assert_ptr_nonnull(ext_tensor_data(idle, EXT_FLOAT32));
  EXPECT_OK(ext_tensor_reshape(y, SHAPE(1)));
  EXPECT_OK(ext_tensor_fill(y, 4));
  EXPECT_VALUES(y, 4);
}

static const struct {
  const char *how;
  ext_status status;
  const char *what;
} open_mistakes[] = {
    {"no_data", EXT_RUNTIME_ERROR, "never called ext_tensor_mutable_data"},
    {"break_dim", EXT_RUNTIME_ERROR, "must be [?, N], and N is 2 in x"},
    {"data_first", EXT_RUNTIME_ERROR, "reshape it before ext_tensor_mutable_data"},
    {"reshape_again", EXT_RUNTIME_ERROR, "has its memory already"},
    {"other_dtype", EXT_INVALID_ARGUMENT, "can't become int32"},
    {"fail_late", EXT_OUT_OF_RANGE, "went wrong late"},
    {"slip_late", EXT_RUNTIME_ERROR, "'misspelt'"},
};

static size_t bytes_in_use(void) { return mallinfo2().uordblks + mallinfo2().hblkhd; }

TEST_ON(ON_CPU, a_mistake_with_an_unknown_size_is_explained_and_leaks_nothing,
        COUNT(open_mistakes)) {
  const int64_t rows = 1 << 20;
  size_t before = bytes_in_use();
  EXPECT_NULL(open_rows(rows, open_mistakes[_i].how), open_mistakes[_i].status,
              "open_rows: ", open_mistakes[_i].what);
  ck_assert_uint_lt(bytes_in_use(), before + rows);
}

static void *ask_for_output(void *call) {
  return ext_tensor_mutable_data(ext_output(call, "y"), EXT_INT8);
}

static ext_status delegate_cpu(ext_call *call) {
  pthread_t helper;
  if (pthread_create(&helper, NULL, ask_for_output, call) == 0) pthread_join(helper, NULL);
  return EXT_OK;
}

EXT_OP(delegate) = {.outputs = "y: int8[?]", .cpu = delegate_cpu};

/* C could allow it, but the same op would then fail under PyTorch. */
CPU_TEST(no_other_thread_may_allocate_an_output) {
  EXPECT_NULL(call_op(delegate_op, 0, NULL), EXT_RUNTIME_ERROR, "only the thread that entered");
}

/* ---- Kept state ------------------------------------------------------------------------------ */

typedef struct counting_thread {
  const ext_op *ops[3];
  ext_tensor *results[3];
} counting_thread;

static void *call_each(void *argument) {
  counting_thread *self = argument;
  for (int i = 0; i < 3; i++) {
    if (ext_op_call(self->ops[i], 0, NULL, 1, &self->results[i]) != EXT_OK) break;
  }
  return NULL;
}

CPU_TEST(state_is_one_per_thread_shared_by_its_ops_and_ends_with_it) {
  double mine = *values_of(call_op(probe("count_calls"), 0, NULL));
  counting_thread other = {.ops = {probe("count_calls"), probe("count_along"), probe("counters")}};
  pthread_t thread;
  ck_assert_int_eq(pthread_create(&thread, NULL, call_each, &other), 0);
  pthread_join(thread, NULL);
  EXPECT_VALUES(keep(other.results[0]), 1);
  EXPECT_VALUES(keep(other.results[1]), 2);
  EXPECT_VALUES(keep(other.results[2]), 2);
  EXPECT_VALUES(call_op(probe("counters"), 0, NULL), 1);
  EXPECT_VALUES(call_op(probe("count_along"), 0, NULL), mine + 1);
}

static void *make_nothing(ext_call *call) {
  (void)call;
  return NULL;
}

static ext_status stateless_cpu(ext_call *call) {
  ext_state(call, make_nothing, NULL);
  return EXT_OK;
}

EXT_OP(stateless) = {.cpu = stateless_cpu};

CPU_TEST(state_that_cannot_be_made_fails_even_a_careless_call) {
  EXPECT_ERROR(ext_op_call(stateless_op, 0, NULL, 0, NULL), EXT_RUNTIME_ERROR,
               "stateless: its state could not be made");
}

static ext_status fill_z(ext_call *call) { return ext_tensor_fill(ext_output(call, "z"), 1); }

EXT_OP(pairs) = {.inputs = "x: float32[*], y: float32[*]",
                 .outputs = "z: float32[*, 2]",
                 .cpu = fill_z,
                 .flags = EXT_OP_POINTWISE};

CPU_TEST(a_pointwise_result_is_held_to_its_declared_dims) {
  ext_tensor *two = VECTOR(EXT_FLOAT32, 1, 2), *three = VECTOR(EXT_FLOAT32, 1, 2, 3), *z = NULL;
  ext_arg one = ext_arg_float("y", 1);
  EXPECT_ERROR(ext_op_call(pairs_op, ARGS(ext_arg_tensor("x", three), one), 1, &z),
               EXT_INVALID_ARGUMENT, "z has shape [3], but must be [*, 2]");
  EXPECT_OK(ext_op_call(pairs_op, ARGS(ext_arg_tensor("x", two), one), 1, &z));
  keep(z);
  EXPECT_SHAPE(z, 2);
}
