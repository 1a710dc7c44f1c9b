/* Bound ops. A bound op is an op whose attributes and some of whose inputs have been fixed, so that
 * it can be saved and served. The fixed inputs are its *weights*, and the others are its *free
 * inputs*. For example, prelu bound with its alpha has one free input, x.
 *
 * A bound op never changes, so many threads may use one at once, each on its own stream. A function
 * that returns a pointer gives NULL on failure, and ext_last_error then says why. docs/bound.md has
 * examples. */
#ifndef EXT_TENSOR_BOUND_H
#define EXT_TENSOR_BOUND_H

#include <ext_tensor.h>

EXT_BEGIN_C

typedef struct ext_bound ext_bound;

/* Binds the inputs that are in `args`, and every attribute: one that `args` leaves out gets its
 * default. Everything is copied. The weights go to the place of the first weight, and the call
 * waits for those copies. Release the result with ext_bound_release. */
EXT_API ext_bound *ext_bind(const ext_op *op, int arg_count, const ext_arg *args);

/* Another reference to the same bound op, which must be released too. Nothing is copied. */
EXT_API ext_bound *ext_bound_clone(const ext_bound *bound);

/* A bound op with a copy of the weights on `place`, or a clone if they are there already. */
EXT_API ext_bound *ext_bound_to(const ext_bound *bound, ext_place place);

/* Releases one reference. After the last, the weights are freed once queued work has finished with
 * them. `bound` may be NULL. */
EXT_API void ext_bound_release(ext_bound *bound);

/* The place of the weights. */
EXT_API ext_place ext_bound_place(const ext_bound *bound);

/* Calls the op as ext_op_call does, with only the free inputs in `args`. If they are on another
 * place than the weights, the first such call copies the weights there, waits for the copy, and
 * keeps it for later calls. That first call can't be captured in a CUDA graph. */
EXT_API EXT_MUST_USE ext_status ext_bound_call(const ext_bound *bound, int arg_count,
                                               const ext_arg *args, int output_count,
                                               ext_tensor **outputs);

/* ---- Asking without running ---------------------------------------------------------------- */

/* The name of free input number `index`, in declared order, or NULL past the last. */
EXT_API const char *ext_bound_input(const ext_bound *bound, int index);

/* Whether a free input may have `dtype`, given what is bound. If not, ext_last_error says why. */
EXT_API bool ext_bound_takes(const ext_bound *bound, const char *input, ext_dtype dtype);

/* The size of one dim. It is a number, or an expression in the caller's own symbolic arithmetic,
 * such as an inference engine's "batch size". Frozen. */
typedef struct ext_size {
  int64_t number; /* used if `expression` is NULL. In a result, -1 if only the kernel knows it */
  const void *expression; /* never dereferenced; equal pointers mean equal sizes */
} ext_size;

/* A tensor's name, dtype and shape, without its values. Frozen. */
typedef struct ext_form {
  const char *name; /* of the input or output. All entries of a list have the list's name */
  ext_dtype dtype;  /* in a result, EXT_NO_DTYPE for an output that is absent */
  int ndim;
  ext_size shape[EXT_MAX_NDIM];
} ext_form;

/* The caller's arithmetic on its expressions, such as an engine's expression builder. Each function
 * gets `context` as its first argument. Frozen. */
typedef struct ext_algebra {
  /* Returns the expression for `a operation b`, where `operation` is one of + - * /, and division
   * rounds down. Returning NULL fails the inference. */
  const void *(*combine)(void *context, char operation, ext_size a, ext_size b);
  /* Is told that the results are valid only if `a` equals `b`. Returning false fails the inference.
   * It may be NULL, since each real call is checked anyway. */
  bool (*require_equal)(void *context, ext_size a, ext_size b);
  void *context;
} ext_algebra;

/* Shape inference: fills in the forms of the outputs that a call with these free inputs would give.
 * It makes all of that call's checks, except those of places and values. Outputs are counted as for
 * ext_op_call. `algebra` may be NULL if no size is an expression. */
EXT_API EXT_MUST_USE ext_status ext_bound_infer(const ext_bound *bound, const ext_algebra *algebra,
                                                int input_count, const ext_form *inputs,
                                                int output_count, ext_form *outputs);

/* ---- Saving -------------------------------------------------------------------------------- */

/* The number of bytes that ext_bound_save writes. */
EXT_API size_t ext_bound_saved_size(const ext_bound *bound);
/* Saves the op's name and all that is bound, but no code and no place. `capacity` is the room at
 * `bytes`, and must be at least the saved size. */
EXT_API EXT_MUST_USE ext_status ext_bound_save(const ext_bound *bound, void *bytes,
                                               size_t capacity);

/* Makes a bound op from saved bytes, with its weights on `place`. The op's library must be loaded
 * already, as this opens no file. The bytes need no alignment, and are not used after the call. */
EXT_API ext_bound *ext_bound_restore(const void *bytes, size_t size, ext_place place);

EXT_END_C

#endif
