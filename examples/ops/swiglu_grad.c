/* The gradient of swiglu.c: its partial derivative by gate, and then by up. */
#include <ext_tensor/pointwise.h>

#define SIGMOID(x) (1 / (1 + exp(-(x))))

/* clang-format off */
EXT_POINTWISE_GRAD(swiglu, (gate, up),
                   up * SIGMOID(gate) * (1 + gate * (1 - SIGMOID(gate))),
                   gate * SIGMOID(gate))
