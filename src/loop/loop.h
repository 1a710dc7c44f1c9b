/* A loop over operands of one broadcast shape, shared by copies, casts and pointwise ops. */
#pragma once

#include <ext_tensor/pointwise_loop.h>

enum {
  LOOP_MAX_NDIM = EXT_MAX_NDIM + 1, /* a copy of misaligned data adds a dim of bytes */
  LOOP_MAX_OPERANDS = EXT_POINTWISE_MAX_INPUTS + 1,
};

typedef struct loop_operand {
  char *data;
  ext_dtype dtype;
  bool by_value; /* one element in CPU memory, which a GPU loop passes to its kernel */
  int64_t strides[LOOP_MAX_NDIM];
} loop_operand;

/* Dims are stored innermost first. Operand 0 is the output. */
typedef struct loop_plan {
  int ndim, operand_count;
  int64_t size;
  int64_t shape[LOOP_MAX_NDIM];
  loop_operand operands[LOOP_MAX_OPERANDS];
} loop_plan;

/* Start with the output's shape, add the output and then the inputs, which broadcast to it, and
 * run. Running reorders the plan. Shapes and strides are given outermost first, as tensors have
 * them. */
void loop_start(loop_plan *plan, int ndim, const int64_t *shape);
loop_operand *loop_add(loop_plan *plan, const void *data, ext_dtype dtype, int ndim,
                       const int64_t *shape, const int64_t *strides);

/* A NULL body passes the one input through, in its computing type. */
ext_status loop_run_cpu(loop_plan *plan, ext_pointwise_body *body, const void *context);
ext_status loop_run_gpu(loop_plan *plan, ext_place gpu, ext_loop_launcher *launch,
                        const void *context);

/* Copies the bits of one input of the output's dtype. Only this takes misaligned data. */
ext_status loop_copy(loop_plan *plan, ext_place place);

/* ---- For the files of this folder ---- */

/* Sorts the dims by the output's strides, and merges those that every operand walks as one. */
void loop_simplify(loop_plan *plan);
void loop_swap_dims(loop_plan *plan, int a, int b);

/* The dim along which an input that is strided in dim 0 is dense, or 0 if there is none. */
int loop_transposed_dim(const loop_plan *plan);

/* One operand, with the dims merged that it alone walks as one. It has at least one dim. */
typedef struct loop_view {
  char *data;
  ext_dtype dtype;
  int ndim;
  int64_t shape[LOOP_MAX_NDIM], strides[LOOP_MAX_NDIM];
} loop_view;

void loop_view_of(const loop_plan *plan, int operand, loop_view *view);

typedef struct loop_work {
  ext_pointwise_body *body;
  const void *context;
  bool bypass_cache;
} loop_work;

/* Runs the flat indices [begin, end) on this thread. */
typedef ext_status loop_walker(const loop_plan *plan, const loop_work *work, int64_t begin,
                               int64_t end);
