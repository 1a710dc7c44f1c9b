/* The two row programs of emb_layernorm; docs/rows.md explains the macros. `normalise` is the op
 * itself, and `make_records` makes the records for its gradient (see emb_layernorm.h). programs.c
 * includes this once for each computing type, and each .cu file includes it once.
 *
 * Both need the mean and variance of a row, v. Pass 0 sums the values and their squares, which
 * gives the variance as mean(v^2) - mean(v)^2. That loses at most one bit as long as the mean is
 * smaller than the standard deviation, but cancels badly if the mean is much larger. So a row with
 * a larger mean is *off centre*, and also runs pass 1. That subtracts the mean, which becomes the
 * row's CENTRE, and takes the sums again. Any other row skips pass 1, and has a CENTRE of 0. */
#ifndef EMB_LAYERNORM_VALUES
#define EMB_LAYERNORM_VALUES
enum { PASS_0 = 1 << 0, PASS_1 = 1 << 1, PASS_2 = 1 << 2 };

/* The index of each value in an EXT_ROW_PROGRAM's list. This is the order of `normalise`.
 * `make_records` has the same from SUM to EPS, so that the two can share the macros below. */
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
/* The values in which `make_records` differs. */
enum { Y_GRAD = BIAS, SUM_OF_G = Y, PRODUCTS = EPS + 1, PRODUCTS_AGAIN, SLOPE, OFFSET };

/* The mean of what pass 0 summed as `k`, or of what pass 1 summed in its place. */
#define MEAN_OF(k) \
  ((EXT_ROW(IS_OFF_CENTRE) != 0 ? EXT_ROW(k##_AGAIN) : EXT_ROW(k)) * EXT_ROW(INVERSE_WIDTH))

/* After pass 0: decides whether the row needs pass 1. As `square` is mean^2 + variance, the test is
 * whether mean^2 < variance. */
#define SET_CENTRE()                                                     \
  const real mean = EXT_ROW(SUM) * EXT_ROW(INVERSE_WIDTH);               \
  const real square = EXT_ROW(SQUARES) * EXT_ROW(INVERSE_WIDTH);         \
  const bool is_centred = 2 * mean * mean < square && square < INFINITY; \
  EXT_ROW(IS_OFF_CENTRE) = !is_centred;                                  \
  EXT_ROW(CENTRE) = mean

/* After pass 1: sets FACTOR and SHIFT so that x = (v - CENTRE) * FACTOR + SHIFT. If the squares
 * overflowed, FACTOR is NaN. It would otherwise be 0, and y would be the bias, which looks like a
 * valid result. */
#define SET_FACTOR_AND_SHIFT()                                                                  \
  EXT_ROW(CENTRE) = EXT_ROW(IS_OFF_CENTRE) != 0 ? EXT_ROW(CENTRE) : 0;                          \
  const real mean = MEAN_OF(SUM), variance = MEAN_OF(SQUARES) - mean * mean;                    \
  EXT_ROW(FACTOR) = isinf(variance) ? NAN : ext_rsqrt(ext_maximum(variance, 0) + EXT_ROW(EPS)); \
  EXT_ROW(SHIFT) = -mean * EXT_ROW(FACTOR)
#endif

/* clang-format off */
EXT_ROW_PROGRAM(normalise, "H",
  {EXT_GATHERED_INPUT, NULL, PASS_0 | PASS_1 | PASS_2},      /* V */
  {EXT_COLUMN_INPUT, "scale", PASS_2},                       /* SCALE */
  {EXT_COLUMN_INPUT, "bias", PASS_2},                        /* BIAS */
  {EXT_ELEMENT_OUTPUT, "y", PASS_2},                         /* Y */
  {EXT_ROW_SUM, NULL, PASS_0}, {EXT_ROW_SUM, NULL, PASS_0},  /* SUM, SQUARES */
  {EXT_ROW_SUM, NULL, PASS_1}, {EXT_ROW_SUM, NULL, PASS_1},  /* SUM_AGAIN, SQUARES_AGAIN */
  {EXT_ROW_WANTS_PASS, NULL, 0, false, false, 1},            /* IS_OFF_CENTRE */
  {EXT_ROW_LOCAL}, {EXT_ROW_LOCAL}, {EXT_ROW_LOCAL},         /* CENTRE, FACTOR, SHIFT */
  {EXT_ROW_CONSTANT}, {EXT_ROW_CONSTANT})                    /* INVERSE_WIDTH, EPS */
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
EXT_ROW_PROGRAM(make_records, "H",
  {EXT_GATHERED_INPUT, NULL, PASS_0 | PASS_1},               /* V */
  {EXT_COLUMN_INPUT, NULL, PASS_0 | PASS_1},                 /* SCALE, from the extras */
  {EXT_ELEMENT_INPUT, "y_grad", PASS_0 | PASS_1},            /* Y_GRAD */
  {EXT_ROW_SUM, NULL, PASS_0},                               /* SUM_OF_G */
  {EXT_ROW_SUM, NULL, PASS_0}, {EXT_ROW_SUM, NULL, PASS_0},  /* SUM, SQUARES */
  {EXT_ROW_SUM, NULL, PASS_1}, {EXT_ROW_SUM, NULL, PASS_1},  /* SUM_AGAIN, SQUARES_AGAIN */
  {EXT_ROW_WANTS_PASS, NULL, 0, false, false, 1},            /* IS_OFF_CENTRE */
  {EXT_ROW_OUTPUT, NULL, 0, false, false, RECORD_CENTRE},    /* CENTRE */
  {EXT_ROW_OUTPUT, NULL, 0, false, false, RECORD_FACTOR},    /* FACTOR */
  {EXT_ROW_OUTPUT, NULL, 0, false, false, RECORD_SHIFT},     /* SHIFT */
  {EXT_ROW_CONSTANT}, {EXT_ROW_CONSTANT},                    /* INVERSE_WIDTH, EPS */
  {EXT_ROW_SUM, NULL, PASS_0}, {EXT_ROW_SUM, NULL, PASS_1},  /* PRODUCTS, PRODUCTS_AGAIN */
  {EXT_ROW_OUTPUT, NULL, 0, false, false, RECORD_SLOPE},     /* SLOPE */
  {EXT_ROW_OUTPUT, NULL, 0, false, false, RECORD_OFFSET})    /* OFFSET */
/* clang-format on */

EXT_ROW_PASS(make_records, 0) {
  const real v = EXT_ELEMENT(V), g = EXT_ELEMENT(Y_GRAD) * EXT_ELEMENT(SCALE);
  EXT_ELEMENT(SUM) = v;
  EXT_SET_PRODUCT(SQUARES, v, v);
  EXT_ELEMENT(SUM_OF_G) = g;
  EXT_SET_PRODUCT(PRODUCTS, g, v);
}

EXT_ROW_STAGE(make_records, 1) { SET_CENTRE(); }

EXT_ROW_PASS(make_records, 1) {
  const real d = EXT_ELEMENT(V) - EXT_ROW(CENTRE);
  EXT_ELEMENT(SUM_AGAIN) = d;
  EXT_SET_PRODUCT(SQUARES_AGAIN, d, d);
  EXT_SET_PRODUCT(PRODUCTS_AGAIN, EXT_ELEMENT(Y_GRAD) * EXT_ELEMENT(SCALE), d);
}

/* Putting x = d * FACTOR + SHIFT into g - mean(g) - x * mean(g * x) gives g + OFFSET + d *
 * SLOPE. */
EXT_ROW_STAGE(make_records, 2) {
  SET_FACTOR_AND_SHIFT();
  const real factor = EXT_ROW(FACTOR), mean_g = EXT_ROW(SUM_OF_G) * EXT_ROW(INVERSE_WIDTH);
  const real mean_gx = MEAN_OF(PRODUCTS) * factor + mean_g * EXT_ROW(SHIFT);
  EXT_ROW(SLOPE) = -mean_gx * factor;
  EXT_ROW(OFFSET) = -(mean_g + mean_gx * EXT_ROW(SHIFT));
}
