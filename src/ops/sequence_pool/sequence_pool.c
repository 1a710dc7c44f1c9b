/* sequence_pool, sequence_pool_concat and their gradients: the declarations, shape rules and C
 * functions. All four ops build a pool_job; see pool.h. */
#include <stdlib.h>

#include "../typed_call.h"
#include "pool.h"

/* The arguments of any of the four ops. sequence_pool's are lists of one entry. */
typedef struct operands {
  int64_t count;
  const ext_tensor *const *xs, *const *offsets;
  const int64_t *types;
  const ext_tensor *y;        /* or y_grad */
  ext_tensor *const *xs_grad; /* NULL for a pool */
  bool is_concat;
} operands;

/* Adds a slot for each of xs. A gradient skips those that want none, and reads x only for max and
 * min. */
static ext_status add_slots(ext_call *call, const operands *given, pool_job *job) {
  for (int64_t i = 0; i < given->count; i++) {
    const int64_t *shape = ext_tensor_shape(given->xs[i]);
    int64_t width = 1;
    for (int d = ext_tensor_ndim(given->xs[i]) - 1; d > 0; d--) width *= shape[d];
    if (given->xs_grad && !given->xs_grad[i]) {
      job->y_width += width;
      continue;
    }
    pool_slot *slot = pool_job_add(job, given->offsets[i], shape[0], width, given->types[i]);
    slot->number = (int16_t)(given->is_concat ? i : -1);
    if (given->xs_grad) slot->x_grad = ext_tensor_mutable_data(given->xs_grad[i], job->dtype);
    if (!given->xs_grad || is_max_or_min(slot->type))
      EXT_TRY(pool_slot_set_x(call, given->xs[i], slot));
  }
  return EXT_OK;
}

static ext_status run_job(ext_call *call, operands given) {
  pool_job job;
  EXT_TRY(pool_job_open(given.y, given.count, &job));
  if (!given.xs_grad) job.pad_value = ext_attr_float(call, "pad_value");
  ext_status status = add_slots(call, &given, &job);
  if (status == EXT_OK) status = pool_job_run(call, &job);
  free(job.slots);
  return status;
}

static ext_status run_one_slot(ext_call *call, const ext_tensor *y, ext_tensor *const *x_grad) {
  const ext_tensor *x = ext_input(call, "x"), *offsets = ext_input(call, "offsets");
  int64_t type = ext_attr_int(call, "pool_type");
  return run_job(call, (operands){1, &x, &offsets, &type, y, x_grad, false});
}

static ext_status run_concat(ext_call *call, const ext_tensor *y, ext_tensor *const *xs_grad) {
  return run_job(call,
                 (operands){ext_dim(call, "N"), ext_inputs(call, "xs"), ext_inputs(call, "offsets"),
                            ext_attr_ints(call, "pool_types"), y, xs_grad, true});
}

static ext_status pool(ext_call *call) { return run_one_slot(call, ext_output(call, "y"), NULL); }

static ext_status pool_concat(ext_call *call) {
  return run_concat(call, ext_output(call, "y"), NULL);
}

static ext_status pool_grad(ext_call *call) {
  ext_tensor *x_grad = ext_output(call, "x_grad");
  return run_one_slot(call, ext_input(call, "y_grad"), &x_grad);
}

static ext_status pool_concat_grad(ext_call *call) {
  return run_concat(call, ext_input(call, "y_grad"), ext_outputs(call, "xs_grad"));
}

/* The number of columns of the result: the sum of the sizes of a row of each of xs. */
static ext_extent concat_width(ext_call *call) {
  const ext_tensor *const *xs = ext_inputs(call, "xs");
  ext_extent width = ext_extent_of(0);
  for (int64_t i = 0, count = ext_dim(call, "N"); i < count; i++)
    width = ext_extent_add(call, width, ext_extent_product(call, xs[i], 1));
  return width;
}

static ext_status concat_shape(ext_call *call) {
  return pool_set_result_shape(call, concat_width(call));
}

static ext_status concat_grad_shape(ext_call *call) {
  return pool_check_gradient_shape(call, concat_width(call), "xs");
}

EXT_OP(sequence_pool) = {
    .doc =
        "Reduces rows offsets[i] to offsets[i + 1] of x to row i. An empty sequence gives "
        "pad_value.",
    .inputs = "x: strided T[rows, ...], offsets: int32 | int64[B + 1]",
    .attrs = "pool_type: " POOL_TYPES " = average, pad_value: float = 0",
    .outputs = "y: T[B, ...]",
    .types = POOL_FLOATS,
    .cpu = pool,
    .gpu = EXT_GPU(pool),
};

EXT_OP(sequence_pool_concat) = {
    .doc =
        "Pools each of xs with its own offsets and pool type, and joins the flattened results side "
        "by side.",
    .inputs = "xs: list(N <= 4096) strided T[_, *], offsets: list(N <= 4096) int32 | int64[B + 1]",
    .attrs = "pool_types: list(N <= 4096) " POOL_TYPES ", pad_value: float = 0",
    .outputs = "y: T[B, *]",
    .types = POOL_FLOATS,
    .cpu = pool_concat,
    .gpu = EXT_GPU(pool_concat),
    .shape = concat_shape,
};

EXT_OP(sequence_pool_grad) = {
    .doc =
        "The gradient of sequence_pool. For max and min, in each column it goes to the first row "
        "that holds the extreme.",
    .inputs =
        "x: strided T[rows, ...] read if pool_type is max | min, offsets: int32 | int64[B + 1], "
        "y_grad: T[B, ...]",
    .attrs = "pool_type: " POOL_TYPES " = average",
    .outputs = "x_grad: T[rows, ...]",
    .types = POOL_FLOATS,
    .cpu = pool_grad,
    .gpu = EXT_GPU(pool_grad),
};

EXT_OP(sequence_pool_concat_grad) = {
    .doc = "The gradient of sequence_pool_concat, for those of xs that want one.",
    .inputs =
        "xs: list(N <= 4096) strided T[_, *] read if pool_types is max | min, "
        "offsets: list(N <= 4096) int32 | int64[B + 1], y_grad: T[B, _]",
    .attrs = "pool_types: list(N <= 4096) " POOL_TYPES,
    .outputs = "xs_grad: list(N <= 4096) optional T[_, *]",
    .types = POOL_FLOATS,
    .cpu = pool_concat_grad,
    .gpu = EXT_GPU(pool_concat_grad),
    .shape = concat_grad_shape,
};

#define POOL_ARGS                                                                               \
  ARGS(ext_arg_tensor(NULL, x), ext_arg_tensor(NULL, offsets), ext_arg_string(NULL, pool_type), \
       ext_arg_float(NULL, pad_value))
#define CONCAT_ARGS                                        \
  ARGS(ext_arg_list(NULL, EXT_ARG_TENSOR, count, xs),      \
       ext_arg_list(NULL, EXT_ARG_TENSOR, count, offsets), \
       ext_arg_list(NULL, EXT_ARG_STRING, count, pool_types), ext_arg_float(NULL, pad_value))

ext_tensor *ext_sequence_pool(const ext_tensor *x, const ext_tensor *offsets, const char *pool_type,
                              double pad_value) {
  return call_new(sequence_pool_op, POOL_ARGS);
}

ext_status ext_sequence_pool_into(ext_tensor *out, const ext_tensor *x, const ext_tensor *offsets,
                                  const char *pool_type, double pad_value) {
  return call_into(__func__, out, sequence_pool_op, POOL_ARGS);
}

ext_tensor *ext_sequence_pool_concat(int count, ext_tensor *const *xs, ext_tensor *const *offsets,
                                     const char *const *pool_types, double pad_value) {
  return call_new(sequence_pool_concat_op, CONCAT_ARGS);
}

ext_status ext_sequence_pool_concat_into(ext_tensor *out, int count, ext_tensor *const *xs,
                                         ext_tensor *const *offsets, const char *const *pool_types,
                                         double pad_value) {
  return call_into(__func__, out, sequence_pool_concat_op, CONCAT_ARGS);
}
