/* Non-maximum suppression: goes through boxes from the best score down, and drops each one that
 * overlaps a kept box too much. This file has the declaration and the CPU kernel. */
#include "nms.h"

#include <stdlib.h>

static int best_first(const void *a, const void *b) {
  const candidate *first = a, *second = b;
  return goes_before(*second, *first) - goes_before(*first, *second);
}

static ext_status nms_cpu(ext_call *call) {
  const float *boxes = ext_tensor_data(ext_input(call, "boxes"), EXT_FLOAT32);
  const float *scores = ext_tensor_data(ext_input(call, "scores"), EXT_FLOAT32);
  float threshold = (float)ext_attr_float(call, "iou_threshold");
  int64_t total = ext_dim(call, "N"), count = 0;
  candidate *order = ext_scratch(call, (size_t)total * sizeof *order);
  if (!order) return ext_last_status();
  for (int64_t i = 0; i < total; i++) order[i] = candidate_at(scores, i);
  qsort(order, (size_t)total, sizeof *order, best_first);

  /* The kept boxes collect at the front of `order`. */
  for (int64_t i = 0; i < total; i++) {
    bool covered = false;
    for (int64_t k = 0; k < count && !covered; k++)
      covered = overlaps(&boxes[4 * order[k].index], &boxes[4 * order[i].index], threshold);
    if (!covered) order[count++] = order[i];
  }

  /* The output is declared `[?]`, so it has no size and no memory until now. */
  ext_tensor *output = ext_output(call, "kept");
  EXT_TRY(ext_tensor_reshape(output, 1, &count));
  int64_t *kept = ext_tensor_mutable_data(output, EXT_INT64);
  if (!kept) return ext_last_status();
  for (int64_t i = 0; i < count; i++) kept[i] = order[i].index;
  return EXT_OK;
}

ext_kernel nms_gpu;

EXT_OP(nms) = {
    .doc = "The boxes, best first, that no better kept box overlaps by more than iou_threshold.",
    .inputs = "boxes: float32[N, 4], scores: float32[N]",
    .attrs = "iou_threshold: float = 0.5",
    .outputs = "kept: int64[?]",
    .cpu = nms_cpu,
    .gpu = EXT_GPU(nms_gpu),
};
