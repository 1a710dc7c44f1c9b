/* The row programs of gathers.c. */
enum { V, Y, SHIFT }; /* the values, in the tables' order */
enum { PASS_0 = 1 << 0 };

/* clang-format off */
EXT_ROW_PROGRAM(stores, "H",
  {EXT_GATHERED_INPUT, NULL, PASS_0},
  {EXT_ELEMENT_OUTPUT, "y", PASS_0},
  {EXT_ELEMENT_INPUT, "shift", PASS_0})
/* clang-format on */

EXT_ROW_PASS(stores, 0) { EXT_ELEMENT(Y) = EXT_ELEMENT(V) + EXT_ELEMENT(SHIFT); }
