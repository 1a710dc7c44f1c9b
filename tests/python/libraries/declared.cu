// The ops of declared.cpp, which have GPU kernels too when nvcc compiles them.
#include "declared.cpp"
