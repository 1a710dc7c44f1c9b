/* SwiGLU as a pointwise op in plain C: the op's name, its inputs, and one element's result. */
#include <ext_tensor/pointwise.h>

EXT_POINTWISE(swiglu, (gate, up), gate / (1 + exp(-gate)) * up)
