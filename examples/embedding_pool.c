/* Turns each shopper's lists of product ids into one row of features, as a recommender does. */
#include <ext_tensor/ops.h>

#include "example.h"

int main(void) {
  /* Four products, each with two learned features. Ann viewed three, Bo none and Cy two. */
  ext_tensor *products = make(EXT_FLOAT32, SHAPE(4, 2), VALUES(1, 0, 0, 2, 5, 4, 3, 8));
  ext_tensor *viewed = make(EXT_INT64, SHAPE(5), VALUES(0, 2, 0, 1, 3));
  ext_tensor *viewers = make(EXT_INT32, SHAPE(4), VALUES(0, 3, 3, 5));

  /* One slot, with a table of its own. The rows that it picks are never stored. */
  ext_tensor *interests = ext_embedding_pool(1, &viewed, &viewers, 1, &products, NULL,
                                             (const char *[]){"sum"}, NULL, 0);
  show("sum", interests, VALUES(7, 4, 0, 0, 3, 10));

  /* Two slots share that table. Views are weighted by their minutes, and purchases by their count.
   */
  ext_tensor *bought = make(EXT_INT64, SHAPE(2), VALUES(2, 1));
  ext_tensor *buyers = make(EXT_INT32, SHAPE(4), VALUES(0, 1, 2, 2));
  ext_tensor *minutes = make(EXT_FLOAT32, SHAPE(5), VALUES(1, 3, 2, 4, 2));
  ext_tensor *counts = make(EXT_FLOAT32, SHAPE(2), VALUES(1, 3));
  ext_tensor *ids[] = {viewed, bought}, *offsets[] = {viewers, buyers};
  ext_tensor *weights[] = {minutes, counts};
  const int64_t table_of[] = {0, 0};
  ext_tensor *features = ext_embedding_pool(2, ids, offsets, 1, &products, weights,
                                            (const char *[]){"average", "sum"}, table_of, 0);
  show("two slots", features, VALUES(6, 4, 5, 4, 0, 0, 0, 6, 3, 12, 0, 0));

  /* There is no product 4. The CPU says so at once, and a GPU when it is next awaited. */
  ext_tensor *unknown = make(EXT_INT64, SHAPE(2), VALUES(2, 4));
  ext_tensor *wrong = ext_embedding_pool(1, &unknown, &buyers, 1, &products, NULL,
                                         (const char *[]){"sum"}, NULL, 0);
  show_refusal(!wrong || ext_synchronize() != EXT_OK);

  ext_tensor *all[] = {products, viewed, viewers,  interests, bought, buyers,
                       minutes,  counts, features, unknown,   wrong};
  for (int i = 0; i < COUNT(all); i++) ext_tensor_release(all[i]);
  return 0;
}
