/* The abstract dims of ext_tensor/shape.h. Here the word is always the size itself; a host with
 * symbolic sizes needs only these functions to record what a rule does. */
#include <inttypes.h>

#include "dispatch/call.h"

ext_extent ext_extent_of(int64_t size) { return (ext_extent){size}; }

static bool has_dims(ext_call *call, const ext_tensor *input, int first, int count) {
  if (input && first >= 0 && first + count <= input->ndim) return true;
  ext_fail(EXT_RUNTIME_ERROR, "its shape rule asked for dim %d of shape %s", first,
           ext_shape_text(input).chars);
  call_abandon(call);
  return false;
}

ext_extent ext_extent_at(ext_call *call, const ext_tensor *input, int dim) {
  return ext_extent_of(has_dims(call, input, dim, 1) ? input->shape[dim] : 0);
}

ext_extent ext_extent_product(ext_call *call, const ext_tensor *input, int first_dim) {
  if (!has_dims(call, input, first_dim, 0)) return ext_extent_of(0);
  int64_t product = 1;
  for (int d = first_dim; d < input->ndim; d++) product *= input->shape[d];
  return ext_extent_of(product);
}

static ext_extent refuse(ext_call *call, ext_extent a, char sign, ext_extent b,
                         const char *problem) {
  ext_fail(EXT_INVALID_ARGUMENT, "the size %" PRId64 " %c %" PRId64 " %s", a.opaque, sign, b.opaque,
           problem);
  call_note_failure(call);
  return ext_extent_of(0);
}

ext_extent ext_extent_add(ext_call *call, ext_extent a, ext_extent b) {
  int64_t sum;
  return __builtin_add_overflow(a.opaque, b.opaque, &sum) ? refuse(call, a, '+', b, "overflows")
                                                          : ext_extent_of(sum);
}

ext_extent ext_extent_mul(ext_call *call, ext_extent a, ext_extent b) {
  int64_t product;
  return __builtin_mul_overflow(a.opaque, b.opaque, &product) ? refuse(call, a, '*', b, "overflows")
                                                              : ext_extent_of(product);
}

ext_extent ext_extent_div(ext_call *call, ext_extent a, ext_extent b) {
  if (b.opaque < 1) return refuse(call, a, '/', b, "has a divisor below 1");
  return ext_extent_of(a.opaque / b.opaque - (a.opaque % b.opaque < 0));
}

bool ext_extent_same(ext_extent a, ext_extent b) { return a.opaque == b.opaque; }

bool ext_extent_match(ext_call *call, ext_extent a, ext_extent b) {
  return call && ext_extent_same(a, b);
}

bool ext_extent_broadcast(ext_call *call, ext_extent a, ext_extent b, ext_extent *result) {
  if (!call || !result) return false;
  *result = a.opaque == 1 ? b : a;
  return b.opaque == 1 || ext_extent_same(*result, b);
}

ext_text ext_extent_text(ext_extent extent) {
  ext_text text = {""};
  text_append(&text, "%" PRId64, extent.opaque);
  return text;
}
