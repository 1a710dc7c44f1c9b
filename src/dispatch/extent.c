/* The functions on extents that shape rules use; see ext_tensor/shape.h. An extent holds a size of
 * base/size.h, so it may be symbolic. */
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
  ext_extent product = ext_extent_of(1);
  for (int d = first_dim; d < input->ndim; d++)
    product = ext_extent_mul(call, product, ext_extent_of(input->shape[d]));
  return product;
}

ext_extent ext_extent_named(ext_call *call, const char *name) {
  return ext_extent_of(call_named_size(call, name, __func__));
}

static ext_extent refuse(ext_call *call, ext_extent a, char sign, ext_extent b,
                         const char *problem) {
  ext_fail(EXT_INVALID_ARGUMENT, "the size %s %c %s %s", ext_extent_text(a).chars, sign,
           ext_extent_text(b).chars, problem);
  call_note_failure(call);
  return ext_extent_of(0);
}

ext_extent ext_extent_add(ext_call *call, ext_extent a, ext_extent b) {
  ext_extent sum;
  return size_add(a.opaque, b.opaque, &sum.opaque) ? sum : refuse(call, a, '+', b, "overflows");
}

ext_extent ext_extent_mul(ext_call *call, ext_extent a, ext_extent b) {
  ext_extent product;
  return size_mul(a.opaque, b.opaque, &product.opaque) ? product
                                                       : refuse(call, a, '*', b, "overflows");
}

ext_extent ext_extent_div(ext_call *call, ext_extent a, ext_extent b) {
  if (b.opaque == 0 || size_is_negative(b.opaque))
    return refuse(call, a, '/', b, "has a divisor below 1");
  return ext_extent_of(size_div(a.opaque, b.opaque));
}

bool ext_extent_same(ext_extent a, ext_extent b) { return size_same(a.opaque, b.opaque); }

bool ext_extent_match(ext_call *call, ext_extent a, ext_extent b) {
  return call && size_match(a.opaque, b.opaque);
}

/* Each question about a symbol becomes a condition on the host's compiled code, which is compiled
 * again when the answer changes. So the questions that commit it to least come first. */
bool ext_extent_broadcast(ext_call *call, ext_extent a, ext_extent b, ext_extent *result) {
  if (!call || !result) return false;
  *result = a.opaque == 1 ? b : a;
  if (a.opaque == 1 || b.opaque == 1 || ext_extent_same(a, b) || size_same(b.opaque, 1))
    return true;
  *result = b;
  return size_same(a.opaque, 1) || size_match(a.opaque, b.opaque);
}

ext_text ext_extent_text(ext_extent extent) { return text_of_size(extent.opaque); }
