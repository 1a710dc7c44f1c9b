/* The two row programs of emb_layernorm: `normalise` is the op, and `measure` makes the records of
 * its gradient. Included once for each computing type, and by the .cu files.
 *
 * Both first take a row's mean off, as a large one would swamp the variance. That mean is rounded,
 * so the second pass also finds the mean of what is left. */
#ifndef EMB_LAYERNORM_VALUES
#define EMB_LAYERNORM_VALUES
enum { PASS_0 = 1 << 0, PASS_1 = 1 << 1, PASS_2 = 1 << 2 };

/* The values, in the tables' order. Both programs have the same ones up to EPS. */
enum { V, SCALE, BIAS, Y, TOTAL, LEFT, SQUARES, CENTRE, FACTOR, SHIFT, INVERSE_WIDTH, EPS };
enum { Y_GRAD = BIAS, PLAIN = Y, WEIGHTED = EPS + 1, SLOPE, OFFSET };

/* Squares that overflow would give a factor of 0, and so a plausible result: the bias. */
#define SET_FACTOR_AND_SHIFT()                                                                  \
  const real mean = EXT_ROW(LEFT) * EXT_ROW(INVERSE_WIDTH);                                     \
  const real variance = EXT_ROW(SQUARES) * EXT_ROW(INVERSE_WIDTH) - mean * mean;                \
  EXT_ROW(FACTOR) = isinf(variance) ? NAN : ext_rsqrt(ext_maximum(variance, 0) + EXT_ROW(EPS)); \
  EXT_ROW(SHIFT) = -mean * EXT_ROW(FACTOR)
#endif

/* clang-format off */
EXT_ROW_PROGRAM(normalise, "H",
  {EXT_GATHERED_INPUT, NULL, PASS_0 | PASS_1 | PASS_2},
  {EXT_COLUMN_INPUT, "scale", PASS_2},
  {EXT_COLUMN_INPUT, "bias", PASS_2},
  {EXT_ELEMENT_OUTPUT, "y", PASS_2},
  {EXT_ROW_SUM, NULL, PASS_0}, {EXT_ROW_SUM, NULL, PASS_1}, {EXT_ROW_SUM, NULL, PASS_1},
  {EXT_ROW_LOCAL}, {EXT_ROW_LOCAL}, {EXT_ROW_LOCAL},
  {EXT_ROW_CONSTANT}, {EXT_ROW_CONSTANT})
/* clang-format on */

EXT_ROW_PASS(normalise, 0) { EXT_ELEMENT(TOTAL) = EXT_ELEMENT(V); }

EXT_ROW_STAGE(normalise, 1) { EXT_ROW(CENTRE) = EXT_ROW(TOTAL) * EXT_ROW(INVERSE_WIDTH); }

EXT_ROW_PASS(normalise, 1) {
  const real d = EXT_ELEMENT(V) - EXT_ROW(CENTRE);
  EXT_ELEMENT(LEFT) = d;
  EXT_ELEMENT(SQUARES) = d * d;
}

EXT_ROW_STAGE(normalise, 2) { SET_FACTOR_AND_SHIFT(); }

EXT_ROW_PASS(normalise, 2) {
  const real x =
      ext_multiply_add(EXT_ELEMENT(V) - EXT_ROW(CENTRE), EXT_ROW(FACTOR), EXT_ROW(SHIFT));
  EXT_ELEMENT(Y) = ext_multiply_add(x, EXT_ELEMENT(SCALE), EXT_ELEMENT(BIAS));
}

/* clang-format off */
EXT_ROW_PROGRAM(measure, "H",
  {EXT_GATHERED_INPUT, NULL, PASS_0 | PASS_1},
  {EXT_COLUMN_INPUT, "scale", PASS_1},
  {EXT_ELEMENT_INPUT, "y_grad", PASS_1},
  {EXT_ROW_SUM, NULL, PASS_1},
  {EXT_ROW_SUM, NULL, PASS_0}, {EXT_ROW_SUM, NULL, PASS_1}, {EXT_ROW_SUM, NULL, PASS_1},
  {EXT_ROW_OUTPUT, NULL, 0, false, false, RECORD_CENTRE},
  {EXT_ROW_OUTPUT, NULL, 0, false, false, RECORD_FACTOR},
  {EXT_ROW_OUTPUT, NULL, 0, false, false, RECORD_SHIFT},
  {EXT_ROW_CONSTANT}, {EXT_ROW_CONSTANT},
  {EXT_ROW_SUM, NULL, PASS_1},
  {EXT_ROW_OUTPUT, NULL, 0, false, false, RECORD_SLOPE},
  {EXT_ROW_OUTPUT, NULL, 0, false, false, RECORD_OFFSET})
/* clang-format on */

EXT_ROW_PASS(measure, 0) { EXT_ELEMENT(TOTAL) = EXT_ELEMENT(V); }

EXT_ROW_STAGE(measure, 1) { EXT_ROW(CENTRE) = EXT_ROW(TOTAL) * EXT_ROW(INVERSE_WIDTH); }

EXT_ROW_PASS(measure, 1) {
  const real d = EXT_ELEMENT(V) - EXT_ROW(CENTRE), g = EXT_ELEMENT(Y_GRAD) * EXT_ELEMENT(SCALE);
  EXT_ELEMENT(LEFT) = d;
  EXT_ELEMENT(SQUARES) = d * d;
  EXT_ELEMENT(PLAIN) = g;
  EXT_ELEMENT(WEIGHTED) = g * d;
}

EXT_ROW_STAGE(measure, 2) {
  SET_FACTOR_AND_SHIFT();
  const real factor = EXT_ROW(FACTOR), mean_g = EXT_ROW(PLAIN) * EXT_ROW(INVERSE_WIDTH);
  const real mean_gx =
      EXT_ROW(WEIGHTED) * EXT_ROW(INVERSE_WIDTH) * factor + mean_g * EXT_ROW(SHIFT);
  EXT_ROW(SLOPE) = -mean_gx * factor * factor;
  EXT_ROW(OFFSET) = -(mean_g + mean_gx * EXT_ROW(SHIFT)) * factor;
}
