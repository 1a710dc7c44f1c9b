#include <ext_tensor/isa.h>
#include <ext_tensor/shape.h>
#include <inttypes.h>
#include <stdlib.h>

#include "../typed_call.h"
#include "pool.h"

pool_kernel EXT_ISA_VARIANTS(pool_cpu);
pool_grad_kernel EXT_ISA_VARIANTS(pool_grad_cpu);

static pool_slot slot_of(const ext_tensor *x, bool reads_x, const ext_tensor *offsets, int64_t type,
                         int64_t column) {
  pool_slot slot = {.x = reads_x ? ext_tensor_data(x, ext_tensor_dtype(x)) : NULL,
                    .rows = ext_tensor_shape(x)[0],
                    .width = 1,
                    .column = column,
                    .offsets_dtype = ext_tensor_dtype(offsets),
                    .type = (pool_kind)type};
  slot.offsets = ext_tensor_data(offsets, slot.offsets_dtype);
  for (int d = 1; d < ext_tensor_ndim(x); d++) slot.width *= ext_tensor_shape(x)[d];
  return slot;
}

static ext_status run(ext_call *call, const pool_slot *slots, int64_t count, int64_t out_width,
                      bool is_concat) {
  ext_tensor *y = ext_output(call, "y");
  pool_job job = {
      .out = ext_tensor_mutable_data(y, ext_tensor_dtype(y)),
      .stream = ext_tensor_stream(y),
      .dtype = ext_tensor_dtype(y),
      .sequences = ext_dim(call, "B"),
      .out_width = out_width,
      .pad_value = ext_attr_float(call, "pad_value"),
      .is_concat = is_concat,
      .slot_count = count,
      .slots = slots,
  };
  pool_kernel *kernel =
      ext_tensor_place(y).kind == EXT_PLACE_GPU ? EXT_GPU(pool_gpu) : EXT_ISA_PICK(pool_cpu);
  return kernel ? kernel(call, &job) : ext_fail(EXT_RUNTIME_ERROR, "it was built without CUDA");
}

static ext_status pool(ext_call *call) {
  pool_slot slot = slot_of(ext_input(call, "x"), true, ext_input(call, "offsets"),
                           ext_attr_int(call, "pool_type"), 0);
  return run(call, &slot, 1, slot.width, false);
}

static ext_status pool_concat(ext_call *call) {
  const ext_tensor *const *xs = ext_inputs(call, "xs"), *const *offsets =
                                                            ext_inputs(call, "offsets");
  const int64_t *types = ext_attr_ints(call, "pool_types");
  int64_t count = ext_dim(call, "N"), column = 0;
  pool_slot *slots = malloc((size_t)count * sizeof *slots);
  if (!slots) return ext_fail(EXT_OUT_OF_MEMORY, "out of memory for %" PRId64 " slots", count);
  for (int64_t i = 0; i < count; i++) {
    slots[i] = slot_of(xs[i], true, offsets[i], types[i], column);
    column += slots[i].width;
  }
  ext_status status = run(call, slots, count, column, true);
  free(slots);
  return status;
}

static ext_status run_grad(ext_call *call, const pool_grad_slot *slots, int64_t count,
                           int64_t y_width) {
  const ext_tensor *y_grad = ext_input(call, "y_grad");
  pool_grad_job job = {
      .y_grad = ext_tensor_data(y_grad, ext_tensor_dtype(y_grad)),
      .stream = ext_tensor_stream(y_grad),
      .dtype = ext_tensor_dtype(y_grad),
      .sequences = ext_dim(call, "B"),
      .y_width = y_width,
      .slot_count = count,
      .slots = slots,
  };
  pool_grad_kernel *kernel = ext_tensor_place(y_grad).kind == EXT_PLACE_GPU
                                 ? EXT_GPU(pool_grad_gpu)
                                 : EXT_ISA_PICK(pool_grad_cpu);
  return kernel ? kernel(call, &job) : ext_fail(EXT_RUNTIME_ERROR, "it was built without CUDA");
}

static ext_status pool_grad(ext_call *call) {
  pool_kind type = (pool_kind)ext_attr_int(call, "pool_type");
  pool_grad_slot slot = {
      slot_of(ext_input(call, "x"), has_winners(type), ext_input(call, "offsets"), type, 0),
      ext_tensor_mutable_data(ext_output(call, "x_grad"), ext_type(call, "T")), -1};
  return run_grad(call, &slot, 1, slot.forward.width);
}

static ext_status pool_concat_grad(ext_call *call) {
  const ext_tensor *const *xs = ext_inputs(call, "xs");
  const ext_tensor *const *offsets = ext_inputs(call, "offsets");
  ext_tensor *const *xs_grad = ext_outputs(call, "xs_grad");
  const int64_t *types = ext_attr_ints(call, "pool_types");
  ext_dtype dtype = ext_type(call, "T");
  int64_t count = ext_dim(call, "N"), wanted = 0, column = 0;
  pool_grad_slot *slots = malloc((size_t)count * sizeof *slots);
  if (!slots) return ext_fail(EXT_OUT_OF_MEMORY, "out of memory for %" PRId64 " slots", count);
  for (int64_t i = 0; i < count; i++) {
    pool_slot slot = slot_of(xs[i], has_winners((pool_kind)types[i]), offsets[i], types[i], column);
    if (xs_grad[i])
      slots[wanted++] = (pool_grad_slot){slot, ext_tensor_mutable_data(xs_grad[i], dtype), i};
    column += slot.width;
  }
  ext_status status = wanted > 0 ? run_grad(call, slots, wanted, column) : EXT_OK;
  free(slots);
  return status;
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
    .inputs = "x: T[rows, ...], offsets: int32 | int64[B + 1]",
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
    .inputs = "xs: list(N <= 4096) T[_, *], offsets: list(N <= 4096) int32 | int64[B + 1]",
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
        "x: T[rows, ...] read if pool_type is max | min, offsets: int32 | int64[B + 1], "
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
        "xs: list(N <= 4096) T[_, *] read if pool_types is max | min, "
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
