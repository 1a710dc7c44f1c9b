/* A loop over operands of one broadcast shape, shared by copies, casts and pointwise ops. */
#pragma once

#include <ext_tensor/pointwise_loop.h>

enum {
  LOOP_MAX_NDIM = EXT_MAX_NDIM + 1, /* a copy of misaligned data adds a dim of bytes */
  LOOP_MAX_OPERANDS = EXT_POINTWISE_MAX_INPUTS + 1,
  LOOP_MAX_WITH_GRADIENTS = 2 * EXT_POINTWISE_MAX_INPUTS, /* each input may have one */
};

typedef struct loop_operand {
  char *data;
  ext_dtype dtype;
  bool by_value; /* one element in CPU memory, which a GPU loop passes to its kernel */
  int64_t strides[LOOP_MAX_NDIM];
} loop_operand;

/* Dims are stored innermost first. Operand 0 is the output, and any others follow the inputs. */
typedef struct loop_plan {
  int ndim, operand_count;
  int64_t size;
  int64_t shape[LOOP_MAX_NDIM];
  loop_operand operands[LOOP_MAX_WITH_GRADIENTS];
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

/* Sorts the dims by one operand's strides, with those along which it is broadcast last. */
void loop_sort_dims(loop_plan *plan, int operand);

/* Drops the dims of size 1, and merges those that every operand walks as one. */
void loop_merge_dims(loop_plan *plan);

/* Sorts by the output, and merges. */
void loop_simplify(loop_plan *plan);
void loop_swap_dims(loop_plan *plan, int a, int b);

/* How many elements an operand has, counting a broadcast one once. */
int64_t loop_reach(const loop_plan *plan, int operand);

/* One operand, with the dims merged that it alone walks as one. It has at least one dim. */
typedef struct loop_view {
  char *data;
  ext_dtype dtype;
  int ndim;
  int64_t shape[LOOP_MAX_NDIM + 1], strides[LOOP_MAX_NDIM + 1]; /* a CPU track may add a dim */
} loop_view;

void loop_view_of(const loop_plan *plan, int operand, loop_view *view);

/* ---- The CPU ---- */

/* Like loop_run_cpu, with a term for each output. */
ext_status loop_run_terms_cpu(loop_plan *plan, const ext_pointwise_term *terms, int output_count);

typedef struct loop_work {
  const ext_pointwise_term *terms;
  int output_count;
  bool streams;        /* the outputs bypass the cache */
  uint32_t prefetched; /* the operands that are too large to be in it, a bit for each */
} loop_work;

loop_work loop_work_for(const loop_plan *plan, const ext_pointwise_term *terms, int output_count);

/* Shares a plan's work, which is in `items` equal parts, among as many threads as it deserves. */
ext_status loop_share(const loop_plan *plan, int64_t items, ext_range_body *body, void *context);

/* rows_cpu.c */
typedef bool loop_rows_test(const loop_plan *plan, const loop_work *work);
typedef ext_status loop_rows_runner(const loop_plan *plan, const loop_work *work);

/* Runs the flat indices [begin, end) on this thread. */
typedef ext_status loop_walker(const loop_plan *plan, const loop_work *work, int64_t begin,
                               int64_t end);

/* Copies the first two dims of an input into rows that are `pitch` elements apart. */
typedef void loop_transposer(char *to, int64_t pitch, const loop_operand *in, int64_t columns,
                             int64_t rows);

/* ---- gpu_pieces.c ---- */

/* The dim to halve so that the plan comes closer to fitting one launch, or -1 if it fits. That is
 * `preferred`, unless the trouble is how far an operand's strides reach. */
int loop_dim_to_halve(const loop_plan *plan, int preferred);

/* Moves the first half of a dim to `head`. */
void loop_halve(loop_plan *plan, int dim, loop_plan *head);

/* These two are for a plan that fits. */
ext_loop_view loop_gpu_view(const loop_plan *plan, int operand);
ext_loop_extent loop_gpu_extent(const loop_plan *plan, bool may_tile);
