/* Forms of expression that C and C++ must read alike. `item` picks one. */
#include <ext_tensor/pointwise.h>

/* clang-format off */
#define ITEM(number, expression) item == number ? (expression) :

EXT_POINTWISE(forms, (item, x, y),
  ITEM(0, x > 0 ? x : 0)
  ITEM(1, x < y ? 1 : 0.5)
  ITEM(2, (x < y) + 2 * (x <= y) + 4 * (x == y) + 8 * (x != y) + 16 * (x >= y) + 32 * (x > y))
  ITEM(3, (x && y) + 2 * (x || y) + 4 * !x)
  ITEM(4, isnan(x))
  ITEM(5, isinf(x))
  ITEM(6, isfinite(x))
  ITEM(7, signbit(x))
  ITEM(8, abs(x))
  ITEM(9, x > y ? INFINITY : NAN)
  ITEM(10, -x / +y)
  ITEM(11, (x + 0.1) - x)
  ITEM(12, x * M_PI)
  ITEM(13, x * sqrtf(2))
  ITEM(14, fmax(x, y) + 0) /* adding 0 hides which zero it gave */
  ITEM(15, fminf(x, y) + 0)
  0)
/* clang-format on */

/* A literal that follows a line is a double again. */
typedef char literals_are_double[sizeof 0.1 == sizeof(double) ? 1 : -1];
