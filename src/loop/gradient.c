/* Plans and runs the passes of a gradient, on either device. A long sum goes like this:
 *
 *   inputs --terms, summed by chunks--> partial sums --summed by chunks--> ... --> gradient
 *
 * A plan named `next_pass` has the partial sums as its input, and the gradient as its output. */
#include "loop/gradient.h"

#include <ext_tensor/isa.h>
#include <ext_tensor/numeric.h>
#include <stdlib.h>

#include "base/dtype.h"
#include "cuda/gpu.h"
#include "loop/cpu_loop.h"
#include "loop/gpu_pieces.h"
#include "loop/sum_order.h"

static ext_status launch_pass(const gradient_pass *pass) {
  const gradient_request *request = pass->request;
  ext_loop_view inputs[EXT_POINTWISE_MAX_INPUTS], outputs[EXT_POINTWISE_MAX_INPUTS] = {0};
  ext_gradient_piece piece = {.extent = loop_gpu_extent(pass->plan, !pass->sums),
                              .cut = pass->order,
                              .summed = -1,
                              .input_count = request->input_count,
                              .inputs = inputs,
                              .outputs = outputs,
                              .stream = place_stream(request->place)};
  for (int i = 0; i < request->input_count; i++) inputs[i] = loop_gpu_view(pass->plan, 1 + i);
  outputs[request->outputs[0]] = loop_gpu_view(pass->sums ? pass->sums : pass->plan, 0);
  for (int i = 1; i < request->output_count; i++)
    outputs[request->outputs[i]] = loop_gpu_view(pass->plan, request->input_count + i);
  if (pass->sums) {
    piece.summed = request->outputs[0];
    piece.sums_dtype = pass->sums->operands[0].dtype;
  }
  request->launch(&piece, request->context);
  return gpu_launch_status();
}

/* Starts the plan of the next pass, with no dims yet, and no memory for the partial sums. */
static void start_next_pass(const loop_plan *plan, const gradient_request *request,
                            loop_plan *next_pass) {
  loop_start(next_pass, 0, NULL);
  loop_add(next_pass, plan->operands[0].data, plan->operands[0].dtype, 0, NULL, NULL);
  loop_add(next_pass, NULL, ext_computing_dtype(request->dtype), 0, NULL, NULL);
}

/* Adds a dim to the next pass. The partial sums are dense, and a `gradient_stride` of 0 sums the
 * dim. */
static void add_outer_dim(loop_plan *next_pass, int64_t size, int64_t gradient_stride) {
  int d = next_pass->ndim++;
  next_pass->shape[d] = size;
  next_pass->operands[0].strides[d] = gradient_stride;
  next_pass->operands[1].strides[d] = next_pass->size;
  next_pass->size *= size;
}

static ext_status allocate_partial_sums(loop_plan *next_pass, const gradient_request *request) {
  loop_operand *partial = &next_pass->operands[1];
  partial->data =
      request->scratch(request->call, (size_t)next_pass->size * ext_dtype_size(partial->dtype));
  return partial->data ? EXT_OK : ext_last_status();
}

ext_status gradient_add_up(loop_plan *next_pass, const gradient_request *request) {
  gradient_request adding = {.place = request->place,
                             .dtype = next_pass->operands[1].dtype,
                             .sums = true,
                             .input_count = 1,
                             .output_count = 1,
                             .summed_inputs = 1,
                             .launch = EXT_GPU(launch_partial_sums),
                             .context = &adding.dtype,
                             .scratch = request->scratch,
                             .call = request->call};
  return gradient_run(next_pass, &adding);
}

gradient_pass_runner EXT_ISA_VARIANTS(gradient_sum_on_cpu);

/* The order of a sum may not follow the memory of the gradients that are only stored. Those then
 * get a pass of their own. */
static ext_status run_pass_on_cpu(const gradient_pass *pass) {
  const loop_plan *plan = pass->plan;
  int stored = pass->request->output_count - 1;
  bool suits = true;
  for (int i = plan->operand_count - stored; i < plan->operand_count; i++)
    suits &= plan->operands[i].strides[0] == 1;
  if (suits) return EXT_ISA_PICK(gradient_sum_on_cpu)(pass);

  loop_plan part = *plan;
  gradient_request request = *pass->request;
  gradient_pass alone = *pass;
  part.operand_count -= stored;
  request.output_count = 1;
  alone.plan = &part;
  alone.request = &request;
  EXT_TRY(EXT_ISA_PICK(gradient_sum_on_cpu)(&alone));
  /* The first stored gradient takes the summed one's position, and the others move down. */
  part.operands[0] = part.operands[part.operand_count];
  for (int i = 1; i < stored; i++, part.operand_count++)
    part.operands[part.operand_count] = part.operands[part.operand_count + 1];
  return loop_run_terms_cpu(&part, request.terms + 1, stored);
}

static ext_status run_pass(const gradient_pass *pass) {
  return place_is_gpu(pass->request->place) ? launch_pass(pass) : run_pass_on_cpu(pass);
}

/* Runs a pass that sums, and then any further passes. */
static ext_status run_summing_passes(loop_plan *plan, const gradient_request *request) {
  summed_dims dims;
  gradient_pass pass = {.request = request,
                        .plan = plan,
                        .order = choose_sum_order(plan, request->dtype, request->place, &dims)};

  loop_plan next_pass, to_scratch;
  const int64_t *strides = plan->operands[0].strides;
  start_next_pass(plan, request, &next_pass);
  for (int d = 0; d < dims.first; d++) add_outer_dim(&next_pass, plan->shape[d], strides[d]);
  add_outer_dim(&next_pass, dims.parts, 0);
  for (int d = dims.end; d < plan->ndim; d++) add_outer_dim(&next_pass, plan->shape[d], strides[d]);
  loop_merge_dims(&next_pass);
  /* If no dim is left to sum, this pass writes the gradient itself. */
  if (next_pass.size == loop_distinct_elements(&next_pass, 0)) {
    pass.sums = &next_pass;
    return run_pass(&pass);
  }

  EXT_TRY(allocate_partial_sums(&next_pass, request));
  const loop_operand *partial = &next_pass.operands[1];
  loop_start(&to_scratch, 1, &next_pass.size);
  loop_add(&to_scratch, partial->data, partial->dtype, 1, &next_pass.size, (int64_t[]){1});
  loop_add(&to_scratch, NULL, partial->dtype, 1, &next_pass.size, (int64_t[]){1});
  pass.sums = &to_scratch;
  EXT_TRY(run_pass(&pass));
  return gradient_add_up(&next_pass, request);
}

/* Runs a plan that is too large for one launch as two, split along `dim`. If that dim is summed,
 * each part writes partial sums in the gradient's shape, and a last pass adds the two. */
static ext_status run_in_two_parts(loop_plan *plan, const gradient_request *request, int dim) {
  bool adds_parts = dim_is_summed(plan, dim);
  loop_plan head, next_pass;
  if (adds_parts) {
    loop_operand *gradient = &plan->operands[0];
    start_next_pass(plan, request, &next_pass);
    for (int d = 0; d < plan->ndim; d++) {
      if (dim_is_summed(plan, d)) continue;
      add_outer_dim(&next_pass, plan->shape[d], gradient->strides[d]);
      gradient->strides[d] = next_pass.operands[1].strides[next_pass.ndim - 1];
    }
    add_outer_dim(&next_pass, 2, 0);
    EXT_TRY(allocate_partial_sums(&next_pass, request));
    gradient->data = next_pass.operands[1].data;
    gradient->dtype = next_pass.operands[1].dtype;
  }
  loop_split_in_two(plan, dim, &head);
  if (adds_parts)
    plan->operands[0].data += next_pass.size / 2 * dtype_table[next_pass.operands[1].dtype].size;
  EXT_TRY(gradient_run(&head, request));
  EXT_TRY(gradient_run(plan, request));
  return adds_parts ? gradient_add_up(&next_pass, request) : EXT_OK;
}

/* The outermost dim, unless it is summed and the gradient has more elements than each has terms.
 * Splitting it would then take much scratch memory, so the outermost kept dim is split. */
static int preferred_dim_to_split(const loop_plan *plan) {
  int64_t sums = loop_distinct_elements(plan, 0);
  int d = plan->ndim - 1;
  while (sums > plan->size / sums && dim_is_summed(plan, d)) d--;
  return d;
}

/* Whether the dim along which an operand is contiguous is one that is not summed. */
static bool innermost_dim_is_kept(const loop_plan *plan, int operand) {
  const int64_t *strides = plan->operands[operand].strides;
  for (int d = 0; d < plan->ndim; d++) {
    if (llabs(strides[d]) == 1) return !dim_is_summed(plan, d);
  }
  return false;
}

/* The input whose memory order a sum follows: the largest that it reads. Between equals it prefers
 * one whose contiguous dim is kept. A block then reads a tile of rows and columns, which suits the
 * other input's layout as well. */
static int leading_input(const loop_plan *plan, const gradient_request *request) {
  int leader = 1;
  int64_t best = 0;
  for (int i = 1; i <= request->input_count; i++) {
    if (!(request->summed_inputs >> (i - 1) & 1)) continue;
    int64_t score = 2 * loop_distinct_elements(plan, i) + innermost_dim_is_kept(plan, i);
    if (score >= best) leader = i;
    best = ext_max(best, score);
  }
  return leader;
}

ext_status gradient_run(loop_plan *plan, const gradient_request *request) {
  bool on_gpu = place_is_gpu(request->place);
  if (!on_gpu && !request->sums)
    return loop_run_terms_cpu(plan, request->terms, request->output_count);
  loop_sort_dims(plan, request->sums ? leading_input(plan, request) : 0);
  loop_merge_dims(plan);
  int dim = on_gpu ? loop_dim_to_split(plan, preferred_dim_to_split(plan)) : -1;
  if (dim >= 0) return run_in_two_parts(plan, request, dim);
  if (request->sums) return run_summing_passes(plan, request);
  return launch_pass(&(gradient_pass){.request = request, .plan = plan});
}
