/* Splits a plan into pieces that a kernel can index, and describes each piece to the kernels of
 * ext_tensor/pointwise.cuh. */
#include "loop/gpu_pieces.h"

#include <ext_tensor/numeric.h>
#include <stdlib.h>

#include "base/dtype.h"
#include "cuda/gpu.h"

enum {
  MIN_TILED_ROW = 32,  /* shorter rows leave most of a tile empty, and suit the cache as they are */
  MAX_PACK = 16,       /* a pack's bytes, and so the most elements that it can have */
  NEAR_BYTES = 256,    /* neighbours any further apart share no cache line that is worth a tile */
  LONG_SPAN = 1 << 23, /* elements, from which aligned stores pay for a second launch */
  CACHED_BYTES = 8 << 20, /* of a broadcast input; more may leave L2 before it is read again */
};

typedef struct piece_launcher {
  ext_loop_launcher *launch;
  const void *context;
  void *stream;
} piece_launcher;

/* Reads a `by_value` operand's one element, in its computing type. */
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

/* ext_loop_view's `grain`: the largest power of two, up to MAX_PACK, that divides the span's
 * length, the start's address and every outer stride, all counted in elements. That is the lowest
 * bit that is set in any of them. A broadcast span needs only the first. */
static int32_t grain_of(const loop_view *view) {
  uint64_t size = dtype_table[view->dtype].size, address = (uintptr_t)view->data;
  uint64_t bits = MAX_PACK | (uint64_t)(view->ndim > 1 ? view->shape[0] : 0);
  if (view->strides[0] != 0) {
    if (view->strides[0] != 1 || address % size != 0) return 0;
    bits |= address / size;
    for (int d = 1; d < view->ndim; d++) bits |= (uint64_t)view->strides[d];
  }
  return (int32_t)(bits & -bits);
}

ext_loop_view loop_gpu_view(const loop_plan *plan, int operand) {
  ext_loop_view result = {.outer_ndim = -1};
  if (plan->operands[operand].by_value) {
    read_value(&plan->operands[operand], result.value);
    return result;
  }
  loop_view view;
  loop_view_of(plan, operand, &view);
  result.data = view.data;
  result.run = (uint32_t)view.shape[0];
  result.stride = (uint32_t)view.strides[0];
  result.grain = grain_of(&view);
  result.outer_ndim = view.ndim - 1;
  for (int64_t d = 0, elements = 1; d < result.outer_ndim; d++) {
    elements *= view.shape[d];
    result.outer[d] =
        (ext_loop_dim){ext_loop_divisor_of((uint32_t)elements),
                       (uint32_t)(view.strides[d + 1] - view.shape[d] * view.strides[d])};
  }
  return result;
}

/* The dim along which an input returns to cache lines that an inner dim has moved on from, or 0.
 * Either the input is transposed, so that this dim has the smaller stride, or it is broadcast along
 * this dim and too large to stay in the cache. */
static int dim_to_tile(const loop_plan *plan, const loop_operand *input) {
  int64_t size = dtype_table[input->dtype].size, widest = 0, bytes = size, nearest = NEAR_BYTES;
  int best = 0;
  for (int d = 0; d < plan->ndim; d++) {
    int64_t stride = llabs(input->strides[d]) * size;
    bool comes_back = stride == 0 ? bytes > CACHED_BYTES : stride < widest;
    if (comes_back && stride < nearest) best = d, nearest = stride;
    widest = ext_max(widest, stride);
    if (stride != 0) bytes *= plan->shape[d];
  }
  return best;
}

/* The elements in one step of `dim`. */
static int64_t size_within(const loop_plan *plan, int dim) {
  int64_t size = 1;
  for (int d = 0; d < dim; d++) size *= plan->shape[d];
  return size;
}

ext_loop_extent loop_gpu_extent(const loop_plan *plan, bool may_tile) {
  ext_loop_extent extent = {.size = (uint32_t)plan->size,
                            .layer = (uint32_t)size_within(plan, plan->ndim - 1)};
  int64_t largest = 0;
  for (int i = 1; may_tile && plan->ndim > 1 && i < plan->operand_count; i++) {
    int dim = dim_to_tile(plan, &plan->operands[i]);
    int64_t row_length = size_within(plan, dim), elements = loop_distinct_elements(plan, i);
    if (row_length < MIN_TILED_ROW || elements <= largest) continue;
    extent.row_length = (uint32_t)row_length;
    extent.height = (uint32_t)plan->shape[dim];
    largest = elements;
  }
  return extent;
}

static void launch_piece(const loop_plan *plan, const piece_launcher *launcher) {
  ext_loop_view views[LOOP_MAX_OPERANDS];
  for (int i = 0; i < plan->operand_count; i++) views[i] = loop_gpu_view(plan, i);
  launcher->launch(&(ext_loop_piece){loop_gpu_extent(plan, true), views, launcher->stream},
                   launcher->context);
}

int loop_dim_to_split(const loop_plan *plan, int preferred) {
  if (plan->ndim > EXT_LOOP_DIMS || plan->size > EXT_LOOP_MAX_SPAN) return preferred;
  for (int i = 0; i < plan->operand_count; i++) {
    int64_t max_offset = 0, widest = 0;
    int widest_dim = 0;
    for (int d = 0; d < plan->ndim; d++) {
      int64_t reach = (plan->shape[d] - 1) * llabs(plan->operands[i].strides[d]);
      max_offset += reach;
      if (reach > widest) widest_dim = d;
      widest = ext_max(widest, reach);
    }
    if (max_offset > EXT_LOOP_MAX_SPAN) return widest_dim;
  }
  return -1;
}

/* Moves the first `first` steps of a dim from `plan` to `head`. */
static void split(loop_plan *plan, int dim, int64_t first, loop_plan *head) {
  int64_t whole = plan->shape[dim];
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

void loop_split_in_two(loop_plan *plan, int dim, loop_plan *head) {
  const int64_t alignment = 64; /* elements, so that the second part's packs stay aligned */
  int64_t first = plan->shape[dim] / 2;
  split(plan, dim, first > alignment ? first - first % alignment : first, head);
}

/* How many elements come before a long, dense output's first aligned pack, if they should get a
 * launch of their own; or else 0. Narrow elements are slow to store one by one, as a misaligned
 * output would need. */
static int64_t unaligned_head(const loop_plan *plan) {
  const loop_operand *out = &plan->operands[0];
  int64_t size = dtype_table[out->dtype].size;
  if (plan->ndim != 1 || plan->size < LONG_SPAN || size >= 4 || out->strides[0] != 1) return 0;
  return (int64_t)(-(uintptr_t)out->data % MAX_PACK) / size;
}

static void launch_pieces(loop_plan *plan, const piece_launcher *launcher) {
  for (;;) {
    loop_simplify(plan);
    int dim = loop_dim_to_split(plan, plan->ndim - 1);
    loop_plan head;
    if (dim >= 0) {
      loop_split_in_two(plan, dim, &head);
    } else if (unaligned_head(plan) > 0) {
      split(plan, 0, unaligned_head(plan), &head);
    } else {
      break;
    }
    launch_pieces(&head, launcher);
  }
  launch_piece(plan, launcher);
}

ext_status loop_run_gpu(loop_plan *plan, ext_place gpu, ext_loop_launcher *launch,
                        const void *context) {
  if (plan->size == 0) return EXT_OK;
  int previous;
  EXT_TRY(gpu_enter(gpu.index, &previous));
  launch_pieces(plan, &(piece_launcher){launch, context, place_stream(gpu)});
  ext_status status = gpu_launch_status();
  gpu_leave(gpu.index, previous);
  return status;
}
