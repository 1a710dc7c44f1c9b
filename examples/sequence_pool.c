/* Turns shopping baskets of any length into one row of features each, with no padding. */
#include <ext_tensor/ops.h>

#include "example.h"

int main(void) {
  /* Five items, each a price and a weight. The offsets put three in the first basket, none in the
   * second and two in the third. */
  ext_tensor *items = tensor_of(EXT_FLOAT32, SHAPE(5, 2), VALUES(2, 1, 4, 1, 9, 4, 10, 3, 30, 5));
  ext_tensor *basket_offsets = tensor_of(EXT_INT32, SHAPE(4), VALUES(0, 3, 3, 5));

  ext_tensor *totals = ext_sequence_pool(items, basket_offsets, "sum", 0);
  show_and_check("sum", totals, VALUES(15, 6, 0, 0, 40, 8));

  /* An empty basket gives the pad value. */
  ext_tensor *means = ext_sequence_pool(items, basket_offsets, "average", -1);
  show_and_check("average", means, VALUES(5, 2, -1, -1, 20, 4));

  /* One call can pool several inputs, and join the results side by side. Each shopper's row has the
   * highest price and weight, and then the latest rating. */
  ext_tensor *ratings = tensor_of(EXT_FLOAT32, SHAPE(4), VALUES(5, 1, 2, 4));
  ext_tensor *rating_offsets = tensor_of(EXT_INT32, SHAPE(4), VALUES(0, 1, 3, 4));
  ext_tensor *xs[] = {items, ratings}, *offsets[] = {basket_offsets, rating_offsets};
  ext_tensor *features =
      ext_sequence_pool_concat(2, xs, offsets, (const char *[]){"max", "last"}, 0);
  show_and_check("concat", features, VALUES(9, 4, 5, 0, 0, 2, 30, 5, 4));

  /* Passing lengths in place of offsets is an error.
   * On the CPU the call fails. On a GPU the error comes from ext_synchronize. */
  ext_tensor *lengths = tensor_of(EXT_INT32, SHAPE(3), VALUES(3, 0, 2));
  ext_tensor *wrong = ext_sequence_pool(items, lengths, "sum", 0);
  show_refusal(!wrong || ext_synchronize() != EXT_OK);

  ext_tensor *all[] = {items,          basket_offsets, totals,  means, ratings,
                       rating_offsets, features,       lengths, wrong};
  for (int i = 0; i < COUNT(all); i++) ext_tensor_release(all[i]);
  return 0;
}
