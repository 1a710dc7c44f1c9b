/* A library for the tests of loading. Each macro below spoils it in one way. */
#include <ext_tensor.h>

#ifndef ANSWER
#define ANSWER 1
#endif

#ifdef NEWER_ABI
#undef EXT_ABI_VERSION
#define EXT_ABI_VERSION 1000
#endif

ext_status ext_from_the_future(void);

EXT_API ext_status answer_cpu(ext_call *call) {
#ifdef NEWER_SYMBOL
  EXT_TRY(ext_from_the_future());
#endif
  return ext_tensor_fill(ext_output(call, "y"), ANSWER);
}

#ifndef NO_OPS
EXT_OP(answer) = {.outputs = "y: int32[]", .cpu = answer_cpu};
#endif

#ifdef MISTAKE
EXT_OP(mistaken) = {.inputs = "x: float32[N]", .outputs = "y: float32[N, W]"};
#endif

#ifdef BAD_GRADIENT
EXT_OP(answer_grad) = {.inputs = "y_grad: int32[], z: float32[]"};
#endif

#ifdef OP_NAMED_PATH
EXT_OP(path) = {.doc = "Has the name of an attribute of Library."};
#endif

#ifdef SECOND_LIBRARY
#undef EXT_LIBRARY
#define EXT_LIBRARY "second"
EXT_OP(stray) = {.doc = "Belongs to another library."};
#endif
