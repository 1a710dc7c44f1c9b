/* The gradients' formulas. gradient.h includes this for float and for double, with the macros that
 * arithmetic_real.inc describes. The formulas are PyTorch's, so that they overflow and give NaN
 * where its own do. */

/* For y's gradient, `power` is x^y and `log` is ln x. For x's, `power` is x^(y - 1), and `log` is
 * not used. */
EXT_INLINE real EXT_JOIN(power_gradient, real)(bool for_y, real x, real y, real z_grad, real power,
                                               real log) {
  if (for_y) return z_grad * (((x == 0) & (y >= 0)) ? 0 : power * log);
  real term = z_grad * (y * power);
  return y == 0 ? 0 : term;
}

/* The same for `count` elements, at most a group, with the powers from power.h. */
EXT_INLINE void EXT_JOIN(power_gradients, real)(bool for_y, int count, real *out, const real *x,
                                                const real *y, const real *z_grad) {
  real powers[EXT_POINTWISE_LANES], logs[EXT_POINTWISE_LANES];
  FOR_EACH(i, count) powers[i] = for_y ? y[i] : y[i] - 1;
  EXT_JOIN(powers, real)(count, powers, for_y ? logs : NULL, x, powers);
  FOR_EACH(i, count) {
    powers[i] = EXT_JOIN(power_gradient, real)(for_y, x[i], y[i], z_grad[i], powers[i],
                                               for_y ? logs[i] : 0);
  }
  memcpy(out, powers, count * sizeof *out);
}

/* One operand's gradient under min or max: all of z_grad if it was chosen, and z_grad / 2 on a tie.
 * A comparison with NaN is false, so then both get all of it. */
EXT_INLINE real EXT_JOIN(min_max_gradient, real)(bool other_was_chosen, bool ties, real z_grad) {
  real share = ties ? z_grad / 2 : z_grad;
  return other_was_chosen ? 0 : share;
}

EXT_INLINE real EXT_JOIN(gradient, real)(binary_fn fn, bool for_y, real x, real y, real z_grad) {
  switch (fn) {
    case FN_ADD: return z_grad;
    case FN_SUB: return for_y ? -z_grad : z_grad;
    case FN_MUL: return z_grad * (for_y ? x : y);
    case FN_DIV: return for_y ? -z_grad * (x / y / y) : z_grad / y;
    case FN_MIN: return EXT_JOIN(min_max_gradient, real)(for_y ? y > x : x > y, x == y, z_grad);
    case FN_MAX: return EXT_JOIN(min_max_gradient, real)(for_y ? y < x : x < y, x == y, z_grad);
    default:
      return EXT_JOIN(power_gradient, real)(for_y, x, y, z_grad, MATH(pow)(x, for_y ? y : y - 1),
                                            MATH(log)(x));
  }
}

EXT_INLINE complex_number EXT_JOIN(conjugate, real)(complex_number z) {
  z.im = EXT_JOIN(minus, real)(z.im);
  return z;
}

/* As in PyTorch, a term is z_grad times the conjugate of the derivative. */
EXT_INLINE complex_number EXT_JOIN(gradient_complex, real)(binary_fn fn, bool for_y,
                                                           complex_number x, complex_number y,
                                                           complex_number z_grad) {
  if (for_y && (fn == FN_SUB || fn == FN_DIV)) {
    z_grad.re = EXT_JOIN(minus, real)(z_grad.re);
    z_grad.im = EXT_JOIN(minus, real)(z_grad.im);
  }
  if (fn == FN_ADD || fn == FN_SUB) return z_grad;
  if (!for_y) return EXT_JOIN(apply_complex, real)(fn, z_grad, EXT_JOIN(conjugate, real)(y));
  if (fn == FN_DIV)
    x = EXT_JOIN(apply_complex, real)(fn, EXT_JOIN(apply_complex, real)(fn, x, y), y);
  return EXT_JOIN(apply_complex, real)(FN_MUL, z_grad, EXT_JOIN(conjugate, real)(x));
}

#undef real
#undef complex_number
#undef MATH
