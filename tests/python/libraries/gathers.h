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

/* Has each kind of value that depends on an element's column. */
enum { DRAW = Y + 1, LARGEST, ITS_COLUMN, MOMENTS, WHERE, MOMENT };

/* clang-format off */
EXT_ROW_PROGRAM(surveys, "H",
  {EXT_GATHERED_INPUT, NULL, PASS_0},
  {EXT_ELEMENT_OUTPUT, "y", PASS_0},
  {EXT_ELEMENT_UNIFORM, "seed", PASS_0},
  {EXT_ROW_ARGMAX, NULL, PASS_0}, {EXT_ROW_LOCAL, NULL, 0, true},
  {EXT_ROW_SUM, NULL, PASS_0},
  {EXT_ROW_OUTPUT, "argmax", 0, true},
  {EXT_ROW_OUTPUT, "moment"})
/* clang-format on */

EXT_ROW_PASS(surveys, 0) {
  EXT_ELEMENT(LARGEST) = EXT_ELEMENT(V);
  EXT_SET_PRODUCT(MOMENTS, EXT_ELEMENT(V), (real)(EXT_COLUMN % 5));
  EXT_ELEMENT(Y) = EXT_ELEMENT(DRAW);
}

EXT_ROW_STAGE(surveys, 1) {
  EXT_ROW_INT(WHERE) = EXT_ROW_INT(ITS_COLUMN);
  EXT_ROW(MOMENT) = EXT_ROW(MOMENTS);
}
