/* The fields of a tensor, and the functions on it that the rest of the runtime uses.
 *
 * A tensor is a handle: a place, a dtype, a shape and strides, and a pointer into storage. Several
 * handles may share one storage, which counts them (see storage.h). */
#pragma once

#include <ext_tensor.h>
#include <string.h>

#include "base/dtype.h"
#include "base/size.h"
#include "loop/loop.h"
#include "tensor/storage.h"

/* The most bytes that a tensor may cover. It is low enough that adding two such counts, or casting
 * to the widest dtype, can't overflow. */
#define MAX_BYTES (INT64_MAX / 32)

/* An output that is declared with `?` has a size that only its kernel knows. It starts with no
 * memory, and `lend` finds some when the kernel asks for its data. */
typedef struct tensor_lender {
  ext_status (*lend)(struct tensor_lender *lender);
} tensor_lender;

struct ext_tensor {
  char *data;            /* the first element; NULL only until allocated, even if it is empty */
  storage *storage;      /* NULL too for memory that a host lends for one call */
  tensor_lender *lender; /* NULL for all but such an output */
  ext_place place;
  ext_dtype dtype;
  bool borrowed, read_only;
  bool is_number;   /* it is a plain number, like the 2 in x * 2, and adapts its dtype */
  bool has_symbols; /* a size below is symbolic (see base/size.h), so it has no memory */
  bool contiguous;  /* dense and row-major, and has no symbols. Only layout.c writes strides */
  int ndim;
  int64_t size;
  int64_t shape[EXT_MAX_NDIM], strides[EXT_MAX_NDIM];
};

/* ---- tensor.c ---- */

/* Checks the arguments and fills in an unallocated, row-major tensor. */
ext_status tensor_init(ext_tensor *tensor, ext_place place, ext_dtype dtype, int ndim,
                       const int64_t *shape);

/* As layout_offset_range, but an overflow is recorded as a failure. */
ext_status tensor_find_offset_range(const ext_tensor *tensor, int64_t *low, int64_t *high);

/* Points an initialised tensor at borrowed memory. `strides` may be NULL. */
ext_status tensor_point_at(ext_tensor *tensor, void *data, const int64_t *strides);

/* Copies a tensor's fields, skipping its unused dims. It does not count as a user of
 * the storage. */
static inline void tensor_assign(ext_tensor *to, const ext_tensor *from) {
  memcpy(to, from, offsetof(ext_tensor, shape));
  for (int d = 0; d < from->ndim; d++) {
    to->shape[d] = from->shape[d];
    to->strides[d] = from->strides[d];
  }
}

/* A new handle with these fields, and a reference to their storage. */
ext_tensor *tensor_new_handle(const ext_tensor *fields);

/* A new handle over someone else's memory, for which `deleter` is called after the last use. If
 * `fields` is NULL, or on failure, it is called at once. */
ext_tensor *tensor_adopt(ext_tensor *fields, void (*deleter)(void *), void *owner);

/* Gives a tensor with a dense layout new storage, in place of any that it had. */
ext_status tensor_allocate(ext_tensor *tensor);

/* `name` starts the message, and says which tensor it is. */
ext_status tensor_check_readable(const ext_tensor *tensor, const char *name);
ext_status tensor_check_writable(const ext_tensor *tensor, const char *name);

static inline size_t tensor_bytes(const ext_tensor *tensor) {
  return (size_t)tensor->size * (size_t)dtype_table[tensor->dtype].size;
}

static inline bool tensor_is_aligned(const ext_tensor *tensor) {
  return ((uintptr_t)tensor->data & (uintptr_t)(dtype_table[tensor->dtype].size - 1)) == 0;
}

/* ---- layout.c ---- */

/* Checks a shape, and that its bytes can be counted in 64 bits, and makes it the row-major one. */
ext_status layout_set_shape(ext_tensor *tensor, int ndim, const int64_t *shape);

/* Gives a tensor other strides, unchecked. */
void layout_set_strides(ext_tensor *tensor, const int64_t *strides);

/* Turns a tensor's symbols into their numbers, for a shape rule that reads it as a kernel would. */
void layout_pin(const ext_tensor *tensor);

bool layout_same_shape(const ext_tensor *a, const ext_tensor *b);

/* As layout_same_shape, but a symbol equals only itself, so no host is asked. */
static inline bool layout_identical_shape(const ext_tensor *a, const ext_tensor *b) {
  if (a->ndim != b->ndim) return false;
  for (int d = 0; d < a->ndim; d++) {
    if (a->shape[d] != b->shape[d]) return false;
  }
  return true;
}

/* Gives `result` the strides of `model`, if that has its shape and is dense in some order of the
 * dims. This is the layout rule of pointwise results. */
bool layout_follow(ext_tensor *result, const ext_tensor *model);

/* Whether two elements share an address. An exact answer can take exponential time, so these err
 * toward true, for tensors that interleave in an unusual way. They never miss an overlap. */
bool layout_overlaps_itself(const ext_tensor *tensor);
bool layout_overlaps(const ext_tensor *a, const ext_tensor *b);

/* A quick look that can rule an overlap out. */
static inline bool layout_may_overlap(const ext_tensor *a, const ext_tensor *b) {
  uintptr_t first = (uintptr_t)a->data, second = (uintptr_t)b->data;
  return !a->contiguous || !b->contiguous ||
         (first < second + tensor_bytes(b) && second < first + tensor_bytes(a));
}

/* Whether the two have each element at the same address. */
bool layout_coincides(const ext_tensor *a, const ext_tensor *b);

/* The lowest and highest element offsets of a tensor that is not empty. False on overflow. */
bool layout_offset_range(const ext_tensor *tensor, int64_t *low, int64_t *high);

/* Finds strides with which `to`, in its own shape, views the elements of `from` in row-major order.
 * False if there are none, so that a copy is needed. The two must have the same size. */
bool layout_reshape(const ext_tensor *from, ext_tensor *to);

/* ---- copy.c ---- */

loop_operand *tensor_add_to_loop(loop_plan *plan, const ext_tensor *tensor);

/* Runs a loop of one output and one input, ordered with other uses of their storage. */
typedef ext_status tensor_loop_runner(loop_plan *plan, ext_place place);
ext_status tensor_run_loop(ext_tensor *to, const ext_tensor *from, tensor_loop_runner *run);

/* Copies between allocated tensors of one dtype and shape that don't overlap, on any places. */
ext_status tensor_copy(ext_tensor *to, const ext_tensor *from);

/* ---- dlpack.c ---- */

/* Each fills in a tensor, with no storage. DLTensor is an untagged struct, hence the void. */
ext_status tensor_from_dltensor(ext_tensor *tensor, const void *dltensor);
ext_status tensor_from_versioned(ext_tensor *tensor,
                                 const struct DLManagedTensorVersioned *managed);
