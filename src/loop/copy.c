/* A strided copy between operands of one dtype. Only the size of an element matters, so every dtype
 * is copied as one of five. */
#include "base/dtype.h"
#include "cuda/gpu.h"
#include "loop/loop.h"

ext_loop_launcher launch_copy; /* in copy_gpu.cu; its context is the element's size, as an int */

/* Adds a dim that runs through the bytes of each element, since bytes need no alignment. */
static void split_into_bytes(loop_plan *plan, int size) {
  int added = plan->ndim++;
  plan->shape[added] = size;
  plan->size *= size;
  for (int i = 0; i < plan->operand_count; i++) {
    for (int d = 0; d < added; d++) plan->operands[i].strides[d] *= size;
    plan->operands[i].strides[added] = 1;
  }
}

ext_status loop_copy(loop_plan *plan, ext_place place) {
  static const ext_dtype dtype_of_size[] = {
      [1] = EXT_UINT8, [2] = EXT_UINT16, [4] = EXT_UINT32, [8] = EXT_UINT64, [16] = EXT_COMPLEX128};
  loop_operand *to = &plan->operands[0], *from = &plan->operands[1];
  int size = dtype_table[to->dtype].size;
  if (((uintptr_t)to->data | (uintptr_t)from->data) % (uintptr_t)size != 0) {
    split_into_bytes(plan, size);
    size = 1;
  }
  to->dtype = from->dtype = dtype_of_size[size];
  if (place_is_gpu(place)) return loop_run_gpu(plan, place, EXT_GPU(launch_copy), &size);
  return loop_run_cpu(plan, NULL, NULL);
}
