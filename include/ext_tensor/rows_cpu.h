/* The row layer in a C file; see rows.h. Include a file of stages once for each computing type:
 *
 *   #define real float
 *   #include "stages.h"
 *
 *   EXT_ROW_CONSTANTS(set_constants) { EXT_CONSTANT(EPS) = ext_attr_float(call, "eps"); }
 *
 *   static ext_status on_cpu(ext_call *call) {
 *     return EXT_ROWS_CPU(call, name, float, set_constants);
 *   }
 *
 * Each stage becomes a vector loop for every instruction set, with no help from the build. */
#ifndef EXT_TENSOR_ROWS_CPU_H
#define EXT_TENSOR_ROWS_CPU_H

#include <ext_tensor/detail/rows_stages.h>
#include <ext_tensor/rows_math.h>

/* Starts a function that sets a program's constants, once for each call and for either device. Its
 * body sees `call`, and assigns to EXT_CONSTANT(k), a double, or EXT_CONSTANT_INT(k). */
#define EXT_ROW_CONSTANTS(function)                                            \
  static void function(__attribute__((unused)) ext_call *call,                 \
                       __attribute__((unused)) ext_row_number *ext_constants_, \
                       __attribute__((unused)) bool ext_fuses_)
#define EXT_CONSTANT(k) ext_constants_[k].floating
#define EXT_CONSTANT_INT(k) ext_constants_[k].integer

/* These two run the program `name`, and give the call's status. `type` is the `real` to compute in,
 * and `constants` is an EXT_ROW_CONSTANTS function or NULL. The GPU's further arguments are the
 * addresses of the kernels that a .cu file defines; see rows.cuh. */
#define EXT_ROWS_CPU(call, name, type, constants) \
  EXT_ROWS_CPU_WITH(call, name, type, constants, EXT_NO_EXTRAS_)
#define EXT_ROWS_GPU(call, name, constants, ...) \
  EXT_ROWS_GPU_WITH(call, name, constants, EXT_NO_EXTRAS_, __VA_ARGS__)

/* The same, with an ext_row_extras. */
#define EXT_ROWS_CPU_WITH(call, name, type, constants, extras)           \
  ext_rows_cpu_(call, EXT_PROGRAM_OF_(name##_##type, constants, extras), \
                sizeof(type) == 4 ? EXT_FLOAT32 : EXT_FLOAT64, name##_##type##_stages)
#define EXT_ROWS_GPU_WITH(call, name, constants, extras, ...)           \
  ext_rows_gpu_(call, EXT_PROGRAM_OF_(name##_float, constants, extras), \
                (const ext_row_kernel *const[]){__VA_ARGS__, NULL})

/* The macros that a file of stages uses; rows.h describes them. The names in them that end in `_`
 * are the parameters of a stage's function; see EXT_STAGE_BODY_ in detail/rows_stages.h. */
#define EXT_ROW_PROGRAM(name, width, ...) EXT_PROGRAM_(EXT_JOIN(name, real), width, __VA_ARGS__)
#define EXT_ROW_STAGE(name, number) EXT_STAGE_(EXT_ROW_LOOP_, EXT_JOIN(name, real), row, number)
#define EXT_ROW_PASS(name, number) EXT_STAGE_(EXT_PASS_LOOP_, EXT_JOIN(name, real), pass, number)

#define EXT_ROW(k) EXT_OF_ROW_(real, ext_row_reals_, k)
#define EXT_ROW_INT(k) EXT_OF_ROW_(int64_t, ext_row_integers_, k)
#define EXT_ELEMENT(k) ext_lanes_[k][ext_lane_]
#define EXT_ELEMENT_INT(k)   \
  ((int64_t *)ext_arrays_[k] \
       .of_elements)[ext_tile_row_ * ext_arrays_[k].pitch + ext_step_column_ + ext_lane_]
#define EXT_SET_PRODUCT(k, a, b) (EXT_ELEMENT(k) = (a) * (b))
#define EXT_COLUMN (ext_first_column_ + ext_step_column_ + ext_lane_)
#define EXT_COLUMN_AGAINST(t) \
  ((int)ext_step_column_ + ext_lane_ - ext_distance_(ext_first_column_, t))
#define EXT_SATURATED(x, largest) ext_minimum(ext_maximum(x, -(largest)), largest)
#define EXT_ENTRY(k, t) ((real)ext_tile_->entry(ext_tile_, k, (int)ext_tile_row_, t).floating)
#define EXT_ENTRY_INT(k, t) (ext_tile_->entry(ext_tile_, k, (int)ext_tile_row_, t).integer)
#define EXT_CHECK_INDEX(k, is_used, t)                                                           \
  ((is_used) && (uint64_t)(t) >= (uint64_t)ext_tile_->width ? ext_tile_->report(ext_tile_, k, t) \
                                                            : (void)0)

/* ---- Internal ------------------------------------------------------------------------------- */

/* A pass has copies of its row's values. In a row stage `copies` is NULL, and it works on the
 * arrays themselves. */
#define EXT_OF_ROW_(type, copies, k) \
  (*((copies) ? &(copies)[k] : &((type *)ext_arrays_[k].of_rows)[ext_tile_row_]))

#define EXT_NO_EXTRAS_ ((ext_row_extras){0})
#define EXT_PROGRAM_OF_(id, constants, extras)                                                     \
  ((ext_row_program){id##_values, sizeof id##_values / sizeof *id##_values, id##_width, constants, \
                     extras})

/* A program declares all 17 possible stages, as tentative definitions. Those that it does not go on
 * to define are thus all NULL. */
/* clang-format off */
#define EXT_EACH_STAGE_(X, id)                                                                     \
  X(id##_row_0) X(id##_pass_0) X(id##_row_1) X(id##_pass_1) X(id##_row_2) X(id##_pass_2)           \
  X(id##_row_3) X(id##_pass_3) X(id##_row_4) X(id##_pass_4) X(id##_row_5) X(id##_pass_5)           \
  X(id##_row_6) X(id##_pass_6) X(id##_row_7) X(id##_pass_7) X(id##_row_8)
#define EXT_DECLARE_STAGE_(stage) static ext_row_stage *stage[3];
#define EXT_LIST_STAGE_(stage) stage,
#define EXT_PROGRAM_(...) EXT_PROGRAM_WITH_ID_(__VA_ARGS__)
#define EXT_PROGRAM_WITH_ID_(id, width, ...)                          \
  static const char *const id##_width = width;                        \
  _Pragma("GCC diagnostic push")                                      \
  _Pragma("GCC diagnostic ignored \"-Wmissing-field-initializers\"")  \
  static const ext_row_value id##_values[] = {__VA_ARGS__};           \
  _Pragma("GCC diagnostic pop")                                       \
  EXT_EACH_STAGE_(EXT_DECLARE_STAGE_, id)                             \
  __attribute__((unused)) static ext_row_stage *const *const id##_stages[] = { \
      EXT_EACH_STAGE_(EXT_LIST_STAGE_, id)};
/* clang-format on */

#endif
