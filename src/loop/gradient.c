/* Takes a gradient through its passes. */
#include "loop/gradient.h"

#include <ext_tensor/isa.h>
#include <ext_tensor/numeric.h>
#include <stdlib.h>

#include "base/dtype.h"
#include "cuda/gpu.h"
#include "loop/cut.h"

static ext_status launch_pass(const gradient_pass *pass) {
  const gradient_job *job = pass->job;
  ext_loop_view inputs[EXT_POINTWISE_MAX_INPUTS], outputs[EXT_POINTWISE_MAX_INPUTS] = {0};
  ext_gradient_piece piece = {.extent = loop_gpu_extent(pass->plan, !pass->sums),
                              .cut = pass->cut,
                              .summed = -1,
                              .input_count = job->input_count,
                              .inputs = inputs,
                              .outputs = outputs,
                              .stream = place_stream(job->place)};
  for (int i = 0; i < job->input_count; i++) inputs[i] = loop_gpu_view(pass->plan, 1 + i);
  outputs[job->outputs[0]] = loop_gpu_view(pass->sums ? pass->sums : pass->plan, 0);
  for (int i = 1; i < job->output_count; i++)
    outputs[job->outputs[i]] = loop_gpu_view(pass->plan, job->input_count + i);
  if (pass->sums) {
    piece.summed = job->outputs[0];
    piece.sums_dtype = pass->sums->operands[0].dtype;
  }
  job->launch(&piece, job->context);
  return gpu_launch_status();
}

/* Starts a plan from a dense array of partial sums, to the gradient of `plan`. */
static void start_rest(const loop_plan *plan, const gradient_job *job, loop_plan *rest) {
  loop_start(rest, 0, NULL);
  loop_add(rest, plan->operands[0].data, plan->operands[0].dtype, 0, NULL, NULL);
  loop_add(rest, NULL, ext_computing_dtype(job->dtype), 0, NULL, NULL);
}

static void add_outer_dim(loop_plan *rest, int64_t size, int64_t gradient_stride) {
  int d = rest->ndim++;
  rest->shape[d] = size;
  rest->operands[0].strides[d] = gradient_stride;
  rest->operands[1].strides[d] = rest->size;
  rest->size *= size;
}

static ext_status allocate_partial_sums(loop_plan *rest, const gradient_job *job) {
  loop_operand *partial = &rest->operands[1];
  partial->data = job->scratch(job->call, (size_t)rest->size * ext_dtype_size(partial->dtype));
  return partial->data ? EXT_OK : ext_last_status();
}

ext_status gradient_add_up(loop_plan *rest, const gradient_job *job) {
  gradient_job adding = {.place = job->place,
                         .dtype = rest->operands[1].dtype,
                         .sums = true,
                         .input_count = 1,
                         .output_count = 1,
                         .summed_inputs = 1,
                         .launch = EXT_GPU(launch_sum),
                         .context = &adding.dtype,
                         .scratch = job->scratch,
                         .call = job->call};
  return gradient_run(rest, &adding);
}

gradient_summer EXT_ISA_VARIANTS(sum_on_cpu);

/* The order of a sum may not suit the gradients that ride along. They then get a pass of their own.
 */
static ext_status run_pass_on_cpu(const gradient_pass *pass) {
  const loop_plan *plan = pass->plan;
  int stored = pass->job->output_count - 1;
  bool suits = true;
  for (int i = plan->operand_count - stored; i < plan->operand_count; i++)
    suits &= plan->operands[i].strides[0] == 1;
  if (suits) return EXT_ISA_PICK(sum_on_cpu)(pass);

  loop_plan part = *plan;
  gradient_job job = *pass->job;
  gradient_pass alone = *pass;
  part.operand_count -= stored;
  job.output_count = 1;
  alone.plan = &part;
  alone.job = &job;
  EXT_TRY(EXT_ISA_PICK(sum_on_cpu)(&alone));
  part.operands[0] = part.operands[part.operand_count];
  for (int i = 1; i < stored; i++, part.operand_count++)
    part.operands[part.operand_count] = part.operands[part.operand_count + 1];
  return loop_run_terms_cpu(&part, job.terms + 1, stored);
}

static ext_status run_pass(const gradient_pass *pass) {
  return place_is_gpu(pass->job->place) ? launch_pass(pass) : run_pass_on_cpu(pass);
}

static ext_status sum(loop_plan *plan, const gradient_job *job) {
  summed_dims dims;
  gradient_pass pass = {
      .job = job, .plan = plan, .cut = cut_for_summing(plan, job->dtype, job->place, &dims)};

  loop_plan rest, to_scratch;
  const int64_t *strides = plan->operands[0].strides;
  start_rest(plan, job, &rest);
  for (int d = 0; d < dims.first; d++) add_outer_dim(&rest, plan->shape[d], strides[d]);
  add_outer_dim(&rest, dims.parts, 0);
  for (int d = dims.end; d < plan->ndim; d++) add_outer_dim(&rest, plan->shape[d], strides[d]);
  loop_merge_dims(&rest);
  if (rest.size == loop_reach(&rest, 0)) {
    pass.sums = &rest;
    return run_pass(&pass);
  }

  EXT_TRY(allocate_partial_sums(&rest, job));
  const loop_operand *partial = &rest.operands[1];
  loop_start(&to_scratch, 1, &rest.size);
  loop_add(&to_scratch, partial->data, partial->dtype, 1, &rest.size, (int64_t[]){1});
  loop_add(&to_scratch, NULL, partial->dtype, 1, &rest.size, (int64_t[]){1});
  pass.sums = &to_scratch;
  EXT_TRY(run_pass(&pass));
  return gradient_add_up(&rest, job);
}

/* For a plan that is too large for one launch. Halves of a summed dim each give a partial sum. */
static ext_status run_in_halves(loop_plan *plan, const gradient_job *job, int dim) {
  bool adds_halves = dim_is_summed(plan, dim);
  loop_plan head, rest;
  if (adds_halves) {
    loop_operand *gradient = &plan->operands[0];
    start_rest(plan, job, &rest);
    for (int d = 0; d < plan->ndim; d++) {
      if (dim_is_summed(plan, d)) continue;
      add_outer_dim(&rest, plan->shape[d], gradient->strides[d]);
      gradient->strides[d] = rest.operands[1].strides[rest.ndim - 1];
    }
    add_outer_dim(&rest, 2, 0);
    EXT_TRY(allocate_partial_sums(&rest, job));
    gradient->data = rest.operands[1].data;
    gradient->dtype = rest.operands[1].dtype;
  }
  loop_halve(plan, dim, &head);
  if (adds_halves)
    plan->operands[0].data += rest.size / 2 * dtype_table[rest.operands[1].dtype].size;
  EXT_TRY(gradient_run(&head, job));
  EXT_TRY(gradient_run(plan, job));
  return adds_halves ? gradient_add_up(&rest, job) : EXT_OK;
}

/* The outermost dim, unless that would leave more partial sums than each of them has terms. */
static int dim_to_halve_first(const loop_plan *plan) {
  int64_t sums = loop_reach(plan, 0);
  int d = plan->ndim - 1;
  while (sums > plan->size / sums && dim_is_summed(plan, d)) d--;
  return d;
}

static bool innermost_dim_is_kept(const loop_plan *plan, int operand) {
  const int64_t *strides = plan->operands[operand].strides;
  for (int d = 0; d < plan->ndim; d++) {
    if (llabs(strides[d]) == 1) return !dim_is_summed(plan, d);
  }
  return false;
}

/* The input whose layout a sum follows: the largest. Of two layouts it takes one that is summed by
 * columns, as a block then reads a tile, which suits the other as well. */
static int leading_input(const loop_plan *plan, const gradient_job *job) {
  int leader = 1;
  int64_t best = 0;
  for (int i = 1; i <= job->input_count; i++) {
    if (!(job->summed_inputs >> (i - 1) & 1)) continue;
    int64_t score = 2 * loop_reach(plan, i) + innermost_dim_is_kept(plan, i);
    if (score >= best) leader = i;
    best = ext_max(best, score);
  }
  return leader;
}

ext_status gradient_run(loop_plan *plan, const gradient_job *job) {
  bool on_gpu = place_is_gpu(job->place);
  if (!on_gpu && !job->sums) return loop_run_terms_cpu(plan, job->terms, job->output_count);
  loop_sort_dims(plan, job->sums ? leading_input(plan, job) : 0);
  loop_merge_dims(plan);
  int dim = on_gpu ? loop_dim_to_halve(plan, dim_to_halve_first(plan)) : -1;
  if (dim >= 0) return run_in_halves(plan, job, dim);
  if (job->sums) return sum(plan, job);
  return launch_pass(&(gradient_pass){.job = job, .plan = plan});
}
