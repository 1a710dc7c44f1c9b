/* Each step of binding, moving, saving and querying a bound op fails in turn. In each attempt, the
 * context is a `layer`. */
#include "../bound_support.h"
#include "attempts.h"

typedef struct layer {
  op_case call; /* whose first input stays free */
  ext_bound *bound;
  void *bytes;
  size_t size;
} layer;

static ext_status call_and_release(ext_bound *own, const layer *l, ext_tensor **results) {
  if (!own) return ext_last_status();
  ext_status status = ext_bound_call(own, 1, l->call.args, 1, results);
  ext_bound_release(own);
  return status;
}

static ext_bound *bind_weights(const op_case *c) {
  return ext_bind(c->op, c->arg_count - 1, c->args + 1);
}

static ext_status bind(const void *context, ext_tensor **results) {
  const layer *l = context;
  return call_and_release(bind_weights(&l->call), l, results);
}

/* On a GPU the weights go to the CPU, and the call brings them back. */
static ext_status move(const void *context, ext_tensor **results) {
  const layer *l = context;
  return call_and_release(ext_bound_to(l->bound, ext_cpu()), l, results);
}

static ext_status save_and_restore(const void *context, ext_tensor **results) {
  const layer *l = context;
  EXT_TRY(ext_bound_save(l->bound, l->bytes, l->size));
  return call_and_release(ext_bound_restore(l->bytes, l->size, here), l, results);
}

static attempt *const attempts[] = {bind, move, save_and_restore};

static op_case call_to_bind(int which) {
  ext_tensor **xs = zeroed(2, sizeof(ext_tensor *)), **offsets = zeroed(2, sizeof(ext_tensor *));
  static const char *const types[] = {"sum", "max"};
  xs[0] = xs[1] = counting(EXT_FLOAT32, SHAPE(3, 2));
  offsets[0] = offsets[1] = VECTOR(EXT_INT32, 0, 1, 3);
  const op_case calls[] = {
      {ext_op_find("sequence_pool_concat"),
       3,
       2,
       1,
       {ext_arg_list("xs", EXT_ARG_TENSOR, 2, (const void *)xs),
        ext_arg_list("offsets", EXT_ARG_TENSOR, 2, (const void *)offsets),
        ext_arg_list("pool_types", EXT_ARG_STRING, 2, (const void *)types)}},
      {ext_op_find("elementwise_mul"),
       2,
       2,
       1,
       {ext_arg_tensor("x", xs[0]), ext_arg_float("y", 2)}},
  };
  return calls[which];
}

TEST_EACH(each_step_of_a_bound_op_may_fail, 2 * COUNT(attempts)) {
  layer l = {.call = call_to_bind(_i % 2)};
  l.bound = keep_bound(bind_weights(&l.call));
  l.size = ext_bound_saved_size(l.bound);
  l.bytes = zeroed((int64_t)l.size, 1);
  fail_each_step(attempts[_i / 2], &l);
}

static const void *any_expression(void *context, char operation, ext_size a, ext_size b) {
  (void)operation, (void)a, (void)b;
  return context;
}

/* The result's width is a sum of many expressions, so their graph must grow. */
static ext_status infer(const void *bound, ext_tensor **results) {
  (void)results;
  enum { SLOTS = 20 };
  static const char widths[SLOTS], sum;
  ext_form inputs[2 * SLOTS], y;
  for (int i = 0; i < SLOTS; i++) {
    inputs[i] = (ext_form){"xs", EXT_FLOAT32, 2, {{5, NULL}, {0, &widths[i]}}};
    inputs[SLOTS + i] = (ext_form){"offsets", EXT_INT32, 1, {{4, NULL}}};
  }
  ext_algebra algebra = {any_expression, NULL, (void *)&sum};
  EXT_TRY(ext_bound_infer(bound, &algebra, COUNT(inputs), inputs, 1, &y));
  ck_assert(y.shape[0].number == 3 && y.shape[1].expression == &sum);
  return EXT_OK;
}

CPU_TEST(each_step_of_an_inference_may_fail) {
  const char *types[20];
  for (int i = 0; i < COUNT(types); i++) types[i] = "sum";
  ext_arg list = ext_arg_list("pool_types", EXT_ARG_STRING, COUNT(types), (const void *)types);
  fail_each_step(infer, keep_bound(ext_bind(ext_op_find("sequence_pool_concat"), 1, &list)));
}
