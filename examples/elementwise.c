/* Warms the colours of a tiny image with one gain per channel, in float32 and then in int8. */
#include <ext_tensor/ops.h>

#include "example.h"

int main(void) {
  /* One image of three channels, each 1 x 2 pixels: [N, C, H, W]. */
  ext_tensor *image = tensor_of(EXT_FLOAT32, SHAPE(1, 3, 1, 2), VALUES(40, 100, 40, 100, 40, 100));
  ext_tensor *gains = tensor_of(EXT_FLOAT32, SHAPE(3), VALUES(1.5, 1, 0.5));

  /* An axis of 1 lines the gains up with C, so they need no reshaping. */
  ext_tensor *warm = ext_elementwise_mul(image, gains, 1);
  show_and_check("warmed", warm, VALUES(60, 150, 40, 100, 20, 50));

  /* An axis of -1 is NumPy's rule, which lines the 3 gains up with W = 2, and so fails. */
  show_refusal(ext_elementwise_mul(image, gains, -1) == NULL);

  /* Each op has an _into form, which writes into a tensor of yours. Here that is also an input. */
  ext_tensor *limit = tensor_of(EXT_FLOAT32, 0, NULL, VALUES(120));
  require(ext_elementwise_min_into(warm, warm, limit, -1) == EXT_OK);
  show_and_check("clipped", warm, VALUES(60, 120, 40, 100, 20, 50));

  /* The same product in int8, whose largest value is 127. The arguments after "mul" are the scales
   * of x, y and the result, and the axis. A result's scale of 2 stores 150 as 75. */
  ext_tensor *bytes = ext_tensor_cast(image, EXT_INT8);
  ext_tensor *quantized = ext_quantized_elementwise(bytes, gains, "mul", 1, 1, 2, 1);
  show_and_check("quantized", quantized, VALUES(30, 75, 20, 50, 10, 25));

  ext_tensor_release(image);
  ext_tensor_release(gains);
  ext_tensor_release(warm);
  ext_tensor_release(limit);
  ext_tensor_release(bytes);
  ext_tensor_release(quantized);
  return 0;
}
