/* Chooses among the CPU's loops (see cpu_loop.h), and shares the work among threads. */
#include "loop/cpu_loop.h"

#include <ext_tensor/numeric.h>

#include "base/cpu.h"
#include "base/dtype.h"

enum {
  GROUP_LENGTH = EXT_POINTWISE_LANES,
  /* Outputs this large would not stay in the cache anyway. */
  BYPASS_CACHE_BYTES = 12 << 20,
  /* A smaller operand may be in the cache already, and then prefetching it only costs time. */
  LARGE_OPERAND_BYTES = 6 << 20,
};

ext_status loop_parallel_for(const loop_plan *plan, int64_t items, ext_range_body *body,
                             void *context) {
  if (plan->size <= THREAD_GRAIN) return body(0, items, context);
  return ext_parallel_for(items, items / ext_ceil_div(plan->size, THREAD_GRAIN), body, context);
}

cpu_work cpu_work_for(const loop_plan *plan, const ext_pointwise_term *terms, int output_count) {
  cpu_work work = {.terms = terms, .output_count = output_count};
  int last_input = plan->operand_count - output_count;
  int64_t written = 0;
  bool in_place = false; /* then reading the input brings the output's lines into the cache */
  for (int i = 0; i < plan->operand_count; i++) {
    int64_t bytes = loop_distinct_elements(plan, i) * dtype_table[plan->operands[i].dtype].size;
    if (bytes >= LARGE_OPERAND_BYTES) work.large_operands |= 1U << i;
    if (i == 0 || i > last_input) written += bytes;
    in_place |= i > 0 && plan->operands[i].data == plan->operands[0].data;
  }
  work.bypasses_cache = written >= BYPASS_CACHE_BYTES && !in_place;
  return work;
}

typedef struct buffered_job {
  const loop_plan *plan;
  cpu_work work;
} buffered_job;

/* Threads split the flat indices at whole groups, so that no split makes a partial one. */
static ext_status run_groups(int64_t begin, int64_t end, void *context) {
  const buffered_job *job = context;
  return EXT_ISA_PICK(loop_run_buffered)(job->plan, &job->work, begin * GROUP_LENGTH,
                                         ext_min(end * GROUP_LENGTH, job->plan->size));
}

ext_status loop_run_terms_cpu(loop_plan *plan, const ext_pointwise_term *terms, int output_count) {
  EXT_TRY(cpu_check_isa());
  if (plan->size == 0) return EXT_OK;
  loop_simplify(plan);
  buffered_job job = {.plan = plan, .work = cpu_work_for(plan, terms, output_count)};
  if (EXT_ISA_PICK(loop_suits_row_by_row)(plan, &job.work))
    return EXT_ISA_PICK(loop_run_row_by_row)(plan, &job.work);
  int tile_dim = loop_dim_for_tiles(plan, &job.work);
  if (tile_dim == 0)
    return loop_parallel_for(plan, ext_ceil_div(plan->size, GROUP_LENGTH), run_groups, &job);
  loop_swap_dims(plan, 1, tile_dim);
  return loop_run_tiles(plan, &job.work);
}

ext_status loop_run_cpu(loop_plan *plan, ext_pointwise_body *body, const void *context) {
  return loop_run_terms_cpu(plan, &(ext_pointwise_term){body, context}, 1);
}
