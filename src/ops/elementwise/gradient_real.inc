/* Included once per float type, with `real`, `complex_number` and `MATH` defined. The formulas are
 * PyTorch's, so that they overflow and give NaN where its own do. */

/* `power` is x to the power of y for y's gradient, and of y - 1 for x's, which needs no `log`. */
EXT_INLINE real EXT_JOIN(power_gradient, real)(bool of_y, real x, real y, real z_grad, real power,
                                               real log) {
  if (of_y) return z_grad * (((x == 0) & (y >= 0)) ? 0 : power * log);
  real term = z_grad * (y * power);
  return y == 0 ? 0 : term;
}

/* The same for `count` elements. */
EXT_INLINE void EXT_JOIN(power_gradients, real)(bool of_y, int count, real *out, const real *x,
                                                const real *y, const real *z_grad) {
  real powers[EXT_POINTWISE_LANES], logs[EXT_POINTWISE_LANES];
  EACH(i, count) powers[i] = of_y ? y[i] : y[i] - 1;
  EXT_JOIN(powers, real)(count, powers, of_y ? logs : NULL, x, powers);
  EACH(i, count) {
    powers[i] =
        EXT_JOIN(power_gradient, real)(of_y, x[i], y[i], z_grad[i], powers[i], of_y ? logs[i] : 0);
  }
  memcpy(out, powers, count * sizeof *out);
}

/* Beside a NaN neither side loses, so both get all of z_grad. */
EXT_INLINE real EXT_JOIN(share, real)(bool loses, bool ties, real z_grad) {
  real share = ties ? z_grad / 2 : z_grad;
  return loses ? 0 : share;
}

EXT_INLINE real EXT_JOIN(gradient, real)(binary_fn fn, bool of_y, real x, real y, real z_grad) {
  switch (fn) {
    case FN_ADD: return z_grad;
    case FN_SUB: return of_y ? -z_grad : z_grad;
    case FN_MUL: return z_grad * (of_y ? x : y);
    case FN_DIV: return of_y ? -z_grad * (x / y / y) : z_grad / y;
    case FN_MIN: return EXT_JOIN(share, real)(of_y ? y > x : x > y, x == y, z_grad);
    case FN_MAX: return EXT_JOIN(share, real)(of_y ? y < x : x < y, x == y, z_grad);
    default:
      return EXT_JOIN(power_gradient, real)(of_y, x, y, z_grad, MATH(pow)(x, of_y ? y : y - 1),
                                            MATH(log)(x));
  }
}

EXT_INLINE complex_number EXT_JOIN(conjugate, real)(complex_number z) {
  z.im = EXT_JOIN(minus, real)(z.im);
  return z;
}

EXT_INLINE complex_number EXT_JOIN(gradient_complex, real)(binary_fn fn, bool of_y,
                                                           complex_number x, complex_number y,
                                                           complex_number z_grad) {
  if (of_y && (fn == FN_SUB || fn == FN_DIV)) {
    z_grad.re = EXT_JOIN(minus, real)(z_grad.re);
    z_grad.im = EXT_JOIN(minus, real)(z_grad.im);
  }
  if (fn == FN_ADD || fn == FN_SUB) return z_grad;
  if (!of_y) return EXT_JOIN(apply_complex, real)(fn, z_grad, EXT_JOIN(conjugate, real)(y));
  if (fn == FN_DIV)
    x = EXT_JOIN(apply_complex, real)(fn, EXT_JOIN(apply_complex, real)(fn, x, y), y);
  return EXT_JOIN(apply_complex, real)(FN_MUL, z_grad, EXT_JOIN(conjugate, real)(x));
}

#undef real
#undef complex_number
#undef MATH
