/* The program of RMSNorm's gradient. With g = y_grad * weight, and for each row
 * factor = 1 / sqrt(mean(x^2) + eps) and slope = factor^2 * mean(g * x):
 *
 *   x_grad = factor * (g - x * slope)
 *   weight_grad = the sum over the rows of y_grad * x * factor
 */
enum { X, WEIGHT, Y_GRAD, X_GRAD, WEIGHT_GRAD, SQUARES, PRODUCTS, FACTOR, SLOPE, WIDTH, EPS };
enum { PASS_0 = 1 << 0, PASS_1 = 1 << 1 };

/* clang-format off */
EXT_ROW_PROGRAM(grad, "H",
  {EXT_ELEMENT_INPUT, "x", PASS_0 | PASS_1},
  {EXT_COLUMN_INPUT, "weight", PASS_0 | PASS_1},
  {EXT_ELEMENT_INPUT, "y_grad", PASS_0 | PASS_1},
  {EXT_ELEMENT_OUTPUT, "x_grad", PASS_1},
  {EXT_COLUMN_OUTPUT, "weight_grad", PASS_1},
  {EXT_ROW_SUM, NULL, PASS_0},
  {EXT_ROW_SUM, NULL, PASS_0},
  {EXT_ROW_LOCAL},
  {EXT_ROW_LOCAL},
  {EXT_ROW_CONSTANT},
  {EXT_ROW_CONSTANT})
/* clang-format on */

EXT_ROW_PASS(grad, 0) {
  const real x = EXT_ELEMENT(X), g = EXT_ELEMENT(Y_GRAD) * EXT_ELEMENT(WEIGHT);
  EXT_ELEMENT(SQUARES) = x * x;
  EXT_ELEMENT(PRODUCTS) = g * x;
}

EXT_ROW_STAGE(grad, 1) {
  const real factor = ext_rsqrt(EXT_ROW(SQUARES) / EXT_ROW(WIDTH) + EXT_ROW(EPS));
  EXT_ROW(FACTOR) = factor;
  EXT_ROW(SLOPE) = EXT_ROW(PRODUCTS) / EXT_ROW(WIDTH) * factor * factor;
}

EXT_ROW_PASS(grad, 1) {
  const real x = EXT_ELEMENT(X), y_grad = EXT_ELEMENT(Y_GRAD), g = y_grad * EXT_ELEMENT(WEIGHT);
  EXT_ELEMENT(X_GRAD) = EXT_ROW(FACTOR) * (g - x * EXT_ROW(SLOPE));
  EXT_ELEMENT(WEIGHT_GRAD) = y_grad * (x * EXT_ROW(FACTOR)); /* this row's term of the sum */
}
