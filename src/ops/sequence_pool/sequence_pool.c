#include <ext_tensor/isa.h>
#include <ext_tensor/shape.h>
#include <inttypes.h>
#include <stdlib.h>

#include "../typed_call.h"
#include "pool.h"

pool_kernel EXT_ISA_VARIANTS(pool_cpu), EXT_ISA_VARIANTS(pool_grad_cpu);

/* The tensors of a call, as lists. */
typedef struct operands {
  int64_t count;
  const ext_tensor *const *xs, *const *offsets;
  const int64_t *types;
  const ext_tensor *y;        /* or y_grad */
  ext_tensor *const *xs_grad; /* NULL for a pool */
  bool is_concat;
} operands;

/* Points the slot at x. Kernels take dense rows with any gap between them, as in a slice of
 * columns; any other layout is copied. */
static ext_status read_rows(ext_call *call, const ext_tensor *x, pool_slot *slot) {
  int ndim = ext_tensor_ndim(x);
  const int64_t *shape = ext_tensor_shape(x), *strides = ext_tensor_strides(x);
  ext_dtype dtype = ext_tensor_dtype(x);
  bool fits = slot->rows == 1 || strides[0] >= slot->width;
  for (int64_t d = ndim - 1, dense = 1; d > 0; dense *= shape[d--])
    fits &= shape[d] == 1 || strides[d] == dense;
  if (fits || slot->rows * slot->width == 0) {
    slot->x = ext_tensor_strided_data(x, dtype);
    if (slot->rows > 1 && slot->width > 0) slot->stride = strides[0];
    return EXT_OK;
  }
  void *data = ext_scratch(call, (size_t)ext_tensor_size(x) * ext_dtype_size(dtype));
  if (!data) return ext_last_status();
  slot->x = data;
  ext_tensor *copy =
      ext_tensor_wrap(ext_tensor_place(x), dtype, ndim, shape, (ext_memory){.data = data});
  ext_status status = copy ? ext_tensor_copy_from(copy, x) : ext_last_status();
  ext_tensor_release(copy);
  return status;
}

/* Gives the job its slots, and its width. */
static ext_status add_slots(ext_call *call, const operands *given, pool_slot *slots,
                            pool_job *job) {
  for (int64_t i = 0; i < given->count; i++) {
    const int64_t *shape = ext_tensor_shape(given->xs[i]);
    int64_t width = 1, column = job->y_width;
    for (int d = ext_tensor_ndim(given->xs[i]) - 1; d > 0; d--) width *= shape[d];
    job->y_width += width;
    if (given->xs_grad && !given->xs_grad[i]) continue;

    ext_dtype offsets_dtype = ext_tensor_dtype(given->offsets[i]);
    pool_slot *slot = &slots[job->slot_count++];
    *slot = (pool_slot){.offsets = ext_tensor_strided_data(given->offsets[i], offsets_dtype),
                        .rows = shape[0],
                        .width = width,
                        .stride = width,
                        .column = column,
                        .number = given->is_concat ? (int)i : -1,
                        .offsets_dtype = offsets_dtype,
                        .type = (pool_kind)given->types[i]};
    if (given->xs_grad) slot->x_grad = ext_tensor_mutable_data(given->xs_grad[i], job->dtype);
    if (!given->xs_grad || has_winners(slot->type)) EXT_TRY(read_rows(call, given->xs[i], slot));
  }
  job->slots = slots;
  return EXT_OK;
}

static ext_status run(ext_call *call, operands given) {
  pool_kernel *gpu[] = {EXT_GPU(pool_gpu), EXT_GPU(pool_grad_gpu)};
  pool_kernel *cpu[] = {EXT_ISA_PICK(pool_cpu), EXT_ISA_PICK(pool_grad_cpu)};
  bool is_gradient = given.xs_grad != NULL;
  pool_kernel *kernel = (ext_tensor_place(given.y).kind == EXT_PLACE_GPU ? gpu : cpu)[is_gradient];
  if (!kernel) return ext_fail(EXT_RUNTIME_ERROR, "it was built without CUDA");
  pool_job job = {.y = (void *)ext_tensor_data(given.y, ext_tensor_dtype(given.y)),
                  .stream = ext_tensor_stream(given.y),
                  .dtype = ext_tensor_dtype(given.y),
                  .sequences = ext_tensor_shape(given.y)[0],
                  .pad_value = is_gradient ? 0 : ext_attr_float(call, "pad_value")};

  pool_slot only, *slots = given.count > 1 ? malloc((size_t)given.count * sizeof *slots) : &only;
  if (!slots)
    return ext_fail(EXT_OUT_OF_MEMORY, "out of memory for %" PRId64 " slots", given.count);
  ext_status status = add_slots(call, &given, slots, &job);
  if (status == EXT_OK && job.slot_count > 0) status = kernel(call, &job);
  if (slots != &only) free(slots);
  return status;
}

static ext_status run_one(ext_call *call, const ext_tensor *y, ext_tensor *const *x_grad) {
  const ext_tensor *x = ext_input(call, "x"), *offsets = ext_input(call, "offsets");
  int64_t type = ext_attr_int(call, "pool_type");
  return run(call, (operands){1, &x, &offsets, &type, y, x_grad, false});
}

static ext_status run_concat(ext_call *call, const ext_tensor *y, ext_tensor *const *xs_grad) {
  return run(call,
             (operands){ext_dim(call, "N"), ext_inputs(call, "xs"), ext_inputs(call, "offsets"),
                        ext_attr_ints(call, "pool_types"), y, xs_grad, true});
}

static ext_status pool(ext_call *call) { return run_one(call, ext_output(call, "y"), NULL); }

static ext_status pool_concat(ext_call *call) {
  return run_concat(call, ext_output(call, "y"), NULL);
}

static ext_status pool_grad(ext_call *call) {
  ext_tensor *x_grad = ext_output(call, "x_grad");
  return run_one(call, ext_input(call, "y_grad"), &x_grad);
}

static ext_status pool_concat_grad(ext_call *call) {
  return run_concat(call, ext_input(call, "y_grad"), ext_outputs(call, "xs_grad"));
}

static ext_extent concat_width(ext_call *call) {
  const ext_tensor *const *xs = ext_inputs(call, "xs");
  ext_extent width = ext_extent_of(0);
  for (int64_t i = 0, count = ext_dim(call, "N"); i < count; i++)
    width = ext_extent_add(call, width, ext_extent_product(call, xs[i], 1));
  return width;
}

static ext_status concat_shape(ext_call *call) {
  ext_extent entries = ext_extent_at(call, ext_inputs(call, "offsets")[0], 0);
  ext_extent shape[] = {ext_extent_add(call, entries, ext_extent_of(-1)), concat_width(call)};
  return ext_set_output_shape(call, "y", 2, shape);
}

static ext_status concat_grad_shape(ext_call *call) {
  const ext_tensor *y_grad = ext_input(call, "y_grad");
  ext_extent width = concat_width(call);
  if (ext_extent_match(call, ext_extent_at(call, y_grad, 1), width)) return EXT_OK;
  return ext_fail(EXT_INVALID_ARGUMENT, "y_grad has shape %s, but the widths of xs add up to %s",
                  ext_shape_text(y_grad).chars, ext_extent_text(width).chars);
}

#define POOL_TYPES "sum | average/mean | sqrt | max | min | first | last"
#define FLOATS "T: float16 | bfloat16 | float32 | float64"

EXT_OP(sequence_pool) = {
    .doc =
        "Reduces rows offsets[i] to offsets[i + 1] of x to row i. An empty sequence gives "
        "pad_value.",
    .inputs = "x: strided T[rows, ...], offsets: int32 | int64[B + 1]",
    .attrs = "pool_type: " POOL_TYPES " = average, pad_value: float = 0",
    .outputs = "y: T[B, ...]",
    .types = FLOATS,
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
    .types = FLOATS,
    .cpu = pool_concat,
    .gpu = EXT_GPU(pool_concat),
    .shape = concat_shape,
};

EXT_OP(sequence_pool_grad) = {
    .doc = "The gradient of sequence_pool. For max and min, each column's first winner takes it.",
    .inputs =
        "x: strided T[rows, ...] read if pool_type is max | min, offsets: int32 | int64[B + 1], "
        "y_grad: T[B, ...]",
    .attrs = "pool_type: " POOL_TYPES " = average",
    .outputs = "x_grad: T[rows, ...]",
    .types = FLOATS,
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
    .types = FLOATS,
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
