/* ON_GPU(f, ...) calls f(...), a function of a .cu file that returns a status. In a build without
 * CUDA, where there is no such function to link to, it fails with a message instead. */
#pragma once

#include <ext_tensor.h>

#ifdef EXT_WITH_CUDA
#define ON_GPU(function, ...) function(__VA_ARGS__)
#else
#define ON_GPU(function, ...) ext_fail(EXT_RUNTIME_ERROR, "it was built without CUDA")
#endif
