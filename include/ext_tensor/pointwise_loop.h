/* The loop behind every op that has the flag EXT_OP_POINTWISE.
 *
 * The op gives the arithmetic. The library does the broadcasting, strides, threads, and the
 * conversion of float16 and bfloat16 to float32 and back. See also pointwise_cpu.h,
 * pointwise.cuh and pointwise_grad.cuh.
 */
#ifndef EXT_TENSOR_POINTWISE_LOOP_H
#define EXT_TENSOR_POINTWISE_LOOP_H

#include <ext_tensor.h>

EXT_BEGIN_C

#define EXT_POINTWISE_MAX_INPUTS 9 /* eight, and the gradient of their result */
#define EXT_POINTWISE_LANES 64

/* Computes `groups * EXT_POINTWISE_LANES` elements. Each array is dense and holds its tensor's
 * computing type, and `out` may be one of `in`. A short tail is padded by repeating an element, so
 * every element goes through the same vector code and no result depends on its position. */
typedef ext_status ext_pointwise_body(int64_t groups, void *out, const void *const *in,
                                      const void *context);

/* Frozen. */
typedef struct ext_pointwise_bodies {
  ext_pointwise_body *computing;
  /* May be NULL. Used in its place when every tensor has that dtype, on the halves as they are. */
  ext_pointwise_body *float16, *bfloat16;
} ext_pointwise_bodies;

/* Runs a body over the call's inputs, in declared order, and its output. */
EXT_API EXT_MUST_USE ext_status ext_pointwise_cpu(ext_call *call, ext_pointwise_bodies bodies,
                                                  const void *context);

/* What one output gets from each element. With no body, that is the last input as it is. Frozen. */
typedef struct ext_pointwise_term {
  ext_pointwise_body *body;
  const void *context;
} ext_pointwise_term;

/* For an op whose outputs are all named `<input>_grad`, with a term for each. Computes those that
 * are wanted, and sums each over the dims along which its input was broadcast. A term must not
 * depend on an input that is `shape`, or not `read for` its output, which may reach it as zeros. */
EXT_API EXT_MUST_USE ext_status ext_pointwise_grad_cpu(ext_call *call,
                                                       const ext_pointwise_term *terms);

/* Internal: whether the constants of an EXT_POINTWISE would lose digits as float literals. */
EXT_API bool ext_needs_float64_(const ext_call *call);

/* ---- Internal: what the library hands to the GPU kernels of these headers ------------------ */

/* Those kernels are compiled into each op library, so what every field means is kept too. A loop
 * that they could not run needs entry points of its own, beside these. Kernels that read a new
 * field of a piece need a new EXT_ABI_VERSION. */

#define EXT_LOOP_DIMS 8
#define EXT_LOOP_MAX_SPAN (1 << 30) /* of indices and offsets, with room to step past an end */

/* n over the divisor is umulhi(2 * n, multiplier) >> shift, for n below 2^31. Frozen. */
typedef struct ext_loop_divisor {
  uint32_t multiplier, shift;
} ext_loop_divisor;

static inline ext_loop_divisor ext_loop_divisor_of(uint32_t value) {
  ext_loop_divisor result = {0, value > 1 ? 32 - (uint32_t)__builtin_clz(value - 1) : 0};
  result.multiplier = (uint32_t)(((UINT64_C(1) << (31 + result.shift)) + value - 1) / value);
  return result;
}

/* After every so many elements, the offset jumps from where the inner dims would have taken it.
 * Frozen. */
typedef struct ext_loop_dim {
  ext_loop_divisor elements;
  uint32_t jump;
} ext_loop_dim;

/* How one operand maps the loop's flat index to an element. Strides and jumps are modulo 2^32.
 * Frozen. */
typedef struct ext_loop_view {
  void *data;
  uint64_t value[2];    /* in the computing type; zeros if there is data */
  uint32_t run, stride; /* of the innermost dim */
  int32_t grain; /* this many elements, from any multiple of it, are one value or an aligned pack */
  int32_t outer_ndim;                    /* -1 if the operand is `value` */
  ext_loop_dim outer[EXT_LOOP_DIMS - 1]; /* innermost first */
} ext_loop_view;

/* Frozen. */
typedef struct ext_loop_extent {
  uint32_t size;
  uint32_t layer;      /* the elements in one step of the outermost dim */
  uint32_t row_length; /* nonzero if an input is transposed: walk rows this long in tiles */
  uint32_t height;     /* of the dim that follows a row */
} ext_loop_extent;

/* A part of the loop that is small enough for 32-bit indices. It may grow at its end. */
typedef struct ext_loop_piece {
  ext_loop_extent extent;
  const ext_loop_view *views; /* the output, then the inputs */
  void *stream;
} ext_loop_piece;

typedef void ext_loop_launcher(const ext_loop_piece *piece, const void *context);

EXT_API EXT_MUST_USE ext_status ext_pointwise_gpu(ext_call *call, ext_loop_launcher *launch,
                                                  const void *context);

#define EXT_GRADIENT_THREADS 256 /* in a block, at most */
#define EXT_GRADIENT_PACK 16     /* bytes of terms that a thread takes from a row */

/* How a gradient's loop is cut up. Its flat index runs through segments, each of which has sums of
 * its own. A segment is cut into rows, of which the last may be short, and its rows into chunks.
 * Each chunk gives a row of sums: `depth` threads each add every depth-th row, and then the upper
 * half of their sums is added to the lower, until one row is left. Frozen. */
typedef struct ext_loop_cut {
  int64_t segments, length; /* of a segment */
  int64_t rows, width;
  int64_t chunks, chunk_rows;
  int64_t depth;
  bool sums_rows;    /* a row is one pack, and the halving goes on until one sum is left */
  bool sums_one_dim; /* so that a segment's rows are evenly spaced in every operand */
  bool is_short;     /* there are several segments, each of one chunk and no longer than a block */
} ext_loop_cut;

/* A part of a gradient's loop. It may grow at its end. */
typedef struct ext_gradient_piece {
  ext_loop_extent extent;
  ext_loop_cut cut; /* if there is a sum */
  int summed;       /* the output whose view takes the chunks' sums, one after another; or -1 */
  ext_dtype sums_dtype;
  const ext_loop_view *inputs, *outputs; /* an output with no data is not computed */
  void *stream;
  int input_count;
} ext_gradient_piece;

typedef void ext_gradient_launcher(const ext_gradient_piece *piece, const void *context);

/* Computes every output that is wanted, from terms of `dtype`. */
EXT_API EXT_MUST_USE ext_status ext_pointwise_grad_gpu(ext_call *call, ext_dtype dtype,
                                                       ext_gradient_launcher *launch,
                                                       const void *context);

EXT_END_C

#endif
