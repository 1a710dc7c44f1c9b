/* What the two kernels of microscaling.c share. */
#include <ext_tensor/numeric.h>

EXT_INLINE float value_at(const ext_float4_e2m1fn_x2 *pairs, int64_t position) {
  const float sizes[] = {0, 0.5F, 1, 1.5F, 2, 3, 4, 6};
  const int code = pairs[position / 2].bits >> position % 2 * 4 & 15;
  return code & 8 ? -sizes[code & 7] : sizes[code];
}
