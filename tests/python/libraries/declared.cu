#include "declared.cpp"
