/* Shape rules, for what the notation of a declaration can't say.
 *
 * An op's `.shape` callback runs after the declared checks and before any output exists. It may
 * read attributes, list lengths, dtypes and ranks as a kernel does. It never reads
 * data, and it reads sizes as *extents*, which may be symbolic. The same rule then also serves a
 * host that compiles for sizes which it does not know yet. A size that it reads as a number, with
 * ext_dim or ext_tensor_shape, makes such a host compile for each value. */
#ifndef EXT_TENSOR_SHAPE_H
#define EXT_TENSOR_SHAPE_H

#include <ext_tensor.h>

EXT_BEGIN_C

/* The size of one dim. It is a struct so that `a == b` does not compile. Frozen. */
typedef struct ext_extent {
  int64_t opaque;
} ext_extent;

/* A number. It may be negative, to subtract with. */
EXT_API ext_extent ext_extent_of(int64_t size);

/* Dim `dim` of an input, and the product of its dims from `first_dim` on. */
EXT_API ext_extent ext_extent_at(ext_call *call, const ext_tensor *input, int dim);
EXT_API ext_extent ext_extent_product(ext_call *call, const ext_tensor *input, int first_dim);

/* A named dim, or an int attribute. */
EXT_API ext_extent ext_extent_named(ext_call *call, const char *name);

/* False for a float attribute whose value a compiling host will give only when the op runs. Reading
 * it makes that host compile for each value, so a rule that only checks it should ask this first.
 * The rule runs again in each real call, where every value is known. */
EXT_API bool ext_attr_is_known(ext_call *call, const char *name);

/* A result past 64 bits fails the call, as does a divisor below 1. Division rounds down. */
EXT_API ext_extent ext_extent_add(ext_call *call, ext_extent a, ext_extent b);
EXT_API ext_extent ext_extent_mul(ext_call *call, ext_extent a, ext_extent b);
EXT_API ext_extent ext_extent_div(ext_call *call, ext_extent a, ext_extent b);

/* Whether the two are known to be equal. Branch on this. */
EXT_API bool ext_extent_same(ext_extent a, ext_extent b);

/* Requirements. False means that they can't be met, and the rule then fails with its own words. */
EXT_API bool ext_extent_match(ext_call *call, ext_extent a, ext_extent b);
EXT_API bool ext_extent_broadcast(ext_call *call, ext_extent a, ext_extent b, ext_extent *result);

/* Gives the shape of an output that is declared with `*`, or of one entry of a list of them. */
EXT_API EXT_MUST_USE ext_status ext_set_output_shape(ext_call *call, const char *name, int ndim,
                                                     const ext_extent *shape);
EXT_API EXT_MUST_USE ext_status ext_set_entry_shape(ext_call *call, const char *name, int64_t entry,
                                                    int ndim, const ext_extent *shape);

/* Shows an input to the kernel, and to a pointwise op's broadcasting, in another shape of the same
 * size. The caller's tensor is not changed. */
EXT_API EXT_MUST_USE ext_status ext_reshape_input(ext_call *call, const char *name, int ndim,
                                                  const ext_extent *shape);

/* Text for a message, returned by value: `ext_fail(..., "x is %s", ext_shape_text(x).chars)`.
 * Frozen. */
typedef struct ext_text {
  char chars[256];
} ext_text;

EXT_API ext_text ext_shape_text(const ext_tensor *tensor); /* "[2, 3]" */
EXT_API ext_text ext_extent_text(ext_extent extent);

EXT_END_C

#endif
