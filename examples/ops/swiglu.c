#include <ext_tensor/pointwise.h>

EXT_POINTWISE(swiglu, (gate, up), gate / (1 + exp(-gate)) * up)
