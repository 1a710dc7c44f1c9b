/* Cuts a loop into pieces that the kernel of ext_tensor/pointwise.cuh can index in 32 bits. */
#include <ext_tensor/numeric.h>
#include <stdlib.h>

#include "base/dtype.h"
#include "cuda/gpu.h"
#include "loop/loop.h"

enum {
  MAX_SPAN = 1 << 30, /* of indices and offsets, with room for the kernel to step past an end */
  MIN_TILED_ROW = 32, /* shorter rows leave most of a tile empty, and suit the cache as they are */
};

typedef struct job {
  ext_loop_launcher *launch;
  const void *context;
  void *stream;
} job;

static ext_loop_dim dim_of(int64_t size, int64_t stride) {
  uint32_t shift = 0;
  while ((INT64_C(1) << shift) < size) shift++;
  uint64_t multiplier = ((uint64_t)((INT64_C(1) << shift) - size) << 32) / (uint64_t)size + 1;
  return (ext_loop_dim){(uint32_t)size, (uint32_t)multiplier, shift, (int32_t)stride};
}

static void read_value(const loop_operand *operand, void *value) {
  uint16_t bits;
  if (operand->dtype == ext_computing_dtype(operand->dtype)) {
    memcpy(value, operand->data, ext_dtype_size(operand->dtype));
    return;
  }
  memcpy(&bits, operand->data, sizeof bits);
  float wide = operand->dtype == EXT_FLOAT16 ? ext_float16_to_float((ext_float16){bits})
                                             : ext_bfloat16_to_float((ext_bfloat16){bits});
  memcpy(value, &wide, sizeof wide);
}

ext_loop_view loop_gpu_view(const loop_plan *plan, int operand) {
  ext_loop_view result = {0};
  if (plan->operands[operand].by_value) {
    read_value(&plan->operands[operand], result.value);
    return result;
  }
  loop_view view;
  loop_view_of(plan, operand, &view);
  result.data = view.data;
  result.ndim = view.ndim;
  for (int d = 0; d < view.ndim; d++) result.dims[d] = dim_of(view.shape[d], view.strides[d]);
  return result;
}

int64_t loop_tiled_row(const loop_plan *plan) {
  int64_t length = 1;
  for (int d = loop_transposed_dim(plan) - 1; d >= 0; d--) length *= plan->shape[d];
  return length >= MIN_TILED_ROW ? length : 0;
}

static void launch_piece(const loop_plan *plan, const job *j) {
  ext_loop_view views[LOOP_MAX_OPERANDS];
  for (int i = 0; i < plan->operand_count; i++) views[i] = loop_gpu_view(plan, i);
  j->launch(
      &(ext_loop_piece){(uint32_t)plan->size, (uint32_t)loop_tiled_row(plan), views, j->stream},
      j->context);
}

int loop_dim_to_halve(const loop_plan *plan, int preferred) {
  if (plan->ndim > EXT_LOOP_DIMS || plan->size > MAX_SPAN) return preferred;
  for (int i = 0; i < plan->operand_count; i++) {
    int64_t span = 0, widest = 0;
    int widest_dim = 0;
    for (int d = 0; d < plan->ndim; d++) {
      int64_t reach = (plan->shape[d] - 1) * llabs(plan->operands[i].strides[d]);
      span += reach;
      if (reach > widest) widest_dim = d;
      widest = ext_max(widest, reach);
    }
    if (span > MAX_SPAN) return widest_dim;
  }
  return -1;
}

void loop_halve(loop_plan *plan, int dim, loop_plan *head) {
  const int64_t alignment = 64; /* elements, so that both halves keep their wide accesses */
  int64_t whole = plan->shape[dim], first = whole / 2;
  if (first > alignment) first -= first % alignment;

  *head = *plan;
  head->shape[dim] = first;
  head->size = plan->size / whole * first;
  plan->shape[dim] -= first;
  plan->size -= head->size;
  for (int i = 0; i < plan->operand_count; i++) {
    loop_operand *operand = &plan->operands[i];
    operand->data += first * operand->strides[dim] * dtype_table[operand->dtype].size;
  }
}

static void launch_pieces(loop_plan *plan, const job *j) {
  for (;;) {
    loop_simplify(plan);
    int dim = loop_dim_to_halve(plan, plan->ndim - 1);
    if (dim < 0) break;
    loop_plan head;
    loop_halve(plan, dim, &head);
    launch_pieces(&head, j);
  }
  launch_piece(plan, j);
}

ext_status loop_run_gpu(loop_plan *plan, ext_place gpu, ext_loop_launcher *launch,
                        const void *context) {
  if (plan->size == 0) return EXT_OK;
  int previous;
  EXT_TRY(gpu_enter(gpu.index, &previous));
  launch_pieces(plan, &(job){launch, context, place_stream(gpu)});
  ext_status status = gpu_launch_status();
  gpu_leave(gpu.index, previous);
  return status;
}
