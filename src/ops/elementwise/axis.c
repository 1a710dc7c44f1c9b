/* Paddle's broadcasting by `axis`. NumPy lines two shapes up at their last dims. With an axis, the
 * operand of lower rank starts at that dim of the other instead:
 *
 *   x [2, 3, 4, 5]
 *   y    [3, 4]       with axis = 1
 *
 * That comes down to reshaping y to [3, 4, 1], after which ordinary broadcasting does the rest. */
#include <ext_tensor/shape.h>
#include <inttypes.h>

#include "elementwise.h"

static bool same_shape(ext_call *call, const ext_tensor *x, const ext_tensor *y) {
  bool same = ext_tensor_ndim(x) == ext_tensor_ndim(y);
  for (int d = 0; same && d < ext_tensor_ndim(x); d++)
    same = ext_extent_same(ext_extent_at(call, x, d), ext_extent_at(call, y, d));
  return same;
}

static ext_status refuse(ext_call *call, const char *problem) {
  return ext_fail(EXT_INVALID_ARGUMENT,
                  "x has shape %s and y has shape %s, but axis is %" PRId64 ", %s",
                  ext_shape_text(ext_input(call, "x")).chars,
                  ext_shape_text(ext_input(call, "y")).chars, ext_attr_int(call, "axis"), problem);
}

ext_status align_at_axis(ext_call *call) {
  int64_t axis = ext_attr_int(call, "axis");
  if (axis == -1) return EXT_OK;
  if (axis < -1) return refuse(call, "and must be -1 or more");
  const ext_tensor *x = ext_input(call, "x"), *y = ext_input(call, "y");
  if (ext_tensor_ndim(x) == ext_tensor_ndim(y)) {
    return axis == 0 || same_shape(call, x, y) ? EXT_OK
                                               : refuse(call, "and equal ranks take -1 or 0");
  }

  bool x_is_lower = ext_tensor_ndim(x) < ext_tensor_ndim(y);
  const ext_tensor *low = x_is_lower ? x : y, *high = x_is_lower ? y : x;
  if (axis > ext_tensor_ndim(high)) return refuse(call, "which is past the last dim");
  int aligned_ndim = ext_tensor_ndim(high) - (int)axis;
  ext_extent one = ext_extent_of(1), dims[EXT_MAX_NDIM], joined;
  /* Dims of the lower rank that go past the other's last dim must be 1, and are dropped. */
  for (int d = aligned_ndim; d < ext_tensor_ndim(low); d++) {
    if (!ext_extent_match(call, ext_extent_at(call, low, d), one))
      return refuse(call, "at which the lower rank runs past the last dim");
  }
  for (int d = 0; d < aligned_ndim; d++) {
    dims[d] = d < ext_tensor_ndim(low) ? ext_extent_at(call, low, d) : one;
    if (!ext_extent_broadcast(call, dims[d], ext_extent_at(call, high, (int)axis + d), &joined))
      return refuse(call, "at which they don't broadcast");
  }
  return ext_reshape_input(call, x_is_lower ? "x" : "y", aligned_ndim, dims);
}
