/* The row program of products.c. Each term starts as a product, and each is used in its own way. */
enum { X, Y, KEPT, READ, RAISED, REPLACED, KEPT_SUM, READ_SUM, RAISED_SUM, REPLACED_SUM };
enum { PASS_0 = 1 << 0 };

/* clang-format off */
EXT_ROW_PROGRAM(squares, "H",
  {EXT_ELEMENT_INPUT, "x", PASS_0},
  {EXT_ELEMENT_OUTPUT, "y", PASS_0},
  {EXT_ROW_SUM, NULL, PASS_0}, {EXT_ROW_SUM, NULL, PASS_0},
  {EXT_ROW_SUM, NULL, PASS_0}, {EXT_ROW_SUM, NULL, PASS_0},
  {EXT_ROW_OUTPUT, "kept"}, {EXT_ROW_OUTPUT, "read"},
  {EXT_ROW_OUTPUT, "raised"}, {EXT_ROW_OUTPUT, "replaced"})
/* clang-format on */

EXT_ROW_PASS(squares, 0) {
  const real x = EXT_ELEMENT(X);
  EXT_SET_PRODUCT(KEPT, x, 1 / x * x * x); /* outside a ragged row, x may be 0 and this a NaN */
  EXT_SET_PRODUCT(READ, x, x);
  EXT_ELEMENT(Y) = EXT_ELEMENT(READ);
  EXT_SET_PRODUCT(RAISED, x, x);
  EXT_ELEMENT(RAISED) += 1;
  EXT_SET_PRODUCT(REPLACED, x, x);
  EXT_ELEMENT(REPLACED) = x;
}

EXT_ROW_STAGE(squares, 1) {
  EXT_ROW(KEPT_SUM) = EXT_ROW(KEPT);
  EXT_ROW(READ_SUM) = EXT_ROW(READ);
  EXT_ROW(RAISED_SUM) = EXT_ROW(RAISED);
  EXT_ROW(REPLACED_SUM) = EXT_ROW(REPLACED);
}
