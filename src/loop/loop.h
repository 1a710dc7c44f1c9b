/* The strided loop behind copies, casts and pointwise ops. It does the job of NumPy's nditer or
 * PyTorch's TensorIterator: it visits every element of operands that broadcast to one shape.
 *
 * A caller describes the loop in a `loop_plan`, and then runs it:
 *
 *   loop_start(&plan, ndim, shape);
 *   loop_add(&plan, ...);                the output, and then each input
 *   loop_run_cpu(&plan, body, context);  or loop_run_gpu, or loop_copy
 *
 * Running a plan first sorts its dims by stride and merges them, so a plan serves only once. Take
 * z = x + y, where x has shape [2, 3, 4] and y has shape [4]:
 *
 *                 as given     merged
 *   shape         4  3   2     4  6      dims are stored innermost first
 *   strides of z  1  4  12     1  4
 *   strides of x  1  4  12     1  4
 *   strides of y  1  0   0     1  0
 *
 * An element's "flat index" is its number in the loop's order, here 0 to 23. A "span" is
 * consecutive elements along the innermost dim. Where the loop is seen as a matrix, dim 0 runs
 * along a row and dim 1 down a column.
 *
 * plan.h rearranges plans. cpu_loop.h and gpu_pieces.h run them, and gradient.h adds the sums over
 * broadcast dims that gradients need. */
#pragma once

#include <ext_tensor/pointwise_loop.h>

enum {
  LOOP_MAX_NDIM = EXT_MAX_NDIM + 1, /* a copy of misaligned data adds a dim of bytes */
  LOOP_MAX_OPERANDS = EXT_POINTWISE_MAX_INPUTS + 1,       /* the inputs and one output */
  LOOP_MAX_WITH_GRADIENTS = 2 * EXT_POINTWISE_MAX_INPUTS, /* the inputs and a gradient for each */
};

/* An input or an output of a loop. */
typedef struct loop_operand {
  char *data;
  ext_dtype dtype;
  bool by_value; /* it is one element in CPU memory, which a GPU loop puts in its kernel's params */
  int64_t strides[LOOP_MAX_NDIM]; /* in elements; 0 along a broadcast dim */
} loop_operand;

/* Dims are stored innermost first. Operand 0 is the output, and the inputs follow it. A gradient's
 * loop may have more outputs, which follow the inputs. */
typedef struct loop_plan {
  int ndim, operand_count;
  int64_t size; /* the product of `shape` */
  int64_t shape[LOOP_MAX_NDIM];
  loop_operand operands[LOOP_MAX_WITH_GRADIENTS];
} loop_plan;

/* Starts a plan with no operands. `shape` is outermost first, as a tensor's is. */
void loop_start(loop_plan *plan, int ndim, const int64_t *shape);

/* Adds an operand, whose shape must broadcast to the plan's. `shape` and `strides` are outermost
 * first. */
loop_operand *loop_add(loop_plan *plan, const void *data, ext_dtype dtype, int ndim,
                       const int64_t *shape, const int64_t *strides);

/* Runs `body` over the plan. A NULL body passes the one input through, in its computing type. */
ext_status loop_run_cpu(loop_plan *plan, ext_pointwise_body *body, const void *context);

/* Calls `launch` for each piece of the plan (usually one), with the GPU's current stream. */
ext_status loop_run_gpu(loop_plan *plan, ext_place gpu, ext_loop_launcher *launch,
                        const void *context);

/* Copies the bits of the one input, which has the output's dtype. Of the three ways to run a plan,
 * only this one takes data that is not aligned to its elements' size. */
ext_status loop_copy(loop_plan *plan, ext_place place);
