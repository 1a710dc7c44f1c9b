/* The functions on integers, as apply_<bits> and power_<bits>. arithmetic.h includes this once for
 * each width, with `bits` and `signed_bits` defined as its unsigned and signed types.
 *
 * Narrower integers are extended to 32 bits. The arithmetic is unsigned, because that wraps round
 * where signed overflow would be undefined. A zero divisor gives 0; the kernels report it. */

/* Exponentiation by squaring. A negative exponent gives 0, unless the base is 1 or -1. */
EXT_INLINE bits EXT_JOIN(power, bits)(bool is_signed, bits base, bits exponent) {
  if (is_signed && (signed_bits)exponent < 0) {
    if (base != 1 && (signed_bits)base != -1) return 0;
    return exponent & 1 ? base : 1;
  }
  bits result = 1;
  for (; exponent != 0; exponent >>= 1, base *= base) {
    if (exponent & 1) result *= base;
  }
  return result;
}

EXT_INLINE bits EXT_JOIN(apply, bits)(binary_fn fn, bool is_signed, bits x, bits y) {
  bool less = is_signed ? (signed_bits)x < (signed_bits)y : x < y;
  switch (fn) {
    case FN_ADD: return x + y;
    case FN_SUB: return x - y;
    case FN_MUL: return x * y;
    case FN_DIV:
      if (y == 0) return 0;
      if (!is_signed) return x / y;
      return (signed_bits)y == -1 ? 0 - x : (bits)((signed_bits)x / (signed_bits)y);
    case FN_MIN: return less ? x : y;
    case FN_MAX: return less ? y : x;
    default: return EXT_JOIN(power, bits)(is_signed, x, y);
  }
}

#undef bits
#undef signed_bits
