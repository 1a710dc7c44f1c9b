/* Pointwise lines of each kind. Every one costs seconds in nvcc, so each serves several tests. */
#include <ext_tensor/pointwise.h>

#define SIGMOID(v) (1 / (1 + exp(-(v))))

EXT_POINTWISE(swiglu, (gate, up), SIGMOID(gate) * gate * up)
EXT_POINTWISE_GRAD(swiglu, (gate, up), SIGMOID(gate) * (1 + gate * SIGMOID(-gate)) * up,
                   SIGMOID(gate) * gate)

/* Its gradients are exact, and only their sums round. */
EXT_POINTWISE(multiply_add, (a, b, c), (a * b) + c)
EXT_POINTWISE_GRAD(multiply_add, (a, b, c), b, a, 1)

/* Its inputs have names that the macros use, or might. */
EXT_POINTWISE(eight, (x, y, call, f, T, which, name, target),
              x + 2 * y + 3 * call + 4 * f + 5 * T + 6 * which + 7 * name + x * target)
EXT_POINTWISE_GRAD(eight, (x, y, call, f, T, which, name, target), 1 + target, 2, 3, 4, 5, 6, 7, x)

EXT_POINTWISE(shadowing, (exp, abs, gamma, y1), fabs(exp) * log(abs) + gamma - y1)

EXT_POINTWISE(relu, (x), x > 0 ? x : 0)
EXT_POINTWISE_GRAD(relu, (x), x > 0 ? 1 : 0)

/* In float32, the constant would keep only two digits. */
EXT_POINTWISE(remainder_of_decay, (x), (1 - 0.99999) * x)
