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
 * Each stage becomes a vector loop for every instruction set, with no help from the build.
 */
#ifndef EXT_TENSOR_ROWS_CPU_H
#define EXT_TENSOR_ROWS_CPU_H

#include <ext_tensor/rows.h>
#include <ext_tensor/rows_math.h>

#define EXT_ROW_CONSTANTS(function)                                            \
  static void function(__attribute__((unused)) ext_call *call,                 \
                       __attribute__((unused)) ext_row_number *ext_constants_, \
                       __attribute__((unused)) bool ext_fuses_)
#define EXT_CONSTANT(k) ext_constants_[k].floating
#define EXT_CONSTANT_INT(k) ext_constants_[k].integer

/* These two give the call's status. `constants` may be NULL. The kernels are the addresses of those
 * that a .cu file defines; see rows.cuh. */
#define EXT_ROWS_CPU(call, name, type, constants)                \
  ext_rows_cpu_(call, EXT_PROGRAM_OF_(name##_##type, constants), \
                sizeof(type) == 4 ? EXT_FLOAT32 : EXT_FLOAT64, name##_##type##_stages)
#define EXT_ROWS_GPU(call, name, constants, ...)                \
  ext_rows_gpu_(call, EXT_PROGRAM_OF_(name##_float, constants), \
                (const ext_row_kernel *const[]){__VA_ARGS__, NULL})

#define EXT_ROW_PROGRAM(name, width, ...) EXT_PROGRAM_(EXT_JOIN(name, real), width, __VA_ARGS__)
#define EXT_ROW_STAGE(name, number) EXT_STAGE_(EXT_JOIN(EXT_JOIN(name, real), row_##number), 1)
#define EXT_ROW_PASS(name, number)                          \
  EXT_STAGE_(EXT_JOIN(EXT_JOIN(name, real), pass_##number), \
             (int64_t)(ext_tile_->columns & -EXT_ROW_LANES))

#define EXT_ROW(k) EXT_OF_ROW_(real, k)
#define EXT_ROW_INT(k) EXT_OF_ROW_(int64_t, k)
#define EXT_ELEMENT(k) EXT_OF_ELEMENT_(real, k)
#define EXT_ELEMENT_INT(k) EXT_OF_ELEMENT_(int64_t, k)
#define EXT_COLUMN (ext_first_column_ + ext_i_)
#define EXT_COLUMN_AGAINST(t) ((int)ext_i_ - ext_distance_(ext_first_column_, t))
#define EXT_SATURATED(x, largest) ext_minimum(ext_maximum(x, -(largest)), largest)
#define EXT_ENTRY(k, t) ((real)ext_tile_->entry(ext_tile_, k, (int)ext_r_, t).floating)
#define EXT_ENTRY_INT(k, t) (ext_tile_->entry(ext_tile_, k, (int)ext_r_, t).integer)
#define EXT_CHECK_INDEX(k, is_used, t)                                                           \
  ((is_used) && (uint64_t)(t) >= (uint64_t)ext_tile_->width ? ext_tile_->report(ext_tile_, k, t) \
                                                            : (void)0)

/* ---- Internal ------------------------------------------------------------------------------- */

#define EXT_OF_ROW_(type, k) ((type *)ext_arrays_[k].of_rows)[ext_r_]
#define EXT_OF_ELEMENT_(type, k) \
  ((type *)ext_arrays_[k].of_elements)[ext_r_ * ext_arrays_[k].pitch + ext_i_]

#define EXT_PROGRAM_OF_(id, constants) \
  ((ext_row_program){id##_values, sizeof id##_values / sizeof *id##_values, id##_width, constants})

/* Every stage is declared here, so one that the program does not go on to define is all NULL. */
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
  static const ext_row_value id##_values[] = {__VA_ARGS__};           \
  EXT_EACH_STAGE_(EXT_DECLARE_STAGE_, id)                             \
  __attribute__((unused)) static ext_row_stage *const *const id##_stages[] = { \
      EXT_EACH_STAGE_(EXT_LIST_STAGE_, id)};

#define EXT_UNUSED_ __attribute__((unused))
#define EXT_STAGE_BODY_(stage)                                                                    \
  static inline __attribute__((always_inline)) void stage##_body(                                 \
      EXT_UNUSED_ const ext_row_tile *ext_tile_, EXT_UNUSED_ const ext_row_arrays *ext_arrays_,   \
      EXT_UNUSED_ int64_t ext_first_column_, EXT_UNUSED_ int64_t ext_r_,                          \
      EXT_UNUSED_ int64_t ext_i_, EXT_UNUSED_ bool ext_fuses_)

#ifdef __clang__
#define EXT_INDEPENDENT_ _Pragma("clang loop vectorize(assume_safety)")
#define EXT_FOR_AVX512_ __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,fma")))
#pragma clang diagnostic ignored "-Wpass-failed" /* Clang has no vector math, and would say so */
#else
#define EXT_INDEPENDENT_ _Pragma("GCC ivdep")
#define EXT_FOR_AVX512_ \
  __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,fma,prefer-vector-width=512")))
#endif

#define EXT_STAGE_LOOP_(stage, isa, target, fuses, columns)                           \
  target static void stage##_##isa(const ext_row_tile *ext_tile_) {                   \
    const ext_row_arrays *arrays = ext_tile_->arrays;                                 \
    const int64_t rows = ext_tile_->rows, count = columns, first = ext_tile_->first_column; \
    for (int64_t r = 0; r < rows; r++) {                                              \
      EXT_INDEPENDENT_                                                                \
      for (int64_t i = 0; i < count; i++) stage##_body(ext_tile_, arrays, first, r, i, fuses); \
    }                                                                                 \
  }

#define EXT_STAGE_(...) EXT_STAGE_WITH_ID_(__VA_ARGS__)
#ifdef __x86_64__
#define EXT_STAGE_WITH_ID_(stage, columns)                                                   \
  EXT_STAGE_BODY_(stage);                                                                    \
  EXT_STAGE_LOOP_(stage, baseline, , false, columns)                                         \
  EXT_STAGE_LOOP_(stage, avx2, __attribute__((target("avx2,fma"))), true, columns)           \
  EXT_STAGE_LOOP_(stage, avx512, EXT_FOR_AVX512_, true, columns)                             \
  static ext_row_stage *stage[3] = {stage##_baseline, stage##_avx2, stage##_avx512};         \
  EXT_STAGE_BODY_(stage)
#else
#define EXT_STAGE_WITH_ID_(stage, columns)             \
  EXT_STAGE_BODY_(stage);                              \
  EXT_STAGE_LOOP_(stage, baseline, , false, columns)   \
  static ext_row_stage *stage[3] = {stage##_baseline}; \
  EXT_STAGE_BODY_(stage)
#endif
/* clang-format on */

#endif
