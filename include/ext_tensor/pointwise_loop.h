/* The loops behind an op that has the flag EXT_OP_POINTWISE.
 *
 * The op gives only the arithmetic: a "body" on the CPU, and a functor on the GPU. The library does
 * the broadcasting, strides and threads. It also converts each tensor to its "computing type" and
 * back, which is float32 for float16 and bfloat16, and otherwise the dtype itself.
 *
 *   pointwise_cpu.h      macros that make a body from an expression
 *   pointwise.cuh        runs a functor on the GPU
 *   pointwise_grad.cuh   the same for a gradient */
#ifndef EXT_TENSOR_POINTWISE_LOOP_H
#define EXT_TENSOR_POINTWISE_LOOP_H

#include <ext_tensor.h>

EXT_BEGIN_C

#define EXT_POINTWISE_MAX_INPUTS 9 /* eight, and the gradient of their result */

/* The elements of a "group". A body always gets whole groups, so its loop needs no scalar tail. */
#define EXT_POINTWISE_LANES 64

/* Computes `groups * EXT_POINTWISE_LANES` elements. `in` has an array for each input. Each array is
 * dense and holds its tensor's computing type, and `out` may be one of `in`. The last group is
 * padded by repeating an element, so every element goes through the same vector code and no result
 * depends on its position. */
typedef ext_status ext_pointwise_body(int64_t groups, void *out, const void *const *in,
                                      const void *context);

/* An op's bodies for one call. Frozen. */
typedef struct ext_pointwise_bodies {
  ext_pointwise_body *computing; /* takes arrays of the computing types */
  /* Each may be NULL. When every tensor has that dtype, it is used instead, on arrays of the 16-bit
   * floats themselves, which saves the passes that convert them. */
  ext_pointwise_body *float16, *bfloat16;
} ext_pointwise_bodies;

/* Runs a body over the call's inputs, in declared order, and its output. The body is given
 * `context`, and may run on several threads at once. */
EXT_API EXT_MUST_USE ext_status ext_pointwise_cpu(ext_call *call, ext_pointwise_bodies bodies,
                                                  const void *context);

/* Computes a gradient's "terms": what each element of the result adds to it. With a NULL body, the
 * terms are the last input as it is. Frozen. */
typedef struct ext_pointwise_term {
  ext_pointwise_body *body;
  const void *context;
} ext_pointwise_term;

/* For an op whose outputs are all named `<input>_grad`. `terms` has an entry for each output. This
 * computes those that are wanted, and sums each over the dims along which its input was broadcast.
 *
 * A term must not depend on an input that is declared `shape`, or that is not `read for` its
 * output, since such an input may reach it as zeros. */
EXT_API EXT_MUST_USE ext_status ext_pointwise_grad_cpu(ext_call *call,
                                                       const ext_pointwise_term *terms);

/* Internal: whether the constants of an EXT_POINTWISE would lose digits as float literals. */
EXT_API bool ext_needs_float64_(const ext_call *call);

/* ---- Internal: what the library hands to the GPU kernels of these headers ------------------ */

/* Those kernels are compiled into each op library, so these structs are part of the ABI, and so is
 * the meaning of each field. A loop that the kernels could not run needs new entry points, beside
 * these. Kernels that read a new field of a piece need a new EXT_ABI_VERSION.
 *
 * The library sorts and merges a call's dims. A kernel then sees one loop over "flat indices", from
 * 0 up, and a view of each operand that turns a flat index into an offset. */

#define EXT_LOOP_DIMS 8 /* the most that one launch takes */

/* The largest flat index or offset in one launch. It leaves room in 32 bits to step past an end. */
#define EXT_LOOP_MAX_SPAN (1 << 30)

/* Division by a constant, as a multiply and a shift, since a GPU has no instruction to divide
 * integers. n over the divisor is umulhi(2 * n, multiplier) >> shift, for n below 2^31. Frozen. */
typedef struct ext_loop_divisor {
  uint32_t multiplier, shift;
} ext_loop_divisor;

static inline ext_loop_divisor ext_loop_divisor_of(uint32_t value) {
  ext_loop_divisor result = {0, value > 1 ? 32 - (uint32_t)__builtin_clz(value - 1) : 0};
  result.multiplier = (uint32_t)(((UINT64_C(1) << (31 + result.shift)) + value - 1) / value);
  return result;
}

/* An outer dim of a view. After every `elements` flat indices, the offset moves by `jump` from
 * where the inner dims would have taken it. Frozen. */
typedef struct ext_loop_dim {
  ext_loop_divisor elements;
  uint32_t jump;
} ext_loop_dim;

/* How one operand turns a flat index i into an offset from `data`, in elements and modulo 2^32:
 *
 *   offset = i * stride + the sum, over the outer dims, of i / elements * jump
 *
 * For the first 4 columns of a matrix that is 10 wide, `stride` is 1, and there is one outer dim,
 * with 4 elements and a jump of 6. Frozen. */
typedef struct ext_loop_view {
  void *data;
  uint64_t value[2];    /* a scalar from the CPU, in the computing type; zeros if there is data */
  uint32_t run, stride; /* the size and the stride of the innermost dim */
  /* The longest pack that can be one access: this many elements, from any multiple of it, are
   * aligned and consecutive, or are all one value. It is a power of two, or 0. */
  int32_t grain;
  int32_t outer_ndim;                    /* -1 if the operand is `value` */
  ext_loop_dim outer[EXT_LOOP_DIMS - 1]; /* innermost first */
} ext_loop_view;

/* The sizes from which a kernel lays out its grid. Frozen. */
typedef struct ext_loop_extent {
  uint32_t size;       /* the elements of the loop */
  uint32_t layer;      /* the elements in one step of the outermost dim */
  uint32_t row_length; /* nonzero if an input is transposed: go in tiles over rows this long */
  uint32_t height;     /* then, the size of the dim that follows a row */
} ext_loop_extent;

/* A part of the loop that is small enough for 32-bit indices. It may grow at its end. */
typedef struct ext_loop_piece {
  ext_loop_extent extent;
  const ext_loop_view *views; /* the output, then the inputs */
  void *stream;
} ext_loop_piece;

/* Launches a kernel for one piece, on its stream. */
typedef void ext_loop_launcher(const ext_loop_piece *piece, const void *context);

/* Calls `launch` for each piece of the call's loop. */
EXT_API EXT_MUST_USE ext_status ext_pointwise_gpu(ext_call *call, ext_loop_launcher *launch,
                                                  const void *context);

#define EXT_GRADIENT_THREADS 256 /* in a block, at most */
#define EXT_GRADIENT_PACK 16     /* bytes of terms that a thread takes from a row */

/* The order in which one pass of a gradient adds up its terms, on either device.
 *
 * The flat index goes through equal "segments", each of which has sums of its own. A segment is
 * seen as a matrix, whose last row may be short, and whose columns are summed. Its rows are divided
 * into "chunks", and each chunk gives one row of sums. With a depth of 2, for threads a and b:
 *
 *             <-- width -->
 *   chunk 0   a  row 0
 *             b  row 1         (row 0 + row 2) + (row 1 + row 3)
 *             a  row 2
 *             b  row 3
 *   chunk 1   a  row 4         row 4 + row 5
 *             b  row 5
 *
 * That is, `depth` threads each add every depth-th row. Their sums then meet in a tree: thread t
 * adds those of thread t + depth / 2, and so on until one row is left. If there are several chunks,
 * a later pass adds their rows. Frozen. */
typedef struct ext_loop_cut {
  int64_t segments, length;   /* their number, and the elements of each */
  int64_t rows, width;        /* of a segment */
  int64_t chunks, chunk_rows; /* their number in a segment, and the rows of each */
  int64_t depth;              /* a power of two */
  bool sums_rows;    /* a segment has one sum: a row is one pack, and the tree adds it up too */
  bool sums_one_dim; /* only one dim is summed, so rows are evenly spaced in every operand */
  bool is_short;     /* there are several segments, each of one chunk and no longer than a block */
} ext_loop_cut;

/* A part of a gradient's loop that is small enough for 32-bit indices. It may grow at its end. */
typedef struct ext_gradient_piece {
  ext_loop_extent extent;
  ext_loop_cut cut;     /* if there is a sum */
  int summed;           /* the output whose view takes the chunks' sums, one after another; or -1 */
  ext_dtype sums_dtype; /* in which that view stores them */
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
