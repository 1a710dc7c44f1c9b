// The row layer in a .cu file; see rows.h. Include a file of stages once, and compile it for some
// dtypes:
//
//   #include "stages.h"
//
//   EXT_ROW_KERNEL(on_float16, name, float, EXT_FLOAT16, EXT_FLOAT16, EXT_FLOAT16)
//
// That defines the ext_row_kernel `on_float16`, for EXT_ROWS_GPU in the .c file. The dtypes are
// those of the values, in order, as far as the last tensor that has one for each element. For any
// other value write EXT_NO_DTYPE. A kernel whose dtypes are all its computing type serves for those
// that have no kernel of their own, through casts.
#ifndef EXT_TENSOR_ROWS_CUH
#define EXT_TENSOR_ROWS_CUH

#include <ext_tensor/detail/rows_choose_kernel.cuh>

#define EXT_ROW_KERNEL(symbol, name, ...)             \
  extern "C" EXT_HIDDEN const ext_row_kernel symbol = \
      ext::rows::kernel_of<ext::rows::compiled<name##_program, __VA_ARGS__>>;

// The macros that a file of stages uses; rows.h describes them. A program becomes a struct, and a
// stage an overload of run_stage, which is passed a stage_values (detail/rows_values.cuh).
#define EXT_ROW_PROGRAM(name, width, ...)                    \
  struct name##_program {                                    \
    static constexpr ext_row_value values[] = {__VA_ARGS__}; \
  };

#define EXT_STAGE_(name, stage)                                          \
  template <class real, class ext_Values_>                               \
  __device__ __forceinline__ void run_stage(name##_program, stage, real, \
                                            [[maybe_unused]] ext_Values_ &ext_values_)
#define EXT_ROW_STAGE(name, number) EXT_STAGE_(name, ext::rows::row_stage<number>)
#define EXT_ROW_PASS(name, number) EXT_STAGE_(name, ext::rows::pass<number>)

#define EXT_ROW(k) ext_values_.row_reals[k]
#define EXT_ROW_INT(k) ext_values_.row_integers[k]
#define EXT_ELEMENT(k) ext_values_.element(k)
#define EXT_ELEMENT_INT(k) ext_values_.element_integers[k]
#define EXT_SET_PRODUCT(k, a, b) ext_values_.set_product(k, a, b)
#define EXT_COLUMN (ext_values_.origin + ext_values_.column)
#define EXT_COLUMN_AGAINST(t) (ext_values_.column - ext_distance_(ext_values_.origin, t))
#define EXT_SATURATED(x, largest) /* a float is clamped as it is stored */ \
  (sizeof(real) == 4 ? (x) : ext_minimum(ext_maximum(x, -(largest)), largest))
#define EXT_ENTRY(k, t) ext_values_.template entry<k>(t)
#define EXT_ENTRY_INT(k, t) EXT_ENTRY(k, t)
#define EXT_CHECK_INDEX(k, is_used, t) ext_values_.check_index(k, is_used, t)

#endif
