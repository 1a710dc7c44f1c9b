/* The functions on reals and complex numbers, as apply_<real> and apply_complex_<real>.
 * arithmetic.h includes this for float and for double. It defines `real`, `complex_number`, and
 * MATH(name), which is libm's function for that type. */

EXT_INLINE real EXT_JOIN(apply, real)(binary_fn fn, real x, real y) {
  switch (fn) {
    case FN_ADD: return x + y;
    case FN_SUB: return x - y;
    case FN_MUL: return x * y;
    case FN_DIV: return x / y;
    case FN_MIN: return ((x < y) | (x != x)) ? x : y;
    case FN_MAX: return ((x > y) | (x != x)) ? x : y;
    default: return MATH(pow)(x, y);
  }
}

/* -value, written so that GCC can't see through it. GCC fuses products with alternating adds and
 * subtracts even under -ffp-contract=off, which would change the bits of a complex product. So the
 * formulas below only add, and negate with this. */
EXT_INLINE real EXT_JOIN(minus, real)(real value) {
  return MATH(copysign)(value, MATH(copysign)((real)1, value) * -2);
}

EXT_INLINE complex_number EXT_JOIN(apply_complex, real)(binary_fn fn, complex_number x,
                                                        complex_number y) {
  complex_number z;
  if (fn == FN_ADD || fn == FN_SUB) {
    z.re = EXT_JOIN(apply, real)(fn, x.re, y.re);
    z.im = EXT_JOIN(apply, real)(fn, x.im, y.im);
  } else if (fn == FN_MUL) {
    z.re = x.re * y.re + EXT_JOIN(minus, real)(x.im) * y.im;
    z.im = x.re * y.im + x.im * y.re;
  } else if (y.re == 0 && y.im == 0) {
    z.re = x.re / MATH(fabs)(y.re);
    z.im = x.im / MATH(fabs)(y.re);
  } else if (MATH(fabs)(y.re) >= MATH(fabs)(y.im)) { /* Smith's algorithm: never squares y */
    real ratio = y.im / y.re, divisor = y.re + y.im * ratio;
    z.re = (x.re + x.im * ratio) / divisor;
    z.im = (x.im + EXT_JOIN(minus, real)(x.re) * ratio) / divisor;
  } else {
    real ratio = y.re / y.im, divisor = y.re * ratio + y.im;
    z.re = (x.re * ratio + x.im) / divisor;
    z.im = (x.im * ratio + EXT_JOIN(minus, real)(x.re)) / divisor;
  }
  return z;
}

#undef real
#undef complex_number
#undef MATH
