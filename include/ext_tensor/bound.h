/* Bound ops: an op with its attributes and weights fixed, ready to be saved and served.
 *
 * A bound op never changes, so any threads may use one at once, each on its own stream. The inputs
 * that it leaves open are its "free" inputs. See docs/bound.md.
 */
#ifndef EXT_TENSOR_BOUND_H
#define EXT_TENSOR_BOUND_H

#include <ext_tensor.h>

EXT_BEGIN_C

typedef struct ext_bound ext_bound;

/* Fixes every attribute, at its default if `args` leaves it out, and the inputs that `args` has.
 * All are copied: the weights to the place of the first, for which the call waits. */
EXT_API ext_bound *ext_bind(const ext_op *op, int arg_count, const ext_arg *args);

/* Another user of the same weights, to be released in its turn. Nothing is copied. */
EXT_API ext_bound *ext_bound_clone(const ext_bound *bound);

/* The same op with its weights on `place`, and only there. It is a clone if they already are. */
EXT_API ext_bound *ext_bound_to(const ext_bound *bound, ext_place place);

/* The weights go with their last user, once queued work has finished with them. NULL is fine. */
EXT_API void ext_bound_release(ext_bound *bound);

/* Of the weights. */
EXT_API ext_place ext_bound_place(const ext_bound *bound);

/* As ext_op_call, with the free inputs as `args`. The first call on another place than the weights'
 * copies them there, waits for that, and keeps the copy. A graph capture can't hold that call. */
EXT_API EXT_MUST_USE ext_status ext_bound_call(const ext_bound *bound, int arg_count,
                                               const ext_arg *args, int output_count,
                                               ext_tensor **outputs);

/* ---- Asking without running ---------------------------------------------------------------- */

/* The name of a free input, in declared order; NULL past the last. */
EXT_API const char *ext_bound_input(const ext_bound *bound, int index);

/* Whether a free input may have `dtype`, given what is bound. If not, the last error says why. */
EXT_API bool ext_bound_takes(const ext_bound *bound, const char *input, ext_dtype dtype);

/* One dim: an expression of the caller's or, if that is NULL, a number. Frozen. */
typedef struct ext_size {
  int64_t number;         /* in a result, -1 where only the kernel knows it */
  const void *expression; /* never read; two dims with the same one are known to be equal */
} ext_size;

/* A tensor without its values. Frozen. */
typedef struct ext_form {
  const char *name; /* of the input or output. Each entry of a list has it */
  ext_dtype dtype;  /* in a result, EXT_NO_DTYPE for an output that is absent */
  int ndim;
  ext_size shape[EXT_MAX_NDIM];
} ext_form;

/* The caller's arithmetic on its expressions, such as an engine's expression builder. Frozen. */
typedef struct ext_algebra {
  /* `operation` is one of + - * /, and division rounds down. NULL fails the inference. */
  const void *(*combine)(void *context, char operation, ext_size a, ext_size b);
  /* Hears that the results hold only where the two are equal. False fails the inference. May be
   * NULL, as each real call is checked too. */
  bool (*require_equal)(void *context, ext_size a, ext_size b);
  void *context;
} ext_algebra;

/* Makes every check of a call on such inputs but those of places and values, and fills in the
 * outputs, which are counted as for ext_op_call. `algebra` may be NULL if no dim is an expression.
 */
EXT_API EXT_MUST_USE ext_status ext_bound_infer(const ext_bound *bound, const ext_algebra *algebra,
                                                int input_count, const ext_form *inputs,
                                                int output_count, ext_form *outputs);

/* ---- Saving -------------------------------------------------------------------------------- */

/* The bytes hold the op's name and what is bound, but no code and no place. `capacity` must be at
 * least the saved size, and just that many are written. */
EXT_API size_t ext_bound_saved_size(const ext_bound *bound);
EXT_API EXT_MUST_USE ext_status ext_bound_save(const ext_bound *bound, void *bytes,
                                               size_t capacity);

/* Binds the op again, with its weights on `place`. Its library must have been loaded: this opens
 * no file. The bytes are copied, and may be at any address. */
EXT_API ext_bound *ext_bound_restore(const void *bytes, size_t size, ext_place place);

EXT_END_C

#endif
