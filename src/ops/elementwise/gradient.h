/* The gradients of the seven functions at one pair of values: gradient_float, gradient_double,
 * gradient_complex_float and gradient_complex_double. Each gives a term of y_grad if `for_y`, or
 * else of x_grad. Both devices compile this. Pass `fn` and `for_y` as constants. */
#pragma once

#include "arithmetic.h"
#include "power.h"

#define real float
#define complex_number ext_complex64
#define MATH(name) name##f
#include "gradient_real.inc"

#define real double
#define complex_number ext_complex128
#define MATH(name) name
#include "gradient_real.inc"
