/* Calls a function of a .cu file, which a build without CUDA lacks. */
#pragma once

#include <ext_tensor.h>

#ifdef EXT_WITH_CUDA
#define ON_GPU(function, ...) function(__VA_ARGS__)
#else
#define ON_GPU(function, ...) ext_fail(EXT_RUNTIME_ERROR, "it was built without CUDA")
#endif
