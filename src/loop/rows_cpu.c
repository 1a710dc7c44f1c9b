/* A CPU loop whose operands are in the cache, and are all dense along its rows. With nothing to
 * stage and no memory to wait for, a body can take each row where it lies. */
#include <ext_tensor/numeric.h>

#include "base/dtype.h"
#include "loop/loop.h"

enum {
  LANES = EXT_POINTWISE_LANES,
  LONG_ROW = 3 * LANES, /* pays for its calls, and for a last group that overlaps the one before */
  MAX_ROW = 4096,       /* longer ones cost a walk no more, and may be too few to share */
  MIN_PLANE = 1024,     /* elements in the first two dims; each plane takes divisions to find */
};

typedef struct job {
  const loop_plan *plan;
  ext_pointwise_term term;
} job;

bool loop_suits_rows(const loop_plan *plan, const loop_work *work) {
  if (plan->ndim < 2 || plan->shape[0] > MAX_ROW || work->streams || work->prefetched ||
      work->output_count > 1 || !work->terms[0].body)
    return false;
  if (plan->shape[0] * plan->shape[1] < MIN_PLANE) return false;
  bool ragged = plan->shape[0] % LANES != 0, has_gaps = false;
  for (int i = 0; i < plan->operand_count; i++) {
    const loop_operand *o = &plan->operands[i];
    bool overwritten = i > 0 && o->data == plan->operands[0].data;
    if (o->strides[0] != 1 || ext_computing_dtype(o->dtype) != o->dtype || (ragged && overwritten))
      return false;
    has_gaps |= o->strides[1] != plan->shape[0] && o->strides[1] != 0;
  }
  /* A walk repeats a short row that is broadcast, and so takes many rows at once. */
  return plan->shape[0] >= LONG_ROW || (has_gaps && !ragged);
}

static ext_status run_rows(int64_t begin, int64_t end, void *context) {
  const loop_plan *plan = ((const job *)context)->plan;
  const ext_pointwise_term term = ((const job *)context)->term;
  const int count = plan->operand_count;
  const int64_t length = plan->shape[0];
  const void *rows[LOOP_MAX_OPERANDS] = {0}, *tails[LOOP_MAX_OPERANDS] = {0};
  int64_t steps[LOOP_MAX_OPERANDS];
  for (int64_t row = begin; row < end;) {
    for (int i = 0; i < count; i++) {
      const loop_operand *o = &plan->operands[i];
      int64_t size = dtype_table[o->dtype].size, offset = 0;
      for (int64_t d = 1, rest = row; d < plan->ndim; rest /= plan->shape[d++])
        offset += rest % plan->shape[d] * o->strides[d];
      rows[i] = o->data + offset * size;
      tails[i] = o->data + (offset + length - LANES) * size;
      steps[i] = o->strides[1] * size;
    }
    for (int64_t last = ext_min(end, row - row % plan->shape[1] + plan->shape[1]); row < last;
         row++) {
      EXT_TRY(term.body(length / LANES, (void *)rows[0], rows + 1, term.context));
      for (int i = 0; i < count; i++) rows[i] = (const char *)rows[i] + steps[i];
      if (length % LANES == 0) continue;
      EXT_TRY(term.body(1, (void *)tails[0], tails + 1, term.context));
      for (int i = 0; i < count; i++) tails[i] = (const char *)tails[i] + steps[i];
    }
  }
  return EXT_OK;
}

ext_status loop_run_rows(const loop_plan *plan, ext_pointwise_term term) {
  return loop_share(plan, plan->size / plan->shape[0], run_rows, &(job){plan, term});
}
