/* RMSNorm's program for the row layer. Both rms_norm.c and rms_norm.cu include it. */
enum { X, WEIGHT, Y, SQUARES, FACTOR, WIDTH, EPS }; /* the values, in the table's order */
enum { PASS_0 = 1 << 0, PASS_1 = 1 << 1 };          /* to say which passes use a value */

/* clang-format off */
EXT_ROW_PROGRAM(norm, "H",
  {EXT_ELEMENT_INPUT, "x", PASS_0 | PASS_1},
  {EXT_COLUMN_INPUT, "weight", PASS_1},
  {EXT_ELEMENT_OUTPUT, "y", PASS_1},
  {EXT_ROW_SUM, NULL, PASS_0},
  {EXT_ROW_LOCAL},
  {EXT_ROW_CONSTANT},
  {EXT_ROW_CONSTANT})
/* clang-format on */

EXT_ROW_PASS(norm, 0) { EXT_ELEMENT(SQUARES) = EXT_ELEMENT(X) * EXT_ELEMENT(X); }

EXT_ROW_STAGE(norm, 1) {
  EXT_ROW(FACTOR) = ext_rsqrt(EXT_ROW(SQUARES) / EXT_ROW(WIDTH) + EXT_ROW(EPS));
}

EXT_ROW_PASS(norm, 1) { EXT_ELEMENT(Y) = EXT_ELEMENT(X) * EXT_ROW(FACTOR) * EXT_ELEMENT(WEIGHT); }
