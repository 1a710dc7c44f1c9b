/* Arithmetic on shapes and strides: setting them, reshaping, and finding overlaps. */
#include <ext_tensor/numeric.h>
#include <stdlib.h>

#include "base/dtype.h"
#include "base/error.h"
#include "tensor/tensor.h"

COLD static ext_status set_symbolic_shape(ext_tensor *tensor, int ndim, const int64_t *shape) {
  int64_t stride = 1, size = 1;
  for (int d = ndim - 1; d >= 0; d--) {
    tensor->shape[d] = shape[d];
    tensor->strides[d] = stride;
    int64_t step =
        size_is_symbol(shape[d]) ? size_ask(SIZE_MAX_OF, shape[d], 1) : ext_max(shape[d], 1);
    if (size_is_negative(shape[d]) || !size_mul(stride, step, &stride) ||
        !size_mul(size, shape[d], &size))
      return ext_fail(EXT_INVALID_ARGUMENT, "the shape %s has a negative dim, or is too large",
                      text_of_dims(ndim, shape).chars);
  }
  tensor->ndim = ndim;
  tensor->size = size;
  tensor->has_symbols = true;
  tensor->contiguous = false;
  return EXT_OK;
}

/* layout_set_shape met `size`, which is a symbol, is negative, or makes the tensor too large. */
COLD static ext_status set_unusual_shape(ext_tensor *tensor, int ndim, const int64_t *shape,
                                         int64_t size) {
  if (size_is_symbol(size)) return set_symbolic_shape(tensor, ndim, shape);
  return ext_fail(EXT_INVALID_ARGUMENT, "the shape %s %s", text_of_dims(ndim, shape).chars,
                  size < 0 ? "has a negative dim" : "is too large: its size overflows");
}

ext_status layout_set_shape(ext_tensor *tensor, int ndim, const int64_t *shape) {
  if (ndim < 0 || ndim > EXT_MAX_NDIM) {
    return ext_fail(EXT_INVALID_ARGUMENT, "the rank is %d, but must be from 0 to %d", ndim,
                    EXT_MAX_NDIM);
  }
  if (ndim > 0 && !shape)
    return ext_fail(EXT_INVALID_ARGUMENT, "the shape is NULL, but the rank is %d", ndim);
  int64_t stride = 1, size = 1, bytes = dtype_table[tensor->dtype].size;
  for (int d = ndim - 1; d >= 0; d--) {
    int64_t dim = shape[d], step = ext_max(dim, 1);
    if (dim < 0 || __builtin_mul_overflow(bytes, step, &bytes) || bytes > MAX_BYTES)
      return set_unusual_shape(tensor, ndim, shape, dim);
    tensor->shape[d] = dim;
    tensor->strides[d] = stride;
    stride *= step;
    size *= dim;
  }
  tensor->ndim = ndim;
  tensor->size = size;
  tensor->has_symbols = false;
  tensor->contiguous = true;
  return EXT_OK;
}

/* Updates `contiguous`. It must follow any change of strides. */
static void note_strides(ext_tensor *tensor) {
  bool contiguous = !tensor->has_symbols;
  int64_t expected = 1;
  for (int d = tensor->ndim - 1; d >= 0 && contiguous && tensor->size > 0; d--) {
    contiguous = tensor->shape[d] == 1 || tensor->strides[d] == expected;
    expected *= tensor->shape[d];
  }
  tensor->contiguous = contiguous;
}

void layout_set_strides(ext_tensor *tensor, const int64_t *strides) {
  for (int d = 0; d < tensor->ndim; d++) {
    tensor->strides[d] = strides[d];
    if (size_is_symbol(strides[d])) tensor->has_symbols = true;
  }
  note_strides(tensor);
}

void layout_pin(const ext_tensor *tensor) {
  ext_tensor *pinned = (ext_tensor *)tensor; /* its meaning stays the same */
  for (int d = 0; d < tensor->ndim; d++) {
    pinned->shape[d] = size_pin(tensor->shape[d]);
    pinned->strides[d] = size_pin(tensor->strides[d]);
  }
  pinned->size = size_pin(tensor->size);
  pinned->has_symbols = false;
  note_strides(pinned);
}

bool layout_same_shape(const ext_tensor *a, const ext_tensor *b) {
  bool same = a->ndim == b->ndim;
  for (int d = 0; same && d < a->ndim; d++) same = size_same(a->shape[d], b->shape[d]);
  return same;
}

bool layout_offset_range(const ext_tensor *tensor, int64_t *low, int64_t *high) {
  int64_t limit = MAX_BYTES / dtype_table[tensor->dtype].size;
  *low = *high = 0;
  for (int d = 0; d < tensor->ndim; d++) {
    int64_t reach;
    if (__builtin_mul_overflow(tensor->shape[d] - 1, tensor->strides[d], &reach) || reach > limit ||
        reach < -limit)
      return false;
    *(reach < 0 ? low : high) += reach;
    if (*high - *low > limit) return false;
  }
  return true;
}

/* There is no overlap if each dim's stride is larger than the distance that all the dims with
 * smaller strides cover together. */
bool layout_overlaps_itself(const ext_tensor *tensor) {
  for (int d = 0; d < tensor->ndim && tensor->size > 0; d++) {
    if (tensor->shape[d] == 1) continue;
    int64_t inner_reach = 0;
    for (int other = 0; other < tensor->ndim; other++) {
      if (other == d || tensor->shape[other] == 1 ||
          llabs(tensor->strides[other]) > llabs(tensor->strides[d]))
        continue;
      inner_reach += (tensor->shape[other] - 1) * llabs(tensor->strides[other]);
    }
    if (llabs(tensor->strides[d]) <= inner_reach) return true;
  }
  return false;
}

/* Whether a tensor is contiguous in some order of its dims, as a channels-last image is. It looks
 * for a dim of stride 1, then for one whose stride is that dim's size, and so on. */
static bool is_dense(const ext_tensor *tensor) {
  bool lined_up[EXT_MAX_NDIM] = {false};
  int64_t covered = 1;
  for (int d = tensor->ndim - 1; d >= 0; d--) {
    if (lined_up[d] || tensor->shape[d] == 1 || !size_same(tensor->strides[d], covered)) continue;
    size_mul(covered, tensor->shape[d], &covered);
    lined_up[d] = true;
    d = tensor->ndim; /* start again */
  }
  for (int d = 0; d < tensor->ndim; d++) {
    if (!lined_up[d] && !size_same(tensor->shape[d], 1)) return false;
  }
  return true;
}

bool layout_follow(ext_tensor *result, const ext_tensor *model) {
  if (!layout_same_shape(result, model)) return false;
  if (model->size == 0 || model->contiguous) return true;
  if (!is_dense(model)) return false;
  for (int d = 0; d < model->ndim; d++) {
    /* A dim of 1 may have any stride, but hosts refuse a negative one. */
    result->strides[d] = size_is_negative(model->strides[d]) ? 0 : model->strides[d];
  }
  result->has_symbols |= model->has_symbols;
  note_strides(result);
  return true;
}

typedef struct interval {
  int64_t start, length; /* in bytes */
} interval;

/* The bytes that a tensor touches, leaving out the dims that step by a multiple of `period`. A
 * period of 0 leaves out none. */
static interval footprint(const ext_tensor *tensor, int64_t period) {
  int size = dtype_table[tensor->dtype].size;
  interval bytes = {(int64_t)(intptr_t)tensor->data, size};
  for (int d = 0; d < tensor->ndim; d++) {
    if (tensor->shape[d] == 1 || (period && tensor->strides[d] * size % period == 0)) continue;
    int64_t reach = (tensor->shape[d] - 1) * tensor->strides[d] * size;
    bytes.start += ext_min(reach, 0);
    bytes.length += llabs(reach);
  }
  return bytes;
}

/* Two column slices of one matrix have interleaved addresses, yet don't overlap:
 *
 *   a a b b
 *   a a b b
 *
 * That shows when addresses are taken modulo the row's stride, so this tries each stride of `a`. */
static bool apart_within_a_stride(const ext_tensor *a, const ext_tensor *b) {
  for (int d = 0; d < a->ndim; d++) {
    if (a->shape[d] == 1 || a->strides[d] == 0) continue;
    int64_t period = llabs(a->strides[d]) * dtype_table[a->dtype].size;
    interval first = footprint(a, period), second = footprint(b, period);
    int64_t gap = ((second.start - first.start) % period + period) % period;
    if (gap >= first.length && gap + second.length <= period) return true;
  }
  return false;
}

bool layout_overlaps(const ext_tensor *a, const ext_tensor *b) {
  if (a->size == 0 || b->size == 0 || !place_same(a->place, b->place)) return false;
  interval first = footprint(a, 0), second = footprint(b, 0);
  if (first.start + first.length <= second.start || second.start + second.length <= first.start)
    return false;
  return !apart_within_a_stride(a, b) && !apart_within_a_stride(b, a);
}

bool layout_coincides(const ext_tensor *a, const ext_tensor *b) {
  if (a->data != b->data || !layout_same_shape(a, b) ||
      dtype_table[a->dtype].size != dtype_table[b->dtype].size)
    return false;
  for (int d = 0; d < a->ndim; d++) {
    if (a->shape[d] != 1 && a->strides[d] != b->strides[d]) return false;
  }
  return true;
}

bool layout_reshape(const ext_tensor *from, ext_tensor *to) {
  if (from->size == 0) return true;
  /* From the innermost dim out, old dims are merged while their elements stay evenly spaced. Each
   * new dim then takes a factor of that count. */
  int64_t merged = 1, stride = 1;
  int next = from->ndim - 1;
  for (int d = to->ndim - 1; d >= 0; d--) {
    for (; merged % to->shape[d] != 0; next--) {
      if (from->shape[next] == 1) continue;
      if (merged == 1) stride = from->strides[next];
      if (from->strides[next] != merged * stride) return false;
      merged *= from->shape[next];
    }
    to->strides[d] = stride;
    stride *= to->shape[d];
    merged /= to->shape[d];
  }
  note_strides(to);
  return true;
}
