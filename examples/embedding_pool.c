/* Turns each shopper's lists of product ids into one row of features, as a recommender does. */
#include <ext_tensor/ops.h>

#include "example.h"

int main(void) {
  /* Four products, each with two learned features. The offsets give the first shopper three
   * views, the second none and the third two. */
  ext_tensor *products = tensor_of(EXT_FLOAT32, SHAPE(4, 2), VALUES(1, 0, 0, 2, 5, 4, 3, 8));
  ext_tensor *viewed = tensor_of(EXT_INT64, SHAPE(5), VALUES(0, 2, 0, 1, 3));
  ext_tensor *viewed_offsets = tensor_of(EXT_INT32, SHAPE(4), VALUES(0, 3, 3, 5));

  /* A slot is one list of ids for each shopper. This call has one slot and one table, and adds up
   * the features of the products that each shopper viewed. */
  ext_tensor *interests = ext_embedding_pool(1, &viewed, &viewed_offsets, 1, &products, NULL,
                                             (const char *[]){"sum"}, NULL, 0);
  show_and_check("sum", interests, VALUES(7, 4, 0, 0, 3, 10));

  /* Here two slots share that table, and their results lie side by side. Each view is weighted by
   * the minutes that it took, and each purchase by the number of items. */
  ext_tensor *bought = tensor_of(EXT_INT64, SHAPE(2), VALUES(2, 1));
  ext_tensor *bought_offsets = tensor_of(EXT_INT32, SHAPE(4), VALUES(0, 1, 2, 2));
  ext_tensor *minutes = tensor_of(EXT_FLOAT32, SHAPE(5), VALUES(1, 3, 2, 4, 2));
  ext_tensor *counts = tensor_of(EXT_FLOAT32, SHAPE(2), VALUES(1, 3));
  ext_tensor *ids[] = {viewed, bought}, *offsets[] = {viewed_offsets, bought_offsets};
  ext_tensor *weights[] = {minutes, counts};
  const int64_t table_of[] = {0, 0};
  ext_tensor *features = ext_embedding_pool(2, ids, offsets, 1, &products, weights,
                                            (const char *[]){"average", "sum"}, table_of, 0);
  show_and_check("two slots", features, VALUES(6, 4, 5, 4, 0, 0, 0, 6, 3, 12, 0, 0));

  /* There is no product 4.
   * On the CPU the call fails. On a GPU the error comes from ext_synchronize. */
  ext_tensor *unknown = tensor_of(EXT_INT64, SHAPE(2), VALUES(2, 4));
  ext_tensor *wrong = ext_embedding_pool(1, &unknown, &bought_offsets, 1, &products, NULL,
                                         (const char *[]){"sum"}, NULL, 0);
  show_refusal(!wrong || ext_synchronize() != EXT_OK);

  ext_tensor *all[] = {products, viewed, viewed_offsets, interests, bought, bought_offsets,
                       minutes,  counts, features,       unknown,   wrong};
  for (int i = 0; i < COUNT(all); i++) ext_tensor_release(all[i]);
  return 0;
}
