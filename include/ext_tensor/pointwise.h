/* Defines a whole pointwise op from one expression, for one to eight inputs:
 *
 *   EXT_POINTWISE(squared_error, (x, target), (x - target) * (x - target))
 *   EXT_POINTWISE_GRAD(squared_error, (x, target), 2 * (x - target), 2 * (target - x))
 *
 * The op broadcasts, takes any strides and float16, bfloat16, float32 or float64, and runs on
 * vector instructions, threads and the GPU. 16-bit floats are computed in float32. pointwise_math.h
 * lists the functions that an expression may call.
 *
 * - The output is named `result`, so no input can have that name.
 * - A division of integers, such as `1/2`, is refused when the library loads.
 * - In a C file, a helper that an expression uses must be a macro, because nvcc is given only these
 *   lines, after preprocessing. In a .cu file it may also be a template: the inputs then have the
 *   type ext::real<T>.
 *
 * For attributes, integers or mixed dtypes, write a formula, or see pointwise_loop.h. */
#ifndef EXT_TENSOR_POINTWISE_H
#define EXT_TENSOR_POINTWISE_H

#include <ext_tensor/detail/pointwise_macros.h>

/* Defines the op `name`. `inputs` is a list of names in parentheses. */
#define EXT_POINTWISE(name, inputs, expression)                                   \
  EXT_ASSERT_(EXT_COUNT_ inputs <= 8, "EXT_POINTWISE takes one to eight inputs"); \
  EXT_DEFINE_(name, OP, inputs, (expression),                                     \
              #expression ", for each element. The inputs broadcast.", "result: T[*]")

/* Defines the op `name_grad`, from the partial derivative by each input, in order. */
#define EXT_POINTWISE_GRAD(name, inputs, ...)                                      \
  EXT_ASSERT_(EXT_COUNT_ inputs == EXT_COUNT_(__VA_ARGS__),                        \
              "EXT_POINTWISE_GRAD takes one derivative per input");                \
  EXT_DEFINE_(name##_grad, GRAD, (EXT_LIST_ inputs, result_grad), (__VA_ARGS__),   \
              "The gradient of " #name ", from the derivatives " #__VA_ARGS__ ".", \
              EXT_JOINED_(EXT_GRADIENT_TEXT_, inputs))

#endif
