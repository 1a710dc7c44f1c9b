/* PReLU keeps positive values, and multiplies the others by alpha. The mode says which elements
 * share an alpha: all of them, those of a channel, or those at the same position in each sample. */
#include <ext_tensor/ops.h>

#include "example.h"

int main(void) {
  /* One sample of two channels, in float16. The alphas may stay in float32. */
  ext_tensor *x = tensor_of(EXT_FLOAT16, SHAPE(1, 2, 2), VALUES(-8, -8, -8, 8));
  ext_tensor *one_alpha = tensor_of(EXT_FLOAT32, SHAPE(1), VALUES(0.125));
  ext_tensor *two_alphas = tensor_of(EXT_FLOAT32, SHAPE(2), VALUES(0.25, 0.5));
  ext_tensor *four_alphas = tensor_of(EXT_FLOAT32, SHAPE(2, 2), VALUES(1, 2, 3, 4));

  ext_tensor *y = ext_prelu(x, one_alpha, "all", "NCHW");
  show_and_check("all", y, VALUES(-1, -1, -1, 8));

  require(ext_prelu_into(y, x, two_alphas, "channel", "NCHW") == EXT_OK);
  show_and_check("channel", y, VALUES(-2, -2, -4, 8));

  /* With NHWC the channel is the last dim. */
  require(ext_prelu_into(y, x, two_alphas, "channel", "NHWC") == EXT_OK);
  show_and_check("NHWC", y, VALUES(-2, -4, -2, 8));

  require(ext_prelu_into(y, x, four_alphas, "element", "NCHW") == EXT_OK);
  show_and_check("element", y, VALUES(-8, -16, -24, 8));

  /* Four alphas don't suit two channels. */
  show_refusal(ext_prelu(x, four_alphas, "channel", "NCHW") == NULL);

  ext_tensor_release(x);
  ext_tensor_release(one_alpha);
  ext_tensor_release(two_alphas);
  ext_tensor_release(four_alphas);
  ext_tensor_release(y);
  return 0;
}
