/* The two row programs of emb_layernorm: `normalise` is the op, and `measure` makes the records of
 * its gradient. Included once for each computing type, and by the .cu files.
 *
 * Pass 0 sums a row's values and their squares. That gives the variance to within a bit, as long as
 * the mean is less than the standard deviation. A larger mean would swamp it. Such a row wants pass
 * 1, which takes the sums again about that mean, its CENTRE. Any other row has a CENTRE of 0. */
#ifndef EMB_LAYERNORM_VALUES
#define EMB_LAYERNORM_VALUES
enum { PASS_0 = 1 << 0, PASS_1 = 1 << 1, PASS_2 = 1 << 2 };

/* The values, in the tables' order. Both programs have those from SUM to EPS. */
enum {
  V,
  SCALE,
  BIAS,
  Y,
  SUM,
  SQUARES,
  SUM_AGAIN,
  SQUARES_AGAIN,
  IS_OFF_CENTRE,
  CENTRE,
  FACTOR,
  SHIFT,
  INVERSE_WIDTH,
  EPS
};
enum { Y_GRAD = BIAS, SUM_OF_G = Y, PRODUCTS = EPS + 1, PRODUCTS_AGAIN, SLOPE, OFFSET };

/* The mean of what pass 0 summed, or of what pass 1 summed in its place. */
#define MEAN_OF(k) \
  ((EXT_ROW(IS_OFF_CENTRE) != 0 ? EXT_ROW(k##_AGAIN) : EXT_ROW(k)) * EXT_ROW(INVERSE_WIDTH))

#define SET_CENTRE()                                                     \
  const real mean = EXT_ROW(SUM) * EXT_ROW(INVERSE_WIDTH);               \
  const real square = EXT_ROW(SQUARES) * EXT_ROW(INVERSE_WIDTH);         \
  const bool is_centred = 2 * mean * mean < square && square < INFINITY; \
  EXT_ROW(IS_OFF_CENTRE) = !is_centred;                                  \
  EXT_ROW(CENTRE) = mean

/* Squares that overflow would give a factor of 0, and so a plausible result: the bias. */
#define SET_FACTOR_AND_SHIFT()                                                                  \
  EXT_ROW(CENTRE) = EXT_ROW(IS_OFF_CENTRE) != 0 ? EXT_ROW(CENTRE) : 0;                          \
  const real mean = MEAN_OF(SUM), variance = MEAN_OF(SQUARES) - mean * mean;                    \
  EXT_ROW(FACTOR) = isinf(variance) ? NAN : ext_rsqrt(ext_maximum(variance, 0) + EXT_ROW(EPS)); \
  EXT_ROW(SHIFT) = -mean * EXT_ROW(FACTOR)
#endif

/* clang-format off */
EXT_ROW_PROGRAM(normalise, "H",
  {EXT_GATHERED_INPUT, NULL, PASS_0 | PASS_1 | PASS_2},
  {EXT_COLUMN_INPUT, "scale", PASS_2},
  {EXT_COLUMN_INPUT, "bias", PASS_2},
  {EXT_ELEMENT_OUTPUT, "y", PASS_2},
  {EXT_ROW_SUM, NULL, PASS_0}, {EXT_ROW_SUM, NULL, PASS_0},
  {EXT_ROW_SUM, NULL, PASS_1}, {EXT_ROW_SUM, NULL, PASS_1},
  {EXT_ROW_WANTS_PASS, NULL, 0, false, false, 1},
  {EXT_ROW_LOCAL}, {EXT_ROW_LOCAL}, {EXT_ROW_LOCAL},
  {EXT_ROW_CONSTANT}, {EXT_ROW_CONSTANT})
/* clang-format on */

EXT_ROW_PASS(normalise, 0) {
  EXT_ELEMENT(SUM) = EXT_ELEMENT(V);
  EXT_SET_PRODUCT(SQUARES, EXT_ELEMENT(V), EXT_ELEMENT(V));
}

EXT_ROW_STAGE(normalise, 1) { SET_CENTRE(); }

EXT_ROW_PASS(normalise, 1) {
  const real d = EXT_ELEMENT(V) - EXT_ROW(CENTRE);
  EXT_ELEMENT(SUM_AGAIN) = d;
  EXT_SET_PRODUCT(SQUARES_AGAIN, d, d);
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
  {EXT_COLUMN_INPUT, NULL, PASS_0 | PASS_1},
  {EXT_ELEMENT_INPUT, "y_grad", PASS_0 | PASS_1},
  {EXT_ROW_SUM, NULL, PASS_0},
  {EXT_ROW_SUM, NULL, PASS_0}, {EXT_ROW_SUM, NULL, PASS_0},
  {EXT_ROW_SUM, NULL, PASS_1}, {EXT_ROW_SUM, NULL, PASS_1},
  {EXT_ROW_WANTS_PASS, NULL, 0, false, false, 1},
  {EXT_ROW_OUTPUT, NULL, 0, false, false, RECORD_CENTRE},
  {EXT_ROW_OUTPUT, NULL, 0, false, false, RECORD_FACTOR},
  {EXT_ROW_OUTPUT, NULL, 0, false, false, RECORD_SHIFT},
  {EXT_ROW_CONSTANT}, {EXT_ROW_CONSTANT},
  {EXT_ROW_SUM, NULL, PASS_0}, {EXT_ROW_SUM, NULL, PASS_1},
  {EXT_ROW_OUTPUT, NULL, 0, false, false, RECORD_SLOPE},
  {EXT_ROW_OUTPUT, NULL, 0, false, false, RECORD_OFFSET})
/* clang-format on */

EXT_ROW_PASS(measure, 0) {
  const real v = EXT_ELEMENT(V), g = EXT_ELEMENT(Y_GRAD) * EXT_ELEMENT(SCALE);
  EXT_ELEMENT(SUM) = v;
  EXT_SET_PRODUCT(SQUARES, v, v);
  EXT_ELEMENT(SUM_OF_G) = g;
  EXT_SET_PRODUCT(PRODUCTS, g, v);
}

EXT_ROW_STAGE(measure, 1) { SET_CENTRE(); }

EXT_ROW_PASS(measure, 1) {
  const real d = EXT_ELEMENT(V) - EXT_ROW(CENTRE);
  EXT_ELEMENT(SUM_AGAIN) = d;
  EXT_SET_PRODUCT(SQUARES_AGAIN, d, d);
  EXT_SET_PRODUCT(PRODUCTS_AGAIN, EXT_ELEMENT(Y_GRAD) * EXT_ELEMENT(SCALE), d);
}

EXT_ROW_STAGE(measure, 2) {
  SET_FACTOR_AND_SHIFT();
  const real factor = EXT_ROW(FACTOR), mean_g = EXT_ROW(SUM_OF_G) * EXT_ROW(INVERSE_WIDTH);
  const real mean_gx = MEAN_OF(PRODUCTS) * factor + mean_g * EXT_ROW(SHIFT);
  EXT_ROW(SLOPE) = -mean_gx * factor;
  EXT_ROW(OFFSET) = -(mean_g + mean_gx * EXT_ROW(SHIFT));
}
