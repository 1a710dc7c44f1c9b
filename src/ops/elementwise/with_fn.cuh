// Turns a binary_fn that is known only at run time into a template argument.
#pragma once

#include <type_traits>

#include "elementwise.h"

// Calls `f` with `fn` as a compile-time constant. Only the functions up to Last are compiled.
template <binary_fn Last = FN_POW, class F>
ext_status with_fn(binary_fn fn, F f) {
  if constexpr (Last > FN_ADD) {
    if (fn != Last) return with_fn<static_cast<binary_fn>(Last - 1)>(fn, f);
  }
  return f(std::integral_constant<binary_fn, Last>{});
}
