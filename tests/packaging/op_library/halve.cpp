// A pointwise op in a C++ file.
#include <ext_tensor/pointwise.h>

EXT_POINTWISE(halve, (x), x / 2)
