/* The loop of a pointwise op's gradient. It computes a "term" for each element of the result, and
 * sums the terms over the dims along which the input was broadcast. For z = x * y, with x of shape
 * [B, C] and y of shape [C]:
 *
 *   x_grad[b, c] = z_grad[b, c] * y[c]                    stored as it is
 *   y_grad[c]    = sum over b of z_grad[b, c] * x[b, c]   summed
 *
 * One pass over the inputs computes both. A long sum leaves partial sums in scratch memory, which
 * the next pass adds up in the same way.
 *
 * The order of a sum depends only on the shapes, the dtype and the inputs' layout. It is the order
 * that suits a GPU (see sum_order.h), and the CPU keeps to it, so that both give the same bits. */
#pragma once

#include "loop/loop.h"

/* What to compute over a plan whose operands are a gradient, the inputs, and then any more
 * gradients. The first gradient is summed over the dims in which its stride is 0. The others have
 * the loop's shape, and are stored in the same pass so that the inputs are read once. */
typedef struct gradient_request {
  ext_place place;
  ext_dtype dtype; /* of the terms; they are computed and summed in its computing type */
  bool sums;       /* if false, the first gradient is stored like the others, in `dtype` */
  int input_count, output_count;
  int outputs[EXT_POINTWISE_MAX_INPUTS]; /* for each gradient, which output of the op it is */
  uint32_t summed_inputs;                /* a bit for each input that the first gradient reads */

  ext_pointwise_term terms[EXT_POINTWISE_MAX_INPUTS]; /* on the CPU, one for each gradient */
  ext_gradient_launcher *launch;                      /* on the GPU, with its context */
  const void *context;

  void *(*scratch)(ext_call *call, size_t bytes); /* allocates the partial sums */
  ext_call *call;
} gradient_request;

/* The plan must not be empty. A summed gradient's dtype is the terms' computing type, or a 16-bit
 * float that is computed in it. */
ext_status gradient_run(loop_plan *plan, const gradient_request *request);

/* Sums a plan's one input into its output, over the output's broadcast dims. Only `place`,
 * `scratch` and `call` of the request are used. */
ext_status gradient_add_up(loop_plan *plan, const gradient_request *request);

/* ---- For the files of this folder ---- */

/* One pass over the inputs. */
typedef struct gradient_pass {
  const gradient_request *request;
  const loop_plan *plan;
  ext_loop_cut order; /* if there is a sum */
  /* Operand 0 of this plan takes the sums, by their flat index: the gradient itself, or scratch
   * memory. NULL if nothing is summed. */
  const loop_plan *sums;
} gradient_pass;

typedef ext_status gradient_pass_runner(const gradient_pass *pass); /* sum_cpu.c */

/* Passes its one input on, to be summed. The context is the dtype. */
ext_gradient_launcher launch_partial_sums; /* sum_gpu.cu */
