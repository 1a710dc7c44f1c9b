/* Internal: makes a scalar stage of rows_cpu.h into a loop for each instruction set.
 *
 * `EXT_ROW_PASS(norm, 0) { ... }`, with `real` as float, expands to:
 *
 *   norm_float_pass_0_body        the braces' code, for one element; it is always inlined
 *   norm_float_pass_0_baseline    the loop over a tile (EXT_PASS_LOOP_), compiled three times,
 *   norm_float_pass_0_avx2        each with a target attribute, so that the build needs no flags
 *   norm_float_pass_0_avx512
 *   norm_float_pass_0             an array of those three, indexed by ext_isa
 *
 * A row stage is the same, with EXT_ROW_LOOP_. The library calls them from src/rows/. */
#ifndef EXT_TENSOR_DETAIL_ROWS_STAGES_H
#define EXT_TENSOR_DETAIL_ROWS_STAGES_H

#include <ext_tensor/numeric.h>
#include <ext_tensor/rows.h>

#ifdef __clang__
#define EXT_FOR_AVX512_ \
  __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,fma"), min_vector_width(512)))
#define EXT_VECTOR_OPERAND_ "v" /* given the choice of memory, Clang would always take that */
#pragma clang diagnostic ignored "-Wpass-failed" /* Clang has no vector math, and would say so */
#else
#define EXT_FOR_AVX512_ \
  __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,fma,prefer-vector-width=512")))
#define EXT_VECTOR_OPERAND_ "vm"
#endif
#define EXT_FOR_AVX2_ __attribute__((target("avx2,fma,f16c")))

/* A loop that is wholly unrolled, up to EXT_ROW_MAX_VALUES times. */
#ifdef __NO_INLINE__ /* without inlining, no count is a constant */
#define EXT_UNROLLED_(i, count) for (int i = 0; i < (count); i++)
#else
#define EXT_UNROLLED_(i, count) _Pragma("GCC unroll 160") for (int i = 0; i < (count); i++)
#endif

/* A pass over a tile. `values`, `count` and `number` are constants once the loop is inlined. */
typedef struct ext_pass_ {
  const ext_row_value *values;
  int count, number;
  const ext_row_arrays *arrays;
  int64_t columns;
} ext_pass_;

/* What the loop must do with a value's lanes, before or after the stage. */
typedef enum ext_lanes_use_ {
  EXT_LANES_ARE_UNUSED_, /* also for an integer, whose array the stage uses directly */
  EXT_LANES_ARE_LOADED_,
  EXT_LANES_ARE_SUMMED_,
  EXT_LANES_ARE_STORED_, /* an output, or the terms of a reduction that the library makes */
} ext_lanes_use_;

EXT_INLINE ext_lanes_use_ ext_lanes_use_in_(ext_pass_ pass, int k) {
  const ext_row_value *value = &pass.values[k];
  if (value->is_integer || !(value->passes >> pass.number & 1)) return EXT_LANES_ARE_UNUSED_;
  if (value->role == EXT_ROW_SUM) return EXT_LANES_ARE_SUMMED_;
  const bool is_read = value->role >= EXT_ELEMENT_INPUT && value->role <= EXT_ELEMENT_UNIFORM;
  return is_read ? EXT_LANES_ARE_LOADED_ : EXT_LANES_ARE_STORED_;
}

/* The hardware's own prefetching stops at the end of each page. So as a pass uses some bytes, this
 * prefetches the same bytes of the next page. */
EXT_INLINE void ext_prefetch_ahead_(const void *data, size_t bytes) {
  enum { PAGE = 4096, LINE = 64 };
  EXT_UNROLLED_(line, (int)(bytes + LINE - 1) / LINE) {
    __builtin_prefetch((const char *)data + PAGE + (size_t)line * LINE);
  }
}

#define EXT_FOR_ISA_(name, type, isa) EXT_JOIN(EXT_JOIN(EXT_JOIN(name, type), isa), )
#define EXT_SIZE_OF_float 4
#define EXT_SIZE_OF_double 8

/* The loops' helpers, for each instruction set and each computing type. */
#define EXT_LANES_ISA_ baseline
#define EXT_TARGET_
#define EXT_BYTES_ 16
#define ext_real_ float
#include <ext_tensor/detail/rows_lanes.inc>
#define ext_real_ double
#include <ext_tensor/detail/rows_lanes.inc>
#undef EXT_LANES_ISA_
#undef EXT_TARGET_
#undef EXT_BYTES_

#ifdef __x86_64__
#define EXT_LANES_ISA_ avx2
#define EXT_TARGET_ EXT_FOR_AVX2_
#define EXT_BYTES_ 32
#define ext_real_ float
#include <ext_tensor/detail/rows_lanes.inc>
#define ext_real_ double
#include <ext_tensor/detail/rows_lanes.inc>
#undef EXT_LANES_ISA_
#undef EXT_TARGET_
#undef EXT_BYTES_

#define EXT_LANES_ISA_ avx512
#define EXT_TARGET_ EXT_FOR_AVX512_
#define EXT_BYTES_ 64
#define ext_real_ float
#include <ext_tensor/detail/rows_lanes.inc>
#define ext_real_ double
#include <ext_tensor/detail/rows_lanes.inc>
#undef EXT_LANES_ISA_
#undef EXT_TARGET_
#undef EXT_BYTES_
#endif

/* clang-format off */
#define EXT_UNUSED_ __attribute__((unused))
/* The head of a stage's scalar function. It is at row `ext_tile_row_` of the tile and, in a pass,
 * at column `ext_step_column_ + ext_lane_` of it. */
#define EXT_STAGE_BODY_(stage)                                                                    \
  static inline __attribute__((always_inline)) void stage##_body(                                 \
      EXT_UNUSED_ const ext_row_tile *ext_tile_, EXT_UNUSED_ const ext_row_arrays *ext_arrays_,   \
      EXT_UNUSED_ int64_t ext_first_column_, EXT_UNUSED_ int64_t ext_tile_row_,                   \
      EXT_UNUSED_ bool ext_fuses_, /* the rest are 0 in a row stage */                            \
      EXT_UNUSED_ real *ext_row_reals_, EXT_UNUSED_ int64_t *ext_row_integers_,                   \
      EXT_UNUSED_ real (*ext_lanes_)[EXT_ROW_MOST_LANES_],                                        \
      EXT_UNUSED_ int64_t ext_step_column_, EXT_UNUSED_ int ext_lane_)

#define EXT_ROW_LOOP_(id, stage, number, isa, bytes)                                              \
  for (int64_t r = 0; r < rows; r++)                                                              \
    stage##_body(tile, arrays, first, r, (bytes) > 16, NULL, NULL, NULL, 0, 0);

#define EXT_PASS_LOOP_(id, stage, number, isa, bytes)                                             \
  enum { COUNT = sizeof id##_values / sizeof *id##_values, LANES = EXT_ROW_LANES_(bytes) };       \
  const ext_pass_ pass = {id##_values, COUNT, number, arrays, tile->columns};                     \
  for (int64_t r = 0; r < rows; r++) {                                                            \
    real reals[COUNT], sums[COUNT][EXT_ROW_MOST_LANES_];                                          \
    int64_t integers[COUNT];                                                                      \
    EXT_FOR_ISA_(ext_begin_row, real, isa)(pass, r, reals, integers, sums);                       \
    for (int64_t i = 0; i < pass.columns; i += LANES) {                                           \
      real lanes[COUNT][EXT_ROW_MOST_LANES_];                                                     \
      EXT_FOR_ISA_(ext_load_inputs, real, isa)(pass, r, i, lanes);                                \
      _Pragma("omp simd") for (int lane = 0; lane < LANES; lane++)                                \
        stage##_body(tile, arrays, first, r, (bytes) > 16, reals, integers, lanes, i, lane);      \
      EXT_FOR_ISA_(ext_store_results, real, isa)(pass, r, i, lanes, sums);                        \
    }                                                                                             \
    EXT_FOR_ISA_(ext_end_row, real, isa)(pass, r, sums);                                          \
  }

/* Defines a stage's loop for one instruction set, whose vectors have that many bytes. */
#define EXT_STAGE_FOR_(isa, target, bytes, LOOP, id, stage, number)                               \
  target static void stage##_##isa(const ext_row_tile *tile) {                                    \
    const ext_row_arrays *arrays = tile->arrays;                                                  \
    const int64_t rows = tile->rows, first = tile->first_column;                                  \
    LOOP(id, stage, number, isa, bytes)                                                           \
  }

/* Defines all of a stage but its body, which follows the macro. The two further levels of macros
 * expand the arguments before they are pasted into names. */
#define EXT_STAGE_(LOOP, id, kind, number)                                                        \
  EXT_EXPANDED_STAGE_(LOOP, id, EXT_JOIN(id, kind##_##number), number)
#define EXT_EXPANDED_STAGE_(...) EXT_NAMED_STAGE_(__VA_ARGS__)
#ifdef __x86_64__
#define EXT_NAMED_STAGE_(LOOP, id, stage, number)                                                 \
  EXT_STAGE_BODY_(stage);                                                                         \
  EXT_STAGE_FOR_(baseline, , 16, LOOP, id, stage, number)                                         \
  EXT_STAGE_FOR_(avx2, EXT_FOR_AVX2_, 32, LOOP, id, stage, number)                                \
  EXT_STAGE_FOR_(avx512, EXT_FOR_AVX512_, 64, LOOP, id, stage, number)                            \
  static ext_row_stage *stage[3] = {stage##_baseline, stage##_avx2, stage##_avx512};              \
  EXT_STAGE_BODY_(stage)
#else
#define EXT_NAMED_STAGE_(LOOP, id, stage, number)                                                 \
  EXT_STAGE_BODY_(stage);                                                                         \
  EXT_STAGE_FOR_(baseline, , 16, LOOP, id, stage, number)                                         \
  static ext_row_stage *stage[3] = {stage##_baseline};                                            \
  EXT_STAGE_BODY_(stage)
#endif
/* clang-format on */

#endif
