/* Every math function in one line, of which `item` picks one. With -DSUFFIX=f they are the names
 * that end in f. The tests read the items from this file. */
#include <ext_tensor/pointwise.h>

/* clang-format off */
#ifndef SUFFIX
#define SUFFIX
#endif
#define PASTE(a, b) a##b
#define JOIN(a, b) PASTE(a, b)
#define ITEM(number, name, ...) item == number ? JOIN(name, SUFFIX)(__VA_ARGS__) :

EXT_POINTWISE(menu, (item, x, y),
  ITEM(1, exp, x)       ITEM(2, exp2, x)      ITEM(3, expm1, x)     ITEM(4, log, x)
  ITEM(5, log2, x)      ITEM(6, log10, x)     ITEM(7, log1p, x)     ITEM(8, pow, x, y)
  ITEM(9, sin, x)       ITEM(10, cos, x)      ITEM(11, tan, x)      ITEM(12, asin, x)
  ITEM(13, acos, x)     ITEM(14, atan, x)     ITEM(15, atan2, x, y) ITEM(16, sinh, x)
  ITEM(17, cosh, x)     ITEM(18, tanh, x)     ITEM(19, asinh, x)    ITEM(20, acosh, x)
  ITEM(21, atanh, x)    ITEM(22, erf, x)      ITEM(23, erfc, x)     ITEM(24, cbrt, x)
  ITEM(25, hypot, x, y) ITEM(26, sqrt, x)     ITEM(27, fabs, x)     ITEM(28, floor, x)
  ITEM(29, ceil, x)     ITEM(30, trunc, x)    ITEM(31, round, x)    ITEM(32, rint, x)
  ITEM(33, lgamma, x)   ITEM(34, tgamma, x)   ITEM(35, fmod, x, y)  ITEM(36, fma, x, y, x)
  ITEM(37, fmax, x, y)  ITEM(38, fmin, x, y)  ITEM(39, copysign, x, y)
  0)
/* clang-format on */
