/* The row layer: it runs an op that works along the last dim, such as a norm or a softmax, on the
 * CPU and the GPU. Formulas are compiled to it, and docs/rows.md shows an op written on it by hand.
 *
 * The op gives a *program*: a table of values, and stages of scalar code that use them by number.
 * A *value* is an input, an output, a reduction, or a number that one stage leaves for another.
 *
 *   row stage 0 -> pass 0 -> row stage 1 -> pass 1 -> ... -> a last row stage
 *
 * A *row stage* runs once for each row, and a *pass* once for each element. A pass gives the terms
 * of reductions, whose results the later stages can read; the last pass also gives the outputs.
 * RMSNorm, for example, sums the squares in pass 0, turns the sum into a factor in row stage 1, and
 * multiplies by that in pass 1. The layer does the rest: strides, broadcasting, dtypes, vectors,
 * threads, and a fixed order of sums.
 *
 * A file of stages includes no header. It is included after rows_cpu.h in a .c file, and after
 * rows.cuh in a .cu file. Those two define the macros that it uses:
 *
 *   EXT_ROW_PROGRAM(name, "H", values...)   the table, and the dim along which a row runs. With
 *                                           NULL for the dim, it is a pointwise op of one pass
 *   EXT_ROW_STAGE(name, 1) { ... }          any row stage may be left out
 *   EXT_ROW_PASS(name, 0) { ... }
 *   real                                    the computing type, float or double
 *   EXT_ROW(k), EXT_ROW_INT(k)              value k of this row, as a real or an int64_t
 *   EXT_ELEMENT(k), EXT_ELEMENT_INT(k)      in a pass: value k of this element
 *   EXT_SET_PRODUCT(k, a, b)                in a pass: sets the term of a sum of reals to a * b,
 *                                           which a GPU may multiply and add in one step
 *   EXT_COLUMN                              in a pass: the element's position in its row
 *   EXT_COLUMN_AGAINST(t)                   an int with the sign of EXT_COLUMN - t. Comparing it
 *                                           with 0 is quicker than comparing two int64_t
 *   EXT_ENTRY(k, t), EXT_ENTRY_INT(k, t)    in a row stage: column t of input k; 0 if out of range
 *   EXT_CHECK_INDEX(k, is_used, t)          in a row stage: if is_used, fails the call unless t
 *                                           is a column. Value k is an EXT_ROW_INDEX
 *   EXT_SATURATED(x, largest)               x clamped to a float8's range, to be stored at once in
 *                                           an output of that dtype whose `entry` is 1
 *
 * A pass may also run on padding, whose results are dropped, and a row stage may run more than once
 * for a row. A pass reads all its inputs before it writes, as an output may be one of them. */
#ifndef EXT_TENSOR_ROWS_H
#define EXT_TENSOR_ROWS_H

#include <ext_tensor/gather.h>

EXT_BEGIN_C

#define EXT_ROW_MAX_VALUES 160
#define EXT_ROW_MAX_PASSES 8

/* What a value is. Code tests ranges of these, so their order matters. */
typedef enum ext_row_role {
  /* One value for each row. */
  EXT_ROW_CONSTANT, /* the same in all rows; the op's EXT_ROW_CONSTANTS function sets it */
  EXT_ROW_LOCAL,    /* a row stage sets it, for later stages */
  EXT_ROW_INPUT,    /* from a tensor that broadcasts to `[...]` */
  EXT_ROW_OUTPUT,   /* to a tensor `[...]`, or to a smaller one, which then gets sums */
  EXT_ROW_INDEX,    /* holds nothing, but gives EXT_CHECK_INDEX a name for its message */

  /* A local that a row stage sets to 0 if this row won't use the reductions of pass `entry`. The
   * layer may then skip that pass, which must give no output. */
  EXT_ROW_WANTS_PASS,

  /* A pass sets EXT_ELEMENT(k) to a term, and later stages find the result in EXT_ROW(k). */
  EXT_ROW_SUM,
  EXT_ROW_MAX, /* these two give NaN if any term is */
  EXT_ROW_MIN,
  EXT_ROW_ARGMAX,    /* the largest term. Value k + 1, an integer local, gets its first column */
  EXT_ROW_LOGSUMEXP, /* the largest term m. Value k + 1, a local, gets the sum of exp(term - m) */

  /* One value for each element. */
  EXT_ELEMENT_INPUT,    /* from a tensor that broadcasts to `[..., H]` */
  EXT_COLUMN_INPUT,     /* from a tensor `[H]`, such as a weight: the same in every row */
  EXT_GATHERED_INPUT,   /* from the call's gather; see ext_row_extras. EXT_ENTRY can't read it */
  EXT_ELEMENT_UNIFORM,  /* ext_uniform of the named seed and the element's row-major index */
  EXT_ELEMENT_OUTPUT,   /* to a tensor of the whole shape */
  EXT_BROADCAST_OUTPUT, /* to one that may be smaller, and then gets sums */
  EXT_COLUMN_OUTPUT,    /* to one that is `[H]`, which gets the sum over all rows */
} ext_row_role;

/* One entry of a program's table. An absent input reads as 0, and an output that the caller does
 * not want is dropped. Frozen. */
typedef struct ext_row_value {
  ext_row_role role;
  const char *name; /* of its tensor in the declaration, if it has one */
  uint32_t passes;  /* bit p is set if pass p uses EXT_ELEMENT(k) */
  bool is_integer;  /* stages see it as an int64_t, and not as a real */
  bool is_indexed;  /* EXT_ENTRY reads it */

  /* Usually 0. For a row's input or output in a tensor `[..., n]`, which of the n it is. For a
   * uniform, its stream. See also EXT_ROW_WANTS_PASS and EXT_SATURATED. */
  int entry;
} ext_row_value;

/* A value's number, in the member that its `is_integer` names. Frozen. */
typedef union ext_row_number {
  double floating;
  int64_t integer;
} ext_row_number;

/* The function that EXT_ROW_CONSTANTS defines. It sets `constants[k]` for each EXT_ROW_CONSTANT.
 * `fuses` is internal: the macros of rows_math.h expect such a variable. */
typedef void ext_row_constants(ext_call *call, ext_row_number *constants, bool fuses);

/* What a program may use besides the declared tensors. Any may be NULL. Frozen. */
typedef struct ext_row_extras {
  /* For the program's one EXT_GATHERED_INPUT. Such a program can have no output that is summed. The
   * gather gives the rows' shape, so the op needs no `...`. A bad id fails the call; on a GPU its
   * row is NaN. */
  const ext_gather *gather;

  /* For the inputs and the outputs that have no name, such as tensors in scratch. */
  const ext_tensor *unnamed_input;
  ext_tensor *unnamed_output;

  /* With a gather, on a GPU: lets the program start while the op's previous kernel still runs.
   * That kernel must allow it (cudaTriggerProgrammaticLaunchCompletion), and the program must touch
   * nothing that it writes. Work that comes after the program still waits for both. */
  bool overlaps_previous;
} ext_row_extras;

/* Whether any tensor of the call is float64, so that `real` should be double. */
EXT_API bool ext_rows_need_double(ext_call *call);

/* ---- Internal: what passes between the library and the macros of the two devices ------------ */

/* What the library is told of a program, apart from its code. Frozen. */
typedef struct ext_row_program {
  const ext_row_value *values;
  int value_count;
  const char *width;            /* the name of the dim along a row, or NULL */
  ext_row_constants *constants; /* may be NULL */
  ext_row_extras extras;
} ext_row_program;

/* On the CPU, a pass takes this many columns in each step, so its arrays are padded to suit. */
#define EXT_ROW_LANES_(vector_bytes) ((vector_bytes) < 64 ? 16 : 32)
#define EXT_ROW_MOST_LANES_ 32

/* What an array of elements holds. */
typedef enum ext_row_use {
  EXT_ROW_AS_IS_,      /* the computing type */
  EXT_ROW_AS_FLOAT16_, /* these two are only for a float stage, with AVX2 or more */
  EXT_ROW_AS_BFLOAT16_,
  EXT_ROW_AS_SUMS_, /* the computing type, to which a pass adds its terms */
} ext_row_use;

/* Where a CPU stage finds one value, for all of a tile. Frozen. */
typedef struct ext_row_arrays {
  void *of_rows, *of_elements; /* one number for each row, and one for each element */
  int pitch;                   /* in elements, from one row of `of_elements` to the next */
  ext_row_use use;             /* of `of_elements` */
} ext_row_arrays;

/* What a CPU stage works on: some narrow rows, or some columns of a wide one. `entry` and `report`
 * serve EXT_ENTRY and EXT_CHECK_INDEX. It may grow at its end. */
typedef struct ext_row_tile {
  int rows, columns;
  int64_t first_column, width;
  const ext_row_arrays *arrays; /* one for each value */
  ext_row_number (*entry)(const struct ext_row_tile *tile, int value, int row, int64_t column);
  void (*report)(const struct ext_row_tile *tile, int value, int64_t index);
} ext_row_tile;

/* A stage with its loops, compiled for one instruction set. */
typedef void ext_row_stage(const ext_row_tile *tile);

/* Runs a program on the CPU. `stages[i][isa]` is stage i, in the order row stage 0, pass 0, row
 * stage 1 and so on, for that ext_isa. It is NULL for a stage that is left out. */
EXT_API EXT_MUST_USE ext_status ext_rows_cpu_(ext_call *call, ext_row_program program,
                                              ext_dtype computing,
                                              ext_row_stage *const *const *stages);

/* The most dims of rows, after merging, that a kernel takes. With more, tensors are copied. */
#define EXT_ROW_DIMS 4

/* Where a value's tensor is. An element's offset in it is `column * step`, plus each of the row's
 * coordinates times its stride. For a uniform that offset is the random number's index, and the
 * data is the seed. Frozen. */
typedef struct ext_row_operand {
  void *data;    /* NULL for an unwanted output, and for an input that is in `bits` */
  uint64_t bits; /* a constant, or an input that came as a number; 0 for an absent input */
  int64_t step;  /* 1, or 0 if it is broadcast along the row; any, for a uniform */
  int64_t strides[EXT_ROW_DIMS];
  ext_dtype dtype;
  bool sums; /* it is an output that is summed over rows; see `partial_sums` below */
} ext_row_operand;

/* A call that has at least one row, laid out for a kernel.
 *
 * The `shape[0]` rows along the innermost dim form a *segment*. As in a segmented reduction, they
 * all add to the same elements of every summed output, so a thread can keep its sums in registers
 * while it stays in one. Most calls are a single segment.
 *
 * It may grow at its end. */
typedef struct ext_row_plan {
  ext_call *call;
  const ext_row_operand *operands; /* one for each value */
  int64_t width, segments;
  int ndim;                    /* 1 or more */
  int64_t shape[EXT_ROW_DIMS]; /* of the rows, innermost first */
  void *stream;
  ext_fault_sink sink; /* for a bad index: it takes the operand's bits, the index and the width */

  /* Allocates a summed output's partial sums, as [segments, chunks, columns] of the computing type.
   * A *chunk* is some rows of a segment. The kernel writes each chunk's sums, and the library
   * then adds those up. `columns` is the width, or any number if the operand's step is 0. */
  void *(*partial_sums)(const struct ext_row_plan *plan, int value, int64_t chunks,
                        int64_t columns);
  const ext_gather *gather; /* or NULL. Its value's operand has the strides of a row's number */
  bool overlaps_previous;
} ext_row_plan;

/* A program, compiled for the GPU for some dtypes. Frozen. */
typedef struct ext_row_kernel {
  ext_dtype computing;
  /* One for each value. For a constant that holds an ext_dtype, it may be the one that the kernel
   * was compiled to assume. */
  const ext_dtype *dtypes;
  ext_status (*launch)(const ext_row_plan *plan);
} ext_row_kernel;

/* Runs a program on a GPU, with the first kernel that takes the tensors as they are. If none does,
 * they are cast for one that takes them in the computing type. `kernels` ends with NULL. */
EXT_API EXT_MUST_USE ext_status ext_rows_gpu_(ext_call *call, ext_row_program program,
                                              const ext_row_kernel *const *kernels);

EXT_END_C

#endif
