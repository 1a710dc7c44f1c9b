/* Lines whose loops must call glibc's vector math, within branches too. No two share a function, so
 * the library's undefined symbols show what became of each. */
#include <ext_tensor/pointwise.h>

EXT_POINTWISE(mixture, (x), (x > 0 ? 0.5 * x : exp(x) - 1) + (x < 1) * erf(x) + fmax(tanh(x), -0.5))
EXT_POINTWISE_GRAD(mixture, (x), log(fabs(x) + 0.5) * pow(fabs(x), x))
