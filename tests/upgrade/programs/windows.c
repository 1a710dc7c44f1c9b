/* A plain op with a shape rule, scratch, threads and a bad value. */
#include "windows.h"

#include <ext_tensor/shape.h>

ext_status describe_negative(ext_fault fault) {
  return ext_fail(EXT_OUT_OF_RANGE, "x[%d] is %d", (int)fault.values[0], (int)fault.values[1]);
}

static ext_status window_sums_shape(ext_call *call) {
  const ext_tensor *x = ext_input(call, "x");
  int64_t window = ext_attr_int(call, "window");
  if (window < 1)
    return ext_fail(EXT_INVALID_ARGUMENT, "%s has no empty window", ext_shape_text(x).chars);
  ext_extent count = ext_extent_add(call, ext_extent_at(call, x, 0), ext_extent_of(1 - window));
  return ext_set_output_shape(call, "y", 1, &count);
}

typedef struct job {
  const int64_t *totals;
  int64_t window, *y;
} job;

static ext_status subtract(int64_t begin, int64_t end, void *context) {
  const job *j = context;
  for (int64_t i = begin; i < end; i++) j->y[i] = j->totals[i + j->window] - j->totals[i];
  return EXT_OK;
}

static ext_status window_sums_cpu(ext_call *call) {
  const int32_t *x = ext_tensor_data(ext_input(call, "x"), EXT_INT32);
  int64_t length = ext_dim(call, "L");
  int64_t *totals = ext_scratch(call, (size_t)(length + 1) * sizeof *totals);
  if (!totals) return ext_last_status();
  totals[0] = 0;
  for (int64_t i = 0; i < length; i++) {
    if (x[i] < 0) return describe_negative((ext_fault){{i, x[i]}});
    totals[i + 1] = totals[i] + x[i];
  }
  ext_tensor *y = ext_output(call, "y");
  job j = {totals, ext_attr_int(call, "window"), ext_tensor_mutable_data(y, EXT_INT64)};
  return ext_parallel_for(ext_tensor_size(y), 16, subtract, &j);
}

EXT_OP(window_sums) = {
    .doc = "Sums each window of counts, none of which may be negative.",
    .inputs = "x: int32[L]",
    .attrs = "window: int = 2",
    .outputs = "y: int64[*]",
    .cpu = window_sums_cpu,
    .gpu = EXT_GPU(window_sums_gpu),
    .shape = window_sums_shape,
};
