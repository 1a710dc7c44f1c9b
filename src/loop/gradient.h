/* The loop of a pointwise gradient, which computes its terms and sums them in one pass.
 *
 * The order of a sum follows from the shapes, the dtype and the layout of its inputs alone. It is
 * the one that suits a GPU (see ext_loop_cut), and the CPU keeps to it, so that both give the same
 * bits. What one pass leaves of a long sum, the next adds up in the same way.
 */
#pragma once

#include "loop/loop.h"

/* What goes with a plan whose operands are a gradient, the inputs, and then any more
 * gradients. The first is summed over the dims in which its stride is 0. The others have the
 * loop's shape, and ride along so that the inputs are read once. */
typedef struct gradient_job {
  ext_place place;
  ext_dtype dtype; /* of the terms, were they rounded */
  bool sums;       /* else the first gradient too has that dtype and the loop's shape */
  int input_count, output_count;
  int outputs[EXT_POINTWISE_MAX_INPUTS]; /* the op's numbers for the gradients */
  uint32_t summed_inputs;                /* those that the first one reads, a bit for each */

  ext_pointwise_term terms[EXT_POINTWISE_MAX_INPUTS]; /* on the CPU, one for each gradient */
  ext_gradient_launcher *launch;
  const void *context;

  void *(*scratch)(ext_call *call, size_t bytes);
  ext_call *call;
} gradient_job;

/* The plan must not be empty. A summed gradient has the terms' computing type, or a half of it. */
ext_status gradient_run(loop_plan *plan, const gradient_job *job);

/* Sums a plan's one input into its output. Of the job, only the place and the scratch count. */
ext_status gradient_add_up(loop_plan *rest, const gradient_job *job);

/* ---- For the files of this folder ---- */

typedef struct gradient_pass {
  const gradient_job *job;
  const loop_plan *plan;
  ext_loop_cut cut;
  const loop_plan *sums; /* its output takes the sums, one after another; or NULL */
} gradient_pass;

typedef ext_status gradient_summer(const gradient_pass *pass); /* sum_cpu.c */

/* Passes its one input on, to be summed. The context is the dtype. */
ext_gradient_launcher launch_sum; /* sum_gpu.cu */
