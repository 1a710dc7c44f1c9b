// In a .cu file, a line may call templates and use constants.
#include <ext_tensor/pointwise.h>

enum { terms = 3 };

template <class R>
EXT_INLINE R series(R x) {
  R sum = 0;
  for (int k = 1; k <= terms; k++) sum += exp(-k * fabs(x)) / k;
  return sum;
}

EXT_POINTWISE(helped, (x), series(x) * terms + erf(x) * tanh(x) + log(pow(fabs(x) + 0.5, x)))
