/* BERT's first layer in one call: look up words and positions, add them, and normalise. */
#include <ext_tensor/ops.h>

#include "example.h"

enum { DOGS, CHASE, CATS, VOCABULARY, HIDDEN = 4 };

int main(void) {
  /* Two sentences of two words. They share one row of positions. */
  ext_tensor *ids[] = {
      tensor_of(EXT_INT64, SHAPE(2, 2), VALUES(DOGS, CHASE, CATS, CHASE)),
      tensor_of(EXT_INT64, SHAPE(1, 2), VALUES(0, 1)),
  };
  ext_tensor *tables[] = {
      tensor_of(EXT_FLOAT32, SHAPE(VOCABULARY, HIDDEN),
                VALUES(3, 4, 0, 0, 0, 6, 0, 0, -1, 0, 8, 8)),
      tensor_of(EXT_FLOAT32, SHAPE(2, HIDDEN), VALUES(1, 0, 0, 0, 0, 0, 0, 6)),
  };
  ext_tensor *scale = tensor_of(EXT_FLOAT32, SHAPE(HIDDEN), VALUES(1, 1, 2, 2));
  ext_tensor *bias = tensor_of(EXT_FLOAT32, SHAPE(HIDDEN), VALUES(0, 0, 0, 10));

  /* "dogs" at position 0 sums to 4 4 0 0, which normalises to 1 1 -1 -1 before scale and bias. */
  ext_tensor *y = ext_emb_layernorm(2, ids, tables, scale, bias, 1e-12);
  show_and_check("embedded", y, VALUES(1, 1, -2, 8, -1, 1, -2, 12, -1, -1, 2, 12, -1, 1, -2, 12));

  /* An id past the end of its table is an error, and that row is never read.
   * On the CPU the call fails. On a GPU the error comes from ext_synchronize. */
  require(ext_tensor_fill(ids[0], VOCABULARY) == EXT_OK);
  show_refusal(ext_emb_layernorm_into(y, 2, ids, tables, scale, bias, 1e-12) != EXT_OK ||
               ext_synchronize() != EXT_OK);

  for (int k = 0; k < 2; k++) {
    ext_tensor_release(ids[k]);
    ext_tensor_release(tables[k]);
  }
  ext_tensor_release(scale);
  ext_tensor_release(bias);
  ext_tensor_release(y);
  return 0;
}
