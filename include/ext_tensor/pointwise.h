/* A whole op in one line, for one to eight inputs:
 *
 *   EXT_POINTWISE(squared_error, (x, target), (x - target) * (x - target))
 *   EXT_POINTWISE_GRAD(squared_error, (x, target), 2 * (x - target), 2 * (target - x))
 *
 * The op broadcasts, takes any strides and float16, bfloat16, float32 or float64, and runs on
 * vector instructions, threads and the GPU. The second macro takes one partial derivative per
 * input. Halves are computed in float32. pointwise_math.h has the functions that may be called.
 * The output is named `result`, and so no input can be. A division of integers, such as `1/2`, is
 * refused when the library loads.
 *
 * Of a C file, nvcc sees only these lines, after preprocessing, so a helper must be a macro. In a
 * .cu file it may also be a template: the inputs are then of the type ext::real<T>.
 */
#ifndef EXT_TENSOR_POINTWISE_H
#define EXT_TENSOR_POINTWISE_H

#include <ext_tensor/detail/pointwise_stamp.h>

#define EXT_POINTWISE(name, inputs, expression)                                   \
  EXT_ASSERT_(EXT_COUNT_ inputs <= 8, "EXT_POINTWISE takes one to eight inputs"); \
  EXT_DEFINE_(name, OP, inputs, (expression),                                     \
              #expression ", for each element. The inputs broadcast.", "result: T[*]")

#define EXT_POINTWISE_GRAD(name, inputs, ...)                                      \
  EXT_ASSERT_(EXT_COUNT_ inputs == EXT_COUNT_(__VA_ARGS__),                        \
              "EXT_POINTWISE_GRAD takes one derivative per input");                \
  EXT_DEFINE_(name##_grad, GRAD, (EXT_LIST_ inputs, result_grad), (__VA_ARGS__),   \
              "The gradient of " #name ", from the derivatives " #__VA_ARGS__ ".", \
              EXT_JOINED_(EXT_GRADIENT_TEXT_, inputs))

#endif
